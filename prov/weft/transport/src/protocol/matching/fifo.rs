//! A queue from whose middle entries can be taken in constant time.

use std::collections::VecDeque;

/// The holes that are never worth squeezing out.
const SLACK: usize = 8;

/// An entry's position is its age, and holds until the epoch changes. Removal leaves a hole.
pub(super) struct Fifo<T> {
    /// The first is never a hole.
    entries: VecDeque<Option<T>>,
    /// The position of the first.
    head: usize,
    live: usize,
    epoch: u64,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), head: 0, live: 0, epoch: 1 }
    }
}

impl<T> Fifo<T> {
    pub(super) fn epoch(&self) -> u64 {
        self.epoch
    }

    pub(super) fn len(&self) -> usize {
        self.live
    }

    /// The position that the next entry will have.
    pub(super) fn end(&self) -> usize {
        self.head + self.entries.len()
    }

    /// How many positions a scan would visit.
    #[inline]
    pub(super) fn span(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub(super) fn front(&self) -> Option<(usize, &T)> {
        Some((self.head, self.entries.front()?.as_ref()?))
    }

    #[inline(always)]
    pub(super) fn front_mut(&mut self) -> Option<&mut T> {
        self.entries.front_mut()?.as_mut()
    }

    #[inline]
    pub(super) fn get(&self, position: usize) -> Option<&T> {
        self.entries.get(position.checked_sub(self.head)?)?.as_ref()
    }

    #[inline]
    pub(super) fn get_mut(&mut self, position: usize) -> Option<&mut T> {
        self.entries.get_mut(position.checked_sub(self.head)?)?.as_mut()
    }

    pub(super) fn position(&self, mut wanted: impl FnMut(&T) -> bool) -> Option<usize> {
        let mut entries = self.entries.iter();
        Some(self.head + entries.position(|entry| entry.as_ref().is_some_and(&mut wanted))?)
    }

    /// Holes are squeezed out here, once they outnumber the entries, so that a queue which is
    /// only being emptied keeps its positions.
    #[inline(always)]
    pub(super) fn push(&mut self, entry: T) {
        if self.end() > 2 * self.live + SLACK {
            self.squeeze();
        }
        self.entries.push_back(Some(entry));
        self.live += 1;
    }

    /// Undoes the latest push, if nothing was done since.
    #[inline]
    pub(super) fn unpush(&mut self) -> Option<T> {
        let entry = self.entries.pop_back()??;
        self.live -= 1;
        Some(entry)
    }

    #[inline(always)]
    pub(super) fn pop_front(&mut self) -> Option<T> {
        let entry = self.entries.pop_front()??;
        (self.head, self.live) = (self.head + 1, self.live - 1);
        while self.entries.len() > self.live && self.entries[0].is_none() {
            self.entries.pop_front();
            self.head += 1;
        }
        Some(entry)
    }

    #[inline]
    pub(super) fn remove(&mut self, position: usize) -> Option<T> {
        if position == self.head {
            return self.pop_front();
        }
        let entry = self.entries.get_mut(position.checked_sub(self.head)?)?.take()?;
        self.live -= 1;
        Some(entry)
    }

    pub(super) fn remove_all(&mut self, mut wanted: impl FnMut(&T) -> bool) -> Vec<T> {
        let positions = self.head..self.end();
        positions
            .filter_map(|at| self.get(at).is_some_and(&mut wanted).then(|| self.remove(at))?)
            .collect()
    }

    #[inline(never)]
    fn squeeze(&mut self) {
        if self.live < self.entries.len() {
            self.entries.retain(Option::is_some);
        }
        self.head = 0;
        self.epoch += 1;
    }
}
