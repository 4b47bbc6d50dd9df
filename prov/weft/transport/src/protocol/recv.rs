//! Receiving matched messages: what the program posts, and what arrives.

use super::Engine;
use super::answer::Answer;
use super::connection::{Connection, Output};
use super::mailbox::{Arrival, Body, Claim, Mailbox};
use super::rendezvous::Occasion;
use super::wire::{Header, MAX_EAGER, Offer, Violation};
use crate::buffer::scatter;
use crate::link::api::{Channel, Link};
use crate::{Completions, Envelope, Error, Queue, RecvBuffer, Selector, SendBuffer};

impl<L: Link, S: SendBuffer, R: RecvBuffer> Engine<L, S, R> {
    #[inline(always)]
    pub(crate) fn recv(&mut self, selector: Selector, buffer: R, cq: &mut impl Completions<S, R>) {
        // It is posted first so that it is built in its place, and never copied from the stack.
        let queue = self.mailbox.queue(selector.queue);
        queue.posted.push(selector, buffer);
        if !queue.unexpected.is_empty() {
            self.recv_unexpected(selector.queue, cq);
        }
    }

    #[inline(never)]
    fn recv_unexpected(&mut self, queue: Queue, cq: &mut impl Completions<S, R>) {
        let Some((selector, mut buffer)) = self.mailbox.queue(queue).posted.unpush() else {
            return;
        };
        while let Some(claim) = self.claim(&selector) {
            match buffer.carve(claim.envelope.len) {
                Some(piece) => self.settle(claim, Some(piece), cq),
                None => return self.settle(claim, Some(buffer), cq),
            }
        }
        self.mailbox.queue(selector.queue).posted.push(selector, buffer);
    }

    pub(crate) fn peek(&mut self, selector: &Selector) -> Option<Envelope> {
        self.mailbox.queue(selector.queue).unexpected.peek(selector)
    }

    #[inline]
    pub(crate) fn claim(&mut self, selector: &Selector) -> Option<Claim> {
        let (envelope, arrival) = self.mailbox.queue(selector.queue).unexpected.take(selector)?;
        Some(Claim { envelope, arrival })
    }

    /// Receives a claimed message into `buffer`, or discards it.
    #[inline]
    pub(crate) fn settle(
        &mut self,
        claim: Claim,
        buffer: Option<R>,
        cq: &mut impl Completions<S, R>,
    ) {
        let Claim { envelope, arrival } = claim;
        let cost = arrival.cost();
        let mut connection = self.connections.get_mut(arrival.connection);
        if let Some(connection) = &mut connection {
            connection.inflow.held -= cost;
            connection.wake(&mut self.polled);
            if connection.inflow.restrained() {
                connection.output = Output::Ready;
            }
        }
        match (arrival.body, buffer, connection) {
            (Body::Payload(block), buffer, _) => {
                if let Some(mut buffer) = buffer {
                    let len = envelope.len.min(buffer.capacity());
                    scatter(&mut buffer, 0, len, |at, run| {
                        run.copy_from_slice(&block[at..at + run.len()]);
                        run.len()
                    });
                    cq.received(buffer, Ok(&envelope));
                }
                self.mailbox.pool.put(block);
            }
            (Body::Offer(offer), Some(buffer), Some(sender)) => {
                let streams = self.mailbox.streams_from(sender.key);
                sender.clear(offer, envelope, buffer, Occasion { expected: false, streams }, cq);
            }
            (Body::Offer(offer), None, Some(sender)) => {
                let offer = offer.key.get();
                sender.answer(Answer::Done { offer, expected: false, receive: None }, cq);
            }
            (Body::Offer(_), Some(buffer), None) => cq.received(buffer, Err(Error::Reset)),
            (Body::Offer(_), None, None) => {}
        }
        if self.mailbox.budget.release(cost) {
            self.relieve();
        }
    }

    /// Has the senders that were held back hear of the room that there is now.
    #[cold]
    fn relieve(&mut self) {
        for connection in self.connections.values_mut().filter(|c| c.inflow.restrained()) {
            connection.output = Output::Ready;
            connection.wake(&mut self.polled);
        }
    }

    pub(crate) fn cancel(&mut self, mut wanted: impl FnMut(&R) -> bool) -> Option<R> {
        self.mailbox.queues.iter_mut().find_map(|queue| queue.posted.remove_first(&mut wanted))
    }
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    /// The common case of [`on_eager`](Self::on_eager), in a straight line: the oldest receive takes
    /// the message. Returns whether that is so.
    #[inline(always)]
    pub(super) fn on_expected(
        &mut self,
        header: &Header,
        mailbox: &mut Mailbox<R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<bool, Violation> {
        let (len, posted) = (header.len(), &mut mailbox.queue(header.queue()).posted);
        let Some(buffer) = posted.oldest(header.args()[0], &self.source) else { return Ok(false) };
        self.account(len)?;
        let piece = buffer.carve(len);
        if piece.is_none()
            && let Some(run) = buffer.run_mut(0).get_mut(..len)
        {
            self.channel.read(run);
            if let Some(buffer) = posted.take_oldest() {
                cq.received(buffer, Ok(&header.envelope(self.source, len)));
            }
        } else if let Some(buffer) = piece.or_else(|| posted.take_oldest()) {
            self.deliver(buffer, header.envelope(self.source, len), cq);
        }
        Ok(true)
    }

    pub(super) fn on_eager(
        &mut self,
        header: &Header,
        mailbox: &mut Mailbox<R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let envelope = header.envelope(self.source, header.len());
        self.account(envelope.len)?;
        match mailbox.take_receive(header.queue(), &envelope) {
            Some(buffer) => self.deliver(buffer, envelope, cq),
            None => {
                let mut block = mailbox.pool.take(envelope.len);
                self.channel.read(&mut block[..envelope.len]);
                let arrival = Arrival { connection: self.key, body: Body::Payload(block) };
                mailbox.keep(header.queue(), envelope, arrival, &mut self.inflow);
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn deliver(&mut self, mut buffer: R, envelope: Envelope, cq: &mut impl Completions<S, R>) {
        let fits = envelope.len.min(buffer.capacity());
        scatter(&mut buffer, 0, fits, |_, run| self.channel.read(run));
        cq.received(buffer, Ok(&envelope));
    }

    /// Checks and counts an eager message of `len` bytes.
    #[inline(always)]
    fn account(&mut self, len: usize) -> Result<(), Violation> {
        if len > MAX_EAGER {
            return Err(Violation("an eager message is too long"));
        }
        self.inflow.charge(len)?;
        self.counters.count_received(len);
        Ok(())
    }

    pub(super) fn on_rts(
        &mut self,
        header: &Header,
        mailbox: &mut Mailbox<R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let offer: Offer = self.read_payload(header)?;
        let len = isize::try_from(offer.len.get());
        let len = len.map_err(|_| Violation("it offered an impossible length"))?.unsigned_abs();
        self.inflow.charge(0)?;
        self.inbound.offered();
        self.counters.count_received(len);
        let envelope = header.envelope(self.source, len);
        match mailbox.take_receive(header.queue(), &envelope) {
            Some(buffer) => {
                let streams = mailbox.streams_from(self.key);
                self.clear(offer, envelope, buffer, Occasion { expected: true, streams }, cq);
            }
            None => {
                let arrival = Arrival { connection: self.key, body: Body::Offer(offer) };
                mailbox.keep(header.queue(), envelope, arrival, &mut self.inflow);
            }
        }
        Ok(())
    }
}
