//! System calls that several links make.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{self, Errno};
use zerocopy::{FromBytes, IntoBytes};

/// The `errno` of this thread's latest failed call into a C library.
pub(super) fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// `getsockopt`, for the options that rustix lacks. What the kernel leaves out of `T` is zero.
pub(super) fn socket_option<T: FromBytes + IntoBytes>(
    socket: impl AsFd,
    level: c_int,
    name: c_int,
) -> io::Result<T> {
    let (mut value, mut len) = (T::new_zeroed(), size_of::<T>() as libc::socklen_t);
    let into = value.as_mut_bytes().as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `len` bytes, the size of `value`, and any bytes are a `T`.
    match unsafe { libc::getsockopt(socket.as_fd().as_raw_fd(), level, name, into, &mut len) } {
        0 => Ok(value),
        _ => Err(last_errno()),
    }
}

/// Which of `events` the descriptor has now. An error or a hang-up is always included.
pub(super) fn poll_now(fd: impl AsFd, events: PollFlags) -> io::Result<PollFlags> {
    let mut polled = [PollFd::new(&fd, events)];
    poll(&mut polled, Some(&Timespec::default()))?;
    Ok(polled[0].revents())
}

/// Sleeps until a descriptor has an event, or until `deadline`. A signal may end it early.
pub(super) fn sleep_until(fds: &mut [PollFd<'_>], deadline: Instant) {
    _ = poll(fds, Timespec::try_from(deadline - Instant::now()).ok().as_ref());
}
