//! How one thread wakes another that sleeps on file descriptors.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, ptr};

use rustix::event::{EventfdFlags, eventfd};
use weft_limits::descriptors::above_stdio;

use super::lock;

/// An eventfd. Each sleeper has one to itself, so that none can swallow another's wake-up.
#[derive(Clone, Debug)]
pub(crate) struct WakeFd(Arc<OwnedFd>);

impl WakeFd {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(above_stdio(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?).into()))
    }

    pub(crate) fn wake(&self) {
        // Only a full counter refuses, and that is readable too.
        _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable again.
    pub(crate) fn reset(&self) {
        // The only error is that it was not readable.
        let _ = rustix::io::read(self, &mut [0; 8]);
    }

    /// Sleeps until this is woken, one of `fds` is readable, a signal is caught or `limit` has passed.
    /// One whose flag is set also ends the sleep by being writable. Tells whether a signal did.
    ///
    /// The descriptors are raw because another thread may close one, which then wakes this sleeper.
    pub(crate) fn sleep(&self, fds: &[(RawFd, bool)], limit: Option<Duration>) -> io::Result<bool> {
        let events = |room| if room { libc::POLLIN | libc::POLLOUT } else { libc::POLLIN };
        let watch = |&(fd, room)| libc::pollfd { fd, events: events(room), revents: 0 };
        let mut fds: Vec<_> = [(self.0.as_raw_fd(), false)].iter().chain(fds).map(watch).collect();
        let limit = limit.map(|limit| libc::timespec {
            tv_sec: limit.as_secs().try_into().unwrap_or(libc::time_t::MAX),
            tv_nsec: limit.subsec_nanos().into(),
        });
        let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the array has the length given, and the limit is null or a live `timespec`.
        if unsafe { libc::ppoll(fds.as_mut_ptr(), fds.len() as _, limit, ptr::null()) } < 0 {
            let error = io::Error::last_os_error();
            return if error.kind() == io::ErrorKind::Interrupted { Ok(true) } else { Err(error) };
        }
        if fds[0].revents != 0 {
            self.reset();
        }
        Ok(false)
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
    /// Whether one of them was added by [`add_blocked`](Self::add_blocked).
    any_blocked: AtomicBool,
    fds: Mutex<Vec<(WakeFd, bool)>>,
}

impl Waiters {
    #[inline]
    pub(crate) fn any(&self) -> bool {
        self.any.load(SeqCst)
    }

    pub(crate) fn any_blocked(&self) -> bool {
        self.any_blocked.load(SeqCst)
    }

    /// Adds a descriptor that the program may or may not be waiting on.
    pub(crate) fn add(&self, fd: &WakeFd) {
        self.change(|fds| fds.push((fd.clone(), false)));
    }

    /// Adds the descriptor of a thread that is about to block in the library.
    pub(crate) fn add_blocked(&self, fd: &WakeFd) {
        self.change(|fds| fds.push((fd.clone(), true)));
    }

    /// Returns whether `fd` was still waiting.
    pub(crate) fn remove(&self, fd: &WakeFd) -> bool {
        self.change(|fds| fds.extract_if(.., |(other, _)| Arc::ptr_eq(&other.0, &fd.0)).count() > 0)
    }

    pub(crate) fn wake(&self) {
        if !self.any() {
            return;
        }
        self.change(|fds| fds.drain(..).for_each(|(fd, _)| fd.wake()));
    }

    fn change<R>(&self, change: impl FnOnce(&mut Vec<(WakeFd, bool)>) -> R) -> R {
        let mut fds = lock(&self.fds);
        let result = change(&mut fds);
        self.any.store(!fds.is_empty(), SeqCst);
        self.any_blocked.store(fds.iter().any(|&(_, blocked)| blocked), SeqCst);
        result
    }
}
