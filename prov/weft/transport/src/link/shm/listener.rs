//! Incoming connections on the abstract socket.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io;

use super::presence;
use super::process::Process;
use super::socket::{Offer, UnixSocket};
use crate::link::handshake::{Handshake, Identity, Role};
use crate::link::listener::ListenSocket;
use crate::{Address, Error, LinkKind};

pub(in crate::link) struct PendingUnix {
    pub(super) socket: UnixSocket,
    pub(super) process: Option<Process>,
    handshake: Option<Handshake>,
    offer: Option<Offer>,
    /// The memfd. It may hold the only copy of the peer's messages, so it is kept until it is mapped.
    pub(super) file: Option<OwnedFd>,
    /// Whether the socket is shut for reading. It then looks hung up, and cannot be a lifeline.
    pub(super) is_shut: bool,
}

impl PendingUnix {
    /// Takes in what has arrived.
    fn receive(&mut self) -> Result<(), Error> {
        self.process = Process::of(self.as_fd())?;
        if self.handshake.is_none() {
            let Some((handshake, attached)) = self.socket.recv_handshake()? else { return Ok(()) };
            self.handshake = Some(handshake);
            (self.file, self.offer) =
                attached.map_or_else(|offer| (None, Some(offer)), |file| (Some(file), None));
        }
        if let (None, Some(offer)) = (&self.file, self.offer) {
            let sent = self.socket.recv_file()?;
            self.file = sent.or_else(|| self.process?.open(offer));
        }
        Ok(())
    }
}

impl ListenSocket for UnixSocket {
    const KIND: LinkKind = LinkKind::Shm;
    const KEEPS_SOCKET: bool = false;

    type Pending = PendingUnix;
    type Request = Handshake;

    fn accept(&self) -> io::Result<PendingUnix> {
        let socket = self.accept()?;
        let (process, handshake, offer, file, is_shut) = Default::default();
        Ok(PendingUnix { socket, process, handshake, offer, file, is_shut })
    }

    fn read_handshake(
        pending: &mut PendingUnix,
        local: &Identity,
    ) -> Result<Option<Handshake>, Error> {
        pending.receive()?;
        // Its own user may inspect a context without the job key.
        if let Some(handshake) = pending.handshake.filter(|it| !it.is_inspection()) {
            local.check(&handshake, Role::Request)?;
        }
        Ok(pending.handshake.filter(|_| pending.file.is_some()))
    }

    fn claimed_address(pending: &PendingUnix) -> Option<Address> {
        Some(pending.handshake?.from)
    }

    /// With no descriptor free for its memfd, a caller that has let go of its socket could not be
    /// told of a refusal.
    fn shut_out(pending: &mut PendingUnix) -> bool {
        pending.socket.shut_read();
        pending.is_shut = true;
        matches!(pending.socket.peek_file(), Ok(None) | Err(Error::Reset))
    }

    /// The caller may have let go of its socket, so it is told in its segment too.
    fn refuse(pending: &PendingUnix, error: Error) {
        // From here on, a handshake either has arrived or fails at its sender.
        pending.socket.shut_read();
        let is_ours = pending.file.is_none() && Process::of(pending.as_fd()).is_ok();
        let unread = is_ours.then(|| pending.socket.peek_file().ok()?).flatten();
        if let Some(file) = pending.file.as_ref().or(unread.as_ref()) {
            presence::refuse(file.as_fd(), error);
        }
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
        match self.handshake {
            Some(handshake) => write!(f, "a local caller that names {}", handshake.from),
            None => f.write_str("a local caller"),
        }
    }
}
