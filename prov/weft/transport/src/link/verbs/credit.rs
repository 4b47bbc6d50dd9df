//! Flow control: a fragment is sent only when a receive buffer is known to be posted for it.
//!
//! Every fragment takes a credit, and its immediate data returns credit: it counts the peer's
//! fragments that were consumed. An *update* is an empty fragment that does only that. Frames leave
//! two credits unused: one for an update, so that two blocked sides cannot deadlock, and one for
//! the last frame, at close.
//!
//! Every credit is a buffer, so a *window* of them starts narrow. A sender that runs out asks for
//! the next wider one, and returns to its first when it has long been idle. The buffers then serve
//! other peers.

use std::mem;

use crate::link::api::Violation;

/// The most fragments of one frame.
pub(super) const MAX_FRAGMENTS: usize = 5;

/// The sizes that a window goes through.
pub(super) const WINDOWS: [u16; 4] = [8, 16, 64, 128];
const _: () = assert!(MAX_FRAGMENTS + Purpose::Frame as usize <= WINDOWS[0] as usize);

/// Credit returns half a window at a time. From this window up, the other half holds any frame. In
/// a narrower one, a long frame must ask for the rest of the credit.
pub(super) const ANY_FRAME: u16 = WINDOWS[1];
const _: () = assert!(MAX_FRAGMENTS + Purpose::Frame as usize <= ANY_FRAME as usize / 2);

/// In the immediate data: asks for an update as soon as this fragment is consumed. The count is in
/// the bits below.
const URGENT: u32 = 1 << 16;
/// Asks for a wider window. The fragment that returns this one's credit has the answer.
const WIDEN: u32 = 1 << 17;
/// That answer, if it is yes.
const WIDENED: u32 = 1 << 18;
/// The later fragments keep to the first window.
const NARROWED: u32 = 1 << 19;
/// The fragment only tests the path, and counts as an update.
pub(super) const FILLER: u32 = 1 << 20;

/// What a fragment is for. The value is the number of credits that it must leave unused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Last = 0,
    Update = 1,
    Frame = 2,
}

/// The receive buffers that one side keeps for the other.
#[derive(Clone, Copy, Default)]
struct Window {
    size: u16,
    first: u16,
    /// The fragments up to this one were sent under a wider window, and do not count against it.
    since: u64,
}

impl Window {
    fn new(size: u16) -> Self {
        Self { size, first: size, since: 0 }
    }

    fn wider(self) -> Option<u16> {
        WINDOWS.into_iter().find(|&size| size > self.size)
    }

    /// How much of it the fragments up to `sent` take, if those up to `returned` are credited.
    fn used(self, sent: u64, returned: u64) -> u64 {
        sent - returned.max(self.since)
    }
}

#[derive(Default)]
pub(super) struct Credits {
    /// What the peer keeps for us, and what we keep for it.
    theirs: Window,
    ours: Window,
    /// Our fragments that were sent, and those of them that the peer has consumed.
    pub(super) sent: u64,
    pub(super) delivered: u64,
    /// The peer's fragments that have arrived, that we have consumed, and that we have told it of.
    pub(super) arrived: u64,
    read: u64,
    returned: u64,
    urgent: bool,
    /// The flags for our next fragment.
    flags: u32,
    /// Our latest fragments that asked for a wider window, and for an update.
    asked: u64,
    urged: u64,
}

impl Credits {
    /// Nothing can be sent until they are [opened](Self::open).
    pub(super) fn new(window: u16) -> Self {
        Self { ours: Window::new(window), ..Self::default() }
    }

    pub(super) fn open(&mut self, their_window: u16) {
        self.theirs = Window::new(their_window);
    }

    pub(super) fn afford(&self, fragments: usize, purpose: Purpose) -> bool {
        let used = self.theirs.used(self.sent, self.delivered);
        used + fragments as u64 + purpose as u64 <= self.theirs.size.into()
    }

    /// Notes that a frame lacked credit, so that the next fragment asks for more. Returns whether
    /// an empty one should be sent for that: even a refusal returns the credit that the frame needs.
    pub(super) fn ask_for_more(&mut self) -> bool {
        let may_ask = self.asked <= self.delivered && self.theirs.wider().is_some();
        if may_ask {
            self.flags |= WIDEN | URGENT;
        }
        may_ask && self.theirs.size < ANY_FRAME
    }

    /// Returns to the first window, if that can be done now, by the immediate data of an empty
    /// fragment that must then be sent.
    pub(super) fn narrow(&mut self) -> Option<u32> {
        let Window { size, first, .. } = self.theirs;
        // An update for the earlier fragments would take the peer's credit, and free none of ours.
        let draws_update = self.urged > self.delivered
            || self.theirs.used(self.sent, self.delivered) >= u64::from(size / 2);
        if size == first || draws_update || !self.afford(first.into(), Purpose::Frame) {
            return None;
        }
        self.flags = self.flags & WIDENED | NARROWED;
        self.theirs = Window { size: first, first, since: self.sent + 1 };
        Some(self.spend(false))
    }

    /// Takes a credit, and returns the fragment's immediate data. That returns credit for all
    /// consumed fragments, so their buffers must have been posted again.
    pub(super) fn spend(&mut self, urgent: bool) -> u32 {
        self.sent += 1;
        (self.returned, self.urgent) = (self.read, false);
        let flags = mem::take(&mut self.flags) | if urgent { URGENT } else { 0 };
        if flags & WIDEN != 0 {
            self.asked = self.sent;
        }
        if flags & URGENT != 0 {
            self.urged = self.sent;
        }
        u32::from(self.read as u16) | flags
    }

    pub(super) fn arrive(&mut self, immediate: u32) -> Result<(), Violation> {
        let delivered = u64::from((immediate as u16).wrapping_sub(self.delivered as u16));
        if delivered > self.sent - self.delivered {
            return Err(Violation("it has read more fragments than were sent"));
        }
        if self.ours.used(self.arrived, self.returned) >= self.ours.size.into() {
            return Err(Violation("it sent a fragment without credit"));
        }
        if immediate & WIDENED != 0 {
            let wider = self.theirs.wider().filter(|_| self.asked > self.delivered);
            self.theirs.size = wider.ok_or(Violation("it widened a window unasked"))?;
        }
        self.delivered += delivered;
        self.arrived += 1;
        Ok(())
    }

    /// Notes that the oldest fragment, which came with `immediate`, is consumed. If that changes
    /// our window, `resize` is asked to provide the buffers, and says whether it has.
    pub(super) fn consume(&mut self, immediate: u32, resize: impl FnOnce(u16) -> bool) {
        self.read += 1;
        self.urgent |= immediate & URGENT != 0;
        if immediate & NARROWED != 0 {
            self.ours = Window { size: self.ours.first, since: self.read, ..self.ours };
            resize(self.ours.size);
        } else if immediate & WIDEN != 0
            && let Some(size) = self.ours.wider()
            && resize(size)
        {
            self.ours.size = size;
            self.flags |= WIDENED;
        }
    }

    /// Whether the peer has been told of all consumed fragments.
    pub(super) fn are_returned(&self) -> bool {
        self.returned == self.read
    }

    pub(super) fn update_is_due(&self) -> bool {
        self.urgent || self.ours.used(self.read, self.returned) >= u64::from(self.ours.size / 2)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    struct Side {
        credits: Credits,
        /// The immediate data of the fragments on their way here, and of those yet to be read.
        coming: VecDeque<u32>,
        reassembly: VecDeque<u32>,
        /// The fragment whose delivery it waits to hear of.
        awaited: u64,
        /// The receive buffers that it has, and the most that it can get.
        buffers: u16,
        most: u16,
    }

    fn side(ours: u16, theirs: u16, most: u16) -> Side {
        let mut credits = Credits::new(ours);
        credits.open(theirs);
        // The count wraps in the immediate data soon after the start.
        let Credits { sent, delivered, arrived, read, returned, .. } = &mut credits;
        [sent, delivered, arrived, read, returned].into_iter().for_each(|count| *count = 65_500);
        let (coming, reassembly, awaited) = Default::default();
        Side { credits, coming, reassembly, awaited, buffers: ours, most }
    }

    impl Side {
        fn write(&mut self, peer: &mut Self, fragments: usize, urgent: bool) -> bool {
            let fits = self.credits.afford(fragments, Purpose::Frame);
            if fits {
                let last = |n| urgent && n == fragments;
                peer.coming.extend((1..=fragments).map(|n| self.credits.spend(last(n))));
                self.awaited = if urgent { self.credits.sent } else { self.awaited };
            } else if self.credits.ask_for_more() && self.credits.afford(1, Purpose::Frame) {
                peer.coming.push_back(self.credits.spend(false));
            }
            fits
        }

        fn poll(&mut self, peer: &mut Self, arrivals: usize, reads: usize) {
            for immediate in self.coming.drain(..arrivals.min(self.coming.len())) {
                self.credits.arrive(immediate).unwrap();
                self.reassembly.push_back(immediate);
            }
            for immediate in self.reassembly.drain(..reads.min(self.reassembly.len())) {
                self.credits.consume(immediate, |window| {
                    (window <= self.most.max(self.buffers)).then(|| self.buffers = window).is_some()
                });
            }
            if self.credits.update_is_due() && self.credits.afford(1, Purpose::Update) {
                peer.coming.push_back(self.credits.spend(false));
            }
        }
    }

    fn settle(a: &mut Side, b: &mut Side) {
        for _ in 0..4 {
            a.poll(b, usize::MAX, usize::MAX);
            b.poll(a, usize::MAX, usize::MAX);
        }
    }

    proptest! {
        #[test]
        fn any_traffic_fits_the_buffers_and_comes_to_rest_with_room(
            windows in prop::array::uniform2(prop::sample::select(&[8, 8, 16, 64][..])),
            most in prop::sample::select(&WINDOWS[..]),
            steps in prop::collection::vec(
                (any::<[bool; 2]>(), 0..9, 1..=MAX_FRAGMENTS, 0..6_usize),
                0..600,
            ),
        ) {
            let [x, y] = windows;
            let (a, b) = (&mut side(x, y, most), &mut side(y, x, most));
            for ([first, urgent], action, count, reads) in steps {
                let (this, peer) = if first { (&mut *a, &mut *b) } else { (&mut *b, &mut *a) };
                match action {
                    0 => peer.coming.extend(this.credits.narrow()),
                    1..5 => _ = this.write(peer, count, urgent),
                    _ => this.poll(peer, count, reads),
                }
                for side in [&*this, peer] {
                    assert!(side.coming.len() + side.reassembly.len() < side.buffers.into());
                    assert!(side.credits.afford(1, Purpose::Last));
                }
            }
            settle(a, b);
            for side in [&*a, b] {
                assert!(side.coming.is_empty() && side.credits.delivered >= side.awaited);
            }
            if !a.write(b, MAX_FRAGMENTS, false) {
                settle(a, b);
                assert!(a.write(b, MAX_FRAGMENTS, false));
            }
        }
    }

    #[test]
    fn a_window_follows_the_traffic() {
        let (a, b) = (&mut side(8, 8, 128), &mut side(8, 8, 128));
        for _ in 0..100 {
            assert!(a.write(b, 1, false));
            settle(a, b);
        }
        assert_eq!(b.buffers, 8);
        for _ in 0..8 {
            while a.write(b, 1, false) {}
            settle(a, b);
        }
        assert_eq!((a.buffers, b.buffers), (8, 128));
        b.coming.extend(a.credits.narrow());
        settle(a, b);
        assert_eq!(b.buffers, 8);
    }

    #[test]
    fn impossible_counts_are_violations() {
        let mut credits = Credits::new(8);
        assert!(credits.arrive(1).is_err());
        assert!(credits.arrive(WIDENED).is_err());
        (0..8).for_each(|_| credits.arrive(0).unwrap());
        assert!(credits.arrive(0).is_err());
    }
}
