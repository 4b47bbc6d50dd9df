//! The program's receives: posting them, and giving them the messages that came first.

use std::mem;

use super::Engine;
use crate::link::api::Link;
use crate::matching::Body;
use crate::outline::outlined;
use crate::proto::{eager, long_eager, rndv};
use crate::table::Key;
use crate::wire::Header;
use crate::{Claim, Completions, Envelope, EpAddr, Error, RecvBuffer, Selector, SendBuffer};

impl<L: Link, S: SendBuffer, R: RecvBuffer> Engine<L, S, R> {
    #[inline(always)]
    pub(crate) fn recv(&mut self, selector: Selector, buffer: R, cq: &mut impl Completions<S, R>) {
        if let Err(buffer) = self.try_recv(selector, None, buffer) {
            outlined(move || self.recv_fully(selector, buffer, cq));
        }
    }

    #[inline(always)]
    pub(crate) fn reserve_recv(&mut self, selector: &Selector) -> Result<(), Error> {
        Ok(self.rx.matcher.admit_receive(selector)?)
    }

    /// The fast path of [`recv`](Self::recv), which it may decline.
    #[inline(always)]
    pub(crate) fn try_recv(
        &mut self,
        selector: Selector,
        from: Option<&EpAddr>,
        buffer: R,
    ) -> Result<(), R> {
        if !self.rx.matcher.can_post_at_once(selector.queue) {
            return Err(buffer);
        }
        match from {
            Some(peer) => {
                let posted = self.rx.matcher.posted(selector.queue);
                posted.push_directed(selector.pattern(), &peer.address, buffer);
            }
            None => self.rx.matcher.post(selector, buffer),
        }
        Ok(())
    }

    #[inline(always)]
    fn recv_fully(&mut self, selector: Selector, mut buffer: R, cq: &mut impl Completions<S, R>) {
        let room = buffer.contiguous_mut();
        match room.and_then(|room| self.rx.matcher.take_eager(&selector, room)) {
            Some((envelope, connection, cost)) => {
                self.release_unexpected(connection, cost);
                self.received(connection, buffer, &envelope, cq);
            }
            None => outlined(move || self.recv_searching(selector, buffer, cq)),
        }
    }

    /// Gives a receive the unexpected messages that it matches, and posts what is left of it.
    #[inline(always)]
    fn recv_searching(
        &mut self,
        selector: Selector,
        mut buffer: R,
        cq: &mut impl Completions<S, R>,
    ) {
        while let Some(claim) = self.claim(&selector) {
            match buffer.carve(claim.envelope.len) {
                Some(piece) => self.recv_claimed(claim, Some(piece), cq),
                None => return self.recv_claimed(claim, Some(buffer), cq),
            }
        }
        match self.reserve_recv(&selector) {
            Ok(()) => self.rx.matcher.post(selector, buffer),
            Err(error) => cq.received(buffer, Err(error)),
        }
    }

    pub(crate) fn peek(&mut self, selector: &Selector) -> Option<Envelope> {
        self.rx.matcher.peek(selector)
    }

    pub(crate) fn claim(&mut self, selector: &Selector) -> Option<Claim> {
        self.rx.matcher.claim(selector)
    }

    /// Receives a claimed message into `buffer`, or discards it if there is none.
    pub(crate) fn recv_claimed(
        &mut self,
        Claim { envelope, connection, body }: Claim,
        buffer: Option<R>,
        cq: &mut impl Completions<S, R>,
    ) {
        self.release_unexpected(connection, body.cost());
        let rts = match body {
            Body::Rts(rts) => rts,
            Body::Long(bytes, answer) => {
                return self.recv_long(connection, (&bytes, answer), envelope, buffer, cq);
            }
            Body::Eager(block) => {
                if let Some(mut buffer) = buffer {
                    eager::copy_unexpected(&block, &envelope, &mut buffer);
                    self.received(connection, buffer, &envelope, cq);
                }
                return self.rx.matcher.pool.put(block);
            }
        };
        match (self.connections.get(connection), buffer) {
            (Some(sender), Some(buffer)) => {
                sender.start_rndv(rndv::Match { rts, envelope, buffer }, cq);
            }
            (Some(sender), None) => rndv::Receiver::discard(&mut sender.io, &rts, cq),
            // A receive with no room needs nothing of a sender that has gone.
            (None, Some(buffer)) if buffer.capacity() == 0 => cq.received(buffer, Ok(&envelope)),
            (None, Some(buffer)) => cq.received(buffer, Err(Error::Reset)),
            (None, None) => {}
        }
    }

    /// Copies out a claimed message whose bytes are here already, or else gives it back.
    #[cfg(feature = "aio")]
    #[inline]
    pub(crate) fn copy_claimed(&mut self, claim: Claim, into: &mut [u8]) -> Result<(), Claim> {
        let (connection, cost) = (claim.connection, claim.body.cost());
        let Body::Eager(block) = claim.body else { return Err(claim) };
        into.copy_from_slice(&block[..into.len()]);
        self.rx.matcher.pool.put(block);
        self.release_unexpected(connection, cost);
        Ok(())
    }

    /// [`recv_claimed`](Self::recv_claimed) for a long eager message. One whose send is incomplete goes with its connection, as
    /// a rendezvous does, since its sender is told that it failed.
    #[inline(never)]
    fn recv_long(
        &mut self,
        connection: Key,
        (bytes, answer): (&[u8], Option<u64>),
        envelope: Envelope,
        mut buffer: Option<R>,
        cq: &mut impl Completions<S, R>,
    ) {
        buffer.iter_mut().for_each(|buffer| eager::copy_unexpected(bytes, &envelope, buffer));
        match (self.connections.get(connection), buffer, answer) {
            (Some(it), Some(buffer), _) => {
                long_eager::complete(&mut it.io, answer, buffer, envelope, cq)
            }
            (Some(it), None, Some(key)) => it.io.respond(Header::done(key), &[], cq),
            (None, Some(buffer), Some(_)) if buffer.capacity() > 0 => {
                cq.received(buffer, Err(Error::Reset));
            }
            (None, Some(buffer), _) => cq.received(buffer, Ok(&envelope)),
            (_, None, _) => {}
        }
    }

    /// Completes a receive of an unexpected message, whose connection may have ended since.
    #[inline(always)]
    fn received(
        &mut self,
        connection: Key,
        buffer: R,
        envelope: &Envelope,
        cq: &mut impl Completions<S, R>,
    ) {
        match self.connections.get(connection) {
            Some(sender) => sender.io.received(buffer, envelope, cq),
            None => outlined(move || cq.received(buffer, Ok(envelope))),
        }
    }

    /// Takes a message that has left the unexpected queue off the budget and its sender's account.
    #[inline(always)]
    fn release_unexpected(&mut self, connection: Key, cost: usize) {
        if let Some(sender) = self.connections.wake(connection) {
            sender.io.rx_credit.release(cost);
            sender.review_credit();
        }
        if self.rx.matcher.budget.release(cost) {
            self.unthrottle();
        }
    }

    /// Tells the senders that were held back that the unexpected queues have room again.
    #[cold]
    fn unthrottle(&mut self) {
        for key in self.rx.throttled.drain(..) {
            if self.connections.get(key).is_some_and(|it| it.unthrottle()) {
                self.connections.wake(key);
            }
        }
    }

    /// A frame's handler cannot reach the other connections, so it leaves that to this.
    pub(super) fn unthrottle_after_cancels(&mut self) {
        if mem::take(&mut self.rx.pressure_fell) {
            self.unthrottle();
        }
    }

    pub(crate) fn cancel(&mut self, wanted: impl FnMut(&R) -> bool) -> Option<R> {
        self.rx.matcher.cancel(wanted)
    }

    pub(crate) fn cancel_by_id(&mut self, id: u64) -> Option<R> {
        self.rx.matcher.cancel_by_id(id)
    }
}
