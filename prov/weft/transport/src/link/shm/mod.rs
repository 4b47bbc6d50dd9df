//! The shared-memory link, for peers of the same user in the same network namespace.
//!
//! The side that sends first creates a [`segment`] with a [`ring`] for each direction, and passes
//! it over a Unix [`socket`] that is named after the peer's address. That side can write, close and
//! exit before the peer has accepted, since the kernel keeps the segment in the accept queue.

mod channel;
mod claims;
mod cma;
mod connect;
#[cfg_attr(loom, allow(dead_code))]
mod copy;
mod gate;
mod inspection;
mod layout;
mod listener;
mod locality;
#[cfg(all(test, loom))]
mod model;
mod process;
mod rewind;
mod ring;
#[cfg_attr(loom, path = "model/segment.rs")]
mod segment;
mod socket;
#[cfg(all(test, not(loom)))]
mod tests;
mod wakeup;

use std::os::fd::RawFd;
use std::time::Instant;

use rustix::io;

pub(super) use self::channel::ShmChannel;
use self::connect::{Attempt, Connecting, Connector};
pub use self::inspection::Inspection;
use self::segment::Arena;
use self::socket::UnixSocket;
use super::api::End;
use super::handshake::Identity;
use super::listener::Listener;
use super::poller::{Owner, Poller};
use crate::table::Key;
use crate::{Address, Error};

pub(super) struct ShmLink {
    local: Identity,
    listener: Listener<UnixSocket>,
    connector: Connector,
    arena: Arena,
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
        // No handshake timeout: peers are of our own user, and may be blocked for any time.
        let listener = Listener::new(socket, None);
        let (connector, arena, inspections) = Default::default();
        Ok(Self { local, listener, connector, arena, inspections, _reserved })
    }

    pub(super) fn listen(&self, poller: &Poller) -> io::Result<()> {
        self.listener.socket.listen()?;
        self.listener.start(poller)
    }

    pub(super) fn connect(
        &mut self,
        to: Address,
        key: Key,
        poller: &Poller,
    ) -> Result<ShmChannel, Error> {
        // The socket comes first, so that a peer on another host costs no segment.
        let socket = UnixSocket::new()?;
        let (socket_connected, process) =
            match self.connector.connect_socket(&socket, to, key, poller)? {
                Attempt::Connected(process) => (true, process),
                Attempt::QueueFull => (false, None),
            };
        let mapped = segment::create().and_then(|file| Ok((self.arena.map(&file)?, file)));
        let (segment, file) = mapped.inspect_err(|_| poller.unwatch(&socket))?;
        let mut channel = ShmChannel::new(segment, socket, to, process, self.local.incarnation);
        channel.loopback = to == self.local.address;
        channel.connecting = Some(Connecting { file, socket_connected });
        match self.connector.advance(&mut channel, key, &self.local, poller) {
            Ok(()) => Ok(channel),
            Err(error) => {
                self.detach(channel, poller);
                Err(error)
            }
        }
    }

    pub(super) fn accept(&mut self, key: Key, poller: &Poller) -> Option<(ShmChannel, Address)> {
        loop {
            let (pending, (handshake, file)) = self.listener.next(&self.local, poller)?;
            if handshake.is_inspection() {
                self.inspections.push(Inspection::new(pending.socket, file));
                continue;
            }
            match poller.watch(&pending, Owner::Channel(key)).and_then(|()| self.arena.map(file)) {
                Ok(segment) => {
                    let (segment, peer) = (segment.reversed(), handshake.from);
                    let (process, ours) = (pending.process, self.local.incarnation);
                    let channel = ShmChannel::new(segment, pending.socket, peer, process, ours);
                    return Some((channel, peer));
                }
                Err(errno) => {
                    poller.unwatch(&pending);
                    self.listener.refuse(&pending, errno.into());
                }
            }
        }
    }

    /// Handles a channel's events. Returns the peer's address if the next link should be tried,
    /// because the connect has failed or stays blocked. No frame is written until it is done, so
    /// the channel can be replaced without loss.
    pub(super) fn service(
        &mut self,
        channel: &mut ShmChannel,
        key: Key,
        poller: &Poller,
    ) -> Option<Address> {
        if channel.connecting.is_none() {
            channel.drain_socket();
        } else if let Err(error) = self.connector.advance(channel, key, &self.local, poller) {
            channel.end = Some(End::Unreached(error));
        }
        let falls_back = channel.connecting.is_some()
            && (channel.end.is_some() || self.connector.should_fall_back());
        falls_back.then_some(channel.peer)
    }

    pub(super) fn next_wrong_key(&mut self) -> Option<Address> {
        self.listener.wrong_keys.pop()
    }

    pub(super) fn on_readable(&mut self, fd: RawFd, poller: &Poller) {
        self.listener.on_readable(fd, poller);
    }

    /// Runs the timers, and adds the channels whose connect is to be retried to `ready`.
    pub(super) fn tick(&mut self, ready: &mut Vec<Key>, poller: &Poller) {
        self.connector.tick(ready);
        self.listener.tick(poller);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.connector.deadline().into_iter().chain(self.listener.deadline()).min()
    }

    /// After this, a peer's handshake has either arrived, or fails at the peer as refused.
    pub(super) fn stop_listening(&mut self, poller: &Poller) {
        self.listener.socket.shut_read();
        self.listener.stop(poller).for_each(|pending| pending.socket.shut_read());
    }

    pub(super) fn detach(&mut self, mut channel: ShmChannel, poller: &Poller) {
        channel.revoke();
        channel.report_unread();
        poller.unwatch(&channel.socket);
        channel.socket.hang_up();
        self.arena.unmap(channel.segment);
    }

    /// The segments are not unmapped one by one, but in bulk with their reservations.
    pub(super) fn detach_all(&mut self, channels: Vec<ShmChannel>) {
        self.listener.refuse_all(Error::Reset);
        channels.iter().for_each(ShmChannel::revoke);
        channels.iter().for_each(|channel| channel.socket.hang_up());
    }
}
