//! Progress: polling the connections that are in use, and parking the rest.

use std::time::{Duration, Instant};

use super::Engine;
use super::am::Handlers;
use super::connection::{Connection, Output, Watch};
use super::mailbox::Mailbox;
use crate::link::api::{Channel, End, Link, Parked};
use crate::table::Key;
use crate::throttle::{Omitted, Throttle};
use crate::{Completions, RecvBuffer, SendBuffer, Wait};

/// How often quiet connections are looked for.
const SWEEP: Duration = Duration::from_millis(1);

/// The sweeps without a frame after which a connection is parked.
const QUIET: u8 = 3;

/// Up to this many connections that are cheap to poll are parked only for sleep.
const FEW: usize = 16;

/// How often some silent peers are checked for life, and how many.
const PROBE: Duration = Duration::from_millis(50);
const PROBES: usize = 16;

/// The state of the work that is done now and then.
pub(super) struct Chores {
    next_sweep: Instant,
    next_probe: Instant,
    /// The index of the connection that was probed last.
    probed: u32,
    /// Room for the link's news.
    pub(super) ready: Vec<Key>,
    complaints: Throttle,
}

impl Chores {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            next_sweep: now,
            next_probe: now + PROBE,
            probed: 0,
            ready: Vec::with_capacity(64),
            complaints: Throttle::default(),
        }
    }

    /// Whether another peer's violation may be logged. The next sweep is near enough to now.
    pub(super) fn admit_complaint(&mut self) -> Option<Omitted> {
        self.complaints.admit(self.next_sweep)
    }
}

impl<L: Link, S: SendBuffer, R: RecvBuffer> Engine<L, S, R> {
    /// Polls the connections that are awake. Returns whether anything happened.
    #[inline(always)]
    pub(crate) fn poll(&mut self, now: &Instant, cq: &mut impl Completions<S, R>) -> bool {
        let (mut moved, mut next) = (false, 0);
        while let Some(&key) = self.polled.get(next) {
            next += 1;
            let Some(connection) = self.connections.at(key.index) else { continue };
            if connection.is_idle() {
                continue;
            }
            match connection.poll(now, &mut self.mailbox, &mut self.handlers, cq) {
                Ok(any) => moved |= any,
                Err(end) => {
                    self.retire(key, end, cq);
                    (moved, next) = (true, next - 1);
                }
            }
        }
        if !self.departing.is_empty() {
            self.see_off(cq);
        }
        moved
    }

    /// Does what takes system calls. A [`poll`](Self::poll) acts on what it finds.
    pub(crate) fn attend(&mut self, now: Instant, cq: &mut impl Completions<S, R>) {
        self.evict_doomed(cq);
        if now >= self.chores.next_sweep {
            self.chores.next_sweep = now + SWEEP;
            self.sweep();
        }
        if now >= self.chores.next_probe {
            self.chores.next_probe = now + PROBE;
            self.probe();
        }
        self.listen();
    }

    /// Whether the next frame may well be one that only the link can tell of.
    pub(crate) fn any_parked(&mut self) -> bool {
        let cheap = |c: &mut Connection<L::Channel, S, R>| c.channel.capabilities().cheap_poll;
        self.polled.is_empty()
            || self.polled.len() < self.connections.len()
            || !self.connections.values_mut().all(cheap)
    }

    /// Says whether polls are too far apart for a stream to flow.
    pub(crate) fn set_crowded(&mut self, crowded: bool) {
        self.mailbox.crowded = crowded;
    }

    /// Parks the connections that have been quiet, so that they cost a poll nothing.
    fn sweep(&mut self) {
        let few = self.connections.len() <= FEW;
        self.polled.retain(|&key| {
            let Some(connection) = self.connections.get_mut(key) else { return false };
            connection.quiet = connection.quiet.saturating_add(1);
            let free = few && connection.channel.capabilities().cheap_poll;
            free || connection.quiet < QUIET || connection.park() != Parked::Yes
        });
    }

    /// Finds dead peers whose channels stay open, as they do in a child that was cloned.
    fn probe(&mut self) {
        let (span, mut probes) = (self.connections.span(), 0);
        for _ in 0..span {
            self.chores.probed = (self.chores.probed + 1) % span;
            let Some(connection) = self.connections.at(self.chores.probed) else { continue };
            if std::mem::take(&mut connection.heard) {
                continue;
            }
            if !self.link.probe(&mut connection.channel) {
                connection.wake(&mut self.polled);
            }
            probes += 1;
            if probes == PROBES {
                break;
            }
        }
    }

    /// Parks every connection, so that any news makes the link's descriptor readable.
    pub(crate) fn arm(&mut self, now: Instant) -> Wait {
        let probe = (self.connections.len() > 0).then(|| self.chores.next_probe - now);
        let mut timeout = self.link.timeout().into_iter().chain(probe).min();
        let mut busy = self.peers.any_doomed();
        self.polled.retain(|&key| {
            let Some(connection) = self.connections.get_mut(key) else { return false };
            if busy {
                return true;
            }
            match connection.park() {
                Parked::No => busy = true,
                Parked::For(time) => timeout = Some(timeout.map_or(time, |other| other.min(time))),
                Parked::Yes => return false,
            }
            true
        });
        if busy { Wait::Busy } else { Wait::Sleep(timeout) }
    }
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.channel.is_idle() && self.output == Output::Idle && !self.inbound.may_pull()
    }

    #[inline(never)]
    fn poll(
        &mut self,
        now: &Instant,
        mailbox: &mut Mailbox<R>,
        handlers: &mut Handlers,
        cq: &mut impl Completions<S, R>,
    ) -> Result<bool, End> {
        let (mut moved, emptied) = match self.channel.peek()? {
            Some(header) => (true, self.drain(header, mailbox, handlers, cq)?),
            None => (false, true),
        };
        moved |= emptied && self.inbound.may_pull() && self.pull(*now, cq)?;
        if self.output != Output::Idle && self.flush(mailbox.budget.pressure(), cq) {
            (moved, self.quiet) = (true, 0);
            self.unpark();
        }
        Ok(moved)
    }

    fn park(&mut self) -> Parked {
        if self.inbound.may_pull() || self.output == Output::Ready {
            return Parked::No;
        }
        let parked = self.channel.park();
        // A channel tells of room only once, so a second try must not pass before the next flush.
        if parked == Parked::No && self.output == Output::Blocked {
            self.output = Output::Ready;
        }
        self.watch = if parked == Parked::Yes { Watch::Parked } else { Watch::Parking };
        parked
    }
}
