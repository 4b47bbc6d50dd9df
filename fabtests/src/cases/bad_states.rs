//! A call at the wrong time gets the manual's error code and a log line, and may be made again.

#![allow(unsafe_code)]

use weft_client::Endpoint;

use crate::harness::*;

cases! {
    an_endpoint_is_set_up_one_refusal_at_a_time [Weft],
    an_enabled_endpoint_keeps_its_queues_and_its_vector [Weft],
    objects_of_another_domain_cannot_be_bound [Weft],
    a_capability_that_was_not_asked_for_is_refused [Weft],
    a_queue_with_no_wait_object_cannot_block [Weft],
}

fn an_endpoint_is_set_up_one_refusal_at_a_time() {
    amid_traffic(|node, peer| {
        let ep = Endpoint::open(&node.domain, &node.info).unwrap();
        let assert_disabled = || {
            assert_refused(FI_EOPBADSTATE, "enabled", || ep.tinject(b"early", peer, 0));
            // SAFETY: the payload is static, and the receive has no buffer.
            unsafe {
                assert_refused(FI_EOPBADSTATE, "enabled", || ep.send(&b"early"[..], peer, 1));
                assert_refused(FI_EOPBADSTATE, "enabled", || ep.recvv(&[], FI_ADDR_UNSPEC, 1));
            }
        };
        assert_disabled();
        assert_refused(FI_EBADFLAGS, "FI_TRANSMIT", || ep.bind(&node.cq, 0));
        ep.bind(&node.cq, FI_TRANSMIT).unwrap();
        assert_refused(FI_EINVAL, "already", || ep.bind(&node.cq, FI_TRANSMIT));
        assert_refused(FI_ENOCQ, "FI_RECV", || ep.enable());
        ep.bind(&node.cq, FI_RECV).unwrap();
        assert_refused(FI_ENOAV, "address vector", || ep.enable());
        ep.bind(&node.av, 0).unwrap();
        assert_refused(FI_EINVAL, "already", || ep.bind(&node.av, 0));
        assert_disabled();
        ep.enable().unwrap();

        let myself = node.insert(&node.name());
        node.until("room to inject", || ep.inject(b"at last", myself).is_ok());
        assert_eq!(node.recv(7).done().bytes, b"at last");
        ep.close().unwrap();
    });
}

fn an_enabled_endpoint_keeps_its_queues_and_its_vector() {
    amid_traffic(|node, _| {
        assert_refused(FI_EOPBADSTATE, "enabled", || node.endpoint.bind(&node.cq, FI_RECV));
        assert_refused(FI_EOPBADSTATE, "enabled", || node.endpoint.bind(&node.av, 0));
    });
}

fn objects_of_another_domain_cannot_be_bound() {
    amid_traffic(|node, _| {
        let other = Node::open();
        let ep = Endpoint::open(&node.domain, &node.info).unwrap();
        assert_refused(FI_EINVAL, "domain", || ep.bind(&other.av, 0));
        assert_refused(FI_EINVAL, "domain", || ep.bind(&other.cq, FI_RECV));
        assert_refused(FI_EINVAL, "bound to", || ep.bind(&node.fabric, 0));
        other.close();
        ep.close().unwrap();
    });
}

fn a_capability_that_was_not_asked_for_is_refused() {
    let node = Setup { caps: FI_MSG | FI_RECV, ..Setup::default() }.open();
    let peer = node.spawn_with(Setup::default(), |node, parent| {
        node.send(parent.addr, b"one way").done();
    });
    assert_refused(FI_EOPNOTSUPP, "send", || node.send(peer.addr, b"astray").try_post());
    assert_eq!(node.recv(7).done().bytes, b"one way");
    peer.join();
}

fn a_queue_with_no_wait_object_cannot_block() {
    amid_traffic(|node, _| {
        assert_refused(FI_EINVAL, "FI_WAIT_NONE", || node.cq.sread(&mut [Default::default()], -1));
    });
}
