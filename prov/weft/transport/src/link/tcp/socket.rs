//! A TCP socket that never blocks.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::{self, Errno};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, SocketFlags,
    SocketType, sockopt,
};

use super::sys;
use crate::Error;
use crate::link::fork::Uninherited;
use crate::link::sys::poll_now;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(in crate::link) struct TcpSocket(pub(in crate::link) Uninherited);

/// The state of a non-blocking connect.
#[derive(PartialEq, Eq)]
pub(in crate::link) enum SocketState {
    Pending,
    Connected,
    /// It connected, but the peer has hung up since.
    HungUp,
}

/// The error that operations get for a socket's `errno`.
pub(in crate::link) fn to_error(errno: Errno) -> Error {
    match errno {
        Errno::CONNREFUSED => Error::Refused,
        Errno::CONNRESET | Errno::PIPE => Error::Reset,
        Errno::TIMEDOUT => Error::TimedOut,
        errno => errno.into(),
    }
}

/// A call that would block has transferred no bytes.
fn transferred(result: io::Result<usize>) -> Result<usize, Error> {
    result.or_else(|errno| if errno == Errno::AGAIN { Ok(0) } else { Err(to_error(errno)) })
}

impl TcpSocket {
    fn new(like: SocketAddr) -> io::Result<Self> {
        let family = if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(family, SocketType::STREAM, FLAGS, None)?;
        // Connecting sockets set it too, or their TIME_WAIT would keep listeners off those ports.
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

    /// A socket for connecting from `ip`. It has no port yet.
    pub(super) fn bind_address(ip: IpAddr) -> io::Result<Self> {
        let address = SocketAddr::new(ip, 0);
        let socket = Self::new(address)?;
        sys::bind_no_port(&socket);
        net::bind(&socket, &address).map(|()| socket)
    }

    pub(in crate::link) fn connect(from: Option<IpAddr>, to: SocketAddr) -> Result<Self, Error> {
        let socket = from.map_or_else(|| Self::new(to), Self::bind_address)?;
        socket.set_nagle(false);
        // `Dial` decides when a host does not answer, so the kernel must not give up first.
        sys::set_option(&socket, libc::TCP_SYNCNT, 127);
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(errno) => Err(to_error(errno)),
        }
    }

    pub(in crate::link) fn state(&self) -> Result<SocketState, Error> {
        match poll_now(self, PollFlags::OUT | PollFlags::RDHUP).unwrap_or(PollFlags::empty()) {
            events if events.is_empty() => Ok(SocketState::Pending),
            PollFlags::OUT => Ok(SocketState::Connected),
            _ => match sockopt::socket_error(self)? {
                Ok(()) | Err(Errno::CONNRESET | Errno::PIPE) => Ok(SocketState::HungUp),
                Err(errno) => Err(to_error(errno)),
            },
        }
    }

    /// Whether a third of the send buffer is free. If not, the kernel grows it where that pays.
    pub(super) fn is_writable(&self) -> bool {
        poll_now(self, PollFlags::OUT).is_ok_and(|events| !events.is_empty())
    }

    /// Whether the peer is on this host, where no packet is lost.
    pub(super) fn is_local(&self) -> bool {
        let ip = |address| Some(SocketAddr::try_from(address).ok()?.ip().to_canonical());
        let theirs = net::getpeername(self).ok().flatten().and_then(ip);
        theirs.is_some_and(|ip| ip.is_loopback())
            || theirs.is_some() && theirs == net::getsockname(self).ok().and_then(ip)
    }

    /// Has the kernel probe a silent host often enough that its loss shows within `timeout`.
    pub(super) fn keep_alive(&self, timeout: Duration) {
        let seconds = (timeout.as_secs() / 4).clamp(1, 120) as i32;
        _ = sockopt::set_socket_keepalive(self, true);
        sys::set_option(self, libc::TCP_KEEPIDLE, seconds);
        sys::set_option(self, libc::TCP_KEEPINTVL, seconds);
        // `sys::unanswered_for` decides when a host is lost, so the kernel must not give up
        // first.
        sys::set_option(self, libc::TCP_KEEPCNT, 127);
        sys::set_option(self, sys::TCP_RTO_MAX_MS, 1000 * seconds);
    }

    /// Marks its packets with a differentiated services code point.
    pub(super) fn mark(&self, dscp: u8) {
        if dscp != 0 {
            // An IPv6 socket may carry either version, and an IPv4 one refuses the second option.
            _ = sockopt::set_ip_tos(self, dscp << 2);
            _ = sockopt::set_ipv6_tclass(self, (dscp << 2).into());
        }
    }

    /// Turning Nagle's algorithm off sends what it has held back.
    pub(super) fn set_nagle(&self, on: bool) {
        sys::set_option(self, libc::TCP_NODELAY, (!on).into());
    }

    /// Sends a delayed ACK now, if one is pending. With an even value, Linux keeps delaying later
    /// ones.
    pub(super) fn acknowledge(&self) {
        sys::set_option(self, libc::TCP_QUICKACK, 2);
    }

    pub(super) fn send(&self, bytes: &[u8], flags: SendFlags) -> Result<usize, Error> {
        transferred(net::send(self, bytes, flags | SendFlags::NOSIGNAL))
    }

    pub(super) fn send_vectored(&self, runs: &[IoSlice<'_>]) -> Result<usize, Error> {
        transferred(net::sendmsg(
            self,
            runs,
            &mut SendAncillaryBuffer::default(),
            SendFlags::NOSIGNAL,
        ))
    }

    /// `into` must not be empty. The end of the stream is [`Error::Reset`].
    pub(super) fn recv(&self, into: &mut [u8]) -> Result<usize, Error> {
        self.recv_with(into, RecvFlags::empty())
    }

    fn recv_with(&self, into: &mut [u8], flags: RecvFlags) -> Result<usize, Error> {
        let received = net::recv(self, into, flags).map(|(len, _)| len);
        if received == Ok(0) { Err(Error::Reset) } else { transferred(received) }
    }

    /// Discards the input, since a close with unread bytes resets the connection. The loop is
    /// bounded, so that a peer which keeps sending cannot hold up the close.
    pub(super) fn discard_input(&self, scratch: &mut [u8]) -> Result<(), Error> {
        for _ in 0..1024 {
            if self.recv_with(scratch, RecvFlags::TRUNC)? == 0 {
                break;
            }
        }
        Ok(())
    }

    /// This fails only if the connection is gone already.
    pub(super) fn shutdown(&self, how: Shutdown) {
        _ = net::shutdown(self, how);
    }
}

impl AsFd for TcpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
