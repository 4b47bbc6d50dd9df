//! Completion queues. They grow as needed, and keep errors in their place among the successes.

use std::collections::VecDeque;
use std::net::SocketAddr;

use weft_sys::*;

use crate::{Errno, Error, Result};

/// An `fi_cq_tagged_entry` and its source. Every format is a prefix of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Entry {
    pub(crate) context: usize,
    pub(crate) flags: u64,
    pub(crate) len: usize,
    pub(crate) buf: usize,
    pub(crate) data: u64,
    pub(crate) tag: u64,
    pub(crate) source: fi_addr_t,
}

impl Entry {
    /// An entry that tells of no message.
    #[inline(always)]
    pub(crate) fn bare(context: usize, flags: u64) -> Self {
        Self { context, flags, source: FI_ADDR_NOTAVAIL, ..Self::default() }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Failure {
    pub(crate) entry: Entry,
    /// The bytes that did not fit.
    pub(crate) overflow: usize,
    pub(crate) error: Error,
    /// For `FI_SOURCE_ERR`: the sender, which is not in the address vector.
    pub(crate) stranger: Option<SocketAddr>,
}

impl Failure {
    pub(crate) fn new(entry: Entry, error: Error) -> Self {
        Self { entry, overflow: 0, error, stranger: None }
    }
}

#[derive(Debug, Default)]
pub(crate) struct CompletionQueue {
    /// The successes, of which those before `head` have been read. A reader that keeps up empties
    /// it, so it stays in the cache and needs none of a ring's arithmetic.
    entries: Vec<Entry>,
    head: usize,
    /// Each failure, with the index of the success that follows it.
    failures: VecDeque<(usize, Failure)>,
}

impl CompletionQueue {
    #[inline(always)]
    pub(crate) fn push(&mut self, entry: Entry) {
        self.entries.push(entry);
    }

    #[cold]
    pub(crate) fn fail(&mut self, failure: Failure) {
        if let Some(cause) = failure.error.cause() {
            tracing::warn!(
                "the operation with context {:#x} failed: {cause}",
                failure.entry.context
            );
        }
        self.failures.push_back((self.entries.len(), failure));
    }

    /// The number of successes before the first failure.
    #[inline(always)]
    pub(crate) fn ready(&self) -> usize {
        self.failures.front().map_or(self.entries.len(), |&(end, _)| end) - self.head
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ready() == 0 && !self.has_failure()
    }

    fn has_failure(&self) -> bool {
        !self.failures.is_empty()
    }

    /// Gives `each` up to `count` successes with their numbers, and tells how many there were.
    #[inline(always)]
    pub(crate) fn read(
        &mut self,
        count: usize,
        mut each: impl FnMut(usize, &Entry),
    ) -> Result<usize, Errno> {
        let ready = self.ready();
        if ready == 0 {
            return Err(if self.has_failure() { Errno::AVAIL } else { Errno::AGAIN });
        }
        let count = count.min(ready);
        for (n, entry) in self.entries[self.head..][..count].iter().enumerate() {
            each(n, entry);
        }
        self.head += count;
        if self.head == self.entries.len() && !self.has_failure() {
            self.entries.clear();
            self.head = 0;
        } else if self.head >= 256 && self.head >= self.entries.len() / 2 {
            self.compact();
        }
        Ok(count)
    }

    #[cold]
    fn compact(&mut self) {
        let read = std::mem::take(&mut self.head);
        self.entries.drain(..read);
        self.failures.iter_mut().for_each(|(next, _)| *next -= read);
    }

    pub(crate) fn read_failure(&mut self) -> Option<Failure> {
        self.failures.pop_front().map(|(_, failure)| failure)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(cq: &mut CompletionQueue, count: usize) -> Result<Vec<usize>, Errno> {
        let mut contexts = Vec::new();
        cq.read(count, |_, entry| contexts.push(entry.context)).map(|_| contexts)
    }

    fn fail(cq: &mut CompletionQueue, context: usize) {
        cq.fail(Failure::new(Entry::bare(context, 0), Errno::IO.into()));
    }

    #[test]
    fn a_failure_keeps_its_place() {
        let mut cq = CompletionQueue::default();
        cq.push(Entry::bare(1, 0));
        fail(&mut cq, 2);
        cq.push(Entry::bare(3, 0));
        assert_eq!(read(&mut cq, 0), Ok(vec![]));
        assert_eq!(read(&mut cq, 8), Ok(vec![1]));
        assert_eq!(read(&mut cq, 8), Err(Errno::AVAIL));
        assert_eq!(cq.read_failure().unwrap().entry.context, 2);
        assert_eq!(read(&mut cq, 8), Ok(vec![3]));
        assert_eq!(read(&mut cq, 8), Err(Errno::AGAIN));
        assert_eq!(cq.read_failure(), None);
    }

    #[test]
    fn a_reader_that_lags_keeps_order_in_bounded_memory() {
        const LAG: usize = 1000;
        let mut cq = CompletionQueue::default();
        for n in 0..100_000 {
            if n % 97 == 0 {
                fail(&mut cq, n)
            } else {
                cq.push(Entry::bare(n, 0))
            }
            let Some(due) = n.checked_sub(LAG) else { continue };
            if due % 97 == 0 {
                assert_eq!(read(&mut cq, 1), Err(Errno::AVAIL));
                assert_eq!(cq.read_failure().unwrap().entry.context, due);
            } else {
                assert_eq!(read(&mut cq, 1), Ok(vec![due]));
            }
        }
        assert!(cq.entries.capacity() <= 4 * LAG);
    }
}
