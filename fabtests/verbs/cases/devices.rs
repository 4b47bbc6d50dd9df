//! What other devices and fabrics would bring, as far as `shim.c` can make Soft-RoCE show it.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::Resource;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::harness::*;
use crate::machine::*;

cases! {
    it_needs_no_shared_receive_queue_and_resizes_no_cq,
    no_credit_is_given_without_a_buffer,
    receive_buffers_follow_the_traffic,
    routes_have_the_service_level_and_traffic_class,
    each_rank_takes_the_nearest_adapter,
}

/// Has each of `members` in turn send its parent more than any window holds, when it is told to.
fn flood_in_turn(members: &mut Members, pipe: Pipe) {
    for (node, parent) in &*members {
        listen_all(members, &pipe);
        let send = |n| node.send(*parent, &pattern(n, flood_len(n))).post();
        node.wait_all(&(0..FLOOD).map(send).collect::<Vec<_>>());
    }
    pipe.await_death();
}

const FLOOD: usize = 90;

fn flood_len(n: usize) -> usize {
    [16 * KIB, 8, 5 * KIB][n % 3]
}

fn take_flood(node: &Node, crowd: &Crowd) {
    crowd.process.send(&[]);
    (0..FLOOD).for_each(|n| node.recv(flood_len(n)).done().assert_pattern(n, flood_len(n)));
}

/// There are enough peers for a second CQ, and for the last to begin with the narrowest window.
fn it_needs_no_shared_receive_queue_and_resizes_no_cq() {
    pretend("no-srq");
    let (node, before) = (Node::open(), counter("send_rnr_err"));
    let _first = Crowd::meet(&node, 15, |_members, pipe| pipe.await_death());
    let last = Crowd::meet(&node, 3, flood_in_turn);
    assert_eq!(resources("srq"), 0);
    (0..3).for_each(|_| take_flood(&node, &last));
    assert_eq!(counter("send_rnr_err"), before);

    // The buffers of a queue that is destroyed serve the next.
    drop(last);
    node.until("their QPs to go", || connected_qps() == 30);
    let next = Crowd::meet(&node, 1, flood_in_turn);
    take_flood(&node, &next);
}

/// The shared queue holds the first peer and the 17th, whose window cannot then widen all the way.
/// The 18th has its own queue, for which no more buffers can be registered.
fn no_credit_is_given_without_a_buffer() {
    sandbox::drop_root();
    pretend("cramped");
    let (node, before) = (Node::open(), counter("send_rnr_err"));
    let _first = Crowd::meet(&node, 16, |_members, pipe| pipe.await_death());
    let last = Crowd::meet(&node, 2, flood_in_turn);
    take_flood(&node, &last);
    sandbox::limit(Resource::Memlock, Some(KIB));
    take_flood(&node, &last);
    assert_eq!(counter("send_rnr_err"), before);
}

/// The first 16 peers have 64 buffers each. Later ones have 8, and share those for a flood.
fn receive_buffers_follow_the_traffic() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let (node, before) = (Node::open(), counter("send_rnr_err"));
    let _quiet = Crowd::meet(&node, 24, |_members, pipe| pipe.await_death());
    let busy = Crowd::meet(&node, 2, flood_in_turn);
    take_flood(&node, &busy);
    // A sender gives its window back after a second, as soon as it next probes.
    let rested = Instant::now() + Duration::from_secs(5);
    node.until("the first sender to rest", || Instant::now() > rested);
    take_flood(&node, &busy);
    assert_eq!(counter("send_rnr_err"), before);

    let for_floods = count(&node.close_logged(), "receive_buffers") - (16 * 64 + 10 * 8);
    assert!((8..128 + 16).contains(&for_floods), "{for_floods}");
}

fn routes_have_the_service_level_and_traffic_class() {
    let assert_routes = |expected: &str| {
        let node = Node::open();
        let peer = node.spawn(|node, parent| node.listen(&parent).clear());
        let ((), log) = Log::of(|| {
            with_variables(&[("FABTESTS_DEVICE", "trace")], || {
                node.send(peer.addr, &[]).flags(FI_DELIVERY_COMPLETE).done();
                node.until("the sockets to go", || sockets() == 0);
            })
        });
        assert_eq!(log.lines(), ["RC", "UD"].map(|kind| format!("route {kind}: {expected}")));
    };
    assert_routes("level 0, class 106");
    sandbox::set_variable("FI_WEFT_SL", "3");
    sandbox::set_variable("FI_WEFT_TCLASS", "160");
    assert_routes("level 3, class 160");
}

/// Two adapters are on one subnet, and sysfs is made to say that each is attached to one core.
fn each_rank_takes_the_nearest_adapter() {
    let _second = SecondPort::add();
    sandbox::unset_variable("FI_WEFT_IFACE");
    sandbox::load_providers();
    sandbox::cover("/sys/class/infiniband", "size=64k");
    let devices = ["rxe2", "rxe0"];
    for (core, device) in devices.iter().enumerate() {
        let folder = format!("/sys/class/infiniband/{device}/device");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder + "/local_cpulist", format!("{core}\n")).unwrap();
    }
    let assert_takes = |core, device| {
        let mut cores = CpuSet::new();
        cores.set(core);
        sched_setaffinity(None, &cores).unwrap();
        let _node = Node::open();
        let pairs = iproute("rdma resource show qp type UD");
        assert!(pairs.contains(device), "core {core}: {pairs}");
    };
    devices.into_iter().enumerate().for_each(|(core, device)| assert_takes(core, device));
    sandbox::set_variable("FI_WEFT_IFACE", "dummy0");
    assert_takes(0, "rxe0");
}
