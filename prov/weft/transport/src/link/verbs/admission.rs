//! Paces the first contacts of an endpoint that calls more peers at once than it has descriptors.
//!
//! A socket is closed a few round trips after it opens, so such a call can wait for one instead of
//! failing. Calls get only a share of the descriptors. If they took all, no rank of an all-to-all
//! could accept another's, and none would finish.

use std::collections::VecDeque;
use std::sync::Arc;

use weft_limits::descriptors;

use crate::link::poller::Poller;
use crate::table::Key;

/// The most waiting calls that are tried at one poll.
const BATCH: usize = 8;

/// Held by a channel whose socket is soon to be closed.
pub(super) type Ticket = Arc<()>;

#[derive(Default)]
pub(super) struct Admission {
    /// The tickets of the channels that we have opened, and of those that we have accepted.
    calls: Ticket,
    answers: Ticket,
    waiting: VecDeque<Key>,
}

impl Admission {
    pub(super) fn ticket(&self, is_call: bool) -> Ticket {
        if is_call { self.calls.clone() } else { self.answers.clone() }
    }

    /// Whether a call must wait. A shortage that these sockets have little part in may never end,
    /// and is left to fail the call.
    fn is_full(&self, poller: &Poller) -> bool {
        let [calls, answers] = [&self.calls, &self.answers].map(|it| Arc::strong_count(it) - 1);
        let share = (descriptors::limit() / 4).max(2);
        calls >= share || calls + answers >= share && descriptors::ensure_spare(poller).is_err()
    }

    /// Returns whether the channel `key` must wait, in which case it is [woken](Self::wake) later.
    pub(super) fn defers(&mut self, key: Key, poller: &Poller) -> bool {
        let is_full = self.is_full(poller);
        self.waiting.extend(is_full.then_some(key));
        is_full
    }

    /// Whether a call that waits can go on.
    pub(super) fn has_work(&self, poller: &Poller) -> bool {
        !self.waiting.is_empty() && !self.is_full(poller)
    }

    pub(super) fn wake(&mut self, ready: &mut Vec<Key>, poller: &Poller) {
        if self.has_work(poller) {
            ready.extend(self.waiting.drain(..self.waiting.len().min(BATCH)));
        }
    }
}
