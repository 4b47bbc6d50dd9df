//! Which receive gets which message.

use crate::harness::*;

cases! {
    every_bit_of_a_tag_counts,
    ignored_bits_do_not_count,
    tagged_and_untagged_never_meet,
    the_oldest_matching_receive_wins,
    the_oldest_matching_message_wins,
    sends_of_mixed_sizes_match_in_order,
    a_directed_receive_takes_only_its_source [Caps(FI_DIRECTED_RECV)],
    an_early_message_matches_a_later_directed_receive [Weft],
    without_the_capability_the_source_is_ignored,
    completions_name_their_source [Caps(FI_SOURCE)],
    a_source_is_unknown_until_it_is_inserted [Weft],
    a_cancelled_receive_takes_no_message,
    cancel_finds_nothing_after_completion [Weft],
    cancels_among_thousands_leave_the_rest_in_order [Weft],
}

/// Posts `receives` of (tag, ignore), and sends `tags`, first one way round and then the other.
/// Receive `n` must get message `expected[n]`.
fn assert_matches(receives: &[(u64, u64)], tags: &[u64], expected: &[usize]) {
    for posted in [true, false] {
        pair(
            Setup::default(),
            |node, peer| {
                node.barrier(peer);
                for (n, &tag) in tags.iter().enumerate() {
                    node.send(peer.addr, &pattern(n, 8)).tag(tag).done();
                }
                node.send(peer.addr, &[]).done();
            },
            |node, peer| {
                let post = |&(tag, ignore)| node.recv(8).tag(tag).ignore(ignore).post();
                let post_all = || receives.iter().map(post).collect::<Vec<_>>();
                let early = posted.then(post_all);
                node.barrier(peer);
                node.recv(0).done();
                for (receive, &n) in early.unwrap_or_else(post_all).iter().zip(expected) {
                    let done = node.wait(receive);
                    assert_eq!(done.tag, tags[n]);
                    done.assert_pattern(n, 8);
                }
            },
        );
    }
}

fn every_bit_of_a_tag_counts() {
    let tags: Vec<u64> = (0..64).map(|bit| 1 << bit).chain([0, u64::MAX]).collect();
    let receives: Vec<_> = tags.iter().rev().map(|&tag| (tag, 0)).collect();
    assert_matches(&receives, &tags, &(0..tags.len()).rev().collect::<Vec<_>>());
}

fn ignored_bits_do_not_count() {
    const HIGH: u64 = 0xffff_ffff << 32;
    let receives = [(0xabc << 32 | 2, HIGH), (7 << 32 | 0xabc, !HIGH), (5, u64::MAX)];
    assert_matches(&receives, &[1 << 63, 7 << 32 | 9, 1 << 63 | 2], &[2, 1, 0]);
}

fn the_oldest_matching_receive_wins() {
    let receives = [(9, 0), (0, u64::MAX), (1, 0), (0, 1), (1, 0), (0, u64::MAX)];
    assert_matches(&receives, &[1, 1, 1, 1, 1, 9], &[5, 0, 1, 2, 3, 4]);
}

fn the_oldest_matching_message_wins() {
    let receives = [(2, 0), (0, u64::MAX), (2, 1), (1, 0), (2, 0)];
    assert_matches(&receives, &[1, 2, 3, 1, 2], &[1, 0, 2, 3, 4]);
}

fn tagged_and_untagged_never_meet() {
    pair(
        Setup::default(),
        |node, peer| {
            node.send(peer.addr, b"tagged").tag(0).done();
            node.send(peer.addr, b"untagged").done();
            node.send(peer.addr, b"again").done();
            node.send(peer.addr, b"last").tag(0).done();
        },
        |node, _| {
            assert_eq!(node.recv(8).done().bytes, b"untagged");
            assert_eq!(node.recv(8).any_tag().done().bytes, b"tagged");
            assert_eq!(node.recv(8).any_tag().done().bytes, b"last");
            assert_eq!(node.recv(8).done().bytes, b"again");
        },
    );
}

fn sends_of_mixed_sizes_match_in_order() {
    const COUNT: usize = 1000;
    const WINDOW: usize = 50;
    let len = |n| Random::new(n).pick(&[0, 8, 8, 1000, 4 * KIB, 16 * KIB, 20 * KIB, LARGE]);
    pair(
        Setup::default(),
        |node, peer| {
            let send = |n| {
                let small = len(n) <= node.info.tx().inject_size && n % 2 == 0;
                let form = if small { Form::Inject } else { Form::Plain };
                node.send(peer.addr, &pattern(n, len(n))).tag(1).form(form).post()
            };
            node.wait_all(&(0..COUNT).map(send).collect::<Vec<_>>());
        },
        |node, _| {
            for first in (0..COUNT).step_by(WINDOW) {
                let receives = [(); WINDOW].map(|()| node.recv(LARGE).tag(1).post());
                (first..).zip(receives).for_each(|(n, r)| node.wait(&r).assert_pattern(n, len(n)));
            }
        },
    );
}

/// Starts a child that sends `word` untagged and tagged, then a mark, each time it is told to.
fn spawn_talker(node: &Node, word: &'static [u8]) -> Peer<Child> {
    node.spawn(|node, parent| {
        loop {
            node.listen(&parent);
            node.send(parent.addr, word).done();
            node.send(parent.addr, word).tag(1).done();
            node.mark(parent.addr);
        }
    })
}

fn hear(node: &Node, talker: &Peer<Child>) {
    talker.send(&[]);
    node.await_mark();
}

fn a_directed_receive_takes_only_its_source() {
    let node = Node::open();
    let (one, two) = (spawn_talker(&node, b"one"), spawn_talker(&node, b"two"));
    let from_two = || [None, Some(1)].map(|tag| node.recv(3).tag(tag).from(two.addr).post());
    let posted = from_two();
    for talker in [&one, &two, &two] {
        hear(&node, talker);
    }
    for receive in posted.iter().chain(&from_two()) {
        assert_eq!(node.wait(receive).bytes, b"two");
    }
    for tag in [None, Some(1)] {
        assert_eq!(node.recv(3).tag(tag).from(one.addr).done().bytes, b"one");
    }
}

fn an_early_message_matches_a_later_directed_receive() {
    let node = Node::open();
    let (one, two) = (spawn_talker(&node, b"one"), spawn_talker(&node, b"two"));
    for talker in [&one, &two] {
        node.av.remove(talker.addr).unwrap();
        hear(&node, talker);
    }
    for (talker, word) in [(&two, b"two"), (&one, b"one")] {
        let source = node.insert(&talker.name);
        let done = node.recv(3).tag(1).from(source).done();
        assert_eq!((&done.bytes[..], done.source), (&word[..], source));
    }
}

fn without_the_capability_the_source_is_ignored() {
    let node = Setup { caps: FI_MSG | FI_TAGGED, ..Setup::default() }.open();
    let (one, two) = (spawn_talker(&node, b"one"), spawn_talker(&node, b"two"));
    hear(&node, &one);
    assert_eq!(node.recv(3).tag(1).from(two.addr).done().bytes, b"one");
}

fn completions_name_their_source() {
    let node = Node::open();
    let talkers = [spawn_talker(&node, b"one"), spawn_talker(&node, b"two")];
    for talker in talkers.iter().rev() {
        let posted = node.recv(3).post();
        hear(&node, talker);
        assert_eq!(node.wait(&posted).source, talker.addr);
        assert_eq!(node.recv(3).tag(1).done().source, talker.addr);
    }
}

fn a_source_is_unknown_until_it_is_inserted() {
    let node = Node::open();
    let talker = spawn_talker(&node, b"one");
    let source = || {
        hear(&node, &talker);
        node.recv(3).done().source
    };
    assert_eq!(source(), talker.addr);
    node.av.remove(talker.addr).unwrap();
    assert_eq!(source(), FI_ADDR_NOTAVAIL);
    node.insert(&node.name());
    let again = node.insert(&talker.name);
    assert_eq!(source(), again);
}

fn a_cancelled_receive_takes_no_message() {
    let node = Node::open();
    let talker = spawn_talker(&node, b"one");
    let kept = [None, Some(1)].map(|tag| {
        let [cancelled, kept] = [(); 2].map(|()| node.recv(3).tag(tag).post());
        node.endpoint.cancel(cancelled.context()).unwrap();
        let done = node.outcome(&cancelled);
        assert_eq!((done.error, done.flags & FI_RECV), (FI_ECANCELED, FI_RECV));
        kept
    });
    hear(&node, &talker);
    kept.iter().for_each(|receive| assert_eq!(node.wait(receive).bytes, b"one"));
}

fn cancel_finds_nothing_after_completion() {
    let node = Node::open();
    let talker = spawn_talker(&node, b"one");
    let (finished, bystander) = (node.recv(3).post(), node.recv(3).tag(2).post());
    hear(&node, &talker);
    node.wait(&finished);
    assert!(matches!(node.endpoint.cancel(finished.context()), Ok(()) | Err(Error(FI_ENOENT))));
    node.settle();
    assert!(!bystander.is_done());
}

/// Receives are cancelled before and after a deep search, and others take their places.
fn cancels_among_thousands_leave_the_rest_in_order() {
    const TAGS: usize = 100;
    let (node, mut random) = (Node::open(), Random::new(0));
    let myself = node.insert(&node.name());
    let mut posted = vec![std::collections::VecDeque::new(); TAGS];
    for _ in 0..3 {
        for tag in (0..TAGS).cycle().take(20 * TAGS) {
            let source = random.pick(&[FI_ADDR_UNSPEC, myself]);
            posted[tag].push_back(node.recv(8).tag(tag as u64).from(source).post());
        }
        for (tag, receives) in posted.iter_mut().enumerate().rev() {
            for n in 0..7 {
                let cancelled = receives.remove(random.below(receives.len())).unwrap();
                node.endpoint.cancel(cancelled.context()).unwrap();
                assert_eq!(node.outcome(&cancelled).error, FI_ECANCELED);
                node.send(myself, &pattern(n, 8)).tag(tag as u64).done();
                node.wait(&receives.pop_front().unwrap()).assert_pattern(n, 8);
            }
        }
    }
    assert!(!posted.iter().flatten().any(Ticket::is_done));
}
