//! A connect that is under way.
//!
//! A connection stands once the peer's kernel has acknowledged our handshake. The end of `connect`
//! proves less: a listener whose queue has filled since its SYN-ACK ignores all that follows. Until
//! then no frame is written, so starting again on a new socket loses nothing.

use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::SendFlags;
use tracing::error;
use zerocopy::IntoBytes;

use super::socket::{SocketState, TcpSocket};
use super::sys;
use crate::link::handshake::Handshake;
use crate::link::sys::sleep_until;
use crate::{Address, Error};

/// What a second connect may take beyond two of the first one's round trips.
const JITTER: Duration = Duration::from_millis(20);

/// The bounds of a sleep while the handshake is unacknowledged.
const NAP: (Duration, Duration) = (Duration::from_millis(1), Duration::from_secs(1));

/// The result of [`Dial::poll`].
pub(super) enum Step {
    Pending,
    Done,
    /// It is pending again, on this socket.
    Restarted(TcpSocket),
}

pub(super) struct Dial {
    from: Option<IpAddr>,
    to: Address,
    handshake: Handshake,
    /// When the handshake was written to the present socket.
    greeted: Option<Instant>,
    timeout: Duration,
    last_poll: Instant,
    /// When the next half of the timeout is over.
    alarm: Instant,
    /// A listener with a full queue drops a connect in silence, like a dead host. But a live host
    /// refuses a connect to port 0, so the second half of the timeout tries that too.
    host_probe: Option<TcpSocket>,
    /// Whether the peer has hung up on an earlier attempt.
    retried: bool,
    /// Whether the log has told of a listener that takes no connection.
    reported: bool,
}

impl Dial {
    pub(super) fn start(
        from: Option<IpAddr>,
        to: Address,
        handshake: Handshake,
        timeout: Duration,
    ) -> Result<(Self, TcpSocket), Error> {
        let (socket, now) = (TcpSocket::connect(from, to.into())?, Instant::now());
        let (greeted, host_probe, retried, reported) = Default::default();
        let (last_poll, alarm) = (now, now + timeout / 2);
        let dial = Self {
            from,
            to,
            handshake,
            greeted,
            timeout,
            last_poll,
            alarm,
            host_probe,
            retried,
            reported,
        };
        Ok((dial, socket))
    }

    /// Whether the peer may have our handshake, and so take us for connected.
    pub(super) fn has_greeted(&self) -> bool {
        self.greeted.is_some()
    }

    /// How long a sleep may be, if the next step is an ACK, which no event signals.
    pub(super) fn nap(&self) -> Option<Duration> {
        Some(self.greeted?.elapsed().clamp(NAP.0, NAP.1))
    }

    pub(super) fn poll(&mut self, socket: &TcpSocket) -> Result<Step, Error> {
        let now = Instant::now();
        let was_away = now - mem::replace(&mut self.last_poll, now) >= self.timeout / 2;
        let state = socket.state()?;
        if state == SocketState::Connected {
            self.greet(socket);
        }
        if self.has_greeted() && sys::outstanding(socket, true) == 0 {
            return Ok(Step::Done);
        }
        if state == SocketState::HungUp {
            // A listener drops a connection whose handshake is late, as ours is if we were away.
            if mem::replace(&mut self.retried, true) && !was_away {
                return Err(Error::Refused);
            }
            return self.restart_after(socket).map(Step::Restarted);
        }
        if now < self.alarm {
            return Ok(Step::Pending);
        }
        self.alarm = now + self.timeout / 2;
        match self.host_probe.take().map(|probe| probe.state()) {
            None => self.probe_host(),
            Some(Err(Error::Refused)) => self.keep_trying(),
            Some(_) => Err(Error::TimedOut),
        }
    }

    fn greet(&mut self, socket: &TcpSocket) {
        // An empty send buffer takes all of it. A failure shows as a hang-up at the next poll.
        let bytes = self.handshake.as_bytes();
        if !self.has_greeted() && socket.send(bytes, SendFlags::empty()) == Ok(bytes.len()) {
            self.greeted = Some(Instant::now());
        }
    }

    /// If our polls are further apart than the listener waits, each new handshake would be late too.
    /// So this waits for the connect, whose round trip `old` has measured.
    fn restart_after(&mut self, old: &TcpSocket) -> Result<TcpSocket, Error> {
        let socket = self.restart()?;
        let limit = Instant::now() + 2 * sys::round_trip(old) + JITTER;
        sleep_until(&mut [PollFd::new(&socket, PollFlags::OUT)], limit);
        if socket.state()? == SocketState::Connected {
            self.greet(&socket);
        }
        Ok(socket)
    }

    fn restart(&mut self) -> Result<TcpSocket, Error> {
        (self.greeted, self.host_probe) = (None, None);
        self.alarm = Instant::now() + self.timeout / 2;
        TcpSocket::connect(self.from, self.to.into())
    }

    fn probe_host(&mut self) -> Result<Step, Error> {
        let host = SocketAddr::new(SocketAddr::from(self.to).ip(), 0);
        self.host_probe = Some(TcpSocket::connect(self.from, host)?);
        Ok(Step::Pending)
    }

    fn keep_trying(&mut self) -> Result<Step, Error> {
        if !mem::replace(&mut self.reported, true) {
            error!(
                "still trying to reach {}: its host answers, but takes no connection there; if the peer is busy, raise net.core.somaxconn, and else check that the firewall lets FI_WEFT_PORTS through",
                self.to
            );
        }
        // A new socket ends the kernel's back-off. But a handshake that is written may yet arrive,
        // and its channel must not then look lost.
        if self.has_greeted() { Ok(Step::Pending) } else { self.restart().map(Step::Restarted) }
    }
}
