//! Messages whose bytes wait at the sender until their receive is known.
//!
//! The sender offers (`Rts`), the receiver clears (`Cts`), and the bytes stream through the channel
//! (`Data`), which keeps both processors copying. If the sender is not polling, a local receiver
//! pulls from the message's end instead, until the two meet, and then says that it is `Done`.
//! Where the link can fetch what the sender exposes, that and `Done` take the place of the stream.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;
use zerocopy::little_endian::{U32, U64};

use super::answer::Answer;
use super::connection::{BURST, Connection, Output};
use super::dispatch::Next;
use super::link::{Channel, Receipt, Remote};
use super::table::{Key, Table};
use super::wire::{Flow, Header, MAX_EAGER, Offer, Opcode, Violation};
use crate::buffer::scatter;
use crate::{Completions, Envelope, Label, Level, RecvBuffer, SendBuffer};

/// How long a sender may be silent before it counts as not polling.
const PATIENCE: Duration = Duration::from_micros(10);

/// The bounds of what is pulled before the channel is looked at again.
const MIN_PULL: usize = 64 << 10;
const MAX_PULL: usize = 4 << 20;

struct Offered<S> {
    /// Boxed, since the peer or a device has the address of its bytes.
    buffer: Box<S>,
    level: Level,
    cleared: bool,
    exposed: Option<Remote>,
}

struct Stream {
    offer: Key,
    /// The receiver's key.
    target: u64,
    sent: usize,
    wanted: usize,
}

/// The messages that are offered to one peer.
pub(super) struct Outbound<S> {
    offers: Table<Offered<S>>,
    streams: VecDeque<Stream>,
}

impl<S> Default for Outbound<S> {
    fn default() -> Self {
        Self { offers: Table::default(), streams: VecDeque::new() }
    }
}

impl<S> Outbound<S> {
    pub(super) fn is_empty(&self) -> bool {
        self.offers.len() == 0
    }

    pub(super) fn streaming(&self) -> bool {
        !self.streams.is_empty()
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = S> {
        self.offers.drain().map(|offered| *offered.buffer)
    }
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
}

/// The messages that are cleared to come from one peer.
pub(super) struct Inbound<R> {
    transfers: Table<Transfer<R>>,
    /// Those that can be pulled, oldest first. The first is never one that has ended.
    pullable: VecDeque<Key>,
    silent_since: Option<Instant>,
    /// The length of the latest pull, if no bytes were streamed since. Such a sender is not waited
    /// for, and pulls grow, so that one that was only interrupted costs little.
    reach: Option<usize>,
    /// A transfer, and the offset down to which it was pulled, but not yet for certain.
    pulled: Option<(Key, usize)>,
    /// The messages that the link is fetching, oldest first. No frame can touch them.
    fetching: VecDeque<(Receipt, Transfer<R>)>,
}

impl<R> Default for Inbound<R> {
    fn default() -> Self {
        let (transfers, pullable, fetching) = Default::default();
        Self { transfers, pullable, silent_since: None, reach: None, pulled: None, fetching }
    }
}

impl<R> Inbound<R> {
    #[inline]
    pub(super) fn may_pull(&self) -> bool {
        !self.pullable.is_empty()
    }

    #[inline]
    pub(super) fn heard(&mut self) {
        self.silent_since = None;
    }

    #[inline]
    pub(super) fn fetches(&self) -> usize {
        self.fetching.len()
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = R> {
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

/// The sender's side.
impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    /// Gives the buffer back if the offer cannot go yet.
    #[inline(never)]
    pub(super) fn offer(&mut self, buffer: S, label: Label, level: Level) -> Result<(), S> {
        let len = buffer.size();
        if !self.outflow.affords(0) {
            return Err(buffer);
        }
        let buffer = Box::new(buffer);
        let whole = (len > MAX_EAGER).then(|| buffer.run(0)).filter(|run| run.len() == len);
        let exposed = whole.and_then(|run| self.channel.expose(run));
        let pullable = whole.filter(|_| self.channel.can_pull()).map(|run| run.as_ptr() as u64);
        let offer = Offer {
            len: U64::new(len as u64),
            key: U64::new(self.outbound.offers.next_key().to_bits()),
            location: U64::new(exposed.map(|remote| remote.address).or(pullable).unwrap_or(0)),
            region: U32::new(exposed.map_or(0, |remote| remote.key)),
        };
        let header = Header::labelled(Opcode::Rts, &label, size_of::<Offer>());
        if self.write_frame(header, offer.as_bytes()).is_err() {
            self.conceal(exposed);
            return Err(*buffer);
        }
        self.outflow.spend(0);
        self.counters.count_sent(len);
        self.outbound.offers.insert(Offered { buffer, level, cleared: false, exposed });
        Ok(())
    }

    fn conceal(&mut self, exposed: Option<Remote>) {
        exposed.into_iter().for_each(|remote| self.channel.conceal(remote));
    }

    pub(super) fn on_cts(&mut self, header: &Header) -> Result<(), Violation> {
        let wanted = self.read_payload::<U64>(header)?.get();
        let [offer, target] = header.args();
        let offer = Key::from_bits(offer);
        let offered = self.outbound.offers.get_mut(offer).filter(|offered| !offered.cleared);
        let offered = offered.ok_or(Violation("it cleared a message that is not on offer"))?;
        if wanted == 0 || wanted > offered.buffer.size() as u64 {
            return Err(Violation("it asked for an impossible length"));
        }
        offered.cleared = true;
        let exposed = offered.exposed.take();
        self.conceal(exposed);
        self.outbound.streams.push_back(Stream { offer, target, sent: 0, wanted: wanted as usize });
        self.output = Output::Ready;
        Ok(())
    }

    pub(super) fn on_done(
        &mut self,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let key = Key::from_bits(header.args()[0]);
        match self.outbound.offers.remove(key) {
            Some(offered) => {
                self.conceal(offered.exposed);
                cq.sent(*offered.buffer, Ok(()));
            }
            // It crossed the last of the stream, which the receiver may close without reading.
            None if self.channel.can_pull() => {
                let place = self.unacknowledged.iter().position(|sent| sent.1 == Some(key));
                if let Some((.., buffer)) = place.and_then(|at| self.unacknowledged.remove(at)) {
                    cq.sent(buffer, Ok(()));
                }
            }
            None => return Err(Violation("it is done with a message that is not on offer")),
        }
        Ok(())
    }

    /// Returns whether anything was written.
    pub(super) fn write_streams(&mut self, cq: &mut impl Completions<S, R>) -> bool {
        let mut frames = 0;
        while frames < BURST
            && let Some(stream) = self.outbound.streams.front_mut()
        {
            let Some(offered) = self.outbound.offers.get_mut(stream.offer) else {
                self.outbound.streams.pop_front();
                continue;
            };
            let run = offered.buffer.run(stream.sent);
            let len = run.len().min(stream.wanted - stream.sent).min(self.channel.chunk());
            let last = stream.sent + len == stream.wanted;
            let level = if last { offered.level } else { Level::Inject };
            let header = Header::data(Flow::Message, stream.target, len).followed(!last);
            let Ok(receipt) = self.channel.write(header, &run[..len], level) else { break };
            stream.sent += len;
            frames += 1;
            if last && let Some(offered) = self.outbound.offers.remove(stream.offer) {
                let offer = self.outbound.streams.pop_front().map(|stream| stream.offer);
                self.written(*offered.buffer, receipt, offer, cq);
            }
        }
        frames > 0
    }
}

/// The receiver's side.
impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    /// Asks for as much of an offered message as `buffer` holds.
    #[inline(never)]
    pub(super) fn clear(
        &mut self,
        offer: Offer,
        envelope: Envelope,
        buffer: R,
        crowded: bool,
        cq: &mut impl Completions<S, R>,
    ) {
        let wanted = envelope.len.min(buffer.capacity());
        if wanted == 0 {
            let receive = Some((buffer, envelope));
            return self.answer(Answer::Done { offer: offer.key.get(), receive }, cq);
        }
        let pullable = offer.location != 0 && self.channel.can_pull();
        // A second copy needs a spare processor, which long messages going both ways do not leave.
        let cleared = !pullable || !crowded && self.outbound.is_empty();
        let buffer = Box::new(buffer);
        let mut transfer =
            Transfer { buffer, envelope, offer, front: 0, back: wanted, wanted, cleared };
        let remote = Remote { address: offer.location.get(), key: offer.region.get() };
        if remote.address != 0
            && let Some(room) = transfer.buffer.run_mut(0).get_mut(..wanted)
            && let Some(receipt) = self.channel.fetch(remote, room)
        {
            self.inbound.fetching.push_back((receipt, transfer));
            self.output = Output::Ready;
            return;
        }
        let key = self.inbound.transfers.insert(transfer);
        if pullable {
            self.inbound.pullable.push_back(key);
        }
        if cleared {
            self.answer(Answer::Cts { offer: offer.key.get(), key, wanted }, cq);
        }
    }

    pub(super) fn on_data(
        &mut self,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, Violation> {
        let key = Key::from_bits(header.args()[0]);
        self.inbound.reach = None;
        let transfer = match self.inbound.transfers.get_mut(key) {
            Some(transfer) => transfer,
            // It was pulled meanwhile.
            None if self.channel.can_pull() => return Ok(Next::Release),
            None => return Err(Violation("it sent bytes of a message that is not cleared")),
        };
        if header.len() > transfer.wanted - transfer.front {
            return Err(Violation("it sent more of a message than was cleared"));
        }
        let end = transfer.front + header.len();
        transfer.front =
            scatter(&mut *transfer.buffer, transfer.front, end, |_, run| self.channel.read(run));
        if transfer.front < end {
            return Ok(Next::Stall);
        }
        if transfer.front >= transfer.back {
            self.finish(key, cq);
        }
        Ok(Next::Release)
    }

    /// Called when the channel is found empty. Returns whether anything moved.
    #[inline(never)]
    pub(super) fn pull(&mut self, now: Instant, cq: &mut impl Completions<S, R>) -> bool {
        // A sender has its buffer back only after its last frame. Since that was not in the
        // channel even after the copy, what was copied is the message.
        if let Some((key, offset)) = self.inbound.pulled.take()
            && let Some(transfer) = self.inbound.transfers.get_mut(key)
        {
            self.counters.pulled_bytes += (transfer.back - offset) as u64;
            transfer.back = offset;
            if transfer.front >= transfer.back {
                self.finish(key, cq);
                return true;
            }
        }
        let Some(&key) = self.inbound.pullable.front() else { return false };
        let Some(transfer) = self.inbound.transfers.get_mut(key) else { return false };
        let awaited = transfer.cleared && self.inbound.reach.is_none();
        if awaited && now - *self.inbound.silent_since.get_or_insert(now) < PATIENCE {
            return false;
        }
        let mut reach = MAX_PULL;
        if transfer.cleared {
            reach = self.inbound.reach.map_or(MIN_PULL, |reach| MAX_PULL.min(4 * reach));
            self.inbound.reach = Some(reach);
        }
        let start = transfer.back.saturating_sub(reach).max(transfer.front);
        let location = transfer.offer.location.get();
        let end = scatter(&mut *transfer.buffer, start, transfer.back, |at, run| {
            if self.channel.pull(location.wrapping_add(at as u64), run) { run.len() } else { 0 }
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
                let (offer, wanted) = (transfer.offer.key.get(), transfer.wanted);
                self.answer(Answer::Cts { offer, key, wanted }, cq);
            }
        }
    }

    /// Queues a `Done` for each message that the link has fetched.
    #[inline(never)]
    pub(super) fn reap_fetches(&mut self) {
        while self.inbound.fetching.front().is_some_and(|fetch| self.channel.reached(fetch.0))
            && let Some((_, transfer)) = self.inbound.fetching.pop_front()
        {
            self.counters.pulled_bytes += transfer.wanted as u64;
            let receive = Some((*transfer.buffer, transfer.envelope));
            self.answers.push_back(Answer::Done { offer: transfer.offer.key.get(), receive });
        }
    }

    fn finish(&mut self, key: Key, cq: &mut impl Completions<S, R>) {
        let Some(Transfer { buffer, envelope, offer, front, wanted, .. }) =
            self.inbound.remove(key)
        else {
            return;
        };
        if front == wanted {
            cq.received(*buffer, Ok(&envelope));
        } else {
            let receive = Some((*buffer, envelope));
            self.answer(Answer::Done { offer: offer.key.get(), receive }, cq);
        }
    }
}
