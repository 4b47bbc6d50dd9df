//! A TCP connection's sending side, from the handshake to the FIN. It outlives its channel if it
//! has to linger.

use rustix::net::{SendFlags, Shutdown};
use tracing::error;

use super::send_queue::SendQueue;
use super::socket::TcpSocket;
use super::sys;
use super::window::Window;
use crate::Address;

pub(super) struct ByteStream {
    pub(super) socket: TcpSocket,
    pub(super) peer: Address,
    pub(super) send_queue: SendQueue,
    pub(super) window: Window,
    /// The stream offset up to which a close must flush, because operations rely on those bytes.
    /// They are all within the window.
    flush_to: u64,
    /// The same without the link's own frames at the end, whose loss loses nothing of the program's.
    report_to: u64,
    fin_sent: bool,
}

impl ByteStream {
    pub(super) fn new(socket: TcpSocket, peer: Address) -> Self {
        let (send_queue, window) = (SendQueue::default(), Window::new());
        Self { socket, peer, send_queue, window, flush_to: 0, report_to: 0, fin_sent: false }
    }

    /// Sends what is queued.
    pub(super) fn flush(&mut self) {
        self.send_queue.flush(&self.socket, SendFlags::empty());
    }

    /// Returns whether the window has moved.
    pub(super) fn refresh_window(&mut self) -> bool {
        self.window.refresh(&self.socket, self.send_queue.sent)
    }

    /// Whether `len` more bytes are within the window.
    pub(super) fn admits(&mut self, len: usize) -> bool {
        let end = self.send_queue.offset() + len as u64;
        self.window.admits(end) || self.refresh_window() && self.window.admits(end)
    }

    /// Whether the bytes before `offset` will arrive with no help from either program.
    pub(super) fn is_safe(&mut self, offset: u64) -> bool {
        let len = self.send_queue.offset();
        offset <= self.send_queue.sent
            && (self.window.covers(offset, len)
                || self.refresh_window() && self.window.covers(offset, len))
    }

    /// Has a close wait for the bytes before `offset`.
    pub(super) fn commit(&mut self, offset: u64) {
        self.report_to = self.report_to.max(offset);
        self.commit_control(offset);
    }

    /// The same for a cursor or another control frame.
    pub(super) fn commit_control(&mut self, offset: u64) {
        self.flush_to = self.flush_to.max(offset);
    }

    /// Call this before a write that the window [does not admit](Self::admits). If need be, it ends
    /// the last segment with `filler`, so that no committed byte shares one with that write.
    pub(super) fn protect_committed(&mut self, filler: &[u8]) {
        if self.window.would_hold_back(self.flush_to, self.send_queue.offset()) {
            self.send_queue.push(filler);
            self.send_queue.flush(&self.socket, SendFlags::EOR);
        }
    }

    /// Sends what is queued, and then the FIN.
    pub(super) fn finish(&mut self) {
        // With `MORE`, the last bytes share a packet with the FIN.
        if !self.fin_sent && self.send_queue.flush(&self.socket, SendFlags::MORE) {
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
            _ => match behind(true) {
                1.. if self.socket.is_local() => behind(false),
                bytes => bytes,
            },
        }
    }

    /// Closes the socket, and logs what may be lost by that.
    pub(super) fn abandon(self, why: &str) {
        let bytes = self.at_risk().saturating_sub(self.flush_to - self.report_to);
        if bytes > 0 {
            error!(
                "giving up on {bytes} unsent bytes for {}: {why}; if the peer is alive, check the network, or raise FI_WEFT_TIMEOUT",
                self.peer
            );
        }
    }
}
