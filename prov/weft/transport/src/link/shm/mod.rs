//! The shared-memory link, for peers of the same user in the same network namespace.
//!
//! The side that sends first makes a segment, and passes it over a socket that is named after the
//! peer's address. It can write, close and exit before the peer has accepted: the kernel keeps the
//! segment in the accept queue.

mod attention;
mod channel;
#[cfg_attr(loom, allow(dead_code))]
mod copy;
mod depth;
mod distance;
mod door;
mod layout;
#[cfg(all(test, loom))]
mod model;
mod process;
mod ring;
#[cfg_attr(loom, path = "model/segment.rs")]
mod segment;
mod socket;
#[cfg(all(test, not(loom)))]
mod tests;

use std::cell::OnceCell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, RawFd};
use std::time::{Duration, Instant};

use rustix::io::{self, Errno};

use self::channel::Dial;
pub(super) use self::channel::ShmChannel;
use self::process::Process;
use self::segment::Arena;
use self::socket::Socket;
use super::door::Door;
use super::greeting::{Identity, Role};
use super::interface::interfaces;
use super::poller::{Owner, Poller};
use crate::link::api::End;
use crate::table::Key;
use crate::{Address, Error};

/// How often a dial is tried again while the kernel's queues are full. No event tells of room.
const RETRY: Duration = Duration::from_millis(1);

/// How long those queues may be full before another link is tried.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct ShmLink {
    door: Door<Socket>,
    us: Identity,
    arena: Arena,
    /// The channels whose dial is stuck, when to try again, and since when some have been.
    stuck: Vec<Key>,
    retry_at: Option<Instant>,
    stuck_since: Option<Instant>,
    local_ips: OnceCell<Vec<IpAddr>>,
}

impl ShmLink {
    /// Takes the name.
    pub(super) fn new(us: Identity) -> io::Result<Self> {
        // A caller is of our own user, and is silent for as long as its dial is stuck.
        let door = Door::new(Socket::bind(us.bound)?, None);
        let (arena, stuck, local_ips) = Default::default();
        Ok(Self { door, us, arena, stuck, retry_at: None, stuck_since: None, local_ips })
    }

    pub(super) fn listen(&self, poller: &Poller) -> io::Result<()> {
        self.door.listener.listen()?;
        self.door.open(poller)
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
        let mut channel = ShmChannel::new(segment, socket, to, Some(dial), self.us.incarnation);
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
        let greeting = self.us.greet(channel.peer, Role::Call);
        let greeted =
            dial.connected.then(|| channel.socket.send_greeting(&greeting, dial.file.as_fd()));
        match greeted {
            Some(Ok(())) => channel.dial = None,
            // The user has too many descriptors in flight, until some peers accept theirs.
            None | Some(Err(Errno::TOOMANYREFS | Errno::AGAIN)) => {
                if !self.stuck.contains(&key) {
                    self.stuck.push(key);
                }
                self.retry_at.get_or_insert_with(|| Instant::now() + RETRY);
                self.stuck_since.get_or_insert_with(Instant::now);
            }
            Some(Err(Errno::PIPE | Errno::CONNRESET)) => return Err(Error::Refused),
            Some(Err(errno)) => return Err(errno.into()),
        }
        Ok(())
    }

    pub(super) fn accept(&mut self, key: Key, poller: &Poller) -> Option<(ShmChannel, Address)> {
        loop {
            let (caller, (greeting, file)) = self.door.next(&self.us, poller)?;
            match poller.watch(&caller, Owner::Channel(key)).and_then(|()| self.arena.map(file)) {
                Ok(segment) => {
                    let (peer, ours) = (greeting.from, self.us.incarnation);
                    let mut channel = ShmChannel::new(segment, caller.socket, peer, None, ours);
                    channel.process = caller.process;
                    return Some((channel, peer));
                }
                Err(errno) => {
                    poller.unwatch(&caller);
                    self.door.refuse(&caller, errno.into());
                }
            }
        }
    }

    /// Gives the peer's address if the dial has failed or is stuck for long. Nothing is written
    /// before a dial is done, so another link can still take the channel's place.
    pub(super) fn service(
        &mut self,
        channel: &mut ShmChannel,
        key: Key,
        poller: &Poller,
    ) -> Option<Address> {
        if channel.dial.is_none() {
            channel.drain_socket();
        } else if let Err(error) = self.dial(channel, key, poller) {
            channel.end = Some(End::Unreached(error));
        }
        let long = || self.stuck_since.is_some_and(|since| since.elapsed() >= PATIENCE);
        (channel.dial.is_some() && (channel.end.is_some() || long())).then_some(channel.peer)
    }

    pub(super) fn knock(&mut self, fd: RawFd, poller: &Poller) {
        self.door.knock(fd, poller);
    }

    /// Does what is due by the clock.
    pub(super) fn tick(&mut self, ready: &mut Vec<Key>, poller: &Poller) {
        if self.retry_at.is_none() {
            self.stuck_since = None;
        } else if self.retry_at.take_if(|&mut at| at <= Instant::now()).is_some() {
            ready.append(&mut self.stuck);
        }
        self.door.tick(poller);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.retry_at.into_iter().chain(self.door.deadline()).min()
    }

    /// From now on a caller either has greeted, or learns that it was refused.
    pub(super) fn stop_listening(&mut self, poller: &Poller) {
        self.door.listener.stop_intake();
        self.door.shut(poller, |caller| caller.socket.stop_intake());
    }

    pub(super) fn detach(&mut self, mut channel: ShmChannel, poller: &Poller) {
        channel.report_unread();
        poller.unwatch(&channel.socket);
        channel.socket.hang_up();
        self.arena.unmap(channel.segment);
    }

    /// The segments are not unmapped one by one: they go with their reservations.
    pub(super) fn detach_all(&mut self, channels: Vec<ShmChannel>) {
        self.door.turn_away(Error::Reset);
        channels.iter().for_each(|channel| channel.socket.hang_up());
    }
}
