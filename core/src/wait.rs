//! Blocking on a completion queue or a counter.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::monitor::{Monitor, Sleeper};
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
            if signal.raised_since(signals) {
                signal.seen.store(signal.count.load(SeqCst), SeqCst);
                Step::Done(Err(Errno::AGAIN.into()))
            } else if deadline.is_some_and(|deadline| now >= deadline) {
                Step::Done(Err(Errno::AGAIN.into()))
            } else if worked {
                Step::Worked
            } else if now - idle_since < SPIN {
                Step::Idle
            } else {
                arm(monitor, state, deadline.map(|deadline| deadline - now), &mut fds)
            }
        });
        match step {
            Step::Done(result) => break result,
            Step::Worked => {
                idle_since = now;
                monitor.wake_any();
            }
            Step::Idle => std::hint::spin_loop(),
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

fn arm<'a, P: Provider>(
    monitor: &'a Monitor<State<P>>,
    state: &mut State<P>,
    mut limit: Option<Duration>,
    fds: &mut Vec<RawFd>,
) -> Step<'a, State<P>> {
    fds.clear();
    for endpoint in state.enabled() {
        let Wait::Sleep(longest) = endpoint.arm() else { return Step::Idle };
        limit = limit.into_iter().chain(longest).min();
        fds.push(endpoint.wait_fd().as_raw_fd());
    }
    match monitor.sleeper() {
        Ok(sleeper) => Step::Sleep(sleeper, limit),
        Err(error) => Step::Done(Err(error)),
    }
}
