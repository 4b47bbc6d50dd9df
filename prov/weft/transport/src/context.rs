//! A context: the engine, joined to the machine's links and clock.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;
use std::{fmt, process};

use crate::engine::Engine;
use crate::link::Links;
use crate::poll_throttle::PollThrottle;
use crate::{
    ActiveMessage, Address, Claim, Completions, Config, Disconnect, Envelope, EpAddr, Error,
    Inspection, Label, Level, PeerList, RecvBuffer, Registration, Rejected, Rma, Selector,
    SendBuffer, Stats, Target, Token, Wait, proto,
};

/// One end of all communication: it sends buffers of type `S`, and receives into those of type `R`.
///
/// Messages to one peer are matched in the order of their sending. Dropping a context closes it by
/// [`Disconnect::Force`]. A forked child may close or drop its copy, which the parent's peers do not
/// notice, but may not use it.
pub struct Context<S: SendBuffer, R: RecvBuffer> {
    engine: Engine<Links, S, R>,
    throttle: PollThrottle,
    /// The process that has yet to close it.
    owner: Option<u32>,
}

impl<S: SendBuffer, R: RecvBuffer> Context<S, R> {
    /// Starts to listen. Buffers cannot borrow, since a device may use them if the context leaks.
    pub fn open(config: &Config) -> Result<Self, Error>
    where
        S: 'static,
        R: 'static,
    {
        let mut context = Self::on(Links::open(config)?, config);
        context.open_rails(config);
        Ok(context)
    }

    /// Out of line, since links pass through its frame, and an open needs the stack.
    #[inline(never)]
    fn open_rails(&mut self, config: &Config) {
        for (number, link) in self.links().open_rails(config) {
            let address = link.address();
            self.engine.rails().add(number, link, address);
            self.throttle.expect_long_polls();
        }
    }

    pub(crate) fn on(links: Links, config: &Config) -> Self {
        let engine = Engine::new(links, config, Instant::now());
        Self { engine, throttle: PollThrottle::new(), owner: Some(process::id()) }
    }

    pub(crate) fn links(&self) -> &Links {
        self.engine.link()
    }

    pub(crate) fn links_mut(&mut self) -> &mut Links {
        self.engine.link_mut()
    }

    /// The address that peers know it by.
    pub fn address(&self) -> Address {
        self.engine.link().address()
    }

    /// Its peer list.
    pub fn peers(&self) -> &PeerList {
        self.engine.peers()
    }

    /// Sends a short message, with no completion. Once accepted it arrives, even if this context
    /// closes at once. It gives [`Error::Busy`] if it cannot enter the link now.
    #[inline(always)]
    pub fn inject(&mut self, to: &mut EpAddr, label: Label, payload: &[u8]) -> Result<(), Error> {
        self.throttle.worked = true;
        self.engine.inject(to, label, payload)
    }

    /// The fast path of [`inject`](Self::inject), for up to [`MAX_INLINE`](crate::MAX_INLINE) bytes to a
    /// local peer that is in use.
    /// It is small enough to inline. If it returns false, nothing was sent: call `inject`.
    #[inline(always)]
    pub fn try_inject(&mut self, to: &EpAddr, label: Label, payload: &[u8]) -> bool {
        self.throttle.worked = true;
        self.engine.try_inject(to, label, payload)
    }

    /// Connects to `to` now, and not at the first send. A failure that does not show at once is a
    /// [departure](Completions::departed).
    pub fn connect(&mut self, to: &mut EpAddr) -> Result<(), Error> {
        self.engine.resolve(to).map(drop)
    }

    /// Starts a send, which completes at `level`. A failure to reach the peer is a completion too.
    /// It is rejected only for want of memory, or as [`Error::Busy`] if tens of thousands already wait.
    ///
    /// A [`Tracked`](crate::Tracked) buffer tells the completions of several sends apart.
    #[inline(always)]
    pub fn post_send(
        &mut self,
        to: &mut EpAddr,
        label: Label,
        buffer: S,
        level: Level,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Rejected<S>> {
        match self.engine.reserve(to) {
            Err(unreached) => cq.sent(buffer, Err(unreached)),
            Ok(Err(error)) => return Err(Rejected { error, buffer }),
            Ok(Ok(())) => self.send(to, label, buffer, level, cq).expect("it has room"),
        }
        Ok(())
    }

    /// Starts an operation on a peer's memory, on the terms of [`post_send`](Self::post_send). Too
    /// long an atomic operation is rejected too.
    pub fn post_rma(
        &mut self,
        to: &mut EpAddr,
        target: Target,
        rma: Rma<S, R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Rejected<Rma<S, R>>> {
        if let Err(error) = rma.check(usize::MAX) {
            return Err(Rejected { error, buffer: rma });
        }
        match self.engine.reserve(to) {
            Err(unreached) => proto::rma::complete(rma, Err(unreached), cq),
            Ok(Err(error)) => return Err(Rejected { error, buffer: rma }),
            Ok(Ok(())) => self.rma(to, target, rma, cq).expect("it was checked, and has room"),
        }
        Ok(())
    }

    /// [`post_send`](Self::post_send), for buffers that are only on loan: an error drops it.
    #[inline(always)]
    pub fn send(
        &mut self,
        to: &mut EpAddr,
        label: Label,
        buffer: S,
        level: Level,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Error> {
        self.throttle.worked = true;
        self.engine.send(to, label, buffer, level, cq)
    }

    /// [`post_rma`](Self::post_rma), for buffers that are only on loan: an error drops them.
    pub fn rma(
        &mut self,
        to: &mut EpAddr,
        target: Target,
        rma: Rma<S, R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Error> {
        (self.throttle.worked, self.throttle.needs_link_poll) = (true, true);
        self.engine.rma(to, target, rma, cq)
    }

    /// The same on the terms of [`inject`](Self::inject), except that it does complete. An error
    /// drops its buffers.
    pub fn inject_rma(
        &mut self,
        to: &mut EpAddr,
        target: Target,
        rma: Rma<S, R>,
    ) -> Result<(), Error> {
        (self.throttle.worked, self.throttle.needs_link_poll) = (true, true);
        self.engine.inject_rma(to, target, rma)
    }

    /// Ends the [`Lease`](crate::Lease) of a region. Once this returns, no peer reaches it by RDMA.
    pub fn forget_region(&mut self, region: Registration, cq: &mut impl Completions<S, R>) {
        if self.owner == Some(process::id()) {
            self.engine.forget_region(region, cq);
        }
    }

    /// Holds back all later operations for `to` until the earlier ones are complete.
    pub fn fence(&mut self, to: &EpAddr) -> Result<(), Error> {
        self.engine.fence(to.address())
    }

    /// Has the peers that connect from now on take `alias` for the source of our messages and
    /// operations, so that several contexts can be one sender.
    pub fn set_alias(&mut self, alias: Address) {
        self.engine.set_alias(alias);
    }

    /// Posts a receive, which takes the oldest message that matches.
    #[inline(always)]
    pub fn recv(&mut self, selector: Selector, buffer: R, cq: &mut impl Completions<S, R>) {
        self.engine.recv(selector, buffer, cq);
    }

    /// Gives an error if there is no memory for a [`recv`](Self::recv), which would then complete
    /// with that error.
    #[inline(always)]
    pub fn reserve_recv(&mut self, selector: &Selector) -> Result<(), Error> {
        self.engine.reserve_recv(selector)
    }

    /// The fast path of [`recv`](Self::recv), for when no unexpected message waits. It makes no call.
    /// If it gives the buffer back, nothing was done: call `recv`. `from` takes the place of the selector's source.
    #[inline(always)]
    pub fn try_recv(
        &mut self,
        selector: Selector,
        from: Option<&EpAddr>,
        buffer: R,
    ) -> Result<(), R> {
        self.engine.try_recv(selector, from, buffer)
    }

    /// The message that a receive would take now.
    pub fn peek(&mut self, selector: &Selector) -> Option<Envelope> {
        self.engine.peek(selector)
    }

    /// Sets aside the message that a receive would take now.
    pub fn claim(&mut self, selector: &Selector) -> Option<Claim> {
        self.engine.claim(selector)
    }

    /// Receives a message that this context claimed.
    pub fn recv_claimed(&mut self, claim: Claim, buffer: R, cq: &mut impl Completions<S, R>) {
        self.engine.recv_claimed(claim, Some(buffer), cq);
    }

    #[cfg(feature = "aio")]
    #[inline]
    pub(crate) fn copy_claimed(&mut self, claim: Claim, into: &mut [u8]) -> Result<(), Claim> {
        self.engine.copy_claimed(claim, into)
    }

    /// Drops a message that this context claimed. Its send succeeds, unless this context closes
    /// while the link is full. To be sure of that, receive it into an empty buffer instead.
    pub fn discard(&mut self, claim: Claim, cq: &mut impl Completions<S, R>) {
        self.engine.recv_claimed(claim, None, cq);
    }

    /// Takes back the first receive that `wanted` picks, of those that have not been matched.
    pub fn cancel(&mut self, wanted: impl FnMut(&R) -> bool) -> Option<R> {
        self.engine.cancel(wanted)
    }

    /// The same for the receive whose [id](RecvBuffer::id) is `id`, in amortised constant time.
    pub fn cancel_by_id(&mut self, id: u64) -> Option<R> {
        self.engine.cancel_by_id(id)
    }

    /// Cancels a send that `wanted` picks, of those that no receive is known to have matched, and says
    /// whether there was one. It fails with [`Error::Canceled`]: at once if it had not left, and else
    /// when the peer has answered. If the peer has matched or claimed it by then, it goes on.
    pub fn cancel_send(
        &mut self,
        wanted: impl Fn(&S) -> bool,
        cq: &mut impl Completions<S, R>,
    ) -> bool {
        self.throttle.worked = true;
        self.engine.cancel_send(wanted, cq)
    }

    /// Has peers unmap the [allocations](crate::Allocation) that are no longer live.
    pub fn review_exports(&mut self, cq: &mut impl Completions<S, R>) {
        self.engine.review_exports(cq);
    }

    /// Marks the packets of TCP connections that are made from now on, by the low six bits of `dscp`.
    pub fn set_dscp(&mut self, dscp: u8) {
        self.engine.links().for_each(|link| link.set_dscp(dscp));
    }

    /// Sets the handler of the active messages that name `index`.
    pub fn register(
        &mut self,
        index: u8,
        handler: impl FnMut(&mut Token, ActiveMessage<'_>) + Send + 'static,
    ) {
        self.engine.register(index, Box::new(handler));
    }

    /// Sends an active message, on the terms of [`inject`](Self::inject).
    pub fn request(&mut self, to: &mut EpAddr, message: ActiveMessage<'_>) -> Result<(), Error> {
        self.throttle.worked = true;
        self.engine.request(to, message)
    }

    /// Moves operations on, and runs handlers. It says whether anything happened, and if so another
    /// call may find more. It waits only to disconnect a verbs peer amid a long message, if its
    /// device has yet to acknowledge the others.
    #[inline(always)]
    pub fn progress(&mut self, cq: &mut impl Completions<S, R>) -> bool {
        let moved = self.engine.poll(&|| self.throttle.now(), cq);
        let is_due = self.throttle.is_due(moved, || self.engine.has_rails_to_review());
        if is_due { self.housekeep(cq) | moved } else { moved }
    }

    #[inline(never)]
    fn housekeep(&mut self, cq: &mut impl Completions<S, R>) -> bool {
        let moved = self.engine.housekeep(self.throttle.now(), cq)
            | self.engine.poll(&|| self.throttle.now(), cq);
        while let Some(inspection) = self.engine.link_mut().next_inspection() {
            self.answer(inspection);
        }
        self.throttle.worked |= moved;
        self.throttle.needs_link_poll = self.engine.needs_link_poll();
        moved
    }

    #[cold]
    fn answer(&self, inspection: Inspection) {
        let mut text = String::new();
        if self.engine.snapshot(self.address(), &mut text).is_ok() {
            inspection.reply(&text);
        }
    }

    /// Has the next [`progress`](Self::progress) do the housekeeping that is otherwise throttled: it
    /// looks for new, parked and departed peers, and runs the disconnects that are pending.
    pub fn hurry(&mut self) {
        self.throttle.expire();
    }

    /// Looks now whether the peer at `address` has been killed, if no event would tell of that. If so
    /// it returns true, and [`progress`](Self::progress) removes the peer.
    pub fn probe(&mut self, address: Address) -> bool {
        self.engine.probe(address)
    }

    /// A descriptor that gets input when a local peer finds its RMA request unread, whether or not the
    /// context is [armed](Self::arm), and seldom otherwise. Progress drains it. A connected context has none.
    pub fn doorbell(&self) -> Option<BorrowedFd<'_>> {
        self.engine.link().doorbell()
    }

    /// Prepares for a sleep on the context's [descriptor](AsFd). Any other call undoes it.
    pub fn arm(&mut self) -> Wait {
        self.hurry();
        self.engine.arm(Instant::now())
    }

    /// Leaves all peers, and says what was carried. Operations that have not ended are dropped
    /// without a completion, and once this returns no buffer is read or written.
    pub fn close(mut self, how: Disconnect) -> Stats {
        self.shut(how)
    }

    /// Closes several, in their order, and says what each carried. They wait together, so it takes
    /// no longer than the slowest, and none keeps another from sending its last bytes.
    pub fn close_all(mut contexts: Vec<Self>, how: Disconnect) -> Vec<Stats> {
        let mut engines: Vec<_> = contexts.iter_mut().filter_map(Self::disown).collect();
        Engine::close_all(&mut engines, how)
    }

    fn shut(&mut self, how: Disconnect) -> Stats {
        self.disown().map_or_else(Stats::new, |engine| engine.close(how))
    }

    /// The engine, if this process has yet to close it. A child shares the parent's sockets and
    /// rings, and must only let go of them.
    fn disown(&mut self) -> Option<&mut Engine<Links, S, R>> {
        (self.owner.take() == Some(process::id())).then_some(&mut self.engine)
    }
}

impl<S: SendBuffer, R: RecvBuffer> Drop for Context<S, R> {
    fn drop(&mut self) {
        self.shut(Disconnect::Force);
    }
}

impl<S: SendBuffer, R: RecvBuffer> AsFd for Context<S, R> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.engine.link().as_fd()
    }
}

impl<S: SendBuffer, R: RecvBuffer> fmt::Debug for Context<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("address", &self.address()).finish_non_exhaustive()
    }
}
