//! A lock that a group of objects share, where two groups can merge into one.
//!
//! The groups form a union-find forest. Each object starts as a group of one. A merge moves one
//! group's state into the other's, and leaves a pointer that late callers follow.

#![allow(unsafe_code)]

use std::mem;
#[cfg(not(loom))]
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

#[cfg(loom)]
use loom::sync::atomic::AtomicPtr;

use super::barrier::thread_id;
use super::biased::{BiasedLock, Guard};
use super::wake::Waiters;

/// One object's way to its group's lock, and to the group's state `T`.
pub(crate) struct GroupLock<T> {
    /// It keeps alive every group that it has merged into since.
    first: Arc<Group<T>>,
    /// The latest of those that this object has seen.
    current: AtomicPtr<Group<T>>,
}

/// Two cache lines apart from all else, since processors fetch lines in pairs.
#[repr(align(128))]
struct Group<T> {
    /// A group that has merged away, or that has waiters, is never biased. So the owner's path need
    /// not look at either.
    lock: BiasedLock<T>,
    shared: Shared<T>,
}

/// What threads read without the lock, kept off the lines that its owner writes.
#[repr(align(128))]
struct Shared<T> {
    merged_into: OnceLock<Arc<Group<T>>>,
    /// The height of its tree. The lower tree merges into the higher, so chains stay short.
    rank: AtomicU8,
    /// The order in which a merge takes two locks.
    serial: u64,
    last_user: AtomicUsize,
    waiters: Waiters,
}

impl<T> Clone for GroupLock<T> {
    fn clone(&self) -> Self {
        Self::of(self.root().clone())
    }
}

impl<T> GroupLock<T> {
    pub(crate) fn new(value: T) -> Self {
        static CREATED: AtomicU64 = AtomicU64::new(0);
        let (merged_into, rank, last_user, waiters) = Default::default();
        let shared =
            Shared { merged_into, rank, serial: CREATED.fetch_add(1, Relaxed), last_user, waiters };
        Self::of(Arc::new(Group { lock: BiasedLock::new(value), shared }))
    }

    fn of(first: Arc<Group<T>>) -> Self {
        Self { current: AtomicPtr::new(Arc::as_ptr(&first).cast_mut()), first }
    }

    #[inline(always)]
    fn current(&self) -> &Group<T> {
        // SAFETY: it points to `first` or to a group on its `merged_into` chain, which `first` owns.
        unsafe { &*self.current.load(Acquire) }
    }

    /// The group as it is now. Unless its lock is held, it may merge away at any moment.
    fn root(&self) -> &Arc<Group<T>> {
        let mut group = &self.first;
        while let Some(next) = group.shared.merged_into.get() {
            group = next;
        }
        group
    }

    /// Takes the group's mutex by `lock`.
    fn acquire<'a>(
        &'a self,
        lock: impl Fn(&'a BiasedLock<T>) -> Option<Guard<'a, T>>,
    ) -> Option<(Guard<'a, T>, &'a Waiters)> {
        let mut group = self.current();
        loop {
            let guard = lock(&group.lock)?;
            let Some(next) = group.shared.merged_into.get() else {
                if group.shared.last_user.load(Relaxed) != thread_id() {
                    group.shared.last_user.store(thread_id(), Relaxed);
                }
                return Some((guard, &group.shared.waiters));
            };
            self.current.store(Arc::as_ptr(next).cast_mut(), Release);
            group = next;
        }
    }

    fn lock(&self) -> (Guard<'_, T>, &Waiters) {
        self.acquire(|lock| Some(lock.lock())).expect("a blocking lock succeeds")
    }

    /// Runs `work` if the lock is biased to this thread. This is the fast path of every call.
    ///
    /// # Safety
    ///
    /// This thread does not hold the lock.
    #[inline(always)]
    pub(crate) unsafe fn as_owner<R>(&self, work: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        // SAFETY: the thread does not hold the group's lock, under this or any other name.
        work(unsafe { self.current().lock.enter_unnested() }?.value())
    }

    /// Runs `work` under the lock, and then wakes the waiters: it may have made completions for
    /// them, or work that they did not prepare for.
    #[inline]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        self.run(true, work)
    }

    /// The same, but wakes no one. It is for a thread that will itself wait, or call
    /// [`wake`](Self::wake) later.
    pub(crate) fn with_quietly<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        self.run(false, work)
    }

    #[inline]
    fn run<R>(&self, wake: bool, work: impl FnOnce(&mut T) -> R) -> R {
        let (mut owner, mut locked) = (self.current().lock.enter_as_owner(), None);
        let result = work(match &mut owner {
            Some(guard) => guard.value(),
            None => locked.insert(self.lock()).0.value(),
        });
        if let Some((guard, waiters)) = locked {
            release(guard, waiters, wake);
        }
        result
    }

    /// Like [`with`](Self::with), but gives up if any thread is inside, this one included.
    pub(crate) fn try_with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        if let Some(mut guard) = self.current().lock.enter_as_owner() {
            return Some(work(guard.value()));
        }
        let (mut guard, waiters) = self.acquire(BiasedLock::try_lock)?;
        let result = work(guard.value());
        release(guard, waiters, true);
        Some(result)
    }

    /// Runs `work` under the lock, and lets it add a waiter, which any later [`with`](Self::with)
    /// wakes.
    pub(crate) fn with_waiters<R>(&self, work: impl FnOnce(&mut T, &Waiters) -> R) -> R {
        let (mut guard, waiters) = self.lock();
        work(guard.value(), waiters)
    }

    /// The waiters, to look at, wake or leave. Only [`with_waiters`](Self::with_waiters) may add one.
    pub(crate) fn waiters(&self) -> &Waiters {
        &self.root().shared.waiters
    }

    /// Wakes the waiters. It takes no lock that a call holds, so any thread may do it at any time.
    pub(crate) fn wake(&self) {
        self.waiters().wake();
    }

    /// Whether no other thread has taken the lock since this one did.
    pub(crate) fn was_last_taken_here(&self) -> bool {
        self.root().shared.last_user.load(Relaxed) == thread_id()
    }

    /// Makes one group of the two. `absorb` moves the state of its second argument into its first.
    ///
    /// The caller must hold neither lock.
    pub(crate) fn merge(&self, other: &Self, absorb: impl FnOnce(&mut T, &mut T)) {
        loop {
            let (mut one, mut two) = (self.root(), other.root());
            if Arc::ptr_eq(one, two) {
                return;
            }
            // No one else waits for a second lock, so an order among merges rules out deadlock.
            if one.shared.serial > two.shared.serial {
                mem::swap(&mut one, &mut two);
            }
            let mut sides = [one, two].map(|group| (group, group.lock.lock()));
            if sides.iter().any(|(group, _)| group.shared.merged_into.get().is_some()) {
                continue;
            }
            sides.sort_by_key(|(group, _)| group.shared.rank.load(Relaxed));
            let [(lower, from), (higher, into)] = &mut sides;
            absorb(into.value(), from.value());
            higher.shared.rank.fetch_max(lower.shared.rank.load(Relaxed) + 1, Relaxed);
            lower.shared.merged_into.get_or_init(|| Arc::clone(higher));
            return sides.iter().for_each(|(group, _)| group.shared.waiters.wake());
        }
    }
}

/// Unlocks. No one can become a waiter while the lock is held, so the check is final.
fn release<T>(guard: Guard<'_, T>, waiters: &Waiters, wake: bool) {
    if !waiters.any() {
        return guard.unlock_and_count();
    }
    drop(guard);
    if wake {
        waiters.wake();
    }
}
