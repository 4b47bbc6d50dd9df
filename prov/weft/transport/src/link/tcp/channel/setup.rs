//! How a channel begins: the connect, and the two greetings.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::TcpChannel;
use crate::Error;
use crate::link::handshake::{self, Handshake, Role};
use crate::link::tcp::Shared;
use crate::link::tcp::frame::WELCOME;
use crate::link::tcp::stream::{Dialled, Stream};
use crate::table::Key;

impl TcpChannel {
    pub(in crate::link::tcp) fn call(
        stream: Stream,
        key: Key,
        shared: &Arc<Shared>,
    ) -> Result<Self, Error> {
        let mut channel = Self::new(stream, key, shared);
        channel
            .stream
            .outbox
            .push(shared.local.handshake(channel.stream.peer, Role::Request).as_bytes());
        // A near host has answered already.
        channel.dial().inspect_err(|_| channel.unwatch())?;
        channel.flush();
        Ok(channel)
    }

    pub(in crate::link::tcp) fn answer(
        stream: Stream,
        call: &Handshake,
        key: Key,
        shared: &Arc<Shared>,
    ) -> Self {
        let mut channel = Self::new(stream, key, shared);
        channel.incarnation = Some(call.incarnation());
        channel.peer_verbs = Some(call.verbs());
        channel.inbox.offset = size_of::<Handshake>() as u64;
        channel.stream.socket.keep_alive(shared.peer_timeout);
        channel.stream.outbox.push(&[WELCOME]);
        channel.stream.outbox.push(shared.local.handshake(call.from, Role::Reply).as_bytes());
        channel.flush();
        channel
    }

    pub(super) fn dial(&mut self) -> Result<(), Error> {
        match self.stream.dial(|old| self.watch.stop(old))? {
            Dialled::Pending => {}
            Dialled::Done => self.stream.socket.keep_alive(self.watch.shared.peer_timeout),
            Dialled::Anew => self.watch.report(&self.stream.socket, false)?,
        }
        Ok(())
    }

    /// Reads the callee's answer. Returns whether it was all there.
    pub(super) fn hear_answer(&mut self) -> Result<bool, Error> {
        let Some((&verdict, rest)) = self.inbox.unread().split_first() else { return Ok(false) };
        handshake::refusal(verdict).map_or(Ok(()), Err)?;
        let Some(answer) = Handshake::parse(rest)? else { return Ok(false) };
        self.watch.shared.local.check(&answer, Role::Reply)?;
        self.incarnation = Some(answer.incarnation());
        self.peer_verbs = Some(answer.verbs());
        self.inbox.skip(size_of_val(&WELCOME) + size_of::<Handshake>());
        Ok(true)
    }
}
