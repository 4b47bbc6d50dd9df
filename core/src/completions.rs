//! Where operations end.

use std::net::SocketAddr;

use slab::Slab;
use weft_sys::*;

use crate::av::AddressVector;
use crate::cq::{CompletionQueue, Entry, Failure};
use crate::op::Pool;
use crate::{Envelope, Errno, Error, RecvOp, SendOp};

/// The key of an object that is not bound.
pub(crate) const UNBOUND: usize = usize::MAX;

/// The objects of a domain that are told when an operation ends.
#[derive(Debug, Default)]
pub(crate) struct Sinks {
    pub(crate) cqs: Slab<CompletionQueue>,
    pub(crate) counters: Slab<Counter>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counter {
    pub(crate) successes: u64,
    pub(crate) errors: u64,
}

impl Sinks {
    /// Counts the end of an operation, unless `counter` is [`UNBOUND`].
    #[inline(always)]
    pub(crate) fn count(&mut self, counter: usize, success: bool) {
        if counter != UNBOUND {
            let Counter { successes, errors } = &mut self.counters[counter];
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
    pub(crate) tx_counter: usize,
    pub(crate) rx_counter: usize,
    /// Whether the program asked for `FI_SOURCE`.
    pub(crate) sources: bool,
    pub(crate) pool: Pool,
    pub(crate) ledger: Slab<MultiRecv>,
}

impl Outlet {
    pub(crate) fn new(sources: bool) -> Self {
        let (pool, ledger) = Default::default();
        let [av, tx_cq, rx_cq, tx_counter, rx_counter] = [UNBOUND; 5];
        Self { av, tx_cq, rx_cq, tx_counter, rx_counter, sources, pool, ledger }
    }
}

/// The account of a multi-receive buffer, which goes back to the program when all of it has ended.
#[derive(Debug, Default)]
pub(crate) struct MultiRecv {
    /// The pieces that have ended.
    ended: u64,
    /// The pieces that were cut, which is known once the rest of the buffer has ended.
    carved: Option<u64>,
    /// The cancellation or failure of the rest. It is reported last, as a program frees the buffer then.
    withdrawn: Option<Failure>,
}

/// Ends an endpoint's operations, in the completion queues and counters that are bound to it.
#[derive(Debug)]
pub struct Completions<'a> {
    pub(crate) outlet: &'a mut Outlet,
    pub(crate) sinks: &'a mut Sinks,
    pub(crate) avs: &'a Slab<AddressVector>,
}

impl Completions<'_> {
    /// A send has reached its completion level.
    #[inline(always)]
    pub fn sent(&mut self, op: SendOp) {
        let SendOp { buffers, context, flags } = op;
        self.outlet.pool.recycle(buffers);
        self.sinks.count(self.outlet.tx_counter, true);
        if flags & FI_COMPLETION != 0 {
            self.sinks.cqs[self.outlet.tx_cq].push(Entry::bare(context, flags & !FI_COMPLETION));
        }
    }

    /// A send has failed.
    #[cold]
    pub fn send_failed(&mut self, op: SendOp, error: Error) {
        let entry = Entry::bare(op.context, op.flags & !FI_COMPLETION);
        self.outlet.pool.recycle(op.buffers);
        self.sinks.count(self.outlet.tx_counter, false);
        self.sinks.cqs[self.outlet.tx_cq].fail(Failure { entry, overflow: 0, error });
    }

    /// A receive holds its message, or as much as fits: the program is told of a truncation.
    #[inline(always)]
    pub fn received(&mut self, op: RecvOp, envelope: Envelope<impl Into<SocketAddr>>) {
        let flags = u64::from(op.flags);
        let plain = flags & (FI_COMPLETION | FI_MULTI_RECV) == FI_COMPLETION;
        if !plain || envelope.len > op.len() || self.outlet.sources {
            return self.received_rare(op, envelope);
        }
        let entry = describe(op.context, flags, op.address(), &envelope);
        self.outlet.pool.recycle(op.buffers);
        self.sinks.count(self.outlet.rx_counter, true);
        self.rx_cq().push(entry);
    }

    #[cold]
    #[inline(never)]
    fn received_rare(&mut self, op: RecvOp, envelope: Envelope<impl Into<SocketAddr>>) {
        let mut entry = describe(op.context, op.flags.into(), op.address(), &envelope);
        entry.source = self.source(envelope.source);
        let (room, report) = (op.len(), u64::from(op.flags) & FI_COMPLETION != 0);
        let released = self.retire(op);
        let withdrawn = match released {
            Some(MultiRecv { withdrawn: None, .. }) => {
                entry.flags |= FI_MULTI_RECV;
                None
            }
            other => other.and_then(|account| account.withdrawn),
        };
        self.sinks.count(self.outlet.rx_counter, entry.len <= room);
        if entry.len > room {
            let sent = std::mem::replace(&mut entry.len, room);
            let cause = format_args!("a message of {sent} bytes met a receive of {room}");
            let error = Errno::TRUNC.because(cause);
            self.rx_cq().fail(Failure { entry, overflow: sent - room, error });
        } else if report || entry.flags & FI_MULTI_RECV != 0 {
            self.rx_cq().push(entry);
        }
        if let Some(failure) = withdrawn {
            self.rx_cq().fail(failure);
        }
    }

    /// A receive has failed.
    #[cold]
    pub fn recv_failed(&mut self, op: RecvOp, error: Error) {
        let flags = u64::from(op.flags) & !(FI_COMPLETION | FI_MULTI_RECV);
        let entry = Entry { tag: op.tag, buf: op.address(), ..Entry::bare(op.context, flags) };
        let mut failure = Failure { entry, overflow: 0, error };
        self.sinks.count(self.outlet.rx_counter, false);
        if op.is_multi() && op.carved().is_some() {
            failure.entry.flags |= FI_MULTI_RECV;
            self.outlet.ledger[op.ledger as usize].withdrawn = Some(failure);
            if let Some(failure) = self.retire(op).and_then(|account| account.withdrawn) {
                self.rx_cq().fail(failure);
            }
            return;
        }
        let released = self.retire(op);
        if released.as_ref().is_some_and(|account| account.withdrawn.is_none()) {
            failure.entry.flags |= FI_MULTI_RECV;
        }
        self.rx_cq().fail(failure);
        if let Some(failure) = released.and_then(|account| account.withdrawn) {
            self.rx_cq().fail(failure);
        }
    }

    /// Reports the message that a peek found, or that it found none.
    pub(crate) fn peeked(&mut self, context: usize, tag: u64, found: Option<Envelope>) {
        const FLAGS: u64 = FI_TAGGED | FI_RECV;
        let Some(envelope) = found else {
            let entry = Entry { tag, ..Entry::bare(context, FLAGS) };
            return self.rx_cq().fail(Failure { entry, overflow: 0, error: Errno::NOMSG.into() });
        };
        let source = self.source(envelope.source);
        self.rx_cq().push(Entry { source, ..describe(context, FLAGS, 0, &envelope) });
    }

    /// Ends `op`, and closes the account of its multi-receive buffer if it was the last part.
    fn retire(&mut self, op: RecvOp) -> Option<MultiRecv> {
        let (multi, key, carved) = (op.is_multi(), op.ledger as usize, op.carved());
        self.outlet.pool.recycle(op.buffers);
        if !multi {
            return None;
        }
        let account = &mut self.outlet.ledger[key];
        match carved {
            Some(_) => account.carved = carved,
            None => account.ended += 1,
        }
        (account.carved == Some(account.ended)).then(|| self.outlet.ledger.remove(key))
    }

    fn source(&self, address: impl Into<SocketAddr>) -> fi_addr_t {
        if !self.outlet.sources {
            return FI_ADDR_NOTAVAIL;
        }
        self.avs[self.outlet.av].find(address.into())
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
        flags: flags & !(FI_COMPLETION | FI_MULTI_RECV) | has_data,
        len: envelope.len,
        buf,
        data: envelope.data.unwrap_or(0),
        tag: envelope.tag,
        source: FI_ADDR_NOTAVAIL,
    }
}
