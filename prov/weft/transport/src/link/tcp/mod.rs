//! The TCP link, for peers on any host.
//!
//! The side that sends first connects and sends its handshake, and its frames follow once the peer's
//! kernel has that. The other side replies with a handshake of its own, or with one byte that says
//! why it refuses.

mod channel;
mod dial;
mod frame;
#[cfg(any(test, fuzzing))]
pub(super) mod fuzz;
mod linger;
mod listener;
mod nagle;
mod parser;
mod readiness;
mod send_queue;
mod socket;
mod sole;
mod stream;
mod sys;
mod window;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::{Duration, Instant};

use rustix::io;
use rustix::net::Shutdown;

pub(super) use self::channel::TcpChannel;
use self::dial::Dial;
#[cfg(feature = "verbs")]
pub(super) use self::frame::Control;
use self::linger::LingeringStreams;
#[cfg(feature = "verbs")]
pub(super) use self::socket::SocketState;
pub(super) use self::socket::{TcpSocket, to_error};
pub(super) use self::sole::prepare as prepare_sole;
use self::stream::ByteStream;
use super::handshake::{Identity, Role};
use super::listener::Listener;
use super::poller::{Owner, Poller};
use crate::table::Key;
use crate::{Address, Config, Disconnect, Error};

/// What the link's channels have in common.
struct TcpShared {
    local: Identity,
    poller: Arc<Poller>,
    peer_timeout: Duration,
    /// Counts the times that a channel has become hot; see [`readiness`].
    activations: AtomicU64,
    dscp: AtomicU8,
}

impl TcpShared {
    fn dscp(&self) -> u8 {
        self.dscp.load(Relaxed)
    }
}

pub(super) struct TcpLink {
    listener: Listener<TcpSocket>,
    pub(super) lingering: LingeringStreams,
    shared: Arc<TcpShared>,
    connect_timeout: Duration,
    close_timeout: Duration,
    /// The deadline of all lingering sockets, once the whole link is closing.
    closes_by: Option<Instant>,
}

/// Binds a port without listening on it yet, and returns the address that it got.
pub(super) fn reserve(address: SocketAddr) -> io::Result<(TcpSocket, SocketAddr)> {
    TcpSocket::bind(address)
}

/// Whether a socket can have `ip`. It cannot while IPv6 checks that for duplicates, or has found one.
pub(super) fn can_bind(ip: IpAddr) -> bool {
    !matches!(TcpSocket::bind_address(ip), Err(io::Errno::ADDRNOTAVAIL | io::Errno::AFNOSUPPORT))
}

/// The address that a connection to `peer` leaves from. Routing by source then picks the interface
/// of the listener at `bound`. Where that address cannot serve, the kernel chooses.
fn source(bound: Address, peer: Address) -> Option<IpAddr> {
    let [own, peer] = [bound, peer].map(|address| SocketAddr::from(address).ip());
    let is_routed = !own.is_unspecified() && !own.is_loopback() && !peer.is_loopback();
    (is_routed && own.is_ipv4() == peer.is_ipv4()).then_some(own)
}

impl TcpLink {
    pub(super) fn new(
        port: Option<TcpSocket>,
        local: Identity,
        config: &Config,
        poller: &Arc<Poller>,
    ) -> Self {
        let &Config { close_timeout, connect_timeout, peer_timeout, .. } = config;
        Self {
            listener: Listener::new(port, Some(connect_timeout)),
            lingering: LingeringStreams::default(),
            shared: Arc::new(TcpShared {
                local,
                poller: poller.clone(),
                peer_timeout,
                activations: 0.into(),
                dscp: 0.into(),
            }),
            connect_timeout,
            close_timeout,
            closes_by: None,
        }
    }

    pub(super) fn set_dscp(&self, dscp: u8) {
        self.shared.dscp.store(dscp, Relaxed);
    }

    pub(super) fn listen(&self) -> io::Result<()> {
        self.listener.socket.iter().try_for_each(TcpSocket::listen)?;
        self.listener.start(&self.shared.poller)
    }

    pub(super) fn connect(&mut self, to: Address, key: Key) -> Result<Box<TcpChannel>, Error> {
        self.lingering.prepare(&self.shared.poller);
        let TcpShared { local, poller, .. } = &*self.shared;
        let (from, handshake) = (source(local.bound, to), local.handshake(to, Role::Request));
        let (dial, socket) = Dial::start(from, to, handshake, self.connect_timeout)?;
        poller.watch(&socket, Owner::Channel(key))?;
        TcpChannel::connect(ByteStream::new(socket, to), dial, key, &self.shared).map(Box::new)
    }

    pub(super) fn accept(&mut self, key: Key) -> Option<(Box<TcpChannel>, Address)> {
        let TcpShared { local, poller, .. } = &*self.shared;
        loop {
            let (pending, handshake) = self.listener.next(local, poller)?;
            if let Err(errno) = poller.watch(&pending, Owner::Channel(key)) {
                self.listener.defer_or_refuse(pending, errno.into(), poller);
                continue;
            }
            self.lingering.prepare(poller);
            let stream = ByteStream::new(pending.socket, handshake.from);
            let channel = TcpChannel::accept(stream, &handshake, key, &self.shared);
            return Some((Box::new(channel), handshake.from));
        }
    }

    pub(super) fn lacked_descriptor(&mut self) -> bool {
        std::mem::take(&mut self.listener.lacked_descriptor)
    }

    pub(super) fn next_wrong_key(&mut self) -> Option<Address> {
        self.listener.wrong_keys.pop()
    }

    pub(super) fn on_readable(&mut self, fd: RawFd) {
        self.listener.on_readable(fd, &self.shared.poller);
    }

    /// Runs the timers, and progresses the lingering sockets.
    pub(super) fn tick(&mut self) {
        self.listener.tick(&self.shared.poller);
        self.lingering.reap();
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.listener.deadline()
    }

    pub(super) fn stop_listening(&mut self) {
        // The shutdown makes the kernel reset the accept queue, so that is emptied first.
        self.listener.stop(&self.shared.poller);
        self.listener.socket.iter().for_each(|it| it.shutdown(Shutdown::Read));
    }

    pub(super) fn detach(&mut self, mut channel: TcpChannel) {
        channel.unwatch();
        if let Some(stream) = channel.into_lingering() {
            let deadline = self.closes_by.unwrap_or_else(|| Instant::now() + self.close_timeout);
            self.lingering.add(stream, deadline, &self.shared.poller);
        }
    }

    /// Returns the deadline, which also holds for channels that are detached earlier or later.
    pub(super) fn detach_all(&mut self, channels: Vec<TcpChannel>, how: Disconnect) -> Instant {
        let timeout = if how == Disconnect::Notify { self.close_timeout } else { Duration::ZERO };
        let deadline = *self.closes_by.insert(Instant::now() + timeout);
        self.lingering.cap_deadlines(deadline);
        // A forced close must look like a reset to pending connections, so it just drops them.
        if how == Disconnect::Notify {
            self.listener.refuse_all(Error::Refused);
        }
        for stream in channels.into_iter().filter_map(TcpChannel::into_lingering) {
            self.lingering.add(stream, deadline, &self.shared.poller);
        }
        deadline
    }
}

/// For the verbs link.
#[cfg(feature = "verbs")]
impl TcpLink {
    pub(super) fn dscp(&self) -> u8 {
        self.shared.dscp()
    }

    pub(super) fn source_for(&self, peer: Address) -> Option<IpAddr> {
        source(self.shared.local.bound, peer)
    }

    /// [Stops listening](Self::stop_listening), and refuses those that have called meanwhile.
    pub(super) fn turn_away(&mut self) {
        self.stop_listening();
        self.listener.refuse_all(Error::Refused);
    }
}
