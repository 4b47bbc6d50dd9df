//! A biased lock: a mutex that the thread which keeps taking it can skip.
//!
//! Most workers are used by one thread, and a mutex would cost each of its calls two atomic
//! read-modify-writes. So a thread that takes the mutex many times in a row becomes the lock's
//! *owner*, and from then on enters by a plain store and a plain load.
//!
//! Any other thread takes the mutex and *revokes* the bias, by Dekker's algorithm:
//!
//! | The owner                | Another thread              |
//! |--------------------------|-----------------------------|
//! | sets its `busy` flag     | clears `owner`              |
//! | light barrier            | heavy barrier               |
//! | enters if still `owner`  | waits for `busy` to be clear |
//!
//! A revocation costs microseconds, so each one doubles the run that earns the next bias. A lock
//! that threads contend for thus stays an ordinary mutex.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
#[cfg(not(loom))]
use std::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicBool, AtomicUsize},
};
use std::sync::{PoisonError, TryLockError};

#[cfg(loom)]
use loom::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicBool, AtomicUsize},
};

use super::barrier;

/// The most threads that can own one lock in its life. Later ones use the mutex.
const SLOTS: usize = if cfg!(loom) { 2 } else { 32 };

/// The turns in a row that earn the bias: at first, and after many revocations.
const RUN: std::ops::RangeInclusive<u32> = if cfg!(loom) { 1..=1 } else { 16..=4096 };

pub(super) struct BiasedLock<T> {
    /// The owner's thread ID xor its slot, or 0. Thread IDs are over [`SLOTS`] apart, so only the
    /// owner gets a slot back from it.
    owner: AtomicUsize,
    /// Whether the thread of each slot is inside. A former owner may yet set its flag and back out,
    /// so it must not share one with the present owner.
    busy: [AtomicBool; SLOTS],
    mutex: Mutex<Bias>,
    /// The threads that are blocked on the mutex. It is not fair, so a thread that keeps trying it, as
    /// the standby thread does, could keep them out.
    blocked: std::sync::atomic::AtomicUsize,
    value: std::cell::UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, and no two guards exist at once.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// Who has the bias, and who is earning it.
struct Bias {
    /// The thread of each slot.
    threads: Vec<usize>,
    /// The slot of the last owner, until it is known to be outside.
    granted: Option<usize>,
    /// The thread that had the last turn, and how many it had in a row.
    run: (usize, u32),
    /// The run that earns the bias, or `None` if none does.
    needed: Option<u32>,
}

impl<T> BiasedLock<T> {
    pub(super) fn new(value: T) -> Self {
        let needed = barrier::is_available().then_some(*RUN.start());
        Self {
            owner: AtomicUsize::new(0),
            busy: std::array::from_fn(|_| AtomicBool::new(false)),
            mutex: Mutex::new(Bias { threads: Vec::new(), granted: None, run: (0, 0), needed }),
            blocked: 0.into(),
            value: value.into(),
        }
    }

    /// Enters without the mutex, if this thread is the owner and is not inside already.
    #[inline]
    pub(super) fn enter_as_owner(&self) -> Option<OwnerGuard<'_, T>> {
        let busy = self.busy.get(self.owner.load(Relaxed) ^ barrier::thread_id())?;
        // SAFETY: only this thread sets its flag, which stays set while it is inside as the owner.
        // While it is inside by the mutex the lock has no owner, and it does not get this far.
        (!busy.load(Relaxed)).then(|| unsafe { self.enter_unnested() })?
    }

    /// The same without the second check.
    ///
    /// # Safety
    ///
    /// This thread does not hold the lock.
    #[inline(always)]
    pub(super) unsafe fn enter_unnested(&self) -> Option<OwnerGuard<'_, T>> {
        let owner = self.owner.load(Relaxed);
        let busy = self.busy.get(owner ^ barrier::thread_id())?;
        busy.store(true, Relaxed);
        let guard = OwnerGuard { lock: self, busy, _on_this_thread: PhantomData };
        barrier::light();
        (self.owner.load(Relaxed) == owner).then_some(guard)
    }

    /// Takes the mutex. The lock has no owner afterwards, not even this thread.
    pub(super) fn lock(&self) -> Guard<'_, T> {
        let mut bias = self.try_mutex().unwrap_or_else(|| {
            self.blocked.fetch_add(1, Relaxed);
            let bias = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
            self.blocked.fetch_sub(1, Relaxed);
            bias
        });
        let mut attempt = 0;
        while !self.revoke(&mut bias) {
            barrier::relax(attempt);
            attempt = attempt.saturating_add(1);
        }
        Guard { lock: self, bias }
    }

    /// The same, unless that would mean waiting for a thread that is inside, or passing one that waits.
    pub(super) fn try_lock(&self) -> Option<Guard<'_, T>> {
        let mut bias = (self.blocked.load(Relaxed) == 0).then(|| self.try_mutex())??;
        self.revoke(&mut bias).then_some(Guard { lock: self, bias })
    }

    fn try_mutex(&self) -> Option<MutexGuard<'_, Bias>> {
        match self.mutex.try_lock() {
            Ok(bias) => Some(bias),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Keeps the owner from entering again, and tells whether it is outside.
    fn revoke(&self, bias: &mut Bias) -> bool {
        let Some(slot) = bias.granted else { return true };
        if self.owner.load(Relaxed) != 0 {
            self.owner.store(0, Relaxed);
            if bias.threads[slot] != barrier::thread_id() {
                let worked = barrier::heavy();
                bias.needed = bias.needed.filter(|_| worked).map(|run| (2 * run).min(*RUN.end()));
            }
        }
        if !self.busy[slot].load(Acquire) {
            bias.granted = None;
        }
        bias.granted.is_none()
    }
}

/// The lock, held by its owner.
pub(super) struct OwnerGuard<'a, T> {
    lock: &'a BiasedLock<T>,
    busy: &'a AtomicBool,
    _on_this_thread: PhantomData<*mut T>,
}

impl<T> OwnerGuard<'_, T> {
    #[inline(always)]
    pub(super) fn value(&mut self) -> &mut T {
        // SAFETY: `owner` was unchanged after `busy` was set, so any thread with the mutex waits
        // for this guard's drop. This thread saw all earlier writes when it last had the mutex.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for OwnerGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.busy.store(false, Release);
    }
}

/// The lock, held by its mutex.
pub(super) struct Guard<'a, T> {
    lock: &'a BiasedLock<T>,
    bias: MutexGuard<'a, Bias>,
}

impl<T> Guard<'_, T> {
    pub(super) fn value(&mut self) -> &mut T {
        // SAFETY: the mutex is held, the lock has no owner, and the last owner is outside.
        unsafe { &mut *self.lock.value.get() }
    }

    /// Unlocks, and counts this turn towards the bias. A plain drop does not count.
    pub(super) fn unlock_and_count(mut self) {
        let (bias, me) = (&mut *self.bias, barrier::thread_id());
        let turns = if bias.run.0 == me { bias.run.1.saturating_add(1) } else { 1 };
        if bias.needed.is_none_or(|needed| turns < needed) {
            bias.run = (me, turns);
            return;
        }
        bias.run = (0, 0);
        let slot = bias.threads.iter().position(|&it| it == me).unwrap_or(bias.threads.len());
        if slot < SLOTS {
            bias.threads.resize(bias.threads.len().max(slot + 1), me);
            bias.granted = Some(slot);
            self.lock.owner.store(me ^ slot, Relaxed);
        }
    }
}
