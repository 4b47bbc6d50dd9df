//! Writes frames to a socket. A frame is accepted whole, so whatever the socket does not take of it
//! is copied, and sent before anything else.

use std::io::IoSlice;

use rustix::net::SendFlags;
use zerocopy::IntoBytes;

use super::socket::TcpSocket;
use super::sys;
use crate::buffer::gather;
use crate::link::api::{Full, Header};
use crate::{Error, SendBuffer};

/// Up to this length, copying the payload behind its header costs less than a second iovec.
const SHORT: usize = 1024;

/// The longest payload that is copied to share a system call, and the most bytes that so wait.
const MAX_HELD: (usize, usize) = (4 << 10, 64 << 10);

/// The most iovecs in one `sendmsg`. The rest of such a frame is copied.
const RUNS: usize = 8;

/// The most of the send buffer that `len` bytes take, with the kernel's overhead.
fn footprint(len: usize) -> usize {
    len + len / 8 + 2048
}

#[derive(Default)]
pub(super) struct SendQueue {
    unsent: Vec<u8>,
    /// The bytes at the start of `unsent` that the socket has taken since.
    flushed: usize,
    /// Whether they wait for a further frame, and not for room.
    is_held: bool,
    /// The stream offset up to which the socket has taken bytes.
    pub(super) sent: u64,
    /// The least that is free of the send buffer.
    room: usize,
    /// Why the socket takes no more. What has arrived on it can still be read.
    pub(super) failure: Option<Error>,
}

impl SendQueue {
    pub(super) fn unsent_len(&self) -> usize {
        self.unsent.len() - self.flushed
    }

    /// The stream offset of the next byte to be written.
    pub(super) fn offset(&self) -> u64 {
        self.sent + self.unsent_len() as u64
    }

    /// About how many bytes the socket would take. It is asked only if `wanted` are not sure to fit.
    pub(super) fn room(&mut self, socket: &TcpSocket, wanted: usize) -> usize {
        if self.room < footprint(wanted) {
            self.room = sys::room(socket);
        }
        self.room
    }

    /// Whether the socket will take what is queued and `len` more bytes, leaving none to a later call.
    pub(super) fn fits(&mut self, socket: &TcpSocket, len: usize) -> bool {
        let len = len + self.unsent_len();
        self.room(socket, len) >= footprint(len)
    }

    /// The same for a short frame, which fits whenever the poller would report room.
    pub(super) fn takes_whole(&mut self, socket: &TcpSocket, len: usize) -> bool {
        self.fits(socket, len) || self.unsent_len() == 0 && socket.is_writable()
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.unsent.extend_from_slice(bytes);
    }

    /// Queues a frame, except for its first `sent` bytes.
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

    /// Sends what is queued. Returns whether the queue is empty now.
    pub(super) fn flush(&mut self, socket: &TcpSocket, flags: SendFlags) -> bool {
        self.is_held = false;
        if self.unsent_len() > 0 && self.failure.is_none() {
            let result = socket.send(&self.unsent[self.flushed..], flags);
            self.flushed += self.count(result);
            if self.unsent_len() == 0 {
                self.clear();
            }
        }
        self.unsent_len() == 0
    }

    /// Queues a short frame, to go with the next. Returns whether it did.
    pub(super) fn hold<B: SendBuffer + ?Sized>(&mut self, header: &Header, payload: &B) -> bool {
        let has_room = self.unsent_len() == 0 || self.is_held && self.unsent_len() < MAX_HELD.1;
        let holds = has_room && payload.size() <= MAX_HELD.0;
        if holds {
            self.push_frame(header, payload, 0);
            self.is_held = true;
        }
        holds
    }

    /// Accepts a frame if the socket takes at least a byte of it.
    pub(super) fn write<B: SendBuffer + ?Sized>(
        &mut self,
        socket: &TcpSocket,
        header: &Header,
        payload: &B,
    ) -> Result<(), Full> {
        if self.is_held && self.hold(header, payload) {
            self.flush(socket, SendFlags::empty());
            return Ok(());
        }
        if !self.flush(socket, SendFlags::empty()) || self.failure.is_some() {
            return Err(Full);
        }
        if payload.size() <= SHORT {
            self.push_frame(header, payload, 0);
            if self.flush(socket, SendFlags::empty()) || self.flushed > 0 {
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
        self.room = self.room.saturating_sub(footprint(sent));
        sent
    }

    fn clear(&mut self) {
        self.unsent.clear();
        self.unsent.shrink_to(2 * SHORT);
        self.flushed = 0;
    }
}
