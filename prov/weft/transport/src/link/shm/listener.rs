//! Incoming connections on the abstract socket.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io;

use super::process::Process;
use super::socket::UnixSocket;
use crate::link::handshake::{Handshake, Identity, Role};
use crate::link::listener::ListenSocket;
use crate::{Address, Error, LinkKind};

pub(in crate::link) struct PendingUnix {
    pub(super) socket: UnixSocket,
    pub(super) process: Option<Process>,
    from: Option<Address>,
}

impl ListenSocket for UnixSocket {
    const KIND: LinkKind = LinkKind::Shm;

    type Pending = PendingUnix;
    /// With the segment's memfd.
    type Request = (Handshake, OwnedFd);

    fn accept(&self) -> io::Result<PendingUnix> {
        Ok(PendingUnix { socket: self.accept()?, process: None, from: None })
    }

    fn read_handshake(
        pending: &mut PendingUnix,
        local: &Identity,
    ) -> Result<Option<Self::Request>, Error> {
        pending.process = Process::of(pending.as_fd())?;
        let Some((handshake, file)) = pending.socket.recv_handshake()? else { return Ok(None) };
        pending.from = Some(handshake.from);
        // Its own user may inspect a context without the job key.
        if !handshake.is_inspection() {
            local.check(&handshake, Role::Request)?;
        }
        Ok(Some((handshake, file)))
    }

    fn claimed_address(pending: &PendingUnix) -> Option<Address> {
        pending.from
    }

    fn refuse(pending: &PendingUnix, error: Error) {
        // A reset has no refusal byte: the hang-up alone reports it.
        if error == Error::Reset { pending.socket.hang_up() } else { pending.socket.refuse(error) }
    }
}

impl AsFd for PendingUnix {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl fmt::Display for PendingUnix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.from {
            Some(from) => write!(f, "a local caller that names {from}"),
            None => f.write_str("a local caller"),
        }
    }
}
