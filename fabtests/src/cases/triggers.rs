//! Triggered operations, and the domain's queue of deferred work.

#![allow(unsafe_code)]

use weft_client::{Counter, Result};

use crate::harness::*;

cases! {
    every_kind_waits_for_its_threshold [Weft],
    they_start_in_the_order_of_their_thresholds [Weft],
    thousands_start_in_order_but_for_the_cancelled [Weft],
    each_of_many_counters_starts_or_cancels_its_own [Weft],
    the_counter_may_belong_to_an_unrelated_endpoint [Weft],
    two_threads_trigger_each_others_endpoints [Weft],
    an_alias_makes_the_flag_a_default [Weft],
    a_relay_needs_no_call_but_a_wait [Weft],
    a_waiting_operation_can_be_cancelled [Weft],
    closing_its_counter_cancels_it [Weft],
    one_without_a_counter_is_refused [Weft],
    one_whose_peer_has_died_fails [Weft],
    close_drops_those_that_wait [Weft],
    every_kind_of_work_is_deferred [Weft],
    work_is_quiet_unless_it_asks [Weft],
    errors_count_towards_the_threshold_of_work [Weft],
    work_on_counters_forms_a_chain [Weft],
    work_can_be_cancelled_and_flushed [Weft],
}

const ONE: [u8; 8] = 1_u64.to_ne_bytes();

fn setup() -> Setup {
    Setup::with(FI_RMA | FI_ATOMIC | FI_TRIGGER | FI_RMA_EVENT)
}

fn counters<const N: usize>(node: &Node) -> [Counter; N] {
    [(); N].map(|()| Counter::open(&node.domain, FI_WAIT_UNSPEC).unwrap())
}

/// Has each kind of operation wait as `hold` says, for thresholds from 1, and then lets them go.
fn release_every_kind(node: &Node, gate: &Counter, hold: impl Fn(Post, u64) -> Ticket) {
    let region = node.register(&[0; 8]);
    let at = Remote { peer: node.insert(&node.name()), addr: 0, key: KEY };
    let (swap, three) = (Atomic { op: FI_CSWAP, ..SUM }, 3_u64.to_ne_bytes());
    // With what each fetches, and what it leaves in the region.
    let steps: [(Post, &[u8], u64); 9] = [
        (node.send(at.peer, b"untagged"), &[], 0),
        (node.recv(8), b"untagged", 0),
        (node.send(at.peer, b"tagged").tag(1), &[], 0),
        (node.recv(8).tag(1), b"tagged", 0),
        (node.write(at, &ONE), &[], 1),
        (node.read(at, 8), &ONE, 1),
        (node.fetch(at, SUM, &ONE), &ONE, 2),
        (node.atomic(at, SUM, &ONE), &[], 3),
        (node.compare(at, swap, &ONE, &three), &three, 1),
    ];
    let held: Vec<_> = steps.iter().zip(1..).map(|(step, n)| hold(step.0.clone(), n)).collect();
    for (n, (_, fetched, left)) in steps.iter().enumerate() {
        node.settle();
        assert!(!held[n..].iter().any(Ticket::is_done), "one from step {n} on did not wait");
        gate.add(1).unwrap();
        assert_eq!((&node.wait(&held[n]).bytes[..], region.first_word()), (*fetched, *left));
    }
}

fn every_kind_waits_for_its_threshold() {
    let node = setup().open();
    let [gate] = &counters(&node);
    release_every_kind(&node, gate, |post, n| post.after(gate, n).post());
    // This one has been met already.
    node.send(0, &[]).after(gate, 1).done();
}

fn they_start_in_the_order_of_their_thresholds() {
    let node = setup().open();
    let ([gate], myself) = (counters(&node), node.insert(&node.name()));
    for (threshold, name) in [(30, b"d"), (20, b"b"), (10, b"a"), (20, b"c"), (31, b"e")] {
        node.send(myself, name).after(&gate, threshold).post();
    }
    gate.add(30).unwrap();
    assert_eq!([(); 4].map(|()| node.recv(1).done().bytes[0]), *b"abcd");
}

/// Equal thresholds start in the order of their posting.
fn thousands_start_in_order_but_for_the_cancelled() {
    const STEP: u64 = 100;
    let (node, mut random) = (setup().open(), Random::new(0));
    let ([gate], myself) = (counters(&node), node.insert(&node.name()));
    let arm = |tag: u64| {
        let threshold = 1 + random.below(5 * STEP as usize) as u64;
        (threshold, tag, node.send(myself, &[]).tag(tag).after(&gate, threshold).post())
    };
    let mut waiting: Vec<_> = (0..3000).map(arm).collect();
    waiting.sort_by_key(|&(threshold, tag, _)| (threshold, tag));
    while !waiting.is_empty() {
        for _ in 0..waiting.len() / 10 {
            let (.., send) = waiting.remove(random.below(waiting.len()));
            node.endpoint.cancel(send.context()).unwrap();
            assert_eq!(node.outcome(&send).error, FI_ECANCELED);
        }
        gate.add(STEP).unwrap();
        let due = waiting.partition_point(|&(threshold, ..)| threshold <= gate.read());
        for (_, tag, send) in waiting.drain(..due) {
            assert_eq!(node.recv(0).any_tag().done().tag, tag);
            node.wait(&send);
        }
        node.settle();
        assert!(!waiting.iter().any(|(.., send)| send.is_done()), "one did not wait");
    }
}

fn each_of_many_counters_starts_or_cancels_its_own() {
    let node = setup().open();
    let myself = node.insert(&node.name());
    let arm = |tag: u64| {
        let [gate] = counters(&node);
        (tag, node.send(myself, &[]).tag(tag).after(&gate, 1).post(), gate)
    };
    let armed: Vec<_> = (0..500).map(arm).collect();
    for (tag, send, gate) in armed.into_iter().rev() {
        assert!(!send.is_done());
        if tag % 3 == 0 {
            gate.close().unwrap();
            assert_eq!(node.outcome(&send).error, FI_ECANCELED);
        } else {
            gate.add(1).unwrap();
            node.wait(&send);
            assert_eq!(node.recv(0).any_tag().done().tag, tag);
        }
    }
}

/// The relay makes one call, on a counter of which the answering endpoint knows nothing.
fn the_counter_may_belong_to_an_unrelated_endpoint() {
    let node = setup().open();
    let relay = node.spawn(|node, parent| {
        let inbox = Dedicated::open(&node);
        for _ in 0..2 {
            // SAFETY: the buffer is empty.
            unsafe { inbox.endpoint.recv(&mut [], FI_ADDR_UNSPEC, 1) }.unwrap();
        }
        node.send(parent.addr, &pattern(0, LARGE)).after(&inbox.counter, 1).post();
        parent.send(&inbox.name());
        inbox.counter.wait(2, patience_ms()).unwrap();
    });
    let (inbox, answer) = (node.insert(&relay.recv()), node.recv(LARGE).post());
    let_it_fall_asleep();
    node.settle();
    assert!(!answer.is_done());
    node.send(inbox, &[]).done();
    node.wait(&answer).assert_pattern(0, LARGE);
    node.send(inbox, &[]).done();
    relay.join();
}

/// Each thread's completions start sends on the endpoint that the other is using.
fn two_threads_trigger_each_others_endpoints() {
    const COUNT: usize = 500;
    for threading in [FI_THREAD_COMPLETION, FI_THREAD_SAFE] {
        let node = Setup { threading, ..setup() }.open();
        let (myself, [a, b]) =
            (node.insert(&node.name()), &[(); 2].map(|()| Dedicated::open(&node)));
        for (tag, (sender, counted)) in (0..).zip([(a, b), (b, a)]) {
            for n in 0..COUNT {
                let payload = pattern(n, 8);
                let send = node.send(myself, &payload).tag(tag).via(&sender.endpoint);
                send.deferred(&counted.counter, n as u64 + 1, None).post();
            }
        }
        std::thread::scope(|scope| {
            for own in [a, b] {
                scope.spawn(|| (0..COUNT).for_each(|seed| own.loop_back(seed)));
            }
            for n in 0..COUNT {
                (0..2).for_each(|tag| node.recv(8).tag(tag).done().assert_pattern(n, 8));
            }
        });
    }
}

fn an_alias_makes_the_flag_a_default() {
    let node = setup().open();
    let ([gate], myself) = (counters(&node), node.insert(&node.name()));
    let alias = node.endpoint.alias(FI_TRANSMIT | FI_TRIGGER).unwrap();
    let held = node.send(myself, b"held").via(&alias).after(&gate, 1).form(Form::Plain).post();
    node.send(myself, b"free").done();
    assert_eq!(node.recv(4).done().bytes, b"free");
    gate.add(1).unwrap();
    node.wait(&held);
    assert_eq!(node.recv(4).done().bytes, b"held");
}

/// A write into the relay starts its answer, while it sleeps in a wait for something else.
fn a_relay_needs_no_call_but_a_wait() {
    let node = Setup { counters: &[FI_REMOTE_WRITE], ..setup() }.open();
    let relay = node.spawn(|node, parent| {
        let (_region, writes) = (node.register(&[0; 8]), &node.counters[0]);
        node.send(parent.addr, &pattern(0, LARGE)).after(writes, 2).post();
        parent.send(&[]);
        writes.wait(3, -1).unwrap();
    });
    relay.recv();
    let answer = node.recv(LARGE).post();
    node.write(relay.at(0), &ONE).done();
    node.settle();
    assert!(!answer.is_done());
    node.write(relay.at(0), &ONE).done();
    node.wait(&answer).assert_pattern(0, LARGE);
    node.write(relay.at(0), &ONE).done();
    relay.join();
}

fn a_waiting_operation_can_be_cancelled() {
    let node = setup().open();
    let ([gate], myself) = (counters(&node), node.insert(&node.name()));
    let [cancelled, kept] =
        [b"gone", b"kept"].map(|word| node.send(myself, word).after(&gate, 1).post());
    node.endpoint.cancel(cancelled.context()).unwrap();
    assert_eq!(node.outcome(&cancelled).error, FI_ECANCELED);
    gate.add(1).unwrap();
    node.wait(&kept);
    assert_eq!(node.recv(4).done().bytes, b"kept");
}

fn closing_its_counter_cancels_it() {
    let node = setup().open();
    let ([gate], myself) = (counters(&node), node.insert(&node.name()));
    let orphan = node.send(myself, b"gone").after(&gate, 1).post();
    gate.close().unwrap();
    // This one may take the other's place in the provider.
    let [successor] = counters(&node);
    successor.add(1).unwrap();
    assert_eq!(node.outcome(&orphan).error, FI_ECANCELED);
}

fn one_without_a_counter_is_refused() {
    let node = setup().open();
    let send = node.send(node.insert(&node.name()), b"astray").flags(FI_TRIGGER);
    assert_refused(FI_EINVAL, "counter", || send.try_post());
}

fn one_whose_peer_has_died_fails() {
    let node = setup().open();
    let ([gate, counted], host) = (counters(&node), node.spawn_host(&[0; 8]));
    node.read(host.at(0), 8).done();
    let held = [
        node.write(host.at(0), &ONE).after(&gate, 1).post(),
        node.read(host.at(0), 8).deferred(&gate, 1, Some(&counted)).post(),
    ];
    host.kill();
    node.settle();
    gate.add(1).unwrap();
    held.iter().for_each(|it| assert_eq!(node.outcome(it).error, FI_ECONNREFUSED));
    assert_eq!((counted.read(), counted.read_errors()), (0, 1));
}

fn close_drops_those_that_wait() {
    for mode in Disconnect::BOTH {
        let (node, other) = (setup().open(), setup().open());
        node.set_disconnect(mode);
        let ([gate, counted], dest) = (counters(&node), node.insert(&other.name()));
        let receive = other.recv(4).post();
        node.send(dest, b"late").after(&gate, 1).post();
        node.send(dest, b"late").flags(FI_COMPLETION).deferred(&gate, 1, Some(&counted)).post();
        let (stack, _buffers) = node.into_parts();
        stack.endpoint.close().unwrap();
        gate.add(1).unwrap();
        assert_eq!(stack.cq.read(&mut [Default::default()]), Err(Error(FI_EAGAIN)));
        other.settle();
        assert_eq!((receive.is_done(), counted.read(), counted.read_errors()), (false, 0, 0));
        gate.close().and(counted.close()).unwrap();
    }
}

fn every_kind_of_work_is_deferred() {
    let node = setup().open();
    let [gate, counted] = &counters(&node);
    release_every_kind(&node, gate, |post, n| {
        post.flags(FI_COMPLETION).deferred(gate, n, Some(counted)).post()
    });
    assert_eq!(counted.read(), 9);
}

fn work_is_quiet_unless_it_asks() {
    let node = Setup { counters: &[FI_WRITE], ..setup() }.open();
    let ([gate, counted], host) = (counters(&node), node.spawn_host(&[0; 8]));
    let work = node.write(host.at(0), &ONE).deferred(&gate, 0, Some(&counted)).post();
    node.until("the work", || counted.read() == 1);
    assert_eq!(node.inspect(&host), ONE);
    assert_eq!((work.is_done(), node.counters[0].read()), (false, 0));
}

fn errors_count_towards_the_threshold_of_work() {
    let node = setup().open();
    let ([gate], myself) = (counters(&node), node.insert(&node.name()));
    let work = node.send(myself, &[]).flags(FI_COMPLETION).deferred(&gate, 2, None).post();
    gate.add(1).unwrap();
    node.settle();
    assert!(!work.is_done());
    gate.add_errors(1).unwrap();
    node.wait(&work);
}

/// Queues a change of `changed`. Its description is leaked, so that it outlasts the work.
fn change(
    node: &Node,
    after: (&Counter, u64),
    op_type: u32,
    changed: &Counter,
    value: u64,
) -> Result<usize> {
    let op =
        Box::into_raw(Box::new(fi_op_cntr { cntr: changed.as_raw(), value })).expose_provenance();
    let (triggering_cntr, threshold) = (after.0.as_raw(), after.1);
    let work = fi_deferred_work { threshold, triggering_cntr, op_type, op, ..Default::default() };
    let work = Box::into_raw(Box::new(work)).expose_provenance();
    command(node, FI_QUEUE_WORK, work).map(|()| work)
}

fn command(node: &Node, command: i32, work: usize) -> Result {
    let work = std::ptr::with_exposed_provenance_mut(work);
    // SAFETY: these commands take null, or a request that lasts as long as its work.
    unsafe { node.domain.control(command, work) }
}

fn work_on_counters_forms_a_chain() {
    let node = setup().open();
    let [first, second, third] = &counters(&node);
    third.set(100).unwrap();
    change(&node, (second, 5), FI_OP_CNTR_SET, third, 7).unwrap();
    change(&node, (first, 1), FI_OP_CNTR_ADD, second, 2).unwrap();
    change(&node, (first, 2), FI_OP_CNTR_ADD, second, 3).unwrap();
    for expected in [(2, 100), (5, 7)] {
        first.add(1).unwrap();
        node.until("the chain", || (second.read(), third.read()) == expected);
    }
    assert!(change(&node, (first, 1), FI_OP_CNTR_ADD + 1, second, 1).is_err());
}

fn work_can_be_cancelled_and_flushed() {
    let node = setup().open();
    let [gate, sum] = &counters(&node);
    let add =
        |threshold, value| change(&node, (gate, threshold), FI_OP_CNTR_ADD, sum, value).unwrap();
    let [cancelled, done, _flushed] = [add(1, 1), add(1, 10), add(2, 100)];
    command(&node, FI_CANCEL_WORK, cancelled).unwrap();
    gate.add(1).unwrap();
    node.until("the work", || sum.read() != 0);
    assert_eq!(command(&node, FI_CANCEL_WORK, done), Err(Error(FI_ENOENT)));
    command(&node, FI_FLUSH_WORK, 0).unwrap();
    gate.add(1).unwrap();
    node.settle();
    assert_eq!(sum.read(), 10);
}
