//! The data path: a call's arguments are checked, and become an operation of the provider.
//!
//! All of it is inlined into each entry point, where the form of the call is a constant.

use weft_sys::*;

use crate::av::AddressVector;
use crate::error::{ensure, ensure_flags};
use crate::multi_recv::Owner;
use crate::op::{Buffers, Lent, Pool};
use crate::port::{Port, not_ready};
use crate::state::State;
use crate::work::{Transfer, Trigger};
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
    /// Its flags, or the endpoint's defaults for a call that takes none.
    pub(crate) flags: u64,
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

/// The flags that [`State::send`] takes. A send with any other goes by [`State::send_slowly`].
#[inline(always)]
pub(crate) const fn plain_send_flags<P: Provider>(tagged: bool) -> u64 {
    P::CAPABILITIES.tx_op_flags() & !FI_INJECT
        | FI_MORE
        | FI_REMOTE_CQ_DATA
        | kind(tagged)
        | FI_SEND
}

#[inline(always)]
pub(crate) fn ensure_carried<P: Provider>(data: Option<u64>) -> Result<()> {
    let carried = data.is_none() || P::CAPABILITIES.cq_data_size > 0;
    ensure!(carried, OPNOTSUPP, "the provider carries no remote CQ data");
    Ok(())
}

#[inline(always)]
pub(crate) fn ensure_injectable<P: Provider>(len: usize) -> Result<()> {
    let limit = P::CAPABILITIES.inject_size;
    ensure!(len <= limit, MSGSIZE, "an inject of {len} bytes exceeds inject_size, {limit}");
    Ok(())
}

#[inline(always)]
pub(crate) fn ensure_fits(len: usize, limit: usize) -> Result<()> {
    ensure!(len <= limit, MSGSIZE, "a transfer of {len} bytes exceeds max_msg_size, {limit}");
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
        self.backoff.reset();
        let Self { ports, sinks, avs, .. } = self;
        let Port { endpoint, outlet, tx, open, .. } = &mut ports[port];
        let to = avs.get(tx.av).ok_or_else(|| not_ready(*open & FI_SEND != 0, "send"))?.peer(to)?;
        ensure_carried::<P>(header.data)?;
        endpoint.inject(to, header, payload, &mut Completions { outlet, sinks, avs })?;
        sinks.count(outlet.counters.of(FI_SEND), true);
        Ok(())
    }

    /// Starts a send that has only [`plain_send_flags`].
    #[inline(always)]
    pub(crate) fn send(&mut self, port: usize, call: Call<'_>, header: Header) -> Result<()> {
        self.backoff.reset();
        let Self { ports, sinks, avs, .. } = self;
        let Port { endpoint, outlet, tx, open, max_msg_size, .. } = &mut ports[port];
        let av = avs.get(tx.av).ok_or_else(|| not_ready(*open & FI_SEND != 0, "send"))?;
        let to = av.peer(call.peer)?;
        let op = message::<P>(
            call,
            header,
            tx.flags(call.flags, None),
            *max_msg_size,
            &mut outlet.pool,
        )?;
        Completions { outlet, sinks, avs }.lend(
            FI_TRANSMIT,
            #[inline(always)]
            |done| endpoint.send(to, header, level(call.flags), op, done),
        )
    }

    /// Starts a send with any flags, or leaves it to `trigger`.
    pub(crate) fn send_slowly(
        &mut self,
        key: usize,
        call: Call<'_>,
        header: Header,
        trigger: Option<Trigger>,
    ) -> Result<()> {
        let port = &mut self.ports[key];
        port.ensure_open(FI_TRANSMIT, FI_SEND, "send")?;
        ensure_flags(
            call.flags,
            plain_send_flags::<P>(header.tagged) | P::CAPABILITIES.tx_flags(),
        )?;
        let pool = &mut port.outlet.pool;
        let mut op = message::<P>(
            call,
            header,
            port.tx.flags(call.flags, trigger),
            port.max_msg_size,
            pool,
        )?;
        if call.flags & FI_INJECT != 0 {
            ensure_injectable::<P>(op.len())?;
            op.buffers = op.buffers.copied(pool);
        }
        self.submit(key, call, Transfer::Send { header, level: level(call.flags), op }, trigger)
    }

    /// Posts a receive. `filter` has no source yet.
    #[inline(always)]
    pub(crate) fn recv(&mut self, key: usize, call: Call<'_>, filter: Filter<'_>) -> Result<()> {
        let Self { ports, sinks, avs, .. } = self;
        let port = &mut ports[key];
        port.ensure_receiving()?;
        let special = is_special_recv::<P>(call.flags, filter.tagged)?;
        let flags = port.rx.flags(call.flags, None);
        if filter.tagged && special {
            return self.probe(key, call, filter);
        }

        let filter = Filter { source: source(port, avs, call.peer)?, ..filter };
        let buffers = call.buffers.check(&mut port.outlet.pool)?;
        let op = receive(buffers, call.context, filter, flags);
        Completions { outlet: &mut port.outlet, sinks, avs }.lend(
            FI_RECV,
            #[inline(always)]
            |done| {
                if !special {
                    return port.endpoint.recv(filter, op, done);
                }
                multi_recv(&mut port.endpoint, filter, op, key, port.min_multi_recv, done)
            },
        )
    }

    /// Leaves a receive to `trigger`.
    pub(crate) fn recv_later(
        &mut self,
        key: usize,
        call: Call<'_>,
        filter: Filter<'static>,
        trigger: Trigger,
    ) -> Result<()> {
        let port = &mut self.ports[key];
        port.ensure_receiving()?;
        ensure_flags(call.flags, plain_recv_flags(filter.tagged) | FI_TRIGGER)?;
        let buffers = call.buffers.check(&mut port.outlet.pool)?;
        let op = receive(buffers, call.context, filter, port.rx.flags(call.flags, Some(trigger)));
        self.submit(key, call, Transfer::Recv { filter, op }, Some(trigger))
    }

    /// Cancels the operation with `context`, if it still waits for its trigger or its message.
    pub(crate) fn cancel(&mut self, port: usize, context: usize) {
        if self.has_chores && self.cancel_triggered(port, context) {
            return;
        }
        let (endpoint, mut done) = self.endpoint(port);
        if let Some(op) = endpoint.cancel(|op| op.context == context) {
            done.recv_failed(op, Errno::CANCELED.into());
        }
    }
}

/// Programs pass the flags of their sends too, which ask nothing of a receive.
#[inline(always)]
const fn plain_recv_flags(tagged: bool) -> u64 {
    FI_COMPLETION | FI_MORE | FI_REMOTE_CQ_DATA | LEVELS | kind(tagged) | FI_RECV
}

/// Checks the flags of a receive, and tells whether they make a tagged one a probe, or an untagged
/// one a multi-receive buffer.
#[inline(always)]
pub(crate) fn is_special_recv<P: Provider>(flags: u64, tagged: bool) -> Result<bool> {
    let special = match tagged {
        true => FI_PEEK | FI_CLAIM | FI_DISCARD,
        false => P::CAPABILITIES.rx_op_flags() & FI_MULTI_RECV,
    };
    ensure_flags(flags, plain_recv_flags(tagged) | special)?;
    Ok(flags & special != 0)
}

#[inline(always)]
fn message<P: Provider>(
    call: Call<'_>,
    header: Header,
    flags: u64,
    limit: usize,
    pool: &mut Pool,
) -> Result<SendOp> {
    ensure_carried::<P>(header.data)?;
    let buffers = call.buffers.check(pool)?;
    ensure_fits(buffers.len(), limit)?;
    let flags = flags & FI_COMPLETION | kind(header.tagged) | FI_SEND;
    Ok(SendOp { buffers, context: call.context, flags })
}

/// The sender that a receive is directed at. Without the capability, the address is ignored.
#[inline(always)]
pub(crate) fn source<'a, P: Provider>(
    port: &Port<P>,
    avs: &'a slab::Slab<AddressVector>,
    from: fi_addr_t,
) -> Result<Option<Peer<'a>>> {
    if from == FI_ADDR_UNSPEC || port.caps & FI_DIRECTED_RECV == 0 {
        return Ok(None);
    }
    avs[port.outlet.av].peer(from).map(Some)
}

#[inline(always)]
pub(crate) fn receive(buffers: Buffers, context: usize, filter: Filter<'_>, flags: u64) -> RecvOp {
    let flags = (flags & FI_COMPLETION | kind(filter.tagged) | FI_RECV) as u32;
    RecvOp { buffers, context, tag: filter.tag, flags, account: 0 }
}

#[inline(never)]
fn multi_recv(
    endpoint: &mut impl Endpoint,
    filter: Filter<'_>,
    mut op: RecvOp,
    port: usize,
    min_room: usize,
    done: &mut Completions<'_>,
) -> Result<()> {
    done.sinks.ledger.open(&mut op, Owner::Port(port), min_room, &mut done.outlet.pool)?;
    let account = op.account;
    endpoint.recv(filter, op, done).inspect_err(|_| done.sinks.ledger.refused(account))
}

#[cfg(test)]
mod tests;
