//! The initiator's side of RMA.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::alarm::Alarm;
use super::one_sided::{Accesses, Ahead, Declined, Ended};
use super::{ExposedRequest, Request, unstreamed};
use crate::buffer::scatter;
use crate::link::api::{Channel, Full, Local, Violation};
use crate::proto::cma::Exposed;
use crate::proto::io::{FrameIo, Next};
use crate::wire::{DataKind, Header, MAX_EAGER, MAX_INJECT, Status};
use crate::{Access, Completions, Error, Memory, RecvBuffer, Rma, SendBuffer};

/// An operation that awaits its response.
enum InFlight<S, R> {
    Framed(Rma<S, R>),
    /// Its bytes went by RDMA, and the target has been told so.
    Reported(Rma<S, R>),
    /// Boxed, since the target has the address of its buffer.
    Exposed {
        request: Box<Request<S, R>>,
        _runs: Exposed,
    },
}

impl<S: SendBuffer, R: RecvBuffer> InFlight<S, R> {
    fn len(&self) -> usize {
        match self {
            Self::Framed(rma) | Self::Reported(rma) => rma.len(),
            Self::Exposed { request, .. } => request.rma.len(),
        }
    }

    fn into_rma(self) -> Rma<S, R> {
        match self {
            Self::Framed(rma) | Self::Reported(rma) => rma,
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
    /// The operations that a later frame would overtake, and so must wait for. They are either
    /// accesses by RDMA, or long reads, which the target streams while it serves later frames. It
    /// streams those in turn, so they need not wait for one another.
    overtakable: usize,
    exposed: usize,
    reach: Reach,
    alarm: Alarm,
    /// Made by the first long access on a link with RDMA.
    pub(super) one_sided: Option<Box<Accesses<S, R>>>,
}

impl<S: SendBuffer, R: RecvBuffer> Initiator<S, R> {
    pub(crate) fn new() -> Self {
        let (in_flight, oldest, filled, overtakable, exposed, alarm) = Default::default();
        let (reach, one_sided) = (Reach::Unknown, None);
        Self { in_flight, oldest, filled, overtakable, exposed, reach, alarm, one_sided }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.in_flight.is_empty() && self.overtakable == 0
    }

    /// The number of accesses that the device has under way.
    #[inline]
    pub(crate) fn rdma_accesses(&self) -> usize {
        self.one_sided.as_ref().map_or(0, |it| it.len())
    }

    /// Notes that an active message was sent, which later accesses must not overtake.
    pub(crate) fn note_request(&mut self) {
        self.one_sided.iter_mut().for_each(|it| it.windows.clear());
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
        self.overtakable > 0 || self.reach == Reach::Trying
    }

    /// Writes as much of a request as can go, and gives it back unless that was all. One that is to
    /// be striped is given back untouched.
    pub(crate) fn start<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        mut request: Request<S, R>,
        memory: &mut dyn Memory,
    ) -> Result<(), Request<S, R>> {
        if request.may_skip_frames() && io.channel.rdma().is_some() {
            request = match self.start_one_sided(io, request, memory) {
                Ok(()) => return Ok(()),
                Err(Declined::Later(request)) => return Err(request),
                Err(Declined::Never(request)) => Request { needs_frames: true, ..request },
            };
        }
        let waits = self.rdma_accesses() > 0 || request.suits_striping(io);
        if waits { Err(request) } else { self.start_served(io, request) }
    }

    #[inline(never)]
    fn start_one_sided<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        request: Request<S, R>,
        memory: &mut dyn Memory,
    ) -> Result<(), Declined<S, R>> {
        let ahead = match self.in_flight.back() {
            None => Ahead::Nothing,
            Some(InFlight::Reported(_)) => Ahead::Reports,
            Some(_) => Ahead::Requests,
        };
        let accesses = self.one_sided.get_or_insert_with(|| Box::new(Accesses::new()));
        accesses.start(io, request, ahead, memory)?;
        self.overtakable += 1;
        Ok(())
    }

    /// Ends the accesses that the device has finished. Returns those that are to be started again,
    /// before all that wait.
    #[inline(never)]
    pub(crate) fn complete_rdma<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        cq: &mut impl Completions<S, R>,
    ) -> Vec<Request<S, R>> {
        while let Some(ended) = self.one_sided.as_mut().and_then(|it| it.next(io)) {
            match ended {
                Ended::Done(rma) => complete(rma, Ok(()), cq),
                Ended::Reported(rma) => self.in_flight.push_back(InFlight::Reported(rma)),
                Ended::Failed { denied, again } => {
                    denied.into_iter().for_each(|rma| complete(rma, Err(Error::Denied), cq));
                    self.overtakable = 0;
                    return again;
                }
            }
            self.overtakable -= 1;
        }
        Vec::new()
    }

    /// Completes the accesses that are done, and keeps the device from the others and the peer's.
    pub(crate) fn close_rdma<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        cq: &mut impl Completions<S, R>,
    ) {
        while let Some(rma) = self.one_sided.as_mut().and_then(|it| it.next_unreported(io)) {
            complete(rma, Ok(()), cq);
        }
        io.channel.rdma().into_iter().for_each(|rdma| rdma.close());
    }

    /// The same as [`start`](Self::start), for a request that the target is to serve.
    #[inline]
    fn start_served<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        mut request: Request<S, R>,
    ) -> Result<(), Request<S, R>> {
        let reads = matches!(request.rma, Rma::Read { .. });
        if request.streamed.is_none() {
            // The target does the opposite to our memory.
            let access = if reads { Access::Write } else { Access::Read };
            let exposes = request.may_skip_frames()
                && self.may_expose()
                && Exposed::suits(io, request.rma.len(), access);
            let is_streamed_read = request.rma.output_len() > MAX_EAGER && !exposes;
            if self.reach == Reach::Trying || self.overtakable > 0 && !is_streamed_read {
                return Err(request);
            }
            if exposes {
                return self.start_exposed(io, request);
            }
        }
        if Self::write(io, &mut request).is_err() {
            return Err(request);
        }
        self.overtakable += usize::from(request.rma.output_len() > MAX_EAGER);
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
            return self.start_served(io, Request { needs_frames: true, ..*request });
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
                (InFlight::Reported(_), Status::Done) => Ok(()),
                (InFlight::Framed(_) | InFlight::Reported(_), Status::Denied) => Err(Error::Denied),
                (InFlight::Framed(Rma::Write { .. }), Status::Fault) => Err(Error::Device),
                (InFlight::Framed(_) | InFlight::Reported(_), _) => return Err(UNASKED),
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
            InFlight::Framed(rma) => self.overtakable -= usize::from(rma.output_len() > MAX_EAGER),
            InFlight::Reported(_) => {}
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
        let accesses = self.one_sided.into_iter().flat_map(|it| it.finish());
        self.in_flight.into_iter().map(InFlight::into_rma).chain(accesses).collect()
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
