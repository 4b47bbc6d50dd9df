//! Which endpoints a poll visits.

use std::time::{Duration, Instant};

use weft_sys::*;

use super::rig::Rig;
use crate::endpoint::state::EndpointId;
use crate::sync::wake::WakeFd;
use crate::worker::progress::QUIET;
use crate::worker::scheduler::{GRACE, SleepSet};
use crate::worker::wait_fd::WaitFd;

fn polls(rig: &Rig) -> usize {
    rig.held(|it| it.polls)
}

fn is_parked(rig: &Rig) -> bool {
    rig.cq.lock.with(|worker| worker.slots.awake().len() == 0)
}

fn give_event(rig: &Rig) {
    rig.held(|it| rustix::io::write(&it.event, &1u64.to_ne_bytes())).unwrap();
}

/// Reads the queue of `reader` alone, until `done`.
fn poll_until(reader: &Rig, mut done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !done() {
        assert!(reader.entries().is_empty() && Instant::now() < deadline);
    }
}

fn poll_for(reader: &Rig, time: Duration) {
    let end = Instant::now() + time;
    poll_until(reader, || Instant::now() >= end);
}

#[test]
fn idle_endpoints_are_not_polled() {
    let busy = Rig::new();
    let idle: Vec<_> = (0..100).map(|_| busy.sibling()).collect();
    poll_for(&busy, 3 * QUIET);
    assert!(idle.iter().all(|rig| polls(rig) == 1));
    assert!(!is_parked(&busy), "a worker that is polled keeps its last endpoint awake");
}

#[test]
fn an_event_wakes_a_parked_endpoint_until_it_is_quiet_again() {
    let reader = Rig::new();
    let other = reader.sibling();
    for _ in 0..3 {
        give_event(&other);
        poll_until(&reader, || !is_parked(&other));
        poll_until(&reader, || is_parked(&other));
    }
}

#[test]
fn a_parked_endpoint_is_polled_at_its_timeout() {
    let reader = Rig::new();
    let mut other = reader.sibling();
    other.held(|it| it.timeout = Some(Duration::from_millis(1)));
    other.post(&[(0, 8)], FI_SEND).unwrap();
    assert!(!is_parked(&other), "any call undoes the arming");
    poll_until(&reader, || is_parked(&other));
    let before = polls(&other);
    poll_until(&reader, || polls(&other) >= before + 3);
    assert!(is_parked(&other));
}

#[test]
fn an_endpoint_that_another_thread_has_left_is_taken_over() {
    let reader = Rig::new();
    let mut other = reader.sibling();
    other.post(&[(0, 8)], FI_SEND).unwrap();
    let lock = other.cq.lock.clone();
    std::thread::spawn(move || lock.with(crate::worker::progress::poll)).join().unwrap();
    poll_until(&reader, || other.cq.lock.was_last_taken_here());
}

#[test]
fn only_a_shared_queue_or_counter_joins_two_workers() {
    let first = Rig::new();
    let second = first.sibling();
    let share_a_lock = || first.cq.lock.with(|_| second.cq.lock.try_with(|_| ()).is_none());
    assert!(!share_a_lock());
    second.endpoint().bind_counter(&first.counter, FI_REMOTE_READ).unwrap();
    assert!(share_a_lock());
}

/// The program may have come back from its `poll` long ago, and be in a call that holds the lock.
#[test]
fn a_wait_descriptor_does_not_stand_for_a_thread_that_polls() {
    let (rig, fd, sleeper) = (Rig::new(), WaitFd::new().unwrap(), WakeFd::new().unwrap());
    rig.cq.trywait(&fd).unwrap();
    let mut sleep = SleepSet::default();
    rig.cq.lock.with(|worker| {
        worker.unpark(EndpointId(0));
        worker.scheduler.watch(&mut sleep, (&sleeper, true), |_| false);
    });
    assert_eq!(sleep.limit, Some(GRACE));
}
