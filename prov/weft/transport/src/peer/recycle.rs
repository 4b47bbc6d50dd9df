//! Idle connections give up their descriptors, when a context has more TCP peers than it may have
//! sockets.
//!
//! A peer's send completes once our kernel has room for it, so closing a socket unasked could lose a
//! send that is on its way. Instead we ask the peer to disconnect, and [defer](super::deferred) our
//! operations until it has answered. It does so if nothing is under way, and else refuses. Either
//! side's next send connects afresh.
//!
//! Each operation costs credit. So the request says how much the peer has by our count, and if its
//! own count agrees, we had read all that it sent: the next connection has nothing to overtake.

use std::mem;
use std::time::{Duration, Instant};

use tracing::error;

use super::table::Connections;
use crate::link::api::Link;
use crate::{Error, RecvBuffer, SendBuffer};

/// The most peers that are asked in one round, and the shortest time between rounds.
const BATCH: usize = 16;
const INTERVAL: Duration = Duration::from_millis(10);

/// Peers that compute do not answer, and our sends to each wait meanwhile. So while none answers, more
/// are asked only this often.
const PATIENCE: Duration = Duration::from_secs(1);

/// If no more connections than this have a descriptor, it is the program that holds them. The
/// simulator's worlds are smaller than that.
const FEW: usize = if cfg!(test) { 0 } else { 16 };

pub(crate) struct Recycler {
    /// Whether a connect or an accept has found no descriptor since the last round.
    wanted: bool,
    next_round: Instant,
    /// When peers were last asked, and how many had yet to answer then.
    asked_at: Instant,
    unanswered: usize,
    /// Connections take turns by their ids, so that those which refuse do not use up every round.
    last_asked: u64,
    /// Since when no connection has been idle. All may be waiting for peers that are out of descriptors
    /// too, so after the connect timeout, connects fail.
    busy_since: Option<Instant>,
    connect_timeout: Duration,
    reported: bool,
}

fn holds_many<L: Link, S: SendBuffer, R: RecvBuffer>(connections: &Connections<L, S, R>) -> bool {
    connections.table.values().filter(|it| it.may_be_recycled()).nth(FEW).is_some()
}

impl Recycler {
    pub(super) fn new(connect_timeout: Duration, now: Instant) -> Self {
        Self {
            wanted: false,
            next_round: now,
            asked_at: now,
            unanswered: 0,
            last_asked: 0,
            busy_since: None,
            connect_timeout,
            reported: false,
        }
    }

    /// Whether a connect that failed by `error` should be tried again, once peers have answered.
    pub(super) fn can_mend<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        error: Error,
        connections: &Connections<L, S, R>,
    ) -> bool {
        if error != Error::Os(libc::EMFILE) || !holds_many(connections) {
            return false;
        }
        if !mem::replace(&mut self.reported, true) {
            error!("sends to new peers must wait for idle ones to disconnect: {error}");
        }
        self.wanted = true;
        self.busy_since.is_none_or(|since| self.asked_at - since < self.connect_timeout)
    }

    /// Notes that a connect has had its descriptor.
    pub(super) fn connected(&mut self) {
        self.busy_since = None;
    }

    /// The time until the next round, if descriptors are short or operations are deferred.
    pub(crate) fn timeout<L: Link, S: SendBuffer, R: RecvBuffer>(
        &self,
        connections: &Connections<L, S, R>,
        now: Instant,
    ) -> Option<Duration> {
        (self.wanted || !connections.deferred.is_empty()).then(|| self.next_round - now)
    }

    /// Runs a round if one is due, and says whether it was.
    pub(crate) fn run<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        now: Instant,
    ) -> bool {
        self.wanted |= connections.link.lacked_descriptor();
        if self.timeout(connections, now) != Some(Duration::ZERO) {
            return false;
        }
        self.next_round = now + INTERVAL;
        if mem::take(&mut self.wanted) && holds_many(connections) {
            self.ask(connections, now);
        }
        true
    }

    fn ask<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        now: Instant,
    ) {
        let unanswered = connections.table.values().filter(|it| it.is_leaving()).count();
        if unanswered >= self.unanswered.max(1) && now < self.asked_at + PATIENCE {
            return;
        }
        let idle = connections.table.values().filter(|it| it.is_recyclable() && !it.is_leaving());
        let mut turns = Vec::from_iter(idle.map(|it| (it.id.get(), it.io.key)));
        turns.sort_unstable_by_key(|&(id, _)| id.wrapping_sub(self.last_asked + 1));
        turns.truncate(BATCH);
        (self.asked_at, self.unanswered) = (now, unanswered + turns.len());
        self.busy_since = (self.unanswered == 0).then(|| self.busy_since.unwrap_or(now));
        for (id, key) in turns {
            connections.wake(key).into_iter().for_each(|it| it.ask_to_leave());
            self.last_asked = id;
        }
    }
}
