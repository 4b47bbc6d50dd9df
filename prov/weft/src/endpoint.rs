//! An endpoint: one transport context, and its epaddr for each entry of the address vector.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use weft_core::{
    Completions, Envelope, Filter, Header, Level, Peer, RecvOp, Result, Rma, SendOp, Target, Wait,
};
use weft_transport::{self as transport, Claim, Context, EpAddr};

use crate::convert::{self, Done, Recv, Send};
use crate::errno;

pub(crate) struct Endpoint {
    pub(crate) context: Context<Send, Recv>,
    routes: Routes,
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
    pub(crate) fn new(context: Context<Send, Recv>) -> Self {
        Self { context, routes: Routes::default() }
    }

    /// Some programs retry without reading a queue, so a refusal makes the progress that ends it.
    #[cold]
    fn refused(&mut self, error: transport::Error, done: &mut Completions<'_>) -> weft_core::Error {
        self.context.progress(&mut Done(done));
        errno::explain(error)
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
        let injected = self.context.inject(self.routes.to(to), convert::label(header), payload);
        injected.map_err(|error| self.refused(error, done))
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
        let sent = self.context.send(self.routes.to(to), label, Send(op), level, &mut Done(done));
        sent.map_err(|error| self.refused(error, done))
    }

    #[inline(always)]
    fn recv(&mut self, filter: Filter<'_>, op: RecvOp, done: &mut Completions<'_>) -> Result<()> {
        self.context.recv(convert::selector(filter), Recv(op), &mut Done(done));
        Ok(())
    }

    fn cancel(&mut self, wanted: impl Fn(&RecvOp) -> bool) -> Option<RecvOp> {
        self.context.cancel(|Recv(op)| wanted(op)).map(|Recv(op)| op)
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
        self.context.recv_claimed(claim, Recv(op), &mut Done(done));
    }

    fn discard(&mut self, claim: Claim, done: &mut Completions<'_>) {
        self.context.discard(claim, &mut Done(done));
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
        let (to, target, rma) = (self.routes.to(to), convert::target(target), convert::rma(rma));
        let started = match inject {
            true => self.context.inject_rma(to, target, rma),
            false => self.context.rma(to, target, rma, &mut Done(done)),
        };
        started.map_err(|error| self.refused(error, done))
    }

    fn fence(&mut self, to: Peer<'_>) -> Result<()> {
        self.context.fence(self.routes.to(to)).map_err(errno::explain)
    }

    /// The peer stays connected, so nothing that was accepted for it is dropped.
    fn forget(&mut self, index: usize) {
        self.routes.0.get_mut(index).and_then(Option::take);
    }

    #[inline(always)]
    fn progress(&mut self, done: &mut Completions<'_>) -> bool {
        self.context.progress(&mut Done(done))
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
