//! The start of a channel: the connect, and the two handshakes.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::TcpChannel;
use crate::Error;
use crate::link::handshake::{self, Handshake, Role};
use crate::link::tcp::dial::{Dial, Step};
use crate::link::tcp::frame::ACCEPTED;
use crate::link::tcp::stream::ByteStream;
use crate::link::tcp::{TcpShared, sys};
use crate::table::Key;

impl TcpChannel {
    pub(in crate::link::tcp) fn connect(
        stream: ByteStream,
        dial: Dial,
        key: Key,
        shared: &Arc<TcpShared>,
    ) -> Result<Self, Error> {
        let mut channel = Self::new(stream, key, shared);
        channel.stream.send_queue.sent = size_of::<Handshake>() as u64;
        (channel.dial, channel.is_initiator) = (Some(Box::new(dial)), true);
        // To a near host, the connection may stand already.
        channel.poll_connect().inspect_err(|_| channel.unwatch())?;
        Ok(channel)
    }

    pub(in crate::link::tcp) fn accept(
        stream: ByteStream,
        request: &Handshake,
        key: Key,
        shared: &Arc<TcpShared>,
    ) -> Self {
        let mut channel = Self::new(stream, key, shared);
        channel.incarnation = Some(request.incarnation());
        channel.peer_verbs = Some(request.verbs());
        channel.parser.offset = size_of::<Handshake>() as u64;
        channel.stream.socket.set_nagle(false);
        channel.stream.socket.keep_alive(shared.peer_timeout);
        channel.stream.socket.mark(shared.dscp());
        channel.stream.send_queue.push(&[ACCEPTED]);
        let handshake = shared.local.handshake(request.from, Role::Reply);
        channel.stream.send_queue.push(handshake.as_bytes());
        channel.flush();
        channel
    }

    /// A channel whose handshakes were exchanged before, as the first `len` bytes each way.
    pub(in crate::link::tcp) fn greeted(
        stream: ByteStream,
        theirs: &Handshake,
        len: u64,
        key: Key,
        shared: &Arc<TcpShared>,
    ) -> Self {
        let mut channel = Self::new(stream, key, shared);
        channel.incarnation = Some(theirs.incarnation());
        channel.peer_verbs = Some(theirs.verbs());
        (channel.parser.offset, channel.stream.send_queue.sent) = (len, len);
        channel.stream.socket.mark(shared.dscp());
        channel
    }

    /// Whether the peer's kernel has all that was written. Only then do keep-alive probes run.
    pub(in crate::link) fn is_acknowledged(&self) -> bool {
        self.stream.send_queue.unsent_len() == 0 && sys::outstanding(&self.stream.socket, true) == 0
    }

    pub(super) fn poll_connect(&mut self) -> Result<(), Error> {
        let Some(dial) = &mut self.dial else { return Ok(()) };
        match dial.poll(&self.stream.socket)? {
            Step::Pending => {}
            Step::Done => {
                self.dial = None;
                self.stream.socket.mark(self.readiness.shared.dscp());
                self.stream.socket.keep_alive(self.readiness.shared.peer_timeout);
                self.writer.notify();
            }
            Step::Restarted(socket) => {
                self.readiness.stop(&self.stream.socket);
                self.stream.socket = socket;
                self.readiness.arm(&self.stream.socket, false)?;
            }
        }
        Ok(())
    }

    /// Parses the peer's reply to our handshake. Returns whether it was complete.
    pub(super) fn read_reply(&mut self) -> Result<bool, Error> {
        let Some((&verdict, rest)) = self.parser.unread().split_first() else { return Ok(false) };
        handshake::refusal(verdict).map_or(Ok(()), Err)?;
        let Some(reply) = Handshake::parse(rest)? else { return Ok(false) };
        self.readiness.shared.local.check(&reply, Role::Reply)?;
        self.incarnation = Some(reply.incarnation());
        self.peer_verbs = Some(reply.verbs());
        self.parser.skip(size_of_val(&ACCEPTED) + size_of::<Handshake>());
        Ok(true)
    }
}
