//! Reads and writes of remote memory: call forms, remote CQ data, order and completion levels.

use crate::harness::*;

cases! {
    every_form_writes_every_size [Caps(FI_RMA)],
    every_form_reads_every_size [Caps(FI_RMA)],
    a_node_reaches_its_own_memory [Caps(FI_RMA)],
    a_target_needs_no_address_for_its_initiator [Weft],
    remote_data_comes_behind_its_bytes [Caps(FI_RMA)],
    remote_data_names_its_source_and_takes_no_receive [Weft],
    selective_completion_keeps_quiet [Caps(FI_RMA)],
    accesses_keep_their_order [Weft],
    a_send_follows_a_write [Caps(FI_RMA)],
    a_fence_waits_for_all_before_it [Weft],
    a_completion_means_that_the_bytes_are_placed [Weft],
    unmatched_sends_do_not_block_it [Weft],
    both_sides_flood_each_other [Weft],
    it_works_without_cross_memory_attach [Shm],
    the_statistics_count_it [Weft],
}

const SIZES: [usize; 9] = [0, 1, 8, 57, 4 * KIB, 16 * KIB, 16 * KIB + 1, LARGE + 3, 2 * MIB];
const SPACE: usize = 2 * MIB + 64;

fn open() -> Node {
    Setup::with(FI_RMA).open()
}

fn every_form_writes_every_size() {
    let (node, mut expected) = (open(), pattern(0, SPACE));
    let (host, inject_size) = (node.spawn_host(&expected), node.info.tx().inject_size);
    let forms = [Form::Plain, Form::Vector, Form::Msg, Form::Inject].map(|form| (form, 0));
    for (round, (form, flags)) in forms.into_iter().chain([(Form::Msg, FI_INJECT)]).enumerate() {
        let injects = form == Form::Inject || flags != 0;
        // The longest is first, so that a part of each is left to see.
        for len in SIZES.into_iter().rev().filter(|&len| !injects || len <= inject_size) {
            let (offset, payload) = (len % 61, pattern(round + len, len));
            let done = node.write(host.at(offset), &payload).flags(flags).form(form).done();
            assert!(form == Form::Inject || done.flags == FI_RMA | FI_WRITE, "{done:?}");
            expected[offset..][..len].copy_from_slice(&payload);
        }
        assert!(node.inspect(&host) == expected, "{form:?} with flags {flags:#x}");
    }
}

fn every_form_reads_every_size() {
    let (node, memory) = (open(), pattern(0, SPACE));
    let host = node.spawn_host(&memory);
    for form in [Form::Plain, Form::Vector, Form::Msg] {
        for len in SIZES {
            let done = node.read(host.at(SPACE - len), len).form(form).done();
            assert_eq!(done.flags, FI_RMA | FI_READ);
            assert!(done.bytes == memory[SPACE - len..], "{form:?} of {len} bytes");
        }
    }
    assert!(node.inspect(&host) == memory);
}

fn a_node_reaches_its_own_memory() {
    let node = open();
    let region = node.register(&[0; LARGE]);
    let start = Remote { peer: node.insert(&node.name()), addr: 0, key: KEY };
    for len in [8, LARGE] {
        node.write(start, &pattern(len, len)).done();
        node.read(start, len).done().assert_pattern(len, len);
    }
    assert!(region.contents() == pattern(LARGE, LARGE));
}

fn a_target_needs_no_address_for_its_initiator() {
    let node = open();
    let (host, _) = node.spawn_host_of(|node| {
        node.av.remove(0).unwrap();
        node.register(&pattern(0, LARGE))
    });
    node.read(host.at(0), LARGE).done().assert_pattern(0, LARGE);
    node.write(host.at(0), &pattern(1, LARGE)).done();
    assert!(node.inspect(&host) == pattern(1, LARGE));
}

fn remote_data_comes_behind_its_bytes() {
    const WRITES: [(Form, usize); 5] = [
        (Form::Plain, 0),
        (Form::Inject, 8),
        (Form::Msg, 100),
        (Form::Plain, LARGE),
        (Form::Msg, MIB),
    ];
    pair(
        Setup::with(FI_RMA),
        |node, peer| {
            for (form, len) in WRITES {
                node.listen(peer);
                node.write(peer.at(0), &pattern(len, len)).data(!len as u64).form(form).done();
            }
        },
        |node, peer| {
            let region = node.register(&[0; MIB]);
            for (_, len) in WRITES {
                peer.send(&[]);
                let done = node.unsolicited();
                assert_eq!(done.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
                assert_eq!((done.error, done.data), (0, !len as u64));
                assert!(region.contents()[..len] == pattern(len, len), "{len} bytes");
            }
        },
    );
}

fn remote_data_names_its_source_and_takes_no_receive() {
    let node = open();
    let (region, receive) = (node.register(&[0; 8]), node.recv(8).post());
    node.insert(&node.name());
    let writer = node.spawn(|node, parent| {
        node.write(parent.at(0), b"unheard").done();
        node.write(parent.at(0), b"heard").data(7).done();
    });
    let done = node.unsolicited();
    assert_eq!((done.source, done.len, done.data), (writer.addr, 5, 7));
    writer.join();
    node.settle();
    assert!(!receive.is_done());
    drop(region);
    node.close();
}

fn selective_completion_keeps_quiet() {
    let node = Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::with(FI_RMA) }.open();
    let host = node.spawn_host(&[0; LARGE]);
    let quiet =
        [node.write(host.at(0), &pattern(0, LARGE)).post(), node.read(host.at(0), 8).post()];
    node.read(host.at(0), LARGE).flags(FI_COMPLETION).done().assert_pattern(0, LARGE);
    node.settle();
    assert!(!quiet.iter().any(Ticket::is_done));
}

/// Nothing is awaited until all is posted, so every pair of kinds and of sizes is in flight.
fn accesses_keep_their_order() {
    const ALL: u64 = FI_ORDER_STRICT
        | FI_ORDER_RMA_RAR
        | FI_ORDER_RMA_RAW
        | FI_ORDER_RMA_WAR
        | FI_ORDER_RMA_WAW
        | FI_ORDER_ATOMIC_RAR
        | FI_ORDER_ATOMIC_RAW
        | FI_ORDER_ATOMIC_WAR
        | FI_ORDER_ATOMIC_WAW;
    let node = Setup { order: ALL, ..Setup::with(FI_RMA | FI_ATOMIC) }.open();
    let ep = node.info.ep();
    assert!(ep.max_order_raw_size.min(ep.max_order_war_size).min(ep.max_order_waw_size) >= LARGE);

    let (mut model, mut random) = (pattern(0, LARGE), Random::new(0));
    let (host, mut posted) = (node.spawn_host(&model), Vec::new());
    for step in 0..400 {
        let len = random.pick(&[8, 8, 4 * KIB, 20 * KIB, LARGE]);
        let (payload, before) = (pattern(step, len), model[..len].to_vec());
        match random.below(3) {
            0 => posted.push((node.read(host.at(0), len).post(), before)),
            1 => {
                let form = if len == 8 { Form::Inject } else { Form::Plain };
                posted.push((node.write(host.at(0), &payload).form(form).post(), Vec::new()));
                model[..len].copy_from_slice(&payload);
            }
            _ => {
                let swap = Atomic { op: FI_ATOMIC_WRITE, ..SUM };
                posted
                    .push((node.fetch(host.at(0), swap, &payload[..8]).post(), before[..8].into()));
                model[..8].copy_from_slice(&payload[..8]);
            }
        }
    }
    for (step, (ticket, expected)) in posted.iter().enumerate() {
        assert!(node.wait(ticket).bytes == *expected, "step {step}");
    }
    assert!(node.inspect(&host) == model);
}

fn a_send_follows_a_write() {
    let node = open();
    let host = node.spawn_host(&vec![0; 2 * MIB]);
    for len in SIZES {
        let write = node.write(host.at(0), &pattern(len, len)).post();
        assert!(node.inspect(&host)[..len] == pattern(len, len), "{len} bytes");
        node.wait(&write);
    }
}

/// A long send is not complete until it is received, and mere order would let a write pass it.
fn a_fence_waits_for_all_before_it() {
    pair(
        Setup::with(FI_RMA | FI_FENCE),
        |node, peer| {
            node.listen(peer);
            let posted = [
                node.send(peer.addr, &pattern(0, LARGE)).post(),
                node.write(peer.at(0), b"fenced").flags(FI_FENCE).post(),
                node.write(peer.at(6), b"behind").post(),
                node.send(peer.addr, b"last").tag(1).post(),
            ];
            node.settle();
            node.barrier(peer);
            node.wait_all(&posted);
        },
        |node, peer| {
            let (region, last) = (node.register(&[0; 12]), node.recv(4).tag(1).post());
            peer.send(&[]);
            node.barrier(peer);
            node.settle();
            assert_eq!((region.contents(), last.is_done()), (vec![0; 12], false));
            node.recv(LARGE).done().assert_pattern(0, LARGE);
            node.wait(&last);
            assert_eq!(region.contents(), b"fencedbehind");
        },
    );
}

/// The target makes progress only while it is told to, and looks at its memory without any.
fn a_completion_means_that_the_bytes_are_placed() {
    sandbox::set_variable("FI_WEFT_STANDBY", "no");
    let rounds = || {
        let levels = [0, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE].into_iter();
        levels.flat_map(|level| [(level, 8), (level, LARGE)]).enumerate()
    };
    pair(
        Setup::with(FI_RMA),
        |node, peer| {
            for (round, (level, len)) in rounds() {
                peer.recv();
                let write = node.write(peer.at(0), &pattern(round, len)).flags(level).post();
                node.settle();
                assert!(!write.is_done(), "it completed while the target slept");
                peer.send(&[]);
                node.wait(&write);
                peer.send(&[]);
            }
        },
        |node, peer| {
            let region = node.register(&[0; LARGE]);
            for (round, (_, len)) in rounds() {
                peer.barrier();
                node.listen(peer);
                assert!(region.contents()[..len] == pattern(round, len), "round {round}");
            }
        },
    );
}

fn unmatched_sends_do_not_block_it() {
    const COUNT: usize = 10_000;
    let len = |n: usize| {
        if n.is_multiple_of(100) { LARGE } else { [0, 8, KIB, 17 * KIB, 8 * KIB][n % 5] }
    };
    pair(
        Setup::with(FI_RMA | FI_ATOMIC),
        |node, peer| {
            node.listen(peer);
            let send = |n| node.send(peer.addr, &pattern(n, len(n))).tag(n as u64).post();
            let sends: Vec<_> = (0..COUNT).map(send).collect();
            node.write(peer.at(0), &pattern(1, LARGE)).done();
            node.read(peer.at(0), LARGE).done().assert_pattern(1, LARGE);
            node.fetch(peer.at(0), SUM, &[0; 8]).done().assert_pattern(1, 8);
            peer.send(&[]);
            node.wait_all(&sends);
        },
        |node, peer| {
            let _region = node.register(&[0; LARGE]);
            node.barrier(peer);
            let receive = |n| (n, node.recv(len(n)).tag(n as u64).post());
            let receives: Vec<_> = (0..COUNT).rev().map(receive).collect();
            receives.iter().for_each(|(n, it)| node.wait(it).assert_pattern(*n, len(*n)));
        },
    );
}

/// Each side's replies compete with its requests for room in the link.
fn both_sides_flood_each_other() {
    const LEN: usize = 64 * KIB;
    let side = |node: &Node, peer: &Peer| {
        let region = node.register(&pattern(0, 2 * LEN));
        node.barrier(peer);
        let both = |n| {
            (node.write(peer.at(LEN), &pattern(n, LEN)).post(), node.read(peer.at(0), LEN).post())
        };
        for (write, read) in (0..300).map(both).collect::<Vec<_>>() {
            node.wait(&write);
            node.wait(&read).assert_pattern(0, LEN);
        }
        node.barrier(peer);
        assert!(region.contents()[LEN..] == pattern(299, LEN));
    };
    pair(Setup::with(FI_RMA), side, side);
}

fn it_works_without_cross_memory_attach() {
    sandbox::deny_cross_memory_attach();
    a_target_needs_no_address_for_its_initiator();
}

/// The MPI checks rely on this count.
fn the_statistics_count_it() {
    sandbox::set_variable("FI_WEFT_STATS", "1");
    let node = Setup::with(FI_RMA | FI_ATOMIC).open();
    let host = node.spawn_host(&[0; LARGE]);
    node.write(host.at(0), &[0; LARGE]).done();
    node.read(host.at(0), 8).done();
    node.fetch(host.at(0), SUM, &[0; 8]).done();
    node.mark(host.addr);
    node.close_logged().assert_stats(&[("rma_sent", 3)]);
}
