//! Idle connections give up their descriptors, when a context has more TCP peers than it may have
//! sockets.
//!
//! A peer's send completes once our kernel has room for it, so closing a socket unasked could lose a
//! send that is on its way. Instead we ask the peer to disconnect, and start nothing more on that
//! connection until it has answered. It does so if nothing is under way, and else declines. Either side's next send
//! connects afresh.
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

pub(crate) struct Recycler {
    /// Whether a connect or an accept has found no descriptor since the last round.
    wanted: bool,
    next_round: Instant,
    /// Connections take turns by their ids, so that those which decline do not use up every round.
    last_asked: u64,
    reported: bool,
}

impl Recycler {
    pub(super) fn new(now: Instant) -> Self {
        Self { wanted: false, next_round: now, last_asked: 0, reported: false }
    }

    /// Whether a connect that failed by `error` should be tried again, once peers have answered. If
    /// only a few connections could go, it is the program that holds the descriptors.
    pub(super) fn can_mend<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        error: Error,
        connections: &Connections<L, S, R>,
    ) -> bool {
        let mut idle = connections.table.values().filter(|it| it.is_recyclable());
        if error != Error::Os(libc::EMFILE) || idle.nth(BATCH).is_none() {
            return false;
        }
        if !mem::replace(&mut self.reported, true) {
            error!("sends to new peers must wait for idle ones to disconnect: {error}");
        }
        self.wanted = true;
        true
    }

    /// Asks the next peers, if descriptors are short and a round is due.
    pub(crate) fn run<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        now: Instant,
    ) {
        self.wanted |= connections.link.lacked_descriptor();
        if !self.wanted || now < self.next_round {
            return;
        }
        (self.wanted, self.next_round) = (false, now + INTERVAL);
        let idle = connections.table.values().filter(|it| it.is_recyclable() && !it.is_leaving());
        let mut turns = Vec::from_iter(idle.map(|it| (it.id.get(), it.io.key)));
        turns.sort_unstable_by_key(|&(id, _)| id.wrapping_sub(self.last_asked + 1));
        for (id, key) in turns.into_iter().take(BATCH) {
            connections.wake(key).into_iter().for_each(|it| it.ask_to_leave());
            self.last_asked = id;
        }
    }
}
