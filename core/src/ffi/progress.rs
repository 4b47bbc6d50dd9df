//! `FI_PROGRESS_AUTO`: a thread that makes a domain's progress, and sleeps when there is none to make.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{io, ptr};

use crate::monitor::Monitor;
use crate::state::State;
use crate::wait::{Signal, wait};
use crate::{Errno, Provider};

pub(super) struct ProgressThread {
    handle: JoinHandle<()>,
    stop: Arc<Signal>,
}

impl ProgressThread {
    pub(super) fn start<P: Provider>(domain: &'static Monitor<State<P>>) -> io::Result<Self> {
        let stop = Arc::new(Signal::default());
        let signal = stop.clone();
        let run = move || {
            let ended = wait(domain, &signal, None, &|_| Err(Errno::AGAIN));
            if let Some(error) = ended.err().filter(|error| error.errno() != Errno::AGAIN) {
                tracing::error!("automatic progress has stopped: {error}");
            }
        };
        let builder = thread::Builder::new().name(format!("{}-progress", P::NAME));
        let handle = without_signals(|| builder.spawn(run))?;
        Ok(Self { handle, stop })
    }

    pub(super) fn join<P: Provider>(self, domain: &Monitor<State<P>>) {
        self.stop.raise(domain);
        // The panic hook has reported a panic.
        let _ = self.handle.join();
    }
}

/// A thread inherits the mask, and so the program's handlers never run on ours.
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
