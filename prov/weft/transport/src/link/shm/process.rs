//! The process at the other end of a channel.

#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags};
use zerocopy::{FromBytes, IntoBytes};

use crate::Error;
use crate::link::sys;

/// The kernel's `struct ucred`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Credentials {
    pid: libc::pid_t,
    uid: libc::uid_t,
    _gid: libc::gid_t,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Process(Pid);

impl Process {
    /// The peer of `socket`, or `None` if our PID namespace hides it. Another user's is an error.
    pub(super) fn of(socket: BorrowedFd<'_>) -> Result<Option<Self>, Error> {
        // Not through rustix, whose credentials cannot hold the PID 0 of a hidden process.
        let peer: Credentials = sys::socket_option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED)?;
        if peer.uid != process::geteuid().as_raw() {
            return Err(Error::OtherUser);
        }
        Ok(Pid::from_raw(peer.pid).map(Self))
    }

    /// In doubt, the process counts as alive. The pidfd is not kept, because that would double the
    /// descriptors that a peer costs.
    pub(super) fn is_alive(self) -> bool {
        match process::pidfd_open(self.0, PidfdFlags::empty()) {
            // Unlike signal 0, a pidfd tells a zombie from a live process.
            Ok(pidfd) => {
                sys::poll_now(pidfd, PollFlags::IN).map_or(true, |events| events.is_empty())
            }
            Err(_) => process::test_kill_process(self.0) != Err(Errno::SRCH),
        }
    }

    /// Fills `into` from `address` in the process's memory, by cross-memory attach.
    pub(super) fn read(self, address: u64, into: &mut [u8]) -> Result<(), Errno> {
        let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let remote = libc::iovec {
            iov_base: ptr::without_provenance_mut(address as usize),
            iov_len: into.len(),
        };
        // SAFETY: the one local iovec is exactly `into`, which is borrowed exclusively. The remote
        // address is only a number here: the kernel checks it.
        match unsafe { libc::process_vm_readv(self.0.as_raw_pid(), &local, 1, &remote, 1, 0) } {
            -1 => Err(sys::last_errno()),
            read if read as usize == into.len() => Ok(()),
            _ => Err(Errno::FAULT),
        }
    }
}
