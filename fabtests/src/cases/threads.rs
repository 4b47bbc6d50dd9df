//! Threads that share an endpoint, a domain, or nothing.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use weft_client::{Endpoint, Stack};

use crate::harness::*;

cases! {
    many_threads_share_an_endpoint,
    each_thread_has_its_own_domain,
    threads_with_an_endpoint_each_share_a_domain [Weft],
    threads_open_use_and_close_their_own_endpoints [Weft],
    a_binding_joins_queues_that_other_threads_use [Weft],
    threads_share_atomics_and_a_counter [Weft],
    a_sleeper_carries_the_send_of_another_thread [Weft],
    addresses_come_and_go_beside_traffic [Weft],
}

const THREADS: u64 = 4;

fn shared() -> Setup {
    Setup { threading: FI_THREAD_SAFE, ..Setup::default() }
}

/// Plays ping-pong on a tag of its own.
fn ping_pong(stack: &Stack, peer: fi_addr_t, tag: u64, first: bool) {
    Flow { tag, ..Flow::new(&stack.endpoint, &stack.cq, peer) }.ping_pong(first);
}

fn many_threads_share_an_endpoint() {
    let side = |first| {
        move |node: &Node, peer: &Peer| {
            let (stack, peer): (&Stack, _) = (node, peer.addr);
            thread::scope(|scope| {
                (0..THREADS)
                    .for_each(|tag| _ = scope.spawn(move || ping_pong(stack, peer, tag, first)));
            });
        }
    };
    pair(shared(), side(true), side(false));
}

fn each_thread_has_its_own_domain() {
    let names = [const { std::sync::OnceLock::new() }; THREADS as usize];
    let finished = AtomicU64::new(0);
    let run = |index: usize| {
        let node = Node::open();
        names[index].set(node.name()).unwrap();
        let partner = node.insert(names[index ^ 1].wait());
        ping_pong(&node, partner, 0, index.is_multiple_of(2));
        finished.fetch_add(1, Relaxed);
        node.until("the other threads", || finished.load(Relaxed) == THREADS);
    };
    thread::scope(|scope| (0..names.len()).for_each(|index| _ = scope.spawn(move || run(index))));
}

/// Each endpoint and its queue are kept to one thread, as every level but `FI_THREAD_DOMAIN` allows.
fn threads_with_an_endpoint_each_share_a_domain() {
    for threading in [FI_THREAD_FID, FI_THREAD_ENDPOINT, FI_THREAD_COMPLETION, FI_THREAD_SAFE] {
        let node = Setup { threading, ..Setup::default() }.open();
        let endpoints = [(); THREADS as usize].map(|()| Dedicated::open(&node));
        thread::scope(|scope| {
            for (n, own) in endpoints.iter().enumerate() {
                let flow = own.flow(endpoints[n ^ 1].addr);
                scope.spawn(move || flow.ping_pong(n % 2 == 0));
            }
        });
    }
}

fn threads_open_use_and_close_their_own_endpoints() {
    const MESSAGES: usize = 100;
    for threading in [FI_THREAD_COMPLETION, FI_THREAD_SAFE] {
        let node = Setup { threading, ..Setup::default() }.open();
        let stack: &Stack = &node;
        let live = |_| {
            let own = Dedicated::open(stack);
            (0..MESSAGES).for_each(|seed| own.loop_back(seed));
            assert_eq!(own.counter.read(), MESSAGES as u64);
            stack.av.remove(own.addr).unwrap();
            own.close();
        };
        thread::scope(|scope| {
            (0..THREADS).for_each(|_| _ = scope.spawn(|| (0..20).for_each(live)))
        });
        node.close();
    }
}

/// Two threads bind an endpoint each to both queues, in opposite orders, while two others use them.
fn a_binding_joins_queues_that_other_threads_use() {
    for threading in [FI_THREAD_COMPLETION, FI_THREAD_SAFE] {
        let node = Setup { threading, ..Setup::default() }.open();
        let stack: &Stack = &node;
        let bridge = |sends: &Dedicated, receives: &Dedicated| {
            let endpoint = Endpoint::open(&stack.domain, &stack.info).unwrap();
            endpoint.bind(&stack.av, 0).unwrap();
            endpoint.bind(&sends.cq, FI_TRANSMIT).unwrap();
            endpoint.bind(&receives.cq, FI_RECV).unwrap();
            endpoint.enable().unwrap();
            // At the other level, a queue's endpoints belong to the thread that reads it.
            if threading == FI_THREAD_SAFE {
                let peer = stack.av.insert(&endpoint.name().unwrap()).unwrap();
                let (tx, rx) = ((&endpoint, &sends.cq), (&endpoint, &receives.cq));
                (0..10).for_each(|seed| Flow { tx, rx, peer, tag: 0 }.loop_back(seed));
                stack.av.remove(peer).unwrap();
            }
            endpoint.close().unwrap();
        };
        for _ in 0..30 {
            let [a, b] = &[(); 2].map(|()| Dedicated::open(stack));
            let (busy, bridged) = (&AtomicU64::new(0), &AtomicU64::new(0));
            thread::scope(|scope| {
                for (own, other) in [(a, b), (b, a)] {
                    scope.spawn(move || {
                        own.loop_back(0);
                        busy.fetch_add(1, Relaxed);
                        let seeds = (1..).take_while(|_| bridged.load(Relaxed) < 2);
                        let more = seeds.map(|seed| own.loop_back(seed)).count();
                        own.loop_back(0);
                        assert_eq!(own.counter.read(), more as u64 + 2);
                    });
                    scope.spawn(move || {
                        until("traffic on both queues", || busy.load(Relaxed) == 2);
                        bridge(own, other);
                        bridged.fetch_add(1, Relaxed);
                    });
                }
            });
            [a, b].iter().for_each(|own| stack.av.remove(own.addr).unwrap());
        }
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
        |node, peer| ping_pong(node, peer.addr, 0, false),
        |node, peer| {
            let (stack, dest, name): (&Stack, _, _) = (node, peer.addr, &peer.name);
            thread::scope(|scope| {
                let talker = scope.spawn(|| ping_pong(stack, dest, 0, true));
                until("the talker", || {
                    let twins = [(); 50].map(|()| stack.av.insert(name).unwrap());
                    twins.into_iter().for_each(|twin| stack.av.remove(twin).unwrap());
                    talker.is_finished()
                });
            });
        },
    );
}
