//! A socket with the bytes that are to leave by it, from the connect to the last of them.

use std::time::{Duration, Instant};

use rustix::net::{SendFlags, Shutdown};
use tracing::warn;

use super::outbox::Outbox;
use super::socket::{Connect, Socket};
use super::sys;
use crate::{Address, Error};

/// A connect that is under way.
struct Dial {
    timeout: Duration,
    began: Instant,
    /// When it was last seen to be pending.
    looked: Instant,
    /// Whether the callee has hung up on an earlier one.
    repeated: bool,
}

/// What became of a connect.
#[derive(PartialEq, Eq)]
pub(super) enum Dialled {
    Pending,
    Done,
    /// It is pending on another socket.
    Anew,
}

pub(super) struct Stream {
    pub(super) socket: Socket,
    pub(super) peer: Address,
    pub(super) outbox: Outbox,
    dial: Option<Dial>,
    /// The offset up to which somebody relies on the bytes' arrival.
    pub(super) needed: u64,
    /// Whether the FIN is written.
    finished: bool,
}

impl Stream {
    pub(super) fn accepted(socket: Socket, peer: Address) -> Self {
        socket.set_nagle(false);
        Self { socket, peer, outbox: Outbox::default(), dial: None, needed: 0, finished: false }
    }

    pub(super) fn connect(peer: Address, timeout: Duration) -> Result<Self, Error> {
        let now = Instant::now();
        let dial = Some(Dial { timeout, began: now, looked: now, repeated: false });
        Ok(Self { dial, ..Self::accepted(Socket::connect(peer.into())?, peer) })
    }

    pub(super) fn is_dialling(&self) -> bool {
        self.dial.is_some()
    }

    /// Looks after the connect. `retire` is shown a socket that is about to be replaced.
    pub(super) fn dial(&mut self, retire: impl FnOnce(&Socket)) -> Result<Dialled, Error> {
        let Some(dial) = &mut self.dial else { return Ok(Dialled::Done) };
        let now = Instant::now();
        let attentive = now - dial.looked < dial.timeout / 2;
        match self.socket.connected()? {
            Connect::Pending if now - dial.began >= dial.timeout => return Err(Error::TimedOut),
            Connect::Pending => {
                dial.looked = now;
                return Ok(Dialled::Pending);
            }
            Connect::Done if attentive => {
                self.dial = None;
                return Ok(Dialled::Done);
            }
            Connect::Dropped if attentive && dial.repeated => return Err(Error::Refused),
            // A callee drops those who do not greet, and we were busy elsewhere. Nothing is sent
            // yet, so nothing is lost by calling again.
            state => dial.repeated = state == Connect::Dropped,
        }
        (dial.began, dial.looked) = (now, now);
        let socket = Socket::connect(self.peer.into())?;
        socket.set_nagle(false);
        retire(&std::mem::replace(&mut self.socket, socket));
        Ok(Dialled::Anew)
    }

    /// Sends what is spilled, with the FIN behind it.
    pub(super) fn finish(&mut self) {
        // The FIN pushes the bytes, and shares their packet.
        if !self.is_dialling() && !self.finished && self.outbox.flush(&self.socket, SendFlags::MORE)
        {
            self.socket.shut(Shutdown::Write);
            self.finished = true;
        }
    }

    /// The needed bytes that a close would put at risk. Once the socket is closed, anything from
    /// the peer resets it, and the kernel then neither sends nor resends.
    pub(super) fn at_risk(&self) -> u64 {
        let behind = |until_acknowledged| {
            let queued = sys::outstanding(&self.socket, until_acknowledged);
            let safe = (self.outbox.sent + u64::from(self.finished)).saturating_sub(queued);
            self.needed.saturating_sub(safe)
        };
        match self.needed {
            0 => 0,
            needed if self.is_dialling() => needed,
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
            warn!("giving up on {bytes} unsent bytes for {}: {why}", self.peer);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use rustix::event::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn hang_ups_refuse_only_a_caller_that_was_there_to_greet() {
        let timeout = Duration::from_secs(60);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream = Stream::connect(listener.local_addr().unwrap().into(), timeout).unwrap();
        let mut dropped_while_away = |away| {
            drop(listener.accept().unwrap());
            poll(&mut [PollFd::new(&stream.socket, PollFlags::RDHUP)], None).unwrap();
            stream.dial.as_mut().unwrap().looked -= away;
            stream.dial(|_| {})
        };
        assert!((0..3).all(|_| dropped_while_away(timeout) == Ok(Dialled::Anew)));
        assert!(dropped_while_away(Duration::ZERO) == Err(Error::Refused));
    }
}
