//! Probes: tagged receives with `FI_PEEK`, `FI_CLAIM` or `FI_DISCARD`.

use weft_sys::*;

use super::call::{Call, When};
use super::recv;
use super::state::EndpointState;
use crate::completion::completions::Completions;
use crate::domain::av::cache::Resolved;
use crate::error::{Result, ensure, error};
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
    let found = find(provider, filter, claim || discard).map(|(envelope, claimed)| {
        match claimed {
            Some(claimed) if discard => provider.discard(claimed, done),
            Some(claimed) => _ = claims.insert(context, (claimed, envelope)),
            None => {}
        }
        envelope
    });
    done.peeked(context, filter.tag, found);
    Ok(())
}

/// Receives or discards a claimed message. Only its context names it: Open MPI passes any address.
fn finish_claim<P: Provider>(
    endpoint: &mut EndpointState<P>,
    call: Call<'_>,
    filter: Filter<'_>,
) -> Result<()> {
    let EndpointState { provider, bindings, claims, .. } = endpoint;
    let (context, keep) = (call.context, call.flags & FI_DISCARD == 0);
    let buffers = keep.then(|| call.buffers.check(&mut bindings.pool)).transpose()?;
    let unknown = || error!(INVAL, "no message was claimed with context {context:#x}");
    let (claim, envelope) = claims.remove(&context).ok_or_else(unknown)?;
    let done = &mut Completions { bindings };
    if let Some(buffers) = buffers {
        let completion = call.completion(done.bindings.rx.completion_flag, When::Now);
        done.lend(FI_RECV, recv::operation(call, filter, buffers, completion), |op, done| {
            provider.recv_claimed(claim, op, done);
            Ok(())
        })
    } else {
        provider.discard(claim, done);
        done.peeked(context, filter.tag, Some(envelope));
        Ok(())
    }
}
