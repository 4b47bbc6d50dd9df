//! The start and the end of a domain's [standby thread](crate::Standby).

use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::{io, ptr};

use crate::sync::lock;
use crate::worker::domain::Workers;
use crate::worker::standby::Standby as Task;
use crate::{Domain as _, Errno, Provider, Result, Standby};

pub(super) struct StandbyThread<P: Provider>(Mutex<State<P>>);

enum State<P: Provider> {
    Off,
    AwaitsRegion,
    Running(JoinHandle<()>, Arc<Task<P>>),
}

impl<P: Provider> StandbyThread<P> {
    /// With `automatic`, the program has been promised the thread, so a failure is an error.
    pub(super) fn new(domain: &Workers<P>, automatic: bool) -> Result<Self> {
        let refused =
            |error| Errno::NOMEM.because(format_args!("cannot start the progress thread: {error}"));
        Ok(Self(Mutex::new(match domain.with_provider(|domain| domain.standby()) {
            _ if automatic => State::start(domain).map_err(refused)?,
            Standby::Always => State::try_start(domain),
            Standby::ForRemoteAccess => State::AwaitsRegion,
            Standby::Never => State::Off,
        })))
    }

    /// Notes that peers may now reach a region.
    pub(super) fn on_region(&self, domain: &Workers<P>) {
        let mut state = lock(&self.0);
        if matches!(*state, State::AwaitsRegion) {
            *state = State::try_start(domain);
        }
    }

    pub(super) fn join(&self) {
        if let State::Running(handle, task) = std::mem::replace(&mut *lock(&self.0), State::Off) {
            task.stop();
            // If the thread panicked, the panic hook has already reported that.
            let _ = handle.join();
        }
    }
}

impl<P: Provider> State<P> {
    fn start(domain: &Workers<P>) -> io::Result<Self> {
        let task = Arc::new(Task::new(domain)?);
        let theirs = task.clone();
        let run = move || {
            if let Err(error) = theirs.run() {
                tracing::error!("the standby thread has stopped, so progress is manual: {error}");
            }
        };
        let builder = thread::Builder::new().name(format!("{}-standby", P::NAME));
        Ok(Self::Running(without_signals(|| builder.spawn(run))?, task))
    }

    fn try_start(domain: &Workers<P>) -> Self {
        Self::start(domain).unwrap_or_else(|error| {
            tracing::error!(
                "cannot start the standby thread, so peers are served only while the program polls: {error}"
            );
            Self::Off
        })
    }
}

/// The program's signal handlers must not run on the standby thread. A thread inherits its signal
/// mask, so block all signals while spawning it.
fn without_signals<R>(spawn: impl FnOnce() -> R) -> R {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        spawned
    }
}
