//! The posted queue.

use std::hash::Hash;
use std::{fmt, mem};

use weft_limits::memory::OutOfMemory;

use crate::fifo::Fifo;
use crate::index::Index;
use crate::pattern::{Mask, MatchKey, Pattern};

/// Receives of type `R` that wait for a message, in the order of their posting.
pub struct Posted<A, R> {
    fifo: Fifo<(Pattern<A>, R)>,
    /// Each receive is indexed once, under its own mask. A message is looked up under all `masks`.
    by_pattern: Box<Index<MatchKey<A>>>,
    masks: Vec<Mask>,
    by_id: Box<Index<u64>>,
    by_source: Box<Index<Option<A>>>,
}

impl<A, R> Default for Posted<A, R> {
    fn default() -> Self {
        let (fifo, by_pattern, masks, by_id, by_source) = Default::default();
        Self { fifo, by_pattern, masks, by_id, by_source }
    }
}

impl<A, R> fmt::Debug for Posted<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Posted").field("len", &self.fifo.len()).finish_non_exhaustive()
    }
}

impl<A: Copy + Eq + Hash, R> Posted<A, R> {
    /// Whether no receive is posted.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fifo.is_empty()
    }

    /// Whether [`push`](Self::push) will neither allocate nor compact. A caller that tests this has
    /// no call on its fast path, so its receive goes from registers straight into the queue.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.fifo.has_room()
    }

    /// Makes sure that the next [`push`](Self::push) needs no memory.
    pub fn reserve(&mut self) -> Result<(), OutOfMemory> {
        self.fifo.reserve()
    }

    /// Whether it has room for more than `keep` entries, and uses little of that.
    pub fn has_slack(&self, keep: usize) -> bool {
        self.fifo.has_slack(keep)
    }

    /// Gives the memory of such slack back.
    pub fn trim(&mut self, keep: usize) {
        if self.fifo.trim(keep) {
            *self = Self { fifo: mem::take(&mut self.fifo), ..Self::default() };
        }
    }

    /// Whether one receive has been posted since it was last empty, as in a ping-pong.
    #[inline(always)]
    pub fn is_single(&self) -> bool {
        self.fifo.is_single()
    }

    /// The receives, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &(Pattern<A>, R)> {
        self.fifo.iter()
    }

    /// Posts a receive.
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern<A>, receive: R) {
        self.fifo.push((pattern, receive));
    }

    /// The same with `source` in place of the pattern's. It is copied once, straight into the queue.
    #[inline(always)]
    pub fn push_directed(&mut self, pattern: Pattern<A>, source: &A, receive: R) {
        self.fifo.push((Pattern { source: None, ..pattern }, receive)).0.source = Some(*source);
    }

    /// The fast path of [`take`](Self::take), for messages that come from `inbox` in the order of
    /// their receives. For each of the oldest receives, `peek` gives the next message if it suits,
    /// and the receive then moves to `deliver`. It may stop at any one, and returns how many moved.
    ///
    /// With `SINGLE` it has no loop, and may be called only if [`is_single`](Self::is_single).
    #[inline(always)]
    pub fn take_in_order<const SINGLE: bool, I, M>(
        &mut self,
        inbox: &mut I,
        peek: impl Fn(&mut I, &Pattern<A>, &mut R) -> Option<M>,
        mut deliver: impl FnMut(&mut I, R, M),
    ) -> usize {
        debug_assert!(!SINGLE || self.is_single());
        self.fifo.pop_front_while::<SINGLE, _, _>(
            inbox,
            #[inline(always)]
            |inbox, (pattern, receive)| peek(inbox, pattern, receive),
            #[inline(always)]
            |inbox, (_, receive), message| deliver(inbox, receive, message),
        )
    }

    /// Removes the oldest receive of all.
    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<R> {
        Some(self.fifo.pop_front_if(|_| true)?.1)
    }

    /// Matches a message with the oldest receive that takes it. If `carve` splits a piece off that
    /// receive, as from a multi-receive buffer, the piece is returned and the rest stays posted.
    pub fn take(
        &mut self,
        tag: u64,
        source: &A,
        carve: impl FnOnce(&mut R) -> Option<R>,
    ) -> Option<R> {
        let in_order = self.fifo.get(self.fifo.head()).is_some_and(|it| it.0.matches(tag, source));
        let position = if in_order { self.fifo.head() } else { self.search(tag, source)? };
        carve(&mut self.fifo.get_mut(position)?.1).or_else(|| self.remove(position))
    }

    /// Whether a receive would [take](Self::take) a message.
    pub fn expects(&mut self, tag: u64, source: &A) -> bool {
        self.search(tag, source).is_some()
    }

    fn search(&mut self, tag: u64, source: &A) -> Option<usize> {
        if self.fifo.prepare_scan() || self.update_index().is_err() {
            return self.fifo.position(|(pattern, _)| pattern.matches(tag, source));
        }
        let keys = self.masks.iter().map(|mask| mask.key(tag, Some(*source)));
        keys.filter_map(|key| self.by_pattern.oldest(&self.fifo, &key)).min()
    }

    fn update_index(&mut self) -> Result<(), OutOfMemory> {
        if self.by_pattern.is_stale(&self.fifo) {
            self.masks.clear();
        }
        self.by_pattern.update(&self.fifo, |(pattern, _)| {
            let mask = Mask::of(pattern);
            if !self.masks.contains(&mask) {
                self.masks.push(mask);
            }
            mask.key(pattern.tag, pattern.source)
        })
    }

    /// Removes the oldest receive that has `id`, in amortised constant time. `id_of` must give a
    /// receive the same id in every call.
    pub fn cancel(&mut self, id: u64, id_of: impl Fn(&R) -> u64) -> Option<R> {
        let position = self.by_id.find(&mut self.fifo, &id, |(_, receive)| id_of(receive))?;
        self.remove(position)
    }

    /// Removes the oldest receive that is directed at `source`, in amortised constant time.
    pub fn remove_directed(&mut self, source: A) -> Option<R> {
        let position =
            self.by_source.find(&mut self.fifo, &Some(source), |entry| entry.0.source)?;
        self.remove(position)
    }

    /// Removes the oldest receive that `wanted` picks, by a scan.
    pub fn remove_first(&mut self, mut wanted: impl FnMut(&R) -> bool) -> Option<R> {
        self.remove(self.fifo.position(|(_, receive)| wanted(receive))?)
    }

    fn remove(&mut self, position: usize) -> Option<R> {
        Some(self.fifo.remove(position)?.1)
    }
}
