//! What an inspection shows of states that real processes pass through too quickly to be asked.

use super::link::PLAIN_ROOM;
use super::net;
use super::oracle::Kind;
use super::world::{Action, Plan, World};
use crate::Level;

#[test]
fn a_send_shows_while_its_connection_is_recycled() {
    let plan = Plan { nodes: 2, hosts: 2, room: PLAIN_ROOM, budget: 1 << 20, rails: 0 };
    let mut world = World::new(plan, 0);
    world.tell(0, 1, Kind::Inject, 0, 8);
    world.settle(0..2);
    world.step(0, Action::Recycle);
    world.step(0, Action::Post { to: 1, kind: Kind::Send(Level::Inject), tag: 7, len: 24 });

    let (engine, mut text) = (&world.endpoints[0].as_ref().unwrap().engine, String::new());
    assert!(engine.has_deferred());
    engine.snapshot(net::address(0), &mut text).unwrap();
    assert!(text.contains(&format!("backlog peer={} bytes=24 tag=0x7", net::address(1))), "{text}");
    world.conclude();
}
