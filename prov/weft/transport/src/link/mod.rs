//! The machine's links, as the one link that the protocol sees.

mod greeting;
pub(crate) mod interface;
mod poller;
mod shm;

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::{self, Errno};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::rand::{GetRandomFlags, getrandom};

use self::greeting::Greeting;
use self::poller::{Owner, Poller};
use self::shm::{ShmChannel, ShmLink};
use crate::protocol::link::{Incarnation, Link};
use crate::protocol::table::Key;
use crate::{Address, Config, Disconnect, Error, LinkKind};

/// How many free ports are tried for one whose name is free too.
const ATTEMPTS: usize = 64;

pub(crate) struct Links {
    poller: Poller,
    shm: ShmLink,
    address: Address,
    /// Holds the port, so that the address is ours alone.
    _port: OwnedFd,
}

impl Links {
    pub(crate) fn open(config: &Config) -> Result<Self, Error> {
        let poller = Poller::new()?;
        let incarnation = incarnation()?;
        for _ in 0..if config.listen.port() == 0 { ATTEMPTS } else { 1 } {
            let (port, bound) = reserve(config.listen)?;
            let ip = if bound.ip().is_unspecified() { config.interface } else { bound.ip() };
            let address = Address::from(SocketAddr::new(ip, bound.port()));
            match ShmLink::listen(bound.into(), Greeting::new(address, incarnation), &poller) {
                Err(Errno::ADDRINUSE) => {}
                shm => return Ok(Self { shm: shm?, poller, address, _port: port }),
            }
        }
        Err(Errno::ADDRINUSE.into())
    }

    pub(crate) fn address(&self) -> Address {
        self.address
    }
}

/// Never 0, which in shared memory means that none is known yet.
fn incarnation() -> io::Result<Incarnation> {
    let mut bytes = [0; 8];
    io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(Incarnation::from_ne_bytes(bytes) | 1)
}

fn reserve(address: SocketAddr) -> io::Result<(OwnedFd, SocketAddr)> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    let bound = net::getsockname(&socket)?.try_into()?;
    Ok((socket, bound))
}

impl Link for Links {
    type Channel = ShmChannel;

    fn connect(&mut self, to: Address, key: Key) -> Result<ShmChannel, Error> {
        self.shm.connect(to, key, &self.poller)
    }

    fn poll(&mut self, ready: &mut Vec<Key>) {
        self.poller.poll(|owner| match owner {
            Owner::Channel(key) => ready.push(key),
            Owner::Door(LinkKind::Shm) => self.shm.door.knock(),
        });
        self.shm.tick(ready, &self.poller);
    }

    fn accept(&mut self, key: Key) -> Option<(ShmChannel, Address)> {
        self.shm.accept(key, &self.poller)
    }

    fn service(&mut self, channel: &mut ShmChannel, key: Key) {
        self.shm.service(channel, key, &self.poller);
    }

    fn probe(&mut self, channel: &mut ShmChannel) -> bool {
        channel.probe()
    }

    fn timeout(&self) -> Option<Duration> {
        self.shm.timeout()
    }

    fn stop_listening(&mut self) {
        self.shm.door.shut();
    }

    fn detach(&mut self, channel: ShmChannel) {
        self.shm.detach(channel, &self.poller);
    }

    fn detach_all(&mut self, channels: Vec<ShmChannel>, _: Disconnect) {
        self.shm.detach_all(channels);
    }
}

impl AsFd for Links {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
