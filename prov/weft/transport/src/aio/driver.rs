//! The driver: it polls while messages flow, spins for a moment after the last, and then sleeps.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{fmt, mem, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::state::Shared;
use crate::{Disconnect, Wait};

/// How long it polls in vain before it sleeps. A sleep and its wake-up cost about as much.
const SPIN: Duration = Duration::from_micros(50);

/// After this much of that, the peer may be waiting for this very core.
const YIELD: Duration = Duration::from_micros(10);

/// How long one turn polls in vain. Other tasks wait meanwhile.
const TURN: Duration = Duration::from_micros(1);

/// Makes an endpoint's progress. Dropping it closes the endpoint.
///
/// An executor runs it as a task, which calls [`turn`](Self::turn) in a loop and waits as that says.
pub struct Driver {
    shared: Weak<Shared>,
    /// A copy of the context's, so that it is valid after a close.
    fd: OwnedFd,
    idle_since: Option<Instant>,
}

impl Driver {
    pub(super) fn new(shared: &Arc<Shared>, fd: OwnedFd) -> Self {
        Self { shared: Arc::downgrade(shared), fd, idle_since: None }
    }

    /// Moves operations on, and wakes their futures. Returns `None` once the endpoint has closed.
    ///
    /// After [`Wait::Busy`], let other tasks run and call again. After [`Wait::Sleep`], call again when
    /// the time is up, `waker` is woken, or the driver's [descriptor](AsFd) becomes readable. That
    /// was not readable during the call, so an edge-triggered wait will do.
    pub fn turn(&mut self, waker: &Waker) -> Option<Wait> {
        let (shared, mut start) = (self.shared.upgrade()?, None);
        let now = loop {
            let mut state = shared.lock();
            let moved = state.progress()?;
            if mem::take(&mut state.used) | moved {
                self.idle_since = None;
            }
            drop(state);
            if moved {
                return Some(Wait::Busy);
            }
            let now = Instant::now();
            if now - *start.get_or_insert(now) >= TURN {
                break now;
            }
        };
        let idle = now - *self.idle_since.get_or_insert(now);
        if idle < SPIN {
            if idle >= YIELD {
                thread::yield_now();
            }
            return Some(Wait::Busy);
        }
        let wait = shared.lock().arm(waker)?;
        Some(if self.is_readable() { Wait::Busy } else { wait })
    }

    fn is_readable(&self) -> bool {
        poll(&mut [PollFd::new(&self.fd, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some(shared) = self.shared.upgrade() {
            shared.close(Disconnect::Notify);
        }
    }
}

impl AsFd for Driver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").finish_non_exhaustive()
    }
}
