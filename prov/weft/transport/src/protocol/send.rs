//! Sending matched messages.

use super::Engine;
use super::connection::{Connection, Output};
use super::link::{Channel, Full, Link};
use super::wire::{Header, MAX_EAGER, MAX_INJECT, Opcode};
use crate::{Completions, EpAddr, Error, Label, Level, RecvBuffer, SendBuffer};

/// The most sends that wait for one peer.
const MAX_BACKLOG: usize = 1 << 16;

pub(super) struct Queued<S> {
    pub(super) buffer: S,
    label: Label,
    level: Level,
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
    ) -> Result<(), S> {
        let connection = match self.route(to) {
            Ok(connection) => connection,
            Err(error) => {
                cq.sent(buffer, Err(error));
                return Ok(());
            }
        };
        if !connection.backlog.is_empty() {
            return connection.enqueue(Queued { buffer, label, level });
        }
        let refused = connection.transmit(buffer, label, level, cq);
        refused.or_else(|buffer| connection.enqueue(Queued { buffer, label, level }))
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
        let Ok(receipt) = self.channel.write(header, &buffer, level) else { return Err(buffer) };
        self.outflow.spend(len);
        self.counters.count_sent(len);
        self.written(buffer, receipt, cq);
        Ok(())
    }

    #[inline(never)]
    fn enqueue(&mut self, queued: Queued<S>) -> Result<(), S> {
        if self.backlog.len() >= MAX_BACKLOG {
            return Err(queued.buffer);
        }
        self.backlog.push_back(queued);
        self.output = Output::Ready;
        Ok(())
    }

    /// Returns whether any send left the backlog.
    pub(super) fn write_backlog(&mut self, cq: &mut impl Completions<S, R>) -> bool {
        let before = self.backlog.len();
        while let Some(Queued { buffer, label, level }) = self.backlog.pop_front() {
            if let Err(buffer) = self.transmit(buffer, label, level, cq) {
                self.backlog.push_front(Queued { buffer, label, level });
                break;
            }
        }
        self.backlog.len() < before
    }
}
