//! The order of a connection's receive completions.
//!
//! A program learns that a [silent](crate::RecvBuffer::is_silent) receive is whole from the completion
//! of a later one. But a short message is whole at once, while an earlier long one may still be
//! streaming. So completions wait here behind the silent receives that were matched before them.

use std::collections::VecDeque;

use crate::Envelope;

/// A silent receive's place in the order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn(u64);

pub(crate) struct RecvOrder<R> {
    /// The silent receives that are not yet whole, oldest first.
    unfinished: VecDeque<Turn>,
    started: u64,
    /// Each completion that waits, with the latest silent receive before it.
    held: VecDeque<(Turn, R, Envelope)>,
}

impl<R> RecvOrder<R> {
    pub(super) fn new() -> Self {
        Self { unfinished: VecDeque::new(), started: 0, held: VecDeque::new() }
    }

    /// Whether a completion has to be [held](Self::hold).
    #[inline(always)]
    pub(crate) fn is_holding(&self) -> bool {
        !self.unfinished.is_empty()
    }

    pub(super) fn start(&mut self) -> Turn {
        self.started += 1;
        self.unfinished.push_back(Turn(self.started));
        Turn(self.started)
    }

    pub(super) fn finish(&mut self, turn: Turn) {
        _ = self.unfinished.binary_search(&turn).map(|index| self.unfinished.remove(index));
    }

    #[cold]
    pub(super) fn hold(&mut self, buffer: R, envelope: Envelope) {
        self.held.push_back((Turn(self.started), buffer, envelope));
    }

    /// The next completion that has nothing left to wait for.
    pub(super) fn release(&mut self) -> Option<(R, Envelope)> {
        let (after, ..) = self.held.front()?;
        let free = self.unfinished.front().is_none_or(|oldest| oldest > after);
        free.then(|| self.held.pop_front())?.map(|(_, buffer, envelope)| (buffer, envelope))
    }

    pub(super) fn into_held(self) -> Vec<(R, Envelope)> {
        self.held.into_iter().map(|(_, buffer, envelope)| (buffer, envelope)).collect()
    }
}
