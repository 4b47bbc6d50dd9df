//! Scenarios whose outcome is known exactly. The oracle runs throughout.

use std::time::{Duration, Instant};

use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::net::{Faults, Node};
use super::oracle::{Cause, Phase};
use super::world::{Action, JOB_KEY, World};
use crate::ucm::{Dropped, Event, Id, Output, Ucm};

pub(super) const PATIENCE: Duration = Duration::from_millis(100);
pub(super) const PROGRESS: Action = Action::Progress(usize::MAX);
pub(super) const CARRY: Action = Action::Carry(usize::MAX);
const HOUR: Duration = Duration::from_secs(3600);

/// Node 0, connected with each of `peers` others.
pub(super) fn star(peers: usize, faults: Faults, seed: u64) -> World {
    let mut world = World::new(1 + peers, faults, seed);
    (1..=peers).for_each(|peer| world.act(0, Action::Invite(peer)));
    world.settle();
    assert_eq!(world.phases(), vec![Phase::Ready; 2 * peers]);
    world
}

impl World {
    pub(super) fn play(&mut self, steps: &[(Node, Action)]) {
        steps.iter().for_each(|&(node, action)| self.act(node, action));
    }

    /// Runs `node` alone, and returns the milliseconds at which it sent, and at which it stopped.
    fn timetable(&mut self, node: Node) -> (Vec<u128>, u128) {
        let (start, mut times) = (self.now, Vec::new());
        while let Some(timeout) = self.timeout(node) {
            let sent = self.net.sent;
            self.play(&[(node, Action::Wait(timeout)), (node, PROGRESS)]);
            times.extend((sent..self.net.sent).map(|_| (self.now - start).as_millis()));
        }
        (times, (self.now - start).as_millis())
    }
}

#[test]
fn a_connection_takes_three_datagrams_and_its_end_two() {
    let mut world = star(1, Faults::NONE, 0);
    assert_eq!((world.net.sent, world.footprint(0)), (3, Some([1, 0, 0])));
    world.act(0, Action::Disconnect(0, PATIENCE));
    world.settle();
    assert_eq!(world.phases(), [Cause::Answered, Cause::Disconnected].map(Phase::Gone));
    assert_eq!((world.net.sent, world.footprint(0)), (5, Some([0; 3])));
}

#[test]
fn crossed_requests_make_two_connections_and_crossed_disconnects_end_them() {
    let mut world = World::new(2, Faults::NONE, 0);
    world.play(&[(0, Action::Invite(1)), (1, Action::Invite(0)), (0, PROGRESS), (1, PROGRESS)]);
    assert_eq!(world.net.wire.len(), 2);
    world.settle();
    assert_eq!(world.phases(), [Phase::Ready; 4]);
    let close = Action::CloseByNotify(PATIENCE);
    world.play(&[(0, close), (1, close), (0, PROGRESS), (1, PROGRESS), (0, CARRY)]);
    world.settle();
    assert_eq!(world.phases(), [Phase::Gone(Cause::Crossed); 4]);
}

#[test]
fn a_disconnect_is_repeated_on_a_doubling_timer_until_its_deadline() {
    let capped = [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 767];
    for (patience, times) in [(0, &capped[..1]), (100, &capped[..7]), (1000, &capped)] {
        let mut world = star(1, Faults::NONE, 0);
        world.act(0, Action::CloseByNotify(Duration::from_millis(patience)));
        assert_eq!(world.timetable(0), (times.into(), patience.into()));
        assert_eq!(world.phases()[0], Phase::Gone(Cause::Expired));
    }
}

#[test]
fn a_peer_that_computes_is_not_given_up_and_costs_no_timer() {
    for (computing, waiting) in [(0, 1), (1, 0)] {
        let mut world = World::new(2, Faults::NONE, 0);
        world.act(0, Action::Invite(1));
        if computing == 1 {
            world.play(&[(1, PROGRESS), (1, CARRY)]);
        }
        assert_eq!(world.timetable(waiting), (vec![0, 8, 24], 56));
        // Its receive queue has overflowed meanwhile.
        world.net.wire.clear();
        world.play(&[(waiting, Action::Wait(HOUR)), (waiting, PROGRESS)]);
        assert_eq!((world.net.wire.len(), world.timeout(waiting)), (0, None));
        world.settle();
        assert_eq!(world.phases(), [Phase::Ready; 2]);
    }
}

#[test]
fn a_peer_that_polls_and_never_answers_is_unreachable() {
    for cut in [0, 1] {
        let mut world = World::new(2, Faults::NONE, 0);
        let start = world.now;
        world.play(&[(cut, Action::Cut(true)), (0, Action::Invite(1))]);
        world.settle();
        assert!(world.phases().contains(&Phase::Gone(Cause::Unreachable)));
        assert_eq!([0, 1].map(|node| world.footprint(node)), [Some([0; 3]); 2]);
        assert_eq!((world.now - start).as_secs(), 5);
    }
}

#[test]
fn old_datagrams_do_nothing_to_a_later_connection_or_incarnation() {
    for restarted in [&[][..], &[0], &[1], &[0, 1]] {
        // Each datagram stays on the wire, until all five kinds are there.
        let mut world = World::new(2, Faults { duplication: 100, ..Faults::NONE }, 0);
        for action in [Action::Invite(1), Action::Disconnect(0, PATIENCE)] {
            world.act(0, action);
            (0..3).for_each(|_| world.round());
        }
        assert!((1..=5).all(|kind| world.net.wire.iter().any(|(_, it)| it.kind() as u8 == kind)));
        for &node in restarted {
            world.play(&[(node, Action::Vanish), (node, Action::Restart)]);
        }
        world.act(0, Action::Invite(1));
        (0..5).for_each(|_| world.round());
        assert_eq!(world.phases()[2..], [Phase::Ready; 2]);
    }
}

#[test]
fn evidence_that_was_not_asked_for_hastens_no_retry() {
    let (now, mut ucm) = (Instant::now(), Ucm::new(U32::ZERO, 0, JOB_KEY));
    let invitation = ucm.invite(Id(0), U32::ZERO);
    ucm.request(Id(1), &invitation, U32::ZERO, now);
    assert!(ucm.poll(now).is_some());
    (0..3).for_each(|id| ucm.peer_polled(Id(id), now));
    assert_eq!(ucm.timeout(now), Some(Duration::from_millis(8)));
}

#[test]
fn a_new_address_is_given_to_peers() {
    let (now, terms) = (Instant::now(), U32::ZERO);
    let [mut ours, mut peer] = [0, 1].map(|life| Ucm::new(U32::ZERO, life, JOB_KEY));
    ours.set_address(U32::new(7));
    peer.set_address(U32::new(8));
    peer.request(Id(0), &ours.invite(Id(0), terms), terms, now);
    let Some(Output::Send(to, request)) = peer.poll(now) else { panic!("there is no request") };
    ours.receive(request.as_bytes(), now).unwrap();
    let Some(Output::Send(back, _)) = ours.poll(now) else { panic!("there is no reply") };
    assert_eq!((to.get(), back.get()), (7, 8));
}

#[test]
fn only_its_peer_can_end_a_connection() {
    let (now, id, terms) = (Instant::now(), Id(0), U32::ZERO);
    let machine = |node: u32, job_key| Ucm::new(U32::new(node), node.into(), job_key);
    let next = |ucm: &mut Ucm<U32, U32>| match ucm.poll(now) {
        Some(Output::Send(_, datagram)) => datagram,
        _ => panic!("it has nothing to send"),
    };
    for (job_key, outcome) in [(JOB_KEY, Ok(None)), (b"another key", Err(Dropped::Unkeyed))] {
        let (mut ours, mut peer) = (machine(0, JOB_KEY), machine(1, JOB_KEY));
        let invitation = ours.invite(id, terms);
        peer.request(id, &invitation, terms, now);
        let requested = ours.receive(next(&mut peer).as_bytes(), now);
        assert_eq!(requested, Ok(Some(Event::Requested(id, terms))));

        let mut stranger = machine(2, job_key);
        stranger.request(id, &invitation, terms, now);
        stranger.disconnect(id, now, now);
        let disconnect = next(&mut stranger);
        (0..5000).for_each(|_| assert_eq!(ours.receive(disconnect.as_bytes(), now), outcome));
        let [connections, _, replies] = ours.footprint();
        assert_eq!((connections, replies), (1, if outcome.is_ok() { 4096 } else { 0 }));
    }
}
