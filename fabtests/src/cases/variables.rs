//! weft's environment variables.

use crate::harness::*;

cases! {
    libfabric_lists_them [Weft],
    a_bad_value_is_named_with_what_is_accepted [Weft],
    a_bad_network_value_is_named [Tcp],
    case_and_spaces_are_ignored [Weft],
    statistics_count_the_traffic [Weft],
    nothing_is_printed_by_default [Weft],
}

fn libfabric_lists_them() {
    let names = weft_client::variables().unwrap();
    for name in ["DISCONNECT", "TIMEOUT", "LINKS", "IFACE", "STATS"] {
        assert!(names.contains(&format!("FI_WEFT_{name}")), "{name} is not listed");
    }
}

/// Checks in a fresh process that `fi_getinfo` fails, and logs the setting with `accepted`.
fn assert_rejected(name: &str, value: &str, accepted: &str) {
    Child::spawn(|_| {
        sandbox::set_variable(name, value);
        let (result, log) = Log::of(|| target().hints(0).query().get());
        assert!(result.is_err(), "{name}={value} was taken");
        log.assert_mentions(&[name, value, accepted]);
    })
    .join();
}

fn a_bad_value_is_named_with_what_is_accepted() {
    assert_rejected("FI_WEFT_DISCONNECT", "politely", "notify");
    assert_rejected("FI_WEFT_STATS", "perhaps", "accepts");
    assert_rejected("FI_WEFT_IFACE", "nonesuch0", "subnet");
    assert_rejected("FI_WEFT_LINKS", "shm,pigeon", "accepts");
    for time in ["soon", "-1", "5h"] {
        assert_rejected("FI_WEFT_TIMEOUT", time, "ms");
    }
}

fn a_bad_network_value_is_named() {
    assert_rejected("FI_WEFT_CONN_TIMEOUT", "soon", "ms");
    assert_rejected("FI_WEFT_PEER_TIMEOUT", "soon", "ms");
    assert_rejected("FI_WEFT_PORTS", "9000-8000", "accepts");
    assert_rejected("FI_WEFT_PORTS", "70000", "accepts");
}

fn case_and_spaces_are_ignored() {
    sandbox::set_variable("FI_WEFT_DISCONNECT", " Force ");
    sandbox::set_variable("FI_WEFT_LINKS", &format!(" {} ", target().link.to_uppercase()));
    sandbox::set_variable("FI_WEFT_TIMEOUT", " 250MS");
    sandbox::set_variable("FI_WEFT_STATS", " 1 ");
    let node = Node::open();
    let echo = node.spawn_echo();
    node.assert_echoes(&echo);
    node.close_logged().assert_stats(&[("peers", 1), ("notices_sent", 0)]);
}

fn statistics_count_the_traffic() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let node = Node::open();
    let peer = node.spawn(|node, parent| {
        node.recv(100).done();
        node.recv(LARGE).done();
        node.send(parent.addr, &[0; 7]).done();
        node.barrier(&parent);
        parent.await_death();
    });
    node.send(peer.addr, &[0; 100]).done();
    node.send(peer.addr, &pattern(0, LARGE)).done();
    node.recv(7).done();
    node.barrier(&peer);
    let log = node.close_logged();
    log.assert_stats(&[("sent", 2), ("sent_bytes", 100 + LARGE)]);
    log.assert_stats(&[("received", 1), ("received_bytes", 7), ("peers", 1)]);
}

fn nothing_is_printed_by_default() {
    let node = Node::open();
    let echo = node.spawn_echo();
    let ((), log) = Log::of(|| {
        node.assert_echoes(&echo);
        node.close();
    });
    assert!(log.stats().is_none() && log.messages().next().is_none(), "{log:?}");
}
