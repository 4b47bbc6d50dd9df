//! Sends and injects.

use weft_sys::*;

use super::call::{Call, LEVELS, When, ensure_cq_data, message_kind};
use super::limits::Kind;
use super::state::EndpointState;
use super::transfer::{Transfer, Transmit};
use crate::completion::bindings::Bindings;
use crate::completion::completions::Completions;
use crate::error::{Result, ensure_flags};
use crate::op::buffers::Buffers;
use crate::op::message::{Header, Level, Peer};
use crate::op::transfer::SendOp;
use crate::provider::{Endpoint, EndpointOf, Provider};

/// Offers an inject to the provider's fast path.
#[inline(always)]
pub(crate) fn try_inject<P: Provider>(
    endpoint: &mut EndpointState<P>,
    to: fi_addr_t,
    header: Header,
    payload: &[u8],
) -> bool {
    endpoint.used = true;
    let allowed = header.data.is_none() || P::CAPABILITIES.cq_data_size > 0;
    allowed && endpoint.fast.inject && endpoint.provider.try_inject(to as usize, header, payload)
}

/// An [`inject`] to a peer that the endpoint has used before.
#[inline(always)]
pub(crate) fn inject_plain<P: Provider>(
    endpoint: &mut EndpointState<P>,
    to: fi_addr_t,
    header: Header,
    payload: &[u8],
) -> Option<Result<()>> {
    let EndpointState { provider, bindings, addresses, fast, used, limits, .. } = endpoint;
    let fits = payload.len() <= limits.longest_inject(Kind::of_message(header.tagged));
    let to = addresses.get(to).filter(|_| fast.send.is_open() && fits)?;
    *used = true;
    Some(inject_to::<P>(provider, bindings, to, header, payload))
}

pub(crate) fn inject<P: Provider>(
    endpoint: &mut EndpointState<P>,
    to: fi_addr_t,
    header: Header,
    payload: &[u8],
) -> Result<()> {
    endpoint.ensure_ready(FI_TRANSMIT, endpoint.caps & FI_SEND != 0, "send")?;
    endpoint.limits.ensure_injectable(Kind::of_message(header.tagged), payload.len())?;
    let to = endpoint.resolve_destination(to)?;
    endpoint.used = true;
    inject_to::<P>(&mut endpoint.provider, &mut endpoint.bindings, to.peer(), header, payload)
}

#[inline(always)]
fn inject_to<P: Provider>(
    provider: &mut EndpointOf<P>,
    bindings: &mut Bindings,
    to: Peer<'_>,
    header: Header,
    payload: &[u8],
) -> Result<()> {
    ensure_cq_data::<P>(header.data)?;
    provider.inject(to, header, payload, &mut Completions { bindings })?;
    bindings.counters.count(FI_SEND, true);
    Ok(())
}

/// A send of one buffer, with no fence, trigger or `FI_INJECT`.
#[inline(always)]
pub(crate) fn send_plain<P: Provider>(
    endpoint: &mut EndpointState<P>,
    call: Call<'_>,
    header: Header,
) -> Option<Result<()>> {
    let EndpointState { provider, bindings, addresses, fast, used, limits, .. } = endpoint;
    let desc = call.buffers.desc(0, &bindings.hmem);
    if !fast.send.admits(desc) || call.flags & !plain_flags::<P>(header) != 0 {
        return None;
    }
    ensure_cq_data::<P>(header.data).ok()?;
    let to = addresses.get(call.peer)?;
    let longest = limits.longest(Kind::of_message(header.tagged));
    let buffers = call.buffers.contiguous().filter(|buffers| buffers.len() <= longest)?;
    let op =
        operation(call, header, buffers, call.completion(bindings.tx.completion_flag, When::Now));
    *used = true;
    Some(Completions { bindings }.start(
        FI_TRANSMIT,
        op,
        #[inline(always)]
        |op, done| provider.send(to, header, level(call.flags), op, done),
    ))
}

/// Checks a send with any flags and buffers.
pub(crate) fn prepare<P: Provider>(
    endpoint: &mut EndpointState<P>,
    call: Call<'_>,
    header: Header,
    when: When,
) -> Result<Transfer> {
    endpoint.ensure_ready(FI_TRANSMIT, endpoint.caps & FI_SEND != 0, "send")?;
    ensure_flags(call.flags, plain_flags::<P>(header) | P::CAPABILITIES.tx_flags())?;
    ensure_cq_data::<P>(header.data)?;
    let Bindings { tx, pool, hmem, .. } = &mut endpoint.bindings;
    let mut buffers = call.buffers.check(pool, hmem)?;
    let kind = Kind::of_message(header.tagged);
    endpoint.limits.ensure_fits(kind, buffers.len())?;
    if call.flags & FI_INJECT != 0 {
        endpoint.limits.ensure_injectable(kind, buffers.len())?;
        buffers.stage(0)?;
        buffers = buffers.copied(pool);
    }
    let op = operation(call, header, buffers, call.completion(tx.completion_flag, when));
    let op = Transmit::Send { header, level: level(call.flags), op };
    Ok(Transfer::Transmit { to: call.peer, fence: call.flags & FI_FENCE != 0, op })
}

/// The flags that ask for nothing but a completion and its level.
#[inline(always)]
const fn plain_flags<P: Provider>(header: Header) -> u64 {
    let hints = FI_MORE | FI_REMOTE_CQ_DATA | FI_SEND | message_kind(header.tagged);
    P::CAPABILITIES.tx_op_flags() & !FI_INJECT | hints
}

#[inline(always)]
fn operation(call: Call<'_>, header: Header, buffers: Buffers, completion: u64) -> SendOp {
    let flags = completion | call.flags & FI_MORE | message_kind(header.tagged) | FI_SEND;
    SendOp { buffers, context: call.context, flags }
}

/// The strongest level among `flags`, whose bits rise with their strength.
#[inline(always)]
fn level(flags: u64) -> Level {
    match flags & LEVELS {
        FI_MATCH_COMPLETE.. => Level::Match,
        FI_DELIVERY_COMPLETE.. => Level::Delivery,
        FI_TRANSMIT_COMPLETE.. => Level::Transmit,
        _ => Level::Inject,
    }
}
