//! The teardown of a large job over a lossy network, with every pair connected at once.
//!
//! `WEFT_SIM_ENDPOINTS` gives its size. The time and memory that it takes grow with the square.

use super::cases::PATIENCE;
use super::net::Faults;
use super::oracle::{Cause, Phase};
use super::world::{Action, World};
use crate::sim::schedule::setting;
use crate::ucm::cost::comparisons;

/// Endpoints close in this many waves, so that some disconnects cross and others do not.
const WAVES: usize = 8;

/// The comparisons for each peer that twice as many peers may add, as the trees get deeper.
const PER_DOUBLING: f64 = 10.0;

/// What a teardown took, for each peer of each endpoint.
#[derive(Debug)]
struct Cost {
    datagrams: f64,
    comparisons: f64,
    /// The share of the ends whose disconnect reached its deadline.
    expired: f64,
}

fn tear_down(nodes: usize, close: Action) -> Cost {
    let mut world = World::new(nodes, Faults::LOSSY, 0);
    for node in 0..nodes {
        // Each invites about half of its peers.
        let invited = (0..nodes).filter(|&to| to != node && (to < node) == ((to + node) % 2 == 0));
        invited.for_each(|to| world.act(node, Action::Invite(to)));
    }
    world.settle();
    assert!((0..nodes).all(|node| world.footprint(node) == Some([nodes - 1, 0, 0])));

    let (sent, compared) = (world.net.sent, comparisons());
    let mut order = Vec::from_iter(0..nodes);
    world.net.rng.shuffle(&mut order);
    // One endpoint stays, to show what the others leave behind at a peer.
    let witness = order.pop().unwrap();
    for wave in order.chunks(nodes / WAVES) {
        wave.iter().for_each(|&node| world.act(node, close));
        world.round();
        if matches!(close, Action::Vanish) {
            (0..nodes).for_each(|node| world.act(node, Action::Probe));
        }
    }
    world.conclude();
    assert!(order.iter().all(|&node| world.footprint(node).is_none()));
    assert_eq!(world.footprint(witness), Some([0; 3]));
    let phases = world.phases();
    assert!(phases.iter().all(|phase| matches!(phase, Phase::Gone(_))));

    let per_peer = |count: u64| count as f64 / (nodes * (nodes - 1)) as f64;
    let expired = phases.iter().filter(|&&phase| phase == Phase::Gone(Cause::Expired)).count();
    Cost {
        datagrams: per_peer(world.net.sent - sent),
        comparisons: per_peer(comparisons() - compared),
        expired: per_peer(expired as u64),
    }
}

/// Holds the cost of the job to that of a small one, and returns it.
fn compare(close: Action) -> Cost {
    const SMALL: usize = 64;
    let nodes = setting("WEFT_SIM_ENDPOINTS").unwrap_or(256) as usize;
    let (small, large) = (tear_down(SMALL, close), tear_down(nodes, close));
    println!("{close:?}: {SMALL} endpoints {small:.3?}, {nodes} endpoints {large:.3?}");
    assert!(large.datagrams <= 1.1 * small.datagrams);
    let doublings = (nodes as f64 / SMALL as f64).log2();
    assert!(large.comparisons > 0.0);
    assert!(large.comparisons <= small.comparisons + PER_DOUBLING * doublings);
    large
}

#[test]
fn all_to_all_teardown_by_notify() {
    let cost = compare(Action::CloseByNotify(PATIENCE));
    // A disconnect and its reply serve two ends. Loss, duplicates and crossings add to that.
    assert!((1.0..2.0).contains(&cost.datagrams) && cost.expired < 0.01);
}

#[test]
fn all_to_all_teardown_by_force() {
    assert_eq!(compare(Action::Vanish).datagrams, 0.0);
}
