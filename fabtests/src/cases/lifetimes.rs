//! Objects close after their children, and give back what they took.

#![allow(unsafe_code)]

use weft_client::{Av, Cq, Domain, Endpoint, Fabric, Mr, call};

use crate::harness::*;

cases! {
    closing_in_the_wrong_order_leaves_all_usable [Weft],
    each_kind_of_child_holds_its_domain,
    an_endpoint_closes_before_it_is_enabled,
    one_of_several_endpoints_closes_alone,
    close_gives_back_descriptors_and_mappings [Weft],
}

#[track_caller]
fn assert_busy(object: &impl Object) {
    // SAFETY: the object has a child. If it closes all the same, the case ends before it is used.
    assert_eq!(unsafe { call!(object.fid() => ops.close()) }, Err(Error(FI_EBUSY)));
}

fn closing_in_the_wrong_order_leaves_all_usable() {
    let node = Node::open();
    let echo = node.spawn_echo();
    node.assert_echoes(&echo);
    let ((), log) = Log::of(|| {
        assert_busy(&node.fabric);
        assert_busy(&node.domain);
        assert_busy(&node.av);
        assert_busy(&node.cq);
    });
    assert_eq!(log.messages().count(), 4, "{log:?}");
    node.assert_echoes(&echo);
    node.assert_echoes(&node.spawn_echo());
    node.close();
}

fn each_kind_of_child_holds_its_domain() {
    fn holds(domain: &Domain, child: impl Object) {
        assert_busy(domain);
        child.close().unwrap();
    }
    let info = Setup::default().info();
    let fabric = Fabric::open(&info).unwrap();
    let domain = Domain::open(&fabric, &info).unwrap();
    assert_busy(&fabric);
    holds(&domain, Av::open(&domain, fi_av_attr::default()).unwrap());
    holds(&domain, <Cq>::open(&domain, fi_cq_attr::default()).unwrap());
    holds(&domain, Endpoint::open(&domain, &info).unwrap());
    // SAFETY: the memory is static.
    holds(&domain, unsafe { Mr::register(&domain, &b"region"[..], FI_SEND, 1) }.unwrap());
    domain.close().unwrap();
    fabric.close().unwrap();
}

fn an_endpoint_closes_before_it_is_enabled() {
    let node = Node::open();
    let endpoint = Endpoint::open(&node.domain, &node.info).unwrap();
    endpoint.bind(&node.av, 0).unwrap();
    endpoint.bind(&node.cq, FI_TRANSMIT | FI_RECV).unwrap();
    endpoint.close().unwrap();
    node.assert_echoes(&node.spawn_echo());
    node.close();
}

fn one_of_several_endpoints_closes_alone() {
    let node = Node::open();
    let echo = node.spawn_echo();
    let sibling = node.sibling(&node.cq, &node.cq);
    assert_ne!(sibling.name().unwrap(), node.name());

    let (myself, greeting) = (node.insert(&node.name()), node.recv(8).post());
    node.until("room to inject", || sibling.inject(b"sibling", myself).is_ok());
    assert_eq!(node.wait(&greeting).bytes, b"sibling");
    node.assert_echoes(&echo);
    sibling.close().unwrap();
    node.assert_echoes(&echo);
    node.close();
}

fn close_gives_back_descriptors_and_mappings() {
    sandbox::load_providers();
    let held = || (usage::descriptors(), usage::shared_mappings(), usage::status("Threads"));
    for mode in Disconnect::BOTH {
        let before = held();
        let node = Node::open();
        node.set_disconnect(mode);
        let peers: Vec<_> = (0..4).map(|_| node.spawn_echo()).collect();
        peers.iter().for_each(|peer| node.assert_echoes(peer));
        let _unmatched = node.send(peers[0].addr, &pattern(0, LARGE)).post();
        node.close();
        drop(peers);
        assert_eq!(held(), before, "{mode:?}");
    }
}
