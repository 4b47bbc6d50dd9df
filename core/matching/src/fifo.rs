//! A queue from which any entry can be removed in amortised constant time.

use std::mem;

use weft_limits::memory::{self, OutOfMemory};

/// Up to this many entries, a scan is cheaper than hashing.
const SCAN: usize = 16;

/// Entries stay where they were pushed, and removal leaves a hole. So an entry's position gives its
/// age, and an index can refer to it, until the queue is compacted and its epoch changes.
pub(crate) struct Fifo<T> {
    /// All outside `head..tail` are `None`.
    slots: Vec<Option<T>>,
    /// The oldest entry, unless the queue is empty. Then both of these are 0.
    head: usize,
    tail: usize,
    holes: usize,
    epoch: u64,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), head: 0, tail: 0, holes: 0, epoch: 1 }
    }
}

impl<T> Fifo<T> {
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(crate) fn len(&self) -> usize {
        self.tail - self.head - self.holes
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.tail == 0
    }

    #[inline(always)]
    pub(crate) fn head(&self) -> usize {
        self.head
    }

    /// The position that the next entry will have.
    pub(crate) fn tail(&self) -> usize {
        self.tail
    }

    #[inline(always)]
    pub(crate) fn get(&self, position: usize) -> Option<&T> {
        self.slots.get(position)?.as_ref()
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, position: usize) -> Option<&mut T> {
        self.slots.get_mut(position)?.as_mut()
    }

    /// The entries, oldest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        (self.head..self.tail).filter_map(|position| self.get(position))
    }

    /// The position of the oldest entry that is `wanted`, by a scan.
    #[inline]
    pub(crate) fn position(&self, mut wanted: impl FnMut(&T) -> bool) -> Option<usize> {
        let mut slots = self.slots[self.head..self.tail].iter();
        Some(self.head + slots.position(|slot| slot.as_ref().is_some_and(&mut wanted))?)
    }

    /// Whether a scan beats an index. Holes slow a scan down, so a queue that has few entries among
    /// many holes is compacted first.
    #[inline]
    pub(crate) fn prepare_scan(&mut self) -> bool {
        if self.tail - self.head > SCAN && self.len() <= SCAN / 2 {
            self.compact();
        }
        self.tail - self.head <= SCAN
    }

    /// Whether [`push`](Self::push) is no more than a few stores.
    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        self.tail < self.slots.len()
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, entry: T) -> &mut T {
        if !self.has_room() {
            self.make_room();
        }
        let slot = &mut self.slots[self.tail];
        self.tail += 1;
        // The slot is `None`, so there is no need to look at it for something to drop.
        mem::forget(slot.replace(entry));
        slot.as_mut().expect("it was just filled")
    }

    #[inline(always)]
    pub(crate) fn pop_front_if(&mut self, wanted: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let slot = self.slots.get_mut(self.head)?;
        if !wanted(slot.as_mut()?) {
            return None;
        }
        let entry = slot.take();
        self.advance_to(self.head + 1);
        entry
    }

    /// Whether its one entry is at the front of the slots, as after a single push.
    #[inline(always)]
    pub(crate) fn is_single(&self) -> bool {
        self.tail == 1
    }

    /// Moves entries from the front to `sink`, until `accept` declines one or there is a hole.
    /// Returns their number. `SINGLE` says that [`is_single`](Self::is_single), and removes the loop.
    #[inline(always)]
    pub(crate) fn pop_front_while<const SINGLE: bool, C, X>(
        &mut self,
        context: &mut C,
        accept: impl Fn(&mut C, &mut T) -> Option<X>,
        mut sink: impl FnMut(&mut C, T, X),
    ) -> usize {
        let (slots, mut head) = (&mut self.slots[..], if SINGLE { 0 } else { self.head });
        while let Some(slot) = slots.get_mut(head)
            && let Some(entry) = slot
            && let Some(accepted) = accept(context, entry)
            && let Some(entry) = slot.take()
        {
            sink(context, entry, accepted);
            if SINGLE {
                self.restart();
                return 1;
            }
            head += 1;
        }
        let count = if SINGLE { 0 } else { head - self.head };
        if count > 0 {
            self.advance_to(head);
        }
        count
    }

    /// Moves the head past the entries that were just taken, and past the holes behind them.
    #[inline(always)]
    fn advance_to(&mut self, head: usize) {
        self.head = head;
        if head == self.tail {
            self.restart();
        } else if self.holes > 0 {
            self.skip_holes();
        }
    }

    /// An empty queue starts again at the front, whose cache lines are warm.
    #[inline(always)]
    fn restart(&mut self) {
        self.epoch += 1;
        (self.head, self.tail) = (0, 0);
    }

    #[cold]
    fn skip_holes(&mut self) {
        let holes = self.position(|_| true).unwrap_or(self.tail) - self.head;
        (self.head, self.holes) = (self.head + holes, self.holes - holes);
        if self.head == self.tail {
            self.restart();
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, position: usize) -> Option<T> {
        if position == self.head {
            return self.pop_front_if(|_| true);
        }
        let entry = self.slots.get_mut(position)?.take()?;
        self.holes += 1;
        Some(entry)
    }

    /// Makes sure that the next [`push`](Self::push) needs no memory.
    pub(crate) fn reserve(&mut self) -> Result<(), OutOfMemory> {
        if !self.has_room() {
            if let Some(more) = self.growth() {
                memory::grow(|| self.slots.try_reserve_exact(more))?;
            }
            self.make_room();
        }
        Ok(())
    }

    /// The slots that a full queue must add, unless compacting it is enough.
    fn growth(&self) -> Option<usize> {
        (self.len() >= self.tail / 2).then(|| self.tail.max(4))
    }

    /// Leaves at least half of the slots free, so that pushes pay for the work.
    #[cold]
    fn make_room(&mut self) {
        match self.growth() {
            Some(more) => self.slots.resize_with(self.tail + more, || None),
            None => self.compact(),
        }
    }

    /// Whether it has more than `keep` slots, and uses so few that [`trim`](Self::trim) would act.
    pub(crate) fn has_slack(&self, keep: usize) -> bool {
        self.slots.len() > keep.max(8 * self.len())
    }

    /// Gives spare slots back, if it has slack. Returns whether it did.
    pub(crate) fn trim(&mut self, keep: usize) -> bool {
        self.has_slack(keep) && {
            self.compact();
            self.slots.truncate(keep.max(2 * self.len()));
            self.slots.shrink_to_fit();
            true
        }
    }

    #[inline(never)]
    fn compact(&mut self) {
        let mut len = 0;
        for position in self.head..self.tail {
            if self.slots[position].is_some() {
                self.slots.swap(len, position);
                len += 1;
            }
        }
        (self.head, self.tail, self.holes, self.epoch) = (0, len, 0, self.epoch + 1);
    }
}
