//! Two devices as the rails of one endpoint.

use crate::harness::*;
use crate::machine::*;

cases! {
    both_devices_carry_a_share_by_rdma,
    so_they_do_of_accesses_to_memory_that_may_not_be_pinned,
}

const LEN: usize = 4 * MIB;

/// The second rail joins during the first messages, so the count is over several.
fn both_devices_carry_a_share_by_rdma() {
    const COUNT: usize = 6;
    let reads = || iproute("rdma statistic show link rxe2/1");
    let (_port, idle) = (SecondPort::add(), reads());
    sandbox::set_variable("FI_WEFT_RAILS", "rxe0,rxe2");
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let node = Node::open();
    let peer = spawn_met(&node, |node, parent| {
        (0..COUNT).for_each(|n| _ = node.send(parent.addr, &pattern(n, LEN)).done());
        node.listen(&parent);
    });
    (0..COUNT).for_each(|n| node.recv(LEN).done().assert_pattern(n, LEN));
    assert_ne!(reads(), idle, "the second device carried nothing");
    let log = node.close_logged();
    let stats = log.stats().expect("a line of statistics");
    let shares = [stats["rail0_bytes"], stats["rail1_bytes"]];
    assert!(
        shares[0] + shares[1] == COUNT * LEN && shares.iter().all(|&it| it > LEN),
        "{shares:?}"
    );
    assert!(stats["pulled_bytes"] > shares[0], "the second rail copied its pieces");
    drop(peer);
}

fn so_they_do_of_accesses_to_memory_that_may_not_be_pinned() {
    const COUNT: usize = 4;
    let _port = SecondPort::add();
    sandbox::set_variable("FI_WEFT_RAILS", "rxe0,rxe2");
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let assert_shared = |node: Node| {
        let log = node.close_logged();
        let stats = log.stats().expect("a line of statistics");
        assert_eq!(stats["rail0_bytes"] + stats["rail1_bytes"], COUNT * LEN);
    };
    let node = Setup { mr_mode: 0, ..Setup::with(FI_RMA) }.open();
    let target = spawn_met(&node, |node, parent| {
        let region = node.register(&vec![0; LEN]);
        node.barrier(&parent);
        node.barrier(&parent);
        drop(region);
        assert_shared(node);
    });
    node.barrier(&target);
    for n in 0..COUNT {
        node.write(target.at(0), &pattern(n, LEN)).done();
        node.read(target.at(0), LEN).done().assert_pattern(n, LEN);
    }
    node.barrier(&target);
    assert_shared(node);
    target.join();
}
