//! loom models of the peer list: the engine runs handlers and closes, while another thread queues
//! disconnects and reads the list.

use loom::thread;

use super::net::address;
use super::oracle::Kind;
use super::world::{Action, EVICT, Plan, STAY, World};
use crate::{Disconnect, LinkKind};

/// Runs `owner` on node 0, which has a request tagged `tag` from node 1 waiting, beside a thread
/// that disconnects node 1. `check` is also told whether that thread found the peer.
fn race(
    tag: u64,
    owner: fn(&mut World),
    check: impl Fn(&mut World, bool) + Copy + Send + Sync + 'static,
) {
    let run = move || {
        let mut world = World::new(Plan { nodes: 2, hosts: 1, room: 8, budget: 0, rails: 0 }, 0);
        world.tell(1, 0, Kind::Request, tag, 8);
        world.oracle.evictions.push((0, 1));
        let peers = world.endpoints[0].as_ref().unwrap().engine.peers().clone();
        let list = peers.clone();
        let other = thread::spawn(move || {
            assert!(list.addresses().iter().all(|&peer| peer == address(1)));
            list.disconnect(address(1))
        });
        owner(&mut world);
        check(&mut world, other.join().unwrap());
        world.act(0, Action::Close(Disconnect::Force));
        assert!(!peers.disconnect(address(1)), "a peer outlived the close");
    };
    // The engine needs more stack than loom's first thread has.
    loom::model(move || {
        thread::Builder::new().stack_size(1 << 16).spawn(run).unwrap().join().unwrap()
    });
}

fn notices_received(world: &mut World) -> u64 {
    world.act(1, Action::Progress);
    world.act(1, Action::Close(Disconnect::Force));
    world.reports.last().unwrap()[&LinkKind::Shm].notices_received
}

#[test]
fn a_handler_a_thread_and_close_send_one_notice_between_them() {
    let owner = |world: &mut World| {
        world.act(0, Action::Progress);
        world.act(0, Action::Progress);
        world.act(0, Action::Close(Disconnect::Notify));
    };
    for tag in [STAY, EVICT] {
        race(tag, owner, |world, _| {
            assert_eq!(world.reports[0][&LinkKind::Shm].notices_sent, 1);
            assert_eq!(notices_received(world), 1);
        });
    }
}

#[test]
fn a_forced_close_drops_the_disconnects_that_are_queued() {
    let owner = |world: &mut World| {
        world.act(0, Action::Progress);
        world.act(0, Action::Close(Disconnect::Force));
    };
    race(EVICT, owner, |world, _| assert_eq!(notices_received(world), 0));
}

#[test]
fn a_disconnect_that_is_queued_beside_progress_is_not_lost() {
    let owner = |world: &mut World| (0..3).for_each(|_| world.act(0, Action::Progress));
    race(STAY, owner, |world, found| {
        world.act(0, Action::Progress);
        assert_eq!(notices_received(world), u64::from(found));
    });
}
