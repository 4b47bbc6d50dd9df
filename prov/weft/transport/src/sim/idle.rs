//! How often a sleeping context wakes to probe its peers.

use std::time::Duration;

use super::history::in_every_world;
use super::memory::LONGEST;
use super::oracle::Kind;
use super::world::{Action, World};
use crate::Level;

/// Lets node 0 sleep until its alarm, a number of times. Returns the length of the sleep after those.
fn sleep(world: &mut World, times: usize) -> Duration {
    let mut length = Duration::ZERO;
    for _ in 0..=times {
        world.act(0, Action::Wait(length));
        world.settle(0..2);
        let alarm = world.endpoints[0].as_ref().unwrap().asleep.flatten().unwrap();
        length = alarm - world.net.borrow().now;
    }
    length
}

#[test]
fn probes_back_off_only_while_nothing_awaits_a_peer() {
    let (prompt, bound) = (Duration::from_millis(50), Duration::from_millis(1500));
    in_every_world(2, |world| {
        world.tell(0, 1, Kind::Inject, 0, 8);
        assert!((bound / 2..=bound).contains(&sleep(world, 8)));
        world.tell(0, 1, Kind::Send(Level::Match), 0, LONGEST);
        assert!((0..8).all(|times| sleep(world, times) <= prompt));
    });
}
