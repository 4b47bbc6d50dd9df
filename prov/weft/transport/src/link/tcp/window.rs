//! How much of a stream is sure to arrive with no help from either program.
//!
//! Bytes for which the peer's kernel has no room leave only when its program reads, and are lost if
//! it first writes to our closed socket. So a send completes, and an inject is accepted, only within
//! the peer's window. The kernel is asked only when what is known of that is used up.

use super::socket::TcpSocket;
use super::sys;

/// What any kernel holds beyond what its program has read. It is all that is known before Linux 5.4,
/// which does not tell the window, and it lets through any frame that needs to be admitted.
const FLOOR: u64 = 32 << 10;

/// The end of the window is kept for the last cursors and the disconnect message.
const RESERVE: u64 = 128;

/// All fields but `segment` are stream offsets.
pub(super) struct Window {
    /// The peer's latest cursor: its program has consumed this much.
    consumed: u64,
    /// Its kernel has this much.
    acknowledged: u64,
    /// Its kernel has room for this much.
    end: u64,
    /// Ours has transmitted this much.
    transmitted: u64,
    /// The maximum segment size.
    segment: u64,
}

impl Window {
    pub(super) fn new() -> Self {
        Self { consumed: 0, acknowledged: 0, end: FLOOR, transmitted: 0, segment: 0 }
    }

    pub(super) fn consumed(&self) -> u64 {
        self.consumed
    }

    pub(super) fn on_cursor(&mut self, consumed: u64) {
        self.consumed = consumed;
        self.acknowledged = self.acknowledged.max(consumed);
        self.end = self.end.max(consumed + FLOOR);
    }

    /// Asks the kernel, whose socket has taken `sent` bytes. Returns whether the window has moved.
    pub(super) fn refresh(&mut self, socket: &TcpSocket, sent: u64) -> bool {
        let (now, before) = (sys::sending(socket), (self.acknowledged, self.end));
        self.acknowledged = self.acknowledged.max(now.acknowledged);
        self.end = self.end.max(now.acknowledged + now.window);
        (self.transmitted, self.segment) = (sent.saturating_sub(now.untransmitted), now.segment);
        (self.acknowledged, self.end) != before
    }

    /// Whether the stream may grow to `offset`.
    pub(super) fn admits(&self, offset: u64) -> bool {
        offset + RESERVE <= self.end
    }

    /// Whether the bytes before `offset` will arrive promptly, of a stream that is `len` long. A
    /// segment that crosses the window's end is held back whole, until a timer of 200 ms.
    pub(super) fn covers(&self, offset: u64, len: u64) -> bool {
        offset <= self.acknowledged || self.admits(len.min(offset + self.segment))
    }

    /// Whether bytes before `offset` would be held back in that way, if a stream that is `len` long
    /// now grew past the window's end. Call it just after a refresh.
    pub(super) fn would_hold_back(&self, offset: u64, len: u64) -> bool {
        self.transmitted < offset && len + RESERVE / 2 <= self.end
    }
}
