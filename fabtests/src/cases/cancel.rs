//! `fi_cancel` of a send: it is either cancelled or received, and never both.

use crate::harness::*;

cases! {
    an_unmatched_send_is_cancelled_and_never_received [Weft],
    a_send_that_has_not_left_is_cancelled_without_its_peer [Weft],
    a_cancel_that_races_with_the_receive_has_one_outcome [Weft],
}

fn an_unmatched_send_is_cancelled_and_never_received() {
    const COUNT: usize = 100;
    let sender = |node: &Node, peer: &Peer| {
        let send = |n| node.send(peer.addr, &pattern(n, 20 * KIB)).flags(FI_MATCH_COMPLETE).post();
        let sends: Vec<_> = (0..COUNT).map(send).collect();
        for send in sends.iter().step_by(2).rev() {
            node.endpoint.cancel(send.context()).unwrap();
            let done = node.outcome(send);
            assert_eq!((done.error, done.flags), (FI_ECANCELED, FI_MSG | FI_SEND));
        }
        node.mark(peer.addr);
        sends.iter().skip(1).step_by(2).for_each(|send| _ = node.wait(send));
    };
    pair(Setup::default(), sender, |node, _| {
        node.await_mark();
        (1..COUNT).step_by(2).for_each(|n| node.recv(20 * KIB).done().assert_pattern(n, 20 * KIB));
    });
}

/// The fence waits for a match that never comes, so the send behind it cannot leave.
fn a_send_that_has_not_left_is_cancelled_without_its_peer() {
    let node = Setup::with(FI_FENCE).open();
    let peer = node.spawn(|_node, parent| parent.await_death());
    let _unmatched = node.send(peer.addr, &pattern(0, LARGE)).post();
    let held = node.send(peer.addr, b"held").flags(FI_FENCE).post();
    node.endpoint.cancel(held.context()).unwrap();
    assert_eq!(node.outcome(&held).error, FI_ECANCELED);
}

fn a_cancel_that_races_with_the_receive_has_one_outcome() {
    const ROUNDS: usize = 200;
    let sender = |node: &Node, peer: &Peer| {
        for round in 0..ROUNDS {
            let send = node.send(peer.addr, &pattern(round, 40 * KIB)).post();
            node.mark(peer.addr);
            (0..round % 20).for_each(|_| node.progress());
            node.endpoint.cancel(send.context()).unwrap();
            let error = node.outcome(&send).error;
            assert!(matches!(error, 0 | FI_ECANCELED), "{}", Error(error));
            node.send(peer.addr, &[u8::from(error == 0)]).tag(1).done();
            node.await_mark();
        }
    };
    pair(Setup::default(), sender, |node, peer| {
        for round in 0..ROUNDS {
            node.await_mark();
            let receive = node.recv(40 * KIB).post();
            if node.recv(1).tag(1).done().bytes == [1] {
                node.wait(&receive).assert_pattern(round, 40 * KIB);
            } else {
                node.endpoint.cancel(receive.context()).unwrap();
                assert_eq!(node.outcome(&receive).error, FI_ECANCELED);
            }
            node.mark(peer.addr);
        }
    });
}
