//! The machine's links, as the one link that the protocol sees.

pub(crate) mod api;
mod channel;
mod door;
mod fork;
pub(crate) mod greeting;
pub(crate) mod interface;
mod parting;
mod poller;
mod shm;
mod tcp;
#[cfg_attr(not(feature = "verbs"), path = "verbs/absent.rs")]
mod verbs;

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::{self, Errno};
use rustix::rand::{GetRandomFlags, getrandom};
use tracing::debug;

use self::api::{Incarnation, Link};
use self::channel::{AnyChannel, Network};
use self::greeting::{Identity, Verbs};
use self::poller::{Owner, Poller};
use self::shm::ShmLink;
#[cfg(any(test, fuzzing))]
pub use self::tcp::fuzz::stream;
use self::tcp::{TcpChannel, TcpLink};
use self::verbs::VerbsLink;
use crate::table::Key;
use crate::{Address, Config, Disconnect, Error, LinkKind};

/// How many free ports are tried for one whose name is free too.
const ATTEMPTS: usize = 64;

pub(crate) struct Links {
    /// The links that are on, best first. The others only hold their part of the address.
    order: Vec<LinkKind>,
    address: Address,
    shm: ShmLink,
    tcp: TcpLink,
    verbs: Option<VerbsLink>,
    poller: Arc<Poller>,
}

impl Links {
    pub(crate) fn open(config: &Config) -> Result<Self, Error> {
        let poller = Arc::new(Poller::new()?);
        let incarnation = incarnation()?;
        let (verbs, link) = open_verbs(config, &poller)?;
        for port in ports(config, incarnation) {
            match Self::open_at(port, config, incarnation, verbs, &poller) {
                Err(Errno::ADDRINUSE) => {}
                links => return Ok(Self { verbs: link, ..links? }),
            }
        }
        Err(Errno::ADDRINUSE.into())
    }

    fn open_at(
        port: u16,
        config: &Config,
        incarnation: Incarnation,
        verbs: Verbs,
        poller: &Arc<Poller>,
    ) -> io::Result<Self> {
        let (port, bound) = tcp::reserve(SocketAddr::new(config.listen.ip(), port))?;
        let ip = if bound.ip().is_unspecified() { config.interface } else { bound.ip() };
        let address = Address::from(SocketAddr::new(ip, bound.port()));
        let (key, bound) = (config.key.clone(), bound.into());
        let us = Identity { address, bound, incarnation, key, verbs: Verbs::Off };
        let shm = ShmLink::new(us.clone())?;
        let tcp = TcpLink::new(port, Identity { verbs, ..us }, config, poller);
        // Shared memory opens first and shuts last, so that no local peer finds only the network.
        if config.links.contains(&LinkKind::Shm) {
            shm.listen(poller)?;
        }
        // Verbs and TCP begin as one connection, which is tried once.
        let mut order = config.links.clone();
        order.retain(|&kind| {
            kind != if verbs == Verbs::Off { LinkKind::Verbs } else { LinkKind::Tcp }
        });
        if order.iter().any(|&kind| kind != LinkKind::Shm) {
            tcp.listen()?;
        }
        Ok(Self { order, address, shm, tcp, verbs: None, poller: poller.clone() })
    }

    pub(crate) fn address(&self) -> Address {
        self.address
    }

    /// Tries the links from the `first` on, until one is not refused.
    fn connect_from(&mut self, first: usize, to: Address, key: Key) -> Result<AnyChannel, Error> {
        let mut cause = Error::Refused;
        for at in first..self.order.len() {
            let kind = self.order[at];
            let connected = match kind {
                LinkKind::Shm => self.shm.connect(to, key, &self.poller).map(AnyChannel::Shm),
                LinkKind::Verbs | LinkKind::Tcp => {
                    self.tcp.connect(to, key).map(|socket| self.upgrade(socket, to, key))
                }
            };
            match connected {
                Ok(channel) => return Ok(channel),
                // That nobody listens on one link says less than any other failure.
                Err(Error::Refused) => {}
                Err(error) => {
                    debug!("cannot reach {to} over {kind}: {error}");
                    cause = error;
                }
            }
        }
        Err(cause)
    }

    /// Gives a new TCP channel to the verbs link, unless either end is known to do without.
    fn upgrade(&mut self, socket: Box<TcpChannel>, peer: Address, key: Key) -> AnyChannel {
        match self.verbs.as_mut().filter(|_| socket.peer_verbs != Some(Verbs::Off)) {
            Some(verbs) => AnyChannel::Network(Network::Verbs(verbs.adopt(socket, peer, key))),
            None => AnyChannel::Network(Network::Tcp(socket)),
        }
    }
}

/// Verbs behind TCP is never reached. Its lack is an error only if no other link is on.
fn open_verbs(config: &Config, poller: &Arc<Poller>) -> Result<(Verbs, Option<VerbsLink>), Error> {
    let mut network = config.links.iter().filter(|&&kind| kind != LinkKind::Shm);
    let wanted = match (network.next(), network.next()) {
        (Some(LinkKind::Verbs), Some(_)) => Verbs::Preferred,
        (Some(LinkKind::Verbs), None) => Verbs::Required,
        _ => return Ok((Verbs::Off, None)),
    };
    match VerbsLink::open(wanted, config, poller) {
        Ok(Some(link)) => Ok((wanted, Some(link))),
        Err(error) if config.links == [LinkKind::Verbs] => Err(error),
        Ok(None) | Err(_) => Ok((Verbs::Off, None)),
    }
}

/// Why the latest call of a C library failed.
fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// Never 0, which in shared memory means that none is known yet.
fn incarnation() -> io::Result<Incarnation> {
    let mut bytes = [0; 8];
    io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(Incarnation::from_ne_bytes(bytes) | 1)
}

/// The ports to try. A range is entered at random, so that the ranks of a host seldom collide.
fn ports(config: &Config, random: u64) -> Vec<u16> {
    match (config.listen.port(), config.ports.clone()) {
        (0, None) => vec![0; ATTEMPTS],
        (0, Some(range)) => {
            let mut ports: Vec<_> = range.collect();
            let start = ((random >> 1) as usize).checked_rem(ports.len());
            ports.rotate_left(start.unwrap_or(0));
            ports
        }
        (port, _) => vec![port],
    }
}

impl Link for Links {
    type Channel = AnyChannel;

    fn connect(&mut self, to: Address, key: Key) -> Result<AnyChannel, Error> {
        self.connect_from(0, to, key)
    }

    fn poll(&mut self, ready: &mut Vec<Key>) {
        self.poller.poll(|owner| match owner {
            Owner::Channel(key) => ready.push(key),
            Owner::Link(LinkKind::Shm, fd) => self.shm.knock(fd, &self.poller),
            Owner::Link(LinkKind::Verbs, _) => self.verbs.iter_mut().for_each(VerbsLink::knock),
            Owner::Link(LinkKind::Tcp, fd) => self.tcp.knock(fd),
        });
        self.shm.tick(ready, &self.poller);
        self.tcp.tick();
        self.verbs.iter_mut().for_each(|verbs| verbs.tick(ready, &mut self.tcp));
    }

    fn accept(&mut self, key: Key) -> Option<(AnyChannel, Address)> {
        let local = self.shm.accept(key, &self.poller);
        let local = local.map(|(channel, peer)| (AnyChannel::Shm(channel), peer));
        local.or_else(|| {
            self.tcp.accept(key).map(|(channel, peer)| (self.upgrade(channel, peer, key), peer))
        })
    }

    fn service(&mut self, channel: &mut AnyChannel, key: Key) {
        let local = match channel {
            AnyChannel::Shm(local) => local,
            AnyChannel::Network(Network::Tcp(channel)) => return channel.service(),
            AnyChannel::Network(Network::Verbs(channel)) => return channel.service(),
        };
        let Some(peer) = self.shm.service(local, key, &self.poller) else { return };
        let next = self.order.iter().take_while(|&&kind| kind != LinkKind::Shm).count() + 1;
        if let Ok(other) = self.connect_from(next, peer, key) {
            self.detach(std::mem::replace(channel, other));
        }
    }

    fn probe(&mut self, channel: &mut AnyChannel) -> bool {
        match channel {
            AnyChannel::Shm(channel) => channel.probe(),
            AnyChannel::Network(Network::Tcp(channel)) => channel.probe(),
            AnyChannel::Network(Network::Verbs(channel)) => channel.probe(),
        }
    }

    fn timeout(&self) -> Option<Duration> {
        if self.verbs.as_ref().is_some_and(VerbsLink::arm) {
            return Some(Duration::ZERO);
        }
        let deadlines = [self.shm.deadline(), self.tcp.deadline(), self.parting_deadline()];
        let next = deadlines.into_iter().flatten().min()?;
        Some(next - Instant::now())
    }

    fn stop_listening(&mut self) {
        self.tcp.stop_listening();
        self.shm.stop_listening(&self.poller);
    }

    fn detach(&mut self, channel: AnyChannel) {
        match channel {
            AnyChannel::Shm(channel) => self.shm.detach(channel, &self.poller),
            AnyChannel::Network(Network::Tcp(channel)) => self.tcp.detach(*channel),
            AnyChannel::Network(Network::Verbs(channel)) => {
                if let Some(verbs) = &mut self.verbs {
                    verbs.detach(*channel, &mut self.tcp);
                }
                let lends = |links: &Self| links.verbs.as_ref().is_some_and(VerbsLink::lends);
                parting::wait(&mut [self], lends);
            }
        }
    }

    fn detach_all(&mut self, channels: Vec<AnyChannel>, how: Disconnect) {
        let (mut shm, mut tcp, mut verbs) = (Vec::new(), Vec::new(), Vec::new());
        for channel in channels {
            match channel {
                AnyChannel::Shm(channel) => shm.push(channel),
                AnyChannel::Network(Network::Tcp(channel)) => tcp.push(*channel),
                AnyChannel::Network(Network::Verbs(channel)) => verbs.push(*channel),
            }
        }
        self.shm.detach_all(shm);
        let deadline = self.tcp.detach_all(tcp, how);
        if let Some(link) = &mut self.verbs {
            link.detach_all(verbs, deadline, &mut self.tcp);
        }
    }

    fn drain(all: &mut [&mut Self]) {
        parting::wait(all, |links| links.parting_deadline().is_some());
        // A peer that closes too waits for our device or for our hang-up, so the device goes last.
        all.iter_mut().for_each(|links| links.verbs = None);
    }
}

impl AsFd for Links {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
