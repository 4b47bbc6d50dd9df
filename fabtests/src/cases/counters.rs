//! Counters: their values, what they count, and waiting on them.

use std::thread;

use weft_client::Counter;

use crate::harness::*;

cases! {
    values_and_errors_are_apart,
    a_wait_ends_at_its_threshold_or_its_limit,
    another_thread_ends_a_wait [Weft],
    each_counts_its_own_kind [Caps(FI_RMA | FI_ATOMIC)],
    injects_and_quiet_operations_count [Caps(FI_RMA)],
    a_write_counts_only_once_it_is_placed [Weft],
    a_target_counts_accesses [Caps(FI_RMA | FI_ATOMIC | FI_RMA_EVENT)],
    a_region_counts_its_own_writes [Weft],
    failures_count_as_errors_and_end_a_wait [Weft],
    a_wait_sleeps_and_misses_no_wakeup [Weft],
    the_wait_descriptor_is_quiet_until_a_write_comes [Weft],
    a_bound_counter_stays_open [Weft],
    a_wait_sees_a_failure_that_the_program_has_not [Weft],
}

fn values(node: &Node) -> Vec<u64> {
    node.counters.iter().map(Counter::read).collect()
}

fn values_and_errors_are_apart() {
    let node = Node::open();
    let counter = Counter::open(&node.domain, FI_WAIT_NONE).unwrap();
    let both = || (counter.read(), counter.read_errors());
    assert_eq!(both(), (0, 0));
    counter.add(3).and(counter.add(1 << 40)).and(counter.add_errors(2)).unwrap();
    assert_eq!(both(), (3 + (1 << 40), 2));
    counter.set(1).unwrap();
    assert_eq!(both(), (1, 2));
    counter.set_errors(0).unwrap();
    assert_eq!(both(), (1, 0));
}

fn a_wait_ends_at_its_threshold_or_its_limit() {
    let node = Node::open();
    let counter = Counter::open(&node.domain, FI_WAIT_UNSPEC).unwrap();
    counter.set(5).unwrap();
    assert_eq!([0, 5].map(|threshold| counter.wait(threshold, -1)), [Ok(()); 2]);
    assert_waits_out_its_limit(|ms| assert_eq!(counter.wait(6, ms), Err(Error(FI_ETIMEDOUT))));
    assert_eq!((counter.read(), counter.read_errors()), (5, 0));
}

fn another_thread_ends_a_wait() {
    let node = Setup { threading: FI_THREAD_SAFE, ..Setup::default() }.open();
    let counter = Counter::open(&node.domain, FI_WAIT_UNSPEC).unwrap();
    type Change = fn(&Counter, u64) -> weft_client::Result;
    let changes: [(Change, _); 3] = [
        (Counter::add, Ok(())),
        (Counter::set, Ok(())),
        (Counter::add_errors, Err(Error(FI_EAVAIL))),
    ];
    for (change, expected) in changes {
        counter.set(0).unwrap();
        thread::scope(|scope| {
            let sleeper = scope.spawn(|| counter.wait(2, -1));
            let_it_fall_asleep();
            // An error from before the wait began does not end it.
            until("the sleeper", || change(&counter, 2).is_ok() && sleeper.is_finished());
            assert_eq!(sleeper.join().unwrap(), expected);
        });
    }
}

fn each_counts_its_own_kind() {
    let counters = &[FI_SEND, FI_RECV, FI_WRITE, FI_READ];
    let node = Setup { counters, ..Setup::with(FI_RMA | FI_ATOMIC) }.open();
    let _region = node.register(&[0; LARGE]);
    let at = Remote { peer: node.insert(&node.name()), addr: 0, key: KEY };
    let (long, swap) = (pattern(0, LARGE), Atomic { op: FI_CSWAP, ..SUM });
    let steps = [
        (node.write(at, &long), [0, 0, 1, 0]),
        (node.read(at, LARGE), [0, 0, 1, 1]),
        (node.atomic(at, SUM, &[0; 8]), [0, 0, 2, 1]),
        (node.fetch(at, SUM, &[0; 8]), [0, 0, 2, 2]),
        (node.compare(at, swap, &[0; 8], &[0; 8]), [0, 0, 2, 3]),
        (node.send(at.peer, b"word"), [1, 0, 2, 3]),
        (node.recv(4), [1, 1, 2, 3]),
    ];
    for (operation, expected) in steps {
        operation.done();
        assert_eq!(values(&node), expected);
    }
    node.wait_all(&[node.recv(LARGE).tag(1).post(), node.send(at.peer, &long).tag(1).post()]);
    assert_eq!(values(&node), [2, 2, 2, 3]);
}

/// Only the counter is read, so that alone must make progress.
fn injects_and_quiet_operations_count() {
    let setup = Setup { counters: &[FI_SEND | FI_WRITE | FI_READ], ..Setup::with(FI_RMA) };
    let node = Setup { bind_flags: FI_SELECTIVE_COMPLETION, ..setup }.open();
    let (host, counter) = (node.spawn_host(&[0; LARGE]), &node.counters[0]);
    for _ in 0..50 {
        node.send(host.addr, b"word").form(Form::Inject).post();
        node.write(host.at(0), b"word").form(Form::Inject).post();
        node.write(host.at(0), &[1; 20 * KIB]).post();
        node.read(host.at(0), 8).post();
    }
    until("the count", || counter.read() >= 200);
    node.settle();
    assert_eq!((counter.read(), counter.read_errors()), (200, 0));
}

/// MPICH flushes a window by waiting for this count.
fn a_write_counts_only_once_it_is_placed() {
    let node = Setup { counters: &[FI_WRITE], ..Setup::with(FI_RMA | FI_ATOMIC) }.open();
    let (host, counter) = (node.spawn_host(&[0; 8]), &node.counters[0]);
    node.read(host.at(0), 8).done();
    host.stop();
    node.write(host.at(0), &[1; 8]).post();
    node.write(host.at(0), &[1; 8]).form(Form::Inject).post();
    node.atomic(host.at(0), SUM, &[1; 8]).form(Form::Inject).post();
    assert_eq!(counter.wait(1, 20), Err(Error(FI_ETIMEDOUT)));
    host.resume();
    assert_eq!((counter.wait(3, patience_ms()), counter.read()), (Ok(()), 3));
}

fn a_target_counts_accesses() {
    let caps = FI_RMA | FI_ATOMIC | FI_RMA_EVENT;
    pair(
        Setup { counters: &[FI_REMOTE_WRITE, FI_REMOTE_READ], ..Setup::with(caps) },
        |node, peer| {
            node.listen(peer);
            node.write(peer.at(0), &pattern(0, LARGE)).done();
            node.listen(peer);
            node.atomic(peer.at(0), SUM, &[0; 8]).done();
            node.write(peer.at(0), &[]).done();
            node.read(peer.at(0), LARGE).done();
            node.fetch(peer.at(0), SUM, &[0; 8]).done();
            node.mark(peer.addr);
            assert_eq!(values(node), [0, 0]);
        },
        |node, peer| {
            let region = node.register(&[0; LARGE]);
            peer.send(&[]);
            node.counters[0].wait(1, patience_ms()).unwrap();
            assert!(region.contents() == pattern(0, LARGE));
            peer.send(&[]);
            node.await_mark();
            assert_eq!(values(node), [3, 2]);
        },
    );
}

fn a_region_counts_its_own_writes() {
    let node = Setup::with(FI_RMA | FI_ATOMIC | FI_RMA_EVENT).open();
    let counter = Counter::open(&node.domain, FI_WAIT_UNSPEC).unwrap();
    let (counted, _other) =
        (node.register(&[0; 8]), node.register_as(&[0; 8], 1, FI_REMOTE_WRITE, 1));
    counted.mr().bind(&counter, FI_REMOTE_WRITE).and(counted.mr().enable()).unwrap();
    let initiator = node.spawn(|node, parent| {
        node.write(Remote { key: 1, ..parent.at(0) }, &[1; 8]).done();
        node.read(parent.at(0), 8).done();
        assert_eq!(node.write(parent.at(1), &[1; 8]).error(), FI_EACCES);
        node.write(parent.at(0), &[1; 8]).done();
        node.atomic(parent.at(0), SUM, &[1; 8]).done();
    });
    counter.wait(2, patience_ms()).unwrap();
    assert_eq!(counted.contents(), [2; 8]);
    initiator.join();
    assert_eq!((counter.read(), counter.read_errors()), (2, 0));
    assert_eq!(counter.close().unwrap_err().error, Error(FI_EBUSY));
}

fn failures_count_as_errors_and_end_a_wait() {
    let node = Setup { counters: &[FI_WRITE | FI_RECV], ..Setup::with(FI_RMA) }.open();
    let (host, counter) = (node.spawn_host(&[0; 8]), &node.counters[0]);
    let denied = node.write(host.at(8), &[1; 8]).post();
    assert_eq!(counter.wait(1, patience_ms()), Err(Error(FI_EAVAIL)));
    assert_eq!(node.outcome(&denied).error, FI_EACCES);

    let cancelled = node.recv(8).post();
    node.endpoint.cancel(cancelled.context()).unwrap();
    assert_eq!(node.outcome(&cancelled).error, FI_ECANCELED);

    host.stop();
    node.write(host.at(0), &[1; 8]).form(Form::Inject).post();
    host.kill();
    assert_eq!(counter.wait(1, patience_ms()), Err(Error(FI_EAVAIL)));
    assert_eq!((counter.read(), counter.read_errors()), (0, 3));
}

fn a_wait_sleeps_and_misses_no_wakeup() {
    let side = |first: bool| {
        move |node: &Node, peer: &Peer| {
            let (_region, counter) = (node.register(&[0; 8]), &node.counters[0]);
            let mut random = Random::new(first.into());
            node.barrier(peer);
            for round in 1..=500 {
                let deadline = Deadline::start();
                counter.wait(round - u64::from(first), patience_ms()).unwrap();
                deadline.check("a wakeup");
                straddle_sleep(&mut random);
                node.write(peer.at(0), &[1; 8]).form(Form::Inject).post();
            }
            counter.wait(500, patience_ms()).unwrap();
            assert_sleeps(|nap| assert_eq!(counter.wait(501, nap), Err(Error(FI_ETIMEDOUT))));
        }
    };
    let setup = Setup { counters: &[FI_REMOTE_WRITE], ..Setup::with(FI_RMA | FI_RMA_EVENT) };
    pair(setup, side(true), side(false));
}

fn the_wait_descriptor_is_quiet_until_a_write_comes() {
    let setup = Setup { counters: &[FI_REMOTE_WRITE], ..Setup::with(FI_RMA | FI_RMA_EVENT) };
    let node = Setup { wait_obj: FI_WAIT_FD, ..setup }.open();
    let (region, counter) = (node.register(&[0; 8]), &node.counters[0]);
    let writer = node.spawn(|node, parent| {
        for round in 1..=2_u64 {
            parent.recv();
            (0..3).for_each(|_| let_it_fall_asleep());
            node.write(parent.at(0), &round.to_ne_bytes()).done();
        }
        parent.await_death();
    });
    for round in 1..=2 {
        writer.send(&[]);
        let wakeups = node.wait_by_descriptor(counter, || counter.read() == round);
        assert!(wakeups <= 10, "woken {wakeups} times for one write");
        assert_eq!(region.first_word(), round);
    }
}

fn a_bound_counter_stays_open() {
    let mut node = Setup { counters: &[FI_SEND], ..Setup::default() }.open();
    let refusal = node.counters.remove(0).close().unwrap_err();
    assert_eq!(refusal.error, Error(FI_EBUSY));
    node.counters.push(refusal.object);
    node.mark(node.insert(&node.name()));
    assert_eq!(values(&node), [1]);

    let second = weft_client::Endpoint::open(&node.domain, &node.info).unwrap();
    let rival = Counter::open(&node.domain, FI_WAIT_NONE).unwrap();
    second.bind(&node.counters[0], FI_SEND).unwrap();
    assert_refused(FI_EINVAL, "counter", || second.bind(&rival, FI_SEND));
    drop((second, rival));
    node.close();
}

/// The write fails before the wait begins, as it may while it is posted.
fn a_wait_sees_a_failure_that_the_program_has_not() {
    let node = Setup { counters: &[FI_WRITE], ..Setup::with(FI_RMA) }.open();
    let (counter, vacancy) = (&node.counters[0], Vacancy::new());
    let nowhere = Remote { peer: node.insert(&vacancy.name), addr: 0, key: KEY };
    let fail = || {
        let write = node.write(nowhere, b"lost").post();
        until("the failure", || node.cq.read(&mut []) == Err(Error(FI_EAVAIL)));
        write
    };
    let write = fail();
    assert_eq!(
        [0, 0].map(|ms| counter.wait(1, ms)),
        [FI_EAVAIL, FI_ETIMEDOUT].map(|it| Err(Error(it)))
    );
    node.outcome(&write);
    node.outcome(&fail());
    assert_eq!(counter.wait(1, 0), Err(Error(FI_ETIMEDOUT)));
}
