//! The initiator's side of remote memory access.

use weft_sys::*;

use super::call::{Call, When, ensure_cq_data};
use super::limits::Kind;
use super::state::EndpointState;
use super::transfer::{Transfer, Transmit};
use crate::atomic::Atomic;
use crate::completion::bindings::Bindings;
use crate::error::{Result, ensure, ensure_flags};
use crate::op::iov::UserIov;
use crate::op::rma::{Rma, Target};
use crate::op::transfer::{RecvOp, SendOp};
use crate::provider::Provider;

/// What a call on remote memory has besides its [`Call`].
#[derive(Clone, Copy)]
pub(crate) struct RmaArgs<'a> {
    pub(crate) kind: RmaKind<'a>,
    pub(crate) target: Target,
    /// The bytes at the target, for a call that gives them.
    pub(crate) room: Option<usize>,
    pub(crate) data: Option<u64>,
    /// Whether it is one of the inject calls, which leave no entry and must not wait in a queue.
    pub(crate) inject: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum RmaKind<'a> {
    Write,
    Read,
    /// With the room for its result, if it fetches. The lengths have been checked.
    Atomic(Atomic, Option<UserIov<'a>>),
}

/// Checks a read, a write or an atomic operation.
#[inline(always)]
pub(crate) fn prepare<P: Provider>(
    endpoint: &mut EndpointState<P>,
    call: Call<'_>,
    remote: RmaArgs<'_>,
    when: When,
) -> Result<Transfer> {
    let RmaArgs { kind, target, room, data, inject } = remote;
    let access = match kind {
        RmaKind::Write => FI_RMA | FI_WRITE,
        RmaKind::Read => FI_RMA | FI_READ,
        RmaKind::Atomic(_, None) => FI_ATOMIC | FI_WRITE,
        RmaKind::Atomic(_, Some(_)) => FI_ATOMIC | FI_READ,
    };
    endpoint.ensure_ready(
        FI_TRANSMIT,
        endpoint.caps & access == access,
        "access memory in that way",
    )?;
    let hints = FI_MORE | FI_RMA | FI_ATOMIC | FI_READ | FI_WRITE | FI_REMOTE_CQ_DATA;
    ensure_flags(call.flags, P::CAPABILITIES.tx_flags() | hints)?;
    ensure_cq_data::<P>(data)?;

    let Bindings { tx, pool, hmem, .. } = &mut endpoint.bindings;
    let completion = if inject { 0 } else { call.completion(tx.completion_flag, when) };
    let (context, flags) = (call.context, access | completion);
    let mut buffers = call.buffers.check(pool, hmem)?;
    let len = buffers.len();
    let (limit, each) = match kind {
        RmaKind::Atomic(atomic, _) => (Kind::Atomic, len / atomic.inputs().max(1)),
        _ => (Kind::Rma, len),
    };
    endpoint.limits.ensure_fits(limit, each)?;
    ensure!(room.is_none_or(|room| len <= room), INVAL, "rma_iov is shorter than {len} bytes");
    let injects = call.flags & FI_INJECT != 0 && !matches!(kind, RmaKind::Read);
    if injects {
        endpoint.limits.ensure_injectable(limit, each)?;
        buffers.stage(0)?;
    }
    // A fetching atomic completes by its result, and a provider may still have its operands then.
    if injects || matches!(kind, RmaKind::Atomic(_, Some(_))) {
        buffers = buffers.copied(pool);
    }
    let fetch = |buffers| RecvOp::new(buffers, context, 0, flags);
    let rma = match kind {
        RmaKind::Write => Rma::Write { op: SendOp { buffers, context, flags }, data },
        RmaKind::Read => Rma::Read { op: fetch(buffers) },
        RmaKind::Atomic(atomic, result) => {
            let result = result.map(|iov| iov.check(pool, hmem)).transpose()?;
            // The operation ends with its result, so the operands have no event of their own.
            let flags = if result.is_some() { 0 } else { flags };
            let operands = SendOp { buffers, context, flags };
            Rma::Atomic { code: atomic.code(), operands, result: result.map(fetch), data }
        }
    };
    let op = Transmit::Rma { target, rma, inject };
    Ok(Transfer::Transmit { to: call.peer, fence: call.flags & FI_FENCE != 0, op })
}
