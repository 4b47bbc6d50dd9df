//! Connection management: links that listen at no address of their own, and have one channel.
//!
//! ```text
//! caller                    passive                   acceptor
//!   | -- greeting: Connect --> |                          |
//!   |                          | == Request (socket) ==>  |
//!   | <---------------- greeting: Accept or Reject ------ |
//!   | <====================== frames ===================> |
//! ```
//!
//! The caller makes one connection, to the passive endpoint. That socket is handed to the acceptor,
//! and becomes the channel, or for shared memory the channel's doorbell. So a connection crosses
//! address translation, costs one descriptor, and needs no timer to see its peer leave.

mod caller;
mod greeting;
mod passive;
mod socket;

use std::collections::VecDeque;
use std::mem;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::io::Errno;

use self::caller::{Answer, Call, Caller};
use self::greeting::Greeting;
pub use self::greeting::MAX_DATA;
use self::passive::Passive;
pub use self::passive::Request;
use self::socket::Socket;
use super::channel::AnyChannel;
use super::handshake::{Handshake, Identity, Role, VerbsMode};
use super::poller::Poller;
use super::shm::{Process, ShmLink};
use super::tcp::TcpLink;
use super::verbs::VerbsLink;
use super::{Links, allow_ptracers, incarnation, open_verbs, ports};
use crate::table::Key;
use crate::{Address, Config, Error, LinkKind};

/// What becomes of a connection before it stands, with the other side's data.
#[derive(Debug)]
#[non_exhaustive]
pub enum Notice {
    /// A passive context is asked for one.
    Requested(Request),
    /// It stands, and that peer is in the peer list until it ends.
    Connected(Address, Vec<u8>),
    /// The other side declined.
    Rejected(Vec<u8>),
    /// The other side could not be reached, or left without an answer.
    Failed(Error),
}

/// The other end of a connection whose greetings are done, or all but sent.
struct Peer {
    socket: Socket,
    /// Shared memory, or TCP.
    kind: LinkKind,
    address: Address,
    process: Option<Process>,
    handshake: Handshake,
}

enum State {
    Passive(Box<Passive>),
    Idle(Caller),
    Calling(Box<Call>),
    /// The peer is to be [taken in](Links::take_peer): one that we called, with its memfd and its data.
    Answered(Box<Peer>, Option<OwnedFd>, Vec<u8>),
    /// Or one that called us, with the greeting that we owe it.
    Accepting(Box<Peer>, Box<Greeting>),
    /// Nothing is under way.
    Done,
}

pub(super) struct Cm {
    state: State,
    local: Identity,
    notices: VecDeque<Notice>,
}

impl Cm {
    pub(super) fn on_readable(&mut self, kind: LinkKind, fd: RawFd, poller: &Poller) {
        if let State::Passive(passive) = &mut self.state {
            passive.on_readable(kind, fd, poller);
        }
    }

    /// Takes new requests, or moves the call on.
    pub(super) fn tick(&mut self, poller: &Poller) {
        let advanced = match &mut self.state {
            State::Passive(passive) => return passive.tick(poller, &mut self.notices),
            State::Calling(call) => call.advance(poller),
            _ => return,
        };
        if advanced == Ok(false) {
            return;
        }
        let State::Calling(call) = mem::replace(&mut self.state, State::Done) else { return };
        let answer = match advanced {
            Ok(_) => call.finish(poller),
            Err(error) => {
                call.abandon(poller);
                Err(error)
            }
        };
        match answer {
            Ok(Answer::Accepted(peer, file, data)) => {
                self.state = State::Answered(peer, file, data)
            }
            Ok(Answer::Rejected(data)) => self.notices.push_back(Notice::Rejected(data)),
            Err(error) => self.notices.push_back(Notice::Failed(error)),
        }
    }

    /// When [`tick`](Self::tick) next has work that no descriptor signals.
    pub(super) fn deadline(&self) -> Option<Instant> {
        match &self.state {
            State::Passive(passive) => passive.deadline(),
            State::Calling(call) => call.deadline(),
            _ => None,
        }
    }

    /// Gives up a call. A passive context stops listening, and refuses the callers that wait.
    pub(super) fn stop(&mut self, poller: &Poller) {
        if let State::Calling(call) = mem::replace(&mut self.state, State::Done) {
            call.abandon(poller);
        }
    }
}

fn identity(bound: SocketAddr, config: &Config, verbs: VerbsMode) -> Result<Identity, Error> {
    let ip = if bound.ip().is_unspecified() { config.interface } else { bound.ip() };
    let (address, key) = (SocketAddr::new(ip, bound.port()).into(), config.key.clone());
    Ok(Identity { address, bound: bound.into(), incarnation: incarnation()?, key, verbs })
}

impl Links {
    pub(crate) fn passive(config: &Config) -> Result<Self, Error> {
        let poller = Arc::new(Poller::new()?);
        // The acceptors have the devices. This only tells callers whether they will.
        let (verbs, _) = open_verbs(config, &Arc::new(Poller::lazy()))?;
        for port in ports(config, incarnation()?) {
            let (socket, bound) = match Socket::bind(SocketAddr::new(config.listen.ip(), port)) {
                Err(Errno::ADDRINUSE) => continue,
                bound => bound?,
            };
            let local = identity(bound, config, verbs)?;
            let passive = match Passive::open(socket, local.clone(), config, &poller) {
                Err(Errno::ADDRINUSE) => continue,
                passive => Box::new(passive?),
            };
            return Ok(Self::managed(State::Passive(passive), local, config, None, poller));
        }
        Err(Errno::ADDRINUSE.into())
    }

    pub(crate) fn caller(config: &Config) -> Result<Self, Error> {
        let poller = Arc::new(Poller::lazy());
        let (mode, verbs) = open_verbs(config, &poller)?;
        let (socket, bound) = Socket::bind(config.listen)?;
        let local = identity(bound, config, mode)?;
        let caller = Caller::new(socket, local.clone(), config);
        Ok(Self::managed(State::Idle(caller), local, config, verbs, poller))
    }

    /// They have the passive context's address.
    pub(crate) fn acceptor(config: &Config, request: &Request) -> Result<Self, Error> {
        request.check(&config.key)?;
        let poller = Arc::new(Poller::lazy());
        let (mode, verbs) = match request.local.verbs {
            VerbsMode::Off => (VerbsMode::Off, None),
            _ => open_verbs(config, &poller)?,
        };
        let local = Identity { verbs: mode, ..request.local.clone() };
        Ok(Self::managed(State::Done, local, config, verbs, poller))
    }

    fn managed(
        state: State,
        local: Identity,
        config: &Config,
        verbs: Option<VerbsLink>,
        poller: Arc<Poller>,
    ) -> Self {
        allow_ptracers(config);
        let (address, tcp) = (local.address, TcpLink::new(None, local.clone(), config, &poller));
        let shm = ShmLink::nameless(local.clone());
        let cm = Some(Box::new(Cm { state, local, notices: VecDeque::new() }));
        Self { order: Vec::new(), address, shm: shm.into(), tcp: tcp.into(), verbs, cm, poller }
    }

    /// Returns whether these links were opened to call, and had not.
    pub(crate) fn call(&mut self, to: Address, data: &[u8]) -> bool {
        let Some(cm) = &mut self.cm else { return false };
        match mem::replace(&mut cm.state, State::Done) {
            State::Idle(caller) => match caller.call(to, data, &self.poller) {
                Ok(call) => cm.state = State::Calling(Box::new(call)),
                Err(error) => cm.notices.push_back(Notice::Failed(error)),
            },
            other => {
                cm.state = other;
                return false;
            }
        }
        true
    }

    pub(crate) fn answer(&mut self, mut request: Request, data: &[u8]) -> Result<(), Error> {
        let cm = self.cm.as_mut().ok_or(Error::NoRequest)?;
        request.local.verbs = cm.local.verbs;
        let greeting = Box::new(request.answer(Role::Accept, data)?);
        cm.state = State::Accepting(Box::new(request.into_peer()), greeting);
        Ok(())
    }

    pub(crate) fn abandon_call(&mut self) {
        self.cm.iter_mut().for_each(|cm| cm.stop(&self.poller));
    }

    pub(crate) fn next_notice(&mut self) -> Option<Notice> {
        self.cm.as_mut()?.notices.pop_front()
    }

    /// Makes the channel of a connection that has been accepted, by either side.
    pub(super) fn take_peer(&mut self, key: Key) -> Option<(AnyChannel, Address)> {
        let cm = self.cm.as_mut()?;
        let (peer, file, owed, data) = match mem::replace(&mut cm.state, State::Done) {
            State::Answered(peer, file, data) => (peer, file, None, data),
            State::Accepting(peer, greeting) => (peer, None, Some(greeting), Vec::new()),
            other => {
                cm.state = other;
                return None;
            }
        };
        let address = peer.address;
        let (channel, notice) = match self.channel(*peer, file, owed, key) {
            Ok(channel) => (Some((channel, address)), Notice::Connected(address, data)),
            Err(error) => (None, Notice::Failed(error)),
        };
        self.cm.as_mut()?.notices.push_back(notice);
        channel
    }

    /// The acceptor makes the segment, so that a request holds one descriptor and no memory.
    fn channel(
        &mut self,
        Peer { socket, kind, address, process, handshake }: Peer,
        file: Option<OwnedFd>,
        owed: Option<Box<Greeting>>,
        key: Key,
    ) -> Result<AnyChannel, Error> {
        let called = owed.is_none();
        if kind != LinkKind::Shm {
            owed.map_or(Ok(()), |greeting| greeting.send(&socket, None))?;
            let greeted = size_of::<Greeting>();
            let channel = self.tcp.adopt(socket.0, (address, &handshake), greeted, called, key)?;
            return Ok(self.upgrade(channel, address, key));
        }
        let theirs = called.then(|| file.ok_or(Error::Protocol)).transpose()?;
        let (channel, file) = self.shm.map_sole(theirs, (address, process), key)?;
        owed.map_or(Ok(()), |greeting| greeting.send(&socket, Some(file.as_fd())))?;
        Ok(AnyChannel::Shm(channel.with_socket(socket.0, key, &self.poller)?))
    }

    pub(crate) fn watched(&self) -> Option<(BorrowedFd<'_>, bool)> {
        self.poller.watched()
    }
}
