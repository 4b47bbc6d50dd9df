//! A counter, as the program's threads reach it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::domain::Workers;
use super::scheduler::Scheduler;
use super::state::{Worker, WorkerLock, merge};
use super::wait::{Signal, wait};
use super::wait_fd::WaitFd;
use super::{backoff, progress};
use crate::counter::{Change, Count, Counter};
use crate::domain::mr::region::Region;
use crate::error::{Errno, Result, ensure};
use crate::provider::Provider;
use crate::trigger::{Deferred, Job, Trigger};

pub(crate) struct CounterHandle<P: Provider> {
    pub(super) lock: WorkerLock<P>,
    pub(crate) counter: Arc<Counter>,
    scheduler: Arc<Scheduler<Worker<P>>>,
    /// The counter's total when the program last looked.
    seen: AtomicU64,
}

/// A [`Trigger`], and the worker that its work must wait in.
pub(crate) struct Condition<'a, P: Provider> {
    pub(super) trigger: Trigger,
    pub(super) lock: &'a WorkerLock<P>,
}

impl<P: Provider> CounterHandle<P> {
    pub(crate) fn new(domain: &Workers<P>) -> Self {
        let (lock, scheduler) = (domain.new_worker(), domain.scheduler.clone());
        Self { lock, counter: Arc::default(), scheduler, seen: 0.into() }
    }

    fn count(&self, of_errors: bool) -> &Count {
        if of_errors { &self.counter.errors } else { &self.counter.successes }
    }

    /// Tells whether it has changed since the last look.
    fn look(&self) -> bool {
        let (total, seen) = (self.counter.total(), self.seen.load(Relaxed));
        self.seen.store(total, Relaxed);
        total != seen
    }

    pub(crate) fn read(&self, of_errors: bool) -> u64 {
        let (count, must_yield) = self.lock.with(|worker| {
            let worked = progress::poll(worker);
            // A look at the errors must not hide a success that the program has yet to read.
            let changed = !of_errors && self.look();
            if of_errors {
                self.counter.acknowledge();
            }
            (self.count(of_errors).get(), worker.should_yield(!worked && !changed))
        });
        if must_yield {
            backoff::yield_core();
        }
        count
    }

    pub(crate) fn change(&self, of_errors: bool, change: Change) {
        self.lock.with(|worker| {
            self.count(of_errors).change(change);
            if of_errors {
                self.counter.acknowledge();
            }
            worker.triggers.changed.push(self.counter.clone());
            worker.fire();
        });
    }

    /// A failure from before the call ends it too, unless the program has been told of that. An
    /// operation can fail while it is posted, and its program would otherwise wait for ever.
    pub(crate) fn wait(&self, threshold: u64, timeout: Option<Duration>) -> Result<()> {
        let Counter { successes, errors, .. } = &*self.counter;
        let errors_before = errors.get();
        let reached = || match () {
            () if successes.get() >= threshold => Ok(0),
            () if errors.get() != errors_before || self.counter.has_news() => {
                self.counter.acknowledge();
                Err(Errno::AVAIL)
            }
            () => Err(Errno::AGAIN),
        };
        match wait((&self.lock, &self.scheduler), &Signal::default(), timeout, &reached) {
            Err(error) if error.errno() == Errno::AGAIN => Err(Errno::TIMEDOUT.into()),
            result => result.map(drop),
        }
    }

    pub(crate) fn trywait(&self, fd: &WaitFd) -> Result<()> {
        fd.trywait((&self.lock, &self.scheduler), || self.look())
    }

    /// Has it count the remote writes to `region`.
    pub(crate) fn bind_region(&self, domain: &Workers<P>, region: &Region) -> Result<()> {
        domain.join_targets(&self.lock);
        let free = region.counter.set(self.counter.clone()).is_ok();
        ensure!(free, INVAL, "the region already has a counter");
        Ok(())
    }

    /// The condition of an operation with `FI_TRIGGER`.
    pub(crate) fn reaching(&self, threshold: u64) -> Condition<'_, P> {
        let trigger = Trigger { counter: self.counter.clone(), threshold, deferred: None };
        Condition { trigger, lock: &self.lock }
    }

    pub(crate) fn close(&self, fd: Option<&WaitFd>) {
        fd.inspect(|fd| fd.leave((&self.lock, &self.scheduler)));
        self.lock.with(|worker| {
            let orphans = worker.triggers.take_counter(&self.counter);
            worker.abandon(
                orphans,
                &Errno::CANCELED.because("the counter that was to trigger it closed"),
            );
        });
    }
}

impl<P: Provider> Condition<'_, P> {
    /// Makes it that of `request` in the domain's deferred work queue, which ends in `completion`.
    pub(crate) fn deferred(
        mut self,
        domain: &Workers<P>,
        request: usize,
        completion: Option<&CounterHandle<P>>,
    ) -> Self {
        merge(&domain.common, self.lock);
        completion.inspect(|counter| merge(&domain.common, &counter.lock));
        let counter = completion.map(|it| it.counter.clone());
        self.trigger.deferred = Some(Deferred { request, counter });
        self
    }

    /// Queues a change of `counter`.
    pub(crate) fn then_change(self, counter: &CounterHandle<P>, change: Change) {
        merge(self.lock, &counter.lock);
        self.lock.with(|it| it.schedule(self.trigger, Job::Count(counter.counter.clone(), change)));
    }
}
