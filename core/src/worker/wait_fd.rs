//! `FI_WAIT_FD`: one descriptor that is readable whenever a blocking read would wake.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use rustix::event::epoll;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use weft_limits::descriptors::above_stdio;

use super::progress;
use super::scheduler::{Scheduler, SleepSet, TaskKey};
use super::state::{Worker, WorkerLock};
use crate::error::{Errno, Result};
use crate::provider::{Endpoint, Provider, WaitOn};
use crate::sync::lock;
use crate::sync::wake::WakeFd;

/// It watches every endpoint of its domains directly. The scheduler's set would be a further level
/// of epoll, and Linux allows a socket only 50 ways to wake a program through that many. Only
/// endpoints with no fixed descriptor, which have no such level of their own, are watched through it.
pub(crate) struct WaitFd {
    epoll: OwnedFd,
    timer: OwnedFd,
    pub(super) wake: WakeFd,
    /// The last endpoint that it watches of each domain, by the address of its scheduler.
    watched: Mutex<HashMap<usize, TaskKey>>,
}

impl WaitFd {
    pub(crate) fn new() -> io::Result<Self> {
        let this = Self {
            epoll: above_stdio(epoll::create(epoll::CreateFlags::CLOEXEC)?),
            timer: above_stdio(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?),
            wake: WakeFd::new()?,
            watched: Mutex::default(),
        };
        this.add(this.timer.as_fd())?;
        this.add(this.wake.as_fd())?;
        Ok(this)
    }

    pub(crate) fn raw(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    /// A descriptor leaves the set when its endpoint closes it.
    fn add(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        match epoll::add(&self.epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
            Err(rustix::io::Errno::EXIST) => Ok(()),
            result => Ok(result?),
        }
    }

    /// Adds the endpoints that a domain has enabled since the last call.
    pub(super) fn watch<P: Provider>(&self, scheduler: &Scheduler<Worker<P>>) -> io::Result<()> {
        let mut watched = lock(&self.watched);
        let seen = watched.entry(std::ptr::from_ref(scheduler).addr()).or_default();
        let mut latest = *seen;
        each_endpoint(scheduler, &mut latest, |fd| self.add(fd)).map(|()| *seen = latest)
    }

    /// Stops watching a domain.
    pub(super) fn unwatch<P: Provider>(&self, scheduler: &Scheduler<Worker<P>>) {
        scheduler.waiters.remove(&self.wake);
        lock(&self.watched).remove(&std::ptr::from_ref(scheduler).addr());
        // One that was enabled since the last `fi_trywait` is not in the set.
        let delete = |fd: BorrowedFd<'_>| Ok(_ = epoll::delete(&self.epoll, fd));
        _ = each_endpoint(scheduler, &mut TaskKey::default(), delete);
        // The endpoints for which it was added may have closed.
        _ = scheduler.lend_epoll(delete);
    }

    /// Sets the timer, which also makes it unreadable.
    pub(super) fn wake_after(&self, limit: Option<Duration>) -> io::Result<()> {
        // A time of zero stops it.
        let limit = limit.and_then(|limit| limit.max(Duration::from_nanos(1)).try_into().ok());
        let time =
            Itimerspec { it_interval: Default::default(), it_value: limit.unwrap_or_default() };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time)?;
        Ok(())
    }

    /// `fi_trywait` of a completion queue or a counter. It fails with [`Errno::AGAIN`] if there is
    /// work, or if `pending`, which is called under the worker's lock, says that there is something to read.
    pub(super) fn trywait<P: Provider>(
        &self,
        (lock, scheduler): (&WorkerLock<P>, &Scheduler<Worker<P>>),
        pending: impl FnOnce() -> bool,
    ) -> Result<()> {
        self.leave((lock, scheduler));
        self.wake.reset();
        let armed = lock.with_waiters(|worker, waiters| -> Result<_> {
            let busy = progress::poll(worker) || !park_all(worker)?;
            let busy = busy || progress::sweep_from(worker, Instant::now(), Duration::ZERO);
            // The event that ends the sleep will be a parked endpoint's, which only a sweep finds.
            worker.throttle.hurry();
            waiters.add(&self.wake);
            if pending() || busy || worker.slots.awake().len() > 0 {
                return Err(Errno::AGAIN.into());
            }
            let mut sleep = SleepSet::default();
            scheduler.watch(&mut sleep, (&self.wake, true), |_| false);
            Ok(self.wake_after(sleep.limit)?)
        });
        // An endpoint that is enabled after this wakes the scheduler's waiters.
        armed.and_then(|()| Ok(self.watch(scheduler)?)).inspect_err(|_| {
            self.leave((lock, scheduler));
            // The poll may have served the worker's other waiters, or disarmed endpoints under them.
            lock.wake();
        })
    }

    /// Stops waiting for the work of other threads.
    pub(super) fn leave<P: Provider>(
        &self,
        (lock, scheduler): (&WorkerLock<P>, &Scheduler<Worker<P>>),
    ) {
        lock.waiters().remove(&self.wake);
        scheduler.waiters.remove(&self.wake);
    }
}

/// Nothing says that the program will wait on this descriptor and not on another of the domain, so
/// the endpoints go where any sleeper watches them. Returns false if one has work to do.
fn park_all<P: Provider>(worker: &mut Worker<P>) -> io::Result<bool> {
    let awake: Vec<_> = worker.slots.awake().map(|slot| slot.id).collect();
    awake.into_iter().try_fold(true, |all, id| Ok(all && worker.park(id)?))
}

/// Shows `each` the descriptors of the endpoints that were enabled after `seen`.
fn each_endpoint<P: Provider>(
    scheduler: &Scheduler<Worker<P>>,
    seen: &mut TaskKey,
    each: impl Fn(BorrowedFd<'_>) -> io::Result<()>,
) -> io::Result<()> {
    scheduler.added_since(seen).into_iter().try_for_each(|(_, task)| {
        task.worker.with_quietly(|worker| {
            match worker.slots.get(task.id).map(|slot| slot.endpoint.provider.wait_on()) {
                None => Ok(()),
                Some(WaitOn::Fixed(fd)) => each(fd),
                Some(_) => scheduler.lend_epoll(&each),
            }
        })
    })
}
