//! Faults that teardown has had in other fabrics' software, each in the scenario that showed it.
//! The world's audits run throughout.

use super::memory::LONGEST;
use super::net::Node;
use super::oracle::{Kind, Message, State};
use super::world::{Action, EVICT, Plan, STAY, World};
use crate::{Counters, Disconnect, Level, LinkKind};

const MODES: [Disconnect; 2] = [Disconnect::Notify, Disconnect::Force];

/// Runs `scenario` with many seeds, on one host and with a host for each node.
pub(super) fn in_every_world(nodes: usize, scenario: impl Fn(&mut World)) {
    for (seed, hosts) in (0..64).zip([1, nodes].into_iter().cycle()) {
        let mut world = World::new(Plan { nodes, hosts, room: 8, budget: 1 << 20, rails: 0 }, seed);
        scenario(&mut world);
        world.conclude();
    }
}

impl World {
    pub(super) fn step(&mut self, node: Node, action: Action) {
        self.act(node, action);
        self.audit(node);
    }

    /// Has `node` send `to` a message, and waits until it has arrived, without `to` taking a step.
    pub(super) fn tell(&mut self, node: Node, to: Node, kind: Kind, tag: u64, len: usize) {
        for _ in 0..2 {
            self.step(node, Action::Post { to, kind, tag, len });
            self.settle(node..node + 1);
            if self.oracle.messages.last().unwrap().state != State::Withdrawn {
                return;
            }
        }
        panic!("a connected channel with room refused a message");
    }

    fn closed(&mut self, node: Node, how: Disconnect) -> Counters {
        self.step(node, Action::Close(how));
        self.reports.last().unwrap().get(&LinkKind::Shm).copied().unwrap_or_default()
    }

    fn delivered(&self) -> usize {
        self.oracle.messages.iter().filter(|message| message.delivered).count()
    }
}

/// libfabric's psm2 left such sources out of its list, so close waited out its timeout on them. The
/// bulk disconnect that cured it failed beside incoming traffic and the peers' own disconnects.
#[test]
fn psm2_a_source_seen_only_by_a_handler_is_disconnected_with_the_rest() {
    for how in MODES {
        in_every_world(4, |world| {
            (1..4).for_each(|node| world.tell(node, 0, Kind::Request, STAY, 8));
            world.step(0, Action::Progress);
            assert_eq!(world.delivered(), 3);
            world.tell(1, 0, Kind::Inject, 0, 8);
            world.step(2, Action::Close(Disconnect::Notify));
            let counters = world.closed(0, how);
            let notices = if how == Disconnect::Notify { 3 } else { 0 };
            assert_eq!((counters.peers, counters.notices_sent), (3, notices));
        });
    }
}

/// DAPL's socket CM let a connection's state change in the middle of a dispatch on it.
#[test]
fn dapl_scm_a_disconnect_waits_for_the_dispatch_to_end() {
    in_every_world(2, |world| {
        world.tell(1, 0, Kind::Request, EVICT, 8);
        world.tell(1, 0, Kind::Request, STAY, 8);
        world.step(0, Action::Progress);
        assert_eq!(world.delivered(), 2);
        world.settle(0..2);
        let counters = world.closed(1, Disconnect::Force);
        assert_eq!((counters.peers, counters.notices_received), (0, 1));
    });
}

/// DAPL's datagram CM searched and unlinked in two steps, and freed what was linked in between.
#[test]
fn dapl_ucm_a_peer_that_returns_while_it_is_reaped_is_not_freed() {
    in_every_world(2, |world| {
        world.tell(1, 0, Kind::Inject, 0, 8);
        world.step(0, Action::Progress);
        world.step(1, Action::Close(Disconnect::Notify));
        world.step(1, Action::Restart);
        world.tell(1, 0, Kind::Inject, 0, 8);
        // This finds the old channel's end, and then the new channel's pending connection.
        world.step(0, Action::Poll);
        let counters = world.closed(0, Disconnect::Notify);
        assert_eq!((counters.notices_received, counters.peers, counters.notices_sent), (1, 1, 1));
    });
}

/// DAPL's disconnect and destroy polled for their peers, with a sleep of 10 ms between tries.
#[test]
fn dapl_close_does_not_poll_for_peers_that_are_stopped() {
    for how in MODES {
        in_every_world(9, |world| {
            for node in 1..9 {
                world.tell(0, node, Kind::Send(Level::Delivery), 0, 8);
                world.step(node, Action::Stop(true));
            }
            assert_eq!(world.closed(0, how).peers, 8);
            world.conclude();
            assert_eq!(world.delivered(), 8);
        });
    }
}

/// OpenSM freed things in the wrong order at exit, and ran callbacks after it had unbound.
#[test]
fn opensm_close_stops_intake_then_retires_work_then_frees() {
    for how in MODES {
        in_every_world(3, |world| {
            world.tell(0, 1, Kind::Send(Level::Inject), 0, LONGEST);
            world.step(1, Action::Recv { from: None, tag: None, capacity: LONGEST });
            world.step(1, Action::Progress);
            world.tell(2, 0, Kind::Request, STAY, 8);
            world.step(0, Action::Close(how));
            // Node 1 may have been copying from node 0's buffer all the while.
            (0..8).for_each(|_| world.step(1, Action::Poll));
            world.conclude();
            let handled = |message: &&Message| message.from == 2 && message.delivered;
            assert_eq!(world.oracle.messages.iter().filter(handled).count(), 0);
        });
    }
}
