//! Parses the incoming byte stream into frames. It does no I/O.

use zerocopy::FromBytes;

use super::frame::{MAX_UNSTREAMED, parse_cursor};
use crate::link::api::{Header, LinkFlags, Violation};

/// The buffer is allocated at its largest, but its used part grows only when a read fills it. A
/// quiet peer so keeps few pages resident.
const SMALLEST: usize = 512;
const LARGEST: usize = 64 << 10;

#[derive(Debug)]
pub(super) enum Item {
    /// Its length is that of the payload still unread.
    Frame(Header),
    Cursor(u64),
}

#[derive(Default)]
pub(super) struct FrameParser {
    buffer: Vec<u8>,
    /// The bytes in `start..end` are unread.
    start: usize,
    end: usize,
    /// The stream offset of `start`.
    pub(super) offset: u64,
    /// The frame that is being read.
    current: Option<Header>,
    /// The unread bytes of its payload. With no current frame, they are to be skipped.
    left: usize,
    /// Whether any read of its payload was tried.
    begun: bool,
    /// Whether a consumed frame has asked for the cursor.
    pub(super) owes_cursor: bool,
    /// Whether a streamed frame is likely next. Its payload should go from the socket straight to
    /// its destination, so the next fill reads little more than a header.
    pub(super) expects_stream: bool,
    /// Whether the last read filled the buffer, which therefore grows.
    filled: bool,
}

impl FrameParser {
    pub(super) fn unread(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    pub(super) fn skip(&mut self, len: usize) {
        self.start += len;
        self.offset += len as u64;
    }

    /// Reads more into the buffer with `recv`. Returns the number of bytes, and whether the read
    /// came short, which means that the socket is drained.
    pub(super) fn fill<E>(
        &mut self,
        recv: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<(usize, bool), E> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if std::mem::take(&mut self.filled) || self.end == self.buffer.len() {
            self.buffer.reserve_exact(LARGEST - self.buffer.len());
            self.buffer.resize((4 * self.buffer.len()).clamp(SMALLEST, LARGEST), 0);
        }
        let header_only = self.expects_stream && self.end < Header::SIZE;
        let limit = if header_only { SMALLEST } else { self.buffer.len() };
        let len = recv(&mut self.buffer[self.end..limit])?;
        self.end += len;
        self.filled = !header_only && self.end == limit;
        Ok((len, self.end < limit))
    }

    /// The next item, if enough of it is here. A frame stays until it is consumed.
    pub(super) fn peek(&mut self) -> Result<Option<Item>, Violation> {
        if self.current.is_none() {
            self.skip_payload();
            let Ok((header, payload)) = Header::read_from_prefix(self.unread()) else {
                return Ok(None);
            };
            if let Some(offset) = parse_cursor(&header) {
                self.skip(Header::SIZE);
                self.owes_cursor |= header.has(LinkFlags::ACK_REQUEST);
                return Ok(Some(Item::Cursor(offset)));
            }
            let whole = if header.has(LinkFlags::STREAM) { 0 } else { header.len() };
            if whole > MAX_UNSTREAMED {
                return Err(Violation("it sent a frame of an impossible length"));
            }
            let short = payload.len() < whole;
            self.expects_stream = header.has(LinkFlags::STREAM);
            if short {
                return Ok(None);
            }
            self.skip(Header::SIZE);
            (self.current, self.left, self.begun) = (Some(header), header.len(), false);
        }
        // A streamed frame with no new bytes is hidden, or a dead connection would look busy.
        let stalled = self.begun && self.left > 0 && self.unread().is_empty();
        let current = self.current.filter(|_| !stalled);
        Ok(current.map(|header| Item::Frame(header.with_len(self.left))))
    }

    /// Copies out the next bytes of the payload: from the buffer, and then with `recv`, straight
    /// into place.
    pub(super) fn read(&mut self, into: &mut [u8], recv: impl FnOnce(&mut [u8]) -> usize) -> usize {
        let wanted = into.len().min(self.left);
        let (buffered, rest) = into[..wanted].split_at_mut(wanted.min(self.end - self.start));
        buffered.copy_from_slice(&self.unread()[..buffered.len()]);
        self.skip(buffered.len());
        let direct = if rest.is_empty() { 0 } else { recv(rest) };
        self.offset += direct as u64;
        self.left -= buffered.len() + direct;
        self.begun = true;
        buffered.len() + direct
    }

    pub(super) fn consume(&mut self) {
        self.owes_cursor |=
            self.current.take().is_some_and(|header| header.has(LinkFlags::ACK_REQUEST));
        // The cursor must pass the whole frame, even if the rest of it is yet to be skipped.
        self.offset += self.left as u64;
        self.skip_payload();
    }

    fn skip_payload(&mut self) {
        let len = self.left.min(self.end - self.start);
        self.start += len;
        self.left -= len;
    }
}

#[cfg(test)]
mod tests;
