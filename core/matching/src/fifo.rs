//! A queue from which any entry can be removed in amortised constant time.

use std::mem;

/// Up to this many entries, a scan is cheaper than hashing.
const SCAN: usize = 16;

/// Entries stay where they were pushed, and removal leaves a hole. So an entry's position gives its
/// age, and an index can refer to it, until the queue is compacted and its epoch changes.
pub(crate) struct Fifo<T> {
    entries: Vec<Option<T>>,
    /// All entries before this position are gone.
    head: usize,
    /// The holes from `head` on.
    holes: usize,
    epoch: u64,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), head: 0, holes: 0, epoch: 1 }
    }
}

impl<T> Fifo<T> {
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len() - self.head - self.holes
    }

    /// The last removal clears `entries`, so this takes one comparison.
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The position that the next entry will have.
    pub(crate) fn end(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub(crate) fn head(&self) -> usize {
        self.head
    }

    #[inline(always)]
    pub(crate) fn get(&self, position: usize) -> Option<&T> {
        self.entries.get(position)?.as_ref()
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, position: usize) -> Option<&mut T> {
        self.entries.get_mut(position)?.as_mut()
    }

    /// The position of the oldest entry that is `wanted`, by a scan.
    #[inline]
    pub(crate) fn position(&self, mut wanted: impl FnMut(&T) -> bool) -> Option<usize> {
        let mut entries = self.entries[self.head..].iter();
        Some(self.head + entries.position(|entry| entry.as_ref().is_some_and(&mut wanted))?)
    }

    /// Whether a scan beats an index. Holes slow a scan down, so a queue that has few entries among
    /// many holes is compacted first.
    #[inline]
    pub(crate) fn prepare_scan(&mut self) -> bool {
        if self.end() - self.head > SCAN && self.len() <= SCAN / 2 {
            self.compact();
        }
        self.end() - self.head <= SCAN
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, entry: T) {
        // As a loop, it shows the compiler that `push` has room, so the entry is built in place.
        while self.entries.len() == self.entries.capacity() {
            self.make_room();
        }
        self.entries.push(Some(entry));
    }

    #[inline(always)]
    pub(crate) fn pop_front(&mut self) -> Option<T> {
        let entry = self.entries.get_mut(self.head)?.take()?;
        self.head += 1;
        if self.holes > 0 {
            self.skip_holes();
        }
        if self.head == self.entries.len() {
            // Start again at the front, whose cache lines are warm. There is nothing left to drop.
            self.entries.drain(..).for_each(mem::forget);
            (self.head, self.epoch) = (0, self.epoch + 1);
        }
        Some(entry)
    }

    #[inline]
    pub(crate) fn remove(&mut self, position: usize) -> Option<T> {
        if position == self.head {
            return self.pop_front();
        }
        let entry = self.entries.get_mut(position)?.take()?;
        self.holes += 1;
        Some(entry)
    }

    #[cold]
    fn skip_holes(&mut self) {
        let holes = self.entries[self.head..].iter().take_while(|entry| entry.is_none()).count();
        (self.head, self.holes) = (self.head + holes, self.holes - holes);
    }

    /// Leaves at least half of the capacity free, so that pushes pay for the compaction.
    #[cold]
    fn make_room(&mut self) {
        if self.len() < self.entries.len() / 2 {
            self.compact();
        } else {
            self.entries.reserve(self.entries.len().max(1));
        }
    }

    #[inline(never)]
    fn compact(&mut self) {
        self.entries.retain(Option::is_some);
        (self.head, self.holes, self.epoch) = (0, 0, self.epoch + 1);
    }
}
