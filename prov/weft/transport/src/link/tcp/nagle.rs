//! Coalescing in the kernel: a burst should share packets, but a lone message must not wait.
//!
//! A second message with no poll in between turns Nagle's algorithm on, and the next poll turns it
//! off. If the sender never polls again, the next ACK releases what its kernel holds. So a receiver
//! sends its ACK as soon as it is idle, without the kernel's delay.

use std::time::{Duration, Instant};

use super::socket::TcpSocket;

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
    /// Call this before writing a frame that may be coalesced.
    pub(super) fn message(&mut self, socket: &TcpSocket) {
        match self.burst {
            // The first frame leaves at once, and carries the ACK.
            Burst::None => (self.burst, self.ack) = (Burst::Begun, Ack::Sent),
            Burst::Begun => {
                socket.set_nagle(true);
                self.burst = Burst::Coalescing;
            }
            Burst::Coalescing => {}
        }
    }

    /// Ends the burst, and sends what the kernel holds.
    pub(super) fn push(&mut self, socket: &TcpSocket) {
        if std::mem::take(&mut self.burst) == Burst::Coalescing {
            socket.set_nagle(false);
        }
    }

    pub(super) fn received(&mut self) {
        self.ack = Ack::Owed;
    }

    /// Call this when a poll has found nothing. It sends the ACK once that is due.
    pub(super) fn idle(&mut self, socket: &TcpSocket) {
        match self.ack {
            Ack::Owed => self.ack = Ack::Due(Instant::now() + ACK_DELAY),
            Ack::Due(at) if at <= Instant::now() => self.acknowledge(socket),
            _ => {}
        }
    }

    pub(super) fn acknowledge(&mut self, socket: &TcpSocket) {
        if std::mem::take(&mut self.ack) != Ack::Sent {
            socket.acknowledge();
        }
    }
}
