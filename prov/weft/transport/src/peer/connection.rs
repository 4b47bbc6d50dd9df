//! One channel to a peer, with the state of each protocol on it.
//!
//! Every frame that arrives goes through [`Connection::dispatch`]. Frames come only from connections,
//! and a connection is made only by registering its peer, so no source can be missing from the peer
//! list.

mod dispatch;
mod recycling;
mod striping;
mod unfinished;

use std::mem;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hashbrown::HashMap;

pub(super) use self::recycling::Recycling;
pub(crate) use self::unfinished::Unfinished;
use super::merge::{Merge, Merger};
use crate::config::Thresholds;
use crate::link::api::{Channel, End, Full, Parked, Violation};
use crate::matching::{Matcher, Pressure};
use crate::proto::am::Handlers;
use crate::proto::backlog::Operation;
use crate::proto::device::Imports;
use crate::proto::io::{FrameIo, Next, Output};
use crate::proto::send::SendQueue;
use crate::proto::stripe::{self, Stripes};
use crate::proto::{eager, long_eager, rma, rndv};
use crate::table::Key;
use crate::wire::{Header, MAX_EAGER, Opcode};
use crate::{Address, Completions, Config, Error, Memory, RecvBuffer, Registration, SendBuffer};

/// The most frames taken from one peer while others wait.
const BATCH: usize = 256;

/// An [`EpAddr`](crate::EpAddr) may be used with any context, so ids are unique in the process.
static CONNECTIONS_MADE: AtomicU64 = AtomicU64::new(0);

/// The receive state that all connections of a context share.
pub(crate) struct RxState<R> {
    pub(crate) matcher: Matcher<R>,
    pub(crate) handlers: Handlers,
    pub(crate) merger: Box<Merger>,
    /// The connections whose senders must be told when the budget's pressure falls.
    pub(crate) throttled: Vec<Key>,
    /// Whether it has fallen by a cancelled send, and they have yet to be told.
    pub(crate) pressure_fell: bool,
    /// The connections that have ended, and are yet to be reaped.
    pub(crate) ended: Vec<(Key, End)>,
    /// The connections that have rails to join, or to leave.
    pub(crate) rails_to_review: Vec<Key>,
    pub(crate) grantees: rma::Grantees,
    /// How many connections use each alias.
    pub(super) aliases: HashMap<Address, usize>,
}

impl<R: RecvBuffer> RxState<R> {
    pub(crate) fn new(config: &Config) -> Self {
        let (handlers, merger, throttled, pressure_fell, ended, aliases) = Default::default();
        let (matcher, rails_to_review) = (Matcher::new(config), Vec::new());
        Self {
            matcher,
            handlers,
            merger,
            throttled,
            pressure_fell,
            ended,
            rails_to_review,
            grantees: rma::Grantees::default(),
            aliases,
        }
    }
}

/// How the context learns of a connection's events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Watch {
    Polled,
    /// Parked, but still polled until the link is sure to report events.
    Parking,
    Parked,
}

pub(crate) struct Connection<C, S, R> {
    pub(crate) io: FrameIo<C, S, R>,
    pub(crate) sends: SendQueue<S, R>,
    rndv: rndv::Receiver<R>,
    pub(super) long_eager: long_eager::Receiver<R>,
    rma: rma::Responder,
    /// Made for the first frame or operation that concerns rails.
    pub(super) stripes: Option<Box<Stripes<C, S, R>>>,
    imports: Imports,
    pub(super) peer: Address,
    pub(super) id: NonZeroU64,
    /// The id while a send may go straight to the channel, and else 0. That takes a connection that
    /// is primary, is polled and has nothing to overtake. Whatever changes one of those clears this, so the
    /// fast path checks them all, and that its cached index is right, by one comparison.
    fast_id: u64,
    /// Whether it carries our messages to the peer.
    primary: bool,
    pub(super) merge: Merge,
    pub(super) recycling: Recycling,
    superseded: bool,
    watch: Watch,
    /// The sweeps since the last frame in either direction.
    pub(super) quiet: u8,
    /// Whether a frame has arrived since the last probe.
    pub(super) heard: bool,
    /// Whether the prober has it among its suspects.
    pub(super) suspected: bool,
    /// Whether it is in [`RxState::throttled`].
    listed_as_throttled: bool,
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    pub(super) fn new(
        channel: C,
        key: Key,
        peer: Address,
        primary: bool,
        thresholds: Thresholds,
    ) -> Self {
        debug_assert!(MAX_EAGER <= channel.capabilities().max_eager);
        Self {
            io: FrameIo::new(channel, key, peer, thresholds),
            sends: SendQueue::new(),
            rndv: rndv::Receiver::new(),
            long_eager: long_eager::Receiver::new(),
            rma: rma::Responder::default(),
            stripes: None,
            imports: Imports::default(),
            peer,
            id: NonZeroU64::MIN.saturating_add(CONNECTIONS_MADE.fetch_add(1, Ordering::Relaxed)),
            fast_id: 0,
            primary,
            merge: None,
            recycling: Recycling::Off,
            superseded: false,
            watch: Watch::Polled,
            quiet: 0,
            heard: true,
            suspected: false,
            listed_as_throttled: false,
        }
    }

    pub(super) fn is_primary(&self) -> bool {
        self.primary
    }

    pub(super) fn set_primary(&mut self, primary: bool) {
        (self.primary, self.fast_id) = (primary, 0);
    }

    /// Notes that the peer has restarted. What its earlier incarnation left here must be read before
    /// the new one's frames, so its batches no longer [pause](Next::Pause).
    pub(super) fn supersede(&mut self) {
        // Output keeps the next poll from ending in its fast path.
        (self.superseded, self.io.output) = (true, Output::Ready);
    }

    /// Whether it has `id`, and its fast path is open.
    #[inline(always)]
    pub(super) fn is_fast(&self, id: NonZeroU64) -> bool {
        self.fast_id == id.get()
    }

    pub(super) fn close_fast_path(&mut self) {
        self.fast_id = 0;
    }

    pub(super) fn try_open_fast_path(&mut self) {
        if self.primary && self.watch == Watch::Polled && self.sends.is_clear() {
            self.fast_id = self.id.get();
        }
    }

    /// Starts an RMA operation, or gives it back to be [queued](Self::enqueue).
    pub(crate) fn try_rma(
        &mut self,
        request: rma::Request<S, R>,
        memory: &mut dyn Memory,
    ) -> Result<(), rma::Request<S, R>> {
        let started = self.sends.try_rma(&mut self.io, request, memory);
        if !self.sends.is_clear() {
            self.fast_id = 0;
        }
        started
    }

    /// Tells the peer that a region's window has gone.
    pub(super) fn revoke(&mut self, region: Registration, cq: &mut impl Completions<S, R>) {
        self.rma.revoke(&mut self.io, region, cq);
    }

    /// The regions of which the peer has windows.
    pub(super) fn windows(&self) -> impl Iterator<Item = Registration> {
        self.rma.windows()
    }

    /// Adds an operation to the backlog.
    #[inline(never)]
    pub(crate) fn enqueue(&mut self, operation: Operation<S, R>) -> Result<(), Error> {
        self.fast_id = 0;
        self.sends.enqueue(&mut self.io, operation)
    }

    /// Has the context poll it again. Returns whether it must be added to the active list.
    #[inline]
    pub(super) fn wake(&mut self) -> bool {
        self.quiet = 0;
        if self.watch == Watch::Polled {
            return false;
        }
        self.io.channel.unpark();
        self.stripes.iter_mut().for_each(|stripes| stripes.unpark());
        mem::replace(&mut self.watch, Watch::Polled) == Watch::Parked
    }

    /// Asks the link to report its events, unless it has work that no event would announce.
    pub(super) fn park(&mut self) -> Parked {
        if self.io.output == Output::Ready {
            return Parked::No;
        }
        let rails = self.stripes.as_mut().map_or(Parked::Yes, |stripes| stripes.park());
        let parked = self.io.channel.park().and(rails).within(self.alarm_timeout());
        // A channel reports new room only once. If that was now, another attempt to park must fail
        // too, until a flush has used the room.
        if parked == Parked::No && self.io.output == Output::Blocked {
            self.io.output = Output::Ready;
        }
        self.watch = if parked == Parked::Yes { Watch::Parked } else { Watch::Parking };
        self.fast_id = 0;
        parked
    }

    /// How soon [`check_alarm`](Self::check_alarm) has work. Only a local peer has a doorbell.
    pub(super) fn alarm_timeout(&self) -> Option<Duration> {
        self.sends.rma.timeout().filter(|_| self.io.channel.capabilities().has_cma())
    }

    /// Alerts a target that leaves our requests unanswered, since it may have a thread for that.
    pub(super) fn check_alarm(&mut self, now: Instant) {
        if self.sends.rma.is_overdue(now) {
            self.io.channel.alert();
        }
        if self.stripes.as_mut().is_some_and(|stripes| stripes.check_alarm(now)) {
            self.io.output = Output::Ready;
        }
    }

    /// Whether any operation on it is unfinished.
    pub(super) fn awaits_peer(&self) -> bool {
        matches!(self.io.output, Output::Ready | Output::Blocked)
            || self.sends.has_in_flight(&self.io)
            || !self.rndv.is_idle()
            || !self.long_eager.is_idle()
    }

    /// A quick check: true only if [`poll`](Self::poll) would do nothing.
    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        self.io.channel.is_idle() && self.has_only_input()
    }

    /// Whether a poll has nothing to do but to read the channel.
    #[inline(always)]
    fn has_only_input(&self) -> bool {
        self.io.output == Output::Idle
    }

    /// Handles the frames that have arrived, and writes what waits. Returns whether anything moved.
    /// If the connection ends, it is added to [`RxState::ended`].
    #[inline(always)]
    pub(super) fn poll(&mut self, rx: &mut RxState<R>, cq: &mut impl Completions<S, R>) -> bool {
        let took_inline =
            !self.io.order.is_holding() && eager::receive_inline(&mut self.io, &mut rx.matcher, cq);
        // A ping-pong or a window of short messages needs nothing else. Whatever frame stopped the
        // batch can wait for the next poll.
        if took_inline
            && self.watch == Watch::Polled
            && self.has_only_input()
            && !self.io.rx_credit.is_low()
        {
            (self.quiet, self.heard) = (0, true);
            return true;
        }
        self.poll_fully(took_inline, rx, cq)
    }

    #[inline(never)]
    fn poll_fully(
        &mut self,
        took_inline: bool,
        rx: &mut RxState<R>,
        cq: &mut impl Completions<S, R>,
    ) -> bool {
        let mut poll = || {
            let mut moved = self.receive(took_inline, rx, cq)?;
            if self.io.output != Output::Idle && self.flush(rx, cq)? {
                moved = true;
                self.wake();
            }
            Ok(moved)
        };
        poll().unwrap_or_else(|end| {
            rx.ended.push((self.io.key, end));
            true
        })
    }

    /// Handles a batch of frames. Returns whether there were any.
    #[inline(always)]
    fn receive(
        &mut self,
        took_inline: bool,
        rx: &mut RxState<R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<bool, End> {
        self.io.rx_credit.check()?;
        let (mut frames, mut paused) = (0, took_inline);
        while frames < BATCH && (!paused || self.superseded) {
            let Some(header) = self.io.channel.peek()? else { break };
            frames += 1;
            let next = match header.is(Opcode::Eager) {
                true => eager::on_eager(&mut self.io, &header, &mut rx.matcher, cq)?,
                false => self.dispatch(&Header::from_words(header.words()), rx, cq)?,
            };
            if matches!(next, Next::Stall | Next::Defer) {
                frames -= usize::from(next == Next::Defer);
                break;
            }
            self.io.channel.consume();
            if next == Next::Release {
                self.io.channel.release();
            }
            paused = next == Next::Pause;
        }
        if frames > 0 {
            self.rma.end_batch(&mut self.io);
            self.io.channel.release();
        } else if !took_inline {
            return Ok(false);
        }
        self.heard = true;
        self.wake();
        if self.io.rx_credit.wants_grant(rx.matcher.budget.pressure()) {
            self.io.output = Output::Ready;
        }
        Ok(true)
    }

    /// The source of the peer's messages, if that is not its own address.
    pub(super) fn alias(&self) -> Option<Address> {
        Some(self.io.sender.address).filter(|&source| source != self.peer)
    }

    pub(crate) fn start_rndv(&mut self, matched: rndv::Match<R>, cq: &mut impl Completions<S, R>) {
        if stripe::takes(&matched) {
            let (stripes, io) = self.stripes();
            stripes.receive(io, matched);
        } else if let Some(matched) = self.imports.pull(&mut self.io, matched, cq) {
            self.rndv.start(&mut self.io, matched, !self.sends.rndv.is_idle(), cq);
        }
    }

    /// Has the next flush reconsider the sender's credit. Returns whether it is being held back.
    #[inline]
    pub(crate) fn review_credit(&mut self) -> bool {
        let throttled = self.io.rx_credit.is_throttled();
        if throttled {
            self.io.output = Output::Ready;
        }
        throttled
    }

    /// The same, for a connection that was just taken from [`RxState::throttled`].
    pub(crate) fn unthrottle(&mut self) -> bool {
        self.listed_as_throttled = false;
        self.review_credit()
    }

    /// Completes what is acknowledged, and writes what waits. Returns whether anything moved.
    #[inline(never)]
    fn flush(
        &mut self,
        rx: &mut RxState<R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<bool, Violation> {
        let striped = self.stripes.is_some() && self.poll_stripes(rx, cq)?;
        let (before, pressure) = (self.waiting(), rx.matcher.budget.pressure());
        let io = &mut self.io;
        io.burst = 0;
        self.rndv.complete_rdma_reads(io, cq);
        self.sends.complete_rdma(io, cq);
        io.complete_sends(cq);
        // Credit goes after responses, so that a peer that does not read cannot make them pile up.
        let responded = io
            .write_responses(cq)
            .and_then(|()| io.write_grant(pressure))
            .and_then(|()| self.rma.write_progress(io))
            .is_ok();
        if pressure != Pressure::Free && !mem::replace(&mut self.listed_as_throttled, true) {
            rx.throttled.push(io.key);
        }
        let moved = striped
            | (self.waiting() < before)
            | self.sends.write_backlog(&mut self.io, cq)
            | self.start_striped_rma(cq)
            | self.sends.rndv.write_streams(&mut self.io, cq)
            | (self.io.burst > 0);
        let is_done = responded && self.waiting() == 0 && !self.sends.rndv.is_streaming();
        self.io.output = match self.stripes.as_deref() {
            None if is_done => Output::Idle,
            Some(stripes) if is_done && stripes.is_idle() => match stripes.rails.is_empty() {
                true => Output::Idle,
                false => Output::Watching,
            },
            _ if moved => Output::Ready,
            _ => Output::Blocked,
        };
        Ok(moved)
    }

    fn waiting(&self) -> usize {
        let by_rdma = self.rndv.rdma_reads() + self.sends.rma.rdma_accesses();
        self.io.waiting() + self.sends.backlog().len() + by_rdma
    }

    /// Writes the disconnect message, behind whatever can still go without waiting.
    pub(super) fn disconnect(
        &mut self,
        duplicate: bool,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Full> {
        if !self.io.is_serving_read() && self.io.write_responses(cq).is_ok() {
            self.sends.write_backlog(&mut self.io, cq);
        }
        self.io.write_disconnect(duplicate)
    }

    /// Takes the connection apart, completing the operations that needed nothing more of it.
    pub(super) fn finish(mut self, cq: &mut impl Completions<S, R>) -> (C, Unfinished<S, R>) {
        // Exposed buffers are about to move, and their lists of runs to be freed.
        self.io.channel.cma_revoke();
        self.sends.rma.close_rdma(&mut self.io, cq);
        self.rndv.complete_rdma_reads(&mut self.io, cq);
        let (channel, mut sends, whole) = self.io.finish(cq);
        let mut rmas = self.sends.finish(&mut sends);
        let mut receives = self.rndv.finish();
        receives.extend(self.long_eager.finish());
        self.stripes.into_iter().for_each(|stripes| stripes.finish(&mut receives, &mut rmas));
        (channel, Unfinished { sends, rmas, receives, whole })
    }
}
