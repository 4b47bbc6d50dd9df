//! A TCP connection's sending side, from the connect to the FIN. It outlives its channel if it has
//! to linger.

use std::time::{Duration, Instant};

use rustix::net::{SendFlags, Shutdown};
use tracing::error;

use super::send_queue::SendQueue;
use super::socket::{SocketState, TcpSocket};
use super::sys;
use crate::{Address, Error};

/// A connect that is under way.
struct ConnectAttempt {
    timeout: Duration,
    began: Instant,
    /// When it was last seen to be pending.
    last_checked: Instant,
    /// Whether the peer has hung up on an earlier attempt.
    retried: bool,
}

/// The result of [`ByteStream::poll_connect`].
#[derive(PartialEq, Eq)]
pub(super) enum ConnectStatus {
    Pending,
    Done,
    /// It is pending again, on a new socket.
    Restarted,
}

pub(super) struct ByteStream {
    pub(super) socket: TcpSocket,
    pub(super) peer: Address,
    pub(super) send_queue: SendQueue,
    attempt: Option<ConnectAttempt>,
    /// The stream offset up to which a close must flush, because operations rely on those bytes.
    pub(super) flush_to: u64,
    fin_sent: bool,
}

impl ByteStream {
    pub(super) fn accepted(socket: TcpSocket, peer: Address) -> Self {
        socket.set_nagle(false);
        Self {
            socket,
            peer,
            send_queue: SendQueue::default(),
            attempt: None,
            flush_to: 0,
            fin_sent: false,
        }
    }

    pub(super) fn connect(peer: Address, timeout: Duration) -> Result<Self, Error> {
        let now = Instant::now();
        let attempt =
            Some(ConnectAttempt { timeout, began: now, last_checked: now, retried: false });
        Ok(Self { attempt, ..Self::accepted(TcpSocket::connect(peer.into())?, peer) })
    }

    pub(super) fn is_connecting(&self) -> bool {
        self.attempt.is_some()
    }

    /// Progresses the connect. `on_replace` is given a socket that is about to be closed for a new
    /// one.
    pub(super) fn poll_connect(
        &mut self,
        on_replace: impl FnOnce(&TcpSocket),
    ) -> Result<ConnectStatus, Error> {
        let Some(attempt) = &mut self.attempt else { return Ok(ConnectStatus::Done) };
        let now = Instant::now();
        let checked_recently = now - attempt.last_checked < attempt.timeout / 2;
        match self.socket.state()? {
            SocketState::Pending if now - attempt.began >= attempt.timeout => {
                return Err(Error::TimedOut);
            }
            SocketState::Pending => {
                attempt.last_checked = now;
                return Ok(ConnectStatus::Pending);
            }
            SocketState::Connected if checked_recently => {
                self.attempt = None;
                return Ok(ConnectStatus::Done);
            }
            SocketState::HungUp if checked_recently && attempt.retried => {
                return Err(Error::Refused);
            }
            // A listener drops a connection whose handshake is late, as ours may be if we were not
            // polled. Nothing has been sent yet, so connecting again loses nothing.
            state => attempt.retried = state == SocketState::HungUp,
        }
        (attempt.began, attempt.last_checked) = (now, now);
        let socket = TcpSocket::connect(self.peer.into())?;
        socket.set_nagle(false);
        on_replace(&std::mem::replace(&mut self.socket, socket));
        Ok(ConnectStatus::Restarted)
    }

    /// Sends what is queued, and then the FIN.
    pub(super) fn finish(&mut self) {
        // With `MORE`, the last bytes share a packet with the FIN.
        if !self.is_connecting()
            && !self.fin_sent
            && self.send_queue.flush(&self.socket, SendFlags::MORE)
        {
            self.socket.shutdown(Shutdown::Write);
            self.fin_sent = true;
        }
    }

    /// How many bytes before `flush_to` a close could lose. Over a network they are safe once
    /// acknowledged. Within a host no packet is lost, so once transmitted.
    pub(super) fn at_risk(&self) -> u64 {
        let behind = |until_acknowledged| {
            let queued = sys::outstanding(&self.socket, until_acknowledged);
            let safe = (self.send_queue.sent + u64::from(self.fin_sent)).saturating_sub(queued);
            self.flush_to.saturating_sub(safe)
        };
        match self.flush_to {
            0 => 0,
            flush_to if self.is_connecting() => flush_to,
            _ => match behind(true) {
                1.. if self.socket.is_local() => behind(false),
                bytes => bytes,
            },
        }
    }

    /// Closes the socket, and logs what may be lost by that.
    pub(super) fn abandon(self, why: &str) {
        let bytes = self.at_risk();
        if bytes > 0 {
            error!(
                "giving up on {bytes} unsent bytes for {}: {why}; if the peer is alive, check the network, or raise FI_WEFT_TIMEOUT",
                self.peer
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use rustix::event::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn a_hang_up_is_a_refusal_only_if_the_handshake_was_not_late() {
        let timeout = Duration::from_secs(60);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream =
            ByteStream::connect(listener.local_addr().unwrap().into(), timeout).unwrap();
        let mut dropped_while_away = |away| {
            drop(listener.accept().unwrap());
            poll(&mut [PollFd::new(&stream.socket, PollFlags::RDHUP)], None).unwrap();
            stream.attempt.as_mut().unwrap().last_checked -= away;
            stream.poll_connect(|_| {})
        };
        assert!((0..3).all(|_| dropped_while_away(timeout) == Ok(ConnectStatus::Restarted)));
        assert!(dropped_while_away(Duration::ZERO) == Err(Error::Refused));
    }
}
