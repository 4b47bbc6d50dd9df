//! Short operations behind long ones, which take another way and more time.

use crate::harness::*;

cases! {
    a_message_does_not_overtake_a_long_read [Weft],
    nor_does_a_short_read [Weft],
    a_completion_does_not_overtake_a_long_silent_receive [Weft],
}

const LONG: usize = 8 * MIB;

/// With cross-memory calls, where the link has them, and with streams.
fn both_ways(case: impl Fn()) {
    for cma in ["yes", "no"] {
        sandbox::set_variable("FI_WEFT_CMA", cma);
        case();
    }
}

fn a_message_does_not_overtake_a_long_read() {
    both_ways(|| {
        pair(
            Setup::with(FI_RMA),
            |node, peer| {
                for form in [Form::Plain, Form::Inject, Form::Plain] {
                    node.listen(peer);
                    let read = node.read(peer.at(0), LONG).post();
                    node.send(peer.addr, b"reuse it").form(form).post();
                    node.wait(&read).assert_pattern(0, LONG);
                }
            },
            |node, peer| {
                for _ in 0..3 {
                    let region = node.register(&pattern(0, LONG));
                    peer.send(&[]);
                    node.recv(8).done();
                    region.fill(0);
                }
            },
        );
    });
}

/// The target raises every byte between its polls, so what is read later is no lower.
fn nor_does_a_short_read() {
    sandbox::set_variable("FI_WEFT_STANDBY", "no");
    both_ways(|| {
        pair(
            Setup::with(FI_RMA),
            |node, peer| {
                peer.recv();
                let reads = [LONG, 1].map(|len| node.read(peer.at(LONG - len), len).post());
                peer.send(&[]);
                let [long, short] = reads.map(|read| *node.wait(&read).bytes.last().unwrap());
                node.mark(peer.addr);
                assert!(short >= long, "the later read saw {short}, and the earlier {long}");
            },
            |node, peer| {
                let region = node.register(&vec![0; LONG]);
                let end = node.recv(0).any_tag().post();
                node.barrier(peer);
                for value in 1..=u8::MAX {
                    node.progress();
                    region.fill(value);
                    if end.is_done() {
                        break;
                    }
                }
                node.wait(&end);
            },
        );
    });
}

fn a_completion_does_not_overtake_a_long_silent_receive() {
    both_ways(|| {
        pair(
            Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..Setup::default() },
            |node, peer| {
                for _ in 0..2 {
                    node.listen(peer);
                    let sends = [&pattern(0, LONG)[..], b"whole"]
                        .map(|bytes| node.send(peer.addr, bytes).flags(FI_COMPLETION).post());
                    peer.send(&[]);
                    node.wait_all(&sends);
                }
            },
            |node, peer| {
                for expected in [true, false] {
                    let post =
                        || (node.recv(LONG).post(), node.recv(5).flags(FI_COMPLETION).post());
                    let early = expected.then(post);
                    node.barrier(peer);
                    if !expected {
                        node.settle();
                    }
                    let (silent, loud) = early.unwrap_or_else(post);
                    node.wait(&loud);
                    assert!(silent.received(LONG) == pattern(0, LONG), "it was not yet whole");
                }
            },
        );
    });
}
