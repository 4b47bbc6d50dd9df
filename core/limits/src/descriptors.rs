//! Descriptors, of which the program must keep some for itself.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::io::{self, Errno};
use rustix::process::{Resource, getrlimit};

/// The most descriptors that are left to the program. Under a low limit it is an eighth of them.
const RESERVED: usize = 64;

/// The soft limit, `RLIMIT_NOFILE`. The program may change it at any time.
pub fn limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current;
    limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// Gives `EMFILE` if one more descriptor would be among those that are left to the program.
///
/// The kernel hands out the lowest free number, so duplicating `any` shows how many are in use.
pub fn ensure_spare(any: impl AsFd) -> io::Result<()> {
    let (next, limit) = (io::fcntl_dupfd_cloexec(any, 0)?.as_raw_fd() as usize, limit());
    if next < limit - RESERVED.min(limit / 8) { Ok(()) } else { Err(Errno::MFILE) }
}

/// Moves a new descriptor off the numbers of the standard streams.
///
/// A program that has closed those may still print, or `dup2` over them. With no other number
/// free the descriptor stays, since it may be a connection that holds a peer's messages.
pub fn above_stdio(fd: OwnedFd) -> OwnedFd {
    if fd.as_raw_fd() > 2 { fd } else { io::fcntl_dupfd_cloexec(&fd, 3).unwrap_or(fd) }
}
