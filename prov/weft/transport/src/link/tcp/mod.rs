//! The TCP link, for peers on any host.
//!
//! The side that sends first connects and greets, and its frames follow with no round trip. The
//! other side answers with a greeting of its own, or with one byte that says why it refuses.

mod channel;
mod closing;
mod frame;
#[cfg(any(test, fuzzing))]
pub(super) mod fuzz;
mod inbox;
mod listener;
mod nagle;
mod outbox;
mod socket;
mod stream;
mod sys;
mod watch;

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use rustix::io;
use rustix::net::Shutdown;

pub(super) use self::channel::TcpChannel;
use self::closing::Closing;
#[cfg(feature = "verbs")]
pub(super) use self::frame::Control;
use self::socket::Socket;
use self::stream::Stream;
use super::handshake::Identity;
use super::listener::Listener;
use super::poller::{Owner, Poller};
use crate::table::Key;
use crate::{Address, Config, Disconnect, Error};

/// What the link's channels have in common.
struct Shared {
    local: Identity,
    poller: Arc<Poller>,
    peer_timeout: Duration,
    /// Counts the times that a channel has come into use. The latest few are polled directly.
    turns: AtomicU64,
}

pub(super) struct TcpLink {
    listener: Listener<Socket>,
    pub(super) lingering: Closing,
    shared: Arc<Shared>,
    connect_timeout: Duration,
    close_timeout: Duration,
    /// The one deadline, once the whole link is closing.
    closes_by: Option<Instant>,
}

/// Takes a port, and says which.
pub(super) fn reserve(address: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    Socket::bind(address)
}

impl TcpLink {
    pub(super) fn new(
        port: Socket,
        local: Identity,
        config: &Config,
        poller: &Arc<Poller>,
    ) -> Self {
        let &Config { close_timeout, connect_timeout, peer_timeout, .. } = config;
        Self {
            listener: Listener::new(port, Some(connect_timeout)),
            lingering: Closing::default(),
            shared: Arc::new(Shared {
                local,
                poller: poller.clone(),
                peer_timeout,
                turns: 0.into(),
            }),
            connect_timeout,
            close_timeout,
            closes_by: None,
        }
    }

    pub(super) fn listen(&self) -> io::Result<()> {
        self.listener.socket.listen()?;
        self.listener.start(&self.shared.poller)
    }

    pub(super) fn connect(&mut self, to: Address, key: Key) -> Result<Box<TcpChannel>, Error> {
        self.lingering.prepare(&self.shared.poller);
        let stream = Stream::connect(to, self.connect_timeout)?;
        self.shared.poller.watch(&stream.socket, Owner::Channel(key))?;
        TcpChannel::call(stream, key, &self.shared).map(Box::new)
    }

    pub(super) fn accept(&mut self, key: Key) -> Option<(Box<TcpChannel>, Address)> {
        let Shared { local, poller, .. } = &*self.shared;
        loop {
            let (pending, handshake) = self.listener.next(local, poller)?;
            if let Err(errno) = poller.watch(&pending, Owner::Channel(key)) {
                self.listener.refuse(&pending, errno.into());
                continue;
            }
            self.lingering.prepare(poller);
            let stream = Stream::accepted(pending.socket, handshake.from);
            let channel = TcpChannel::answer(stream, &handshake, key, &self.shared);
            return Some((Box::new(channel), handshake.from));
        }
    }

    pub(super) fn on_readable(&mut self, fd: RawFd) {
        self.listener.on_readable(fd, &self.shared.poller);
    }

    /// Does what is due by the clock, and for the channels that are detached.
    pub(super) fn tick(&mut self) {
        self.listener.tick(&self.shared.poller);
        self.lingering.reap();
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.listener.deadline()
    }

    pub(super) fn stop_listening(&mut self) {
        // The kernel resets those who are still in its queue.
        _ = self.listener.stop(&self.shared.poller);
        self.listener.socket.shut(Shutdown::Read);
    }

    pub(super) fn detach(&mut self, mut channel: TcpChannel) {
        channel.unwatch();
        if let Some(stream) = channel.leave() {
            let deadline = self.closes_by.unwrap_or_else(|| Instant::now() + self.close_timeout);
            self.lingering.add(stream, deadline, &self.shared.poller);
        }
    }

    /// Returns the deadline, which holds for channels that are detached earlier or later too.
    pub(super) fn detach_all(&mut self, channels: Vec<TcpChannel>, how: Disconnect) -> Instant {
        let patience = if how == Disconnect::Notify { self.close_timeout } else { Duration::ZERO };
        let deadline = *self.closes_by.insert(Instant::now() + patience);
        self.lingering.hasten(deadline);
        // Dropping them tells them of a reset, which is what a forced close is to look like.
        if how == Disconnect::Notify {
            self.listener.refuse_all(Error::Refused);
        }
        for stream in channels.into_iter().filter_map(TcpChannel::leave) {
            self.lingering.add(stream, deadline, &self.shared.poller);
        }
        deadline
    }
}
