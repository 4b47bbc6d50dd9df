//! What a channel accepts, and when its sends complete.
//!
//! A frame on which a completion waits is written at once, and its token completes when it is
//! [safe](super::super::window). Any other that must arrive is refused unless it is safe at once.
//!
//! A token is the stream offset of its frame's end, shifted left by one. The low bit says whether
//! the peer must have consumed that much.

use std::mem;

use zerocopy::IntoBytes;

use super::TcpChannel;
use crate::link::api::{CompletionToken, Full, Header, LinkFlags};
use crate::link::tcp::frame::cursor;
use crate::{Level, SendBuffer};

/// The bounds of a streamed payload. It is sized to the socket's room, so that little has to be
/// copied.
pub(super) const CHUNK: (usize, usize) = (16 << 10, 1 << 20);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Wait {
    #[default]
    None,
    /// A write or a token waits for the connect, the window or a cursor.
    Pending,
    /// One of those has moved since, so the channel must not park before it is tried again.
    News,
}

/// What the protocols wait for.
#[derive(Default)]
pub(super) struct Writer {
    /// Whether the send buffer has held up a write or a token since the poller last reported.
    pub(super) blocked: bool,
    wait: Wait,
    /// The end of our latest request for the peer's cursor.
    asked: u64,
}

impl Writer {
    pub(super) fn is_waiting(&self) -> bool {
        self.wait != Wait::None
    }

    pub(super) fn notify(&mut self) {
        if self.is_waiting() {
            self.wait = Wait::News;
        }
    }

    pub(super) fn take_news(&mut self) -> bool {
        let has_news = self.wait == Wait::News;
        self.see_news();
        has_news
    }

    fn see_news(&mut self) {
        if self.wait == Wait::News {
            self.wait = Wait::None;
        }
    }
}

impl TcpChannel {
    pub(super) fn write_frame<B: SendBuffer + ?Sized>(
        &mut self,
        mut header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<CompletionToken>, Full> {
        let wants_cursor = level > Level::Inject;
        if wants_cursor {
            header = header.with(LinkFlags::ACK_REQUEST);
        }
        let is_admitted = self.make_room(&header)?;
        let may_wait = payload.has_more() && header.has(LinkFlags::AWAITED);
        if !(may_wait && self.stream.send_queue.hold(&header, payload)) {
            if !header.has(LinkFlags::NO_DELAY) {
                self.nagle.message(&self.stream.socket);
            }
            let written = self.stream.send_queue.write(&self.stream.socket, &header, payload);
            written.inspect_err(|Full| self.writer.blocked = true)?;
        }
        self.readiness.mark_hot();

        let offset = self.stream.send_queue.offset();
        self.parser.expects_stream |= header.has(LinkFlags::SOLICITS_STREAM);
        if header.has(LinkFlags::MESSAGE | LinkFlags::ACTIVE_MESSAGE) {
            self.last_message = offset;
        }
        if is_admitted && !header.has(LinkFlags::EXPENDABLE) {
            if header.has(LinkFlags::CONTROL) {
                self.stream.commit_control(offset);
            } else {
                self.stream.commit(offset);
            }
        }
        // Queued bytes leave only if we are polled again, so their send must not complete yet.
        let pending = wants_cursor || !is_admitted || self.stream.send_queue.unsent_len() > 0;
        Ok(pending.then_some(CompletionToken(offset << 1 | u64::from(wants_cursor))))
    }

    /// Fails if the frame must not be written now. Returns whether it is within the window.
    fn make_room(&mut self, header: &Header) -> Result<bool, Full> {
        if self.dial.is_some() {
            self.flush();
        }
        self.writer.see_news();
        if self.dial.is_some() || self.end.is_some() {
            self.writer.wait = Wait::Pending;
            return Err(Full);
        }
        let len = Header::SIZE + header.len();
        let is_admitted = self.stream.admits(len);
        if header.has(LinkFlags::EXPENDABLE | LinkFlags::AWAITED) {
            if !is_admitted {
                self.stream.protect_committed(cursor(self.parser.offset).as_bytes());
            }
        } else if !is_admitted {
            self.await_window();
            return Err(Full);
        } else if !self.stream.send_queue.takes_whole(&self.stream.socket, len) {
            self.writer.blocked = true;
            return Err(Full);
        }
        Ok(is_admitted)
    }

    pub(super) fn test_token(&mut self, CompletionToken(bits): CompletionToken) -> bool {
        let (offset, wants_cursor) = (bits >> 1, bits & 1 == 1);
        self.writer.see_news();
        if wants_cursor {
            let is_consumed = offset <= self.stream.window.consumed();
            if !is_consumed {
                self.writer.wait = Wait::Pending;
            }
            return is_consumed;
        }
        let is_safe = self.stream.is_safe(offset);
        if is_safe {
            self.stream.commit(offset);
        } else if offset <= self.stream.send_queue.sent {
            self.await_window();
        } else {
            self.writer.blocked = true;
        }
        is_safe
    }

    /// No event tells that the window has opened, and the peer's kernel may not even say so. The
    /// peer's cursor does both, so one request for it is kept under way.
    fn await_window(&mut self) {
        self.writer.wait = Wait::Pending;
        if self.writer.asked <= self.stream.window.consumed() && self.end.is_none() {
            let request = cursor(self.parser.offset).with(LinkFlags::ACK_REQUEST);
            self.stream.send_queue.push(request.as_bytes());
            self.writer.asked = self.stream.send_queue.offset();
            self.stream.flush();
        }
    }

    /// Queues the cursor, if the peer waits for it.
    pub(super) fn queue_cursor(&mut self) {
        if mem::take(&mut self.parser.owes_cursor) {
            let is_admitted = self.stream.admits(Header::SIZE);
            self.stream.send_queue.push(cursor(self.parser.offset).as_bytes());
            if is_admitted {
                self.stream.commit_control(self.stream.send_queue.offset());
            }
        }
    }
}
