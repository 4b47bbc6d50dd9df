//! Blocking on a queue or a counter.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, epoll, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use crate::backoff;
use crate::monitor::{Bell, Monitor, Sleeper, new_bell};
use crate::state::State;
use crate::{Endpoint, Errno, Provider, Result, Wait};

/// How long to poll before sleeping: about what a sleep and its wake-up cost.
const SPIN: Duration = Duration::from_micros(50);

/// `fi_cq_signal`. It stands outside the domain's state, since another thread signals even a domain
/// that has no lock.
#[derive(Default)]
pub(crate) struct Signal {
    /// Counts signals, so that one ends every wait in progress.
    count: AtomicU64,
    /// The count that a wait last ended on, so that a signal that none has seen ends the next.
    seen: AtomicU64,
}

impl Signal {
    pub(crate) fn raise<T>(&self, monitor: &Monitor<T>) {
        self.count.fetch_add(1, SeqCst);
        monitor.wake();
    }

    /// Tells whether it was raised and no wait has ended on that.
    pub(crate) fn take_unseen(&self) -> bool {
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

    fn raised_since(&self, count: u64) -> bool {
        self.count.load(SeqCst) != count
    }
}

enum Step<'a, T> {
    Done(Result<usize>),
    /// Something happened, if not for this queue.
    Worked,
    Idle,
    Sleep(Sleeper<'a, T>, Option<Duration>),
}

/// Makes progress until `read` gives anything but [`Errno::AGAIN`], a signal comes, or time is up.
pub(crate) fn wait<P: Provider>(
    monitor: &Monitor<State<P>>,
    signal: &Signal,
    timeout: Option<Duration>,
    read: &dyn Fn(&mut State<P>) -> Result<usize, Errno>,
) -> Result<usize> {
    let signals = signal.seen.load(SeqCst);
    let mut idle_since = Instant::now();
    let deadline = timeout.map(|timeout| idle_since + timeout);
    let mut fds = Vec::new();
    let result = loop {
        let now = Instant::now();
        let step = monitor.enter_quietly(|state| {
            let worked = state.progress();
            match read(state) {
                Err(Errno::AGAIN) => {}
                result => return Step::Done(result.map_err(Into::into)),
            }
            if signal.take(signals) || deadline.is_some_and(|deadline| now >= deadline) {
                Step::Done(Err(Errno::AGAIN.into()))
            } else if worked {
                Step::Worked
            } else if now - idle_since < SPIN {
                Step::Idle
            } else {
                fds.clear();
                let left = deadline.map(|deadline| deadline - now);
                match arm(state, left, |fd| fds.push(fd.as_raw_fd())) {
                    Wait::Busy => Step::Idle,
                    Wait::Sleep(limit) => match monitor.sleeper() {
                        Ok(sleeper) => Step::Sleep(sleeper, limit),
                        Err(error) => Step::Done(Err(error)),
                    },
                }
            }
        });
        match step {
            Step::Done(result) => break result,
            Step::Worked => {
                idle_since = now;
                monitor.wake_any();
            }
            Step::Idle => backoff::spin(),
            // A signal from before the sleeper was announced has rung no bell.
            Step::Sleep(..) if signal.raised_since(signals) => {}
            Step::Sleep(sleeper, limit) => {
                if let Err(error) = sleeper.sleep(&fds, limit) {
                    break Err(error);
                }
            }
        }
    };
    // Progress may have disarmed the endpoints under other sleepers.
    monitor.wake_any();
    result
}

/// Arms every endpoint and shows `watch` its descriptor. Gives the strictest of their answers.
fn arm<P: Provider>(
    state: &mut State<P>,
    mut limit: Option<Duration>,
    mut watch: impl FnMut(BorrowedFd<'_>),
) -> Wait {
    for endpoint in state.enabled() {
        let Wait::Sleep(longest) = endpoint.arm() else { return Wait::Busy };
        limit = limit.into_iter().chain(longest).min();
        watch(endpoint.wait_fd());
    }
    Wait::Sleep(limit)
}

/// `FI_WAIT_FD`: one descriptor for all that a blocking read would sleep on.
pub(crate) struct WaitFd {
    epoll: OwnedFd,
    timer: OwnedFd,
    bell: Bell,
}

impl WaitFd {
    pub(crate) fn new() -> io::Result<Self> {
        let this = Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            timer: timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
            bell: new_bell()?,
        };
        this.watch(this.timer.as_fd())?;
        this.watch(this.bell.as_fd())?;
        Ok(this)
    }

    pub(crate) fn raw(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }

    /// A descriptor leaves the set when its endpoint closes it.
    fn watch(&self, fd: BorrowedFd<'_>) -> io::Result<()> {
        match epoll::add(&self.epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
            Err(rustix::io::Errno::EXIST) => Ok(()),
            result => Ok(result?),
        }
    }

    /// Sets the timer, which also makes it quiet.
    fn wake_after(&self, limit: Option<Duration>) -> io::Result<()> {
        // A time of zero stops it.
        let limit = limit.and_then(|limit| limit.max(Duration::from_nanos(1)).try_into().ok());
        let time =
            Itimerspec { it_interval: Default::default(), it_value: limit.unwrap_or_default() };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time)?;
        Ok(())
    }

    /// `fi_trywait`: after a success, the descriptor becomes readable when any of `domains` has more
    /// to do. It fails if there is something already, as `pending` tells.
    pub(crate) fn trywait<P: Provider>(
        &self,
        domains: &[&Monitor<State<P>>],
        pending: impl FnOnce(&Bell) -> bool,
    ) -> Result<()> {
        domains.iter().for_each(|domain| self.rest(domain));
        // It may have been rung by a domain that is no longer among them.
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        let limit = domains.iter().try_fold(None, |limit, domain| self.arm(domain, limit));
        let armed = limit.and_then(|limit| match pending(&self.bell) {
            true => Err(Errno::AGAIN.into()),
            false => Ok(self.wake_after(limit)?),
        });
        // Progress may have served other sleepers, or disarmed the endpoints under them.
        armed.inspect_err(|_| {
            for domain in domains {
                self.rest(domain);
                domain.wake_any();
            }
        })
    }

    fn arm<P: Provider>(
        &self,
        domain: &Monitor<State<P>>,
        limit: Option<Duration>,
    ) -> Result<Option<Duration>> {
        domain.enter_quietly(|state| {
            domain.listen(&self.bell);
            if state.progress() {
                return Err(Errno::AGAIN.into());
            }
            let mut watched = Ok(());
            let wait = arm(state, limit, |fd| {
                if watched.is_ok() {
                    watched = self.watch(fd);
                }
            });
            let Wait::Sleep(limit) = wait else { return Err(Errno::AGAIN.into()) };
            Ok(watched.map(|()| limit)?)
        })
    }

    /// Sleeps until the descriptor is readable, a signal is caught, or `limit` has passed.
    pub(crate) fn sleep(&self, limit: Option<Duration>) -> io::Result<()> {
        let limit = limit.and_then(|limit| limit.try_into().ok());
        match poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], limit.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Stops listening for the work of other threads.
    pub(crate) fn rest<T>(&self, monitor: &Monitor<T>) {
        monitor.silence(&self.bell);
    }

    /// Stops watching a domain altogether.
    pub(crate) fn forget<P: Provider>(&self, domain: &Monitor<State<P>>) {
        // An endpoint that was enabled since the last `trywait` is not in the set.
        domain.enter(|state| {
            state.enabled().for_each(|it| _ = epoll::delete(&self.epoll, it.wait_fd()))
        });
    }
}
