//! The process at the other end of a channel.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags};

use crate::Error;
use crate::link::last_errno;

#[derive(Clone, Copy, Debug)]
pub(super) struct Process(Pid);

impl Process {
    /// The peer of `socket`, if our PID namespace shows it. Another user's is an error.
    pub(super) fn of(socket: BorrowedFd<'_>) -> Result<Option<Self>, Error> {
        // Not through rustix, whose credentials cannot hold the PID 0 of a hidden process.
        let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (fd, into) = (socket.as_raw_fd(), ptr::from_mut(&mut peer).cast());
        // SAFETY: the kernel writes at most `len` bytes, and any make a `ucred`.
        if unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) } != 0
        {
            return Err(last_errno().into());
        }
        if peer.uid != process::geteuid().as_raw() {
            return Err(Error::OtherUser);
        }
        Ok(Pid::from_raw(peer.pid).map(Self))
    }

    /// It errs toward life. The descriptor is not kept, since one for each peer would double them.
    pub(super) fn is_alive(self) -> bool {
        match process::pidfd_open(self.0, PidfdFlags::empty()) {
            // Unlike a signal, this tells a zombie from the living.
            Ok(pidfd) => {
                poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&Timespec::default())) != Ok(1)
            }
            Err(_) => process::test_kill_process(self.0) != Err(Errno::SRCH),
        }
    }

    /// Fills `into` from `location` in the process's memory.
    pub(super) fn read(self, location: u64, into: &mut [u8]) -> Result<(), Errno> {
        let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let remote = libc::iovec {
            iov_base: ptr::without_provenance_mut(location as usize),
            iov_len: into.len(),
        };
        // SAFETY: the kernel writes only to `into`, and checks the remote range itself.
        match unsafe { libc::process_vm_readv(self.0.as_raw_pid(), &local, 1, &remote, 1, 0) } {
            -1 => Err(last_errno()),
            read if read as usize == into.len() => Ok(()),
            _ => Err(Errno::FAULT),
        }
    }
}
