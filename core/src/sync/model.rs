//! The locks under loom, which tries every order of their threads. Run by `make test-models`.
//!
//! Loom has no `membarrier`, so both halves of the asymmetric barrier are full fences here, which
//! is what the kernel promises of the pair. One turn earns the bias.

#![allow(unsafe_code)]

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;

use super::barrier::SKIP_HEAVY;
use super::group::GroupLock;
use super::wake::WakeFd;

/// A count, at which loom fails the model if two threads' accesses are not ordered.
#[derive(Default)]
struct Count(UnsafeCell<u32>);

impl Count {
    fn add(&mut self, more: u32) -> u32 {
        // SAFETY: loom runs one thread at a time, and panics first if the accesses race.
        self.0.with_mut(|count| unsafe {
            *count += more;
            *count
        })
    }

    fn absorb(&mut self, other: &mut Self) {
        self.add(other.add(0));
    }
}

type Lock = Arc<GroupLock<Count>>;

/// A lock that this thread owns.
fn owned() -> Lock {
    let lock = Arc::new(GroupLock::new(Count::default()));
    lock.with(|_| ());
    // SAFETY: `with` has returned, so the lock is not held.
    assert_eq!(unsafe { lock.as_owner(|count| Some(count.add(0))) }, Some(0));
    lock
}

fn spawn<R: 'static>(lock: &Lock, work: fn(&Lock) -> R) -> thread::JoinHandle<R> {
    let lock = lock.clone();
    thread::spawn(move || work(&lock))
}

fn increment(lock: &Lock) {
    lock.with(|count| count.add(1));
}

fn total(lock: &Lock) -> u32 {
    lock.with(|count| count.add(0))
}

fn check(model: impl Fn() + Sync + Send + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

/// The second turn of each is as the owner, so the bias changes hands in every order.
fn two_threads_take_two_turns() {
    let lock = owned();
    let other = spawn(&lock, |lock| (0..2).for_each(|_| increment(lock)));
    (0..2).for_each(|_| increment(&lock));
    other.join().unwrap();
    assert_eq!(total(&lock), 4);
}

#[test]
fn the_bias_changes_hands_and_loses_no_update() {
    check(two_threads_take_two_turns);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn without_the_heavy_barrier_two_threads_get_in() {
    SKIP_HEAVY.set(true);
    check(two_threads_take_two_turns);
}

#[test]
fn a_failed_try_leaves_the_revocation_for_the_next_thread_to_finish() {
    check(|| {
        let lock = owned();
        let other = spawn(&lock, |lock| {
            let tried = lock.try_with(|count| count.add(1)).is_some();
            increment(lock);
            u32::from(tried)
        });
        increment(&lock);
        let tried = other.join().unwrap();
        assert_eq!(total(&lock), 2 + tried);
    });
}

#[test]
fn a_thread_cannot_enter_twice() {
    check(|| {
        let lock = owned();
        assert_eq!(lock.with(|_| lock.try_with(|_| ())), None);
        assert_eq!(lock.with_waiters(|_, _| lock.try_with(|_| ())), None);
    });
}

#[test]
fn a_merge_beside_both_owners_loses_no_update() {
    check(|| {
        let (first, second) = (owned(), Arc::new(GroupLock::new(Count::default())));
        let user = spawn(&second, |lock| (0..2).for_each(|_| increment(lock)));
        let (one, two) = (first.clone(), second.clone());
        let binder = thread::spawn(move || one.merge(&two, Count::absorb));
        increment(&first);
        user.join().and(binder.join()).unwrap();
        assert_eq!([total(&first), total(&second)], [3, 3]);
    });
}

#[test]
fn merges_in_opposite_directions_do_not_deadlock() {
    check(|| {
        let locks = [(); 3].map(|()| owned());
        locks.iter().for_each(increment);
        let [a, b, c] = locks.clone();
        let other = thread::spawn(move || {
            b.merge(&a, Count::absorb);
            b.merge(&c, Count::absorb);
        });
        locks[0].merge(&locks[1], Count::absorb);
        other.join().unwrap();
        assert_eq!(locks.each_ref().map(total), [3; 3]);
    });
}

#[test]
fn the_owner_wakes_a_waiter_that_did_not_see_its_work() {
    let fd = WakeFd::new().unwrap();
    check(move || {
        let lock = owned();
        let (theirs, their_fd) = (lock.clone(), fd.clone());
        let sleeper = thread::spawn(move || {
            theirs.with_waiters(|count, waiters| {
                waiters.add(&their_fd);
                count.add(0)
            })
        });
        (0..2).for_each(|_| increment(&lock));
        let seen = sleeper.join().unwrap();
        assert_eq!(lock.waiters().remove(&fd), seen == 2);
    });
}
