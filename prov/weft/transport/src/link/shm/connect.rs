//! The connecting side of the handshake.
//!
//! It needs nothing of the peer's program, but the kernel may be out of room for it: the peer's
//! accept queue is full, or the user has too many descriptors in flight. No event tells when that
//! ends, so such a connect is retried by a timer.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::ShmChannel;
use super::process::Process;
use super::socket::UnixSocket;
use crate::link::handshake::{Identity, Role};
use crate::link::interface::interfaces;
use crate::link::poller::{Owner, Poller};
use crate::table::Key;
use crate::{Address, Error};

const RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// How long connects may be blocked before the next link is tried.
const FALLBACK_AFTER: Duration = Duration::from_secs(1);

/// A channel's handshake that is not sent yet.
pub(super) struct Connecting {
    /// The segment's memfd, which goes with the handshake.
    pub(super) file: OwnedFd,
    pub(super) socket_connected: bool,
}

/// What became of an attempt to connect a socket.
pub(super) enum Attempt {
    /// To this process, if our PID namespace shows it.
    Connected(Option<Process>),
    QueueFull,
}

#[derive(Default)]
pub(super) struct Connector {
    /// The keys of the channels to retry, as bits, which sort by age.
    blocked: BTreeSet<u64>,
    retry_at: Option<Instant>,
    /// Since when some connect has been blocked, without a break.
    blocked_since: Option<Instant>,
    local_ips: OnceCell<Vec<IpAddr>>,
}

impl Connector {
    /// Connects `socket` to the listener of `to`, which may be bound to a wildcard address.
    pub(super) fn connect_socket(
        &self,
        socket: &UnixSocket,
        to: Address,
        key: Key,
        poller: &Poller,
    ) -> Result<Attempt, Error> {
        let to = SocketAddr::from(to);
        let wildcards = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let wildcards = wildcards.into_iter().filter(|_| self.is_local(to.ip()));
        for ip in std::iter::once(to.ip()).chain(wildcards) {
            match socket.connect(SocketAddr::new(ip, to.port()).into()) {
                Err(Errno::CONNREFUSED) => continue,
                Err(Errno::AGAIN) => return Ok(Attempt::QueueFull),
                connected => connected?,
            }
            let process = Process::of(socket.as_fd())?;
            poller.watch(socket, Owner::Channel(key))?;
            return Ok(Attempt::Connected(process));
        }
        Err(Error::Refused)
    }

    fn is_local(&self, ip: IpAddr) -> bool {
        let list = || interfaces().unwrap_or_default().into_iter().map(|found| found.ip).collect();
        ip.is_loopback() || self.local_ips.get_or_init(list).contains(&ip)
    }

    /// Takes a channel's handshake as far as it will go, and schedules a retry if it is blocked.
    pub(super) fn advance(
        &mut self,
        channel: &mut ShmChannel,
        key: Key,
        local: &Identity,
        poller: &Poller,
    ) -> Result<(), Error> {
        let ShmChannel { connecting: Some(connecting), socket, peer, .. } = channel else {
            return Ok(());
        };
        if !connecting.socket_connected
            && let Attempt::Connected(process) = self.connect_socket(socket, *peer, key, poller)?
        {
            (connecting.socket_connected, channel.process) = (true, process);
        }
        let send = || {
            socket.send_handshake(&local.handshake(*peer, Role::Request), connecting.file.as_fd())
        };
        match connecting.socket_connected.then(send) {
            Some(Ok(())) => channel.connecting = None,
            None | Some(Err(Errno::TOOMANYREFS | Errno::AGAIN)) => {
                self.blocked.insert(key.to_bits());
                self.retry_at.get_or_insert_with(|| Instant::now() + RETRY_INTERVAL);
                self.blocked_since.get_or_insert_with(Instant::now);
            }
            Some(Err(Errno::PIPE | Errno::CONNRESET)) => return Err(Error::Refused),
            Some(Err(errno)) => return Err(errno.into()),
        }
        Ok(())
    }

    /// Whether connects have been blocked for so long that the next link should be tried.
    pub(super) fn should_fall_back(&self) -> bool {
        self.blocked_since.is_some_and(|since| since.elapsed() >= FALLBACK_AFTER)
    }

    /// When [`tick`](Self::tick) next has work.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.retry_at
    }

    /// Adds the blocked channels to `ready`, if their retry is due.
    pub(super) fn tick(&mut self, ready: &mut Vec<Key>) {
        if self.retry_at.is_none() {
            self.blocked_since = None;
        } else if self.retry_at.take_if(|&mut at| at <= Instant::now()).is_some() {
            ready.extend(std::mem::take(&mut self.blocked).into_iter().map(Key::from_bits));
        }
    }
}
