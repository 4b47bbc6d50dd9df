//! The three faults of DAPL's ucm, each in the scenario that showed it.

use super::cases::{CARRY, PATIENCE, PROGRESS, star};
use super::net::Faults;
use super::oracle::{Cause, Phase};
use super::world::{Action, ROUND, World};
use crate::ucm::cost::comparisons;

/// It searched a list of all requests for each datagram, and another for each timer, so a rank
/// that many had called at once fell behind, and drew ever more retries.
#[test]
fn a_datagram_costs_little_more_among_many_requests() {
    let per_datagram = |peers| {
        let before = comparisons();
        let mut world = World::new(1 + peers, Faults::LOSSY, 0);
        (1..=peers).for_each(|peer| world.act(peer, Action::Invite(0)));
        world.act(0, PROGRESS);
        assert_eq!(world.footprint(0), Some([peers, peers, 0]));
        world.conclude();
        world.act(0, Action::CloseByNotify(PATIENCE));
        world.settle();
        assert!(world.oracle.records.iter().all(|it| it.was_ready));
        (comparisons() - before) / world.net.sent
    };
    // The logarithm grows by 11/5, where a list grows 64-fold.
    let (few, many) = (per_datagram(32), per_datagram(2048));
    assert!(few > 0 && many <= 3 * few, "{few} comparisons have become {many}");
}

/// It found a request under one lock and unlinked it under another. Between the two, a duplicate,
/// the timer or the program could free the request, which then was used, or freed again.
#[test]
fn whichever_of_its_causes_comes_first_frees_a_connection_once() {
    let causes = [
        (Cause::Answered, [(1, PROGRESS), (1, CARRY), (0, PROGRESS)]),
        (Cause::Crossed, [(1, Action::Disconnect(0, PATIENCE)), (1, PROGRESS), (1, CARRY)]),
        (Cause::Expired, [(0, Action::Wait(PATIENCE)), (0, PROGRESS), (0, CARRY)]),
        (Cause::Removed, [(0, Action::Remove(0)), (0, PROGRESS), (0, CARRY)]),
    ];
    let mut seen = Vec::new();
    for seed in 0..500 {
        let mut world = star(1, Faults::NONE, seed);
        world.net.faults.duplication = 50;
        world.play(&[(0, Action::Disconnect(0, PATIENCE)), (0, PROGRESS)]);
        let mut steps = Vec::from_iter(causes.iter().flat_map(|(_, steps)| *steps));
        world.net.rng.shuffle(&mut steps);
        world.play(&steps);
        world.conclude();
        assert_eq!([0, 1].map(|node| world.footprint(node)), [Some([0; 3]); 2]);
        seen.push(world.phases()[0]);
    }
    assert!(causes.iter().all(|&(cause, _)| seen.contains(&Phase::Gone(cause))));
}

/// Its disconnect looked for the reply between sleeps of 10 ms, one connection after another.
#[test]
fn a_close_ends_with_its_last_reply_or_at_one_deadline() {
    let close = |computing| {
        let mut world = star(100, Faults::NONE, 0);
        (1..=computing).for_each(|peer| world.act(peer, Action::Compute(true)));
        let start = world.now;
        world.act(0, Action::CloseByNotify(PATIENCE));
        let mut wake_ups = 0;
        while let Some(timeout) = world.timeout(0) {
            world.now += timeout;
            world.round();
            wake_ups += 1;
        }
        assert_eq!(world.footprint(0), None);
        (world.now - start - ROUND, wake_ups)
    };
    assert_eq!(close(0), (ROUND, 2));
    // It wakes to send, for the replies, for six retries, and at the deadline.
    assert_eq!(close(1), (PATIENCE, 9));
    assert_eq!(close(99), (PATIENCE, 9));
}
