//! An endpoint: one transport context, and its epaddr for each entry of the address vector.

use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd};

use weft_core::{
    CmStep, Completions, Envelope, Errno, Filter, Header, Level, MemoryKind, Peer, Purpose, RecvOp,
    Result, Rma, SendOp, Service, Target, Wait, WaitOn,
};
use weft_transport::{self as transport, Claim, EpAddr};

use crate::cm::Cm;
use crate::control::Control;
use crate::convert::{self, Context, Done, RecvBuf, SendBuf};
use crate::directory::Operation;
use crate::{errno, mpi};

pub(crate) struct Endpoint {
    pub(crate) context: Context,
    /// By index in the address vector. An entry is made by the first operation that names it.
    av: Vec<Option<AvEntry>>,
    control: Option<Box<Control>>,
}

#[derive(Clone, Copy)]
struct AvEntry {
    epaddr: EpAddr,
    /// Whether it has been a destination, and not only a source.
    sent: bool,
}

/// The most polls that a first send spends on draining the connection of a peer that may have left.
const DRAIN_POLLS: usize = 8;

impl Endpoint {
    pub(crate) fn new(mut context: Context, purpose: Purpose) -> Self {
        let control = Cm::new(purpose).map(|it| Control::new(&mut context, Some(it)));
        Self { context, av: Vec::new(), control }
    }

    #[inline]
    fn entry(&mut self, index: usize, address: &SocketAddr) -> &mut AvEntry {
        if self.av.len() <= index {
            self.av.resize(index + 1, None);
        }
        self.av[index].get_or_insert_with(|| AvEntry { epaddr: EpAddr::new(address), sent: false })
    }

    /// The context, and the epaddr of a peer's first receive context.
    #[inline(always)]
    fn epaddr(&mut self, to: Peer<'_>, done: &mut Completions<'_>) -> (&mut Context, &mut EpAddr) {
        self.ensure_prepared(to, done);
        let entry = self.av[to.index].as_mut().expect("it was just added");
        (&mut self.context, &mut entry.epaddr)
    }

    #[inline(always)]
    fn ensure_prepared(&mut self, to: Peer<'_>, done: &mut Completions<'_>) {
        if !matches!(self.av.get(to.index), Some(Some(AvEntry { sent: true, .. }))) {
            self.prepare_first_send(to.index, to.address, done);
        }
    }

    /// A new entry may have the address of a peer that has just closed. The send must not take that
    /// peer's channel, so progress gets a chance to see the channel end first.
    #[cold]
    fn prepare_first_send(
        &mut self,
        index: usize,
        address: &SocketAddr,
        done: &mut Completions<'_>,
    ) {
        let connected = self.control.as_ref().is_some_and(|control| control.cm.is_some());
        for _ in 0..if connected { 0 } else { DRAIN_POLLS } {
            self.context.hurry();
            let moved =
                weft_core::Endpoint::progress(self, done) | self.context.probe(address.into());
            if !moved || !self.context.peers().contains(address.into()) {
                break;
            }
        }
        self.entry(index, address).sent = true;
    }

    /// Some programs retry without reading a queue, so a refusal makes the progress that ends it.
    #[cold]
    fn refused(&mut self, error: weft_core::Error, done: &mut Completions<'_>) -> weft_core::Error {
        weft_core::Endpoint::progress(self, done);
        error
    }

    /// Starts an operation for a receive context that is not a peer's first.
    #[inline(never)]
    fn submit(
        &mut self,
        to: Peer<'_>,
        operation: Operation,
        done: &mut Completions<'_>,
    ) -> Result<()> {
        self.ensure_prepared(to, done);
        let control = self.control.get_or_insert_with(|| Control::new(&mut self.context, None));
        let submitted = control.directory.submit(to, operation, &mut self.context, done);
        submitted.map_err(|error| self.refused(error, done))
    }

    /// The same for an inject, which is refused while the context is not known: if it waited here,
    /// a close would lose it.
    #[inline(never)]
    fn submit_now(
        &mut self,
        to: Peer<'_>,
        done: &mut Completions<'_>,
        inject: impl FnOnce(&mut Context, &mut EpAddr) -> Result<(), transport::Error>,
    ) -> Result<()> {
        self.ensure_prepared(to, done);
        let control = self.control.get_or_insert_with(|| Control::new(&mut self.context, None));
        let epaddr = control.directory.epaddr(to);
        let injected =
            epaddr.and_then(|epaddr| inject(&mut self.context, epaddr).map_err(errno::explain));
        injected.map_err(|error| self.refused(error, done))
    }
}

impl weft_core::Endpoint for Endpoint {
    type Claim = Claim;

    const MAX_TRY_INJECT: usize = transport::MAX_INLINE;

    fn address(&self) -> SocketAddr {
        self.context.address().into()
    }

    fn set_service(&mut self, service: Service) {
        self.context.set_dscp(service.dscp);
    }

    fn must_connect(&self, address: &SocketAddr) -> bool {
        !self.context.peers().contains(address.into())
    }

    #[inline(always)]
    fn try_inject(&mut self, to: usize, header: Header, payload: &[u8]) -> bool {
        let Some(Some(entry)) = self.av.get(to) else { return false };
        self.context.try_inject(&entry.epaddr, convert::label(header), payload)
    }

    #[inline(always)]
    fn inject(
        &mut self,
        to: Peer<'_>,
        header: Header,
        payload: &[u8],
        done: &mut Completions<'_>,
    ) -> Result<()> {
        let label = convert::label(header);
        if to.context != 0 {
            return self
                .submit_now(to, done, move |context, to| context.inject(to, label, payload));
        }
        let (context, epaddr) = self.epaddr(to, done);
        match context.inject(epaddr, label, payload) {
            Err(error) if !mpi::drops_sends_after(error) => {
                Err(self.refused(errno::explain(error), done))
            }
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn send(
        &mut self,
        to: Peer<'_>,
        header: Header,
        level: Level,
        op: SendOp,
        done: &mut Completions<'_>,
    ) -> Result<()> {
        let (label, level) = (convert::label(header), convert::level(level));
        if to.context != 0 {
            return self.submit(to, Operation::Send(label, SendBuf(op), level), done);
        }
        let (context, epaddr) = self.epaddr(to, done);
        let sent = context.send(epaddr, label, SendBuf(op), level, &mut Done::new(done));
        sent.map_err(|error| self.refused(errno::explain(error), done))
    }

    #[inline(always)]
    fn recv(&mut self, filter: Filter<'_>, op: RecvOp, done: &mut Completions<'_>) -> Result<()> {
        if let Some(source) = filter.source {
            self.entry(source.index, source.address);
        }
        let selector = convert::selector(filter);
        self.context.reserve_recv(&selector).map_err(errno::explain)?;
        self.context.recv(selector, RecvBuf(op), &mut Done::new(done));
        Ok(())
    }

    #[inline(always)]
    fn try_recv(
        &mut self,
        filter: Filter<'_>,
        from: Option<usize>,
        op: RecvOp,
    ) -> Result<(), RecvOp> {
        let from = match from.map(|index| self.av.get(index)) {
            Some(Some(Some(entry))) => Some(&entry.epaddr),
            Some(_) => return Err(op),
            None => None,
        };
        self.context
            .try_recv(convert::selector(filter), from, RecvBuf(op))
            .map_err(|RecvBuf(op)| op)
    }

    fn cancel(&mut self, wanted: impl Fn(&RecvOp) -> bool) -> Option<RecvOp> {
        self.context.cancel(|RecvBuf(op)| wanted(op)).map(|RecvBuf(op)| op)
    }

    fn cancel_context(&mut self, context: usize) -> Option<RecvOp> {
        self.context.cancel_by_id(context as u64).map(|RecvBuf(op)| op)
    }

    fn cancel_send(&mut self, context: usize, done: &mut Completions<'_>) {
        self.context.cancel_send(|SendBuf(op)| op.context() == context, &mut Done::new(done));
    }

    fn peek(&mut self, filter: Filter<'_>) -> Option<Envelope> {
        self.context.peek(&convert::selector(filter)).as_ref().map(convert::envelope)
    }

    fn claim(&mut self, filter: Filter<'_>) -> Option<(Claim, Envelope)> {
        let claim = self.context.claim(&convert::selector(filter))?;
        let envelope = convert::envelope(claim.envelope());
        Some((claim, envelope))
    }

    fn recv_claimed(&mut self, claim: Claim, op: RecvOp, done: &mut Completions<'_>) {
        self.context.recv_claimed(claim, RecvBuf(op), &mut Done::new(done));
    }

    fn discard(&mut self, claim: Claim, done: &mut Completions<'_>) {
        self.context.discard(claim, &mut Done::new(done));
    }

    #[inline]
    fn rma(
        &mut self,
        to: Peer<'_>,
        target: Target,
        mut rma: Rma,
        inject: bool,
        done: &mut Completions<'_>,
    ) -> Result<()> {
        if let Rma::Write { op, .. } = &mut rma
            && op.memory() != MemoryKind::Host
            && op.len() <= transport::MAX_EAGER
        {
            op.stage(0)?;
        }
        let (target, rma) = (convert::target(target), convert::rma(rma));
        if to.context != 0 {
            return match inject {
                true => self.submit_now(to, done, |it, to| it.inject_rma(to, target, rma)),
                false => self.submit(to, Operation::Rma(target, rma), done),
            };
        }
        let (context, epaddr) = self.epaddr(to, done);
        let started = match inject {
            true => context.inject_rma(epaddr, target, rma),
            false => context.rma(epaddr, target, rma, &mut Done::new(done)),
        };
        started.map_err(|error| self.refused(errno::explain(error), done))
    }

    fn fence(&mut self, to: Peer<'_>, done: &mut Completions<'_>) -> Result<()> {
        if to.context != 0 {
            return self.submit(to, Operation::Fence, done);
        }
        let (context, epaddr) = self.epaddr(to, done);
        context.fence(epaddr).map_err(|error| self.refused(errno::explain(error), done))
    }

    fn manage(&mut self, step: CmStep<'_>, done: &mut Completions<'_>) -> Result<()> {
        let cm = self.control.as_mut().and_then(|control| control.cm.as_mut());
        let cm = cm.ok_or(Errno::NOSYS)?;
        cm.step(step, &mut self.context, done)?;
        cm.report(&mut self.context, done);
        if let CmStep::Accept(_) = step {
            self.progress(done);
        }
        if step == CmStep::Shutdown {
            while let Some(op) = self.cancel(|_| true) {
                done.recv_failed(op, Errno::CANCELED.into());
            }
            self.abort(done);
        }
        Ok(())
    }

    /// A transfer cannot be stopped alone, so every peer is disconnected.
    fn abort(&mut self, done: &mut Completions<'_>) {
        if let Some(control) = &mut self.control {
            control.directory.abort(done);
        }
        let peers = self.context.peers();
        peers.addresses().into_iter().for_each(|peer| _ = peers.disconnect(peer));
        self.context.hurry();
        self.progress(done);
    }

    /// The peer stays connected, so nothing that was accepted for it is dropped.
    fn forget(&mut self, index: usize) {
        if let Some(entry) = self.av.get_mut(index) {
            *entry = None;
        }
    }

    fn forget_region(&mut self, id: NonZeroU64, done: &mut Completions<'_>) {
        self.context.forget_region(transport::Registration(id), &mut Done::new(done));
    }

    fn review_exports(&mut self, done: &mut Completions<'_>) {
        self.context.review_exports(&mut Done::new(done));
    }

    #[inline(always)]
    fn progress(&mut self, done: &mut Completions<'_>) -> bool {
        match &mut self.control {
            None => self.context.progress(&mut Done::new(done)),
            Some(control) => control.progress(&mut self.context, done),
        }
    }

    fn arm(&mut self) -> Wait {
        match self.context.arm() {
            transport::Wait::Busy => Wait::Busy,
            transport::Wait::Sleep(timeout) => Wait::Sleep(timeout),
        }
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.context.as_fd()
    }

    fn wait_on(&self) -> WaitOn<'_> {
        if self.control.as_ref().and_then(|it| it.cm.as_ref()).is_none_or(Cm::is_passive) {
            return WaitOn::Fixed(self.wait_fd());
        }
        match self.context.watched() {
            Some((socket, false)) => WaitOn::Input(socket),
            Some((socket, true)) => WaitOn::InputOrRoom(socket),
            None => WaitOn::Nothing,
        }
    }

    fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        self.context.doorbell()
    }
}
