//! The shared-memory link, for peers of the same user in the same network namespace.
//!
//! The side that sends first creates a [`segment`] with a [`ring`] for each direction, and passes
//! it over a Unix [`socket`] that is named after the peer's address. That side can write, close and
//! exit before the peer has accepted, since the kernel keeps the segment in the accept queue.
//!
//! The socket is then closed, so that a peer costs no descriptor. A context has one [`doorbell`] for
//! all its peers, and [`presence`] tells how it learns that one has left.

mod channel;
mod claims;
mod cma;
mod connect;
#[cfg_attr(loom, allow(dead_code))]
mod copy;
mod doorbell;
mod gate;
mod inspection;
mod layout;
mod listener;
mod locality;
#[cfg(all(test, loom))]
mod model;
mod presence;
mod process;
mod rewind;
mod ring;
#[cfg_attr(loom, path = "model/segment.rs")]
mod segment;
mod socket;
mod sole;
#[cfg(all(test, not(loom)))]
mod tests;
mod trim;
mod wakeup;

use std::mem;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::io;

pub(super) use self::channel::ShmChannel;
use self::connect::{Call, Connecting, Connector};
use self::doorbell::Doorbell;
pub use self::inspection::Inspection;
use self::presence::Permits;
pub(super) use self::process::Process;
use self::segment::Arena;
use self::socket::UnixSocket;
use super::api::{Channel, End};
use super::handshake::Identity;
use super::listener::Listener;
use super::poller::{Owner, Poller};
use crate::table::Key;
use crate::{Address, Disconnect, Error, LinkKind};

pub(super) struct ShmLink {
    local: Identity,
    listener: Listener<UnixSocket>,
    connector: Connector,
    arena: Arena,
    /// A connected context has none: its peer rings by their socket.
    doorbell: Option<Arc<Doorbell>>,
    lifelines: Permits,
    /// Whether a channel may have been rung in vain, because the doorbell's queue was full.
    pub(super) missed_rings: bool,
    /// Those that are yet to be answered.
    pub(super) inspections: Vec<Inspection>,
    /// While the link is off, this holds the name at which peers must find no listener.
    _reserved: Option<UnixSocket>,
}

impl ShmLink {
    /// Binds the context's abstract name. Unless it is `enabled`, it listens only for inspections.
    pub(super) fn new(local: Identity, enabled: bool) -> io::Result<Self> {
        let named = UnixSocket::bind(local.bound)?;
        let (socket, _reserved) = match enabled {
            true => (named, None),
            false => (UnixSocket::bind_for_inspections(local.bound)?, Some(named)),
        };
        let doorbell = Some(Arc::new(Doorbell::bind(local.incarnation)?));
        // No handshake timeout: peers are of our own user, and may be blocked for any time.
        let listener = Listener::new(Some(socket), None);
        Ok(Self { listener, doorbell, _reserved, ..Self::nameless(local) })
    }

    /// The link of a connected context, which can only have its [`sole`] channel.
    pub(super) fn nameless(local: Identity) -> Self {
        let (listener, doorbell, _reserved) = (Listener::new(None, None), None, None);
        let (connector, arena, lifelines, missed_rings, inspections) = Default::default();
        Self {
            local,
            listener,
            connector,
            arena,
            doorbell,
            lifelines,
            missed_rings,
            inspections,
            _reserved,
        }
    }

    pub(super) fn listen(&self, poller: &Poller) -> io::Result<()> {
        self.doorbell.iter().try_for_each(|it| poller.watch(it, Owner::link(LinkKind::Shm, it)))?;
        self.listener.socket.iter().try_for_each(UnixSocket::listen)?;
        self.listener.start(poller)
    }

    pub(super) fn connect(
        &mut self,
        to: Address,
        key: Key,
        poller: &Poller,
    ) -> Result<ShmChannel, Error> {
        // The call comes first, so that a peer on another host costs no segment.
        let call = self.connector.call(to)?;
        let mut channel = self.open(call, to, key, poller)?;
        match self.advance(&mut channel, key, poller) {
            Ok(()) => Ok(channel),
            Err(error) => {
                self.detach(channel, poller);
                Err(error)
            }
        }
    }

    /// Makes a channel whose handshake is yet to be sent, by `call` or by a later one.
    fn open(
        &mut self,
        call: Option<Call>,
        to: Address,
        key: Key,
        poller: &Poller,
    ) -> Result<ShmChannel, Error> {
        let file = segment::create()?;
        let mut channel = ShmChannel::new(self.arena.map(&file)?, to, self.doorbell.clone(), key);
        channel.loopback = to == self.local.address;
        channel.connecting = Some(Connecting::Queued);
        let Some(Call { socket, name, process }) = call else { return Ok(channel) };
        let ShmChannel { presence, segment, .. } = &mut channel;
        // Until a peer has accepted, only its PID or this socket tells it from a successor. So if
        // the PID is hidden, we hold the socket until the peer closes it.
        if (presence.keep_lifeline(segment, self.lifelines.take()) || process.is_none())
            && let Err(errno) = poller.watch(&socket, Owner::Channel(key))
        {
            self.detach(channel, poller);
            return Err(errno.into());
        }
        (presence.socket, presence.called) = (Some(socket), Some(name));
        (channel.process, channel.connecting) = (process, Some(Connecting::Called(file)));
        Ok(channel)
    }

    fn advance(
        &mut self,
        channel: &mut ShmChannel,
        key: Key,
        poller: &Poller,
    ) -> Result<(), Error> {
        self.connector.advance(channel, key, &self.local)?;
        match channel.connecting {
            None if channel.presence.has_permit() || channel.process.is_none() => {}
            None | Some(Connecting::Queued) => channel.presence.drop_socket(poller),
            Some(_) => {}
        }
        Ok(())
    }

    /// No frame is written until the handshake is done, so a new call can have a new segment.
    fn retry(&mut self, channel: &mut ShmChannel, key: Key, poller: &Poller) -> Result<(), Error> {
        if matches!(channel.connecting, Some(Connecting::Queued))
            && let Some(call) = self.connector.call(channel.peer)?
        {
            let fresh = self.open(Some(call), channel.peer, key, poller)?;
            self.detach(mem::replace(channel, fresh), poller);
        }
        self.advance(channel, key, poller)
    }

    pub(super) fn accept(&mut self, key: Key, poller: &Poller) -> Option<(ShmChannel, Address)> {
        loop {
            let (pending, handshake) = self.listener.next(&self.local, poller)?;
            if handshake.is_inspection() {
                let socket = pending.socket;
                self.inspections.extend(pending.file.map(|file| Inspection::new(socket, file)));
                continue;
            }
            let segment = match self.arena.map(pending.file.as_ref()?) {
                Ok(segment) => segment.reversed(),
                Err(errno) => {
                    self.listener.defer_or_refuse(pending, errno.into(), poller);
                    continue;
                }
            };
            let mut channel = ShmChannel::new(segment, handshake.from, self.doorbell.clone(), key);
            channel.process = pending.process;
            let ShmChannel { presence, segment, .. } = &mut channel;
            if presence.keep_lifeline(segment, self.lifelines.take().filter(|_| !pending.is_shut)) {
                match poller.watch(&pending, Owner::Channel(key)) {
                    Ok(()) => presence.socket = Some(pending.socket),
                    Err(_) => _ = presence.keep_lifeline(segment, None),
                }
            }
            return Some((channel, handshake.from));
        }
    }

    /// Handles a channel's events. Returns the peer's address if the next link should be tried,
    /// because the connect has failed. No frame is written until it is done, so the channel can be
    /// replaced without loss.
    pub(super) fn service(
        &mut self,
        channel: &mut ShmChannel,
        key: Key,
        poller: &Poller,
    ) -> Option<Address> {
        if channel.connecting.is_none() {
            channel.read_socket(poller);
        } else if channel.end.is_none()
            && let Err(error) = self.retry(channel, key, poller)
        {
            channel.end = Some(End::Unreached(error));
            return Some(channel.peer);
        }
        None
    }

    /// Returns false if the channel must be polled: its peer is gone, or has rung in vain.
    pub(super) fn probe(&self, channel: &mut ShmChannel) -> bool {
        channel.probe(self.listener.socket.as_ref());
        !channel.has_ended() && !channel.was_rung()
    }

    pub(super) fn is_connected(&self, channel: &mut ShmChannel, poller: &Poller) -> bool {
        if channel.connecting.is_none() {
            channel.read_socket(poller);
        }
        channel.probe(self.listener.socket.as_ref());
        !channel.has_ended()
    }

    pub(super) fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        self.doorbell.as_ref().map(AsFd::as_fd)
    }

    pub(super) fn next_wrong_key(&mut self) -> Option<Address> {
        self.listener.wrong_keys.pop()
    }

    /// Handles one of the link's own descriptors, and adds the channels that were rung to `ready`.
    pub(super) fn on_readable(&mut self, fd: RawFd, ready: &mut Vec<Key>, poller: &Poller) {
        if let Some(doorbell) = self.doorbell.as_ref().filter(|it| fd == it.as_fd().as_raw_fd()) {
            self.missed_rings |= doorbell.drain(ready);
        } else {
            self.listener.on_readable(fd, poller);
        }
    }

    /// Runs the timers, and adds the channels whose connect is to be retried to `ready`.
    pub(super) fn tick(&mut self, ready: &mut Vec<Key>, poller: &Poller) {
        self.connector.tick(ready);
        self.listener.tick(poller);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.connector.deadline().into_iter().chain(self.listener.deadline()).min()
    }

    /// After this, a peer's call is either in the accept queue, or fails at the peer as refused.
    pub(super) fn stop_listening(&mut self, poller: &Poller) {
        self.listener.socket.iter().for_each(UnixSocket::shut_read);
        self.listener.hurry(poller);
    }

    pub(super) fn detach(&mut self, mut channel: ShmChannel, poller: &Poller) {
        channel.report_unread();
        channel.hang_up();
        channel.presence.drop_socket(poller);
        self.arena.unmap(channel.segment);
    }

    /// The segments are not unmapped one by one, but in bulk with their reservations.
    pub(super) fn detach_all(&mut self, channels: Vec<ShmChannel>, how: Disconnect) {
        let forced = how == Disconnect::Force;
        self.listener.refuse_all(if forced { Error::Reset } else { Error::Refused });
        channels.iter().for_each(ShmChannel::hang_up);
    }
}
