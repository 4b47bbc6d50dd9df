//! Schedules that dwell on one-sided RDMA, which the general ones seldom reach.

use fastrand::Rng;

use super::memory::LONGEST;
use super::oracle::{Kind, State};
use super::world::{Action, Plan, STAY, World};
use crate::{Disconnect, Level, MAX_EAGER};

fn world(room: u32, seed: u64) -> World {
    World::new(Plan { nodes: 2, hosts: 2, room, budget: 1 << 20, rails: 0 }, seed)
}

fn action(rng: &mut Rng, to: usize) -> Action {
    let long = rng.usize(MAX_EAGER + 1..LONGEST);
    let post = |kind, len| Action::Post { to, kind, tag: STAY, len };
    match rng.u16(..400) {
        0 => Action::Close(if rng.bool() { Disconnect::Notify } else { Disconnect::Force }),
        1 => Action::Kill { child_lingers: false },
        2 => Action::Evict(to),
        3..12 => Action::Restart,
        12..24 => Action::Revoke,
        24..26 => Action::Fence(to),
        26..28 => post(Kind::Request, 8),
        28..30 => post(Kind::Atomic, 8),
        30..32 => post(Kind::Write, 8),
        32..36 => post(Kind::Inject, 8),
        36..40 => post(Kind::Send(Level::Inject), if rng.bool() { 8 } else { long }),
        40..48 => Action::Recv { from: None, tag: None, capacity: LONGEST },
        48..64 => post(Kind::Write, long),
        64..74 => post(Kind::Read, long),
        74..100 => Action::Sleep,
        100..200 => Action::Carry(12),
        _ => Action::Progress,
    }
}

#[test]
fn accesses_keep_their_order_among_frames_revocations_and_closes() {
    let mut outcomes = [0; 3];
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let mut world = world([1, 2, 64][rng.usize(..3)], seed);
        for _ in 0..400 {
            let node = rng.usize(..2);
            let action = action(rng, 1 - node);
            let times = if matches!(action, Action::Post { .. }) { rng.usize(1..4) } else { 1 };
            (0..times).for_each(|_| world.step(node, action));
        }
        world.conclude();
        let seen = world.net.borrow().devices.outcomes;
        outcomes.iter_mut().zip(seen).for_each(|(sum, count)| *sum += count);
    }
    println!("accesses done, cut short and failed: {outcomes:?}");
    assert!(!outcomes.contains(&0), "the schedules are too tame");
}

/// The simulated device declines and fails at random, so only some worlds get that far.
#[test]
fn an_access_needs_no_step_of_a_target_that_has_seen_the_messages() {
    let access = |world: &mut World, kind| {
        world.step(0, Action::Post { to: 1, kind, tag: STAY, len: LONGEST - 1 });
    };
    let reached = |&(seed, is_seen): &(u64, bool)| {
        let mut world = world(8, seed);
        access(&mut world, Kind::Write);
        world.settle(0..2);
        world.tell(0, 1, Kind::Inject, STAY, 8);
        world.settle(0..if is_seen { 2 } else { 1 });
        world.step(1, Action::Stop(true));
        [Kind::Write, Kind::Read].into_iter().for_each(|kind| access(&mut world, kind));
        world.settle(0..2);
        let reached = world.oracle.messages[2..].iter().all(|it| it.state == State::Succeeded);
        world.conclude();
        reached
    };
    let worlds = |is_seen| (0..64).map(|seed| (seed, is_seen)).filter(reached).count();
    assert!(worlds(true) > 0);
    assert_eq!(worlds(false), 0, "an access overtook a message");
}

/// The target's pipe is full, so its acknowledgements wait among its other frames.
#[test]
fn a_close_acknowledges_the_writes_that_were_served_between_revocations() {
    let post = |kind, len| Action::Post { to: 1, kind, tag: STAY, len };
    for seed in 0..16 {
        let mut world = world(8, seed);
        world.step(0, post(Kind::Write, LONGEST - 1));
        world.settle(0..2);
        for kind in [Kind::Write, Kind::Inject, Kind::Write] {
            world.step(0, post(kind, 8));
        }
        world.settle(0..1);
        (0..16).for_each(|_| {
            world.step(1, Action::Post { to: 0, kind: Kind::Inject, tag: STAY, len: 8 })
        });
        world.step(1, Action::Revoke);
        (0..4).for_each(|_| world.step(1, Action::Progress));
        world.step(1, Action::Close(Disconnect::Notify));
        world.settle(0..1);
        // The disconnect message has one count, so a denial ends it.
        let writes = world.oracle.messages[1..].iter().filter(|it| it.kind == Kind::Write);
        let mut served = writes.take_while(|it| !it.denied);
        assert!(served.all(|it| it.state == State::Succeeded), "seed {seed}");
        world.conclude();
    }
}
