//! How one thread wakes another that sleeps on file descriptors.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, ptr};

use rustix::event::{EventfdFlags, eventfd};

use super::lock;

/// An eventfd. Each sleeper has one to itself, so that none can swallow another's wake-up.
#[derive(Clone, Debug)]
pub(crate) struct WakeFd(Arc<OwnedFd>);

impl WakeFd {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into()))
    }

    /// Makes it unreadable again.
    pub(crate) fn reset(&self) {
        // The only error is that it was not readable.
        let _ = rustix::io::read(self, &mut [0; 8]);
    }

    /// Sleeps until this is woken, one of `fds` is readable, a signal is caught or `limit` has passed.
    ///
    /// The descriptors are raw because another thread may close one, which then wakes this sleeper.
    pub(crate) fn sleep(&self, fds: &[RawFd], limit: Option<Duration>) -> io::Result<()> {
        let watch = |&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        let mut fds: Vec<_> = [self.0.as_raw_fd()].iter().chain(fds).map(watch).collect();
        let limit = limit.map(|limit| libc::timespec {
            tv_sec: limit.as_secs().try_into().unwrap_or(libc::time_t::MAX),
            tv_nsec: limit.subsec_nanos().into(),
        });
        let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the array has the length given, and the limit is null or a live `timespec`.
        if unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, limit, ptr::null()) } < 0 {
            let error = io::Error::last_os_error();
            return if error.kind() == io::ErrorKind::Interrupted { Ok(()) } else { Err(error) };
        }
        if fds[0].revents != 0 {
            self.reset();
        }
        Ok(())
    }
}

impl AsFd for WakeFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The sleepers that wait for one thing to change. Each is woken once, and then leaves the list.
#[derive(Debug, Default)]
pub(crate) struct Waiters {
    /// Spares wakers the lock. It is sequentially consistent, so of a waker that first changes the
    /// thing, and a sleeper that looks at it after [`add`](Self::add), at least one sees the other.
    any: AtomicBool,
    fds: Mutex<Vec<WakeFd>>,
}

impl Waiters {
    #[inline]
    pub(crate) fn any(&self) -> bool {
        self.any.load(SeqCst)
    }

    pub(crate) fn add(&self, fd: &WakeFd) {
        let mut fds = lock(&self.fds);
        fds.push(fd.clone());
        self.any.store(true, SeqCst);
    }

    /// Returns whether `fd` was still waiting.
    pub(crate) fn remove(&self, fd: &WakeFd) -> bool {
        let mut fds = lock(&self.fds);
        let before = fds.len();
        fds.retain(|other| !Arc::ptr_eq(&other.0, &fd.0));
        self.any.store(!fds.is_empty(), SeqCst);
        fds.len() < before
    }

    pub(crate) fn wake(&self) {
        if !self.any() {
            return;
        }
        let mut fds = lock(&self.fds);
        self.any.store(false, SeqCst);
        for fd in fds.drain(..) {
            // Only a full counter refuses, and that is readable too.
            let _ = rustix::io::write(&fd, &1u64.to_ne_bytes());
        }
    }
}
