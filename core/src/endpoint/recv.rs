//! Receives.

use weft_sys::*;

use super::call::{Call, LEVELS, When, message_kind};
use super::state::EndpointState;
use super::transfer::Transfer;
use crate::completion::completions::Completions;
use crate::error::{Result, ensure_flags, error, unlikely};
use crate::op::buffers::Buffers;
use crate::op::message::Filter;
use crate::op::transfer::RecvOp;
use crate::provider::{Endpoint, Provider};

/// The flags that make a tagged receive a [probe](super::probe).
pub(crate) const PROBE: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;

/// Offers a receive to the provider's fast path. Here and below, `filter` has no source yet.
#[inline(always)]
pub(crate) fn try_recv<P: Provider>(
    endpoint: &mut EndpointState<P>,
    call: Call<'_>,
    filter: Filter<'_>,
) -> bool {
    let Some(op) = plain_operation(endpoint, call, filter) else { return false };
    let from = endpoint.is_directed(call.peer).then_some(call.peer as usize);
    let EndpointState { provider, bindings, .. } = endpoint;
    let memory = op.buffers.span();
    let mut declined = false;
    let started = Completions { bindings }.lend(
        FI_RECV,
        op,
        #[inline(always)]
        |op, done| {
            // The call is made again only if this very receive has come back.
            if let Err(RecvOp { mut buffers, .. }) = provider.try_recv(filter, from, op) {
                declined = buffers.span() == memory
                    && buffers.has_no_extra()
                    && buffers.take_back(&mut done.bindings.rx.loans);
                buffers.discard();
            }
            Ok(())
        },
    );
    started.is_ok() && !declined
}

#[inline(always)]
fn plain_operation<P: Provider>(
    endpoint: &EndpointState<P>,
    call: Call<'_>,
    filter: Filter<'_>,
) -> Option<RecvOp> {
    let desc = call.buffers.desc(0, &endpoint.bindings.hmem);
    if !endpoint.fast.recv.admits(desc) || call.flags & !plain_flags(filter) != 0 {
        unlikely();
        return None;
    }
    let completion = call.completion(endpoint.bindings.rx.completion_flag, When::Now);
    Some(operation(call, filter, call.buffers.contiguous()?, completion))
}

/// A receive of one message into one buffer.
#[inline(always)]
pub(crate) fn recv_plain<P: Provider>(
    endpoint: &mut EndpointState<P>,
    call: Call<'_>,
    filter: Filter<'_>,
) -> Option<Result<()>> {
    let op = plain_operation(endpoint, call, filter)?;
    let directed = endpoint.is_directed(call.peer);
    let EndpointState { provider, bindings, addresses, .. } = endpoint;
    let source = if directed { Some(addresses.get(call.peer)?) } else { None };
    Some(Completions { bindings }.start(
        FI_RECV,
        op,
        #[inline(always)]
        |op, done| provider.recv(Filter { source, ..filter }, op, done),
    ))
}

/// Checks a receive with any buffers, which is no probe.
pub(crate) fn prepare<P: Provider>(
    endpoint: &mut EndpointState<P>,
    call: Call<'_>,
    filter: Filter<'static>,
    when: When,
) -> Result<Transfer> {
    endpoint.ensure_ready(FI_RECV, endpoint.receives(), "receive")?;
    match when {
        When::Now => check_flags::<P>(call, filter)?,
        When::Deferred if call.flags & (FI_MULTI_RECV | PROBE) != 0 => {
            return Err(error!(NOSYS, "a multi-receive or a probe cannot be deferred"));
        }
        _ => ensure_flags(call.flags, plain_flags(filter) | FI_TRIGGER)?,
    }
    let bindings = &mut endpoint.bindings;
    let buffers = call.buffers.check(&mut bindings.pool, &bindings.hmem)?;
    let mut op =
        operation(call, filter, buffers, call.completion(bindings.rx.completion_flag, when));
    if call.flags & FI_MULTI_RECV != 0 {
        bindings.multi_recvs.open(&mut op, endpoint.min_multi_recv, &mut bindings.pool)?;
    }
    Ok(Transfer::Recv { from: call.peer, filter, op })
}

/// A tagged receive may be a probe, and an untagged one a multi-receive buffer.
pub(super) fn check_flags<P: Provider>(call: Call<'_>, filter: Filter<'_>) -> Result<()> {
    let special = if filter.tagged { PROBE } else { P::CAPABILITIES.rx_op_flags() };
    ensure_flags(call.flags, plain_flags(filter) | special)
}

/// Programs pass the flags of their sends too, which ask nothing of a receive.
#[inline(always)]
const fn plain_flags(filter: Filter<'_>) -> u64 {
    FI_COMPLETION | FI_MORE | FI_REMOTE_CQ_DATA | LEVELS | message_kind(filter.tagged) | FI_RECV
}

#[inline(always)]
pub(super) fn operation(
    call: Call<'_>,
    filter: Filter<'_>,
    buffers: Buffers,
    completion: u64,
) -> RecvOp {
    RecvOp::new(
        buffers,
        call.context,
        filter.tag,
        completion | message_kind(filter.tagged) | FI_RECV,
    )
}
