//! The teardown of a large job, in which every endpoint has a channel with every other.
//!
//! Endpoints take part a group at a time, which bounds the memory: a group talks to all that have
//! not closed, accepts the connections that earlier groups left, and closes in random order while its
//! members still poll. `WEFT_SIM_GROUP=2048` has all connected at once, in several GiB.

use super::oracle::{Kind, State};
use super::schedule::setting;
use super::world::{Action, Plan, World};
use crate::{Counters, Disconnect, Level};

const NODES: usize = 2048;

fn tear_down(how: Disconnect) -> Counters {
    let group = setting("WEFT_SIM_GROUP").unwrap_or(128) as usize;
    let mut world =
        World::new(Plan { nodes: NODES, hosts: 4, room: 8, budget: 1 << 20, rails: 0 }, 0);
    let mut rng = fastrand::Rng::with_seed(0);
    for first in (0..NODES).step_by(group) {
        let members = first..NODES.min(first + group);
        for node in members.clone() {
            // The rest of the job has yet to poll, so its acknowledgements are not awaited.
            for to in (first..NODES).filter(|&to| to != node) {
                let level = if members.contains(&to) { Level::Delivery } else { Level::Inject };
                world.act(node, Action::Post { to, kind: Kind::Send(level), tag: 0, len: 8 });
            }
        }
        world.settle(members.clone());
        let mut order: Vec<_> = members.collect();
        rng.shuffle(&mut order);
        order.iter().for_each(|&node| _ = world.receive_rest(node));
        while let Some(node) = order.pop() {
            world.act(node, Action::Close(how));
            world.act(node, Action::Carry(NODES));
            if let Some(&bystander) = rng.choice(&order) {
                world.act(bystander, Action::Progress);
                world.audit(bystander);
            }
        }
    }
    let messages = &world.oracle.messages;
    assert!(messages.len() >= NODES * (NODES - 1) / 2);
    assert!(messages.iter().all(|message| message.state == State::Succeeded && message.delivered));
    let mut total = Counters::default();
    world.reports.iter().flat_map(|stats| stats.values()).for_each(|&counters| total += counters);
    total
}

#[test]
fn all_to_all_teardown_by_notify() {
    let total = tear_down(Disconnect::Notify);
    assert_eq!(total.notices_sent, total.peers);
    assert!(total.notices_received > 0);
}

#[test]
fn all_to_all_teardown_by_force() {
    let total = tear_down(Disconnect::Force);
    assert_eq!((total.notices_sent, total.notices_received), (0, 0));
    assert!(total.peers as usize >= NODES * (NODES - 1) / 2);
}
