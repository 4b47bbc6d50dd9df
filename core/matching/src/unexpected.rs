//! The unexpected queue.

use std::hash::Hash;
use std::{fmt, mem};

use weft_limits::memory::OutOfMemory;

use crate::fifo::Fifo;
use crate::index::Index;
use crate::pattern::{Mask, MatchKey, Pattern};

/// The most masks that have an index at a time. Receives with further ones scan.
const MAX_INDEXES: usize = 8;

/// Messages of type `M` that no receive has matched, in the order of their arrival.
///
/// A message comes back with its tag and its source.
pub struct Unexpected<A, M> {
    fifo: Fifo<(u64, A, M)>,
    /// Each message is indexed under every mask that receives have lately searched by.
    indexes: Vec<(Mask, Index<MatchKey<A>>)>,
    by_id: Box<Index<u64>>,
}

impl<A, M> Default for Unexpected<A, M> {
    fn default() -> Self {
        Self { fifo: Fifo::default(), indexes: Vec::new(), by_id: Box::default() }
    }
}

impl<A, M> fmt::Debug for Unexpected<A, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unexpected").field("len", &self.fifo.len()).finish_non_exhaustive()
    }
}

impl<A: Copy + Eq + Hash, M> Unexpected<A, M> {
    /// Whether no message waits.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.fifo.is_empty()
    }

    /// The number of messages that wait.
    pub fn len(&self) -> usize {
        self.fifo.len()
    }

    /// Whether [`push`](Self::push) will neither allocate nor compact.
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

    /// The messages, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = &(u64, A, M)> {
        self.fifo.iter()
    }

    /// Queues a message, and returns it so that its payload can be filled in place.
    #[inline(always)]
    pub fn push(&mut self, tag: u64, source: A, message: M) -> &mut M {
        &mut self.fifo.push((tag, source, message)).2
    }

    /// The oldest message that matches.
    #[inline(always)]
    pub fn peek(&mut self, pattern: &Pattern<A>) -> Option<&(u64, A, M)> {
        let position = self.find(pattern)?;
        self.fifo.get(position)
    }

    /// The fast path of [`take`](Self::take): removes the oldest message of all, if it matches and
    /// `accept` agrees.
    #[inline(always)]
    pub fn pop_front_if(
        &mut self,
        pattern: &Pattern<A>,
        accept: impl FnOnce(&M) -> bool,
    ) -> Option<(u64, A, M)> {
        self.fifo.pop_front_if(
            #[inline(always)]
            |(tag, source, message)| pattern.matches(*tag, source) && accept(message),
        )
    }

    /// Removes the oldest message that matches.
    #[inline]
    pub fn take(&mut self, pattern: &Pattern<A>) -> Option<(u64, A, M)> {
        let position = self.find(pattern)?;
        self.fifo.remove(position)
    }

    /// Like [`peek`](Self::peek), among the messages that `accept` picks. If it refuses the oldest
    /// match, this scans.
    pub fn peek_where(
        &mut self,
        pattern: &Pattern<A>,
        accept: impl Fn(&M) -> bool,
    ) -> Option<&(u64, A, M)> {
        let position = self.find_where(pattern, accept)?;
        self.fifo.get(position)
    }

    /// Like [`take`](Self::take), on the same terms.
    pub fn take_where(
        &mut self,
        pattern: &Pattern<A>,
        accept: impl Fn(&M) -> bool,
    ) -> Option<(u64, A, M)> {
        let position = self.find_where(pattern, accept)?;
        self.fifo.remove(position)
    }

    /// Removes the oldest message that has `id`, in amortised constant time. `id_of` must give a
    /// message the same id in every call.
    pub fn take_by_id(&mut self, id: u64, id_of: impl Fn(&M) -> u64) -> Option<(u64, A, M)> {
        let position = self.by_id.find(&mut self.fifo, &id, |(.., message)| id_of(message))?;
        self.fifo.remove(position)
    }

    fn find_where(&mut self, pattern: &Pattern<A>, accept: impl Fn(&M) -> bool) -> Option<usize> {
        let oldest = self.find(pattern)?;
        if accept(&self.fifo.get(oldest)?.2) {
            return Some(oldest);
        }
        self.fifo
            .position(|(tag, source, message)| pattern.matches(*tag, source) && accept(message))
    }

    #[inline(always)]
    fn find(&mut self, pattern: &Pattern<A>) -> Option<usize> {
        let (tag, source, _) = self.fifo.get(self.fifo.head())?;
        if pattern.matches(*tag, source) { Some(self.fifo.head()) } else { self.search(pattern) }
    }

    #[inline(never)]
    fn search(&mut self, pattern: &Pattern<A>) -> Option<usize> {
        let mask = Mask::of(pattern);
        let slot = if self.fifo.prepare_scan() { None } else { self.slot_for(mask) };
        if let Some(index) = slot.map(|slot| &mut self.indexes[slot].1)
            && index.update(&self.fifo, |&(tag, source, _)| mask.key(tag, Some(source))).is_ok()
        {
            return index.oldest(&self.fifo, &mask.key(pattern.tag, pattern.source));
        }
        self.fifo.position(|(tag, source, _)| pattern.matches(*tag, source))
    }

    /// The place in `indexes` for `mask`, unless all are in use by others.
    fn slot_for(&mut self, mask: Mask) -> Option<usize> {
        self.indexes.iter().position(|(known, _)| *known == mask).or_else(|| {
            self.indexes.retain(|(_, index)| !index.is_stale(&self.fifo));
            (self.indexes.len() < MAX_INDEXES).then(|| {
                self.indexes.push((mask, Index::default()));
                self.indexes.len() - 1
            })
        })
    }
}
