//! An endpoint: one socket, and the receives and datagrams that wait for each other.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};

use weft_core::{Completions, Envelope, Filter, Header, Level, Peer, RecvOp, Result, SendOp, Wait};

/// The most datagrams that one call takes, so that a flood cannot hold the caller.
const BATCH: usize = 64;

pub(crate) struct Endpoint {
    socket: UdpSocket,
    address: SocketAddr,
    /// Receives, oldest first. While one waits, `backlog` is empty.
    posted: VecDeque<RecvOp>,
    /// Datagrams that came before their receives.
    backlog: VecDeque<(SocketAddr, Vec<u8>)>,
    backlog_limit: usize,
    /// Room for any datagram. A shorter buffer would hide the length that was sent.
    scratch: Box<[u8]>,
}

impl Endpoint {
    pub(crate) fn new(socket: UdpSocket, address: SocketAddr, backlog_limit: usize) -> Self {
        let (posted, backlog) = Default::default();
        Self { socket, address, posted, backlog, backlog_limit, scratch: vec![0; 1 << 16].into() }
    }

    /// Takes one datagram from the socket, and tells whether there was any.
    fn take(&mut self, done: &mut Completions<'_>) -> bool {
        let (len, source) = match self.socket.recv_from(&mut self.scratch) {
            Ok(datagram) => datagram,
            Err(error) => {
                if error.kind() != ErrorKind::WouldBlock {
                    tracing::warn!("cannot receive at {}: {error}", self.address);
                }
                return false;
            }
        };
        let payload = &self.scratch[..len];
        if let Some(op) = self.posted.pop_front() {
            deliver(source, payload, op, done);
        } else if self.backlog.len() < self.backlog_limit {
            self.backlog.push_back((source, payload.to_vec()));
        } else {
            tracing::info!("dropped {len} bytes from {source}: FI_SPOOL_BACKLOG is reached");
        }
        true
    }
}

impl weft_core::Endpoint for Endpoint {
    type Claim = ();

    fn address(&self) -> SocketAddr {
        self.address
    }

    fn inject(
        &mut self,
        to: Peer<'_>,
        _: Header,
        payload: &[u8],
        _: &mut Completions<'_>,
    ) -> Result<()> {
        // A full socket's error becomes `Errno::AGAIN`.
        self.socket.send_to(payload, to.address)?;
        Ok(())
    }

    fn send(
        &mut self,
        to: Peer<'_>,
        _: Header,
        _: Level,
        op: SendOp,
        done: &mut Completions<'_>,
    ) -> Result<()> {
        self.socket.send_to(gather(&op, &mut self.scratch), to.address)?;
        done.sent(op);
        Ok(())
    }

    fn recv(&mut self, _: Filter<'_>, op: RecvOp, done: &mut Completions<'_>) -> Result<()> {
        match self.backlog.pop_front() {
            Some((source, payload)) => deliver(source, &payload, op, done),
            None => self.posted.push_back(op),
        }
        Ok(())
    }

    fn cancel(&mut self, wanted: impl Fn(&RecvOp) -> bool) -> Option<RecvOp> {
        self.posted.remove(self.posted.iter().position(wanted)?)
    }

    fn progress(&mut self, done: &mut Completions<'_>) -> bool {
        (0..BATCH).take_while(|_| self.take(done)).count() > 0
    }

    /// All work comes by the socket, which stays readable while it has any.
    fn arm(&mut self) -> Wait {
        Wait::Sleep(None)
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The bytes of a send in one piece, copied only if they are in several.
fn gather<'a>(op: &'a SendOp, scratch: &'a mut [u8]) -> &'a [u8] {
    if op.chunk(0).len() == op.len() {
        return op.chunk(0);
    }
    let mut offset = 0;
    while offset < op.len() {
        let chunk = op.chunk(offset);
        scratch[offset..][..chunk.len()].copy_from_slice(chunk);
        offset += chunk.len();
    }
    &scratch[..offset]
}

/// Ends a receive with as much as fits. The framework reports a truncation.
fn deliver(source: SocketAddr, payload: &[u8], mut op: RecvOp, done: &mut Completions<'_>) {
    let (mut offset, end) = (0, payload.len().min(op.len()));
    while offset < end {
        let room = op.chunk_mut(offset);
        let len = room.len().min(end - offset);
        room[..len].copy_from_slice(&payload[offset..][..len]);
        offset += len;
    }
    done.received(op, Envelope { source, tag: 0, data: None, len: payload.len() });
}
