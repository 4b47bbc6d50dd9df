//! Descriptors that a forked child does not inherit.
//!
//! A peer learns of our death only when the last copy of the socket closes, and our address is
//! free only then. So a child's copies are replaced, as it is born, by a descriptor that is good
//! for nothing but closing.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::fs::{self, Mode, OFlags};

/// A bit for each descriptor, up to the kernel's default ceiling. Untouched pages cost nothing.
/// It takes no lock, which another thread might hold across the fork.
static UNINHERITED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

/// One more than the highest descriptor that was ever marked.
static SPAN: AtomicU64 = AtomicU64::new(0);

static HANDLER_IS_SET: AtomicBool = AtomicBool::new(false);

pub(super) struct Uninherited(OwnedFd);

fn bit(fd: RawFd) -> Option<(&'static AtomicU64, u64)> {
    Some((UNINHERITED.get(fd as usize / 64)?, 1 << (fd % 64)))
}

impl Uninherited {
    pub(super) fn new(fd: OwnedFd) -> Self {
        if !HANDLER_IS_SET.swap(true, SeqCst) {
            // SAFETY: the handler makes only calls that are safe after a fork, and libc forgets
            // it if the library is unloaded.
            unsafe { libc::pthread_atfork(None, None, Some(disinherit)) };
        }
        if let Some((word, bit)) = bit(fd.as_raw_fd()) {
            SPAN.fetch_max(fd.as_raw_fd() as u64 + 1, SeqCst);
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
    let Ok(blank) = fs::open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) else { return };
    for fd in 0..SPAN.load(SeqCst) as RawFd {
        // The mark goes too, since the child may close the number and use it anew.
        if bit(fd).is_some_and(|(word, bit)| word.fetch_and(!bit, SeqCst) & bit != 0) {
            // SAFETY: `fd` belongs to an `Uninherited`, and stays open for it to close.
            unsafe { libc::dup3(blank.as_raw_fd(), fd, libc::O_CLOEXEC) };
        }
    }
}
