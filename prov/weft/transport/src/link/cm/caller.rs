//! The side that asks for a connection, from its reserved address to the answer.

use std::mem;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net;

use super::Peer;
use super::greeting::{Greeting, Incoming};
use super::socket::{self, Socket};
use crate::link::handshake::{Identity, Role, VerbsMode};
use crate::link::interface::interfaces;
use crate::link::poller::{Owner, Poller};
use crate::link::shm::Process;
use crate::link::sys::poll_now;
use crate::link::tcp::{self, to_error};
use crate::{Address, Config, Error, LinkKind};

/// An endpoint that has yet to call.
pub(super) struct Caller {
    /// The TCP socket that holds its address.
    reserved: Option<Socket>,
    local: Identity,
    /// The links that are yet to be tried, best last.
    links: Vec<LinkKind>,
    connect_timeout: Duration,
    peer_timeout: Duration,
    /// Whether a listener has hung up before our greeting.
    redialed: bool,
}

/// A call that is under way. The poller watches its socket.
pub(super) struct Call {
    caller: Caller,
    to: Address,
    data: Vec<u8>,
    attempt: Attempt,
    incoming: Incoming,
}

/// A call by one link.
struct Attempt {
    socket: Socket,
    kind: LinkKind,
    process: Option<Process>,
    local: Identity,
    /// When to give up on a TCP connect, until it is done and the greeting is sent.
    deadline: Option<Instant>,
}

/// How a call is answered, with the peer's data.
pub(super) enum Answer {
    /// Over a Unix socket, with the segment's memfd.
    Accepted(Box<Peer>, Option<OwnedFd>, Vec<u8>),
    Rejected(Vec<u8>),
}

impl Caller {
    pub(super) fn new(reserved: Socket, local: Identity, config: &Config) -> Self {
        let links = config.links.iter().rev().copied().collect();
        let &Config { connect_timeout, peer_timeout, .. } = config;
        Self {
            reserved: Some(reserved),
            local,
            links,
            connect_timeout,
            peer_timeout,
            redialed: false,
        }
    }

    pub(super) fn call(mut self, to: Address, data: &[u8], poller: &Poller) -> Result<Call, Error> {
        let attempt = self.attempt(to, data, poller, Error::Refused)?;
        Ok(Call { caller: self, to, data: data.to_vec(), attempt, incoming: Incoming::new() })
    }

    /// Tries the links that are left. "Nobody listens" is the least useful cause, so any other wins.
    fn attempt(
        &mut self,
        to: Address,
        data: &[u8],
        poller: &Poller,
        mut cause: Error,
    ) -> Result<Attempt, Error> {
        while let Some(kind) = self.links.pop() {
            let begun = if kind == LinkKind::Shm { self.unix(to) } else { self.tcp(to) };
            let attempt = begun.and_then(|mut attempt| {
                let events = match attempt.greet(to, data)? {
                    true => EventFlags::IN,
                    false => EventFlags::IN | EventFlags::OUT,
                };
                poller.watch_for(&attempt.socket, attempt.owner(), events)?;
                Ok(attempt)
            });
            match attempt {
                Ok(attempt) => {
                    self.reserved = None;
                    return Ok(attempt);
                }
                Err(Error::Refused | Error::Reset) => {}
                Err(error) => cause = error,
            }
        }
        Err(cause)
    }

    /// A listener evicts a caller whose greeting is late, so TCP gets a second attempt, from the
    /// same address. It gets no third, since a port forwarder with nothing behind it hangs up on all.
    fn redial(&mut self, old: &Socket) -> Result<(), Error> {
        if !mem::replace(&mut self.redialed, true) {
            self.reserved = Some(Socket::bind(self.local.bound.into())?.0);
            // This resets the old connection, whose pair of addresses the new one needs.
            net::connect_unspec(old)?;
            self.links.push(LinkKind::Tcp);
        }
        Ok(())
    }

    /// The passive endpoint may be bound to a wildcard address.
    fn unix(&self, to: Address) -> Result<Attempt, Error> {
        let (socket, to) = (Socket::unix()?, SocketAddr::from(to));
        let wildcards = std::iter::once_with(|| is_local(to.ip())).filter(|&local| local);
        let wildcards =
            wildcards.flat_map(|_| [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()]);
        for ip in std::iter::once(to.ip()).chain(wildcards) {
            match net::connect(&socket, &socket::name(SocketAddr::new(ip, to.port()).into())?) {
                // A full accept queue counts as a refusal, so that the next link is tried.
                Err(Errno::CONNREFUSED | Errno::AGAIN) => continue,
                connected => connected?,
            }
            let process = Process::of(socket.as_fd())?;
            let local = Identity { verbs: VerbsMode::Off, ..self.local.clone() };
            return Ok(Attempt { socket, kind: LinkKind::Shm, process, local, deadline: None });
        }
        Err(Error::Refused)
    }

    /// A verbs channel begins as a TCP connection too, so of those two links only the first is tried.
    fn tcp(&mut self, to: Address) -> Result<Attempt, Error> {
        let socket = self.reserved.take().ok_or(Error::Refused)?;
        tcp::prepare_sole(&socket, self.peer_timeout);
        match net::connect(&socket, &SocketAddr::from(to)) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(errno) => return Err(to_error(errno)),
        }
        let (local, deadline) = (self.local.clone(), Some(Instant::now() + self.connect_timeout));
        Ok(Attempt { socket, kind: LinkKind::Tcp, process: None, local, deadline })
    }
}

fn is_local(ip: IpAddr) -> bool {
    ip.is_loopback() || interfaces().unwrap_or_default().iter().any(|found| found.ip == ip)
}

impl Attempt {
    fn owner(&self) -> Owner {
        Owner::link(self.kind, &self.socket)
    }

    /// Sends the greeting if the connect is done, and returns whether it was. [`Error::Reset`]
    /// means that the listener has hung up since.
    fn greet(&mut self, to: Address, data: &[u8]) -> Result<bool, Error> {
        if let Some(deadline) = self.deadline {
            let events = poll_now(&self.socket, PollFlags::OUT | PollFlags::RDHUP);
            let events = events.unwrap_or(PollFlags::empty());
            if events.is_empty() {
                return if Instant::now() < deadline { Ok(false) } else { Err(Error::TimedOut) };
            }
            if events.contains(PollFlags::RDHUP) && !events.contains(PollFlags::ERR) {
                return Err(Error::Reset);
            }
        }
        self.deadline = None;
        // If the connect has failed, this gives its error.
        Greeting::new(self.local.handshake(to, Role::Connect), data)?.send(&self.socket, None)?;
        Ok(true)
    }
}

impl Call {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.attempt.deadline
    }

    /// Takes the call as far as it will go. Returns whether it is answered.
    pub(super) fn advance(&mut self, poller: &Poller) -> Result<bool, Error> {
        let Self { caller, to, data, attempt, incoming } = self;
        if attempt.deadline.is_some() {
            match attempt.greet(*to, data) {
                Ok(false) => {}
                Ok(true) => poller.rewatch(&attempt.socket, attempt.owner(), EventFlags::IN)?,
                Err(mut error) => {
                    poller.unwatch(&attempt.socket);
                    if error == Error::Reset {
                        caller.redial(&attempt.socket)?;
                        error = Error::Refused;
                    }
                    *attempt = caller.attempt(*to, data, poller, error)?;
                }
            }
            return Ok(false);
        }
        // A listener that hangs up has declined. So has an unconnected endpoint, to which our
        // greeting makes no sense.
        match incoming.read(&attempt.socket) {
            Err(Error::Reset | Error::Protocol) => Err(Error::Refused),
            read => read.map(drop).map(|()| incoming.is_whole()),
        }
    }

    /// Checks the answer, which has arrived whole.
    pub(super) fn finish(self, poller: &Poller) -> Result<Answer, Error> {
        let Attempt { socket, kind, process, local, .. } = self.attempt;
        poller.unwatch(&socket);
        let Incoming { greeting, file, .. } = self.incoming;
        let (handshake, data) = (greeting.handshake, greeting.data().to_vec());
        if local.check(&handshake, Role::Reject).is_ok() {
            return Ok(Answer::Rejected(data));
        }
        local.check(&handshake, Role::Accept)?;
        let peer = Peer { socket, kind, address: self.to, process, handshake };
        Ok(Answer::Accepted(Box::new(peer), file, data))
    }

    pub(super) fn abandon(self, poller: &Poller) {
        poller.unwatch(&self.attempt.socket);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;

    use rustix::event::PollFd;

    use super::*;
    use crate::link::cm::identity;
    use crate::link::handshake::refusal_byte;
    use crate::link::sys::sleep_until;

    fn wait(fd: impl AsFd, events: PollFlags) {
        sleep_until(&mut [PollFd::new(&fd, events)], Instant::now() + Duration::from_secs(60));
    }

    #[test]
    fn a_caller_that_was_evicted_calls_again_from_its_address() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let (to, poller) = (listener.local_addr().unwrap().into(), Poller::new().unwrap());
        let config = Config::new(Ipv4Addr::LOCALHOST.into());
        let (socket, bound) = Socket::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let local = identity(bound, &config, VerbsMode::Off).unwrap();
        let mut caller = Caller { links: Vec::new(), ..Caller::new(socket, local, &config) };
        // As over a network, the connect returns before the greeting can be sent.
        let attempt = caller.tcp(to).unwrap();
        poller.watch(&attempt.socket, attempt.owner()).unwrap();
        let mut call = Call { caller, to, data: Vec::new(), attempt, incoming: Incoming::new() };

        listener.accept().unwrap().0.write_all(&[refusal_byte(Error::Refused)]).unwrap();
        wait(&call.attempt.socket, PollFlags::RDHUP);
        while call.deadline().is_some() {
            assert_eq!(call.advance(&poller), Ok(false));
        }
        assert_eq!(call.advance(&poller), Ok(false));
        let (mut second, from) = listener.accept().unwrap();
        assert_eq!(from, bound);
        second.read_exact(&mut [0; size_of::<Greeting>()]).unwrap();
    }
}
