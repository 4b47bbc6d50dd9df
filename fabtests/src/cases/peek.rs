//! `FI_PEEK`, `FI_CLAIM` and `FI_DISCARD`.

use crate::harness::*;

cases! {
    a_miss_is_an_error_entry,
    a_hit_describes_the_message_and_leaves_it,
    a_claimed_message_goes_only_to_its_claim,
    claims_are_received_in_any_order,
    a_discarded_message_is_gone_and_its_send_completes,
    a_claim_can_be_discarded,
    a_discard_completes_only_once_its_sender_will_hear_of_it [Weft],
    a_claim_can_be_truncated [Weft],
    a_peek_heeds_its_source [Caps(FI_DIRECTED_RECV)],
}

const TAG: u64 = 1 << 63 | 5;

/// Runs `receiver` for a short and a long length, once messages 0 and 1 of that length wait for it.
fn with_two_waiting(receiver: impl Fn(&Node, &Peer, usize)) {
    for len in [100, LARGE] {
        pair(
            Setup::default(),
            |node, peer| {
                let send =
                    |n| node.send(peer.addr, &pattern(n, len)).tag(TAG).data(!(n as u64)).post();
                let sends = [0, 1].map(send);
                node.mark(peer.addr);
                node.wait_all(&sends);
            },
            |node, peer| {
                node.await_mark();
                receiver(node, peer, len);
            },
        );
    }
}

/// Peeks with `flags`, and checks that it finds message `n`.
#[track_caller]
fn peek(node: &Node, flags: u64, n: u64, len: usize) -> Ticket {
    let ticket = node.recv(0).tag(TAG | 2).ignore(2).flags(FI_PEEK | flags).post();
    let done = node.wait(&ticket);
    assert_eq!((done.len, done.tag, done.data), (len, TAG, !n));
    ticket
}

#[track_caller]
fn receive(node: &Node, n: usize, len: usize) {
    node.recv(len).tag(TAG).done().assert_pattern(n, len);
}

fn a_miss_is_an_error_entry() {
    with_two_waiting(|node, _, len| {
        for flags in [0, FI_CLAIM, FI_DISCARD] {
            let miss = node.recv(0).tag(TAG + 1).flags(FI_PEEK | flags).post();
            assert_eq!(node.outcome(&miss).error, FI_ENOMSG);
        }
        (0..2).for_each(|n| receive(node, n, len));
    });
}

fn a_hit_describes_the_message_and_leaves_it() {
    with_two_waiting(|node, _, len| {
        for n in 0..2 {
            peek(node, 0, n as u64, len);
            peek(node, 0, n as u64, len);
            receive(node, n, len);
        }
    });
}

fn a_claimed_message_goes_only_to_its_claim() {
    with_two_waiting(|node, _, len| {
        let claim = peek(node, FI_CLAIM, 0, len);
        receive(node, 1, len);
        assert_eq!(node.recv(0).tag(TAG).flags(FI_PEEK).error(), FI_ENOMSG);
        let done = node.recv(len).tag(TAG).flags(FI_CLAIM).context_of(&claim).done();
        done.assert_pattern(0, len);
        assert_eq!((done.tag, done.data), (TAG, !0));
    });
}

/// Only the context tells claims apart: Open MPI passes no true tag or address with one.
fn claims_are_received_in_any_order() {
    with_two_waiting(|node, _, len| {
        let claims = [0, 1].map(|n| peek(node, FI_CLAIM, n, len));
        for (n, claim) in claims.iter().enumerate().rev() {
            let receive = node.recv(len).tag(0).from(0).flags(FI_CLAIM).context_of(claim);
            receive.done().assert_pattern(n, len);
        }
    });
}

fn a_discarded_message_is_gone_and_its_send_completes() {
    with_two_waiting(|node, _, len| {
        peek(node, FI_DISCARD, 0, len);
        receive(node, 1, len);
    });
}

fn a_claim_can_be_discarded() {
    with_two_waiting(|node, _, len| {
        let claim = peek(node, FI_CLAIM, 0, len);
        node.recv(0).tag(TAG).flags(FI_CLAIM | FI_DISCARD).context_of(&claim).done();
        receive(node, 1, len);
    });
}

/// The way back is full at the discard, and the receiver closes as soon as that has completed.
fn a_discard_completes_only_once_its_sender_will_hear_of_it() {
    let node = Node::open();
    let peer = node.spawn(|node, parent| {
        node.await_mark();
        node.mark(parent.addr);
        parent.barrier();
        let full = || node.endpoint.inject(&[], parent.addr) == Err(Error(FI_EAGAIN));
        node.until("the link to fill", || full() && (node.settle(), full()).1);
        let discard = node.recv(0).tag(TAG).flags(FI_PEEK | FI_DISCARD).post();
        node.settle();
        if !discard.is_done() {
            parent.send(&[]);
            node.wait(&discard);
        }
        node.close();
        parent.send(&[]);
        parent.await_death();
    });
    let send = node.send(peer.addr, &pattern(0, 100)).tag(TAG).flags(FI_MATCH_COMPLETE).post();
    node.mark(peer.addr);
    node.await_mark();
    peer.barrier();
    peer.recv();
    node.wait(&send);
}

fn a_claim_can_be_truncated() {
    with_two_waiting(|node, _, len| {
        let claim = peek(node, FI_CLAIM, 0, len);
        let done = node.outcome(&node.recv(10).tag(TAG).flags(FI_CLAIM).context_of(&claim).post());
        assert_eq!((done.error, done.overflow), (FI_ETRUNC, len - 10));
        done.assert_pattern(0, 10);
        receive(node, 1, len);
    });
}

fn a_peek_heeds_its_source() {
    with_two_waiting(|node, peer, len| {
        let from = |source| node.recv(0).tag(TAG).from(source).flags(FI_PEEK);
        assert_eq!(from(node.insert(&node.name())).error(), FI_ENOMSG);
        assert_eq!(from(peer.addr).done().len, len);
        (0..2).for_each(|n| receive(node, n, len));
    });
}
