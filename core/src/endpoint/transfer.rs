//! An operation whose arguments have been checked, and that has yet to reach the provider.

use std::sync::Arc;

use weft_sys::*;

use super::segments::{self, Segment};
use super::state::EndpointState;
use crate::completion::completions::Completions;
use crate::counter::Counter;
use crate::domain::av::cache::Resolved;
use crate::error::{Error, Result};
use crate::op::buffers::{Buffers, Pool};
use crate::op::message::{Filter, Header, Level};
use crate::op::rma::{Rma, Target};
use crate::op::transfer::{RecvOp, SendOp};
use crate::provider::{Endpoint, Provider};

/// Its peer is looked up when it starts, since the address vector may change while it waits.
#[derive(Debug)]
pub(crate) enum Transfer {
    Transmit { to: fi_addr_t, fence: bool, op: Transmit },
    Recv { from: fi_addr_t, filter: Filter<'static>, op: RecvOp },
}

#[derive(Debug)]
pub(crate) enum Transmit {
    Send {
        header: Header,
        level: Level,
        op: SendOp,
    },
    Rma {
        target: Target,
        rma: Rma,
        inject: bool,
    },
    /// `whole` only says how to report the end.
    Parts {
        whole: SendOp,
        parts: Vec<(Target, Rma)>,
    },
}

/// What the failure of a transfer is reported with.
pub(crate) struct FailureInfo {
    pub(crate) context: usize,
    flags: u64,
    counter: Option<Arc<Counter>>,
}

impl FailureInfo {
    pub(crate) fn fail(self, done: &mut Completions<'_>, error: Error) {
        done.failed(self.context, self.flags, self.counter.as_ref(), error);
    }
}

impl Transfer {
    /// The context, flags and buffers of the operation that ends it, after adding `more` flags.
    fn last_op(&mut self, more: u64) -> (usize, u64, &mut Buffers) {
        use {Rma::*, Transmit as T};
        match self {
            Self::Transmit {
                op:
                    T::Send { op, .. }
                    | T::Parts { whole: op, .. }
                    | T::Rma { rma: Write { op, .. } | Atomic { operands: op, result: None, .. }, .. },
                ..
            } => {
                op.flags |= more;
                (op.context, op.flags, &mut op.buffers)
            }
            Self::Recv { op, .. }
            | Self::Transmit {
                op: T::Rma { rma: Read { op } | Atomic { result: Some(op), .. }, .. },
                ..
            } => {
                op.flags |= more as u32;
                (op.context, op.flags.into(), &mut op.buffers)
            }
        }
    }

    pub(crate) fn failure_info(&mut self) -> FailureInfo {
        let (context, flags, buffers) = self.last_op(0);
        FailureInfo { context, flags, counter: buffers.counter().cloned() }
    }

    pub(crate) fn side(&self) -> u64 {
        if matches!(self, Self::Recv { .. }) { FI_RECV } else { FI_TRANSMIT }
    }

    /// Checks that its peer is known now, so that the call which queues it can report a bad one.
    pub(crate) fn check_peer<P: Provider>(&self, endpoint: &mut EndpointState<P>) -> Result<()> {
        match *self {
            Self::Transmit { to, .. } => endpoint.resolve(to).map(drop),
            Self::Recv { from, .. } => endpoint.resolve_source(from).map(drop),
        }
    }

    /// Spreads an access over several remote segments. Anything else stays as it is.
    #[cold]
    pub(crate) fn split(self, over: &[Segment], pool: &mut Pool) -> Self {
        let Self::Transmit { to, fence, op: Transmit::Rma { rma, .. } } = self else { return self };
        let (whole, parts) = segments::split(rma, over, pool);
        Self::Transmit { to, fence, op: Transmit::Parts { whole, parts } }
    }

    /// Makes it deferred work, whose end counts in `counter`.
    pub(crate) fn defer<P: Provider>(
        &mut self,
        counter: Option<Arc<Counter>>,
        endpoint: &mut EndpointState<P>,
    ) {
        self.last_op(FI_TRIGGER).2.set_counter(counter, &mut endpoint.bindings.pool);
    }

    /// Hands it to the provider.
    #[inline(always)]
    pub(crate) fn start<P: Provider>(self, endpoint: &mut EndpointState<P>) -> Result<()> {
        match self {
            Self::Transmit { to, fence, op } => op.start(endpoint, to, fence),
            Self::Recv { from, filter, op } => post(endpoint, from, filter, op),
        }
    }
}

impl Transmit {
    #[inline(always)]
    fn start<P: Provider>(
        self,
        endpoint: &mut EndpointState<P>,
        to: fi_addr_t,
        fence: bool,
    ) -> Result<()> {
        let to = endpoint.resolve_destination(to)?;
        endpoint.used = true;
        let (provider, mut done) = endpoint.split();
        if fence {
            provider.fence(to.peer(), &mut done)?;
        }
        let to = to.peer();
        match self {
            Self::Send { header, level, op } => {
                done.start(FI_TRANSMIT, op, |op, done| provider.send(to, header, level, op, done))
            }
            Self::Rma { target, rma, inject } => done
                .start(FI_TRANSMIT, rma, |rma, done| provider.rma(to, target, rma, inject, done)),
            Self::Parts { whole, parts } => segments::start(endpoint, to, whole, parts),
        }
    }
}

#[inline(never)]
fn post<P: Provider>(
    endpoint: &mut EndpointState<P>,
    from: fi_addr_t,
    filter: Filter<'_>,
    op: RecvOp,
) -> Result<()> {
    // Pieces that a shared context has carved already still need the buffer's state.
    let multi_key = (op.is_multi() && op.buffers.carved() == Some(0)).then_some(op.multi_key);
    let posted = endpoint.resolve_source(from).and_then(|source| {
        let filter = Filter { source: source.as_ref().map(Resolved::peer), ..filter };
        let (provider, mut done) = endpoint.split();
        done.start(FI_RECV, op, |op, done| provider.recv(filter, op, done))
    });
    if let (Err(_), Some(key)) = (&posted, multi_key) {
        endpoint.bindings.multi_recvs.refused(key);
    }
    posted
}
