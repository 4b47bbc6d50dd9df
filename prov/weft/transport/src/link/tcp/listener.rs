//! Incoming connections on the TCP port.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io;
use rustix::net::{SendFlags, Shutdown};

use super::socket::TcpSocket;
use crate::link::handshake::{self, Handshake, Identity, Role};
use crate::link::listener::ListenSocket;
use crate::{Address, Error, LinkKind};

pub(in crate::link) struct PendingTcp {
    pub(super) socket: TcpSocket,
    from: SocketAddr,
    handshake: [u8; size_of::<Handshake>()],
    received: usize,
}

impl ListenSocket for TcpSocket {
    const KIND: LinkKind = LinkKind::Tcp;

    type Pending = PendingTcp;
    type Request = Handshake;

    fn accept(&self) -> io::Result<PendingTcp> {
        let (socket, from) = self.accept()?;
        Ok(PendingTcp { socket, from, handshake: [0; size_of::<Handshake>()], received: 0 })
    }

    fn read_handshake(
        pending: &mut PendingTcp,
        local: &Identity,
    ) -> Result<Option<Handshake>, Error> {
        let received = pending.socket.recv(&mut pending.handshake[pending.received..]);
        pending.received +=
            received.map_err(|error| if pending.received > 0 { Error::Protocol } else { error })?;
        let handshake = Handshake::parse(&pending.handshake[..pending.received])?;
        handshake
            .map(|handshake| local.check(&handshake, Role::Request).map(|()| handshake))
            .transpose()
    }

    fn claimed_address(pending: &PendingTcp) -> Option<Address> {
        Some(Handshake::parse(&pending.handshake[..pending.received]).ok()??.from)
    }

    fn refuse(pending: &PendingTcp, error: Error) {
        _ = pending.socket.send(&[handshake::refusal_byte(error)], SendFlags::empty());
        pending.socket.shutdown(Shutdown::Write);
    }
}

impl AsFd for PendingTcp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl fmt::Display for PendingTcp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.from.fmt(f)
    }
}
