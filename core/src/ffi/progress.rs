//! `FI_PROGRESS_AUTO`: a thread that makes a domain's progress, and sleeps when there is none to make.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{io, ptr};

use crate::Provider;
use crate::worker::domain::{AutoProgress, Workers};

pub(super) struct ProgressThread<P: Provider> {
    handle: JoinHandle<()>,
    progress: Arc<AutoProgress<P>>,
}

impl<P: Provider> ProgressThread<P> {
    pub(super) fn start(domain: &Workers<P>) -> io::Result<Self> {
        let progress = Arc::new(AutoProgress::new(domain));
        let theirs = progress.clone();
        let run = move || {
            if let Err(error) = theirs.run() {
                tracing::error!("automatic progress has stopped: {error}");
            }
        };
        let builder = thread::Builder::new().name(format!("{}-progress", P::NAME));
        let handle = without_signals(|| builder.spawn(run))?;
        Ok(Self { handle, progress })
    }

    pub(super) fn join(self) {
        self.progress.stop();
        // If the thread panicked, the panic hook has already reported that.
        let _ = self.handle.join();
    }
}

/// The program's signal handlers must not run on the progress thread. A thread inherits its signal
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
