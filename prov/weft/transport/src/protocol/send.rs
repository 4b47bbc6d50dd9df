//! Sending matched messages, and the backlog that keeps all that is sent in order.

use zerocopy::IntoBytes;

use super::Engine;
use super::connection::{Connection, Output};
use super::rma::initiator::Request;
use super::wire::{Header, MAX_EAGER, MAX_INJECT, Opcode};
use crate::link::api::{Channel, Full, Link};
use crate::{Address, Completions, EpAddr, Error, Label, Level, RecvBuffer, SendBuffer};

/// The most sends that wait for one peer.
const MAX_BACKLOG: usize = 1 << 16;

/// What waits its turn in a backlog.
pub(super) enum Queued<S, R> {
    Message {
        buffer: S,
        label: Label,
        level: Level,
    },
    Rma(Request<S, R>),
    /// It holds up the rest until all before it are complete.
    Fence,
    Alias(Address),
}

impl<L: Link, S: SendBuffer, R: RecvBuffer> Engine<L, S, R> {
    #[inline(always)]
    pub(crate) fn inject(
        &mut self,
        to: &mut EpAddr,
        label: Label,
        payload: &[u8],
    ) -> Result<(), Error> {
        if payload.len() > MAX_INJECT {
            return Err(Error::TooLong);
        }
        let connection = self.route(to)?;
        connection.inject(Header::labelled(Opcode::Eager, &label, payload.len()), payload)?;
        connection.counters.count_sent(payload.len());
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        to: &mut EpAddr,
        label: Label,
        buffer: S,
        level: Level,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Error> {
        let connection = match self.route(to) {
            Ok(connection) => connection,
            Err(error) => {
                cq.sent(buffer, Err(error));
                return Ok(());
            }
        };
        if !connection.backlog.is_empty() {
            return connection.enqueue(Queued::Message { buffer, label, level });
        }
        let refused = connection.transmit(buffer, label, level, cq);
        refused.or_else(|buffer| connection.enqueue(Queued::Message { buffer, label, level }))
    }

    pub(crate) fn fence(&mut self, to: Address) -> Result<(), Error> {
        let Some(connection) = self.peers.primary(to).and_then(|key| self.connections.get_mut(key))
        else {
            return Ok(());
        };
        let settled = connection.backlog.is_empty() && connection.is_settled();
        if settled || matches!(connection.backlog.back(), Some(Queued::Fence)) {
            return Ok(());
        }
        connection.wake(&mut self.polled);
        connection.enqueue(Queued::Fence)
    }
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    /// Writes a frame at once, in its turn and on credit, or not at all.
    #[inline(always)]
    pub(super) fn inject(&mut self, header: Header, payload: &[u8]) -> Result<(), Error> {
        if !self.backlog.is_empty() || !self.outflow.affords(payload.len()) {
            return Err(Error::Busy);
        }
        self.channel.write(header, payload, Level::Inject).map_err(|Full| Error::Busy)?;
        self.outflow.spend(payload.len());
        Ok(())
    }

    /// Writes a message, or the offer of it. Gives the buffer back if neither can go yet.
    #[inline(always)]
    fn transmit(
        &mut self,
        buffer: S,
        label: Label,
        level: Level,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), S> {
        let len = buffer.size();
        if len > MAX_EAGER || level == Level::Match || !self.outflow.may_be_eager(len) {
            return self.offer(buffer, label, level);
        }
        if !self.outflow.affords(len) {
            return Err(buffer);
        }
        let header = Header::labelled(Opcode::Eager, &label, len);
        let Ok(token) = self.channel.write(header, &buffer, level) else { return Err(buffer) };
        self.outflow.spend(len);
        self.counters.count_sent(len);
        self.written(buffer, token, None, cq);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn enqueue(&mut self, queued: Queued<S, R>) -> Result<(), Error> {
        if self.backlog.len() >= MAX_BACKLOG {
            return Err(Error::Busy);
        }
        self.backlog.push_back(queued);
        self.output = Output::Ready;
        Ok(())
    }

    /// Has a new connection start with the alias.
    pub(super) fn introduce(&mut self, alias: Address) {
        if self.write_alias(alias).is_err() {
            self.backlog.push_front(Queued::Alias(alias));
            self.output = Output::Ready;
        }
    }

    fn write_alias(&mut self, alias: Address) -> Result<(), Full> {
        self.write_frame(
            Header::new(Opcode::Alias, 0, [0; 2], size_of::<Address>()),
            alias.as_bytes(),
        )
    }

    /// Returns whether anything left the backlog.
    pub(super) fn write_backlog(&mut self, cq: &mut impl Completions<S, R>) -> bool {
        let before = self.backlog.len();
        while let Some(queued) = self.backlog.pop_front() {
            let refused = match queued {
                Queued::Message { buffer, label, level } => {
                    let refused = self.transmit(buffer, label, level, cq).err();
                    refused.map(|buffer| Queued::Message { buffer, label, level })
                }
                Queued::Rma(request) => self.request(request).err().map(Queued::Rma),
                Queued::Fence => (!self.is_settled()).then_some(queued),
                Queued::Alias(alias) => self.write_alias(alias).is_err().then_some(queued),
            };
            if let Some(queued) = refused {
                self.backlog.push_front(queued);
                break;
            }
        }
        self.backlog.len() < before
    }
}
