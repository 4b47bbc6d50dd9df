//! Liveness probes. Most deaths show as a hang-up. A probe finds the others: a peer whose cloned
//! child keeps its socket open, a host that has gone silent, and a connect that is never answered.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use super::table::Connections;
use crate::link::api::Link;
use crate::table::Key;
use crate::{RecvBuffer, SendBuffer};

/// While a context is in use, up to `PROBES` silent peers are probed in each `INTERVAL`.
const INTERVAL: Duration = Duration::from_millis(50);
const PROBES: u32 = 16;

/// The most times by which an idle context stretches the interval.
const MAX_BACKOFF: u32 = 32;

/// Probes the silent peers in turn.
///
/// A process may have thousands of idle contexts, and each timer wakes it. So the interval doubles
/// while nothing is under way, and each round then probes as many more peers.
pub(crate) struct Prober {
    /// The connections in the order of their turns. Those that have ended drop out at theirs.
    turns: VecDeque<Key>,
    next_round: Instant,
    backoff: u32,
    max_backoff: u32,
}

impl Prober {
    pub(crate) fn new(peer_timeout: Duration, now: Instant) -> Self {
        // Links give a host up after nine tenths of the timeout, so a twentieth is time to spare.
        let spare = (peer_timeout / 20).div_duration_f32(INTERVAL) as u32;
        let max_backoff = spare.clamp(1, MAX_BACKOFF);
        Self { turns: VecDeque::new(), next_round: now + INTERVAL, backoff: 1, max_backoff }
    }

    pub(super) fn add(&mut self, key: Key) {
        self.turns.push_back(key);
    }

    /// Ends the back-off, since the context is in use again.
    pub(crate) fn reset(&mut self, now: Instant) {
        (self.backoff, self.next_round) = (1, self.next_round.min(now + INTERVAL));
    }

    /// The time until the next round, if there is anyone to probe.
    pub(crate) fn timeout(&self, now: Instant) -> Option<Duration> {
        (!self.turns.is_empty()).then(|| self.next_round - now)
    }

    /// Runs a round if one is due. A connection whose probe fails is woken, and ends at its poll.
    pub(crate) fn run<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        now: Instant,
    ) {
        if now < self.next_round {
            return;
        }
        let (mut probes, mut in_use) = (0, false);
        for _ in 0..self.turns.len() {
            let Some(key) = self.turns.pop_front() else { break };
            let Some(connection) = connections.table.get_mut(key) else { continue };
            self.turns.push_back(key);
            in_use |= connection.awaits_peer();
            if mem::take(&mut connection.heard) {
                continue;
            }
            if !connections.link.probe(&mut connection.io.channel) {
                connections.wake(key);
            }
            probes += 1;
            if probes == PROBES * self.backoff {
                break;
            }
        }
        self.backoff = if in_use { 1 } else { self.max_backoff.min(2 * self.backoff) };
        self.next_round = now + INTERVAL * self.backoff;
    }
}
