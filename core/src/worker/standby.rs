//! What the standby thread does: it makes a domain's progress while the program makes no call.
//!
//! While the program polls, the thread only looks every few milliseconds whether it still does. A
//! local peer whose request goes unread can have it look at once, by the endpoint's
//! [doorbell](Endpoint::doorbell). Once the program has stopped, the thread parks its endpoints, and
//! from then on their own events wake it.

use std::mem::MaybeUninit;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{Timespec, epoll};

use super::domain::Workers;
use super::scheduler::{GRACE, Scheduler, SleepSet, TaskKey};
use super::state::Worker;
use super::wait::SPIN;
use super::{backoff, progress};
use crate::provider::{Endpoint, Provider};
use crate::sync::wake::WakeFd;

/// The time between looks at a program that polls. Each look takes a core from some rank for a
/// moment, so the time doubles for as long as they find nothing to do.
const PERIOD: RangeInclusive<Duration> = GRACE..=Duration::from_millis(8);

/// How long the program has to answer a doorbell itself, before its lock is taken.
const ANSWER: Duration = Duration::from_micros(15);

pub(crate) struct Standby<P: Provider> {
    scheduler: Arc<Scheduler<Worker<P>>>,
    /// The endpoints' doorbells. They are edge-triggered, since it is for an endpoint to drain its own.
    doorbells: OwnedFd,
    wake: WakeFd,
    stopped: AtomicBool,
}

impl<P: Provider> Standby<P> {
    pub(crate) fn new(domain: &Workers<P>) -> io::Result<Self> {
        domain.scheduler.reserve_epoll()?;
        Ok(Self {
            scheduler: domain.scheduler.clone(),
            doorbells: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            wake: WakeFd::new()?,
            stopped: AtomicBool::new(false),
        })
    }

    /// Makes progress until it is stopped.
    pub(crate) fn run(&self) -> io::Result<()> {
        // The default slack is longer than `ANSWER`.
        _ = rustix::thread::set_current_timer_slack(1000.try_into().ok());
        let (mut watched, mut period, mut woken) = (TaskKey::default(), *PERIOD.start(), false);
        while !self.stopped.load(SeqCst) {
            let served = self.serve();
            self.watch_doorbells(&mut watched)?;
            period = if served { *PERIOD.start() } else { *PERIOD.end().min(&(2 * period)) };
            woken = self.sleep(period, woken)?;
            self.answer_doorbells()?;
        }
        Ok(())
    }

    pub(crate) fn stop(&self) {
        self.stopped.store(true, SeqCst);
        self.wake.wake();
    }

    /// Polls what no one else does, and parks it. Requests come in runs, so after one it polls on for
    /// as long as a sleep would cost. Returns whether there was any work.
    fn serve(&self) -> bool {
        let mut last_work: Option<Instant> = None;
        while !self.stopped.load(SeqCst) {
            let lingers = last_work.is_some_and(|then| then.elapsed() < SPIN);
            let park_after = if lingers { Duration::MAX } else { Duration::ZERO };
            match progress::sweep(&self.scheduler, park_after) {
                true => last_work = Some(Instant::now()),
                false if lingers => backoff::yield_core(),
                false => break,
            }
        }
        last_work.is_some()
    }

    fn watch_doorbells(&self, watched: &mut TaskKey) -> io::Result<()> {
        self.scheduler.added_since(watched).into_iter().try_for_each(|(key, task)| {
            task.worker.with_quietly(|worker| {
                let doorbell =
                    worker.slots.get(task.id).and_then(|it| it.endpoint.provider.doorbell());
                let edge = epoll::EventFlags::IN | epoll::EventFlags::ET;
                doorbell.map_or(Ok(()), |fd| Ok(epoll::add(&self.doorbells, fd, key.into(), edge)?))
            })
        })
    }

    /// Returns whether a thread that left a blocking call ended the sleep. A program may block for
    /// every message, so the sleep after such a one ends only by the clock or a doorbell.
    fn sleep(&self, period: Duration, was_woken: bool) -> io::Result<bool> {
        let mut sleep = SleepSet::default();
        let polled = self.scheduler.watch(&mut sleep, (&self.wake, !was_woken), |_| false);
        if polled {
            // A program that polls sweeps the parked endpoints too.
            sleep = SleepSet { fds: Vec::new(), limit: Some(period) };
        }
        sleep.fds.push((self.doorbells.as_raw_fd(), false));
        self.wake.sleep(&sleep.fds, sleep.limit)?;
        Ok(!self.scheduler.waiters.remove(&self.wake) && !polled)
    }

    /// Most rings are for a program that polls, and will hear them itself. So a rung endpoint is left
    /// to it for a moment.
    fn answer_doorbells(&self) -> io::Result<()> {
        let mut events = [MaybeUninit::uninit(); 16];
        let (rung, _) = epoll::wait(&self.doorbells, &mut events, Some(&Timespec::default()))?;
        let doubt = |event: &epoll::Event| self.scheduler.doubt(event.data.into());
        if rung.iter().map(doubt).fold(false, |any, awake| any | awake) {
            thread::sleep(ANSWER);
        }
        Ok(())
    }
}
