//! Races that random schedules meet too seldom to be relied on.

use super::history::in_every_world;
use super::memory::LONGEST;
use super::oracle::{Kind, State};
use super::world::{Action, World};
use crate::wire::MAX_EAGER;
use crate::{Disconnect, Level, Wait};

/// Has both nodes send first, which over a network makes two channels. Node 1 awaits more.
fn connect_at_once(world: &mut World) {
    for node in 0..2 {
        world.step(
            node,
            Action::Post { to: 1 - node, kind: Kind::Send(Level::Inject), tag: 0, len: 8 },
        );
    }
    world.step(1, Action::Recv { from: Some(0), tag: Some(1), capacity: 8 });
}

#[test]
fn a_peer_with_two_channels_is_told_whichever_ends_first() {
    for carried in 0..8 {
        in_every_world(2, |world| {
            connect_at_once(world);
            world.step(0, Action::Carry(carried));
            world.step(0, Action::Close(Disconnect::Notify));
            for _ in 0..8 {
                world.step(1, Action::Carry(1));
                world.step(1, Action::Progress);
            }
            world.settle(0..2);
            assert_eq!(world.oracle.receives[0].state, State::Pending);
        });
    }
}

/// The audit checks their order.
#[test]
fn the_messages_of_two_remote_channels_move_to_one() {
    in_every_world(2, |world| {
        connect_at_once(world);
        for round in 0..40 {
            for node in 0..2 {
                let kind = Kind::Send(Level::Inject);
                world.step(node, Action::Post { to: 1 - node, kind, tag: 0, len: 8 });
                world.step(node, Action::Recv { from: None, tag: Some(0), capacity: 8 });
                world.step(node, Action::Carry(round % 8));
                world.step(node, Action::Progress);
            }
        }
        world.settle(0..2);
        (0..2).for_each(|node| world.tell(node, 1 - node, Kind::Inject, 0, 8));
        let net = world.net.borrow();
        let [.., Some((there, _)), Some((back, _))] = net.routes[..] else { unreachable!() };
        assert!(net.is_local(there) || there.far() == back);
    });
}

#[test]
fn an_earlier_disconnect_message_does_not_hide_a_death() {
    in_every_world(2, |world| {
        connect_at_once(world);
        world.step(0, Action::Carry(usize::MAX));
        world.step(0, Action::Evict(1));
        world.settle(0..2);
        let connected = !world.endpoints[1].as_ref().unwrap().engine.peers().addresses().is_empty();
        world.step(0, Action::Kill { child_lingers: false });
        world.settle(0..2);
        assert_eq!(world.oracle.receives[0].state == State::Failed, connected);
    });
}

#[test]
fn a_send_succeeds_if_its_receiver_reads_it_by_cma_and_closes() {
    in_every_world(2, |world| {
        world.tell(0, 1, Kind::Send(Level::Delivery), 0, MAX_EAGER + 1);
        world.step(1, Action::Recv { from: None, tag: None, capacity: LONGEST });
        (0..6).for_each(|_| world.step(1, Action::Progress));
        world.step(0, Action::Progress);
        world.step(1, Action::Close(Disconnect::Notify));
        world.settle(0..2);
        let message = &world.oracle.messages[0];
        assert_eq!(message.state == State::Succeeded, message.delivered);
    });
}

#[test]
fn room_that_was_found_by_one_attempt_to_sleep_stops_the_next_too() {
    in_every_world(2, |world| {
        for _ in 0..3 * world.plan.room {
            world.tell(0, 1, Kind::Send(Level::Inject), 0, 8);
        }
        world.step(0, Action::Post { to: 1, kind: Kind::Inject, tag: 0, len: 8 });
        world.settle(1..2);
        let (now, endpoint) = (world.net.borrow().now, world.endpoints[0].as_mut().unwrap());
        assert_eq!([endpoint.engine.arm(now), endpoint.engine.arm(now)], [Wait::Busy; 2]);
    });
}
