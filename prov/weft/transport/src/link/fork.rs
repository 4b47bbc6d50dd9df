//! Descriptors that a forked child does not inherit.
//!
//! A peer learns of our death, and our address is free again, only when the last copy of a socket
//! closes. `O_CLOEXEC` does not help in a child that never calls exec. So a fork handler replaces
//! the child's copies with a dummy descriptor, which their owners can still close.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::fs::{self, Mode, OFlags};
use weft_limits::descriptors::above_stdio;

/// A bit for each descriptor, up to the kernel's default limit; untouched pages cost nothing. It
/// has no lock, because another thread could hold that across the fork.
static UNINHERITED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

/// One more than the highest descriptor that was ever marked.
static FD_LIMIT: AtomicU64 = AtomicU64::new(0);

static HANDLER_IS_SET: AtomicBool = AtomicBool::new(false);

pub(super) struct Uninherited(OwnedFd);

fn bit(fd: RawFd) -> Option<(&'static AtomicU64, u64)> {
    Some((UNINHERITED.get(fd as usize / 64)?, 1 << (fd % 64)))
}

impl Uninherited {
    pub(super) fn new(fd: OwnedFd) -> Self {
        let fd = above_stdio(fd);
        if !HANDLER_IS_SET.swap(true, SeqCst) {
            // SAFETY: the handler uses only atomics and async-signal-safe calls, as the child of a
            // threaded process must. glibc unregisters it if this library is unloaded.
            unsafe { libc::pthread_atfork(None, None, Some(disinherit)) };
        }
        if let Some((word, bit)) = bit(fd.as_raw_fd()) {
            FD_LIMIT.fetch_max(fd.as_raw_fd() as u64 + 1, SeqCst);
            word.fetch_or(bit, SeqCst);
        }
        Self(fd)
    }
}

impl Drop for Uninherited {
    fn drop(&mut self) {
        if let Some((word, bit)) = bit(self.0.as_raw_fd()) {
            word.fetch_and(!bit, SeqCst);
        }
    }
}

impl AsFd for Uninherited {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

extern "C" fn disinherit() {
    let Ok(dummy) = fs::open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) else { return };
    for fd in 0..FD_LIMIT.load(SeqCst) as RawFd {
        // The bit is cleared, since the child may close the descriptor and reuse its number.
        if bit(fd).is_some_and(|(word, bit)| word.fetch_and(!bit, SeqCst) & bit != 0) {
            // SAFETY: a bit is set only while an `Uninherited` owns that descriptor. `dup3` keeps
            // the number open, so its owner still closes a valid descriptor, once.
            unsafe { libc::dup3(dummy.as_raw_fd(), fd, libc::O_CLOEXEC) };
        }
    }
}
