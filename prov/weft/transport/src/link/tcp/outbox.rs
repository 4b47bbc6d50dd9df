//! The bytes that leave. What the socket does not take of a frame is spilled, and goes first.

use std::io::IoSlice;

use rustix::net::SendFlags;
use zerocopy::IntoBytes;

use super::socket::Socket;
use crate::buffer::gather;
use crate::link::api::{Full, Header};
use crate::{Error, SendBuffer};

/// Up to this length, a copy costs less than a second run.
const SHORT: usize = 1024;

/// The most runs of a frame that are sent in place.
const RUNS: usize = 8;

#[derive(Default)]
pub(super) struct Outbox {
    spill: Vec<u8>,
    /// The part of the spill that has gone.
    gone: usize,
    /// The offset in the stream up to which the socket has taken it.
    pub(super) sent: u64,
    /// Why the socket takes no more. What has arrived on it can still be read.
    pub(super) failure: Option<Error>,
}

impl Outbox {
    pub(super) fn spilled(&self) -> usize {
        self.spill.len() - self.gone
    }

    /// The offset in the stream of the next byte to be written.
    pub(super) fn offset(&self) -> u64 {
        self.sent + self.spilled() as u64
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.spill.extend_from_slice(bytes);
    }

    /// Spills a frame, but for its first `sent` bytes.
    pub(super) fn push_frame<B: SendBuffer + ?Sized>(
        &mut self,
        header: &Header,
        payload: &B,
        sent: usize,
    ) {
        let mut push =
            |at: usize, run: &[u8]| self.push(&run[sent.saturating_sub(at).min(run.len())..]);
        push(0, header.as_bytes());
        gather(payload, |at, run| push(Header::SIZE + at, run));
    }

    /// Returns whether the spill is empty now.
    pub(super) fn flush(&mut self, socket: &Socket, flags: SendFlags) -> bool {
        if self.spilled() > 0 && self.failure.is_none() {
            let result = socket.send(&self.spill[self.gone..], flags);
            self.gone += self.count(result);
            if self.spilled() == 0 {
                self.clear();
            }
        }
        self.spilled() == 0
    }

    /// Takes a frame if the socket takes any of it.
    pub(super) fn write<B: SendBuffer + ?Sized>(
        &mut self,
        socket: &Socket,
        header: &Header,
        payload: &B,
    ) -> Result<(), Full> {
        if !self.flush(socket, SendFlags::empty()) || self.failure.is_some() {
            return Err(Full);
        }
        if payload.size() <= SHORT {
            self.push_frame(header, payload, 0);
            if self.flush(socket, SendFlags::empty()) || self.gone > 0 {
                return Ok(());
            }
            self.clear();
            return Err(Full);
        }
        let (mut runs, mut count, mut offset) = ([IoSlice::new(header.as_bytes()); RUNS], 1, 0);
        while count < RUNS && offset < payload.size() {
            runs[count] = IoSlice::new(payload.run(offset));
            (offset, count) = (offset + runs[count].len(), count + 1);
        }
        match self.count(socket.send_vectored(&runs[..count])) {
            0 => return Err(Full),
            sent if sent < Header::SIZE + payload.size() => self.push_frame(header, payload, sent),
            _ => {}
        }
        Ok(())
    }

    fn count(&mut self, result: Result<usize, Error>) -> usize {
        let sent = result.inspect_err(|&error| self.failure = Some(error)).unwrap_or(0);
        self.sent += sent as u64;
        sent
    }

    fn clear(&mut self) {
        self.spill.clear();
        self.spill.shrink_to(2 * SHORT);
        self.gone = 0;
    }
}
