//! The send queue of a connection: it chooses each operation's protocol, and keeps all in order.

use std::mem;

use zerocopy::IntoBytes;

use super::backlog::{Backlog, Operation};
use super::cma::Owner;
use super::device::{Exports, Way};
use super::io::{FrameIo, Output};
use super::rma::{Initiator, Request};
use super::{eager, long_eager, rndv};
use crate::link::api::{Channel, Full, Local, Piece, Violation};
use crate::wire::{Header, Opcode};
use crate::{
    ActiveMessage, Address, Completions, Error, Label, Level, Memory, MemoryKind, RecvBuffer, Rma,
    SendBuffer, Target,
};

pub(crate) struct SendQueue<S, R> {
    /// The operations that found no room or no credit, and all that came after them.
    backlog: Backlog<S, R>,
    pub(crate) rndv: rndv::Sender<S>,
    pub(crate) rma: Initiator<S, R>,
    pub(crate) exports: Exports,
}

impl<S: SendBuffer, R: RecvBuffer> SendQueue<S, R> {
    pub(crate) fn new() -> Self {
        let (backlog, exports) = (Backlog::new(), Exports::default());
        Self { backlog, rndv: rndv::Sender::new(), rma: Initiator::new(), exports }
    }

    #[inline]
    pub(crate) fn backlog(&self) -> &Backlog<S, R> {
        &self.backlog
    }

    /// Whether a message that starts now overtakes nothing.
    #[inline(always)]
    pub(crate) fn is_clear(&self) -> bool {
        self.backlog.is_empty() && !self.rma.holds_messages()
    }

    #[inline]
    fn ensure_turn(&self) -> Result<(), Error> {
        if self.is_clear() { Ok(()) } else { Err(Error::Busy) }
    }

    pub(crate) fn inject<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        label: Label,
        payload: &[u8],
    ) -> Result<(), Error> {
        self.ensure_turn()?;
        eager::inject(io, label, payload)
    }

    pub(crate) fn inject_request<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        request: ActiveMessage<'_>,
    ) -> Result<(), Error> {
        self.ensure_turn()?;
        self.rma.note_request();
        io.inject(request.header(Opcode::Request), request.payload)
    }

    /// Starts a send, or gives its buffer back to be [queued](Self::enqueue).
    #[inline(always)]
    pub(crate) fn try_send<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        label: Label,
        buffer: S,
        level: Level,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), S> {
        if !self.is_clear() {
            return Err(buffer);
        }
        self.start_send(io, label, buffer, level, cq)
    }

    /// The same for RMA. One that is to be striped waits for [`begin_striping`](Self::begin_striping).
    pub(crate) fn try_rma<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        request: Request<S, R>,
        memory: &mut dyn Memory,
    ) -> Result<(), Request<S, R>> {
        if self.backlog.is_empty() { self.rma.start(io, request, memory) } else { Err(request) }
    }

    /// Takes the next operation if it is to be striped, and no other RMA is under way. Nothing more
    /// starts until [`end_striping`](Self::end_striping).
    pub(crate) fn begin_striping<C: Channel>(
        &mut self,
        io: &FrameIo<C, S, R>,
    ) -> Option<(Target, Rma<S, R>)> {
        let is_due = |it: &&mut _| matches!(it, Operation::Rma(it) if it.suits_striping(io));
        let next = self
            .backlog
            .front_mut()
            .filter(is_due)
            .filter(|_| self.rma.is_idle() && io.tx_credit.covers(0))?;
        let Operation::Rma(request) = mem::replace(next, Operation::Striping) else { return None };
        Some(request.into_parts())
    }

    pub(crate) fn end_striping<C>(&mut self, io: &mut FrameIo<C, S, R>) {
        self.backlog.pop_front();
        io.output = Output::Ready;
    }

    /// Ends the accesses that went by RDMA, and puts those that could not back at the front.
    #[inline]
    pub(crate) fn complete_rdma<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        cq: &mut impl Completions<S, R>,
    ) {
        if self.rma.rdma_accesses() > 0 {
            let again = self.rma.complete_rdma(io, cq).into_iter().rev();
            again.for_each(|request| self.backlog.push_front(Operation::Rma(request)));
        }
    }

    /// Chooses the protocol of a message.
    #[inline(always)]
    fn start_send<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        label: Label,
        buffer: S,
        level: Level,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), S> {
        match buffer.memory() {
            MemoryKind::Host => self.start_from_host(io, label, buffer, level, cq),
            MemoryKind::Device => self.start_from_device(io, label, buffer, level, cq),
        }
    }

    #[cold]
    #[inline(never)]
    fn start_from_device<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        label: Label,
        mut buffer: S,
        level: Level,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), S> {
        match self.exports.choose(io, &mut buffer, cq) {
            Way::Staged => self.start_from_host(io, label, buffer, level, cq),
            Way::Rendezvous(at) => self.rndv.start(io, label, buffer, level, Some(at), cq.memory()),
            Way::Blocked => Err(buffer),
            Way::Failed(error) => {
                cq.sent(buffer, Err(error));
                Ok(())
            }
        }
    }

    #[inline(always)]
    fn start_from_host<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        label: Label,
        buffer: S,
        level: Level,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), S> {
        let max_eager = io.thresholds.max_eager;
        // Only a rendezvous tells the sender that its message was matched.
        let len = buffer.size();
        if len <= max_eager && level != Level::Match && io.tx_credit.allows_eager(len) {
            eager::send(io, label, buffer, level, cq)
        } else if !io.suits_striping(len, buffer.memory()) && long_eager::suits(io, len) {
            long_eager::send(io, &mut self.rndv, (label, level), buffer, cq)
        } else {
            self.rndv.start(io, label, buffer, level, None, cq.memory())
        }
    }

    /// Handles the arguments of an `Ack` frame.
    pub(crate) fn on_ack<C>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        args: [u64; 2],
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        if let Some(again) = self.rma.on_ack(args, cq)? {
            self.backlog.push_front(Operation::Rma(again));
            io.output = Output::Ready;
        }
        Ok(())
    }

    /// Handles a `Help` frame: copies pieces of our buffer for as long as the peer has any left.
    pub(crate) fn on_help(&mut self, channel: &mut impl Channel) {
        while let Some(Piece { buffer: [owner, key], offset, len }) = channel.cma_claim() {
            let mut run = match owner == Owner::Rma as u64 {
                true => self.rma.exposed(key, offset),
                false => self.rndv.exposed(key, offset),
            };
            let run: Option<&mut Local<'_>> = run.as_mut().filter(|run| len <= run.len());
            channel.cma_help(run.map(|run| run.part(0..len)));
        }
    }

    /// Whether a fence would have anything to wait for, that no other fence waits for already.
    pub(crate) fn needs_fence<C: Channel>(&self, io: &FrameIo<C, S, R>) -> bool {
        match self.backlog.iter().next_back() {
            None => self.has_in_flight(io),
            Some(last) => !matches!(last, Operation::Fence),
        }
    }

    /// Whether any operation has left the backlog, but is not complete.
    pub(crate) fn has_in_flight<C: Channel>(&self, io: &FrameIo<C, S, R>) -> bool {
        io.has_unacked() || !self.rndv.is_idle() || !self.rma.is_idle()
    }

    /// Cancels a send that is `wanted`, and has not been matched. Returns whether there was one.
    pub(crate) fn cancel<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        wanted: &impl Fn(&S) -> bool,
        cq: &mut impl Completions<S, R>,
    ) -> bool {
        let Some(buffer) = self.backlog.take_send(wanted) else {
            return self.rndv.withdraw(io, wanted, cq);
        };
        // What waited behind it may have room.
        io.output = Output::Ready;
        cq.sent(buffer, Err(Error::Canceled));
        true
    }

    /// Makes sure that the next [`enqueue`](Self::enqueue) succeeds.
    pub(crate) fn reserve(&mut self) -> Result<(), Error> {
        self.backlog.reserve()
    }

    pub(crate) fn enqueue<C>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        operation: Operation<S, R>,
    ) -> Result<(), Error> {
        self.backlog.push(operation)?;
        io.output = Output::Ready;
        Ok(())
    }

    /// Adds operations that were accepted before the connection could take them.
    pub(crate) fn append<C>(&mut self, io: &mut FrameIo<C, S, R>, deferred: Backlog<S, R>) {
        self.backlog.append(deferred);
        io.output = Output::Ready;
    }

    pub(crate) fn trim(&mut self) {
        self.backlog.trim();
    }

    /// Sends the alias, as the first operation of a new connection.
    pub(crate) fn send_alias<C: Channel>(&mut self, io: &mut FrameIo<C, S, R>, alias: Address) {
        if Self::write_alias(io, alias).is_err() {
            self.backlog.push_front(Operation::Alias(alias));
            io.output = Output::Ready;
        }
    }

    fn write_alias<C: Channel>(io: &mut FrameIo<C, S, R>, alias: Address) -> Result<(), Full> {
        io.write(Header::new(Opcode::Alias, 0, [0; 2], size_of::<Address>()), alias.as_bytes())
    }

    /// Starts operations from the backlog until one is refused. Returns whether any has left it.
    pub(crate) fn write_backlog<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        cq: &mut impl Completions<S, R>,
    ) -> bool {
        let before = self.backlog.len();
        while let Some(operation) = self.backlog.pop_front() {
            let refused = match operation {
                Operation::Send { .. } if self.rma.holds_messages() => Some(operation),
                Operation::Send { label, buffer, level } => {
                    let refused = self.start_send(io, label, buffer, level, cq).err();
                    refused.map(|buffer| Operation::Send { label, buffer, level })
                }
                Operation::Rma(request) => {
                    self.rma.start(io, request, cq.memory()).err().map(Operation::Rma)
                }
                Operation::Striping => Some(operation),
                Operation::Fence => self.has_in_flight(io).then_some(operation),
                Operation::Alias(alias) => {
                    Self::write_alias(io, alias).is_err().then_some(operation)
                }
            };
            if let Some(operation) = refused {
                self.backlog.push_front(operation);
                break;
            }
        }
        self.backlog.len() < before
    }

    /// Adds the unfinished sends to `sends`, and returns the unfinished RMA operations.
    pub(crate) fn finish(self, sends: &mut Vec<S>) -> Vec<Rma<S, R>> {
        sends.extend(self.rndv.finish());
        let mut rmas = self.rma.finish();
        for operation in self.backlog {
            match operation {
                Operation::Send { buffer, .. } => sends.push(buffer),
                Operation::Rma(request) => rmas.push(request.rma),
                Operation::Fence | Operation::Alias(_) | Operation::Striping => {}
            }
        }
        rmas
    }
}
