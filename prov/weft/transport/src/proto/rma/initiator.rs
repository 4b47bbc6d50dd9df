//! The initiator's side of RMA.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::alarm::Alarm;
use super::{AtomicRequest, CopyRequest, ExposedRequest, unstreamed};
use crate::buffer::{Prefixed, scatter};
use crate::link::api::{Channel, Full, Local, Violation};
use crate::proto::cma::Exposed;
use crate::proto::io::{FrameIo, Next};
use crate::wire::{DataKind, Header, MAX_EAGER, MAX_INJECT, Opcode, Status};
use crate::{Access, Completions, Error, Level, MemoryKind, RecvBuffer, Rma, SendBuffer, Target};

/// An operation that is not yet wholly written.
pub(crate) struct Request<S, R> {
    target: Target,
    pub(crate) rma: Rma<S, R>,
    /// For a long write whose first frame is written, the bytes that have followed it.
    streamed: Option<usize>,
    /// Whether its buffer has turned out not to suit CMA.
    needs_frames: bool,
}

impl<S: SendBuffer, R: RecvBuffer> Request<S, R> {
    /// Fails if the operation has more than `max_input` bytes to send, or is too long an atomic.
    pub(crate) fn new(target: Target, rma: Rma<S, R>, max_input: usize) -> Result<Self, Error> {
        rma.check(max_input)?;
        Ok(Self { target, rma, streamed: None, needs_frames: false })
    }

    pub(crate) fn into_parts(self) -> (Target, Rma<S, R>) {
        (self.target, self.rma)
    }

    /// Whether any of it has been written.
    pub(crate) fn is_begun(&self) -> bool {
        self.streamed.is_some() || self.needs_frames
    }

    fn is_in_host(&self) -> bool {
        MemoryKind::Host
            == match &self.rma {
                Rma::Read { buffer } => buffer.memory(),
                Rma::Write { buffer, .. } | Rma::Atomic { operands: buffer, .. } => buffer.memory(),
            }
    }

    /// The bytes from `offset` on of a read's or a write's buffer.
    fn run(&mut self, offset: usize) -> Local<'_> {
        match &mut self.rma {
            Rma::Read { buffer } => Local::Into(buffer.run_mut(offset)),
            Rma::Write { buffer, .. } | Rma::Atomic { operands: buffer, .. } => {
                Local::From(buffer.run(offset))
            }
        }
    }

    fn write_first_frame(
        &mut self,
        channel: &mut impl Channel,
        exposed: Option<&ExposedRequest>,
    ) -> Result<(), Full> {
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
            copy = CopyRequest { len: (self.rma.len() as u64).into(), data: word };
            copy.as_bytes()
        };
        let flags = (data.is_some(), exposed.is_some());
        let header = |rest| Header::targeted(opcode, self.target, flags, request.len() + rest);
        match (exposed.map(IntoBytes::as_bytes), input.filter(|_| input_len <= MAX_EAGER)) {
            (Some(rest), _) => {
                channel.write(header(rest.len()), &Prefixed(request, rest), Level::Inject)?
            }
            (None, Some(input)) => {
                channel.write(header(input_len), &Prefixed(request, input), Level::Inject)?
            }
            (None, None) => channel.write(header(0), request, Level::Inject)?,
        };
        self.streamed = (input_len > MAX_EAGER && exposed.is_none()).then_some(0);
        Ok(())
    }
}

/// An operation that awaits its response.
enum InFlight<S, R> {
    Framed(Rma<S, R>),
    /// Boxed, since the target has the address of its buffer.
    Exposed {
        request: Box<Request<S, R>>,
        _runs: Exposed,
    },
}

impl<S: SendBuffer, R: RecvBuffer> InFlight<S, R> {
    fn len(&self) -> usize {
        match self {
            Self::Framed(rma) => rma.len(),
            Self::Exposed { request, .. } => request.rma.len(),
        }
    }

    fn into_rma(self) -> Rma<S, R> {
        match self {
            Self::Framed(rma) => rma,
            Self::Exposed { request, .. } => request.rma,
        }
    }
}

/// Whether the target can reach our memory.
///
/// An operation that it cannot reach has to be sent again as frames, which keeps the order only if
/// nothing was sent behind it. So all else waits for the answer to the first, and to the first after
/// a failure. A failure in the midst of others is that operation's error.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    Unknown,
    Trying,
    Proven,
    Forbidden,
}

/// The operations on one peer's memory that await their responses, in order.
pub(crate) struct Initiator<S, R> {
    in_flight: VecDeque<InFlight<S, R>>,
    /// The sequence number of the oldest.
    oldest: u32,
    /// The bytes of its response that the oldest has.
    filled: usize,
    /// The target streams a long read's response while it serves later frames, so all must wait
    /// for it but other such reads, which the target streams in turn.
    streamed_reads: usize,
    exposed: usize,
    reach: Reach,
    alarm: Alarm,
}

impl<S: SendBuffer, R: RecvBuffer> Initiator<S, R> {
    pub(crate) fn new() -> Self {
        let (in_flight, oldest, filled, streamed_reads, exposed, alarm) = Default::default();
        Self { in_flight, oldest, filled, streamed_reads, exposed, reach: Reach::Unknown, alarm }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub(crate) fn has_exposed(&self) -> bool {
        self.exposed > 0
    }

    /// Whether the oldest operation has just become overdue.
    pub(crate) fn is_overdue(&mut self, now: Instant) -> bool {
        self.in_flight.front().is_some_and(|oldest| self.alarm.check(oldest.len(), now))
    }

    /// How soon [`is_overdue`](Self::is_overdue) has to be asked again, if at all.
    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.alarm.timeout(self.in_flight.front()?.len())
    }

    /// Whether a message that started now could overtake an operation.
    #[inline(always)]
    pub(crate) fn holds_messages(&self) -> bool {
        self.streamed_reads > 0 || self.reach == Reach::Trying
    }

    /// Writes as much of a request as can go, and gives it back unless that was all.
    pub(crate) fn start<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        mut request: Request<S, R>,
    ) -> Result<(), Request<S, R>> {
        let reads = matches!(request.rma, Rma::Read { .. });
        if request.streamed.is_none() {
            // The target does the opposite to our memory.
            let access = if reads { Access::Write } else { Access::Read };
            let long =
                request.rma.len() > MAX_EAGER && !request.needs_frames && request.is_in_host();
            let exposes =
                long && self.may_expose() && Exposed::suits(io, request.rma.len(), access);
            let is_streamed_read = request.rma.output_len() > MAX_EAGER && !exposes;
            if self.reach == Reach::Trying || self.streamed_reads > 0 && !is_streamed_read {
                return Err(request);
            }
            if exposes {
                return self.start_exposed(io, request);
            }
        }
        if Self::write(io, &mut request).is_err() {
            return Err(request);
        }
        self.streamed_reads += usize::from(request.rma.output_len() > MAX_EAGER);
        self.in_flight.push_back(InFlight::Framed(request.rma));
        Ok(())
    }

    /// A trial must be the only exposed operation, so that the answer is known to be its own.
    fn may_expose(&self) -> bool {
        self.reach == Reach::Proven || self.reach == Reach::Unknown && self.exposed == 0
    }

    #[inline(never)]
    fn start_exposed<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        request: Request<S, R>,
    ) -> Result<(), Request<S, R>> {
        let (len, mut request) = (request.rma.len(), Box::new(request));
        let Some(runs) = Exposed::new(&mut *request, len, Request::run) else {
            return self.start(io, Request { needs_frames: true, ..*request });
        };
        let sequence = self.oldest.wrapping_add(self.in_flight.len() as u32).into();
        let exposed = ExposedRequest { sequence, location: runs.location };
        if Self::write_request(io, &mut request, 0, Some(&exposed)).is_err() {
            return Err(*request);
        }
        if self.reach == Reach::Unknown {
            self.reach = Reach::Trying;
        }
        self.exposed += 1;
        self.in_flight.push_back(InFlight::Exposed { request, _runs: runs });
        Ok(())
    }

    /// The bytes from `offset` on of an operation that is exposed.
    pub(crate) fn exposed(&mut self, sequence: u64, offset: usize) -> Option<Local<'_>> {
        match self.in_flight.get_mut((sequence as u32).wrapping_sub(self.oldest) as usize)? {
            InFlight::Exposed { request, .. } if offset < request.rma.len() => {
                Some(request.run(offset))
            }
            _ => None,
        }
    }

    fn write_request<C: Channel>(
        io: &mut FrameIo<C, S, R>,
        request: &mut Request<S, R>,
        cost: usize,
        exposed: Option<&ExposedRequest>,
    ) -> Result<(), Full> {
        if !io.tx_credit.covers(cost) {
            return Err(Full);
        }
        request.write_first_frame(&mut io.channel, exposed)?;
        io.tx_credit.spend(cost);
        io.counters.rma_sent += 1;
        Ok(())
    }

    fn write<C: Channel>(
        io: &mut FrameIo<C, S, R>,
        request: &mut Request<S, R>,
    ) -> Result<(), Full> {
        if request.streamed.is_none() {
            Self::write_request(io, request, unstreamed(request.rma.output_len()), None)?;
        }
        if let (Rma::Write { buffer, .. }, Some(sent)) = (&mut request.rma, &mut request.streamed) {
            while *sent < buffer.size() {
                if buffer.stage(*sent).is_err() {
                    // An empty frame says so, and is answered by `Fault`.
                    return io.write_chunk(DataKind::Write, &[]).map(drop);
                }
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
        let buffer = match self.in_flight.front_mut() {
            Some(InFlight::Framed(rma)) => rma.output(),
            _ => None,
        };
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

    /// Ends the `count` oldest operations, which have no bytes to come. Returns one that is to be
    /// started again, before all that wait.
    pub(crate) fn on_ack(
        &mut self,
        [count, status]: [u64; 2],
        cq: &mut impl Completions<S, R>,
    ) -> Result<Option<Request<S, R>>, Violation> {
        const UNASKED: Violation = Violation("it acknowledged what was not asked of it");
        let status = Status::from_word(status).ok_or(UNASKED)?;
        for later in (0..count).rev() {
            let result = match (self.in_flight.front().ok_or(UNASKED)?, status) {
                (InFlight::Framed(rma), Status::Done) if rma.output_len() == 0 => Ok(()),
                (InFlight::Framed(_), Status::Denied) => Err(Error::Denied),
                (InFlight::Framed(Rma::Write { .. }), Status::Fault) => Err(Error::Device),
                (InFlight::Framed(_), _) => return Err(UNASKED),
                (InFlight::Exposed { .. }, _) => {
                    let was_trial = self.learn(status);
                    match status {
                        Status::Done => Ok(()),
                        Status::Denied => Err(Error::Denied),
                        _ if was_trial && later == 0 => return Ok(self.take_for_retry()),
                        Status::Fault => Err(Error::Os(libc::EFAULT)),
                        Status::Forbidden => Err(Error::Os(libc::EPERM)),
                    }
                }
            };
            self.complete_oldest(result, cq);
        }
        Ok(None)
    }

    /// Notes the answer to an exposed operation. Returns whether that was a trial.
    fn learn(&mut self, status: Status) -> bool {
        let was_trial = self.reach == Reach::Trying;
        self.reach = match status {
            Status::Done if was_trial => Reach::Proven,
            Status::Denied if was_trial => Reach::Unknown,
            Status::Done | Status::Denied => self.reach,
            Status::Fault => Reach::Unknown,
            Status::Forbidden => Reach::Forbidden,
        };
        was_trial
    }

    fn take_for_retry(&mut self) -> Option<Request<S, R>> {
        let InFlight::Exposed { request, .. } = self.take_oldest()? else { return None };
        Some(Request { needs_frames: true, ..*request })
    }

    fn take_oldest(&mut self) -> Option<InFlight<S, R>> {
        let oldest = self.in_flight.pop_front()?;
        (self.oldest, self.filled, self.alarm) = (self.oldest.wrapping_add(1), 0, Alarm::Unset);
        match &oldest {
            InFlight::Framed(rma) => {
                self.streamed_reads -= usize::from(rma.output_len() > MAX_EAGER)
            }
            InFlight::Exposed { .. } => self.exposed -= 1,
        }
        Some(oldest)
    }

    fn complete_oldest(&mut self, result: Result<(), Error>, cq: &mut impl Completions<S, R>) {
        if let Some(oldest) = self.take_oldest() {
            complete(oldest.into_rma(), result, cq);
        }
    }

    /// The unfinished operations.
    pub(crate) fn finish(self) -> Vec<Rma<S, R>> {
        self.in_flight.into_iter().map(InFlight::into_rma).collect()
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
