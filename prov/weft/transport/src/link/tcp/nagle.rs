//! Coalescing in the kernel, so that a burst shares packets and a lone message waits for nothing.
//!
//! A second message with no poll between turns Nagle's algorithm on, and the next poll turns it
//! off. If the sender never polls again, what is held goes with the next ACK, which a receiver
//! sends as soon as it has nothing else to do.

use std::time::{Duration, Instant};

use super::socket::Socket;

/// How long a receiver waits for a frame of its own to carry the ACK.
const ACK_DELAY: Duration = Duration::from_micros(20);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Burst {
    #[default]
    None,
    Begun,
    Coalescing,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Ack {
    #[default]
    Sent,
    Owed,
    Due(Instant),
}

#[derive(Default)]
pub(super) struct Nagle {
    burst: Burst,
    ack: Ack,
}

impl Nagle {
    /// A message is about to be written.
    pub(super) fn message(&mut self, socket: &Socket) {
        match self.burst {
            // It goes at once, and carries the ACK.
            Burst::None => (self.burst, self.ack) = (Burst::Begun, Ack::Sent),
            Burst::Begun => {
                socket.set_nagle(true);
                self.burst = Burst::Coalescing;
            }
            Burst::Coalescing => {}
        }
    }

    /// The burst is over.
    pub(super) fn push(&mut self, socket: &Socket) {
        if std::mem::take(&mut self.burst) == Burst::Coalescing {
            socket.set_nagle(false);
        }
    }

    pub(super) fn received(&mut self) {
        self.ack = Ack::Owed;
    }

    /// A poll has found nothing.
    pub(super) fn idle(&mut self, socket: &Socket) {
        match self.ack {
            Ack::Owed => self.ack = Ack::Due(Instant::now() + ACK_DELAY),
            Ack::Due(at) if at <= Instant::now() => self.acknowledge(socket),
            _ => {}
        }
    }

    pub(super) fn acknowledge(&mut self, socket: &Socket) {
        if std::mem::take(&mut self.ack) != Ack::Sent {
            socket.acknowledge();
        }
    }
}
