//! The links, which move frames between contexts: [`shm`], [`tcp`] and [`verbs`].
//!
//! [`Links`] combines them into the one [`Link`] that the protocols use. Nothing here imports from
//! the protocols, and they import only [`api`].

pub(crate) mod api;
mod channel;
pub(crate) mod cm;
mod fork;
pub(crate) mod handshake;
pub(crate) mod interface;
mod linger;
mod listener;
mod poller;
mod rails;
mod shm;
mod sys;
mod tcp;
mod timed;
#[cfg_attr(not(feature = "verbs"), path = "verbs/absent.rs")]
mod verbs;

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::{self, Errno};
use rustix::rand::{GetRandomFlags, getrandom};
use tracing::{debug, error};
use weft_limits::descriptors;

use self::api::{Incarnation, Link};
use self::channel::{AnyChannel, Network};
use self::cm::Cm;
use self::handshake::{Identity, VerbsMode};
use self::poller::{Owner, Poller};
pub use self::shm::Inspection;
use self::shm::ShmLink;
#[cfg(any(test, fuzzing))]
pub use self::tcp::fuzz::stream;
use self::tcp::{TcpChannel, TcpLink};
use self::verbs::VerbsLink;
use crate::table::Key;
use crate::{Address, Config, Disconnect, Error, LinkKind, Registration, Stats};

/// A context needs both a TCP port and the abstract socket name of the same number. This many
/// ephemeral ports are tried for one whose name is free too.
const PORT_ATTEMPTS: usize = 64;

/// Ends the report of messages that a peer left behind.
const LOST: &str = "those are lost: a program must receive what it is sent before it closes";

pub(crate) struct Links {
    /// The enabled links, best first. The others still bind their part of the address.
    order: Vec<LinkKind>,
    address: Address,
    shm: Box<ShmLink>,
    tcp: Box<TcpLink>,
    verbs: Option<VerbsLink>,
    /// Only a passive or a connected context has it. Its links then neither listen nor connect.
    cm: Option<Box<Cm>>,
    poller: Arc<Poller>,
}

impl Links {
    pub(crate) fn open(config: &Config) -> Result<Self, Error> {
        allow_ptracers(config);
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
        verbs: VerbsMode,
        poller: &Arc<Poller>,
    ) -> io::Result<Self> {
        let (port, bound) = tcp::reserve(SocketAddr::new(config.listen.ip(), port))?;
        let ip = if bound.ip().is_unspecified() { config.interface } else { bound.ip() };
        let address = Address::from(SocketAddr::new(ip, bound.port()));
        let (key, bound) = (config.key.clone(), bound.into());
        let local = Identity { address, bound, incarnation, key, verbs: VerbsMode::Off };
        let shm = ShmLink::new(local.clone(), config.links.contains(&LinkKind::Shm))?;
        let tcp = TcpLink::new(Some(port), Identity { verbs, ..local }, config, poller);
        // Shared memory listens first and stops last, so that no local peer finds only TCP.
        if !config.is_rail {
            shm.listen(poller)?;
        }
        // A verbs channel begins as a TCP connection and can stay one, so only one of the two is
        // tried.
        let mut order = config.links.clone();
        order.retain(|&kind| {
            kind != if verbs == VerbsMode::Off { LinkKind::Verbs } else { LinkKind::Tcp }
        });
        if order.iter().any(|&kind| kind != LinkKind::Shm) {
            tcp.listen()?;
        }
        Ok(Self {
            order,
            address,
            shm: shm.into(),
            tcp: tcp.into(),
            verbs: None,
            cm: None,
            poller: poller.clone(),
        })
    }

    pub(crate) fn address(&self) -> Address {
        self.address
    }

    pub(crate) fn set_dscp(&self, dscp: u8) {
        self.tcp.set_dscp(dscp);
    }

    pub(crate) fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        self.shm.doorbell()
    }

    pub(crate) fn next_inspection(&mut self) -> Option<Inspection> {
        self.shm.inspections.pop()
    }

    /// Tries the links in order from index `first`, until one connects.
    fn connect_from(&mut self, first: usize, to: Address, key: Key) -> Result<AnyChannel, Error> {
        let mut cause = Error::Refused;
        for at in first..self.order.len() {
            let kind = self.order[at];
            let connected = match kind {
                LinkKind::Shm => self.shm.connect(to, key, &self.poller).map(AnyChannel::Shm),
                LinkKind::Verbs | LinkKind::Tcp => self.dial(to, key),
            };
            match connected {
                Ok(channel) => {
                    if cause != Error::Refused {
                        error!("falling back to {kind} for {to}: {}", cause.advice());
                    }
                    return Ok(channel);
                }
                // "Nobody listens" is the least useful cause, so any other is reported instead.
                Err(Error::Refused) => {}
                Err(error) => {
                    debug!("cannot reach {to} over {kind}: {error}");
                    cause = error;
                }
            }
        }
        Err(cause)
    }

    fn dial(&mut self, to: Address, key: Key) -> Result<AnyChannel, Error> {
        if let Some(deferred) = self.verbs.as_mut().and_then(|verbs| verbs.defer(to, key)) {
            return Ok(AnyChannel::Network(Network::Verbs(deferred)));
        }
        descriptors::ensure_spare(&self.poller)?;
        self.tcp.connect(to, key).map(|socket| self.upgrade(socket, to, key))
    }

    /// Gives a new TCP channel to the verbs link, unless either end is known to do without.
    fn upgrade(&mut self, socket: Box<TcpChannel>, peer: Address, key: Key) -> AnyChannel {
        match self.verbs.as_mut().filter(|_| socket.peer_verbs != Some(VerbsMode::Off)) {
            Some(verbs) => {
                let channel = verbs.adopt(socket, (peer, self.cm.is_none()), key, &self.tcp);
                AnyChannel::Network(Network::Verbs(channel))
            }
            None => AnyChannel::Network(Network::Tcp(socket)),
        }
    }
}

impl Config {
    /// Whether the verbs link comes before TCP, and the machine has a device for it.
    pub fn may_use_rdma(&self) -> bool {
        self.verbs_mode() != VerbsMode::Off && verbs::has_devices()
    }

    /// Behind TCP, verbs would never be chosen.
    fn verbs_mode(&self) -> VerbsMode {
        let mut network = self.links.iter().filter(|&&kind| kind != LinkKind::Shm);
        match (network.next(), network.next()) {
            (Some(LinkKind::Verbs), Some(_)) => VerbsMode::Preferred,
            (Some(LinkKind::Verbs), None) => VerbsMode::Required,
            _ => VerbsMode::Off,
        }
    }
}

/// Opens the verbs link if it is wanted. A failure is an error only if no other link is enabled.
fn open_verbs(
    config: &Config,
    poller: &Arc<Poller>,
) -> Result<(VerbsMode, Option<VerbsLink>), Error> {
    let wanted = config.verbs_mode();
    if wanted == VerbsMode::Off {
        return Ok((wanted, None));
    }
    match VerbsLink::open(wanted, config, poller) {
        Ok(Some(link)) => Ok((wanted, Some(link))),
        Err(error) if config.links == [LinkKind::Verbs] => Err(error),
        Ok(None) | Err(_) => Ok((VerbsMode::Off, None)),
    }
}

fn allow_ptracers(config: &Config) {
    if config.any_ptracer {
        // This fails only on a kernel without Yama, which has no rule to lift.
        _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
    }
}

/// A random incarnation. It is never 0, which in shared memory means "not known yet".
fn incarnation() -> io::Result<Incarnation> {
    let mut bytes = [0; 8];
    io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(Incarnation::from_ne_bytes(bytes) | 1)
}

/// The ports to try. A range is entered at random, so that the ranks of a host seldom collide.
fn ports(config: &Config, random: u64) -> Vec<u16> {
    match (config.listen.port(), config.ports.clone()) {
        (0, None) => vec![0; PORT_ATTEMPTS],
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
            Owner::Link(kind @ (LinkKind::Shm | LinkKind::Tcp), fd) if self.cm.is_some() => {
                self.cm.iter_mut().for_each(|cm| cm.on_readable(kind, fd, &self.poller))
            }
            Owner::Link(LinkKind::Shm, fd) => self.shm.on_readable(fd, ready, &self.poller),
            Owner::Link(LinkKind::Verbs, _) => {
                self.verbs.iter_mut().for_each(VerbsLink::on_readable)
            }
            Owner::Link(LinkKind::Tcp, fd) => self.tcp.on_readable(fd),
        });
        self.shm.tick(ready, &self.poller);
        self.tcp.tick();
        self.cm.iter_mut().for_each(|cm| cm.tick(&self.poller));
        self.verbs.iter_mut().for_each(|verbs| verbs.tick(ready, &mut self.tcp));
    }

    fn missed_rings(&mut self) -> bool {
        std::mem::take(&mut self.shm.missed_rings)
    }

    fn accept(&mut self, key: Key) -> Option<(AnyChannel, Address)> {
        if self.cm.is_some() {
            return self.take_peer(key);
        }
        let shm = self.shm.accept(key, &self.poller);
        let shm = shm.map(|(channel, peer)| (AnyChannel::Shm(channel), peer));
        shm.or_else(|| {
            self.tcp.accept(key).map(|(channel, peer)| (self.upgrade(channel, peer, key), peer))
        })
    }

    fn lacked_descriptor(&mut self) -> bool {
        self.tcp.lacked_descriptor()
    }

    fn service(&mut self, channel: &mut AnyChannel, key: Key) {
        let shm = match channel {
            AnyChannel::Shm(shm) => shm,
            AnyChannel::Network(Network::Tcp(channel)) => return channel.service(),
            AnyChannel::Network(Network::Verbs(verbs)) => {
                #[cfg(feature = "verbs")]
                if let Some(peer) = verbs.deferred_call() {
                    return match self.dial(peer, key) {
                        Ok(dialled) => *channel = dialled,
                        Err(error) => verbs.refuse(error),
                    };
                }
                return verbs.service();
            }
        };
        let Some(peer) = self.shm.service(shm, key, &self.poller) else { return };
        let next = self.order.iter().take_while(|&&kind| kind != LinkKind::Shm).count() + 1;
        if let Ok(other) = self.connect_from(next, peer, key) {
            self.detach(std::mem::replace(channel, other));
        }
    }

    fn probe(&mut self, channel: &mut AnyChannel) -> bool {
        match channel {
            AnyChannel::Shm(channel) => self.shm.probe(channel),
            AnyChannel::Network(Network::Tcp(channel)) => channel.probe(),
            AnyChannel::Network(Network::Verbs(channel)) => channel.probe(),
        }
    }

    fn is_at_rest(&self, channel: &AnyChannel) -> bool {
        self.cm.is_some()
            && match channel {
                AnyChannel::Shm(channel) => channel.is_trimmed(),
                AnyChannel::Network(Network::Tcp(channel)) => channel.is_acknowledged(),
                AnyChannel::Network(Network::Verbs(_)) => false,
            }
    }

    fn is_connected(&mut self, channel: &mut AnyChannel) -> bool {
        match channel {
            AnyChannel::Shm(channel) => self.shm.is_connected(channel, &self.poller),
            AnyChannel::Network(Network::Tcp(channel)) => channel.is_connected(),
            AnyChannel::Network(Network::Verbs(channel)) => channel.is_connected(),
        }
    }

    fn next_wrong_key(&mut self) -> Option<Address> {
        self.shm.next_wrong_key().or_else(|| self.tcp.next_wrong_key())
    }

    fn timeout(&self) -> Option<Duration> {
        let verbs = self.verbs.as_ref().and_then(VerbsLink::arm);
        let cm = self.cm.as_deref().and_then(Cm::deadline);
        let deadlines = [cm, self.shm.deadline(), self.tcp.deadline(), linger::deadline(self)];
        let next = deadlines.into_iter().flatten().min();
        next.map(|next| next - Instant::now()).into_iter().chain(verbs).min()
    }

    fn forget_region(&mut self, region: Registration) {
        self.verbs.iter_mut().for_each(|verbs| verbs.forget_region(region));
    }

    fn stop_listening(&mut self) {
        self.abandon_call();
        if !self.verbs.as_ref().is_some_and(VerbsLink::needs_port) {
            self.tcp.stop_listening();
        }
        self.shm.stop_listening(&self.poller);
    }

    fn detach(&mut self, channel: AnyChannel) {
        match channel {
            AnyChannel::Shm(channel) => self.shm.detach(channel, &self.poller),
            AnyChannel::Network(Network::Tcp(channel)) => self.tcp.detach(*channel),
            AnyChannel::Network(Network::Verbs(channel)) => {
                if self.verbs.as_mut().is_some_and(|verbs| verbs.detach(*channel, &mut self.tcp)) {
                    linger::wait(&mut [self], |links| {
                        links.verbs.as_ref().is_some_and(VerbsLink::holds_user_buffers)
                    });
                }
            }
        }
    }

    fn detach_all(&mut self, channels: Vec<AnyChannel>, how: Disconnect) {
        self.poller.forget_sole();
        let (mut shm, mut tcp, mut verbs) = (Vec::new(), Vec::new(), Vec::new());
        for channel in channels {
            match channel {
                AnyChannel::Shm(channel) => shm.push(channel),
                AnyChannel::Network(Network::Tcp(channel)) => tcp.push(*channel),
                AnyChannel::Network(Network::Verbs(channel)) => verbs.push(*channel),
            }
        }
        self.shm.detach_all(shm, how);
        let deadline = self.tcp.detach_all(tcp, how);
        if let Some(link) = &mut self.verbs {
            link.detach_all(verbs, (how, deadline), &mut self.tcp);
        }
    }

    fn drain(all: &mut [&mut Self]) {
        linger::wait(all, |links| linger::deadline(links).is_some());
        // A peer that is closing too may wait for our device to acknowledge its sends, so the
        // device is closed last.
        for Self { verbs, tcp, .. } in all.iter_mut().map(|links| &mut **links) {
            verbs.iter_mut().for_each(|verbs| verbs.close(tcp));
        }
    }

    fn count(&self, stats: &mut Stats) {
        if let Some(counters) = self.verbs.as_ref().and_then(VerbsLink::counters) {
            *stats.entry(LinkKind::Verbs).or_default() += counters;
        }
    }
}

impl AsFd for Links {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
