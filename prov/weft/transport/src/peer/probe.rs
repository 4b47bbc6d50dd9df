//! Liveness probes, for the deaths that show as no hang-up: a local peer with no lifeline, one whose
//! cloned child keeps its socket open, a host that has gone silent, a connect that is never answered.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use super::table::{ConnectionOf, Connections};
use crate::link::api::{Channel, Link};
use crate::matching::Matcher;
use crate::table::Key;
use crate::{Address, Queue, RecvBuffer, SendBuffer};

/// While a context is in use, up to `PROBES` silent peers are probed in each `INTERVAL`.
const INTERVAL: Duration = Duration::from_millis(25);
const PROBES: u32 = 8;

/// The same for suspects. A probe takes some microseconds, so this is a few percent of a core.
const SUSPECT_PROBES: u32 = 128;

/// The oldest posted receives of each queue, whose sources are suspects.
const RECEIVES: usize = 16;

/// The most times by which an idle context stretches the interval.
const MAX_BACKOFF: u32 = 64;

/// Probes the silent peers in turn.
///
/// A process may have thousands of idle contexts, and each timer wakes it. So the interval doubles
/// while nothing is under way, and each round then probes as many more peers.
///
/// Among thousands of peers, a turn comes only after seconds. So a peer that we are waiting for, and
/// whose death only a probe can find, is a *suspect*, and is probed in every round.
pub(crate) struct Prober {
    /// The connections in the order of their turns. Those that have ended drop out at theirs.
    turns: VecDeque<Key>,
    suspects: VecDeque<Key>,
    /// The connections that receives are directed at, and when to look for them again.
    sources: Vec<Key>,
    next_look: Instant,
    next_round: Instant,
    backoff: u32,
    max_backoff: u32,
}

impl Prober {
    pub(crate) fn new(peer_timeout: Duration, now: Instant) -> Self {
        // Links give a host up after nine tenths of the timeout, so a twentieth is time to spare.
        let spare = (peer_timeout / 20).div_duration_f32(INTERVAL) as u32;
        let max_backoff = spare.clamp(1, MAX_BACKOFF);
        let (turns, suspects, sources) = Default::default();
        let (next_look, next_round) = (now, now + INTERVAL);
        Self { turns, suspects, sources, next_look, next_round, backoff: 1, max_backoff }
    }

    pub(super) fn add(&mut self, key: Key) {
        self.turns.push_back(key);
    }

    /// Ends the back-off, since the context is in use again.
    fn reset(&mut self, now: Instant) {
        (self.backoff, self.next_round) = (1, self.next_round.min(now + INTERVAL));
    }

    /// Returns whether the connection is one that needs probes.
    fn suspect<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connection: Option<&mut ConnectionOf<L, S, R>>,
    ) -> bool {
        let Some(it) = connection.filter(|it| it.io.channel.needs_probe()) else { return false };
        if !mem::replace(&mut it.suspected, true) {
            self.suspects.push_back(it.io.key);
        }
        true
    }

    /// Any send or frame makes its connection active. Call this before connections are parked.
    pub(crate) fn note_activity<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        now: Instant,
    ) {
        for &key in &connections.active {
            self.suspect::<L, S, R>(connections.table.get_mut(key));
        }
        if !connections.active.is_empty() {
            self.reset(now);
        }
    }

    /// A receive touches no connection when it is posted. Call this before a sleep.
    pub(crate) fn note_receives<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        matcher: &Matcher<R>,
        now: Instant,
    ) {
        self.next_look = now + INTERVAL;
        self.sources.clear();
        let oldest = |queue| matcher.receives(queue).take(RECEIVES);
        for (selector, _) in [Queue::Tagged, Queue::Untagged].into_iter().flat_map(oldest) {
            if let Some(key) = selector.source.and_then(|it| connections.peers.primary(it))
                && self.suspect::<L, S, R>(connections.get(key))
            {
                self.sources.push(key);
                self.reset(now);
            }
        }
    }

    /// The time until the next round, if there is anyone to probe.
    pub(crate) fn timeout(&self, now: Instant) -> Option<Duration> {
        (!self.turns.is_empty()).then(|| self.next_round - now)
    }

    /// Runs a round if one is due. A connection whose probe fails is woken, and ends at its poll.
    pub(crate) fn run<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        matcher: &Matcher<R>,
        now: Instant,
    ) {
        if now >= self.next_look {
            self.note_receives(connections, matcher, now);
        }
        if now < self.next_round {
            return;
        }
        self.probe_suspects(connections);
        self.backoff = match self.probe_in_turn(connections) {
            _ if !self.suspects.is_empty() => 1,
            // Those peers' deaths show as a hang-up, so the probe is only a second line of defence.
            true => self.max_backoff.min(2),
            false => self.max_backoff.min(2 * self.backoff),
        };
        self.next_round = now + INTERVAL * self.backoff;
    }

    fn probe_suspects<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
    ) {
        let mut probes = 0;
        for _ in 0..self.suspects.len() {
            let Some(key) = self.suspects.pop_front() else { break };
            let Some(it) = connections.get(key) else { continue };
            it.suspected =
                it.awaits_peer() || it.io.channel.has_unread() || self.sources.contains(&key);
            if it.suspected {
                self.suspects.push_back(key);
                probes += u32::from(probe_if_silent(connections, key));
            }
            if probes == SUSPECT_PROBES {
                break;
            }
        }
    }

    /// Returns whether an operation is under way on any connection that had its turn.
    fn probe_in_turn<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
    ) -> bool {
        let (mut probes, mut in_use) = (0, false);
        for _ in 0..self.turns.len() {
            let Some(key) = self.turns.pop_front() else { break };
            let Some(connection) = connections.get(key) else { continue };
            self.turns.push_back(key);
            in_use |= connection.awaits_peer();
            probes += u32::from(connection.suspected || probe_if_silent(connections, key));
            if probes == PROBES * self.backoff {
                break;
            }
        }
        in_use
    }
}

/// Probes those of a peer's connections that need it. Returns whether any must be polled.
pub(crate) fn at_once<L: Link, S: SendBuffer, R: RecvBuffer>(
    connections: &mut Connections<L, S, R>,
    peer: Address,
) -> bool {
    let mut woken = false;
    for key in connections.peers.connections(peer) {
        let channel = connections.table.get_mut(key).map(|it| &mut it.io.channel);
        if channel.is_some_and(|it| it.needs_probe() && !connections.link.probe(it)) {
            woken |= connections.wake(key).is_some();
        }
    }
    woken
}

/// Probes a peer unless it was heard since its last turn, and frees what a quiet peer does not need.
/// Returns whether it did.
fn probe_if_silent<L: Link, S: SendBuffer, R: RecvBuffer>(
    connections: &mut Connections<L, S, R>,
    key: Key,
) -> bool {
    let Some(connection) = connections.table.get_mut(key) else { return false };
    let is_silent = !mem::take(&mut connection.heard);
    let mut needs_poll = !connections.rails.probe(connection);
    if is_silent {
        connection.sends.trim();
        needs_poll |= !connections.link.probe(&mut connection.io.channel);
    }
    if needs_poll {
        connections.wake(key);
    }
    is_silent
}
