//! Bindings that come after `fi_enable`, which stock providers take and OpenSHMEM relies on.

use weft_client::{Counter, Endpoint, SharedTx};

use crate::harness::*;

cases! {
    a_late_counter_counts_every_later_operation [Weft],
    late_shared_contexts_and_regions_are_taken [Weft],
}

fn a_late_counter_counts_every_later_operation() {
    let mut node = Setup::with(FI_RMA).open();
    let host = node.spawn_host(&[0; 8]);
    // Enough to open the fast paths, which count nothing.
    let inject = |node: &Node| node.send(host.addr, b"early").form(Form::Inject).post();
    (0..100).for_each(|_| _ = inject(&node));
    let counter = Counter::open(&node.domain, FI_WAIT_UNSPEC).unwrap();
    node.endpoint.bind(&counter, FI_SEND | FI_WRITE).unwrap();
    (0..100).for_each(|_| _ = inject(&node));
    node.write(host.at(0), &[1; 8]).done();
    assert_eq!(counter.read(), 101);
    node.counters.push(counter);
}

fn late_shared_contexts_and_regions_are_taken() {
    let node = Setup::with(FI_RMA).open();
    let region = node.register(&[0; 8]);
    let transmit = SharedTx::open(&node.domain, *node.info.tx()).unwrap();
    let receive = Endpoint::open_shared_rx(&node.domain, *node.info.rx()).unwrap();
    let endpoint = node.sibling(&node.cq, &node.cq);
    node.send(node.insert(&endpoint.name().unwrap()), b"early").flags(FI_DELIVERY_COMPLETE).done();
    endpoint.bind(&transmit, 0).and(endpoint.bind(&receive, 0)).unwrap();
    endpoint.bind(region.mr(), 0).unwrap();
    assert_eq!(node.recv(5).via(&receive).done().bytes, b"early");
    transmit.close().unwrap();
}
