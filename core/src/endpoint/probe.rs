//! Probes: tagged receives with `FI_PEEK`, `FI_CLAIM` or `FI_DISCARD`.

use weft_sys::*;

use super::call::{Call, When};
use super::recv;
use super::state::EndpointState;
use crate::completion::completions::Completions;
use crate::domain::av::cache::Resolved;
use crate::error::{Result, ensure, error};
use crate::op::buffers::Buffers;
use crate::op::message::{Envelope, Filter};
use crate::provider::{ClaimOf, Endpoint, EndpointOf, Provider};

/// An unexpected message, with its claim if it was taken out of its queue.
pub(super) type Found<P> = Option<(Envelope, Option<ClaimOf<P>>)>;

/// Probes the provider's own queue of unexpected messages.
pub(crate) fn probe<P: Provider>(
    endpoint: &mut EndpointState<P>,
    call: Call<'_>,
    filter: Filter<'_>,
) -> Result<()> {
    probe_with(endpoint, call, filter, |provider, filter, take| match take {
        true => provider.claim(filter).map(|(claim, envelope)| (envelope, Some(claim))),
        false => provider.peek(filter).map(|envelope| (envelope, None)),
    })
}

/// Probes the queue that `find` searches. Its last argument says whether to take the message out.
pub(super) fn probe_with<P: Provider>(
    endpoint: &mut EndpointState<P>,
    call: Call<'_>,
    filter: Filter<'_>,
    find: impl FnOnce(&mut EndpointOf<P>, Filter<'_>, bool) -> Found<P>,
) -> Result<()> {
    endpoint.ensure_ready(FI_RECV, endpoint.receives(), "receive")?;
    recv::check_flags::<P>(call, filter)?;
    let [peek, claim, discard] = [FI_PEEK, FI_CLAIM, FI_DISCARD].map(|bit| call.flags & bit != 0);
    let context = call.context;
    ensure!(!discard || peek != claim, BADFLAGS, "FI_DISCARD needs one of FI_PEEK and FI_CLAIM");
    ensure!(!claim || context != 0, INVAL, "FI_CLAIM needs a context");
    if !peek {
        return finish_claim(endpoint, call, filter);
    }

    let taken = claim && endpoint.claims.contains_key(&context);
    ensure!(!taken, INVAL, "context {context:#x} has already claimed a message");
    let source = endpoint.resolve_source(call.peer)?;
    let filter = Filter { source: source.as_ref().map(Resolved::peer), ..filter };
    let EndpointState { provider, bindings, claims, .. } = endpoint;
    let done = &mut Completions { bindings };
    let found = find(provider, filter, claim || discard);
    let envelope = found.as_ref().map(|&(envelope, _)| envelope);
    match found {
        Some((_, Some(claimed))) if discard => {
            return start_discard::<P>(provider, claimed, call, filter, done);
        }
        Some((envelope, Some(claimed))) => _ = claims.insert(context, (claimed, envelope)),
        _ => {}
    }
    done.peeked(context, filter.tag, envelope);
    Ok(())
}

/// A discard is a receive with no room. So it completes only once the sender is sure to hear of it,
/// and the program may then close.
fn start_discard<P: Provider>(
    provider: &mut EndpointOf<P>,
    claim: ClaimOf<P>,
    call: Call<'_>,
    filter: Filter<'_>,
    done: &mut Completions<'_>,
) -> Result<()> {
    done.lend(FI_RECV, recv::operation(call, filter, Buffers::none(), FI_PEEK), |op, done| {
        provider.recv_claimed(claim, op, done);
        Ok(())
    })
}

/// Receives or discards a claimed message. Only its context names it: Open MPI passes any address.
fn finish_claim<P: Provider>(
    endpoint: &mut EndpointState<P>,
    call: Call<'_>,
    filter: Filter<'_>,
) -> Result<()> {
    let EndpointState { provider, bindings, claims, .. } = endpoint;
    let (context, keep) = (call.context, call.flags & FI_DISCARD == 0);
    let buffers =
        keep.then(|| call.buffers.check(&mut bindings.pool, &bindings.hmem)).transpose()?;
    let unknown = || error!(INVAL, "no message was claimed with context {context:#x}");
    let (claim, _) = claims.remove(&context).ok_or_else(unknown)?;
    let done = &mut Completions { bindings };
    if let Some(buffers) = buffers {
        let completion = call.completion(done.bindings.rx.completion_flag, When::Now);
        done.lend(FI_RECV, recv::operation(call, filter, buffers, completion), |op, done| {
            provider.recv_claimed(claim, op, done);
            Ok(())
        })
    } else {
        start_discard::<P>(provider, claim, call, filter, done)
    }
}
