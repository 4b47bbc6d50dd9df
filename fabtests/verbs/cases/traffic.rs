//! What queue pairs carry, and what they hold while they do.

use std::time::Duration;

use crate::harness::*;
use crate::machine::*;

cases! {
    every_shape_goes_by_the_queue_pair,
    order_holds_across_the_switch,
    a_flood_meets_no_receiver_not_ready,
    a_long_message_is_read_while_its_sender_sleeps,
    a_registration_ends_with_its_operation,
    delivery_waits_for_the_program_and_transmission_does_not,
    sleepers_are_woken_by_the_device,
    many_peers_share_the_queues,
}

/// Around the limits of inline sends, fragments, eager messages, registration and RDMA reads.
const SIZES: [usize; 13] =
    [0, 196, 197, 4136, 4137, 8296, 16384, 16385, 16617, 262143, 262144, MIB, MIB + 1];

fn every_shape_goes_by_the_queue_pair() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let forms = [Form::Plain, Form::Vector];
    let shapes = || SIZES.into_iter().flat_map(|len| forms.map(|form| (len, form)));
    let node = Node::open();
    let peer = spawn_met(&node, |node, parent| {
        for (len, form) in shapes() {
            let bytes = node.recv(len).form(form).done().bytes;
            node.send(parent.addr, &bytes).form(form).done();
        }
        node.send(parent.addr, &pattern(0, MIB)).done();
        node.listen(&parent);
    });
    let before = socket_bytes();
    for (len, form) in shapes() {
        node.send(peer.addr, &pattern(len, len)).done();
        node.recv(len).form(form).done().assert_pattern(len, len);
    }
    let cut = node.outcome(&node.recv(LARGE).post());
    assert!(cut.error == FI_ETRUNC && cut.bytes == pattern(0, MIB)[..LARGE]);
    assert!(socket_bytes() - before < KIB, "the socket carried more than keep-alives");

    // Only a contiguous buffer is read by RDMA.
    let read = SIZES.iter().filter(|&&len| len >= 256 * KIB).sum::<usize>() + LARGE;
    node.close_logged().assert_stats(&[("pulled_bytes", read)]);
}

fn order_holds_across_the_switch() {
    sandbox::set_variable("FI_WEFT_REGISTER_MIN", "64K");
    const COUNT: usize = 200;
    let len = |n: usize| [8, 5 * KIB, 20 * KIB, 8, 70 * KIB][n % 5];
    let side = |node: &Node, peer: &Peer| {
        let receives: Vec<_> = (0..COUNT).map(|n| node.recv(len(n)).post()).collect();
        let send = |n| {
            node.progress();
            let level = [0, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE][n % 3];
            node.send(peer.addr, &pattern(n, len(n))).flags(level).post()
        };
        node.wait_all(&(0..COUNT).map(send).collect::<Vec<_>>());
        receives.iter().enumerate().for_each(|(n, recv)| node.wait(recv).assert_pattern(n, len(n)));
    };
    let before = counter("rdma_recvs");
    pair(Setup::default(), side, side);
    assert!(counter("rdma_recvs") > before + 2, "nothing but probes went by the queue pairs");
}

fn a_flood_meets_no_receiver_not_ready() {
    const COUNT: usize = 600;
    let len = |n: usize| [8, 8, 4 * KIB, 16 * KIB][n % 4];
    let flood = |node: &Node, dest, pipe: &Pipe| {
        let sends: Vec<_> =
            (0..COUNT).map(|n| node.send(dest, &pattern(n, len(n))).post()).collect();
        pipe.barrier();
        (0..COUNT).for_each(|n| node.recv(len(n)).done().assert_pattern(n, len(n)));
        node.wait_all(&sends);
        node.barrier(pipe);
    };
    let (node, before) = (Node::open(), counter("send_rnr_err"));
    let peer = spawn_met(&node, |node, parent| flood(&node, parent.addr, &parent));
    flood(&node, peer.addr, &peer);
    peer.join();
    assert_eq!(counter("send_rnr_err"), before);
}

fn a_long_message_is_read_while_its_sender_sleeps() {
    let node = Node::open();
    let peer = spawn_met(&node, |node, parent| {
        let send = node.send(parent.addr, &pattern(0, 6 * MIB)).post();
        parent.recv();
        node.wait(&send);
    });
    node.recv(6 * MIB).done().assert_pattern(0, 6 * MIB);
    peer.send(&[]);
    peer.join();
}

fn a_registration_ends_with_its_operation() {
    let node = Node::open();
    let peer = spawn_met(&node, |node, parent| {
        node.listen(&parent);
        node.recv(LARGE).done();
        node.recv(0).tag(1).flags(FI_PEEK | FI_DISCARD).done();
        node.barrier(&parent);
        parent.await_death();
    });
    let idle = resources("mr");
    let payload = pattern(0, LARGE);
    let sends = [Some(1), None, Some(2)].map(|tag| node.send(peer.addr, &payload).tag(tag).post());
    assert_eq!(resources("mr"), idle + 3);
    peer.send(&[]);
    node.wait_all(&sends[..2]);
    node.barrier(&peer);
    assert_eq!(resources("mr"), idle + 1);

    peer.kill();
    assert_eq!(node.outcome(&sends[2]).error, FI_ECONNRESET);
    // The peer's registrations have gone with it, so only our link's own buffers remain.
    assert_eq!(resources("mr"), idle / 2);
}

fn delivery_waits_for_the_program_and_transmission_does_not() {
    let node = Node::open();
    let peer = spawn_met(&node, |node, parent| {
        parent.barrier();
        parent.recv();
        (0..2).for_each(|_| _ = node.recv(8).done());
        node.set_disconnect(Disconnect::Force);
        node.close();
    });
    peer.barrier();
    node.send(peer.addr, b"first").flags(FI_TRANSMIT_COMPLETE).done();
    let delivered = node.send(peer.addr, b"second").flags(FI_DELIVERY_COMPLETE).post();
    node.settle();
    assert!(!delivered.is_done());
    peer.send(&[]);
    peer.join();
    node.wait(&delivered);
}

fn sleepers_are_woken_by_the_device() {
    let len = |n: usize| [8, 20 * KIB, 8, 8, LARGE][n % 5];
    let node = Setup { wait_obj: FI_WAIT_UNSPEC, ..Setup::default() }.open();
    let peer = spawn_met(&node, |node, parent| {
        for n in 0..50 {
            let bytes = node.block(&node.recv(len(n)).post()).bytes;
            node.block(&node.send(parent.addr, &bytes).flags(FI_DELIVERY_COMPLETE).post());
        }
        (0..200).for_each(|n| node.block(&node.recv(8 * KIB).post()).assert_pattern(n, 8 * KIB));
        parent.send(&[]);
        parent.await_death();
    });
    for n in 0..50 {
        node.block(&node.send(peer.addr, &pattern(n, len(n))).post());
        node.block(&node.recv(len(n)).post()).assert_pattern(n, len(n));
    }
    // These outrun their credit.
    let sends: Vec<_> =
        (0..200).map(|n| node.send(peer.addr, &pattern(n, 8 * KIB)).post()).collect();
    sends.iter().for_each(|send| assert_eq!(node.block(send).error, 0));
    node.listen(&peer);

    // An emulated processor is slow, but a spin would take all of the nap.
    let (nap, before) = (Duration::from_secs(1), usage::cpu_time());
    let slept = node.cq.sread(&mut [Default::default()], nap.as_millis() as _);
    assert_eq!(slept, Err(Error(FI_EAGAIN)));
    assert!(usage::cpu_time() - before < nap / 2);
}

/// There are enough peers for a second CQ, and for the last to get the smallest window.
fn many_peers_share_the_queues() {
    const COUNT: usize = 20;
    let (node, before) = (Node::open(), counter("send_rnr_err"));
    let client = |node: Node, parent: Peer| {
        parent.recv();
        (0..COUNT).for_each(|n| _ = node.send(parent.addr, &pattern(n, 16 * KIB)).done());
        node.close();
    };
    let peers: Vec<_> = (0..18).map(|_| spawn_met(&node, client)).collect();
    peers.iter().for_each(|peer| peer.send(&[]));
    for peer in peers {
        (0..COUNT)
            .for_each(|n| node.recv(16 * KIB).from(peer.addr).done().assert_pattern(n, 16 * KIB));
        node.until("its exit", || peer.ends_within(Duration::ZERO));
        peer.join();
    }
    assert_eq!(counter("send_rnr_err"), before);
}
