//! A TCP socket that never blocks.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{self, Errno};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, SocketFlags,
    SocketType, sockopt,
};

use super::sys;
use crate::Error;
use crate::link::fork::Uninherited;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(in crate::link) struct Socket(Uninherited);

/// How far a connect has come.
#[derive(PartialEq, Eq)]
pub(super) enum Connect {
    Pending,
    Done,
    /// It was done, but the peer has hung up since.
    Dropped,
}

/// What an error of a socket means for the operations on it.
pub(super) fn failure(errno: Errno) -> Error {
    match errno {
        Errno::CONNREFUSED => Error::Refused,
        Errno::CONNRESET | Errno::PIPE => Error::Reset,
        Errno::TIMEDOUT => Error::TimedOut,
        errno => errno.into(),
    }
}

/// A call that would block has moved no bytes.
fn moved(result: io::Result<usize>) -> Result<usize, Error> {
    result.or_else(|errno| if errno == Errno::AGAIN { Ok(0) } else { Err(failure(errno)) })
}

impl Socket {
    fn new(like: SocketAddr) -> io::Result<Self> {
        let family = if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(family, SocketType::STREAM, FLAGS, None)?;
        // Also on callers, whose ports would otherwise be barred to listeners after they close.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        Ok(Self(Uninherited::new(socket)))
    }

    pub(super) fn bind(address: SocketAddr) -> io::Result<(Self, SocketAddr)> {
        let socket = Self::new(address)?;
        net::bind(&socket, &address)?;
        let bound = net::getsockname(&socket)?.try_into()?;
        Ok((socket, bound))
    }

    pub(super) fn listen(&self) -> io::Result<()> {
        net::listen(self, i32::MAX)
    }

    pub(super) fn accept(&self) -> io::Result<(Self, SocketAddr)> {
        let (socket, from) = net::acceptfrom_with(self, FLAGS)?;
        Ok((Self(Uninherited::new(socket)), from.ok_or(Errno::CONNABORTED)?.try_into()?))
    }

    pub(super) fn connect(to: SocketAddr) -> Result<Self, Error> {
        let socket = Self::new(to)?;
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(errno) => Err(failure(errno)),
        }
    }

    pub(super) fn connected(&self) -> Result<Connect, Error> {
        let mut polled = [PollFd::new(self, PollFlags::OUT | PollFlags::RDHUP)];
        _ = poll(&mut polled, Some(&Timespec::default()));
        match polled[0].revents() {
            events if events.is_empty() => Ok(Connect::Pending),
            PollFlags::OUT => Ok(Connect::Done),
            _ => match sockopt::socket_error(self)? {
                Ok(()) | Err(Errno::CONNRESET | Errno::PIPE) => Ok(Connect::Dropped),
                Err(errno) => Err(failure(errno)),
            },
        }
    }

    /// Whether the peer is on this host, where no packet is lost.
    pub(super) fn is_local(&self) -> bool {
        let ip = |address| Some(SocketAddr::try_from(address).ok()?.ip().to_canonical());
        let theirs = net::getpeername(self).ok().flatten().and_then(ip);
        theirs.is_some_and(|ip| ip.is_loopback())
            || theirs.is_some() && theirs == net::getsockname(self).ok().and_then(ip)
    }

    /// Has the kernel ask a silent host often enough that its loss shows within `timeout`.
    pub(super) fn keep_alive(&self, timeout: Duration) {
        let seconds = (timeout.as_secs() / 4).clamp(1, 120) as i32;
        _ = sockopt::set_socket_keepalive(self, true);
        sys::set_option(self, libc::TCP_KEEPIDLE, seconds);
        sys::set_option(self, libc::TCP_KEEPINTVL, seconds);
        // The verdict is ours, and the kernel's comes later.
        sys::set_option(self, libc::TCP_KEEPCNT, 127);
        sys::set_option(self, sys::TCP_RTO_MAX_MS, 1000 * seconds);
    }

    /// Turning it off sends what it held.
    pub(super) fn set_nagle(&self, on: bool) {
        sys::set_option(self, libc::TCP_NODELAY, (!on).into());
    }

    /// Sends the ACK that is owed, if any. An even value leaves later ones delayed.
    pub(super) fn acknowledge(&self) {
        sys::set_option(self, libc::TCP_QUICKACK, 2);
    }

    pub(super) fn send(&self, bytes: &[u8], flags: SendFlags) -> Result<usize, Error> {
        moved(net::send(self, bytes, flags | SendFlags::NOSIGNAL))
    }

    pub(super) fn send_vectored(&self, runs: &[IoSlice<'_>]) -> Result<usize, Error> {
        moved(net::sendmsg(self, runs, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL))
    }

    /// The end of the stream is [`Error::Reset`]. `into` is not empty.
    pub(super) fn recv(&self, into: &mut [u8]) -> Result<usize, Error> {
        self.recv_with(into, RecvFlags::empty())
    }

    fn recv_with(&self, into: &mut [u8], flags: RecvFlags) -> Result<usize, Error> {
        let received = net::recv(self, into, flags).map(|(len, _)| len);
        if received == Ok(0) { Err(Error::Reset) } else { moved(received) }
    }

    /// Drops what has arrived, since closing over it would be a reset. A peer that sends on and on
    /// cannot hold us here.
    pub(super) fn discard_input(&self, scratch: &mut [u8]) -> Result<(), Error> {
        for _ in 0..1024 {
            if self.recv_with(scratch, RecvFlags::TRUNC)? == 0 {
                break;
            }
        }
        Ok(())
    }

    /// It fails only if there is nothing left to shut.
    pub(super) fn shut(&self, how: Shutdown) {
        _ = net::shutdown(self, how);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
