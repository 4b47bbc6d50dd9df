//! Blocking on a completion queue or a counter.

use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::scheduler::{GRACE, Scheduler, SleepSet};
use super::state::{Worker, WorkerLock};
use super::{backoff, progress};
use crate::error::{Errno, Result};
use crate::provider::{Endpoint, Provider, Wait};
use crate::sync::wake::{Waiters, WakeFd};

/// How long to poll before sleeping: about what a sleep and its wake-up cost.
pub(super) const SPIN: Duration = Duration::from_micros(50);

/// `fi_cq_signal`. Any thread may raise it, and takes no worker's lock to do so.
#[derive(Default)]
pub(super) struct Signal {
    /// Counts signals, so that one ends every wait in progress.
    count: AtomicU64,
    /// The count that a wait last ended on, so that a signal that none has seen ends the next.
    seen: AtomicU64,
    /// Whether a signal that the sleeping thread catches ends its wait too.
    interruptible: bool,
}

impl Signal {
    pub(super) fn interruptible() -> Self {
        Self { interruptible: true, ..Self::default() }
    }

    pub(super) fn raise<P: Provider>(&self, worker: &WorkerLock<P>) {
        self.count.fetch_add(1, SeqCst);
        worker.wake();
    }

    /// Tells whether it was raised and no wait has ended on that.
    pub(super) fn take_unseen(&self) -> bool {
        self.take(self.seen.load(SeqCst))
    }

    /// Tells whether it was raised since `count`, and spares later waits if so.
    fn take(&self, count: u64) -> bool {
        let now = self.count.load(SeqCst);
        if now != count {
            self.seen.store(now, SeqCst);
        }
        now != count
    }
}

enum Step {
    Done(Result<usize, Errno>),
    /// Something happened, if not for this queue.
    Worked,
    Idle,
    Sleep(SleepSet),
}

/// Makes progress until `read` gives anything but [`Errno::AGAIN`], a signal comes, or time is up.
/// `read` is called under the worker's lock.
pub(super) fn wait<P: Provider>(
    (lock, scheduler): (&WorkerLock<P>, &Scheduler<Worker<P>>),
    signal: &Signal,
    timeout: Option<Duration>,
    read: &dyn Fn() -> Result<usize, Errno>,
) -> Result<usize> {
    let (signals, start) = (signal.seen.load(SeqCst), Instant::now());
    let mut deadline = timeout.map(|timeout| start + timeout);
    let mut sleeper = Sleeper { lock, scheduler, wake: None, last_woken: start };
    let mut idle_since = start;
    loop {
        let now = Instant::now();
        let poll = |worker: &mut Worker<P>| match (progress::poll(worker), read()) {
            (_, result) if result != Err(Errno::AGAIN) => Step::Done(result),
            _ if signal.take(signals) || deadline.is_some_and(|deadline| now >= deadline) => {
                Step::Done(Err(Errno::AGAIN))
            }
            (true, _) => Step::Worked,
            (false, _) => Step::Idle,
        };
        let step = if now - idle_since < SPIN {
            lock.with_quietly(poll)
        } else {
            sleeper.prepare(poll)?
        };
        match step {
            Step::Done(result) => return Ok(result?),
            Step::Worked => {
                idle_since = now;
                lock.wake();
            }
            Step::Idle => backoff::spin(),
            Step::Sleep(mut sleep) => {
                // A signal from before this thread was a waiter has not woken it.
                let signalled = signal.count.load(SeqCst) != signals;
                sleep.at_most(if signalled {
                    Some(Duration::ZERO)
                } else {
                    deadline.map(|it| it - now)
                });
                if sleeper.sleep(&sleep)? && signal.interruptible {
                    deadline = Some(now);
                }
            }
        }
    }
}

/// A thread in a blocking call. It watches its own worker's awake endpoints itself, so that a
/// message wakes no other sleeper.
struct Sleeper<'a, P: Provider> {
    lock: &'a WorkerLock<P>,
    scheduler: &'a Scheduler<Worker<P>>,
    wake: Option<WakeFd>,
    /// When the call began, or the scheduler last woke it. That may happen once in [`GRACE`].
    last_woken: Instant,
}

impl<P: Provider> Sleeper<'_, P> {
    /// Polls, and prepares to sleep if that finds nothing.
    fn prepare(&mut self, poll: impl FnOnce(&mut Worker<P>) -> Step) -> Result<Step> {
        let wake = self.wake.take().map_or_else(|| self.scheduler.take_wake_fd(), Ok)?;
        let (wake, may_be_woken) = (&*self.wake.insert(wake), self.last_woken.elapsed() >= GRACE);
        Ok(self.lock.with_waiters(|worker, waiters| {
            // The sweep comes first, since it too may complete what `poll` looks for.
            let swept = progress::sweep_from(worker, Instant::now(), Duration::ZERO);
            match poll(worker) {
                Step::Idle if swept => Step::Worked,
                Step::Idle => arm(worker, waiters, (wake, may_be_woken)),
                step => step,
            }
        }))
    }

    /// Tells whether a caught signal ended it.
    fn sleep(&mut self, sleep: &SleepSet) -> Result<bool> {
        let Some(wake) = &self.wake else { return Ok(false) };
        let slept = wake.sleep(&sleep.fds, sleep.limit);
        self.lock.waiters().remove(wake);
        if !self.scheduler.waiters.remove(wake) && sleep.limit.is_none_or(|limit| limit > GRACE) {
            self.last_woken = Instant::now();
        }
        Ok(slept?)
    }
}

impl<P: Provider> Drop for Sleeper<'_, P> {
    fn drop(&mut self) {
        // Its polls have disarmed the endpoints under the worker's other waiters, and the domain's
        // may have left those endpoints to it.
        self.lock.wake();
        if let Some(wake) = self.wake.take() {
            self.scheduler.waiters.wake();
            self.scheduler.put_wake_fd(wake);
        }
    }
}

fn arm<P: Provider>(worker: &mut Worker<P>, waiters: &Waiters, wake: (&WakeFd, bool)) -> Step {
    let mut sleep = SleepSet::default();
    for slot in worker.slots.awake() {
        let Wait::Sleep(limit) = slot.endpoint.provider.arm() else { return Step::Idle };
        sleep.at_most(limit);
        let on = slot.endpoint.provider.wait_on().descriptor();
        sleep.fds.extend(on.map(|(fd, room)| (fd.as_raw_fd(), room)));
    }
    waiters.add_blocked(wake.0);
    worker.scheduler.watch(&mut sleep, wake, |id| worker.slots.contains(id));
    Step::Sleep(sleep)
}
