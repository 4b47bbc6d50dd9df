//! The peer list, and what each of the two close paths does to it.

#![allow(unsafe_code)]

use crate::harness::*;

cases! {
    notify_is_the_default [Weft],
    the_variable_chooses_the_path [Weft],
    the_domain_chooses_the_path_over_the_variable [Weft],
    a_domain_tells_its_path [Weft],
    every_peer_gets_one_notice [Weft],
    a_receive_survives_notify_for_a_restart [Weft],
    force_delivers_what_had_arrived_before_it_fails [Weft],
}

/// A server closes, having heard from a client that it never inserted. Each side must see `expected`.
fn assert_path(expected: Disconnect, variable: Option<&str>, by_domain: Option<Disconnect>) {
    let notices = usize::from(expected == Disconnect::Notify);
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let server = Child::spawn(|client| {
        variable.inspect(|value| sandbox::set_variable("FI_WEFT_DISCONNECT", value));
        let node = Node::open();
        by_domain.inspect(|&mode| node.set_disconnect(mode));
        client.send(&node.name());
        assert_eq!(node.recv(5).done().source, FI_ADDR_NOTAVAIL);
        node.listen(&client);
        node.close_logged().assert_stats(&[("peers", 1), ("notices_sent", notices)]);
    });
    let client = Child::spawn(|parent| {
        let node = Node::open();
        let server = node.insert(&parent.recv());
        node.send(server, b"hello").flags(FI_DELIVERY_COMPLETE).done();
        let (directed, wildcard) = (node.recv(8).from(server).post(), node.recv(8).post());
        let unmatched = node.send(server, &pattern(0, LARGE)).tag(1).post();
        parent.barrier();

        assert_eq!(node.outcome(&unmatched).error, FI_ECONNRESET);
        if expected == Disconnect::Force {
            assert_eq!(node.outcome(&directed).error, FI_ECONNRESET);
        }
        assert_eq!(node.send(server, b"anyone?").error(), FI_ECONNREFUSED);
        let afterwards = node.recv(8).from(server).post();
        node.settle();
        assert!(![directed, wildcard, afterwards].iter().any(Ticket::is_done));
        node.close_logged().assert_stats(&[("peers", 0), ("notices_received", notices)]);
    });
    client.send(&server.recv());
    client.recv();
    server.send(&[]);
    server.join();
    client.send(&[]);
    client.join();
}

fn notify_is_the_default() {
    assert_path(Disconnect::Notify, None, None);
}

fn the_variable_chooses_the_path() {
    for value in ["notify", "1", "yes"] {
        assert_path(Disconnect::Notify, Some(value), None);
    }
    for value in ["force", "0", "no"] {
        assert_path(Disconnect::Force, Some(value), None);
    }
}

fn the_domain_chooses_the_path_over_the_variable() {
    assert_path(Disconnect::Force, None, Some(Disconnect::Force));
    assert_path(Disconnect::Notify, Some("force"), Some(Disconnect::Notify));
}

fn a_domain_tells_its_path() {
    // SAFETY: the value is an int.
    let path = |node: &Node| unsafe { node.domain.get_val::<i32>(Disconnect::NAME) };
    let (changed, other) = (Node::open(), Node::open());
    changed.set_disconnect(Disconnect::Force);
    assert_eq!((path(&changed), path(&other)), (Ok(0), Ok(1)));
}

/// All pairs connect from both sides, and still count as one peer each.
fn every_peer_gets_one_notice() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    group(5, |rank| {
        let node = Node::open();
        all_to_all(&node, rank, &[8]);
        let addresses: Vec<_> = (0..rank.count as fi_addr_t).collect();
        let unmatched = |&earlier| node.send(earlier, &pattern(0, LARGE)).post();
        let watches: Vec<_> = addresses[..rank.index].iter().map(unmatched).collect();
        rank.barrier(|| node.progress());

        // The ranks close in order: each once the closes of all before it have returned.
        (0..rank.index).for_each(|_| rank.barrier(|| node.progress()));
        watches.iter().for_each(|watch| assert_eq!(node.outcome(watch).error, FI_ECONNRESET));
        node.settle();
        let (log, left) = (node.close_logged(), rank.count - 1 - rank.index);
        (rank.index..rank.count).for_each(|_| _ = rank.gather(&[]));
        log.assert_stats(&[
            ("peers", left),
            ("notices_sent", left),
            ("notices_received", rank.index),
        ]);
    });
}

fn a_receive_survives_notify_for_a_restart() {
    let (vacancy, node) = (Vacancy::new(), Node::open());
    let setup = vacancy.setup();
    let source = node.insert(&vacancy.name);
    let receives = [(); 3].map(|()| node.recv(8).from(source).post());
    for (life, receive) in receives.iter().enumerate() {
        let peer = node.spawn_with(setup, |node, parent| {
            node.send(parent.addr, &pattern(life, 8)).done();
            node.close();
        });
        node.wait(receive).assert_pattern(life, 8);
        peer.join();
        node.settle();
    }
}

fn force_delivers_what_had_arrived_before_it_fails() {
    let node = Node::open();
    let peer = node.spawn(|node, parent| {
        node.set_disconnect(Disconnect::Force);
        node.await_mark();
        parent.recv();
        (0..4).for_each(|n| _ = node.send(parent.addr, &pattern(n, 100)).done());
        node.close();
    });
    let (source, receives) = (peer.addr, [(); 5].map(|()| node.recv(100).from(peer.addr).post()));
    node.mark(source);
    peer.send(&[]);
    peer.join();
    (0..4).for_each(|n| node.wait(&receives[n]).assert_pattern(n, 100));
    assert_eq!(node.outcome(&receives[4]).error, FI_ECONNRESET);
}
