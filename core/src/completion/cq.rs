//! Completion queues. They grow as needed, and keep errors in their place among the successes.
//!
//! A program that keeps up finds its queue empty, and the read then makes the progress that fills
//! it. In that case completions go straight into the program's array, and are never queued.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;

use weft_limits::memory;
use weft_sys::*;

use crate::counter::CountedFailure;
use crate::error::{Errno, Error, cold};

/// A queue that drains by this many entries at a time gives memory back.
const SHRINK_AFTER: usize = 4096;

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
    /// An entry with no length, buffer, tag, data or source.
    #[inline(always)]
    pub(crate) fn bare(context: usize, flags: u64) -> Self {
        Self { context, flags, source: FI_ADDR_NOTAVAIL, ..Self::default() }
    }
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) entry: Entry,
    /// The bytes that did not fit.
    pub(crate) overflow: usize,
    pub(crate) error: Error,
    /// For `FI_SOURCE_ERR`: the sender, which is not in the address vector.
    pub(crate) unknown_source: Option<SocketAddr>,
    /// The same failure, as the endpoint's counter has it.
    pub(crate) counted: Option<CountedFailure>,
}

impl Failure {
    pub(crate) fn new(entry: Entry, error: Error) -> Self {
        Self { entry, overflow: 0, error, unknown_source: None, counted: None }
    }
}

/// What is left of the arrays that a program passed to `fi_cq_read` or `fi_cq_readfrom`.
#[derive(Debug)]
pub(crate) struct Output<F> {
    next: *mut F,
    /// Null if the program wants no sources.
    sources: *mut fi_addr_t,
    room: usize,
}

impl<F> Clone for Output<F> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<F> Copy for Output<F> {}

impl<F> Output<F> {
    /// Only the largest format, which the MPIs use, is written directly.
    pub(crate) const DIRECT: bool = size_of::<F>() == size_of::<fi_cq_tagged_entry>();

    const FULL: Self = Self { next: ptr::null_mut(), sources: ptr::null_mut(), room: 0 };

    /// # Safety
    ///
    /// `F` is one of libfabric's entry formats. While the result lives, `entries` has room for
    /// `count` elements, and so has `sources` unless it is null.
    #[inline(always)]
    pub(crate) unsafe fn new(entries: *mut F, sources: *mut fi_addr_t, count: usize) -> Self {
        Self { next: entries, sources, room: count }
    }

    #[inline(always)]
    pub(crate) fn room(&self) -> usize {
        self.room
    }

    /// Returns false if it is full.
    #[inline(always)]
    fn write(&mut self, entry: &Entry) -> bool {
        let Some(room) = self.room.checked_sub(1) else { return false };
        let (next, sources) = (self.next, self.sources);
        // SAFETY: both arrays have room for one more, and every format is a prefix of `Entry`.
        unsafe {
            (self.next, self.room) = (next.add(1), room);
            if !sources.is_null() {
                self.sources = sources.add(1);
                sources.write(entry.source);
            }
            next.write_unaligned(ptr::from_ref(entry).cast::<F>().read());
        }
        true
    }
}

/// A reference to a queue. Its endpoints each have one, so they reach it without a lookup or a lock
/// of its own: all belong to one worker, whose lock guards the queue.
#[derive(Debug)]
pub(crate) struct CompletionQueue(Arc<UnsafeCell<Queue>>);

// SAFETY: `share` has all references to a queue used under one lock, and the pointers in `direct`
// are used only within the call of `fill` that set them.
unsafe impl Send for CompletionQueue {}

#[derive(Debug)]
#[repr(align(128))]
struct Queue {
    /// The array of the read in progress, while nothing is queued ahead of the next completion.
    direct: Output<fi_cq_tagged_entry>,
    /// The successes, of which those before `head` have been read. It is cleared when all have.
    entries: Vec<Entry>,
    head: usize,
    /// Each failure, with the index of the success that follows it.
    failures: VecDeque<(usize, Failure)>,
}

impl CompletionQueue {
    pub(crate) fn new() -> Self {
        // With some room from the start, receives can drain the messages that have filled memory.
        let (entries, (head, failures)) = (Vec::with_capacity(16), Default::default());
        #[allow(clippy::arc_with_non_send_sync, reason = "references are dropped by any thread")]
        Self(Arc::new(UnsafeCell::new(Queue { direct: Output::FULL, entries, head, failures })))
    }

    /// Another reference to the same queue.
    ///
    /// # Safety
    ///
    /// From now on both, and all earlier references, must be used only under one and the same lock.
    pub(crate) unsafe fn share(&self) -> Self {
        Self(self.0.clone())
    }

    /// `work` must not reach the queue by another way, so it never calls out of this module.
    #[inline(always)]
    fn with<R>(&self, work: impl FnOnce(&mut Queue) -> R) -> R {
        // SAFETY: other threads are kept out by the lock that `share` requires, and this thread has
        // no other borrow, since calls of `with` do not nest.
        work(unsafe { &mut *self.0.get() })
    }

    /// Makes room for the entries of `outstanding` operations and one more. Receives on the fast path
    /// do not come here until their number has doubled, so the room is twice that.
    #[inline(always)]
    pub(crate) fn reserve(&self, outstanding: usize) -> Result<(), Error> {
        self.with(
            #[inline(always)]
            |Queue { entries, .. }| match entries.len() + 2 * outstanding < entries.capacity() {
                true => Ok(()),
                false => {
                    cold(move || Ok(memory::grow(|| entries.try_reserve(2 * outstanding + 1))?))
                }
            },
        )
    }

    #[inline(always)]
    pub(crate) fn push(&self, entry: Entry) {
        self.with(
            #[inline(always)]
            |queue| {
                if !queue.direct.write(&entry) {
                    queue.entries.push(entry);
                }
            },
        );
    }

    #[cold]
    pub(crate) fn fail(&self, failure: Failure) {
        if let Some(cause) = failure.error.cause() {
            let context = failure.entry.context;
            tracing::warn!("the operation with context {context:#x} failed: {cause}");
        }
        self.with(|queue| {
            // Later successes must not overtake it.
            queue.direct.room = 0;
            queue.failures.push_back((queue.entries.len(), failure));
        });
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.with(|queue| queue.entries.is_empty() && queue.failures.is_empty())
    }

    /// Reads a queue that [is empty](Self::is_empty), after `progress` has had its turn to fill it.
    #[inline(always)]
    pub(crate) fn fill<F>(
        &self,
        output: Output<F>,
        progress: impl FnOnce(),
    ) -> Result<usize, Errno> {
        /// Takes the array back, even if the provider panics.
        struct Direct<'a>(&'a CompletionQueue);

        impl Drop for Direct<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.with(|queue| queue.direct.room = 0);
            }
        }

        if !Output::<F>::DIRECT {
            progress();
            return self.read(output);
        }
        let (first, Output { sources, room, .. }) = (output.next.cast(), output);
        self.with(|queue| queue.direct = Output { next: first, sources, room });
        let direct = Direct(self);
        progress();
        drop(direct);
        match self.with(|queue| queue.direct.next.addr() - first.addr()) / size_of::<F>() {
            0 if self.is_empty() => Err(Errno::AGAIN),
            0 => self.read(Output::<F>::FULL),
            written => Ok(written),
        }
    }

    /// Moves the successes before the first failure to `output`, and tells how many fitted.
    #[inline(always)]
    pub(crate) fn read<F>(&self, mut output: Output<F>) -> Result<usize, Errno> {
        self.with(
            #[inline(always)]
            |queue| {
                let end = queue.failures.front().map_or(queue.entries.len(), |&(end, _)| end);
                let ready = &queue.entries[queue.head..end];
                if ready.is_empty() {
                    return Err(if queue.failures.is_empty() {
                        Errno::AGAIN
                    } else {
                        Errno::AVAIL
                    });
                }
                let count = ready.iter().take_while(|entry| output.write(entry)).count();
                queue.advance(count);
                Ok(count)
            },
        )
    }

    pub(crate) fn read_failure(&self) -> Option<Failure> {
        self.with(|queue| {
            let (_, failure) = queue.failures.pop_front()?;
            queue.advance(0);
            failure.counted.as_ref().inspect(|counted| counted.acknowledge());
            Some(failure)
        })
    }
}

impl Queue {
    /// Drops `count` successes. A reader that lags has the memory reclaimed once half of it is read.
    #[inline(always)]
    fn advance(&mut self, count: usize) {
        self.head += count;
        if self.head == self.entries.len() && self.failures.is_empty() {
            self.entries.clear();
            self.head = 0;
        } else if self.head >= 256 && self.head >= self.entries.len() / 2 {
            self.compact();
        }
    }

    #[cold]
    fn compact(&mut self) {
        let read = std::mem::take(&mut self.head);
        self.entries.drain(..read);
        if read >= SHRINK_AFTER {
            self.entries.shrink_to(2 * read);
        }
        self.failures.iter_mut().for_each(|(next, _)| *next -= read);
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    type Read = Result<usize, Errno>;

    /// The entries that `read` writes, given room for `count`.
    pub(crate) fn entries(
        count: usize,
        read: impl FnOnce(Output<fi_cq_tagged_entry>) -> Read,
    ) -> Result<Vec<Entry>, Errno> {
        let mut entries = vec![fi_cq_tagged_entry::default(); count];
        let mut sources = vec![0; count];
        // SAFETY: both vectors have `count` elements, and outlive the read.
        let len = read(unsafe { Output::new(entries.as_mut_ptr(), sources.as_mut_ptr(), count) })?;
        let entry = |(it, source): (fi_cq_tagged_entry, _)| {
            let fi_cq_tagged_entry { op_context, flags, len, buf, data, tag } = it;
            Entry { context: op_context.addr(), flags, len, buf: buf.addr(), data, tag, source }
        };
        Ok(entries.into_iter().zip(sources).take(len).map(entry).collect())
    }

    fn contexts(entries: Result<Vec<Entry>, Errno>) -> Result<Vec<usize>, Errno> {
        Ok(entries?.iter().map(|entry| entry.context).collect())
    }

    fn read(cq: &CompletionQueue, count: usize) -> Result<Vec<usize>, Errno> {
        contexts(entries(count, |output| cq.read(output)))
    }

    /// Ends operations with these contexts, of which the multiples of 97 fail.
    fn complete(cq: &CompletionQueue, contexts: &[usize]) {
        for entry in contexts.iter().map(|&context| Entry::bare(context, 0)) {
            match entry.context % 97 {
                0 => cq.fail(Failure::new(entry, Errno::IO.into())),
                _ => cq.push(entry),
            }
        }
    }

    fn fill(cq: &CompletionQueue, count: usize, with: &[usize]) -> Result<Vec<usize>, Errno> {
        contexts(entries(count, |output| cq.fill(output, || complete(cq, with))))
    }

    #[test]
    fn a_failure_keeps_its_place() {
        let cq = CompletionQueue::new();
        complete(&cq, &[1, 97, 3]);
        assert_eq!(read(&cq, 0), Ok(vec![]));
        assert_eq!(read(&cq, 8), Ok(vec![1]));
        assert_eq!(read(&cq, 8), Err(Errno::AVAIL));
        assert_eq!(cq.read_failure().unwrap().entry.context, 97);
        assert_eq!(read(&cq, 8), Ok(vec![3]));
        assert_eq!(read(&cq, 8), Err(Errno::AGAIN));
        assert!(cq.read_failure().is_none());
    }

    #[test]
    fn direct_completions_stop_at_a_failure_and_at_the_end_of_the_array() {
        let cq = CompletionQueue::new();
        assert_eq!(fill(&cq, 2, &[]), Err(Errno::AGAIN));
        assert_eq!((fill(&cq, 2, &[1, 2, 3]), read(&cq, 8)), (Ok(vec![1, 2]), Ok(vec![3])));
        assert_eq!((fill(&cq, 0, &[4]), read(&cq, 8)), (Ok(vec![]), Ok(vec![4])));
        assert_eq!((fill(&cq, 8, &[5, 97, 6]), read(&cq, 8)), (Ok(vec![5]), Err(Errno::AVAIL)));
        assert_eq!((cq.read_failure().is_some(), read(&cq, 8)), (true, Ok(vec![6])));
        assert_eq!(fill(&cq, 8, &[97, 7]), Err(Errno::AVAIL));
    }

    #[test]
    fn a_panic_gives_the_array_back() {
        let cq = CompletionQueue::new();
        let read = std::panic::AssertUnwindSafe(|| entries(8, |it| cq.fill(it, || panic!())));
        assert!(std::panic::catch_unwind(read).is_err());
        complete(&cq, &[1]);
        assert_eq!(self::read(&cq, 8), Ok(vec![1]));
    }

    #[test]
    fn a_reader_that_lags_keeps_order_in_bounded_memory() {
        const LAG: usize = 1000;
        let cq = CompletionQueue::new();
        for n in 0..100_000 {
            complete(&cq, &[n]);
            let Some(due) = n.checked_sub(LAG) else { continue };
            if due % 97 == 0 {
                assert_eq!(read(&cq, 1), Err(Errno::AVAIL));
                assert_eq!(cq.read_failure().unwrap().entry.context, due);
            } else {
                assert_eq!(read(&cq, 1), Ok(vec![due]));
            }
        }
        assert!(cq.with(|queue| queue.entries.capacity()) <= 4 * LAG);
    }
}
