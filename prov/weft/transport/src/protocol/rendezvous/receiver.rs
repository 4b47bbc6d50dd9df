//! The receiver's side of a rendezvous.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::buffer::scatter;
use crate::link::api::{Channel, CompletionToken, End, RemoteBuffer};
use crate::protocol::answer::Answer;
use crate::protocol::connection::{Connection, Output};
use crate::protocol::dispatch::Next;
use crate::protocol::wire::{Flow, Header, Offer, Violation};
use crate::table::{Key, Table};
use crate::{Completions, Envelope, RecvBuffer, SendBuffer};

/// How long a sender may be silent before it counts as not polling. A frame can take 10 µs to write.
const PATIENCE: Duration = Duration::from_micros(16);

/// The bounds of what is pulled before the channel is looked at again.
const MIN_PULL: usize = 64 << 10;
const MAX_PULL: usize = 4 << 20;

/// How an offer has met its receive.
#[derive(Clone, Copy)]
pub(in crate::protocol) struct Occasion {
    /// Whether that was on its arrival, so that its lead is still to come.
    pub(in crate::protocol) expected: bool,
    /// Whether a stream is worth its second copy, where the bytes could be pulled.
    pub(in crate::protocol) streams: bool,
}

/// The bytes in `front..back` are still missing.
struct Transfer<R> {
    /// Boxed, since a device may have the address of its room.
    buffer: Box<R>,
    envelope: Envelope,
    offer: Offer,
    front: usize,
    back: usize,
    wanted: usize,
    /// Whether the sender was asked to stream.
    cleared: bool,
    /// Whether it takes the offer's lead.
    expected: bool,
    /// Since when it has waited in vain for more of that. A lead is cut short if the channel is full.
    stalled_since: Option<Instant>,
}

impl<R> Transfer<R> {
    fn cts(&self, key: Key) -> Answer<R> {
        let Self { offer, wanted, expected, .. } = *self;
        Answer::Cts { offer: offer.key.get(), key, wanted, expected }
    }

    fn done(self) -> Answer<R> {
        let receive = Some((*self.buffer, self.envelope));
        Answer::Done { offer: self.offer.key.get(), expected: self.expected, receive }
    }

    /// The bytes that come unasked.
    fn lead(&self) -> usize {
        if self.expected { self.offer.lead.get() as usize } else { 0 }
    }
}

/// One peer's offered messages that have met their receives.
pub(in crate::protocol) struct Inbound<R> {
    transfers: Table<Transfer<R>>,
    /// Those that can be pulled, oldest first. The first is never one that has ended.
    pullable: VecDeque<Key>,
    /// The transfer that takes the lead of the latest offer.
    led: Option<Key>,
    silent_since: Option<Instant>,
    /// The length of the latest pull, if no bytes were streamed since. Such a sender is not waited
    /// for, and pulls grow, so that one that was only interrupted costs little.
    reach: Option<usize>,
    /// A transfer, and the offset down to which it was pulled, but not yet for certain.
    pulled: Option<(Key, usize)>,
    /// The messages that the link is fetching, oldest first. No frame can touch them.
    fetching: VecDeque<(CompletionToken, Transfer<R>)>,
}

impl<R> Default for Inbound<R> {
    fn default() -> Self {
        let (transfers, pullable, led, silent_since, reach, pulled, fetching) = Default::default();
        Self { transfers, pullable, led, silent_since, reach, pulled, fetching }
    }
}

impl<R> Inbound<R> {
    #[inline]
    pub(in crate::protocol) fn may_pull(&self) -> bool {
        !self.pullable.is_empty()
    }

    #[inline]
    pub(in crate::protocol) fn heard(&mut self) {
        self.silent_since = None;
    }

    /// Notes that an offer has come, whose lead is no earlier message's.
    pub(in crate::protocol) fn offered(&mut self) {
        self.led = None;
    }

    #[inline]
    pub(in crate::protocol) fn fetches(&self) -> usize {
        self.fetching.len()
    }

    pub(in crate::protocol) fn drain(&mut self) -> impl Iterator<Item = R> {
        let fetching = self.fetching.drain(..).map(|(_, transfer)| transfer);
        self.transfers.drain().chain(fetching).map(|transfer| *transfer.buffer)
    }

    fn remove(&mut self, key: Key) -> Option<Transfer<R>> {
        let transfer = self.transfers.remove(key);
        while self.pullable.front().is_some_and(|&key| self.transfers.get_mut(key).is_none()) {
            self.pullable.pop_front();
        }
        transfer
    }
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    /// Asks for as much of an offered message as `buffer` holds.
    #[inline(never)]
    pub(in crate::protocol) fn clear(
        &mut self,
        offer: Offer,
        envelope: Envelope,
        buffer: R,
        occasion: Occasion,
        cq: &mut impl Completions<S, R>,
    ) {
        let wanted = envelope.len.min(buffer.capacity());
        let pullable = offer.location != 0 && self.channel.capabilities().has_cma_read();
        // Where long messages go both ways, each processor makes both copies.
        let streams = occasion.streams
            && (self.outbound.is_empty() || wanted <= MIN_PULL || self.channel.shares_cache());
        let expected = occasion.expected && streams && pullable && wanted == envelope.len;
        let whole = expected && offer.lead.get() as usize >= wanted;
        let cleared = !pullable || streams && !whole;
        let mut transfer = Transfer {
            buffer: Box::new(buffer),
            envelope,
            offer,
            front: 0,
            back: wanted,
            wanted,
            cleared,
            expected,
            stalled_since: None,
        };
        if wanted == 0 {
            return self.answer(transfer.done(), cq);
        }
        let remote = RemoteBuffer { address: offer.location.get(), rkey: offer.region.get() };
        if remote.address != 0
            && self.channel.capabilities().has_rdma_read()
            && let Some(room) = transfer.buffer.run_mut(0).get_mut(..wanted)
            && let Some(token) = self.channel.rdma_read(remote, room)
        {
            self.inbound.fetching.push_back((token, transfer));
            self.output = Output::Ready;
            return;
        }
        let cts = transfer.cts(self.inbound.transfers.next_key());
        let key = self.inbound.transfers.insert(transfer);
        if expected {
            self.inbound.led = Some(key);
        }
        if pullable {
            self.inbound.pullable.push_back(key);
        }
        if cleared {
            self.answer(cts, cq);
        }
    }

    pub(in crate::protocol) fn on_data(
        &mut self,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, Violation> {
        self.inbound.reach = None;
        self.place(Key::from_bits(header.args()[0]), header, cq)
    }

    /// A lead says nothing of whether its sender polls.
    pub(in crate::protocol) fn on_lead(
        &mut self,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, Violation> {
        if !self.channel.capabilities().has_cma_read() {
            return Err(Violation("it sent a lead over a network"));
        }
        self.inbound.led.map_or(Ok(Next::Release), |key| self.place(key, header, cq))
    }

    fn place(
        &mut self,
        key: Key,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, Violation> {
        let transfer = match self.inbound.transfers.get_mut(key) {
            Some(transfer) => transfer,
            // It was pulled meanwhile.
            None if self.channel.capabilities().has_cma_read() => return Ok(Next::Release),
            None => return Err(Violation("it sent bytes of a message that is not cleared")),
        };
        if header.len() > transfer.wanted - transfer.front {
            return Err(Violation("it sent more of a message than was cleared"));
        }
        transfer.stalled_since = None;
        let end = transfer.front + header.len();
        transfer.front =
            scatter(&mut *transfer.buffer, transfer.front, end, |_, run| self.channel.read(run));
        if transfer.front < end {
            return Ok(Next::Stall);
        }
        // Only the end of a stream tells the sender that its message has met a receive.
        if transfer.front == transfer.wanted && header.flow() == Some(Flow::Message) {
            if let Some(transfer) = self.inbound.remove(key) {
                cq.received(*transfer.buffer, Ok(&transfer.envelope));
            }
        } else {
            self.finish_if_whole(key, cq);
        }
        Ok(Next::Release)
    }

    /// Called when the channel is found empty. Returns whether anything moved.
    #[inline(never)]
    pub(in crate::protocol) fn pull(
        &mut self,
        now: Instant,
        cq: &mut impl Completions<S, R>,
    ) -> Result<bool, End> {
        let moved = self.confirm_pull(cq) | self.copy_tail(now, cq);
        // A program that is told of nothing may yield its core, so the next poll is too late.
        if self.inbound.pulled.is_some() && self.channel.peek()?.is_none() {
            self.confirm_pull(cq);
        }
        Ok(moved)
    }

    /// A sender has its buffer back only after its last frame. Since that is not in the channel even
    /// after the copy, what was copied is the message.
    fn confirm_pull(&mut self, cq: &mut impl Completions<S, R>) -> bool {
        let Some((key, offset)) = self.inbound.pulled.take() else { return false };
        let Some(transfer) = self.inbound.transfers.get_mut(key) else { return false };
        self.counters.pulled_bytes += (transfer.back - offset) as u64;
        transfer.back = offset;
        self.finish_if_whole(key, cq);
        true
    }

    fn copy_tail(&mut self, now: Instant, cq: &mut impl Completions<S, R>) -> bool {
        let Some(&key) = self.inbound.pullable.front() else { return false };
        let Some(transfer) = self.inbound.transfers.get_mut(key) else { return false };
        // The lead is left to the last, since it is most likely on its way.
        let only_lead = transfer.back <= transfer.lead();
        let floor = if only_lead { transfer.front } else { transfer.front.max(transfer.lead()) };
        let awaited = only_lead || transfer.cleared && self.inbound.reach.is_none();
        // A sender that is heard will see a `Cts`, but it will not take up a lead again.
        let since = match transfer.cleared {
            true => &mut self.inbound.silent_since,
            false => &mut transfer.stalled_since,
        };
        if awaited && now - *since.get_or_insert(now) < PATIENCE {
            return false;
        }
        let mut reach = MAX_PULL;
        if transfer.cleared {
            reach = self.inbound.reach.map_or(MIN_PULL, |reach| MAX_PULL.min(4 * reach));
            self.inbound.reach = Some(reach);
        }
        let start = transfer.back.saturating_sub(reach).max(floor);
        let location = transfer.offer.location.get();
        let end = scatter(&mut *transfer.buffer, start, transfer.back, |at, run| {
            if self.channel.cma_read(location.wrapping_add(at as u64), run) { run.len() } else { 0 }
        });
        if end == transfer.back {
            self.inbound.pulled = Some((key, start));
        } else {
            self.give_up_pulling(cq);
        }
        true
    }

    fn give_up_pulling(&mut self, cq: &mut impl Completions<S, R>) {
        while let Some(key) = self.inbound.pullable.pop_front() {
            if let Some(transfer) = self.inbound.transfers.get_mut(key)
                && !std::mem::replace(&mut transfer.cleared, true)
            {
                let cts = transfer.cts(key);
                self.answer(cts, cq);
            }
        }
    }

    /// Queues a `Done` for each message that the link has fetched.
    #[inline(never)]
    pub(in crate::protocol) fn reap_fetches(&mut self) {
        while self.inbound.fetching.front().is_some_and(|fetch| self.channel.is_complete(fetch.0))
            && let Some((_, transfer)) = self.inbound.fetching.pop_front()
        {
            self.counters.pulled_bytes += transfer.wanted as u64;
            self.answers.push_back(transfer.done());
        }
    }

    fn finish_if_whole(&mut self, key: Key, cq: &mut impl Completions<S, R>) {
        if self.inbound.transfers.get_mut(key).is_some_and(|it| it.front >= it.back)
            && let Some(transfer) = self.inbound.remove(key)
        {
            self.answer(transfer.done(), cq);
        }
    }
}
