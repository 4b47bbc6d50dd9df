//! Many threads on one endpoint, and one thread to each domain.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::*};
use std::thread;

use weft_client::{Cq, Endpoint, Result, Stack};

use crate::harness::*;

cases! {
    many_threads_share_an_endpoint,
    each_thread_has_its_own_domain,
    threads_with_an_endpoint_each_share_a_domain [Weft],
    threads_share_atomics_and_a_counter [Weft],
    a_sleeper_carries_the_send_of_another_thread [Weft],
    addresses_come_and_go_beside_traffic [Weft],
}

const THREADS: u64 = 4;

fn shared() -> Setup {
    Setup { threading: FI_THREAD_SAFE, ..Setup::default() }
}

/// Reads the queue, whose contexts are flags that the reader raises.
fn progress(cq: &Cq) {
    let mut entries = [fi_cq_tagged_entry::default(); 8];
    match cq.read(&mut entries) {
        Ok(count) => entries[..count].iter().for_each(|entry| {
            // SAFETY: `complete` keeps its flag until it is raised.
            let flag = unsafe { &*entry.op_context.cast::<AtomicBool>() };
            assert!(!flag.swap(true, Release), "an operation ended twice");
        }),
        Err(error) => assert_eq!(error, Error(FI_EAGAIN), "{:?}", cq.read_error()),
    }
}

/// Posts an operation with the context that it is given, and waits until any thread sees it end.
fn complete(cq: &Cq, mut post: impl FnMut(usize) -> Result) {
    let flag = AtomicBool::new(false);
    until("room to post", || match post((&raw const flag).expose_provenance()) {
        Err(Error(FI_EAGAIN)) => (progress(cq), false).1,
        posted => posted.map(|()| true).unwrap(),
    });
    until("a completion", || (progress(cq), flag.load(Acquire)).1);
}

/// Plays ping-pong on a tag of its own.
fn converse(stack: &Stack, peer: fi_addr_t, tag: u64, first: bool) {
    converse_by(&stack.endpoint, &stack.cq, peer, tag, first);
}

fn converse_by(endpoint: &Endpoint, cq: &Cq, peer: fi_addr_t, tag: u64, first: bool) {
    for round in 0..200 {
        let len = [8, 4 * KIB, 8, 64 * KIB][round % 4];
        let (payload, mut buffer) = (pattern(round << 8 | tag as usize, len), vec![0; len]);
        for sends in [first, !first] {
            // SAFETY: `complete` returns only once the operation has ended.
            complete(cq, |context| unsafe {
                if sends {
                    endpoint.tsend(&payload[..], peer, tag, context)
                } else {
                    endpoint.trecv(&mut buffer[..], FI_ADDR_UNSPEC, tag, 0, context)
                }
            });
        }
        assert!(buffer == payload, "round {round} of thread {tag}");
    }
}

fn many_threads_share_an_endpoint() {
    let side = |first| {
        move |node: &Node, peer: &Peer| {
            let (stack, peer): (&Stack, _) = (node, peer.addr);
            thread::scope(|scope| {
                (0..THREADS)
                    .for_each(|tag| _ = scope.spawn(move || converse(stack, peer, tag, first)));
            });
        }
    };
    pair(shared(), side(true), side(false));
}

fn each_thread_has_its_own_domain() {
    let names = [const { std::sync::OnceLock::new() }; THREADS as usize];
    let finished = std::sync::atomic::AtomicU64::new(0);
    let run = |index: usize| {
        let node = Node::open();
        names[index].set(node.name()).unwrap();
        let partner = node.insert(names[index ^ 1].wait());
        converse(&node, partner, 0, index.is_multiple_of(2));
        finished.fetch_add(1, Relaxed);
        node.until("the other threads", || finished.load(Relaxed) == THREADS);
    };
    thread::scope(|scope| (0..names.len()).for_each(|index| _ = scope.spawn(move || run(index))));
}

/// At these levels the program keeps each endpoint and its queue to one thread, and no more.
fn threads_with_an_endpoint_each_share_a_domain() {
    for threading in [FI_THREAD_FID, FI_THREAD_ENDPOINT, FI_THREAD_COMPLETION] {
        let node = Setup { threading, ..Setup::default() }.open();
        let lanes = [(); THREADS as usize].map(|()| {
            let cq = Cq::open(&node.domain, Default::default()).unwrap();
            (node.sibling(&cq, &cq), cq)
        });
        let addresses =
            lanes.each_ref().map(|(endpoint, _)| node.insert(&endpoint.name().unwrap()));
        thread::scope(|scope| {
            for (n, (endpoint, cq)) in lanes.iter().enumerate() {
                scope.spawn(move || converse_by(endpoint, cq, addresses[n ^ 1], 0, n % 2 == 0));
            }
        });
    }
}

fn threads_share_atomics_and_a_counter() {
    const ROUNDS: u64 = 1000;
    let setup = Setup { threading: FI_THREAD_SAFE, counters: &[FI_READ], ..Setup::with(FI_ATOMIC) };
    let node = setup.open();
    let host = node.spawn_host(&[0; 8]);
    let (stack, at): (&Stack, _) = (&node, host.at(0));
    let draw = |_| {
        let (mut one, mut ticket) = (1_u64, 0_u64);
        let (one, result) = (fi_ioc { addr: (&raw mut one).cast(), count: 1 }, &raw mut ticket);
        // SAFETY: `complete` returns only once the operation has ended.
        complete(&stack.cq, |context| unsafe {
            stack.endpoint.fetch_atomic(one, result.cast(), at, SUM, context)
        });
        ticket
    };
    let mut tickets: Vec<_> = thread::scope(|scope| {
        let threads =
            [(); THREADS as usize].map(|()| scope.spawn(|| (0..ROUNDS).map(draw).collect()));
        threads.into_iter().flat_map(|thread| -> Vec<_> { thread.join().unwrap() }).collect()
    });
    tickets.sort_unstable();
    assert!(tickets.into_iter().eq(0..THREADS * ROUNDS));
    assert_eq!(node.counters[0].read(), THREADS * ROUNDS);
}

/// The sending thread makes one call and no progress, so the sleeper must wake to do the rest.
fn a_sleeper_carries_the_send_of_another_thread() {
    const LEN: usize = 64 * MIB;
    pair(
        Setup { wait_obj: FI_WAIT_UNSPEC, ..shared() },
        |node, peer| {
            let (stack, dest, payload): (&Stack, _, _) = (node, peer.addr, pattern(0, LEN));
            thread::scope(|scope| {
                scope.spawn(|| {
                    let_it_fall_asleep();
                    // SAFETY: the payload outlives the wait for its completion.
                    unsafe { stack.endpoint.send(&payload[..], dest, 7) }.unwrap();
                });
                let mut entry = [fi_cq_tagged_entry::default()];
                assert_eq!(stack.cq.sread(&mut entry, patience_ms()), Ok(1));
                assert_eq!(entry[0].op_context as usize, 7);
            });
        },
        |node, _| node.recv(LEN).done().assert_pattern(0, LEN),
    );
}

fn addresses_come_and_go_beside_traffic() {
    pair(
        shared(),
        |node, peer| converse(node, peer.addr, 0, false),
        |node, peer| {
            let (stack, dest, name): (&Stack, _, _) = (node, peer.addr, &peer.name);
            thread::scope(|scope| {
                let talker = scope.spawn(|| converse(stack, dest, 0, true));
                until("the talker", || {
                    let twins = [(); 50].map(|()| stack.av.insert(name).unwrap());
                    twins.into_iter().for_each(|twin| stack.av.remove(twin).unwrap());
                    talker.is_finished()
                });
            });
        },
    );
}
