//! The shared-memory link, for peers of the same user in the same network namespace.
//!
//! The side that sends first makes a segment, and passes it over a socket that is named after the
//! peer's address. It can write, close and exit before the peer has accepted: the kernel keeps the
//! segment in the accept queue.

mod attention;
mod channel;
mod door;
mod layout;
mod process;
mod ring;
mod segment;
mod socket;

use std::cell::OnceCell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::io::{self, Errno};

use self::channel::Dial;
pub(super) use self::channel::ShmChannel;
use self::door::{Door, Visitor};
use self::process::Process;
use self::segment::Arena;
use self::socket::Socket;
use super::greeting::Greeting;
use super::interface::interfaces;
use super::poller::{Owner, Poller};
use crate::protocol::link::End;
use crate::protocol::table::Key;
use crate::{Address, Error};

/// How often a dial is tried again while the kernel's queues are full. No event tells of room.
const RETRY: Duration = Duration::from_millis(1);

pub(super) struct ShmLink {
    pub(super) door: Door,
    greeting: Greeting,
    arena: Arena,
    /// The channels whose dial is stuck, and when to try again.
    stuck: Vec<Key>,
    retry_at: Option<Instant>,
    local_ips: OnceCell<Vec<IpAddr>>,
}

impl ShmLink {
    pub(super) fn listen(name: Address, greeting: Greeting, poller: &Poller) -> io::Result<Self> {
        let door = Door::open(name, poller)?;
        let (arena, stuck, local_ips) = Default::default();
        Ok(Self { door, greeting, arena, stuck, retry_at: None, local_ips })
    }

    pub(super) fn connect(
        &mut self,
        to: Address,
        key: Key,
        poller: &Poller,
    ) -> Result<ShmChannel, Error> {
        // The peer is looked for first, so that a remote one costs no segment.
        let socket = Socket::new()?;
        let process = self.reach(&socket, to, key, poller)?;
        let mapped = segment::create().and_then(|file| Ok((self.arena.map(&file)?, file)));
        let (segment, file) = mapped.inspect_err(|_| poller.unwatch(&socket))?;
        let dial = Dial { file, connected: process.is_some() };
        let mut channel =
            ShmChannel::new(segment, socket, to, Some(dial), self.greeting.incarnation());
        channel.process = process.flatten();
        match self.dial(&mut channel, key, poller) {
            Ok(()) => Ok(channel),
            Err(error) => {
                self.detach(channel, poller);
                Err(error)
            }
        }
    }

    /// Connects `socket` to the listener of `to`, unless its queue is full.
    fn reach(
        &self,
        socket: &Socket,
        to: Address,
        key: Key,
        poller: &Poller,
    ) -> Result<Option<Option<Process>>, Error> {
        let to = SocketAddr::from(to);
        let wildcards = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let wildcards = wildcards.into_iter().filter(|_| self.is_local(to.ip()));
        for ip in std::iter::once(to.ip()).chain(wildcards) {
            match socket.connect(SocketAddr::new(ip, to.port()).into()) {
                Err(Errno::CONNREFUSED) => continue,
                Err(Errno::AGAIN) => return Ok(None),
                connected => connected?,
            }
            let process = Process::of(socket.as_fd())?;
            poller.watch(socket, Owner::Channel(key))?;
            return Ok(Some(process));
        }
        Err(Error::Refused)
    }

    fn is_local(&self, ip: IpAddr) -> bool {
        let list = || interfaces().unwrap_or_default().into_iter().map(|found| found.ip).collect();
        ip.is_loopback() || self.local_ips.get_or_init(list).contains(&ip)
    }

    /// Takes a channel's opening as far as it will go.
    fn dial(&mut self, channel: &mut ShmChannel, key: Key, poller: &Poller) -> Result<(), Error> {
        let Some(dial) = &mut channel.dial else { return Ok(()) };
        if !dial.connected
            && let Some(process) = self.reach(&channel.socket, channel.peer, key, poller)?
        {
            (dial.connected, channel.process) = (true, process);
        }
        let greeted =
            dial.connected.then(|| channel.socket.send_greeting(&self.greeting, dial.file.as_fd()));
        match greeted {
            Some(Ok(())) => channel.dial = None,
            // The user has too many descriptors in flight, until some peers accept theirs.
            None | Some(Err(Errno::TOOMANYREFS | Errno::AGAIN)) => {
                if !self.stuck.contains(&key) {
                    self.stuck.push(key);
                }
                self.retry_at.get_or_insert_with(|| Instant::now() + RETRY);
            }
            Some(Err(Errno::PIPE | Errno::CONNRESET)) => return Err(Error::Refused),
            Some(Err(errno)) => return Err(errno.into()),
        }
        Ok(())
    }

    pub(super) fn accept(&mut self, key: Key, poller: &Poller) -> Option<(ShmChannel, Address)> {
        loop {
            let Visitor { socket, process, greeting, file } = self.door.next(poller)?;
            let mapped =
                poller.watch(&socket, Owner::Channel(key)).and_then(|()| self.arena.map(file));
            match mapped {
                Ok(segment) => {
                    let ours = self.greeting.incarnation();
                    let mut channel =
                        ShmChannel::new(segment, socket, greeting.address, None, ours);
                    channel.process = process;
                    return Some((channel, greeting.address));
                }
                Err(errno) => {
                    poller.unwatch(&socket);
                    door::refuse(&socket, errno.into());
                }
            }
        }
    }

    pub(super) fn service(&mut self, channel: &mut ShmChannel, key: Key, poller: &Poller) {
        if channel.dial.is_none() {
            channel.drain_socket();
        } else if let Err(error) = self.dial(channel, key, poller) {
            channel.end = Some(End::Unreached(error));
        }
    }

    /// Does what is due by the clock.
    pub(super) fn tick(&mut self, ready: &mut Vec<Key>, poller: &Poller) {
        if self.retry_at.take_if(|&mut at| at <= Instant::now()).is_some() {
            ready.append(&mut self.stuck);
        }
        if self.door.paused_until().is_some_and(|end| end <= Instant::now()) {
            self.door.resume(poller);
        }
    }

    pub(super) fn timeout(&self) -> Option<Duration> {
        let next = self.retry_at.into_iter().chain(self.door.paused_until()).min()?;
        Some(next - Instant::now())
    }

    pub(super) fn detach(&mut self, mut channel: ShmChannel, poller: &Poller) {
        channel.report_unread();
        poller.unwatch(&channel.socket);
        channel.socket.hang_up();
        self.arena.unmap(channel.segment);
    }

    /// The segments are not unmapped one by one: they go with their reservations.
    pub(super) fn detach_all(&mut self, channels: Vec<ShmChannel>) {
        self.door.turn_away();
        channels.iter().for_each(|channel| channel.socket.hang_up());
    }
}
