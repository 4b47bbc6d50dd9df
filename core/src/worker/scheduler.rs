//! A domain's list of its enabled endpoints, which says which of them need a poll that their own
//! worker will not make: parked ones with events or a timeout, and awake ones that no thread polls.
//!
//! No message passes through here. A poll asks it now and then, and a sleeper before each sleep.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use weft_limits::descriptors::above_stdio;

use crate::endpoint::state::EndpointId;
use crate::provider::WaitOn;
use crate::sync::group::GroupLock;
use crate::sync::lock;
use crate::sync::wake::{Waiters, WakeFd};

/// How long another thread may leave its endpoint unpolled before it is polled for it.
pub(super) const GRACE: Duration = Duration::from_millis(1);

/// How long a sleeper waits before it tries a locked worker again.
const RETRY: Duration = Duration::from_micros(200);

/// A flag that each poll of an endpoint sets. Other threads clear it once in [`GRACE`], which is
/// all that they ever write of a worker that is in use.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(super) struct Heartbeat(AtomicBool);

impl Heartbeat {
    #[inline(always)]
    pub(super) fn beat(&self) {
        self.0.store(true, Relaxed);
    }
}

/// An endpoint, as other threads find it. `W` is a worker's state.
pub(super) struct Task<W> {
    pub(super) id: EndpointId,
    pub(super) worker: GroupLock<W>,
    pub(super) heartbeat: Arc<Heartbeat>,
}

/// A task's place in the scheduler. Keys rise in the order of enabling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TaskKey(u64);

impl From<TaskKey> for epoll::EventData {
    fn from(key: TaskKey) -> Self {
        Self::new_u64(key.0)
    }
}

impl From<epoll::EventData> for TaskKey {
    fn from(data: epoll::EventData) -> Self {
        Self(data.u64())
    }
}

/// What a thread is to sleep on.
#[derive(Debug, Default)]
pub(super) struct SleepSet {
    /// Each with whether to wake for room too.
    pub(super) fds: Vec<(RawFd, bool)>,
    pub(super) limit: Option<Duration>,
}

impl SleepSet {
    pub(super) fn at_most(&mut self, limit: Option<Duration>) {
        self.limit = self.limit.into_iter().chain(limit).min();
    }
}

pub(super) struct Scheduler<W> {
    enabled: Enabled,
    state: Mutex<State<W>>,
    /// The sleepers that must hear when an endpoint is left awake, or has an earlier timeout.
    pub(super) waiters: Waiters,
    /// Eventfds for sleepers, kept so that a process can sleep even when it is out of descriptors.
    spare: Mutex<Vec<WakeFd>>,
}

/// The number of tasks. Every poll reads it, so it has cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Enabled(AtomicUsize);

struct State<W> {
    tasks: BTreeMap<TaskKey, Entry<W>>,
    last_key: TaskKey,
    /// The tasks that are not parked, each with the time until which it counts as polled.
    awake: BTreeMap<TaskKey, Instant>,
    /// When parked tasks need a poll. An event makes that now.
    timers: BTreeSet<(Instant, TaskKey)>,
    /// The descriptors of parked tasks. A domain that parks none has no such set.
    epoll: Option<OwnedFd>,
    /// Whether a wait descriptor watches that set, which then must be drained even if none is parked.
    nested: bool,
}

struct Entry<W> {
    task: Arc<Task<W>>,
    timer: Option<Instant>,
    /// Its descriptor stays in the set while it is awake, where it fires at most once.
    in_epoll: bool,
}

impl<W> Scheduler<W> {
    pub(super) fn new() -> Self {
        let (tasks, last_key, awake, timers, epoll, nested) = Default::default();
        let state = Mutex::new(State { tasks, last_key, awake, timers, epoll, nested });
        let (enabled, waiters, spare) = Default::default();
        Self { enabled, state, waiters, spare }
    }

    #[inline(always)]
    pub(super) fn enabled(&self) -> usize {
        self.enabled.0.load(Relaxed)
    }

    /// Adds a task that is awake.
    pub(super) fn add(&self, task: Arc<Task<W>>) -> TaskKey {
        let mut state = lock(&self.state);
        state.last_key.0 += 1;
        let key = state.last_key;
        state.tasks.insert(key, Entry { task, timer: None, in_epoll: false });
        self.enabled.0.store(state.tasks.len(), Relaxed);
        drop(state);
        self.unpark(key);
        key
    }

    pub(super) fn remove(&self, key: TaskKey, on: WaitOn<'_>) {
        let mut state = lock(&self.state);
        state.set_timer(key, None);
        state.awake.remove(&key);
        if let (Some(Entry { in_epoll: true, .. }), Some(epoll), Some((fd, _))) =
            (state.tasks.remove(&key), &state.epoll, on.descriptor())
        {
            // A forked child may keep the descriptor open, and with it its place in the set.
            let _ = epoll::delete(epoll, fd);
        }
        self.enabled.0.store(state.tasks.len(), Relaxed);
    }

    /// Watches a task that is armed, until it has an event or `timer` has come.
    pub(super) fn park(
        &self,
        key: TaskKey,
        on: WaitOn<'_>,
        timer: Option<Instant>,
    ) -> io::Result<()> {
        let state = &mut *lock(&self.state);
        let first = state.awake.len() == state.tasks.len();
        if let Some((fd, room)) = on.descriptor() {
            state.watch_once(key, fd, room)?;
        }
        state.awake.remove(&key);
        // Sleepers must look again: they leave out an empty set, and may have a later timeout.
        if state.set_timer(key, timer) | first {
            self.waiters.wake();
        }
        Ok(())
    }

    pub(super) fn unpark(&self, key: TaskKey) {
        let mut state = lock(&self.state);
        state.set_timer(key, None);
        state.tasks[&key].task.heartbeat.0.store(false, Relaxed);
        state.awake.insert(key, Instant::now());
        self.waiters.wake();
    }

    /// Makes an awake task due, unless it is polled from now on. Returns whether it is awake.
    pub(super) fn doubt(&self, key: TaskKey) -> bool {
        let State { tasks, awake, .. } = &mut *lock(&self.state);
        let Some(polled_until) = awake.get_mut(&key) else { return false };
        tasks[&key].task.heartbeat.0.store(false, Relaxed);
        *polled_until = Instant::now();
        true
    }

    /// The tasks that this thread should poll. A parked one stays due until it is parked again or
    /// unparked, so nothing is lost if its worker is locked just now.
    pub(super) fn due(&self, now: Instant) -> Vec<Arc<Task<W>>> {
        let state = &mut *lock(&self.state);
        if (state.nested || state.awake.len() < state.tasks.len()) && state.collect_events(now) {
            self.waiters.wake();
        }
        let State { tasks, awake, timers, .. } = state;
        let task = |key: &TaskKey| &tasks[key].task;
        let parked = timers.range(..=(now, TaskKey(u64::MAX))).map(|(_, key)| task(key));
        let unattended = awake.iter_mut().filter_map(|(key, polled_until)| {
            let Task { worker, heartbeat, .. } = &**task(key);
            let mut polled = || {
                if now >= *polled_until && heartbeat.0.swap(false, Relaxed) {
                    *polled_until = now + GRACE;
                }
                now < *polled_until
            };
            // A thread that is blocked on a worker watches its endpoints. If this thread was the last
            // to lock the worker, it can poll them at once, since that disturbs no one.
            let attended =
                worker.waiters().any_blocked() || !worker.was_last_taken_here() && polled();
            (!attended).then(|| task(key))
        });
        parked.chain(unattended).cloned().collect()
    }

    /// Adds what a sleeper must watch in order to move the domain, but for the tasks that are its `own`.
    ///
    /// While other threads use their endpoints, it sleeps for [`GRACE`] and then looks whether they
    /// still do. If they all sleep too, it waits to be woken instead, if it `may_be_woken`:
    /// a caller allows that once in `GRACE`, or every return of a sleeper would wake all the others.
    /// Returns whether it has to look again.
    pub(super) fn watch(
        &self,
        sleep: &mut SleepSet,
        (wake, may_be_woken): (&WakeFd, bool),
        own: impl Fn(EndpointId) -> bool,
    ) -> bool {
        let state = lock(&self.state);
        self.waiters.add(wake);
        let mut others =
            state.awake.keys().map(|key| &state.tasks[key].task).filter(|it| !own(it.id));
        let polled = others.any(|task| !may_be_woken || !task.worker.waiters().any_blocked());
        if polled {
            self.waiters.remove(wake);
            sleep.at_most(Some(GRACE));
        }
        // A task that is still due after the sleeper's sweep has its worker locked by another thread.
        let until = |&(timer, _): &(Instant, _)| timer.checked_duration_since(Instant::now());
        sleep.at_most(state.timers.first().map(|first| until(first).unwrap_or(RETRY)));
        let any_parked = state.awake.len() < state.tasks.len();
        sleep
            .fds
            .extend(state.epoll.as_ref().filter(|_| any_parked).map(|it| (it.as_raw_fd(), false)));
        polled
    }

    /// The tasks that were added after `seen`, which then moves past them.
    pub(super) fn added_since(&self, seen: &mut TaskKey) -> Vec<(TaskKey, Arc<Task<W>>)> {
        let state = lock(&self.state);
        let later = TaskKey(std::mem::replace(seen, state.last_key).0 + 1)..;
        state.tasks.range(later).map(|(&key, entry)| (key, entry.task.clone())).collect()
    }

    /// Opens the descriptor that parking needs, so that it cannot fail for want of one.
    pub(super) fn reserve_epoll(&self) -> io::Result<()> {
        lock(&self.state).epoll().map(drop)
    }

    /// Shows `nest` the set of the parked tasks' descriptors.
    pub(super) fn lend_epoll(
        &self,
        nest: impl FnOnce(BorrowedFd<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut state = lock(&self.state);
        state.nested = true;
        nest(state.epoll()?.as_fd())
    }

    pub(super) fn take_wake_fd(&self) -> io::Result<WakeFd> {
        lock(&self.spare).pop().map_or_else(WakeFd::new, Ok)
    }

    pub(super) fn put_wake_fd(&self, fd: WakeFd) {
        lock(&self.spare).push(fd);
    }
}

impl<W> State<W> {
    fn epoll(&mut self) -> io::Result<&OwnedFd> {
        let epoll = self
            .epoll
            .take()
            .map_or_else(|| epoll::create(epoll::CreateFlags::CLOEXEC).map(above_stdio), Ok)?;
        Ok(self.epoll.insert(epoll))
    }

    /// A descriptor that the task had before leaves the set when it is closed.
    fn watch_once(&mut self, key: TaskKey, fd: BorrowedFd<'_>, room: bool) -> io::Result<()> {
        let mut events = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
        events.set(epoll::EventFlags::OUT, room);
        let (data, known) = (key.into(), self.tasks[&key].in_epoll);
        let epoll = self.epoll()?;
        match if known { epoll::modify(epoll, fd, data, events) } else { Err(Errno::NOENT) } {
            Err(Errno::NOENT) => epoll::add(epoll, fd, data, events)?,
            modified => modified?,
        }
        self.tasks.entry(key).and_modify(|entry| entry.in_epoll = true);
        Ok(())
    }

    /// Returns whether the timer is now the earliest.
    fn set_timer(&mut self, key: TaskKey, timer: Option<Instant>) -> bool {
        let Some(entry) = self.tasks.get_mut(&key) else { return false };
        if let Some(old) = std::mem::replace(&mut entry.timer, timer) {
            self.timers.remove(&(old, key));
        }
        self.timers.extend(timer.map(|timer| (timer, key)));
        self.timers.first().is_some_and(|&(_, first)| first == key)
    }

    /// Makes the parked tasks with events due. Returns whether the earliest timer has changed.
    fn collect_events(&mut self, now: Instant) -> bool {
        let (mut events, mut earliest) = ([MaybeUninit::uninit(); 64], false);
        while let Some(epoll) = &self.epoll
            && let Ok((events, rest)) = epoll::wait(epoll, &mut events, Some(&Timespec::default()))
        {
            for key in events.iter().map(|event| TaskKey::from(event.data)) {
                earliest |= !self.awake.contains_key(&key) && self.set_timer(key, Some(now));
            }
            if !rest.is_empty() {
                break;
            }
        }
        earliest
    }
}
