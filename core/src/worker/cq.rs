//! A completion queue, as the program's threads reach it.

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
        Self { lock, queue: CompletionQueue::new(), scheduler, signal: Signal::default() }
    }

    /// `fi_cq_read`.
    #[inline(always)]
    pub(crate) fn read<F>(&self, output: Output<F>) -> Result<usize, Errno> {
        let fast = self.lock.as_owner(
            #[inline(always)]
            |worker| Some(self.read_locked::<F, true>(worker, output)),
        );
        match fast {
            Some((read, false)) => read,
            Some((_, true)) => cold(move || self.read_after_yield(output)),
            None => cold(move || match self.read_slowly(output) {
                (read, false) => read,
                (_, true) => self.read_after_yield(output),
            }),
        }
    }

    #[inline(never)]
    fn read_slowly<F>(&self, output: Output<F>) -> (Result<usize, Errno>, bool) {
        self.lock.with(|worker| self.read_locked::<F, false>(worker, output))
    }

    /// It reads again after the yield, or a program that sees `-FI_EAGAIN` would yield a second time.
    fn read_after_yield<F>(&self, output: Output<F>) -> Result<usize, Errno> {
        backoff::yield_core();
        self.read_slowly(output).0
    }

    /// Also tells whether the thread should yield. With `INLINE`, the usual format has a copy of
    /// the provider's poll to itself.
    #[inline(always)]
    fn read_locked<F, const INLINE: bool>(
        &self,
        worker: &mut Worker<P>,
        output: Output<F>,
    ) -> (Result<usize, Errno>, bool) {
        let read = if self.queue.is_empty() {
            self.queue.fill(
                output,
                #[inline(always)]
                || {
                    _ = if INLINE && Output::<F>::DIRECT {
                        progress::poll_inline(worker)
                    } else {
                        progress::poll(worker)
                    }
                },
            )
        } else {
            worker.nonempty_reads = worker.nonempty_reads.wrapping_add(1);
            // A read of no entries is how a program asks for progress alone.
            if output.room() == 0 || worker.nonempty_reads.is_multiple_of(READS_PER_POLL) {
                progress::poll(worker);
            }
            self.queue.read(output)
        };
        (read, worker.should_yield(read == Err(Errno::AGAIN)))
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
