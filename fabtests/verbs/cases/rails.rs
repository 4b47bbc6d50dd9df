//! Two devices as the rails of one endpoint.

use crate::harness::*;
use crate::machine::*;

cases! {
    both_devices_carry_a_share_by_rdma,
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
