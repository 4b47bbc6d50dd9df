//! The side that asks.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::{AtomicRequest, CopyRequest, Prefixed, held};
use crate::buffer::scatter;
use crate::link::api::{Channel, Full, Link};
use crate::protocol::Engine;
use crate::protocol::connection::Connection;
use crate::protocol::dispatch::Next;
use crate::protocol::send::Queued;
use crate::protocol::wire::{Flow, Header, MAX_EAGER, MAX_INJECT, Opcode, Violation};
use crate::{Completions, EpAddr, Error, Level, MAX_ATOMIC, RecvBuffer, Rma, SendBuffer, Target};

/// An operation that is not yet wholly written.
pub(crate) struct Request<S, R> {
    target: Target,
    pub(crate) rma: Rma<S, R>,
    /// The bytes of a long write that have followed its first frame.
    streamed: Option<usize>,
}

/// The operations that await their answers, in order.
pub(crate) struct Awaited<S, R> {
    pub(crate) queue: VecDeque<Rma<S, R>>,
    /// The bytes of its answer that the oldest has.
    filled: usize,
    /// The reads that the target serves bit by bit, which a write must not overtake.
    long_reads: usize,
}

impl<S, R> Default for Awaited<S, R> {
    fn default() -> Self {
        Self { queue: VecDeque::new(), filled: 0, long_reads: 0 }
    }
}

impl<S: SendBuffer, R: RecvBuffer> Rma<S, R> {
    fn input_len(&self) -> usize {
        match self {
            Self::Write { buffer, .. } | Self::Atomic { operands: buffer, .. } => buffer.size(),
            Self::Read { .. } => 0,
        }
    }

    fn output(&mut self) -> Option<&mut R> {
        match self {
            Self::Write { .. } => None,
            Self::Read { buffer } => Some(buffer),
            Self::Atomic { result, .. } => result.as_mut(),
        }
    }

    fn output_len(&mut self) -> usize {
        self.output().map_or(0, |buffer| buffer.capacity())
    }

    fn oversized(&mut self) -> bool {
        matches!(self, Self::Atomic { .. }) && self.input_len().max(self.output_len()) > MAX_ATOMIC
    }

    pub(crate) fn end(self, result: Result<(), Error>, cq: &mut impl Completions<S, R>) {
        let (input, output) = match self {
            Self::Write { buffer, .. } => (Some(buffer), None),
            Self::Read { buffer } => (None, Some(buffer)),
            Self::Atomic { operands, result, .. } => (Some(operands), result),
        };
        input.into_iter().for_each(|buffer| cq.sent(buffer, result));
        output.into_iter().for_each(|buffer| cq.fetched(buffer, result));
    }
}

impl<L: Link, S: SendBuffer, R: RecvBuffer> Engine<L, S, R> {
    pub(crate) fn rma(
        &mut self,
        to: &mut EpAddr,
        target: Target,
        mut rma: Rma<S, R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Error> {
        if rma.oversized() {
            return Err(Error::TooLong);
        }
        match self.route(to) {
            Ok(connection) => {
                let Err(request) = connection.try_request(target, rma) else { return Ok(()) };
                connection.enqueue(Queued::Rma(request))
            }
            Err(error) => {
                rma.end(Err(error), cq);
                Ok(())
            }
        }
    }

    pub(crate) fn inject_rma(
        &mut self,
        to: &mut EpAddr,
        target: Target,
        mut rma: Rma<S, R>,
    ) -> Result<(), Error> {
        if rma.input_len() > MAX_INJECT || rma.oversized() {
            return Err(Error::TooLong);
        }
        self.route(to)?.try_request(target, rma).map_err(|_| Error::Busy)
    }
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    fn try_request(&mut self, target: Target, rma: Rma<S, R>) -> Result<(), Request<S, R>> {
        let request = Request { target, rma, streamed: None };
        if self.backlog.is_empty() { self.request(request) } else { Err(request) }
    }

    /// Writes as much of a request as can go, and gives it back unless that was all.
    pub(crate) fn request(&mut self, mut request: Request<S, R>) -> Result<(), Request<S, R>> {
        let opened = request.streamed.is_some() || self.open_request(&mut request).is_ok();
        if !opened || self.stream_write(&mut request).is_err() {
            return Err(request);
        }
        self.awaited.long_reads += usize::from(request.rma.output_len() > MAX_EAGER);
        self.awaited.queue.push_back(request.rma);
        Ok(())
    }

    fn open_request(&mut self, request: &mut Request<S, R>) -> Result<(), Full> {
        let (input_len, output_len) = (request.rma.input_len(), request.rma.output_len());
        let overtakes = self.awaited.long_reads > 0 && !matches!(request.rma, Rma::Read { .. });
        if overtakes || !self.outflow.affords(held(output_len)) {
            return Err(Full);
        }
        let copy = |len: usize, data: Option<u64>| CopyRequest {
            len: (len as u64).into(),
            data: data.unwrap_or(0).into(),
        };
        let target = request.target;
        match &request.rma {
            Rma::Write { buffer, data } if input_len <= MAX_EAGER => {
                self.write_request(
                    Opcode::Write,
                    target,
                    *data,
                    copy(input_len, *data).as_bytes(),
                    buffer,
                )?;
            }
            Rma::Write { data, .. } => {
                self.write_request(
                    Opcode::Write,
                    target,
                    *data,
                    copy(input_len, *data).as_bytes(),
                    &[][..],
                )?;
                request.streamed = Some(0);
            }
            Rma::Read { .. } => {
                self.write_request(
                    Opcode::Read,
                    target,
                    None,
                    copy(output_len, None).as_bytes(),
                    &[][..],
                )?;
            }
            Rma::Atomic { code, operands, data, .. } => {
                let (code, result_len) = ((*code).into(), (output_len as u32).into());
                let atomic = AtomicRequest { code, result_len, data: data.unwrap_or(0).into() };
                self.write_request(Opcode::Atomic, target, *data, atomic.as_bytes(), operands)?;
            }
        }
        self.outflow.spend(held(output_len));
        self.counters.rma_sent += 1;
        Ok(())
    }

    fn write_request<B: SendBuffer + ?Sized>(
        &mut self,
        opcode: Opcode,
        target: Target,
        data: Option<u64>,
        request: &[u8],
        bytes: &B,
    ) -> Result<(), Full> {
        let payload = Prefixed(request, bytes);
        let header = Header::targeted(opcode, target, data.is_some(), payload.size());
        self.channel.write(header, &payload, Level::Inject).map(drop)
    }

    fn stream_write(&mut self, request: &mut Request<S, R>) -> Result<(), Full> {
        let (Rma::Write { buffer, .. }, Some(sent)) = (&request.rma, &mut request.streamed) else {
            return Ok(());
        };
        while *sent < buffer.size() {
            *sent += self.write_chunk(Flow::Write, buffer.run(*sent))?;
        }
        Ok(())
    }

    /// The next bytes for the oldest operation.
    pub(crate) fn on_fetched(
        &mut self,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, Violation> {
        let Awaited { queue, filled, .. } = &mut self.awaited;
        let buffer = queue.front_mut().and_then(Rma::output);
        let buffer = buffer.filter(|buffer| header.len() <= buffer.capacity() - *filled);
        let buffer = buffer.ok_or(Violation("it sent bytes that were not asked for"))?;
        let end = *filled + header.len();
        *filled = scatter(buffer, *filled, end, |_, run| self.channel.read(run));
        if *filled < end {
            return Ok(Next::Stall);
        }
        if end == buffer.capacity() {
            self.end_oldest(Ok(()), cq);
        }
        Ok(if header.len() > MAX_INJECT { Next::Release } else { Next::Continue })
    }

    /// Ends the `count` oldest operations, which have no bytes to come.
    pub(crate) fn on_ack(
        &mut self,
        [count, denied]: [u64; 2],
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        for _ in 0..count {
            match self.awaited.queue.front_mut().map(Rma::output_len) {
                Some(_) if denied != 0 => self.end_oldest(Err(Error::Denied), cq),
                Some(0) => self.end_oldest(Ok(()), cq),
                _ => return Err(Violation("it acknowledged what was not asked of it")),
            }
        }
        Ok(())
    }

    fn end_oldest(&mut self, result: Result<(), Error>, cq: &mut impl Completions<S, R>) {
        let Some(mut rma) = self.awaited.queue.pop_front() else { return };
        self.awaited.filled = 0;
        self.awaited.long_reads -= usize::from(rma.output_len() > MAX_EAGER);
        rma.end(result, cq);
    }
}
