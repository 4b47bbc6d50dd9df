//! An operation on several remote segments, which goes to the provider as one for each.

use std::ops::Range;

use weft_sys::*;

use super::state::EndpointState;
use crate::completion::joins::PART;
use crate::error::{Errno, Result};
use crate::op::buffers::{Buffers, Pool};
use crate::op::message::Peer;
use crate::op::rma::{Rma, Target};
use crate::op::transfer::{RecvOp, SendOp};
use crate::provider::{Endpoint, Provider};

/// A range of a peer's memory.
#[derive(Clone, Copy)]
pub(crate) struct Segment {
    pub(crate) target: Target,
    pub(crate) len: usize,
}

/// Spreads a checked operation over `segments`, which have room for it. Returns what its end is to be
/// reported with, and the parts.
pub(super) fn split(
    rma: Rma,
    segments: &[Segment],
    pool: &mut Pool,
) -> (SendOp, Vec<(Target, Rma)>) {
    let len = match &rma {
        Rma::Write { op, .. } | Rma::Atomic { operands: op, result: None, .. } => op.len(),
        Rma::Read { op } | Rma::Atomic { result: Some(op), .. } => op.len(),
    };
    let (mut parts, mut start) = (Vec::new(), 0);
    for segment in segments {
        let end = start + segment.len.min(len - start);
        if end > start || end == len {
            parts.push((segment.target, part(&rma, start..end, len, pool)));
        }
        if end == len {
            break;
        }
        start = end;
    }
    let whole = match rma {
        Rma::Write { op, .. } | Rma::Atomic { operands: op, result: None, .. } => op,
        Rma::Read { op } | Rma::Atomic { result: Some(op), .. } => {
            SendOp { buffers: op.buffers, context: op.context, flags: op.flags.into() }
        }
    };
    (whole, parts)
}

/// The operation on `range` of the `len` bytes that `whole` reaches. The last has the remote CQ data.
fn part(whole: &Rma, range: Range<usize>, len: usize, pool: &mut Pool) -> Rma {
    // An atomic's input may be two arrays, one after the other.
    let mut cut = |buffers: &Buffers| {
        let arrays = (0..buffers.len()).step_by(len.max(1));
        buffers.part(arrays.map(|at| at + range.start..at + range.end), pool)
    };
    let last = |data: &Option<u64>| data.filter(|_| range.end == len);
    let input = |buffers, flags| SendOp { buffers, context: 0, flags };
    let output = |buffers| RecvOp::new(buffers, 0, 0, PART);
    match whole {
        Rma::Write { op, data } => {
            Rma::Write { op: input(cut(&op.buffers), PART), data: last(data) }
        }
        Rma::Read { op } => Rma::Read { op: output(cut(&op.buffers)) },
        Rma::Atomic { code, operands, result, data } => Rma::Atomic {
            code: *code,
            operands: input(cut(&operands.buffers), if result.is_some() { 0 } else { PART }),
            result: result.as_ref().map(|op| output(cut(&op.buffers))),
            data: last(data),
        },
    }
}

/// Hands the parts to the provider. Once it has one, a refusal fails `whole` in its turn.
#[cold]
pub(super) fn start<P: Provider>(
    endpoint: &mut EndpointState<P>,
    to: Peer<'_>,
    whole: SendOp,
    parts: Vec<(Target, Rma)>,
) -> Result<()> {
    let (provider, mut done) = endpoint.split();
    if done.bindings.tx.loans.count() + parts.len() > P::CAPABILITIES.queue_size.max(parts.len()) {
        return Err(Errno::AGAIN.into());
    }
    let key = done.bindings.joins.open(whole);
    let mut refusal = Ok(());
    for (index, (target, mut rma)) in parts.into_iter().enumerate() {
        match &mut rma {
            Rma::Write { op, .. } | Rma::Atomic { operands: op, result: None, .. } => {
                op.context = key;
            }
            Rma::Read { op } | Rma::Atomic { result: Some(op), .. } => op.context = key,
        }
        done.bindings.joins.add_part(key);
        refusal =
            done.start(FI_TRANSMIT, rma, |rma, done| provider.rma(to, target, rma, false, done));
        if refusal.is_err() && index == 0 {
            done.bindings.joins.abandon(key);
            return refusal;
        } else if refusal.is_err() {
            done.part_ended(key, Ok(()));
            break;
        }
    }
    done.part_ended(key, refusal);
    Ok(())
}
