//! Striping: the pieces of a long transfer travel on several rails at once.
//!
//! The side that wants the bytes, the [`sink`], pulls each piece on the [`lane`] that has the fewest
//! under way, and the [`source`] answers on the same lane. So a faster rail carries more, and a rail
//! that fails costs only a second pull. The connection's own channel is a lane too, and carries
//! every ordered frame. A send completes by `Done`, so nothing on a further rail matters at close.

mod frames;
mod lane;
mod rma;
mod sink;
mod source;

use std::mem;
use std::time::Instant;

use zerocopy::IntoBytes;

use self::frames::Name;
pub(crate) use self::frames::Offer;
use self::lane::Lane;
pub(crate) use self::lane::RailChannel;
use self::rma::StripedRma;
use self::sink::{Destination, PATIENCE, Sink};
use self::source::Sources;
use super::io::{FrameIo, Next, Output};
use super::rndv::{self, Match};
use crate::link::api::{Channel, Parked, Violation};
use crate::wire::{Header, Location, MAX_EAGER, StripeStep};
use crate::{
    Access, Completions, Counters, Error, MemoryKind, RecvBuffer, Rma, SendBuffer, Target,
    Thresholds,
};

/// The most pieces that are under way on one lane, in each direction.
const WINDOW: usize = 4;

/// Tells the peer of a new connection about our further rails.
pub(crate) fn offer<C: Channel, S: SendBuffer, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    Offer { ticket, addresses }: Offer,
) {
    io.queue(
        Header::stripe(StripeStep::Offer, ticket, size_of_val(&addresses)),
        addresses.as_bytes(),
    );
    io.stripes = true;
}

/// Whether a receive is to pull its message.
pub(crate) fn takes<R: RecvBuffer>(Match { rts, buffer, envelope }: &Match<R>) -> bool {
    rts.location == Location::STRIPED
        && envelope.len.min(buffer.capacity()) > MAX_EAGER
        && buffer.memory() == MemoryKind::Host
}

/// The striped transfers with one peer, in both directions.
pub(crate) struct Stripes<C, S, R> {
    sink: Sink<R>,
    rma: StripedRma<S, R>,
    /// The lane on the connection's own channel.
    own: Lane,
    pub(crate) rails: Vec<RailChannel<C>>,
    /// The peer's rails, until the first transfer from it has them joined.
    offer: Option<Offer>,
    /// A rail that was lost while nothing was being pulled, and has yet to be reported.
    pub(crate) unreported: Option<(usize, Error)>,
    in_review: bool,
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Stripes<C, S, R> {
    pub(crate) fn new(thresholds: &Thresholds) -> Self {
        let piece_len = thresholds.min_stripe.max(MAX_EAGER) / 2;
        let (own, rails, offer, unreported, in_review) = Default::default();
        Self {
            sink: Sink::new(piece_len),
            rma: StripedRma::new(),
            own,
            rails,
            offer,
            unreported,
            in_review,
        }
    }

    pub(crate) fn is_pulling(&self) -> bool {
        !self.sink.is_idle()
    }

    /// Whether it has nothing to write, and waits for no piece.
    pub(crate) fn is_idle(&self) -> bool {
        self.sink.is_idle() && self.own.is_idle() && !self.rails.iter().any(RailChannel::is_busy)
    }

    /// Starts to pull a message that it [takes].
    pub(crate) fn receive(&mut self, io: &mut FrameIo<C, S, R>, matched: Match<R>) {
        let Match { rts, envelope, buffer } = matched;
        let len = envelope.len.min(buffer.capacity());
        let turn = buffer.is_silent().then(|| io.order.start());
        let destination =
            Destination::Receive { key: rts.key.get(), buffer: Box::new(buffer), envelope, turn };
        self.sink.start(destination, len);
        io.output = Output::Ready;
    }

    /// Starts an RMA operation that has the connection to itself.
    pub(crate) fn initiate(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        operation: (Target, Rma<S, R>),
        cq: &mut impl Completions<S, R>,
    ) {
        self.rma.initiate(io, operation, cq);
    }

    /// Whether the next `Ack` is that operation's.
    pub(crate) fn awaits_ack(&self) -> bool {
        self.rma.awaits_ack()
    }

    pub(crate) fn on_ack(
        &mut self,
        args: [u64; 2],
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        self.rma.on_ack(args, cq)
    }

    /// Handles a striped `Read` or `Write`.
    pub(crate) fn on_request(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        request: (&Header, Access),
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        io.output = Output::Ready;
        self.rma.on_request(io, request, &mut self.sink, cq)
    }

    /// Handles a `Stripe` frame or a piece on the connection's own channel.
    pub(crate) fn on_frame(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, Violation> {
        io.output = Output::Ready;
        match header.stripe_step() {
            Some(StripeStep::Offer) => {
                let (ticket, addresses) = (header.args(), io.read_payload(header)?);
                self.offer = Some(Offer { ticket, addresses });
            }
            Some(StripeStep::Ready) => self.rma.on_ready(&mut self.sink)?,
            Some(StripeStep::Fetched) => self.rma.on_fetched(io, cq.memory())?,
            _ => return self.own.on_frame(&mut io.channel, header, &mut self.sink, cq.memory()),
        }
        Ok(Next::Continue)
    }

    /// Takes the send with that key out of the peer's reach, before it completes.
    pub(crate) fn on_done(&mut self, channel: &mut C, key: u64) {
        lanes(&mut self.own, channel, &mut self.rails)
            .for_each(|(lane, channel)| lane.owed.release(channel, Name::Message(key)));
    }

    /// Reads the further rails, completes what is whole, and writes on all. Returns whether anything
    /// moved.
    pub(crate) fn poll(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        messages: &mut rndv::Sender<S>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<bool, Violation> {
        let mut moved = false;
        for rail in &mut self.rails {
            moved |= rail.receive(&mut self.sink, cq.memory())?;
        }
        let sources = &mut Sources { messages, rma: &mut self.rma, memory: cq.memory() };
        for (lane, channel) in lanes(&mut self.own, &mut io.channel, &mut self.rails) {
            let read = self.sink.complete_reads(&mut lane.asked, channel);
            io.counters.pulled_bytes += read;
            moved |= read > 0;
        }
        // Pulls go before answers, or they would find the channel full of those.
        for depth in 1..=WINDOW {
            for (lane, channel) in lanes(&mut self.own, &mut io.channel, &mut self.rails) {
                moved |= lane.asked.len() < depth && self.sink.pull(&mut lane.asked, channel);
            }
        }
        for (lane, channel) in lanes(&mut self.own, &mut io.channel, &mut self.rails) {
            moved |= lane.owed.answer(channel, sources);
        }
        while let Some(destination) = self.sink.take_whole() {
            self.complete(io, destination, cq);
            moved = true;
        }
        Ok(moved)
    }

    fn complete(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        destination: Destination<R>,
        cq: &mut impl Completions<S, R>,
    ) {
        match destination {
            Destination::Receive { key, buffer, envelope, turn } => {
                io.end_turn(turn, cq);
                io.queue_done(Header::done(key), *buffer, envelope);
            }
            Destination::Read(buffer) => self.rma.fetched(io, buffer, cq),
            Destination::Write(region) => self.rma.acknowledge(io, &region, cq.memory()),
        }
    }

    /// Whether a rail is now to be [joined](Self::take_offer) or [left](Self::leave). It says so once.
    pub(crate) fn asks_for_review(&mut self) -> bool {
        let has_ended = self.rails.iter().any(|it| it.end.is_some());
        let is_due =
            has_ended || (self.offer.is_some() || self.unreported.is_some()) && self.is_pulling();
        is_due && !mem::replace(&mut self.in_review, true)
    }

    /// The peer's rails. The transfer that asked for them may be over by now, but the next gains.
    pub(crate) fn take_offer(&mut self) -> Option<Offer> {
        self.offer.take()
    }

    /// Has `detach` close the rails that are `unwanted`. Only then, when no device can write their
    /// pieces, do those go to the others.
    pub(crate) fn leave(
        &mut self,
        counters: &mut Counters,
        unwanted: impl Fn(&RailChannel<C>) -> bool,
        mut detach: impl FnMut(RailChannel<C>),
    ) {
        self.in_review = false;
        for mut rail in self.rails.extract_if(.., |rail| unwanted(rail)) {
            let mut asked = mem::take(&mut rail.lane.asked);
            counters.rail_bytes[rail.rail] += asked.delivered;
            detach(rail);
            self.sink.reassign(&mut asked);
        }
        counters.rail_bytes[0] += mem::take(&mut self.own.asked.delivered);
    }

    /// Moves the pieces of silent rails to the others. Returns whether there were any.
    pub(crate) fn check_alarm(&mut self, now: Instant) -> bool {
        let mut any = false;
        for asked in self.rails.iter_mut().map(|rail| &mut rail.lane.asked) {
            if asked.is_overdue(now) {
                self.sink.reassign(asked);
                any = true;
            }
        }
        any
    }

    pub(crate) fn park(&mut self) -> Parked {
        let timed = self.rails.iter().any(|rail| rail.lane.asked.is_timed());
        let rails = self.rails.iter_mut().map(RailChannel::park);
        rails.fold(Parked::Yes, Parked::and).within(timed.then_some(PATIENCE / 2))
    }

    pub(crate) fn unpark(&mut self) {
        self.rails.iter_mut().for_each(|rail| rail.channel.unpark());
    }

    /// Adds the unfinished receives and RMA operations to those lists.
    pub(crate) fn finish(mut self, receives: &mut Vec<R>, rmas: &mut Vec<Rma<S, R>>) {
        rmas.extend(self.rma.finish());
        for destination in self.sink.finish() {
            match destination {
                Destination::Receive { buffer, .. } => receives.push(*buffer),
                Destination::Read(buffer) => rmas.push(Rma::Read { buffer }),
                Destination::Write(_) => {}
            }
        }
    }
}

/// The lanes that can carry pieces, with their channels.
fn lanes<'a, C: Channel>(
    own: &'a mut Lane,
    channel: &'a mut C,
    rails: &'a mut [RailChannel<C>],
) -> impl Iterator<Item = (&'a mut Lane, &'a mut C)> {
    let rails = rails.iter_mut().filter(|rail| rail.is_up());
    [(own, channel)].into_iter().chain(rails.map(|rail| (&mut rail.lane, &mut rail.channel)))
}
