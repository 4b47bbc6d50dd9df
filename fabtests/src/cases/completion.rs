//! Whether a completion is reported, and when.

use crate::harness::*;

cases! {
    selective_completion_reports_only_what_asks,
    default_flags_apply_to_calls_that_take_none,
    errors_are_reported_without_being_asked [Weft],
    the_inject_flag_frees_the_buffer_and_still_reports,
    every_level_completes [Weft],
    the_default_level_needs_no_receiver [Weft],
    delivery_waits_for_the_receiver_but_not_for_a_match [Weft],
    delivery_can_be_the_default [Weft],
    match_completion_waits_for_the_receive [Weft],
    delivery_is_acknowledged_by_a_receiver_that_closes_at_once [Weft],
    no_lost_message_is_reported_as_transmitted [Weft],
}

fn selective(op_flags: u64) -> Setup {
    Setup { bind_flags: FI_SELECTIVE_COMPLETION, op_flags, ..Setup::default() }
}

/// Moves three messages, and checks which of them each side is told of.
fn assert_reports(setup: Setup, expected: [bool; 3]) {
    let check = |node: &Node, peer: &Peer, tickets: [Ticket; 3]| {
        node.until("the last entry", || tickets[2].is_done());
        node.barrier(peer);
        node.settle();
        assert_eq!(tickets.each_ref().map(Ticket::is_done), expected);
    };
    pair(
        setup,
        |node, peer| {
            let send = || node.send(peer.addr, b"word");
            let tickets =
                [send().post(), send().flags(0).post(), send().flags(FI_COMPLETION).post()];
            check(node, peer, tickets);
        },
        |node, peer| {
            let recv = || node.recv(4);
            let tickets =
                [recv().post(), recv().flags(0).post(), recv().flags(FI_COMPLETION).post()];
            let first = tickets[0].clone();
            check(node, peer, tickets);
            assert!(first.snapshot().windows(4).any(|bytes| bytes == b"word"));
        },
    );
}

fn selective_completion_reports_only_what_asks() {
    assert_reports(selective(0), [false, false, true]);
    assert_reports(Setup::default(), [true, true, true]);
}

fn default_flags_apply_to_calls_that_take_none() {
    assert_reports(selective(FI_COMPLETION), [true, false, true]);
}

fn errors_are_reported_without_being_asked() {
    let node = selective(0).open();
    let myself = node.insert(&node.name());
    node.send(myself, b"too long").post();
    assert_eq!(node.recv(3).error(), FI_ETRUNC);
    let vacancy = Vacancy::new();
    assert_eq!(node.send(node.insert(&vacancy.name), b"lost").error(), FI_ECONNREFUSED);
}

/// There are more messages than a link holds, so some are copied to wait for room.
fn the_inject_flag_frees_the_buffer_and_still_reports() {
    const COUNT: usize = 200;
    pair(
        Setup::default(),
        |node, peer| {
            let len = node.info.tx().inject_size;
            let send = |n| node.send(peer.addr, &pattern(n, len)).flags(FI_INJECT).post();
            node.wait_all(&(0..COUNT).map(send).collect::<Vec<_>>());
        },
        |node, _| {
            let len = node.info.tx().inject_size;
            (0..COUNT).for_each(|n| node.recv(len).done().assert_pattern(n, len));
        },
    );
}

fn every_level_completes() {
    let levels =
        [FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE];
    let steps = || levels.iter().flat_map(|&level| [0, 8, 16 * KIB, LARGE].map(|len| (level, len)));
    pair(
        Setup::default(),
        |node, peer| {
            let myself = node.insert(&node.name());
            for (level, len) in steps() {
                node.send(peer.addr, &pattern(len, len)).flags(level).done();
                let own = node.recv(len).post();
                node.send(myself, &pattern(len, len)).flags(level).done();
                node.wait(&own).assert_pattern(len, len);
            }
        },
        |node, _| steps().for_each(|(_, len)| node.recv(len).done().assert_pattern(len, len)),
    );
}

/// How far a receiver had come when a send to it completed.
#[derive(Debug, PartialEq, PartialOrd)]
enum Stage {
    Asleep,
    Polling,
    Matched,
}

fn assert_completes_at(expected: Stage, setup: Setup, flags: Option<u64>) {
    let node = setup.open();
    let peer = node.spawn(|node, parent| {
        node.await_mark();
        node.listen(&parent);
        parent.barrier();
        node.listen(&parent);
        assert_eq!(node.recv(4).done().bytes, b"word");
        node.barrier(&parent);
    });
    node.mark(peer.addr);
    peer.barrier();

    let send = node.send(peer.addr, b"word");
    let send = flags.map_or(send.clone(), |flags| send.flags(flags)).post();
    for stage in [Stage::Asleep, Stage::Polling, Stage::Matched] {
        if stage == expected {
            node.until("the send", || send.is_done());
        }
        node.settle();
        assert_eq!(send.is_done(), stage >= expected, "with the receiver {stage:?}");
        peer.send(&[]);
    }
    node.wait(&send);
    peer.join();
}

fn the_default_level_needs_no_receiver() {
    assert_completes_at(Stage::Asleep, Setup::default(), None);
}

fn delivery_waits_for_the_receiver_but_not_for_a_match() {
    assert_completes_at(Stage::Polling, Setup::default(), Some(FI_DELIVERY_COMPLETE));
}

/// As MPICH has it.
fn delivery_can_be_the_default() {
    let setup = Setup { op_flags: FI_DELIVERY_COMPLETE, ..Setup::default() };
    assert_completes_at(Stage::Polling, setup, None);
}

fn match_completion_waits_for_the_receive() {
    assert_completes_at(Stage::Matched, Setup::default(), Some(FI_MATCH_COMPLETE));
}

fn delivery_is_acknowledged_by_a_receiver_that_closes_at_once() {
    let node = Node::open();
    for mode in Disconnect::BOTH {
        for level in [FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE] {
            for len in [8, 16 * KIB, LARGE].repeat(5) {
                let peer = node.spawn(|node, _| {
                    node.set_disconnect(mode);
                    node.recv(len).done();
                });
                let error = node.send(peer.addr, &pattern(0, len)).flags(level).error();
                assert_eq!(error, 0, "{mode:?}, level {level:#x}, {len} bytes");
                peer.join();
            }
        }
    }
}

fn no_lost_message_is_reported_as_transmitted() {
    let node = Setup { auth_key: Some(b"ours"), ..Setup::default() }.open();
    let transmit = |to| node.send(to, b"lost").flags(FI_TRANSMIT_COMPLETE).error();
    let strange = Setup { auth_key: Some(b"theirs"), ..Setup::default() };
    let stranger = node.spawn_with(strange, |node, parent| _ = node.listen(&parent));
    assert_eq!(transmit(stranger.addr), FI_EACCES);

    // The node makes no progress between the close and the send.
    let closer = node.spawn(|node, parent| {
        node.await_mark();
        parent.barrier();
    });
    node.send(closer.addr, b"early").flags(FI_TRANSMIT_COMPLETE).done();
    node.mark(closer.addr);
    closer.barrier();
    let gone = closer.addr;
    closer.join();
    assert_ne!(transmit(gone), 0);
}
