//! Locks and wake-ups. Nothing here knows of libfabric.

mod barrier;
mod biased;
pub(crate) mod group;
#[cfg(all(test, loom))]
mod model;
pub(crate) mod wake;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` even after a panic, which has been reported and must not keep a program from closing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
