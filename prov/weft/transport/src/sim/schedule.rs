//! Random schedules. `WEFT_SIM_SCHEDULES` says how many run, and `WEFT_SIM_SEED` replays one.

use std::time::Duration;
use std::{env, iter, panic};

use fastrand::Rng;

use super::memory::LONGEST;
use super::net::Node;
use super::oracle::{Kind, State};
use super::world::{Action, EVICT, Plan, World};
use crate::wire::MAX_EAGER;
use crate::{Disconnect, Level, MAX_INJECT};

/// The failing seeds that one run reports.
const MAX_FAULTS: usize = 10;

pub(super) fn setting(name: &str) -> Option<u64> {
    let value = env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} takes a number, not {value:?}")))
}

fn any<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}

fn length(rng: &mut Rng) -> usize {
    match rng.u8(..8) {
        0 => 0,
        1..4 => rng.usize(1..200),
        4 => any(rng, [MAX_INJECT, MAX_EAGER, MAX_EAGER + 1]),
        _ => rng.usize(MAX_EAGER..LONGEST),
    }
}

/// Makes an action, given a peer.
type Maker = fn(&mut Rng, Node) -> Action;

fn post(rng: &mut Rng, to: Node, kind: Kind, tags: u64, limit: usize) -> Action {
    Action::Post { to, kind, tag: rng.u64(..tags), len: length(rng) % limit }
}

/// Each kind of action, with its weight. Every schedule has the first.
const ACTIONS: &[(u32, Maker)] = &[
    (24, |_, _| Action::Progress),
    (14, |_, _| Action::Poll),
    (10, |_, _| Action::Sleep),
    (14, |rng, to| {
        let level = any(rng, [Level::Inject, Level::Transmit, Level::Delivery, Level::Match]);
        post(rng, to, Kind::Send(level), 2, LONGEST)
    }),
    (5, |rng, to| post(rng, to, Kind::Inject, 2, MAX_INJECT + 1)),
    (2, |rng, to| post(rng, to, Kind::Request, 1, 100)),
    (1, |_, to| Action::Post { to, kind: Kind::Request, tag: EVICT, len: 0 }),
    (2, |rng, to| post(rng, to, Kind::Write, 1, LONGEST)),
    (2, |rng, to| post(rng, to, Kind::Read, 1, LONGEST)),
    (1, |rng, to| post(rng, to, Kind::Atomic, 1, 100)),
    (1, |_, to| Action::Fence(to)),
    (2, |_, _| Action::Revoke),
    (16, |rng, from| {
        let (from, tag) = (rng.bool().then_some(from), rng.bool().then_some(rng.u64(..2)));
        Action::Recv { from, tag, capacity: if rng.bool() { length(rng) } else { LONGEST } }
    }),
    (1, |_, _| Action::Discard),
    (1, |_, _| Action::Cancel),
    (1, |_, peer| Action::Evict(peer)),
    (6, |_, _| Action::Recycle),
    (2, |_, _| Action::Close(Disconnect::Notify)),
    (1, |_, _| Action::Close(Disconnect::Force)),
    (2, |rng, _| Action::Kill { child_lingers: rng.u8(..4) == 0 }),
    (6, |_, _| Action::Restart),
    (2, |rng, _| Action::Stop(rng.u8(..3) == 0)),
    (1, |_, _| Action::Cut),
    (2, |_, _| Action::CutRail),
    (20, |rng, _| Action::Carry(any(rng, [1, 1, 3, 12]))),
    (4, |rng, _| Action::Wait(Duration::from_micros(any(rng, [20, 1000, 1000, 60_000, 300_000])))),
];

/// A bag to draw actions from. Each does without some kinds, which lets the others go deep.
fn repertoire(rng: &mut Rng) -> Vec<Maker> {
    let mut bag = vec![ACTIONS[0].1; 8];
    for &(weight, maker) in ACTIONS {
        bag.extend(iter::repeat_n(maker, weight as usize * any(rng, [0, 1, 1, 2])));
    }
    bag
}

/// Runs the schedule of `seed`, and returns the world that it leaves.
fn run(seed: u64, verbose: bool) -> World {
    let rng = &mut Rng::with_seed(seed);
    let (nodes, room) = (any(rng, [2, 2, 3, 5]), any(rng, [1, 2, 5, 64]));
    let (budget, rails) = (any(rng, [0, 1 << 20]), any(rng, [0, 0, 1, 2]));
    let plan = Plan { nodes, hosts: any(rng, [1, 2, 5]), room, budget, rails };
    let bag = repertoire(rng);
    if verbose {
        eprintln!("{plan:?}");
    }
    let mut world = World::new(plan, rng.u64(..));
    for _ in 0..rng.usize(20..200) {
        let (node, peer) = (rng.usize(..nodes), rng.usize(..nodes));
        let mut action = bag[rng.usize(..bag.len())](rng, peer);
        // Bursts fill pipes, and a rare long one spends all credit.
        let mut times = any(rng, [1, 1, 1, 1, 1, 1, 2, 3]);
        if let Action::Post { kind: Kind::Send(_), len, .. } = &mut action
            && rng.u16(..500) == 0
        {
            (*len, times) = (MAX_EAGER, 70);
        }
        for _ in 0..times {
            if verbose {
                eprintln!("node {node}, message {}: {action:?}", world.oracle.messages.len());
            }
            world.act(node, action);
            world.audit(node);
        }
    }
    world.conclude();
    for node in 0..nodes {
        world.act(node, Action::Close(any(rng, [Disconnect::Notify, Disconnect::Force])));
    }
    world
}

#[test]
fn random_schedules_keep_the_promises() {
    if let Some(seed) = setting("WEFT_SIM_SEED") {
        return drop(run(seed, true));
    }
    let (mut delivered, mut failed, mut ways) = (0, 0, [0; 4]);
    let schedules = setting("WEFT_SIM_SCHEDULES").unwrap_or(10_000);
    let (mut faults, mut striped, mut recycled) = (0, 0, 0);
    for seed in 0..schedules {
        let Ok(world) = panic::catch_unwind(|| run(seed, false)) else {
            eprintln!("replay: WEFT_SIM_SEED={seed} cargo test -p weft-transport --lib schedules");
            faults += 1;
            if faults == MAX_FAULTS { break } else { continue }
        };
        let messages = &world.oracle.messages;
        delivered += messages.iter().filter(|message| message.delivered).count();
        failed += messages.iter().filter(|message| message.state == State::Failed).count();
        let counters = world.reports.iter().flat_map(|stats| stats.values());
        striped += counters.filter(|counters| counters.rail_bytes[1] > 0).count();
        recycled += world.net.borrow().recycled;
        let memory = &world.net.borrow().memory;
        let taken = [memory.cma_reads, memory.cma_writes, memory.helped, memory.rdma_reads];
        ways.iter_mut().zip(taken).for_each(|(sum, count)| *sum += count);
    }
    assert_eq!(faults, 0, "schedules broke a promise");
    println!(
        "{schedules} schedules: {delivered} delivered, {failed} failed, {striped} used a second rail, {recycled} connections recycled, CMA reads, CMA writes, helps and RDMA reads {ways:?}"
    );
    assert!(
        delivered > failed && failed > 0 && striped > 0 && recycled > 0 && !ways.contains(&0),
        "the schedules are too tame"
    );
}

#[test]
fn a_seed_replays_exactly() {
    let outcome = |seed| {
        let world = run(seed, false);
        let (net, oracle) = (world.net.borrow(), &world.oracle);
        format!("{:?}", (&net.rng, &net.routes, &oracle.messages, &oracle.receives))
    };
    (0..200).for_each(|seed| assert_eq!(outcome(seed), outcome(seed)));
}
