//! The connecting side of the handshake.
//!
//! It needs nothing of the peer's program, but the kernel may be out of room for it: the peer's
//! accept queue is full, or the user has too many descriptors in flight. No event tells when that
//! ends, so such a connect is retried by a timer, for as long as it takes.
//!
//! The descriptors in flight may be another job's, and stay so. Meanwhile the memfd is therefore
//! [offered](UnixSocket::offer_handshake) to the peer, which can open it through `/proc`.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::mem;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use tracing::error;
use weft_limits::descriptors;

use super::process::Process;
use super::socket::UnixSocket;
use super::{ShmChannel, presence};
use crate::link::handshake::{Identity, Role};
use crate::link::interface::interfaces;
use crate::table::Key;
use crate::{Address, Error};

/// Connects are retried after an eighth of the time for which they have been blocked, within these.
const RETRY_INTERVAL: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(50));

/// How long connects may be blocked before the user is told.
const REPORT_AFTER: Duration = Duration::from_secs(1);

/// How far a channel's handshake has come, until the peer is sure to get the segment.
pub(super) enum Connecting {
    /// It has no socket, and must call again. So it holds no descriptor while it waits.
    Queued,
    /// Its socket is connected, and this memfd is to go with the handshake.
    Called(OwnedFd),
    /// The handshake has gone without it.
    Offered(OwnedFd),
}

/// A socket that is connected to a peer's listener.
pub(super) struct Call {
    pub(super) socket: UnixSocket,
    /// The name that it reached, which may have a wildcard address.
    pub(super) name: Address,
    /// The peer's process, if our PID namespace shows it.
    pub(super) process: Option<Process>,
}

#[derive(Default)]
pub(super) struct Connector {
    /// The keys of the channels to retry, as bits, which sort by age.
    blocked: BTreeSet<u64>,
    retry_at: Option<Instant>,
    /// Since when some connect has been blocked, without a break.
    blocked_since: Option<Instant>,
    reported: bool,
    /// Whether a memfd was refused since the latest retry began.
    too_many_in_flight: bool,
    local_ips: OnceCell<Vec<IpAddr>>,
}

impl Connector {
    /// Connects to the listener of `to`, which may be bound to a wildcard address. Returns `None` if
    /// that has to wait.
    pub(super) fn call(&self, to: Address) -> Result<Option<Call>, Error> {
        let (socket, to) = (UnixSocket::new()?, SocketAddr::from(to));
        // An offer holds two descriptors, so offers get only the lower half of them.
        if self.too_many_in_flight
            && socket.as_fd().as_raw_fd() as usize >= descriptors::limit() / 2
            && self.is_local(to.ip())
        {
            return Ok(None);
        }
        let wildcards = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        let wildcards = wildcards.into_iter().filter(|_| self.is_local(to.ip()));
        for ip in std::iter::once(to.ip()).chain(wildcards) {
            let name = SocketAddr::new(ip, to.port()).into();
            match socket.connect(name) {
                // Any user can bind any name, but only a local address is worth waiting for.
                Err(Errno::AGAIN) if self.is_local(to.ip()) => return Ok(None),
                Err(Errno::AGAIN | Errno::CONNREFUSED) => continue,
                connected => connected?,
            }
            let process = Process::of(socket.as_fd())?;
            return Ok(Some(Call { socket, name, process }));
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
    ) -> Result<(), Error> {
        if let Some(state) = channel.connecting.replace(Connecting::Queued) {
            channel.connecting = self.step(state, channel, local)?;
        }
        if channel.connecting.is_some() {
            self.retry(key, channel.peer);
        }
        Ok(())
    }

    fn step(
        &mut self,
        state: Connecting,
        channel: &ShmChannel,
        local: &Identity,
    ) -> Result<Option<Connecting>, Error> {
        let Some(socket) = &channel.presence.socket else { return Ok(Some(Connecting::Queued)) };
        let handshake = || local.handshake(channel.peer, Role::Request);
        let sent = match &state {
            Connecting::Queued => return Ok(Some(state)),
            Connecting::Called(file) => socket.send_handshake(&handshake(), file.as_fd()),
            Connecting::Offered(file) => socket.send_file(file.as_fd()),
        };
        if sent.is_ok() || presence::incarnation(&channel.segment).is_some() {
            return Ok(None);
        }
        self.too_many_in_flight |= sent == Err(Errno::TOOMANYREFS);
        let (sent, state) = match (sent, state) {
            (Err(Errno::TOOMANYREFS), Connecting::Called(file)) => {
                (socket.offer_handshake(&handshake(), file.as_fd()), Connecting::Offered(file))
            }
            unchanged => unchanged,
        };
        match sent {
            Ok(()) | Err(Errno::TOOMANYREFS) => Ok(Some(state)),
            // The peer may have evicted us for being slow. If it has closed, the next call says so.
            Err(Errno::PIPE | Errno::CONNRESET) => match socket.drain() {
                Ok(()) | Err(Error::Reset | Error::Refused) => Ok(Some(Connecting::Queued)),
                Err(refusal) => Err(refusal),
            },
            Err(errno) => Err(errno.into()),
        }
    }

    fn retry(&mut self, key: Key, peer: Address) {
        let now = Instant::now();
        let blocked = now - *self.blocked_since.get_or_insert(now);
        self.blocked.insert(key.to_bits());
        self.retry_at.get_or_insert(now + (blocked / 8).clamp(RETRY_INTERVAL.0, RETRY_INTERVAL.1));
        if blocked >= REPORT_AFTER && !mem::replace(&mut self.reported, true) {
            let cause = match self.too_many_in_flight {
                true => "this user has more descriptors in flight than RLIMIT_NOFILE (ulimit -n)",
                false => "its listen queue is full (net.core.somaxconn)",
            };
            error!("the first message to {peer} waits for that peer to poll: {cause}");
        }
    }

    /// When [`tick`](Self::tick) next has work.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.retry_at
    }

    /// Adds the blocked channels to `ready`, if their retry is due.
    pub(super) fn tick(&mut self, ready: &mut Vec<Key>) {
        if self.retry_at.is_none() {
            (self.blocked_since, self.reported, self.too_many_in_flight) = (None, false, false);
        } else if self.retry_at.take_if(|&mut at| at <= Instant::now()).is_some() {
            self.too_many_in_flight = false;
            ready.extend(mem::take(&mut self.blocked).into_iter().map(Key::from_bits));
        }
    }
}
