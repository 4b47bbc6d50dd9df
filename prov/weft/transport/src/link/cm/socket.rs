//! The socket of a connection until it is a channel's: TCP, or else Unix. It never blocks.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{self, Errno};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::link::fork::Uninherited;
use crate::link::tcp::{self, to_error};
use crate::{Address, Error};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) struct Socket(pub(super) Uninherited);

/// The abstract name at which a passive endpoint takes local callers.
pub(super) fn name(address: Address) -> io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("weft-passive/{address}").as_bytes())
}

impl Socket {
    pub(super) fn unix() -> io::Result<Self> {
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
        Ok(Self(Uninherited::new(socket)))
    }

    /// A TCP socket, and the address that it got.
    pub(super) fn bind(address: SocketAddr) -> io::Result<(Self, SocketAddr)> {
        tcp::reserve(address).map(|(socket, bound)| (Self(socket.0), bound))
    }

    /// With the peer's address, if that is an IP address.
    pub(super) fn accept(&self) -> io::Result<(Self, Option<SocketAddr>)> {
        let (socket, from) = net::acceptfrom_with(self, FLAGS)?;
        Ok((Self(Uninherited::new(socket)), from.and_then(|from| from.try_into().ok())))
    }

    pub(super) fn send(&self, bytes: &[u8], file: Option<BorrowedFd<'_>>) -> Result<usize, Error> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        net::sendmsg(self, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)
            .map_err(to_error)
    }

    /// Gives no bytes if none has arrived, and [`Error::Reset`] at the end of the stream.
    pub(super) fn recv(&self, into: &mut [u8]) -> Result<(usize, Option<OwnedFd>), Error> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let into = &mut [IoSliceMut::new(into)];
        let received = match net::recvmsg(self, into, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Err(Errno::AGAIN) => return Ok((0, None)),
            received => received.map_err(to_error)?,
        };
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        match received.bytes {
            0 => Err(Error::Reset),
            _ if received.flags.contains(ReturnFlags::CTRUNC) => Err(Errno::MFILE.into()),
            len => Ok((len, file)),
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
