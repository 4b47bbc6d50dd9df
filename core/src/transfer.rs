//! The data path: a call's arguments are checked, and become an operation of the provider.
//!
//! All of it is inlined into each entry point, where the form of the call is a constant.

use weft_sys::*;

use crate::av::AddressVector;
use crate::completions::{MultiRecv, UNBOUND};
use crate::error::{ensure, error};
use crate::op::{Buffers, Lent};
use crate::port::{Port, ensure_flags, not_ready};
use crate::state::State;
use crate::{
    Completions, Endpoint, Errno, Filter, Header, Level, Peer, Provider, RecvOp, Result, SendOp,
};

const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

/// What every send and receive is called with.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) buffers: Lent<'a>,
    pub(crate) peer: fi_addr_t,
    pub(crate) context: usize,
    /// Its flags, or `None` for a call that takes the endpoint's defaults.
    pub(crate) flags: Option<u64>,
}

#[inline(always)]
const fn kind(tagged: bool) -> u64 {
    if tagged { FI_TAGGED } else { FI_MSG }
}

#[inline(always)]
fn level(flags: u64) -> Level {
    match flags & LEVELS {
        FI_MATCH_COMPLETE.. => Level::Match,
        FI_DELIVERY_COMPLETE.. => Level::Delivery,
        FI_TRANSMIT_COMPLETE.. => Level::Transmit,
        _ => Level::Inject,
    }
}

#[inline(always)]
pub(crate) fn ensure_injectable<P: Provider>(len: usize) -> Result<()> {
    let limit = P::CAPABILITIES.inject_size;
    ensure!(len <= limit, MSGSIZE, "an inject of {len} bytes exceeds inject_size, {limit}");
    Ok(())
}

impl<P: Provider> State<P> {
    /// Injects a payload that has passed [`ensure_injectable`].
    #[inline(always)]
    pub(crate) fn inject(
        &mut self,
        port: usize,
        to: fi_addr_t,
        header: Header,
        payload: &[u8],
    ) -> Result<()> {
        self.idle_polls = 0;
        let Self { ports, sinks, avs, .. } = self;
        let Port { endpoint, outlet, tx, enabled, .. } = &mut ports[port];
        let to = avs.get(tx.av).ok_or_else(|| not_ready(*enabled, "send"))?.peer(to)?;
        Self::ensure_carried(header)?;
        endpoint.inject(to, header, payload, &mut Completions { outlet, sinks, avs })?;
        sinks.count(outlet.tx_counter, true);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, port: usize, call: Call<'_>, header: Header) -> Result<()> {
        self.idle_polls = 0;
        let Self { ports, sinks, avs, .. } = self;
        let Port { endpoint, outlet, tx, enabled, .. } = &mut ports[port];
        let to = avs.get(tx.av).ok_or_else(|| not_ready(*enabled, "send"))?.peer(call.peer)?;
        let kind = kind(header.tagged) | FI_SEND;
        let supported = P::CAPABILITIES.tx_op_flags() | FI_MORE | FI_REMOTE_CQ_DATA | kind;
        ensure_flags(call.flags.unwrap_or(0), supported)?;
        Self::ensure_carried(header)?;

        let flags = tx.flags(call.flags);
        let mut buffers = call.buffers.check(&mut outlet.pool)?;
        let (len, limit) = (buffers.len(), P::CAPABILITIES.max_msg_size);
        ensure!(len <= limit, MSGSIZE, "a message of {len} bytes exceeds max_msg_size, {limit}");
        if flags & FI_INJECT != 0 {
            ensure_injectable::<P>(len)?;
            buffers = buffers.copied(&mut outlet.pool);
        }
        let op = SendOp { buffers, context: call.context, flags: flags & FI_COMPLETION | kind };
        endpoint.send(to, header, level(flags), op, &mut Completions { outlet, sinks, avs })
    }

    #[inline(always)]
    fn ensure_carried(header: Header) -> Result<()> {
        let carried = header.data.is_none() || P::CAPABILITIES.cq_data_size > 0;
        ensure!(carried, OPNOTSUPP, "the provider carries no remote CQ data");
        Ok(())
    }

    /// Posts a receive. `filter` has no source yet.
    #[inline(always)]
    pub(crate) fn recv(&mut self, key: usize, call: Call<'_>, filter: Filter<'_>) -> Result<()> {
        let Self { ports, sinks, avs, .. } = self;
        let port = &mut ports[key];
        if port.rx.av == UNBOUND {
            return Err(not_ready(port.enabled, "receive"));
        }
        // Programs pass the flags of their sends too, which ask nothing of a receive.
        let idle = FI_MORE | FI_REMOTE_CQ_DATA | LEVELS | kind(filter.tagged) | FI_RECV;
        let special = match filter.tagged {
            true => FI_PEEK | FI_CLAIM | FI_DISCARD,
            false => P::CAPABILITIES.rx_op_flags() & FI_MULTI_RECV,
        };
        ensure_flags(call.flags.unwrap_or(0), FI_COMPLETION | special | idle)?;
        let flags = port.rx.flags(call.flags);
        if filter.tagged && call.flags.is_some() && flags & special != 0 {
            return self.probe(key, call, filter, flags);
        }

        let filter = Filter { source: source(port, avs, call.peer)?, ..filter };
        let buffers = call.buffers.check(&mut port.outlet.pool)?;
        let op = receive(buffers, call.context, filter, flags);
        let mut done = Completions { outlet: &mut port.outlet, sinks, avs };
        if !filter.tagged && flags & special != 0 {
            return multi_recv(&mut port.endpoint, filter, op, port.min_multi_recv, &mut done);
        }
        port.endpoint.recv(filter, op, &mut done)
    }

    /// A tagged receive with `FI_PEEK`, `FI_CLAIM` or `FI_DISCARD`.
    #[inline(never)]
    fn probe(&mut self, key: usize, call: Call<'_>, filter: Filter<'_>, flags: u64) -> Result<()> {
        let [peek, claim, discard] = [FI_PEEK, FI_CLAIM, FI_DISCARD].map(|bit| flags & bit != 0);
        let context = call.context;
        ensure!(
            !discard || peek != claim,
            BADFLAGS,
            "FI_DISCARD needs one of FI_PEEK and FI_CLAIM"
        );
        ensure!(!claim || context != 0, INVAL, "FI_CLAIM needs a context");
        let Self { ports, sinks, avs, .. } = self;
        let port = &mut ports[key];

        // A claim is known by its context alone: Open MPI passes any address.
        if !peek {
            let buffers =
                (!discard).then(|| call.buffers.check(&mut port.outlet.pool)).transpose()?;
            let unknown = || error!(INVAL, "no message was claimed with context {context:#x}");
            let (claimed, envelope) = port.claims.remove(&context).ok_or_else(unknown)?;
            let done = &mut Completions { outlet: &mut port.outlet, sinks, avs };
            if let Some(buffers) = buffers {
                port.endpoint.recv_claimed(claimed, receive(buffers, context, filter, flags), done);
            } else {
                port.endpoint.discard(claimed, done);
                done.peeked(context, filter.tag, Some(envelope));
            }
            return Ok(());
        }

        let taken = claim && port.claims.contains_key(&context);
        ensure!(!taken, INVAL, "context {context:#x} has already claimed a message");
        let filter = Filter { source: source(port, avs, call.peer)?, ..filter };
        let done = &mut Completions { outlet: &mut port.outlet, sinks, avs };
        port.endpoint.progress(done);
        let found = if claim || discard {
            port.endpoint.claim(filter).map(|(claimed, envelope)| {
                if discard {
                    port.endpoint.discard(claimed, done);
                } else {
                    port.claims.insert(context, (claimed, envelope));
                }
                envelope
            })
        } else {
            port.endpoint.peek(filter)
        };
        done.peeked(context, filter.tag, found);
        Ok(())
    }

    /// Cancels a receive, if one with `context` is still waiting for its message.
    pub(crate) fn cancel(&mut self, port: usize, context: usize) {
        let Self { ports, sinks, avs, .. } = self;
        let Port { endpoint, outlet, .. } = &mut ports[port];
        if let Some(op) = endpoint.cancel(|op| op.context == context) {
            Completions { outlet, sinks, avs }.recv_failed(op, Errno::CANCELED.into());
        }
    }
}

/// The sender that a receive is directed at. Without the capability, the address is ignored.
#[inline(always)]
fn source<'a, P: Provider>(
    port: &Port<P>,
    avs: &'a slab::Slab<AddressVector>,
    from: fi_addr_t,
) -> Result<Option<Peer<'a>>> {
    if from == FI_ADDR_UNSPEC || port.caps & FI_DIRECTED_RECV == 0 {
        return Ok(None);
    }
    avs[port.rx.av].peer(from).map(Some)
}

#[inline(always)]
fn receive(buffers: Buffers, context: usize, filter: Filter<'_>, flags: u64) -> RecvOp {
    let flags = (flags & FI_COMPLETION | kind(filter.tagged) | FI_RECV) as u32;
    RecvOp { buffers, context, tag: filter.tag, flags, ledger: 0 }
}

#[inline(never)]
fn multi_recv(
    endpoint: &mut impl Endpoint,
    filter: Filter<'_>,
    mut op: RecvOp,
    min_room: usize,
    done: &mut Completions<'_>,
) -> Result<()> {
    ensure!(op.buffers.is_contiguous(), INVAL, "a multi-receive buffer must be contiguous");
    let key = done.outlet.ledger.insert(MultiRecv::default());
    op.make_multi(key as u32, min_room, &mut done.outlet.pool);
    endpoint.recv(filter, op, done).inspect_err(|_| drop(done.outlet.ledger.try_remove(key)))
}

#[cfg(test)]
mod tests;
