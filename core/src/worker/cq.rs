//! A completion queue, as the program's threads reach it.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::domain::Workers;
use super::scheduler::Scheduler;
use super::state::{Worker, WorkerLock};
use super::wait::{Signal, wait};
use super::wait_fd::WaitFd;
use super::{backoff, progress};
use crate::completion::cq::{CompletionQueue, Failure, Output};
use crate::error::{Errno, Result, cold};
use crate::provider::Provider;

/// A read that finds entries queued makes progress only once in this many. Such entries are mostly
/// receives that found their message waiting, and a poll for each would keep taking from the senders
/// the cache lines that they are writing.
const READS_PER_POLL: usize = 16;

pub(crate) struct CqHandle<P: Provider> {
    pub(super) lock: WorkerLock<P>,
    /// It is used only under `lock`.
    pub(super) queue: CompletionQueue,
    scheduler: Arc<Scheduler<Worker<P>>>,
    signal: Signal,
}

impl<P: Provider> CqHandle<P> {
    pub(crate) fn new(domain: &Workers<P>) -> Self {
        let (lock, scheduler) = (domain.new_worker(), domain.scheduler.clone());
        Self { lock, queue: CompletionQueue::new(), scheduler, signal: Signal::interruptible() }
    }

    /// `fi_cq_read`. It gives what that returns, since a `Result` would come back through memory.
    #[inline(always)]
    pub(crate) fn read<F>(&self, output: Output<F>) -> isize {
        // SAFETY: only entry points call this, and no code under a worker's lock calls one.
        let fast = unsafe {
            self.lock.as_owner(
                #[inline(always)]
                |worker| Some(self.read_locked::<F, true>(worker, output)),
            )
        };
        match fast {
            Some(Some(read)) => read,
            Some(None) => cold(move || self.read_after_yield(output)),
            None => cold(move || {
                self.read_slowly(output).unwrap_or_else(|| self.read_after_yield(output))
            }),
        }
    }

    #[inline(never)]
    fn read_slowly<F>(&self, output: Output<F>) -> Option<isize> {
        self.lock.with(|worker| self.read_locked::<F, false>(worker, output))
    }

    /// It reads again after the yield, or a program that sees `-FI_EAGAIN` would yield a second time.
    fn read_after_yield<F>(&self, output: Output<F>) -> isize {
        backoff::yield_core();
        self.read_slowly(output).unwrap_or(-Errno::AGAIN.raw() as isize)
    }

    /// Gives `None` if there is nothing, and the thread should yield. With `INLINE`, the usual format
    /// has a copy of the provider's poll to itself.
    #[inline(always)]
    fn read_locked<F, const INLINE: bool>(
        &self,
        worker: &mut Worker<P>,
        output: Output<F>,
    ) -> Option<isize> {
        if !self.queue.is_empty() {
            worker.nonempty_reads = worker.nonempty_reads.wrapping_add(1);
            // A read of no entries is how a program asks for progress alone.
            if output.room() == 0 || worker.nonempty_reads.is_multiple_of(READS_PER_POLL) {
                progress::poll(worker);
            }
            return returned(worker, self.queue.read(output));
        }
        let read = self.queue.fill(
            output,
            #[inline(always)]
            || match INLINE && Output::<F>::DIRECT {
                true => _ = progress::poll_inline(worker),
                false => _ = progress::poll(worker),
            },
        );
        returned(worker, read)
    }

    /// `fi_cq_readerr`. `report` is called under the lock.
    pub(crate) fn read_failure<R>(&self, report: impl FnOnce(&Failure) -> R) -> Option<R> {
        self.lock.with(|_| self.queue.read_failure().map(|failure| report(&failure)))
    }

    /// `fi_cq_sread`.
    pub(crate) fn wait<F>(&self, output: Output<F>, timeout: Option<Duration>) -> Result<usize> {
        wait((&self.lock, &self.scheduler), &self.signal, timeout, &|| self.queue.read(output))
    }

    pub(crate) fn signal(&self) {
        self.signal.raise(&self.lock);
    }

    pub(crate) fn trywait(&self, fd: &WaitFd) -> Result<()> {
        let pending = || self.signal.take_unseen() || !self.queue.is_empty();
        fd.trywait((&self.lock, &self.scheduler), pending)
    }

    pub(crate) fn close(&self, fd: Option<&WaitFd>) {
        fd.inspect(|fd| fd.leave((&self.lock, &self.scheduler)));
    }
}

/// What `fi_cq_read` returns, or `None` if the thread should yield first.
#[inline(always)]
fn returned<P: Provider>(worker: &mut Worker<P>, read: Result<usize, Errno>) -> Option<isize> {
    match read {
        Err(Errno::AGAIN) if worker.should_yield(true) => None,
        Err(errno) => Some(-errno.raw() as isize),
        Ok(count) => {
            worker.backoff.reset();
            Some(count as isize)
        }
    }
}
