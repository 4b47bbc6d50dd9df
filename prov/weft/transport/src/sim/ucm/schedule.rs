//! Random schedules. `WEFT_SIM_SCHEDULES` says how many run, and `WEFT_SIM_SEED` replays one.

use std::time::Duration;
use std::{iter, panic};

use fastrand::Rng;

use super::net::{Faults, Node};
use super::oracle::{Cause, Phase};
use super::world::{Action, World};
use crate::sim::schedule::setting;

fn any<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

fn patience(rng: &mut Rng) -> Duration {
    Duration::from_millis(any(rng, [0, 2, 100, 5000]))
}

/// Makes an action, given a peer.
type Maker = fn(&mut Rng, Node) -> Action;

/// Each kind of action, with its weight.
const ACTIONS: &[(usize, Maker)] = &[
    (30, |rng, _| Action::Progress(any(rng, [0, 1, usize::MAX, usize::MAX, usize::MAX]))),
    (25, |rng, _| Action::Carry(any(rng, [1, 1, 3, 50]))),
    (10, |rng, _| Action::Wait(Duration::from_millis(any(rng, [1, 1, 10, 300, 600_000])))),
    (8, |_, to| Action::Invite(to)),
    (3, |rng, _| Action::Disconnect(rng.usize(..8), patience(rng))),
    (1, |rng, _| Action::CloseByNotify(patience(rng))),
    (1, |_, _| Action::Vanish),
    (1, |rng, _| Action::Remove(rng.usize(..8))),
    (1, |_, _| Action::Probe),
    (6, |_, _| Action::Restart),
    (3, |rng, _| Action::Compute(rng.u8(..3) == 0)),
    (1, |rng, _| Action::Cut(rng.u8(..4) == 0)),
    (1, |_, _| Action::Damaged),
];

/// Runs the schedule of `seed`, and returns the world that it leaves.
fn run(seed: u64, verbose: bool) -> World {
    let rng = &mut Rng::with_seed(seed);
    let nodes = any(rng, [1, 2, 2, 2, 3, 5]);
    let [loss, duplication, delay] = [(); 3].map(|()| any(rng, [0, 20, 50]));
    let faults = Faults { loss, duplication, delay, room: any(rng, [1, 4, 64]) };
    // Each schedule does without some kinds of action, which lets the others go deep.
    let mut bag = Vec::from_iter(ACTIONS[..4].iter().map(|&(_, maker)| maker));
    for &(weight, maker) in ACTIONS {
        bag.extend(iter::repeat_n(maker, weight * any(rng, [0, 1, 1, 2])));
    }
    if verbose {
        eprintln!("{nodes} nodes, {faults:?}");
    }
    let mut world = World::new(nodes, faults, rng.u64(..));
    for _ in 0..rng.usize(20..300) {
        let (node, peer) = (rng.usize(..nodes), rng.usize(..nodes));
        let action = bag[rng.usize(..bag.len())](rng, peer);
        if verbose {
            eprintln!("node {node}, end {}: {action:?}", world.oracle.records.len());
        }
        world.act(node, action);
    }
    world.net.faults = Faults::LOSSY;
    world.conclude();
    for node in 0..nodes {
        let notify = Action::CloseByNotify(patience(rng));
        world.act(node, any(rng, [notify, Action::Vanish]));
    }
    world.settle();
    assert!((0..nodes).all(|node| world.footprint(node).is_none()), "a close does not end");
    world
}

#[test]
fn random_schedules_keep_the_rules() {
    use Cause::*;
    if let Some(seed) = setting("WEFT_SIM_SEED") {
        return drop(run(seed, true));
    }
    let mut causes =
        [Removed, Unreachable, Disconnected, Answered, Crossed, Untold, Expired].map(|it| (it, 0));
    let (schedules, mut ready, mut dropped) = (setting("WEFT_SIM_SCHEDULES").unwrap_or(3000), 0, 0);
    for seed in 0..schedules {
        let Ok(world) = panic::catch_unwind(|| run(seed, false)) else {
            panic!("replay: WEFT_SIM_SEED={seed} cargo test -p weft-transport --lib ucm::schedule");
        };
        let records = &world.oracle.records;
        for (cause, count) in &mut causes {
            *count += records.iter().filter(|it| it.phase == Phase::Gone(*cause)).count();
        }
        ready += records.iter().filter(|it| it.was_ready).count();
        dropped += world.dropped;
    }
    println!("{schedules} schedules: {ready} ends were ready, {dropped} dropped, {causes:?}");
    assert!(
        dropped > 0 && causes.iter().all(|&(_, count)| count > 0),
        "the schedules are too tame"
    );
}

#[test]
fn a_seed_replays_exactly() {
    let outcome = |seed| {
        let world = run(seed, false);
        (world.phases(), world.net.sent, world.net.rng)
    };
    (0..100).for_each(|seed| assert_eq!(outcome(seed), outcome(seed)));
}
