//! Closes, deaths and failures, with frames and RDMA reads on the queue pair.

use weft_client::Endpoint;

use crate::harness::*;
use crate::machine::*;

cases! {
    notify_delivers_all_to_a_peer_that_sleeps,
    force_delivers_what_had_arrived_before_it_fails,
    both_sides_close_with_full_queues,
    no_read_lands_after_the_receiver_closes,
    no_read_succeeds_after_the_sender_closes,
    a_peer_killed_amid_reads_dies_alone,
    a_failed_work_request_ends_one_peers_operations,
    a_silent_peer_holds_up_a_disconnect_only_for_a_registered_buffer,
    a_silent_peer_keeps_no_socket_from_draining,
    a_forked_child_leaves_the_queue_pairs_alone,
    departed_peers_leave_nothing,
}

/// More bytes than the RDMA reads in flight can cover.
const LONG: usize = 12 * MIB;

fn notify_delivers_all_to_a_peer_that_sleeps() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let node = Node::open();
    let peer = spawn_met(&node, |node, parent| {
        parent.barrier();
        let inject = |&n: &usize| node.endpoint.inject(&pattern(n, 4 * KIB), parent.addr).is_ok();
        parent.send_number((0..).take_while(inject).count() as u64);
        node.close_logged().assert_stats(&[("peers", 1), ("notices_sent", 1)]);
    });
    peer.barrier();
    let (count, source) = (peer.recv_number() as usize, peer.addr);
    peer.join();
    assert!(count >= 16, "only {count} were accepted");

    let survivor = node.recv(8).tag(1).from(source).post();
    (0..count).for_each(|n| node.recv(4 * KIB).from(source).done().assert_pattern(n, 4 * KIB));
    node.settle();
    assert!(!survivor.is_done());
    node.close_logged().assert_stats(&[("peers", 0), ("notices_received", 1)]);
}

fn force_delivers_what_had_arrived_before_it_fails() {
    let node = Node::open();
    let peer = spawn_met(&node, |node, parent| {
        parent.barrier();
        for n in 0..8 {
            node.send(parent.addr, &pattern(n, 500)).flags(FI_TRANSMIT_COMPLETE).done();
        }
        node.set_disconnect(Disconnect::Force);
        node.close();
    });
    let receives: Vec<_> = (0..9).map(|_| node.recv(500).from(peer.addr).post()).collect();
    peer.barrier();
    peer.join();
    (0..8).for_each(|n| node.wait(&receives[n]).assert_pattern(n, 500));
    assert_eq!(node.outcome(&receives[8]).error, FI_ECONNRESET);
}

fn both_sides_close_with_full_queues() {
    sandbox::set_variable("FI_WEFT_TIMEOUT", &(2 * patience().as_secs()).to_string());
    let close = |node: Node, dest, pipe: &Pipe, mode| {
        node.set_disconnect(mode);
        node.recv(2 * MIB).tag(1).post();
        node.send(dest, &pattern(0, 2 * MIB)).tag(1).post();
        pipe.barrier();
        node.progress();
        (0..50).for_each(|_| _ = node.send(dest, &[0; 16 * KIB]).try_post());
        pipe.barrier();
        let deadline = Deadline::start();
        let log = node.close_logged();
        deadline.check("close");
        assert!(!log.mentions(&["given up"]), "{log:?}");
    };
    let [notify, force] = Disconnect::BOTH;
    for [ours, theirs] in [[notify, notify], [notify, force], [force, force]] {
        let node = Node::open();
        let peer = spawn_met(&node, |node, parent| close(node, parent.addr, &parent, theirs));
        close(node, peer.addr, &peer, ours);
        peer.join();
    }
}

fn no_read_lands_after_the_receiver_closes() {
    for mode in Disconnect::BOTH {
        let node = Node::open();
        node.set_disconnect(mode);
        let peer = spawn_met(&node, |node, parent| {
            let send = node.send(parent.addr, &pattern(0, LONG)).post();
            node.mark(parent.addr);
            assert_eq!(node.outcome(&send).error, FI_ECONNRESET);
        });
        node.await_mark();
        let receive = node.recv(LONG).post();
        node.close();
        let at_close = receive.snapshot();
        peer.join();
        assert!(at_close != pattern(0, LONG), "the close came too late to show anything");
        assert!(receive.snapshot() == at_close, "{mode:?}");
    }
}

fn no_read_succeeds_after_the_sender_closes() {
    let node = Node::open();
    for (mode, begun) in Disconnect::BOTH.into_iter().flat_map(|mode| [(mode, false), (mode, true)])
    {
        let peer = spawn_met(&node, |node, parent| {
            node.set_disconnect(mode);
            let send = node.send(parent.addr, &pattern(0, LONG)).post();
            node.mark(parent.addr);
            parent.recv();
            node.close();
            send.scribble();
            parent.send(&[]);
            parent.await_death();
        });
        node.await_mark();
        let early = begun.then(|| node.recv(LONG).post());
        peer.send(&[]);
        peer.recv();
        let receive = early.unwrap_or_else(|| node.recv(LONG).post());
        assert_eq!(node.outcome(&receive).error, FI_ECONNRESET, "{mode:?}");
    }
}

fn a_peer_killed_amid_reads_dies_alone() {
    let node = Node::open();
    let bystander = spawn_met_echo(&node);
    let victim = spawn_met(&node, |node, parent| {
        node.send(parent.addr, &pattern(0, LONG)).post();
        node.mark(parent.addr);
        node.await_mark();
        parent.barrier();
        node.recv(LONG).post();
        parent.send(&[]);
        parent.await_death();
    });
    let send = node.send(victim.addr, &pattern(0, LONG)).post();
    node.mark(victim.addr);
    node.await_mark();
    victim.barrier();
    let (receive, directed) = (node.recv(LONG).post(), node.recv(8).from(victim.addr).post());
    victim.recv();
    victim.kill();
    for operation in [send, receive, directed] {
        assert_eq!(node.outcome(&operation).error, FI_ECONNRESET);
    }
    node.assert_echoes(&bystander);
}

/// Starts a peer whose port loses its address once `spawn` returns, while its socket stays up.
fn silenced<T>(spawn: impl FnOnce() -> T) -> T {
    let _address = SpareAddress::add();
    with_variables(&[("FI_WEFT_DEVICE", "rxe0:1:2")], spawn)
}

fn a_failed_work_request_ends_one_peers_operations() {
    sandbox::set_variable("FI_WEFT_DEVICE", "rxe0:1:1");
    let node = Node::open();
    let bystander = spawn_met_echo(&node);
    let victim = silenced(|| spawn_met(&node, |_node, parent| parent.await_death()));

    let post = |len| node.send(victim.addr, &pattern(0, len)).flags(FI_TRANSMIT_COMPLETE).post();
    let failing = [post(8), post(16 * KIB), post(LARGE), node.recv(8).from(victim.addr).post()];
    let ((), log) = Log::of(|| {
        node.assert_echoes(&bystander);
        failing.iter().for_each(|failing| assert_eq!(node.outcome(failing).error, FI_ECONNRESET));
    });
    log.assert_mentions(&["queue pair", &socket_address(&victim.name).to_string(), "failed"]);
    node.assert_echoes(&bystander);
}

/// A context that closes amid a send disconnects its peers. The queue pair of a silent one lives on
/// until its retries are spent, which takes seconds.
fn a_silent_peer_holds_up_a_disconnect_only_for_a_registered_buffer() {
    sandbox::forbid_close_timeout();
    sandbox::set_variable("FI_WEFT_DEVICE", "rxe0:1:1");
    for (len, lent) in [(20 * KIB, false), (LARGE, true)] {
        let node = Node::open();
        let mut hints = node.info.clone();
        (hints.ep_mut().tx_ctx_cnt, hints.ep_mut().rx_ctx_cnt) = (2, 2);
        let whole = Endpoint::open_scalable(&node.domain, &hints.query().get().unwrap()).unwrap();
        whole.bind(&node.av, 0).unwrap();
        let (tx, rx) = (whole.tx_context(0, None).unwrap(), whole.rx_context(0, None).unwrap());
        tx.bind(&node.cq, FI_TRANSMIT).and(tx.enable()).unwrap();
        rx.bind(&node.cq, FI_RECV).and(rx.enable()).unwrap();
        let (victim, pairs) = silenced(|| {
            let victim = node.spawn(|node, parent| {
                node.listen(&parent);
                parent.send(&[]);
                parent.await_death();
            });
            until("the switch to verbs", || {
                let before = socket_bytes();
                node.send(victim.addr, b"?").flags(FI_DELIVERY_COMPLETE).via(&tx).done();
                socket_bytes() == before
            });
            node.barrier(&victim);
            (victim, resources("qp"))
        });
        // Neither can complete, but only the longer is registered.
        node.send(victim.addr, &pattern(0, len)).via(&tx).post();
        tx.close().unwrap();
        assert_eq!(resources("qp"), pairs - usize::from(lent));
        node.until("the queue pair to go", || resources("qp") == pairs - 1);
    }
}

fn a_silent_peer_keeps_no_socket_from_draining() {
    sandbox::forbid_close_timeout();
    sandbox::set_variable("FI_WEFT_LINKS", "verbs,tcp");
    sandbox::set_variable("FI_WEFT_DEVICE", "rxe0:1:1");
    let node = Node::open();
    let read = |node: Node, parent: Peer| {
        node.await_mark();
        let pairs = resources("qp");
        parent.send(&[]);
        let count = parent.recv_number();
        let_it_fall_asleep();
        (0..count).for_each(|_| _ = node.recv(4 * KIB).done());
        assert_eq!(resources("qp"), pairs, "the last bytes waited for the silent peer");
    };
    // The victim's queue pair lasts only seconds once it is silent, so all that is slow comes first.
    let (victim, reader) = silenced(|| {
        let victim = spawn_met(&node, |_node, parent| parent.await_death());
        let reader = with_variables(&[("FI_WEFT_LINKS", "tcp")], || node.spawn(read));
        node.mark(reader.addr);
        node.listen(&reader);
        (victim, reader)
    });
    node.settle();
    let inject = |dest| node.endpoint.inject(&[0; 4 * KIB], dest);
    let count = std::iter::from_fn(|| inject(reader.addr).ok()).count();
    inject(victim.addr).unwrap();
    reader.send_number(count as u64);
    node.close();
    reader.join();
}

fn a_forked_child_leaves_the_queue_pairs_alone() {
    let node = Node::open();
    let peer = spawn_met(&node, |node, parent| {
        let (send, mut node) = (node.send(parent.addr, &pattern(0, LARGE)).post(), Some(node));
        Child::fork(|_| node.take().unwrap().close()).join();
        let node = node.unwrap();
        node.barrier(&parent);
        node.wait(&send);
        node.echo(&parent);
    });
    node.barrier(&peer);
    node.recv(LARGE).done().assert_pattern(0, LARGE);
    node.assert_echoes(&peer);
}

fn departed_peers_leave_nothing() {
    let held = || ["pd", "cq", "qp", "srq", "mr"].map(resources);
    let before = held();
    let node = Node::open();
    let come_and_go = |killed| {
        let peer = spawn_met(&node, |node, parent| {
            node.listen(&parent);
            node.close();
        });
        let send = node.send(peer.addr, &pattern(0, LARGE)).post();
        if killed {
            peer.kill();
        } else {
            peer.send(&[]);
            peer.join();
        }
        assert_eq!(node.outcome(&send).error, FI_ECONNRESET);
    };
    come_and_go(false);
    let idle = held();
    (0..4).for_each(|_| come_and_go(false));
    come_and_go(true);
    // The one QP that stays is for datagrams.
    assert_eq!((held(), idle[2]), (idle, before[2] + 1));
    node.close();
    assert_eq!(held(), before);
}
