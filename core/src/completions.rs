//! Where operations end.

use std::net::SocketAddr;

use slab::Slab;
use weft_sys::*;

use crate::av::AddressVector;
use crate::cm::Tap;
use crate::counter::{Bindings, Counter, WeakCounter};
use crate::cq::{CompletionQueue, Entry, Failure};
use crate::multi_recv::{Account, Ledger};
use crate::op::{Buffers, Pool};
use crate::region::{REMOTE, Regions};
use crate::{Envelope, Errno, Error, RecvOp, Result, SendOp};

/// The key of an object that is not bound.
pub(crate) const UNBOUND: usize = usize::MAX;

/// The flags of an operation that are no part of its entry.
const PRIVATE: u64 = FI_COMPLETION | FI_TRIGGER | FI_MULTI_RECV;

/// The objects of a domain that operations end in.
#[derive(Debug, Default)]
pub(crate) struct Sinks {
    pub(crate) cqs: Slab<CompletionQueue>,
    pub(crate) counters: Slab<Counter>,
    pub(crate) regions: Regions,
    pub(crate) ledger: Ledger,
    counters_opened: u64,
}

impl Sinks {
    pub(crate) fn open_counter(&mut self) -> WeakCounter {
        self.counters_opened += 1;
        let serial = self.counters_opened;
        WeakCounter { key: self.counters.insert(Counter { serial, ..Counter::default() }), serial }
    }

    /// The key of `counter`, if it is still open.
    pub(crate) fn upgrade(&self, counter: WeakCounter) -> Option<usize> {
        (self.counters.get(counter.key)?.serial == counter.serial).then_some(counter.key)
    }

    /// Counts the end of an operation, unless `counter` is [`UNBOUND`].
    #[inline(always)]
    pub(crate) fn count(&mut self, counter: usize, success: bool) {
        if counter != UNBOUND {
            let Counter { successes, errors, .. } = &mut self.counters[counter];
            let count = if success { successes } else { errors };
            *count = count.wrapping_add(1);
        }
    }
}

/// What an endpoint keeps in order to end its operations.
#[derive(Debug)]
pub(crate) struct Outlet {
    pub(crate) av: usize,
    pub(crate) tx_cq: usize,
    pub(crate) rx_cq: usize,
    pub(crate) counters: Bindings,
    /// `FI_SOURCE` and `FI_SOURCE_ERR`, if the program asked for them.
    sources: u64,
    /// `FI_REMOTE_READ` and `FI_REMOTE_WRITE`, if peers may do that.
    pub(crate) rights: u64,
    /// The operations of each direction that the provider holds.
    sending: usize,
    receiving: usize,
    pub(crate) pool: Pool,
    pub(crate) tap: Option<Tap>,
}

impl Outlet {
    pub(crate) fn new(caps: u64) -> Self {
        Self {
            av: UNBOUND,
            tx_cq: UNBOUND,
            rx_cq: UNBOUND,
            counters: Bindings::NONE,
            sources: caps & (FI_SOURCE | FI_SOURCE_ERR),
            rights: caps & REMOTE,
            sending: 0,
            receiving: 0,
            pool: Pool::default(),
            tap: None,
        }
    }

    #[inline(always)]
    pub(crate) fn held(&mut self, side: u64) -> &mut usize {
        if side == FI_RECV { &mut self.receiving } else { &mut self.sending }
    }

    #[inline(always)]
    pub(crate) fn hold(&mut self, side: u64, change: isize) {
        let held = self.held(side);
        *held = held.wrapping_add_signed(change);
    }
}

/// Ends an endpoint's operations, in the completion queues and counters that are bound to it.
#[derive(Debug)]
pub struct Completions<'a> {
    pub(crate) outlet: &'a mut Outlet,
    pub(crate) sinks: &'a mut Sinks,
    pub(crate) avs: &'a Slab<AddressVector>,
}

impl Completions<'_> {
    /// Gives the provider an operation of `side`, which it holds unless `start` fails.
    #[inline(always)]
    pub(crate) fn lend(
        mut self,
        side: u64,
        start: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.outlet.hold(side, 1);
        start(&mut self).inspect_err(|_| self.outlet.hold(side, -1))
    }

    /// A send has reached its completion level.
    #[inline(always)]
    pub fn sent(&mut self, op: SendOp) {
        let SendOp { buffers, context, flags } = op;
        if flags & (FI_SEND | FI_TRIGGER) != FI_SEND {
            return self.finish(buffers, context, flags, Ok(()));
        }
        self.outlet.pool.recycle(buffers);
        self.outlet.hold(FI_TRANSMIT, -1);
        self.sinks.count(self.outlet.counters.of(FI_SEND), true);
        if flags & FI_COMPLETION != 0 {
            self.sinks.cqs[self.outlet.tx_cq].push(Entry::bare(context, flags & !FI_COMPLETION));
        }
    }

    /// A send has failed.
    #[cold]
    pub fn send_failed(&mut self, op: SendOp, error: Error) {
        self.finish(op.buffers, op.context, op.flags, Err(error));
    }

    /// A read, or an atomic operation with a result, has ended.
    #[inline]
    pub fn fetched(&mut self, op: RecvOp, result: Result<()>) {
        self.finish(op.buffers, op.context, op.flags.into(), result);
    }

    /// Ends any operation that this side began.
    #[inline(never)]
    fn finish(&mut self, buffers: Buffers, context: usize, flags: u64, result: Result<()>) {
        let counter = buffers.counter();
        self.outlet.pool.recycle(buffers);
        if flags == 0 {
            return;
        }
        self.outlet.hold(FI_TRANSMIT, -1);
        if let Err(error) = result {
            return self.not_started(context, flags, counter, error);
        }
        self.tally(flags, counter, true);
        if flags & FI_COMPLETION != 0 {
            self.sinks.cqs[self.outlet.tx_cq].push(Entry::bare(context, flags & !PRIVATE));
        }
    }

    /// Fails an operation that the provider does not hold.
    #[cold]
    pub(crate) fn not_started(
        &mut self,
        context: usize,
        flags: u64,
        counter: Option<WeakCounter>,
        error: Error,
    ) {
        self.tally(flags, counter, false);
        let cq = if flags & FI_RECV != 0 { self.outlet.rx_cq } else { self.outlet.tx_cq };
        self.sinks.cqs[cq].fail(Failure::new(Entry::bare(context, flags & !PRIVATE), error));
    }

    /// Counts an end. Deferred work has its `own` counter, and the endpoint's only on request.
    #[inline]
    fn tally(&mut self, flags: u64, own: Option<WeakCounter>, success: bool) {
        let own = own.and_then(|counter| self.sinks.upgrade(counter)).unwrap_or(UNBOUND);
        self.sinks.count(own, success);
        let bound = self.outlet.counters.of(flags);
        if flags & (FI_TRIGGER | FI_COMPLETION) != FI_TRIGGER && bound != own {
            self.sinks.count(bound, success);
        }
    }

    /// A receive holds its message, or as much as fits: the program is told of a truncation.
    #[inline(always)]
    pub fn received(&mut self, op: RecvOp, envelope: Envelope<impl Into<SocketAddr>>) {
        let flags = u64::from(op.flags);
        let plain = flags & PRIVATE == FI_COMPLETION;
        if !plain || envelope.len > op.len() || self.outlet.sources != 0 {
            return self.received_rare(op, envelope);
        }
        let entry = describe(op.context, flags, op.address(), &envelope);
        self.outlet.pool.recycle(op.buffers);
        self.outlet.hold(FI_RECV, -1);
        self.sinks.count(self.outlet.counters.of(FI_RECV), true);
        self.rx_cq().push(entry);
    }

    #[cold]
    #[inline(never)]
    fn received_rare(&mut self, op: RecvOp, envelope: Envelope<impl Into<SocketAddr>>) {
        let mut entry = describe(op.context, op.flags.into(), op.address(), &envelope);
        let (room, report) = (op.len(), u64::from(op.flags) & FI_COMPLETION != 0);
        self.tally(op.flags.into(), op.buffers.counter(), entry.len <= room);
        let withdrawn = self.retire(op, &mut entry);
        if entry.len > room {
            let sent = std::mem::replace(&mut entry.len, room);
            let cause = format_args!("a message of {sent} bytes met a receive of {room}");
            let error = Errno::TRUNC.because(cause);
            entry.source = self.source(envelope.source).unwrap_or(FI_ADDR_NOTAVAIL);
            self.rx_cq().fail(Failure { overflow: sent - room, ..Failure::new(entry, error) });
        } else if report || entry.flags & FI_MULTI_RECV != 0 {
            self.arrived(entry, envelope.source);
        }
        if let Some(failure) = withdrawn {
            self.rx_cq().fail(failure);
        }
    }

    /// A receive has failed.
    #[cold]
    pub fn recv_failed(&mut self, op: RecvOp, error: Error) {
        let flags = u64::from(op.flags) & !PRIVATE;
        let entry = Entry { tag: op.tag, buf: op.address(), ..Entry::bare(op.context, flags) };
        let mut failure = Failure::new(entry, error);
        self.tally(op.flags.into(), op.buffers.counter(), false);
        let withdrawn = if op.is_multi() && op.carved().is_some() {
            failure.entry.flags |= FI_MULTI_RECV;
            self.sinks.ledger.withdraw(&op, failure);
            self.retire(op, &mut Entry::default())
        } else {
            let withdrawn = self.retire(op, &mut failure.entry);
            self.rx_cq().fail(failure);
            withdrawn
        };
        if let Some(failure) = withdrawn {
            self.rx_cq().fail(failure);
        }
    }

    /// Reports the message that a peek found, or that it found none.
    pub(crate) fn peeked(&mut self, context: usize, tag: u64, found: Option<Envelope>) {
        const FLAGS: u64 = FI_TAGGED | FI_RECV;
        let Some(envelope) = found else {
            let entry = Entry { tag, ..Entry::bare(context, FLAGS) };
            return self.rx_cq().fail(Failure::new(entry, Errno::NOMSG.into()));
        };
        let source = self.source(envelope.source).unwrap_or(FI_ADDR_NOTAVAIL);
        self.rx_cq().push(Entry { source, ..describe(context, FLAGS, 0, &envelope) });
    }

    /// Ends `op`. The last part of a multi-receive buffer gives that back: by its own `entry`, or by
    /// the failure that is returned, which is to follow the entry.
    fn retire(&mut self, op: RecvOp, entry: &mut Entry) -> Option<Failure> {
        // The provider is lent an endpoint's own buffer once, and a shared one piece by piece.
        let lent_once = op.is_multi() && !self.sinks.ledger.is_shared(&op);
        let closed = if op.is_multi() { self.sinks.ledger.end(&op) } else { None };
        if !lent_once || closed.is_some() {
            self.outlet.hold(FI_RECV, -1);
        }
        self.outlet.pool.recycle(op.buffers);
        let Account { withdrawn, .. } = closed?;
        if withdrawn.is_none() {
            entry.flags |= FI_MULTI_RECV;
        }
        withdrawn
    }

    /// Reports what a peer sent, with its source if the program asked for that.
    pub(crate) fn arrived(&mut self, entry: Entry, from: impl Into<SocketAddr>) {
        match self.source(from) {
            Ok(source) => self.rx_cq().push(Entry { source, ..entry }),
            Err(stranger) if self.outlet.sources & FI_SOURCE_ERR != 0 => {
                let failure = Failure::new(entry, Errno::ADDRNOTAVAIL.into());
                self.rx_cq().fail(Failure { stranger: Some(stranger), ..failure });
            }
            Err(_) => self.rx_cq().push(entry),
        }
    }

    /// What an entry calls a sender, or its address if the address vector does not have it.
    fn source(&self, address: impl Into<SocketAddr>) -> Result<fi_addr_t, SocketAddr> {
        if self.outlet.sources == 0 {
            return Ok(FI_ADDR_NOTAVAIL);
        }
        let address = address.into();
        self.avs[self.outlet.av].name(address).ok_or(address)
    }

    #[inline(always)]
    fn rx_cq(&mut self) -> &mut CompletionQueue {
        &mut self.sinks.cqs[self.outlet.rx_cq]
    }
}

#[inline(always)]
fn describe<A>(context: usize, flags: u64, buf: usize, envelope: &Envelope<A>) -> Entry {
    let has_data = if envelope.data.is_some() { FI_REMOTE_CQ_DATA } else { 0 };
    Entry {
        context,
        flags: flags & !PRIVATE | has_data,
        len: envelope.len,
        buf,
        data: envelope.data.unwrap_or(0),
        tag: envelope.tag,
        source: FI_ADDR_NOTAVAIL,
    }
}
