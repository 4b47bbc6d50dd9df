//! A passive endpoint's listeners, and the requests that they take.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::time::Instant;

use rustix::io;
use rustix::net::{self, Shutdown};

use super::greeting::{Greeting, Incoming};
use super::socket::{self, Socket};
use super::{Notice, Peer};
use crate::link::handshake::{self, Identity, Role, VerbsMode};
use crate::link::listener::{ListenSocket, Listener};
use crate::link::poller::{Owner, Poller};
use crate::link::shm::Process;
use crate::link::tcp;
use crate::{Address, Config, Error, JobKey, LinkKind};

/// A caller that waits for an answer. Dropping it refuses the connection.
pub struct Request {
    pending: Box<Pending>,
    /// The passive endpoint, in whose name it is answered.
    pub(super) local: Identity,
}

impl Request {
    /// Where the call comes from, after any address translation.
    pub fn caller(&self) -> Address {
        self.pending.from.map_or(self.pending.incoming.greeting.handshake.from, Address::from)
    }

    /// What the caller sent with it.
    pub fn data(&self) -> &[u8] {
        self.pending.incoming.greeting.data()
    }

    /// Declines it. The caller gets `data`, if it is still there.
    pub fn reject(self, data: &[u8]) -> Result<(), Error> {
        _ = self.answer(Role::Reject, data)?.send(&self.pending.socket, None);
        Ok(())
    }

    /// Checks that the caller has `key`, as it has the passive endpoint's.
    pub(super) fn check(&self, key: &JobKey) -> Result<(), Error> {
        let local = Identity { key: key.clone(), ..self.local.clone() };
        local.check(&self.pending.incoming.greeting.handshake, Role::Connect)
    }

    pub(super) fn answer(&self, role: Role, data: &[u8]) -> Result<Greeting, Error> {
        let caller = self.pending.incoming.greeting.handshake.from;
        Greeting::new(self.local.handshake(caller, role), data)
    }

    pub(super) fn into_peer(self) -> Peer {
        let address = self.caller();
        let Pending { socket, from, process, incoming } = *self.pending;
        let kind = if from.is_some() { LinkKind::Tcp } else { LinkKind::Shm };
        Peer { socket, kind, address, process, handshake: incoming.greeting.handshake }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("caller", &self.caller()).finish_non_exhaustive()
    }
}

/// An accepted connection, with as much of its greeting as has arrived.
struct Pending {
    socket: Socket,
    /// `None` for a Unix socket.
    from: Option<SocketAddr>,
    process: Option<Process>,
    incoming: Incoming,
}

impl AsFd for Pending {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.from {
            Some(from) => from.fmt(f),
            None => f.write_str("a local caller"),
        }
    }
}

/// A listening socket: Unix if it is `LOCAL`, and else TCP.
struct Port<const LOCAL: bool>(Socket);

impl<const LOCAL: bool> AsFd for Port<LOCAL> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<const LOCAL: bool> ListenSocket for Port<LOCAL> {
    const KIND: LinkKind = if LOCAL { LinkKind::Shm } else { LinkKind::Tcp };

    type Pending = Box<Pending>;
    type Request = ();

    fn accept(&self) -> io::Result<Box<Pending>> {
        let (socket, from) = self.0.accept()?;
        if from.is_none() && !LOCAL {
            return Err(io::Errno::CONNABORTED);
        }
        Ok(Box::new(Pending { socket, from, process: None, incoming: Incoming::new() }))
    }

    fn read_handshake(pending: &mut Box<Pending>, local: &Identity) -> Result<Option<()>, Error> {
        if LOCAL {
            pending.process = Process::of(pending.socket.as_fd())?;
        }
        // Only an answer has a memfd. So descriptors that do not fit are the caller's fault, and
        // no shortage for which the other callers should wait.
        let handshake = match pending.incoming.read(&pending.socket) {
            Err(Error::Os(libc::EMFILE)) => return Err(Error::Protocol),
            read => read?.copied(),
        };
        pending.incoming.file = None;
        let Some(handshake) = handshake else { return Ok(None) };
        local.check(&handshake, Role::Connect)?;
        Ok(pending.incoming.is_whole().then_some(()))
    }

    fn claimed_address(_: &Box<Pending>) -> Option<Address> {
        None
    }

    /// To an unconnected endpoint, a passive one is as good as none.
    fn refuse(pending: &Box<Pending>, error: Error) {
        let error = if error == Error::Protocol { Error::Refused } else { error };
        _ = pending.socket.send(&[handshake::refusal_byte(error)], None);
        _ = net::shutdown(pending, Shutdown::Write);
    }
}

pub(super) struct Passive {
    local: Identity,
    unix: Listener<Port<true>>,
    tcp: Listener<Port<false>>,
}

impl Passive {
    /// Listens at `tcp`, and at the abstract name of the same address. A link that is off still holds
    /// its part of the address.
    pub(super) fn open(
        tcp: Socket,
        local: Identity,
        config: &Config,
        poller: &Poller,
    ) -> io::Result<Self> {
        let unix = Socket::unix()?;
        net::bind(&unix, &socket::name(local.bound)?)?;
        if config.links.contains(&LinkKind::Shm) {
            net::listen(&unix, i32::MAX)?;
            poller.watch(&unix, Owner::link(LinkKind::Shm, &unix))?;
        }
        if config.links.iter().any(|&kind| kind != LinkKind::Shm) {
            // The connections inherit the options.
            tcp::prepare_sole(&tcp, config.peer_timeout);
            net::listen(&tcp, i32::MAX)?;
            poller.watch(&tcp, Owner::link(LinkKind::Tcp, &tcp))?;
        }
        // A caller sends its greeting when it next polls, which may be any time later. So there is no
        // timeout: the kernel finds lost hosts, and too many silent callers evict the oldest.
        let (unix, tcp) =
            (Listener::new(Some(Port(unix)), None), Listener::new(Some(Port(tcp)), None));
        Ok(Self { local, unix, tcp })
    }

    pub(super) fn on_readable(&mut self, kind: LinkKind, fd: RawFd, poller: &Poller) {
        match kind {
            LinkKind::Shm => self.unix.on_readable(fd, poller),
            _ => self.tcp.on_readable(fd, poller),
        }
    }

    /// Runs the timers, and takes the requests that have arrived whole.
    pub(super) fn tick(&mut self, poller: &Poller, notices: &mut impl Extend<Notice>) {
        let local = Identity { verbs: VerbsMode::Off, ..self.local.clone() };
        take(&mut self.unix, &local, poller, notices);
        take(&mut self.tcp, &self.local, poller, notices);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.unix.deadline().into_iter().chain(self.tcp.deadline()).min()
    }
}

fn take<const LOCAL: bool>(
    listener: &mut Listener<Port<LOCAL>>,
    local: &Identity,
    poller: &Poller,
    notices: &mut impl Extend<Notice>,
) {
    listener.tick(poller);
    let requests = std::iter::from_fn(|| listener.next(local, poller));
    let request = |(pending, ())| Notice::Requested(Request { pending, local: local.clone() });
    notices.extend(requests.map(request));
}

#[cfg(test)]
mod tests {
    use std::io::IoSlice;
    use std::mem::MaybeUninit;
    use std::net::Ipv4Addr;
    use std::os::unix::net::UnixStream;

    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

    use super::*;
    use crate::link::cm::identity;
    use crate::link::fork::Uninherited;

    #[test]
    fn a_request_with_too_many_descriptors_is_no_shortage() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let file = std::fs::File::open("/dev/null").unwrap();
        let files = [file.as_fd(); 16];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(16))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
        net::sendmsg(&theirs, &[IoSlice::new(b"w")], &mut control, SendFlags::empty()).unwrap();

        let config = Config::new(Ipv4Addr::LOCALHOST.into());
        let local = identity(config.listen, &config, VerbsMode::Off).unwrap();
        let (socket, incoming) = (Socket(Uninherited::new(ours.into())), Incoming::new());
        let mut pending = Box::new(Pending { socket, from: None, process: None, incoming });
        assert_eq!(Port::<true>::read_handshake(&mut pending, &local), Err(Error::Protocol));
    }
}
