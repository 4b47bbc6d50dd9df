//! Deep queues, floods, and more ranks than cores.

use std::time::Instant;

use crate::harness::*;

cases! {
    unmatched_sends_are_received_in_reverse [Weft],
    a_flood_takes_bounded_memory_and_drains_in_order [Weft],
    a_million_messages_can_wait_and_their_memory_comes_back [Shm],
    deep_posted_queues_keep_wildcard_order [Weft],
    deep_unexpected_queues_keep_wildcard_order [Weft],
    ranks_on_one_core_hand_over_without_timeslices [Weft],
    a_stopped_peer_is_not_dead [Weft],
    all_pairs_send_first_at_once,
}

/// Their payloads exceed the receiver's budget, so the later ones wait at the sender.
fn unmatched_sends_are_received_in_reverse() {
    const COUNT: usize = 10_000;
    let len = |n| Random::new(n).pick(&[8, 4 * KIB, 16 * KIB, 16 * KIB, 20 * KIB]);
    pair(
        Setup::default(),
        |node, peer| {
            let send = |n| node.send(peer.addr, &pattern(n, len(n))).tag(n as u64).post();
            let sends: Vec<_> = (0..COUNT).map(send).collect();
            node.mark(peer.addr);
            node.wait_all(&sends);
        },
        |node, _| {
            node.await_mark();
            for n in (0..COUNT).rev() {
                node.recv(len(n)).tag(n as u64).done().assert_pattern(n, len(n));
            }
        },
    );
}

fn a_flood_takes_bounded_memory_and_drains_in_order() {
    const LEN: usize = 4 * KIB;
    const COUNT: usize = 256 * MIB / LEN;
    sandbox::set_variable("FI_WEFT_UNEXPECTED_CAP", "128M");
    let payload = |n: usize| n.to_ne_bytes().repeat(LEN / size_of::<usize>());
    pair(
        Setup::default(),
        |node, peer| {
            let mut flooding = true;
            for n in 0..COUNT {
                let (payload, start) = (payload(n), Instant::now());
                node.until("room to inject", || {
                    if flooding && start.elapsed() > patience() / 100 && peer.is_ready() {
                        flooding = false;
                        peer.recv();
                        peer.send(b"stalled");
                    }
                    node.endpoint.inject(&payload, peer.addr).is_ok()
                });
                if flooding && n % 1024 == 0 {
                    peer.send(&[]);
                }
            }
            flooding.then(|| peer.send(b"finished"));
        },
        |node, peer| {
            let before = usage::memory();
            Log::of(|| {
                // A receiver that is merely descheduled holds its sender up too.
                let stall = ["stalling", "FI_WEFT_UNEXPECTED_CAP"];
                node.until("the stall", || Log::so_far().mentions(&stall));
                peer.send(&[]);
                while node.listen(peer).is_empty() {}
            });
            let growth = usage::peak_memory() - before;
            assert!(growth < 192 * MIB, "grew by {} MiB", growth / MIB);
            (0..COUNT).for_each(|n| assert!(node.recv(LEN).done().bytes == payload(n), "{n}"));
        },
    );
}

fn a_million_messages_can_wait_and_their_memory_comes_back() {
    const COUNT: u64 = 1_000_000;
    pair(
        Setup::default(),
        |node, peer| {
            let inject = |n| node.endpoint.tinject(&[], peer.addr, n).is_ok();
            (0..COUNT).for_each(|n| node.until("room to inject", || inject(n)));
            node.mark(peer.addr);
        },
        |node, _| {
            let before = usage::memory();
            node.await_mark();
            assert!(usage::memory() > before + 32 * MIB);
            (0..COUNT).for_each(|n| assert_eq!(node.recv(0).any_tag().done().tag, n));
            node.until("the memory", || usage::memory() < before + 8 * MIB);
        },
    );
}

/// Tag `n` has a receive and a message of its own, and each is found at the far end of the other's
/// queue. A wildcard for the odd tags stands at each end of the receives.
fn deep(posted: bool) {
    const DEPTH: u64 = 100_000;
    pair(
        Setup::default(),
        |node, peer| {
            node.barrier(peer);
            for tag in [1].into_iter().chain((0..DEPTH).rev()).chain([3]) {
                node.send(peer.addr, &[]).tag(tag).form(Form::Inject).post();
            }
            node.send(peer.addr, &[]).done();
        },
        |node, peer| {
            let post_all = || {
                let odd = || node.recv(0).tag(1).ignore(!1).post();
                let (first, exact) = (odd(), (0..DEPTH).map(|tag| node.recv(0).tag(tag).post()));
                std::iter::once(first).chain(exact.collect::<Vec<_>>()).chain([odd()]).collect()
            };
            let early: Option<Vec<_>> = posted.then(post_all);
            node.barrier(peer);
            node.recv(0).done();
            let receives = early.unwrap_or_else(post_all);
            let tags = receives.iter().map(|receive| node.wait(receive).tag);
            assert!(tags.eq([1].into_iter().chain(0..DEPTH).chain([3])));
        },
    );
}

fn deep_posted_queues_keep_wildcard_order() {
    deep(true);
}

fn deep_unexpected_queues_keep_wildcard_order() {
    deep(false);
}

/// The ranks never yield. If the provider did not, each would spin for at least a timeslice a lap.
/// Their own processor time tells, however busy the machine is.
fn ranks_on_one_core_hand_over_without_timeslices() {
    const LAPS: usize = 100;
    // A millisecond, unless the machine is known to be slow.
    let timeslice = patience() / 30_000;
    sandbox::use_one_core();
    group(8, |rank| {
        let node = Node::open();
        let next = rank.meet(&node)[(rank.index + 1) % rank.count];
        let lap = |lap| {
            let (token, deadline) = (node.recv(8).post(), Deadline::start());
            let pass = || node.send(next, &pattern(lap, 8)).try_post().unwrap();
            let early = (rank.index == 0).then(pass);
            while !token.is_done() {
                node.progress();
                deadline.check("the token");
            }
            node.wait(&token).assert_pattern(lap, 8);
            early.unwrap_or_else(pass);
        };
        lap(0);
        let before = usage::cpu_time();
        (1..=LAPS).for_each(lap);
        let used = (usage::cpu_time() - before) / LAPS as u32;
        assert!(used < timeslice, "rank {} spun for {used:?} a lap", rank.index);
        rank.barrier(|| node.progress());
    });
}

fn a_stopped_peer_is_not_dead() {
    const COUNT: usize = 600;
    let len = |n: usize| [8, 16 * KIB, 64 * KIB][n % 3];
    let node = Node::open();
    let sleeper = node.spawn(|node, parent| {
        (0..=COUNT).for_each(|n| node.recv(len(n)).done().assert_pattern(n, len(n)));
        node.barrier(&parent);
    });
    let bystander = node.spawn_echo();
    let send = |n| node.send(sleeper.addr, &pattern(n, len(n))).post();
    node.wait(&send(0));
    sleeper.stop();
    let sends: Vec<_> = (1..=COUNT).map(send).collect();
    for _ in 0..20 {
        node.assert_echoes(&bystander);
        node.settle();
    }
    sleeper.resume();
    node.wait_all(&sends);
    node.barrier(&sleeper);
    sleeper.join();
}

/// Each round has new endpoints, so that every pair connects from both sides again.
fn all_pairs_send_first_at_once() {
    group(6, |rank| {
        for _ in 0..10 {
            let node = Node::open();
            all_to_all(&node, rank, &[8, 20 * KIB, 0, 4 * KIB, 8]);
            rank.barrier(|| node.progress());
        }
    });
}
