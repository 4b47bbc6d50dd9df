//! The initiator's side of RMA.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::{AtomicRequest, CopyRequest, Prefixed, unstreamed};
use crate::buffer::scatter;
use crate::link::api::{Channel, Full, Violation};
use crate::proto::io::{FrameIo, Next};
use crate::wire::{DataKind, Header, MAX_EAGER, MAX_INJECT, Opcode};
use crate::{Completions, Error, Level, MAX_ATOMIC, RecvBuffer, Rma, SendBuffer, Target};

/// An operation that is not yet wholly written.
pub(crate) struct Request<S, R> {
    target: Target,
    pub(crate) rma: Rma<S, R>,
    /// For a long write whose first frame is written, the bytes that have followed it.
    streamed: Option<usize>,
}

impl<S: SendBuffer, R: RecvBuffer> Request<S, R> {
    /// Fails if the operation has more than `max_input` bytes to send, or is too long an atomic.
    pub(crate) fn new(target: Target, rma: Rma<S, R>, max_input: usize) -> Result<Self, Error> {
        let is_atomic = matches!(rma, Rma::Atomic { .. });
        let longest = rma.input_len().max(rma.output_len());
        if rma.input_len() > max_input || is_atomic && longest > MAX_ATOMIC {
            return Err(Error::TooLong);
        }
        Ok(Self { target, rma, streamed: None })
    }

    fn write_first_frame(&mut self, channel: &mut impl Channel) -> Result<(), Full> {
        let (input_len, output_len) = (self.rma.input_len(), self.rma.output_len());
        let (opcode, data, input) = match &self.rma {
            Rma::Write { buffer, data } => (Opcode::Write, *data, Some(buffer)),
            Rma::Read { .. } => (Opcode::Read, None, None),
            Rma::Atomic { operands, data, .. } => (Opcode::Atomic, *data, Some(operands)),
        };
        let word = data.unwrap_or(0).into();
        let (copy, atomic);
        let request = if let Rma::Atomic { code, .. } = self.rma {
            let result_len = (output_len as u32).into();
            atomic = AtomicRequest { code: code.into(), result_len, data: word };
            atomic.as_bytes()
        } else {
            copy = CopyRequest { len: (input_len.max(output_len) as u64).into(), data: word };
            copy.as_bytes()
        };
        let len = request.len() + unstreamed(input_len);
        let header = Header::targeted(opcode, self.target, data.is_some(), len);
        match input.filter(|_| input_len <= MAX_EAGER) {
            Some(input) => channel.write(header, &Prefixed(request, input), Level::Inject)?,
            None => channel.write(header, request, Level::Inject)?,
        };
        self.streamed = (input_len > MAX_EAGER).then_some(0);
        Ok(())
    }
}

/// The operations on one peer's memory that await their responses, in order.
pub(crate) struct Initiator<S, R> {
    in_flight: VecDeque<Rma<S, R>>,
    /// The bytes of its response that the oldest has.
    filled: usize,
    /// The target serves a long read piece by piece, so a write must not start beside one.
    long_reads: usize,
}

impl<S: SendBuffer, R: RecvBuffer> Initiator<S, R> {
    pub(crate) fn new() -> Self {
        Self { in_flight: VecDeque::new(), filled: 0, long_reads: 0 }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Writes as much of a request as can go, and gives it back unless that was all.
    pub(crate) fn start<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        mut request: Request<S, R>,
    ) -> Result<(), Request<S, R>> {
        if self.write(io, &mut request).is_err() {
            return Err(request);
        }
        self.long_reads += usize::from(request.rma.output_len() > MAX_EAGER);
        self.in_flight.push_back(request.rma);
        Ok(())
    }

    fn write<C: Channel>(
        &self,
        io: &mut FrameIo<C, S, R>,
        request: &mut Request<S, R>,
    ) -> Result<(), Full> {
        if request.streamed.is_none() {
            let cost = unstreamed(request.rma.output_len());
            let overtakes = self.long_reads > 0 && !matches!(request.rma, Rma::Read { .. });
            if overtakes || !io.tx_credit.covers(cost) {
                return Err(Full);
            }
            request.write_first_frame(&mut io.channel)?;
            io.tx_credit.spend(cost);
            io.counters.rma_sent += 1;
        }
        if let (Rma::Write { buffer, .. }, Some(sent)) = (&request.rma, &mut request.streamed) {
            while *sent < buffer.size() {
                *sent += io.write_chunk(DataKind::Write, buffer.run(*sent))?;
            }
        }
        Ok(())
    }

    /// Handles a `Data` frame with the next bytes of the oldest operation's response.
    pub(crate) fn on_response(
        &mut self,
        channel: &mut impl Channel,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, Violation> {
        let buffer = self.in_flight.front_mut().and_then(Rma::output);
        let buffer = buffer.filter(|buffer| header.len() <= buffer.capacity() - self.filled);
        let buffer = buffer.ok_or(Violation("it sent bytes that were not asked for"))?;
        let end = self.filled + header.len();
        self.filled = scatter(buffer, self.filled, end, |_, run| channel.read(run));
        if self.filled < end {
            return Ok(Next::Stall);
        }
        if end == buffer.capacity() {
            self.complete_oldest(Ok(()), cq);
        }
        Ok(if header.len() > MAX_INJECT { Next::Release } else { Next::Continue })
    }

    /// Completes the `count` oldest operations, which have no bytes to come.
    pub(crate) fn on_ack(
        &mut self,
        [count, denied]: [u64; 2],
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        for _ in 0..count {
            match self.in_flight.front().map(Rma::output_len) {
                Some(_) if denied != 0 => self.complete_oldest(Err(Error::Denied), cq),
                Some(0) => self.complete_oldest(Ok(()), cq),
                _ => return Err(Violation("it acknowledged what was not asked of it")),
            }
        }
        Ok(())
    }

    fn complete_oldest(&mut self, result: Result<(), Error>, cq: &mut impl Completions<S, R>) {
        let Some(rma) = self.in_flight.pop_front() else { return };
        self.filled = 0;
        self.long_reads -= usize::from(rma.output_len() > MAX_EAGER);
        complete(rma, result, cq);
    }

    /// The unfinished operations.
    pub(crate) fn finish(self) -> Vec<Rma<S, R>> {
        self.in_flight.into()
    }
}

/// Gives the buffers of an operation back to the program.
pub(crate) fn complete<S, R>(
    rma: Rma<S, R>,
    result: Result<(), Error>,
    cq: &mut impl Completions<S, R>,
) {
    let (input, output) = match rma {
        Rma::Write { buffer, .. } => (Some(buffer), None),
        Rma::Read { buffer } => (None, Some(buffer)),
        Rma::Atomic { operands, result, .. } => (Some(operands), result),
    };
    input.into_iter().for_each(|buffer| cq.sent(buffer, result));
    output.into_iter().for_each(|buffer| cq.fetched(buffer, result));
}
