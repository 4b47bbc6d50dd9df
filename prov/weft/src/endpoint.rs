//! An endpoint: one transport context, and its epaddr for each entry of the address vector.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use weft_core::{
    CmStep, Completions, Envelope, Errno, Filter, Header, Level, Peer, Purpose, RecvOp, Result,
    Rma, SendOp, Target, Wait,
};
use weft_transport::{self as transport, Claim, EpAddr};

use crate::connection::{self, Connection};
use crate::control::Control;
use crate::convert::{self, Context, Done, RecvBuf, SendBuf};
use crate::directory::Operation;
use crate::errno;

pub(crate) struct Endpoint {
    pub(crate) context: Context,
    routes: Routes,
    control: Option<Box<Control>>,
}

/// By index in the address vector. An entry is made by the first send.
#[derive(Default)]
struct Routes(Vec<Option<EpAddr>>);

impl Routes {
    #[inline(always)]
    fn to(&mut self, peer: Peer<'_>) -> &mut EpAddr {
        if peer.index >= self.0.len() {
            self.grow(peer.index);
        }
        self.0[peer.index].get_or_insert_with(|| EpAddr::new(*peer.address))
    }

    #[cold]
    fn grow(&mut self, index: usize) {
        self.0.resize(index + 1, None);
    }
}

impl Endpoint {
    pub(crate) fn new(mut context: Context, purpose: Purpose) -> Self {
        connection::decline_all(&mut context);
        let control = Connection::new(purpose).map(|it| Control::new(&mut context, Some(it)));
        Self { context, routes: Routes::default(), control }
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
        let control = self.control.get_or_insert_with(|| Control::new(&mut self.context, None));
        let route = control.directory.route(to);
        let injected =
            route.and_then(|route| inject(&mut self.context, route).map_err(errno::explain));
        injected.map_err(|error| self.refused(error, done))
    }
}

impl weft_core::Endpoint for Endpoint {
    type Claim = Claim;

    fn address(&self) -> SocketAddr {
        self.context.address().into()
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
        let injected = self.context.inject(self.routes.to(to), label, payload);
        injected.map_err(|error| self.refused(errno::explain(error), done))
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
        let sent =
            self.context.send(self.routes.to(to), label, SendBuf(op), level, &mut Done::new(done));
        sent.map_err(|error| self.refused(errno::explain(error), done))
    }

    #[inline(always)]
    fn recv(&mut self, filter: Filter<'_>, op: RecvOp, done: &mut Completions<'_>) -> Result<()> {
        self.context.recv(convert::selector(filter), RecvBuf(op), &mut Done::new(done));
        Ok(())
    }

    fn cancel(&mut self, wanted: impl Fn(&RecvOp) -> bool) -> Option<RecvOp> {
        self.context.cancel(|RecvBuf(op)| wanted(op)).map(|RecvBuf(op)| op)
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
        rma: Rma,
        inject: bool,
        done: &mut Completions<'_>,
    ) -> Result<()> {
        let (target, rma) = (convert::target(target), convert::rma(rma));
        let started = match (to.context, inject) {
            (0, true) => self.context.inject_rma(self.routes.to(to), target, rma),
            (0, false) => self.context.rma(self.routes.to(to), target, rma, &mut Done::new(done)),
            (_, true) => {
                return self
                    .submit_now(to, done, |context, to| context.inject_rma(to, target, rma));
            }
            (_, false) => return self.submit(to, Operation::Rma(target, rma), done),
        };
        started.map_err(|error| self.refused(errno::explain(error), done))
    }

    fn fence(&mut self, to: Peer<'_>, done: &mut Completions<'_>) -> Result<()> {
        if to.context != 0 {
            return self.submit(to, Operation::Fence, done);
        }
        self.context
            .fence(self.routes.to(to))
            .map_err(|error| self.refused(errno::explain(error), done))
    }

    fn manage(&mut self, step: CmStep<'_>, done: &mut Completions<'_>) -> Result<()> {
        let connection = self.control.as_mut().and_then(|control| control.connection.as_mut());
        let connection = connection.ok_or(Errno::NOSYS)?;
        connection.step(step)?;
        connection.attend(&mut self.context, done);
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
        // Progress after this does all its chores at once.
        self.context.arm();
        self.progress(done);
    }

    /// The peer stays connected, so nothing that was accepted for it is dropped.
    fn forget(&mut self, index: usize) {
        if let Some(route) = self.routes.0.get_mut(index) {
            *route = None;
        }
    }

    #[inline(always)]
    fn progress(&mut self, done: &mut Completions<'_>) -> bool {
        let moved = self.context.progress(&mut Done(done, self.control.as_deref()));
        match &mut self.control {
            Some(control) => control.attend(&mut self.context, done) | moved,
            None => moved,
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
}
