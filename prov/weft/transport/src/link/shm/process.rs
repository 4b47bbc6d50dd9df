//! The process at the other end of a channel.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags};
use weft_limits::descriptors::above_stdio;
use zerocopy::{FromBytes, IntoBytes};

use super::socket::Offer;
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
pub(in crate::link) struct Process(pub(super) Pid);

impl Process {
    /// The peer of `socket`, or `None` if our PID namespace hides it. Another user's is an error.
    pub(in crate::link) fn of(socket: BorrowedFd<'_>) -> Result<Option<Self>, Error> {
        // Not through rustix, whose credentials cannot hold the PID 0 of a hidden process.
        let peer: Credentials = sys::socket_option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED)?;
        if peer.uid != process::geteuid().as_raw() {
            return Err(Error::OtherUser);
        }
        Ok(Pid::from_raw(peer.pid).map(Self))
    }

    /// In doubt, the process counts as alive. The pidfd is not kept, because a peer must cost no
    /// descriptor.
    pub(super) fn is_alive(self) -> bool {
        match process::pidfd_open(self.0, PidfdFlags::empty()) {
            // Unlike signal 0, a pidfd tells a zombie from a live process.
            Ok(pidfd) => {
                sys::poll_now(pidfd, PollFlags::IN).map_or(true, |events| events.is_empty())
            }
            Err(_) => process::test_kill_process(self.0) != Err(Errno::SRCH),
        }
    }

    /// Opens the memfd that the process has offered, if `/proc` allows that.
    pub(super) fn open(self, offer: Offer) -> Option<OwnedFd> {
        let path = format!("/proc/{}/fd/{}", self.0.as_raw_pid(), offer.fd);
        // The number may be another file's by now, and `/proc` that of another PID namespace.
        let is_it = |stat: Stat| stat.st_ino == offer.inode && stat.st_nlink == 0;
        rustix::fs::stat(&path).ok().filter(|&stat| is_it(stat))?;
        let flags = OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = above_stdio(rustix::fs::open(&path, flags, Mode::empty()).ok()?);
        rustix::fs::fstat(&file).is_ok_and(is_it).then_some(file)
    }

    /// Whether `/proc` shows its threads under the ids that they know themselves by.
    pub(super) fn can_be_watched(self) -> bool {
        let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/pid")).ok();
        let us = std::process::id().to_string();
        fs::read_link("/proc/self").is_ok_and(|shown| shown == Path::new(&us))
            && namespace(&us).is_some_and(|ours| namespace(&self.0.to_string()) == Some(ours))
    }

    /// Whether one of its threads is runnable or waits for a page, as it is throughout a cross-memory
    /// call. Out of descriptors, that cannot be told.
    pub(super) fn is_running(self, thread: u32) -> io::Result<bool> {
        match fs::read(format!("/proc/{}/task/{thread}/stat", self.0)) {
            // The state follows the name, which is in parentheses and may hold any byte.
            Ok(stat) => Ok(!matches!(
                stat.rsplit(|&byte| byte == b')').next(),
                Some([b' ', b'S' | b'T' | b't' | b'Z' | b'X', ..])
            )),
            Err(error) if error.kind() == io::ErrorKind::NotFound || !self.is_alive() => Ok(false),
            Err(error) => Err(error),
        }
    }
}
