//! How a provider completes its operations.

use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;

use weft_sys::*;

use super::bindings::Bindings;
use super::cq::{Entry, Failure};
use super::eq::Event;
use super::joins::PART;
use super::multi_recv::{self, MultiRecv};
use crate::counter::Counter;
use crate::error::{Errno, Error, Result, cold};
use crate::hmem::staging::Staging;
use crate::op::buffers::Buffers;
use crate::op::cm::CmEvent;
use crate::op::loan::{KEPT_IN_PANIC, Loans, Span};
use crate::op::message::Envelope;
use crate::op::transfer::{Operation, RecvOp, SendOp};
use crate::sync::lock;

/// The flags of an operation that are no part of its entry.
const PRIVATE: u64 = FI_COMPLETION | FI_TRIGGER | FI_MULTI_RECV | FI_MORE;

/// Ends an endpoint's operations, in the completion queues and counters that are bound to it.
#[derive(Debug)]
pub struct Completions<'a> {
    pub(crate) bindings: &'a mut Bindings,
}

impl Completions<'_> {
    /// [Lends](Self::lend) an operation, if there is memory for its entry: its end cannot fail.
    #[inline(always)]
    pub(crate) fn start<T: Operation>(
        &mut self,
        side: u64,
        op: T,
        start: impl FnOnce(T, &mut Completions<'_>) -> Result<()>,
    ) -> Result<()> {
        self.bindings.side(side).reserve()?;
        self.lend(side, op, start)
    }

    /// Lends the provider an operation of `side`. After an error, the program has its buffers back.
    #[inline(always)]
    pub(crate) fn lend<T: Operation>(
        &mut self,
        side: u64,
        mut op: T,
        start: impl FnOnce(T, &mut Completions<'_>) -> Result<()>,
    ) -> Result<()> {
        // No drop has this span: the other parts of a carved buffer may still be out.
        let memory = if op.is_whole() { op.buffers().span() } else { (0, 0) };
        op.buffers().mark(&self.bindings.side(side).loans);
        let unwinding = Unwinding { bindings: self.bindings, side, memory };
        let started = start(op, &mut Completions { bindings: &mut *unwinding.bindings });
        mem::forget(unwinding);
        // Counted last, so that a fast path which declines has nothing to undo.
        self.bindings.side(side).loans.add();
        started.or_else(|error| refused(&self.bindings.side(side).loans, memory, error))
    }

    /// Ends the loan of an operation of `side`. Returns false, and logs it, if it is none of that side's.
    #[inline(always)]
    fn take_back(&mut self, side: u64, buffers: &mut Buffers) -> bool {
        buffers.take_back(&mut self.bindings.side(side).loans) || {
            cold(|| tracing::error!("the provider ended an operation where it was not started"));
            false
        }
    }

    /// A send has reached its completion level.
    #[inline(always)]
    pub fn sent(&mut self, op: SendOp) {
        let SendOp { mut buffers, context, flags } = op;
        let Bindings { tx, counters, pool, .. } = self.bindings;
        if flags & (FI_SEND | FI_TRIGGER) != FI_SEND || !buffers.take_back(&mut tx.loans) {
            return self.transmitted(buffers, context, flags, Ok(()));
        }
        pool.recycle(buffers);
        counters.count(FI_SEND, true);
        if flags & FI_COMPLETION != 0 {
            tx.push(Entry::bare(context, flags & !PRIVATE));
        }
    }

    /// A send has failed.
    #[cold]
    pub fn send_failed(&mut self, op: SendOp, error: Error) {
        self.transmitted(op.buffers, op.context, op.flags, Err(error));
    }

    /// A read, or an atomic operation with a result, has ended.
    #[inline]
    pub fn fetched(&mut self, mut op: RecvOp, result: Result<()>) {
        let filled = op.buffers.finish(if result.is_ok() { usize::MAX } else { 0 });
        let result = result.and(filled);
        self.transmitted(op.buffers, op.context, op.flags.into(), result);
    }

    /// Ends any operation of the transmit side.
    #[inline(never)]
    fn transmitted(
        &mut self,
        mut buffers: Buffers,
        context: usize,
        flags: u64,
        result: Result<()>,
    ) {
        // A device may be fetching bytes that the peer turned out not to want.
        _ = buffers.staging_mut().map(Staging::wait);
        // The operands of a fetching atomic have no flags: the operation ends with its result.
        if flags != 0 && self.take_back(FI_TRANSMIT, &mut buffers) {
            match result {
                _ if flags == PART => self.part_ended(context, result),
                Err(error) => self.failed(context, flags, buffers.counter(), error),
                Ok(()) => {
                    self.count(flags, buffers.counter(), true);
                    if flags & FI_COMPLETION != 0 {
                        self.bindings.tx.push(Entry::bare(context, flags & !PRIVATE));
                    }
                }
            }
        }
        self.bindings.pool.recycle(buffers);
    }

    /// Ends the operation with this key, if no other part of it is left.
    #[cold]
    pub(crate) fn part_ended(&mut self, key: usize, result: Result<()>) {
        if let Some((mut whole, result)) = self.bindings.joins.end(key, result) {
            // Only its parts were on loan.
            whole.buffers.lend(&mut self.bindings.tx.loans);
            self.transmitted(whole.buffers, whole.context, whole.flags, result);
        }
    }

    /// Reports the failure of an operation that is not on loan.
    #[cold]
    pub(crate) fn failed(
        &mut self,
        context: usize,
        flags: u64,
        counter: Option<&Arc<Counter>>,
        error: Error,
    ) {
        self.count(flags, counter, false);
        let failure = self.failure(Entry::bare(context, flags & !PRIVATE), error);
        self.bindings.side(flags).fail(failure);
    }

    /// The error entry of an operation whose failure has been counted.
    fn failure(&self, entry: Entry, mut error: Error) -> Failure {
        // In an entry, that code says that a message has been received from an unknown sender.
        if error.errno() == Errno::ADDRNOTAVAIL {
            error = Errno::from_raw(libc::EHOSTUNREACH).because(error);
        }
        Failure {
            counted: self.bindings.counters.last_failure(entry.flags),
            ..Failure::new(entry, error)
        }
    }

    /// Counts an end. Deferred work has its `own` counter, and the endpoint's only on request.
    #[inline]
    fn count(&mut self, flags: u64, own: Option<&Arc<Counter>>, success: bool) {
        let counters = &mut self.bindings.counters;
        if let Some(own) = own {
            counters.count_in(own, success);
        }
        let counted = own.is_some_and(|own| counters.is_bound(own, flags));
        if !counted && flags & (FI_TRIGGER | FI_COMPLETION) != FI_TRIGGER {
            counters.count(flags, success);
        }
    }

    /// A receive holds its message, or as much as fits: the program is told of a truncation.
    #[inline(always)]
    pub fn received(&mut self, op: RecvOp, envelope: Envelope<impl Into<SocketAddr>>) {
        self.received_from(op, envelope, &mut [0; 2]);
    }

    /// The same, and faster under `FI_SOURCE`, for a provider that keeps state for each source.
    ///
    /// The framework keeps the source's `fi_addr_t` in `cache`, which must start as zeros and serve
    /// that one source at this one endpoint.
    #[inline(always)]
    pub fn received_from(
        &mut self,
        mut op: RecvOp,
        envelope: Envelope<impl Into<SocketAddr>>,
        cache: &mut [u64; 2],
    ) {
        let flags = u64::from(op.flags);
        if op.buffers.has_no_extra()
            && flags & PRIVATE == FI_COMPLETION
            && envelope.len <= op.len()
            && let Some(source) = self.cached_source(cache)
            && op.buffers.take_back(&mut self.bindings.rx.loans)
        {
            let entry =
                describe(op.context, flags & !FI_COMPLETION, op.buffers.address(), &envelope);
            let Bindings { rx, counters, .. } = &mut *self.bindings;
            op.buffers.discard();
            rx.push(Entry { source, ..entry });
            return counters.count(FI_RECV, true);
        }
        cold(move || self.received_slowly(op, envelope, cache));
    }

    /// What the entry is to say of the source, if that takes no lookup and is no error.
    #[inline(always)]
    fn cached_source(&self, cache: &[u64; 2]) -> Option<fi_addr_t> {
        let Bindings { source_caps, av, .. } = &*self.bindings;
        if *source_caps == 0 {
            return Some(FI_ADDR_NOTAVAIL);
        }
        let name = av.as_ref()?.cached_name(cache)?;
        (name != FI_ADDR_NOTAVAIL || source_caps & FI_SOURCE_ERR == 0).then_some(name)
    }

    #[inline(always)]
    fn received_slowly(
        &mut self,
        mut op: RecvOp,
        envelope: Envelope<impl Into<SocketAddr>>,
        cache: &mut [u64; 2],
    ) {
        if let Err(error) = op.buffers.finish(envelope.len) {
            return self.recv_failed(op, error);
        }
        if !self.take_back(FI_RECV, &mut op.buffers) {
            return;
        }
        let (flags, room) = (u64::from(op.flags), op.len());
        if flags & FI_PEEK != 0 {
            // It was a discard.
            let Envelope { source, tag, data, len } = envelope;
            let found = Envelope { source: source.into(), tag, data, len };
            return self.peeked(op.context, op.tag, Some(found));
        }
        let mut entry = describe(op.context, flags & !PRIVATE, op.buffers.address(), &envelope);
        self.count(flags, op.buffers.counter(), entry.len <= room);
        let released = self.end_receive(op, None);
        entry.flags |= release_flag(&released);
        if entry.len > room {
            let sent = mem::replace(&mut entry.len, room);
            let error = Errno::TRUNC
                .because(format_args!("a message of {sent} bytes met a receive of {room}"));
            entry.source = self.source(envelope.source, cache).unwrap_or(FI_ADDR_NOTAVAIL);
            let failure = self.failure(entry, error);
            self.bindings.rx.fail(Failure { overflow: sent - room, ..failure });
        } else if flags & FI_COMPLETION != 0 || entry.flags & FI_MULTI_RECV != 0 {
            self.push_with_source(entry, envelope.source, cache);
        } else if self.bindings.source_caps & FI_SOURCE_ERR != 0
            && let Err(stranger) = self.source(envelope.source, cache)
        {
            // An error entry is made whether or not a completion was asked for.
            self.push_with_source(entry, stranger, cache);
        }
        self.report_rest(released);
    }

    /// A receive has failed.
    #[cold]
    pub fn recv_failed(&mut self, mut op: RecvOp, error: Error) {
        _ = op.buffers.finish(0);
        if !self.take_back(FI_RECV, &mut op.buffers) {
            return;
        }
        let (flags, buf) = (u64::from(op.flags), op.buffers.address());
        let bare = Entry::bare(op.context, flags & !PRIVATE);
        self.count(flags, op.buffers.counter(), false);
        let mut failure = self.failure(Entry { tag: op.tag, buf, ..bare }, error);
        let released = if op.is_multi() && op.buffers.carved().is_some() {
            // The program frees the buffer at this entry, so it waits for the pieces in flight.
            failure.entry.flags |= FI_MULTI_RECV;
            self.end_receive(op, Some(failure))
        } else {
            let released = self.end_receive(op, None);
            failure.entry.flags |= release_flag(&released);
            self.bindings.rx.fail(failure);
            released
        };
        self.report_rest(released);
    }

    /// Disposes of a receive. If it was the last part of a multi-receive buffer, returns the buffer's state.
    fn end_receive(&mut self, op: RecvOp, rest_failed: Option<Failure>) -> Option<MultiRecv> {
        let Bindings { multi_recvs, shared_multi_recvs, pool, .. } = self.bindings;
        let shared = shared_multi_recvs.as_ref().filter(|_| multi_recv::is_shared(&op));
        let released = match shared {
            _ if !op.is_multi() => None,
            Some(shared) => lock(shared).end(&op, rest_failed),
            None => multi_recvs.end(&op, rest_failed),
        };
        pool.recycle(op.buffers);
        released
    }

    /// Reports the failure of the rest of a multi-receive buffer, now that its pieces have ended.
    fn report_rest(&mut self, released: Option<MultiRecv>) {
        if let Some(failure) = released.and_then(|buffer| buffer.failure) {
            self.bindings.rx.fail(failure);
        }
    }

    /// Reports the message that a peek found, or that it found none.
    pub(crate) fn peeked(&mut self, context: usize, tag: u64, found: Option<Envelope>) {
        const FLAGS: u64 = FI_TAGGED | FI_RECV;
        let Some(envelope) = found else {
            let entry = Entry { tag, ..Entry::bare(context, FLAGS) };
            return self.bindings.rx.fail(Failure::new(entry, Errno::NOMSG.into()));
        };
        let source = self.source(envelope.source, &mut [0; 2]).unwrap_or(FI_ADDR_NOTAVAIL);
        self.bindings.rx.push(Entry { source, ..describe(context, FLAGS, 0, &envelope) });
    }

    /// Reports what a peer sent. Under `FI_SOURCE_ERR`, an unknown sender makes it an error entry.
    pub(super) fn push_with_source(
        &mut self,
        entry: Entry,
        from: impl Into<SocketAddr>,
        cache: &mut [u64; 2],
    ) {
        match self.source(from, cache) {
            Ok(source) => self.bindings.rx.push(Entry { source, ..entry }),
            Err(address) if self.bindings.source_caps & FI_SOURCE_ERR != 0 => {
                let failure = Failure::new(entry, Errno::ADDRNOTAVAIL.into());
                self.bindings.rx.fail(Failure { unknown_source: Some(address), ..failure });
            }
            Err(_) => self.bindings.rx.push(entry),
        }
    }

    /// What an entry calls a sender, or its address if the address vector does not have it.
    fn source(
        &self,
        address: impl Into<SocketAddr>,
        cache: &mut [u64; 2],
    ) -> Result<fi_addr_t, SocketAddr> {
        if let Some(name) = self.cached_source(cache) {
            return Ok(name);
        }
        let address = address.into();
        self.bindings.av.as_ref().and_then(|av| av.name(address, cache)).ok_or(address)
    }

    /// Tells the program what has become of the endpoint's connection.
    pub fn connection(&mut self, event: CmEvent) {
        if let Some(connection) = &mut self.bindings.connection {
            match event {
                CmEvent::Requested(..) => {
                    return tracing::error!("only a passive endpoint can take a request");
                }
                CmEvent::Connected(peer, _) => _ = connection.peer.get_or_insert(peer),
                _ => connection.ended = true,
            }
        }
        if let CmEvent::Failed(error, _) = &event
            && let Some(cause) = error.cause()
        {
            tracing::warn!("a connection failed: {cause}");
        }
        if let Some((eq, fid)) = &self.bindings.eq {
            eq.push(Event::Cm { fid: *fid, event, info: 0 });
        }
    }
}

/// Whether the provider has dropped the operation on `memory` that it was just lent.
fn is_dropped(loans: &Loans, memory: Span) -> bool {
    loans.take_last_dropped() == Some(memory)
}

/// Passes a refusal on only if the operation was dropped. Otherwise it counts as accepted.
#[cold]
#[inline(never)]
fn refused(loans: &Loans, memory: Span, error: Error) -> Result<()> {
    if is_dropped(loans, memory) {
        return Err(error);
    }
    tracing::error!("the provider refused an operation but did not drop it: {error}");
    Ok(())
}

/// Does the same for a panic. Catching that here would keep the provider from being inlined.
struct Unwinding<'a> {
    bindings: &'a mut Bindings,
    side: u64,
    memory: Span,
}

impl Drop for Unwinding<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn check(bindings: &mut Bindings, side: u64, memory: Span) {
            let loans = &mut bindings.side(side).loans;
            loans.add();
            if !is_dropped(loans, memory) {
                KEPT_IN_PANIC.set(true);
            }
        }
        check(self.bindings, self.side, self.memory);
    }
}

/// `FI_MULTI_RECV` if the entry of this last part releases its buffer. If the rest of the buffer
/// failed, that entry follows and does it.
fn release_flag(released: &Option<MultiRecv>) -> u64 {
    if released.as_ref().is_some_and(|buffer| buffer.failure.is_none()) { FI_MULTI_RECV } else { 0 }
}

#[inline(always)]
fn describe<A>(context: usize, flags: u64, buf: usize, envelope: &Envelope<A>) -> Entry {
    let has_data = if envelope.data.is_some() { FI_REMOTE_CQ_DATA } else { 0 };
    Entry {
        context,
        flags: flags | has_data,
        len: envelope.len,
        buf,
        data: envelope.data.unwrap_or(0),
        tag: envelope.tag,
        source: FI_ADDR_NOTAVAIL,
    }
}
