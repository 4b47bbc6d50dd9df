//! The framework's types in the transport's terms, and back.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::mpsc::Sender;

use weft_core::{self as core, RecvOp, SendOp};
use weft_transport::{
    self as transport, Access, Address, Import, Label, MemoryKind, Queue, Registration, RmaRequest,
    Selector,
};

use crate::event::Event;
use crate::lease::lease;
use crate::{errno, hmem, mpi};

pub(crate) type Context = transport::Context<SendBuf, RecvBuf>;

/// The framework's operations are wrapped, so that they can have the transport's traits.
pub(crate) struct SendBuf(pub(crate) SendOp);

impl transport::SendBuffer for SendBuf {
    #[inline(always)]
    fn size(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    fn run(&self, offset: usize) -> &[u8] {
        self.0.chunk(offset)
    }

    #[inline(always)]
    fn has_more(&self) -> bool {
        self.0.has_more()
    }

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        memory(self.0.memory())
    }

    #[inline(always)]
    fn registration(&self) -> Option<Registration> {
        self.0.registration().map(|it| Registration(it.id()))
    }

    #[inline(always)]
    fn stage(&mut self, offset: usize) -> Result<(), transport::Error> {
        self.0.stage(offset).map_err(hmem::failed)
    }

    fn device_address(&self) -> Option<u64> {
        self.0.device_address().map(|address| address as u64)
    }

    fn allocation(&mut self, address: u64) -> Option<Box<dyn transport::Allocation>> {
        Some(Box::new(hmem::Allocation(self.0.allocation(address as usize)?)))
    }
}

pub(crate) struct RecvBuf(pub(crate) RecvOp);

impl transport::RecvBuffer for RecvBuf {
    #[inline(always)]
    fn capacity(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    fn run_mut(&mut self, offset: usize) -> &mut [u8] {
        self.0.chunk_mut(offset)
    }

    #[inline(always)]
    fn carve(&mut self, len: usize) -> Option<Self> {
        self.0.carve(len).map(Self)
    }

    #[inline(always)]
    fn contiguous_mut(&mut self) -> Option<&mut [u8]> {
        self.0.contiguous_mut()
    }

    fn is_silent(&self) -> bool {
        self.0.is_silent()
    }

    fn id(&self) -> u64 {
        self.0.context() as u64
    }

    #[inline(always)]
    fn memory(&self) -> MemoryKind {
        memory(self.0.memory())
    }

    #[inline(always)]
    fn registration(&self) -> Option<Registration> {
        self.0.registration().map(|it| Registration(it.id()))
    }
}

#[inline(always)]
fn memory(kind: core::MemoryKind) -> MemoryKind {
    match kind {
        core::MemoryKind::Host => MemoryKind::Host,
        _ => MemoryKind::Device,
    }
}

/// The framework's completions, and the event queue of an endpoint that must know when peers leave.
pub(crate) struct Done<'a, 'b>(
    pub(crate) &'a mut core::Completions<'b>,
    pub(crate) Option<&'a Sender<Event>>,
);

impl<'a, 'b> Done<'a, 'b> {
    #[inline(always)]
    pub(crate) fn new(done: &'a mut core::Completions<'b>) -> Self {
        Self(done, None)
    }
}

impl transport::Completions<SendBuf, RecvBuf> for Done<'_, '_> {
    #[inline(always)]
    fn sent(&mut self, SendBuf(op): SendBuf, result: Result<(), transport::Error>) {
        match result {
            Ok(()) => self.0.sent(op),
            Err(cause) if mpi::drops_sends_after(cause) => self.0.sent(op),
            Err(cause) => self.0.send_failed(op, errno::explain(cause)),
        }
    }

    #[inline(always)]
    fn received(
        &mut self,
        RecvBuf(op): RecvBuf,
        result: Result<&transport::Envelope, transport::Error>,
    ) {
        match result {
            Ok(message) => self.0.received(op, envelope::<Address>(message)),
            Err(cause) => self.0.recv_failed(op, errno::explain(cause)),
        }
    }

    #[inline(always)]
    fn received_from(
        &mut self,
        RecvBuf(op): RecvBuf,
        sender: &mut transport::Sender,
        tag: u64,
        data: Option<u64>,
        len: usize,
    ) {
        // By reference, so that the address is not even loaded unless the cache misses.
        let envelope = core::Envelope { source: &sender.address, tag, data, len };
        self.0.received_from(op, envelope, &mut sender.cache);
    }

    #[inline]
    fn fetched(&mut self, RecvBuf(op): RecvBuf, result: Result<(), transport::Error>) {
        self.0.fetched(op, result.map_err(errno::explain));
    }

    fn departed(&mut self, peer: Address, loss: Option<transport::Error>) {
        if let Some(events) = self.1 {
            // The receiver is in the same endpoint, so this cannot fail.
            _ = events.send(Event::Departed(peer, loss));
        }
    }

    fn import(&mut self, handle: &[u8], len: usize, process: u32) -> Option<Import> {
        Some(Box::new(self.0.import(handle, len, process)?))
    }

    fn pull(&mut self, RecvBuf(op): &mut RecvBuf, parts: Vec<(&mut Import, Range<usize>)>) -> bool {
        let ours = "every import is from the method above";
        self.0.pull(op, parts.into_iter().map(|(it, part)| (it.downcast_mut().expect(ours), part)))
    }

    fn memory(&mut self) -> &mut dyn transport::Memory {
        self
    }
}

impl transport::Memory for Done<'_, '_> {
    fn permit(&mut self, request: &RmaRequest, way: Access, len: usize) -> Option<u64> {
        self.0.permit(visit(request).target, access(way), len)
    }

    fn readable(&mut self, region: u64, offset: u64, len: usize) -> Option<&[u8]> {
        self.0.readable(region, offset, len)
    }

    fn room(&mut self, region: u64, offset: u64, len: usize) -> Option<transport::Room<'_>> {
        Some(match self.0.place(region, offset, len)? {
            core::Place::Shared(room) => transport::Room::Shared(room),
            core::Place::Staged(room) => transport::Room::Exclusive(room),
        })
    }

    fn filled(&mut self, region: u64, offset: u64, len: usize) -> bool {
        self.0.filled(region, offset, len)
    }

    fn copied(&mut self, region: u64, request: &RmaRequest, way: Access, len: usize) {
        self.0.copied(region, visit(request), access(way), len);
    }

    fn atomic(
        &mut self,
        request: &RmaRequest,
        code: u32,
        operands: &[u8],
        result: &mut [u8],
    ) -> bool {
        self.0.atomic(visit(request), code, operands, result)
    }

    fn window(&mut self, key: u64) -> Option<transport::Window> {
        let window = self.0.window(key)?;
        let right = |allowed, counted| match (allowed, counted) {
            (false, _) => transport::Right::Denied,
            (true, false) => transport::Right::Granted,
            (true, true) => transport::Right::Reported,
        };
        Some(transport::Window {
            origin: window.origin,
            read: right(window.readable, window.counts_reads),
            write: right(window.writable, window.counts_writes),
            lease: lease(window.lease),
        })
    }

    fn lease(&mut self, Registration(id): Registration) -> Option<transport::Lease> {
        self.0.lease(id).map(lease)
    }
}

fn visit(&RmaRequest { source, target, data }: &RmaRequest) -> core::Visit<Address> {
    core::Visit { source, target: core::Target { key: target.key, offset: target.offset }, data }
}

fn access(access: Access) -> core::Access {
    match access {
        Access::Read => core::Access::Read,
        Access::Write => core::Access::Write,
    }
}

#[inline(always)]
pub(crate) fn target(core::Target { key, offset }: core::Target) -> transport::Target {
    transport::Target { key, offset }
}

#[inline(always)]
pub(crate) fn rma(rma: core::Rma) -> transport::Rma<SendBuf, RecvBuf> {
    match rma {
        core::Rma::Write { op, data } => transport::Rma::Write { buffer: SendBuf(op), data },
        core::Rma::Read { op } => transport::Rma::Read { buffer: RecvBuf(op) },
        core::Rma::Atomic { code, operands, result, data } => transport::Rma::Atomic {
            code,
            operands: SendBuf(operands),
            result: result.map(RecvBuf),
            data,
        },
    }
}

#[inline(always)]
fn queue(tagged: bool) -> Queue {
    if tagged { Queue::Tagged } else { Queue::Untagged }
}

#[inline(always)]
pub(crate) fn label(core::Header { tagged, tag, data }: core::Header) -> Label {
    Label { queue: queue(tagged), tag, data }
}

#[inline(always)]
pub(crate) fn selector(core::Filter { tagged, tag, ignore, source }: core::Filter<'_>) -> Selector {
    Selector { queue: queue(tagged), tag, ignore, source: source.map(|peer| peer.address.into()) }
}

#[inline(always)]
pub(crate) fn envelope<A: From<Address> + Into<SocketAddr>>(
    message: &transport::Envelope,
) -> core::Envelope<A> {
    let &transport::Envelope { source, tag, data, len } = message;
    core::Envelope { source: source.into(), tag, data, len }
}

#[inline(always)]
pub(crate) fn level(level: core::Level) -> transport::Level {
    match level {
        core::Level::Inject => transport::Level::Inject,
        core::Level::Transmit => transport::Level::Transmit,
        core::Level::Delivery => transport::Level::Delivery,
        core::Level::Match => transport::Level::Match,
    }
}
