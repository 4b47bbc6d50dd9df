//! The initiator's side: the accesses that its device has under way.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::windows::Windows;
use super::{Report, Step};
use crate::link::api::{BufferAttr, Channel, Outcome, RemoteBuffer, Unavailable};
use crate::proto::io::{FrameIo, Output};
use crate::proto::region;
use crate::proto::rma::Request;
use crate::{Access, Memory, RecvBuffer, Right, Rma, SendBuffer};

/// The most accesses under way to one peer. Each may hold a registration.
const MAX_ACCESSES: usize = 64;

/// The frames that the target has yet to answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ahead {
    Nothing,
    /// Only reports, whose bytes are in place.
    Reports,
    Requests,
}

/// Why a request was not started.
pub(crate) enum Declined<S, R> {
    Later(Request<S, R>),
    /// It is to go as frames.
    Never(Request<S, R>),
}

/// What has become of the oldest access.
pub(crate) enum Ended<S, R> {
    Done(Rma<S, R>),
    /// It awaits the target's `Ack`.
    Reported(Rma<S, R>),
    /// The queue has failed, and no access is left.
    Failed {
        denied: Option<Rma<S, R>>,
        again: Vec<Request<S, R>>,
    },
}

/// Only accesses of one kind are under way together. A device may let a write pass a read, and one
/// that needs no report would end before one that does.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Kind {
    access: Access,
    reported: bool,
}

/// How an access is to go.
struct Plan {
    kind: Kind,
    attr: BufferAttr,
    remote: RemoteBuffer,
    region: u64,
}

struct Transfer<S, R> {
    /// Boxed, since the device has the address of its buffer.
    request: Box<Request<S, R>>,
    kind: Kind,
    region: u64,
    /// Set once the device has ended it.
    outcome: Option<Outcome>,
}

pub(crate) struct Accesses<S, R> {
    pub(crate) windows: Windows,
    /// Oldest first.
    transfers: VecDeque<Transfer<S, R>>,
}

impl<S: SendBuffer, R: RecvBuffer> Accesses<S, R> {
    pub(crate) fn new() -> Self {
        Self { windows: Windows::default(), transfers: VecDeque::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.transfers.len()
    }

    pub(crate) fn start<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        mut request: Request<S, R>,
        ahead: Ahead,
        memory: &mut dyn Memory,
    ) -> Result<(), Declined<S, R>> {
        let Plan { kind, attr, remote, region } = match self.plan(io, &mut request, memory) {
            Ok(plan) if self.is_turn_of(plan.kind, ahead, io.counters.sent) => plan,
            Ok(_) | Err(Unavailable::ForNow) => return Err(Declined::Later(request)),
            Err(Unavailable::ForGood) => return Err(Declined::Never(request)),
        };
        let mut request = Box::new(request);
        if !io.channel.rdma().is_some_and(|rdma| rdma.start(request.run(0), attr, remote)) {
            return Err(Declined::Never(*request));
        }
        self.transfers.push_back(Transfer { request, kind, region, outcome: None });
        io.output = Output::Ready;
        Ok(())
    }

    fn plan<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        request: &mut Request<S, R>,
        memory: &mut dyn Memory,
    ) -> Result<Plan, Unavailable> {
        let (access, has_data) = match request.rma {
            Rma::Write { data, .. } => (Access::Write, data.is_some()),
            Rma::Read { .. } => (Access::Read, false),
            Rma::Atomic { .. } => return Err(Unavailable::ForGood),
        };
        let (len, attr) = (request.rma.len(), request.attr());
        if len < io.thresholds.min_rdma || request.run(0).len() < len {
            return Err(Unavailable::ForGood);
        }
        region::introduce(&mut io.channel, attr, memory);
        if !io.channel.rdma().is_some_and(|rdma| rdma.suits(request.run(0), attr)) {
            return Err(Unavailable::ForGood);
        }
        let grant = self.windows.find(io, request.target.key)?;
        let fits =
            |start: &u64| start.checked_add(len as u64).is_some_and(|end| end <= grant.len.get());
        let start = request.target.offset.checked_sub(grant.origin.get()).filter(fits);
        let right = grant.right(access);
        let start = start.filter(|_| right != Right::Denied).ok_or(Unavailable::ForGood)?;
        let address = grant.address.get().wrapping_add(start);
        Ok(Plan {
            kind: Kind { access, reported: has_data || right == Right::Reported },
            attr,
            remote: RemoteBuffer { address, rkey: grant.rkey.get() },
            region: grant.region.get(),
        })
    }

    /// Whether an access that started now would overtake nothing, `sent` being the messages so far.
    fn is_turn_of(&self, kind: Kind, ahead: Ahead, sent: u64) -> bool {
        (ahead == Ahead::Nothing || ahead == Ahead::Reports && kind.reported)
            && self.windows.has_seen(sent)
            && self.transfers.back().is_none_or(|latest| latest.kind == kind)
            && self.transfers.front().is_none_or(|it| it.outcome != Some(Outcome::CutShort))
            && self.transfers.len() < MAX_ACCESSES
    }

    /// The oldest access, if the device has ended it, and any report of it could be written.
    pub(crate) fn next<C: Channel>(&mut self, io: &mut FrameIo<C, S, R>) -> Option<Ended<S, R>> {
        let oldest = self.transfers.front_mut()?;
        let is_news = oldest.outcome.is_none();
        let outcome = oldest.poll(io)?;
        if is_news && outcome != Outcome::Done {
            self.windows.clear();
        }
        // A window also ends when its region is refreshed. Only a close denies the access.
        let is_closed = outcome == Outcome::CutShort
            && match self.windows.find(io, oldest.request.target.key) {
                Ok(grant) => grant.region.get() != oldest.region,
                Err(Unavailable::ForNow) => return None,
                Err(Unavailable::ForGood) => true,
            };
        match outcome {
            Outcome::Done if oldest.kind.reported => {
                oldest.write_report(io)?;
                self.pop().map(Ended::Reported)
            }
            Outcome::Done => self.pop().map(Ended::Done),
            _ if is_closed => {
                let denied = self.pop();
                Some(Ended::Failed { denied, again: self.take_all() })
            }
            // As frames it gets the target's own verdict, and cannot fail in this way again.
            Outcome::CutShort | Outcome::Failed => {
                oldest.request.needs_frames = true;
                Some(Ended::Failed { denied: None, again: self.take_all() })
            }
        }
    }

    /// The same for a channel that takes no more frames.
    pub(crate) fn next_unreported<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
    ) -> Option<Rma<S, R>> {
        let oldest = self.transfers.front_mut().filter(|it| !it.kind.reported)?;
        (oldest.poll(io)? == Outcome::Done).then(|| self.pop())?
    }

    fn pop(&mut self) -> Option<Rma<S, R>> {
        self.transfers.pop_front().map(|transfer| transfer.request.rma)
    }

    fn take_all(&mut self) -> Vec<Request<S, R>> {
        self.transfers.drain(..).map(|transfer| *transfer.request).collect()
    }

    /// The unfinished accesses. The link's queues must be closed.
    pub(crate) fn finish(self) -> impl Iterator<Item = Rma<S, R>> {
        self.transfers.into_iter().map(|transfer| transfer.request.rma)
    }
}

impl<S: SendBuffer, R: RecvBuffer> Transfer<S, R> {
    fn poll<C: Channel>(&mut self, io: &mut FrameIo<C, S, R>) -> Option<Outcome> {
        if self.outcome.is_some() {
            return self.outcome;
        }
        let outcome = *self.outcome.insert(io.channel.rdma()?.poll()?);
        if outcome == Outcome::Done {
            io.counters.rma_sent += 1;
            io.counters.rdma_bytes += self.request.rma.len() as u64;
        }
        Some(outcome)
    }

    fn write_report<C: Channel>(&self, io: &mut FrameIo<C, S, R>) -> Option<()> {
        let Request { target, rma, .. } = &*self.request;
        let (step, data) = match *rma {
            Rma::Write { data: Some(data), .. } => (Step::WrittenWithData, data),
            Rma::Write { .. } => (Step::Written, 0),
            _ => (Step::Read, 0),
        };
        let len = (rma.len() as u64).into();
        let report = Report { len, data: data.into(), region: self.region.into() };
        let header = step.header([target.key, target.offset], size_of::<Report>());
        io.tx_credit.covers(0).then(|| io.write(header, report.as_bytes()).ok())??;
        io.tx_credit.spend(0);
        Some(())
    }
}
