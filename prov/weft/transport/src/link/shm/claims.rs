//! How the leader of a split copy and its helper share the pieces out: by one word, which they
//! change by compare-and-swap. Each works from its own end, so one that is absent leaves all to the
//! other, and a buffer that is sent again meets the same cores.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::layout::CLAIMS;
use super::segment::Ring;

#[derive(Clone, Copy, Debug, Default)]
struct State {
    /// The pieces `front..back` are unclaimed.
    front: u16,
    back: u16,
    /// The thread that is copying piece `back`, or 0.
    helper: u32,
    /// Whether the helper may claim another.
    open: bool,
}

const OPEN: u32 = 1 << 31;

impl State {
    fn unpack(word: u64) -> Self {
        let high = (word >> 32) as u32;
        let (front, back) = (word as u16, (word >> 16) as u16);
        Self { front, back, helper: high & !OPEN, open: high & OPEN != 0 }
    }

    fn pack(self) -> u64 {
        let high = self.helper | if self.open { OPEN } else { 0 };
        u64::from(high) << 32 | u64::from(self.back) << 16 | u64::from(self.front)
    }
}

/// The word in the ring that the leader writes.
#[derive(Clone, Copy)]
pub(super) struct Claims<'a>(pub(super) Ring<'a>);

impl Claims<'_> {
    /// Changes the word unless `change` declines, and returns what it was.
    fn update(self, change: impl Fn(State) -> Option<State>) -> Option<State> {
        let change = |word| change(State::unpack(word)).map(State::pack);
        self.0.word(CLAIMS).fetch_update(AcqRel, Acquire, change).ok().map(State::unpack)
    }

    /// The thread that is copying a piece. While there is one, no other copy may be opened.
    pub(super) fn helper(self) -> Option<u32> {
        Some(State::unpack(self.0.word(CLAIMS).load(Acquire)).helper).filter(|&id| id != 0)
    }

    /// Offers `pieces`, of which the first is the leader's.
    pub(super) fn open(self, pieces: u16) {
        let state = State { front: 1, back: pieces, helper: 0, open: true };
        self.0.word(CLAIMS).store(state.pack(), Release);
    }

    /// Lets the helper claim no more. Returns the piece that it has, or last had.
    pub(super) fn close(self) -> usize {
        self.update(|it| Some(State { open: false, ..it })).unwrap_or_default().back.into()
    }

    /// The leader's next piece.
    pub(super) fn take_front(self) -> Option<usize> {
        let take = |it: State| (it.front < it.back).then(|| State { front: it.front + 1, ..it });
        self.update(take).map(|before| before.front.into())
    }

    /// The next piece for `thread`, which must then [finish](Self::finish) it.
    pub(super) fn take_back(self, thread: u32) -> Option<usize> {
        let take = |it: State| {
            let free = it.open && it.front < it.back;
            free.then(|| State { back: it.back - 1, helper: thread, ..it })
        };
        self.update(take).map(|before| usize::from(before.back) - 1)
    }

    /// Ends the helper's piece. One that was not `copied` goes back, and the rest is left to the leader.
    pub(super) fn finish(self, copied: bool) {
        self.update(|it| {
            let back = it.back.saturating_add((!copied).into());
            Some(State { back, helper: 0, open: it.open && copied, ..it })
        });
    }
}
