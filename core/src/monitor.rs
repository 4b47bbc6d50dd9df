//! A domain's lock, which `FI_THREAD_DOMAIN` does without, and the threads that sleep on the domain.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, ptr};

use rustix::event::{EventfdFlags, eventfd};

use crate::Result;

/// Locks `mutex` even after a panic, which has been reported and must not keep a program from closing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Out of line, as is the release: the path without a lock is the one that is counted in instructions.
#[cold]
#[inline(never)]
fn acquire(mutex: &Mutex<()>) -> MutexGuard<'_, ()> {
    lock(mutex)
}

#[cold]
#[inline(never)]
fn release(held: MutexGuard<'_, ()>) {
    drop(held);
}

pub(crate) struct Monitor<T> {
    mutex: Option<Mutex<()>>,
    value: UnsafeCell<T>,
    /// Whether any bell waits to be rung. It is written under the lock of `bells`.
    asleep: AtomicBool,
    bells: Mutex<Bells>,
}

// SAFETY: the value is reached under the lock, or by calls that do not overlap.
unsafe impl<T: Send> Sync for Monitor<T> {}

/// An eventfd. Each sleeper has one to itself, so that none can swallow another's wake-up.
pub(crate) type Bell = Arc<OwnedFd>;

pub(crate) fn new_bell() -> io::Result<Bell> {
    Ok(Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
}

#[derive(Default)]
struct Bells {
    waiting: Vec<Bell>,
    spare: Vec<Bell>,
}

impl<T> Monitor<T> {
    pub(crate) fn new(value: T) -> Self {
        let (asleep, bells) = Default::default();
        Self { mutex: Some(Mutex::new(())), value: UnsafeCell::new(value), asleep, bells }
    }

    /// # Safety
    ///
    /// No two calls of [`enter`](Self::enter) and [`enter_quietly`](Self::enter_quietly) may overlap.
    pub(crate) unsafe fn without_lock(value: T) -> Self {
        Self { mutex: None, ..Self::new(value) }
    }

    pub(crate) fn has_lock(&self) -> bool {
        self.mutex.is_some()
    }

    /// Works on the value, then wakes the sleepers: there may be completions for them, or work that
    /// their endpoints were not armed for.
    #[inline(always)]
    pub(crate) fn enter<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        self.run(true, work)
    }

    /// Works on the value and wakes no one. It is for a thread that will arm the endpoints again.
    pub(crate) fn enter_quietly<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        self.run(false, work)
    }

    #[inline(always)]
    fn run<R>(&self, wake: bool, work: impl FnOnce(&mut T) -> R) -> R {
        let held = self.mutex.as_ref().map(acquire);
        // SAFETY: the lock is held, or calls do not overlap, by the contract of `without_lock`.
        let result = work(unsafe { &mut *self.value.get() });
        if let Some(held) = held {
            release(held);
        }
        // With no lock too: a program may let one thread wait on a descriptor while another calls.
        if wake {
            self.wake_any();
        }
        result
    }

    /// Wakes those who went to sleep before this thread last worked on the value.
    #[inline(always)]
    pub(crate) fn wake_any(&self) {
        if self.asleep.load(Relaxed) {
            self.wake();
        }
    }

    /// Wakes every sleeper. Any thread may call it, at any time.
    #[cold]
    pub(crate) fn wake(&self) {
        let mut bells = lock(&self.bells);
        self.asleep.store(false, Relaxed);
        for bell in bells.waiting.drain(..) {
            // Only a counter that is full refuses, and that is readable too.
            let _ = rustix::io::write(&bell, &1u64.to_ne_bytes());
        }
    }

    /// Has `bell` rung once. Called while working on the value, that is by any later work.
    pub(crate) fn listen(&self, bell: &Bell) {
        let mut bells = lock(&self.bells);
        bells.waiting.push(bell.clone());
        self.asleep.store(true, Relaxed);
    }

    /// Withdraws `bell`, or silences it if it has rung.
    pub(crate) fn silence(&self, bell: &Bell) {
        let mut bells = lock(&self.bells);
        match bells.waiting.iter().position(|other| Arc::ptr_eq(other, bell)) {
            Some(index) => drop(bells.waiting.swap_remove(index)),
            None => drop(rustix::io::read(bell, &mut [0; 8])),
        }
        self.asleep.store(!bells.waiting.is_empty(), Relaxed);
    }

    /// Sets a bell aside, so that a process can sleep even when it is out of descriptors.
    pub(crate) fn reserve(&self) -> io::Result<()> {
        let spare = &mut lock(&self.bells).spare;
        if spare.is_empty() {
            spare.push(new_bell()?);
        }
        Ok(())
    }

    /// Announces a sleep, by [`listen`](Self::listen).
    pub(crate) fn sleeper(&self) -> Result<Sleeper<'_, T>> {
        let bell = lock(&self.bells).spare.pop().map_or_else(new_bell, Ok)?;
        self.listen(&bell);
        Ok(Sleeper { monitor: self, bell })
    }
}

pub(crate) struct Sleeper<'a, T> {
    monitor: &'a Monitor<T>,
    bell: Bell,
}

impl<T> Sleeper<'_, T> {
    /// Sleeps until it is woken or interrupted, a descriptor is readable, or `limit` has passed.
    ///
    /// The descriptors are raw since another thread may close one, which wakes this sleeper anyway.
    pub(crate) fn sleep(self, fds: &[RawFd], limit: Option<Duration>) -> Result<()> {
        let watch = |fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        let mut fds: Vec<_> =
            fds.iter().copied().chain([self.bell.as_raw_fd()]).map(watch).collect();
        let limit = limit.map(|limit| libc::timespec {
            tv_sec: limit.as_secs().try_into().unwrap_or(libc::time_t::MAX),
            tv_nsec: limit.subsec_nanos().into(),
        });
        let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the array has the length given, and the limit is null or a live `timespec`.
        if unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, limit, ptr::null()) } >= 0 {
            return Ok(());
        }
        match io::Error::last_os_error() {
            error if error.kind() == io::ErrorKind::Interrupted => Ok(()),
            error => Err(error.into()),
        }
    }
}

impl<T> Drop for Sleeper<'_, T> {
    fn drop(&mut self) {
        self.monitor.silence(&self.bell);
        lock(&self.monitor.bells).spare.push(self.bell.clone());
    }
}
