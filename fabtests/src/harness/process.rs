//! Child processes that run a closure.
//!
//! They are forked and not executed anew: loading libfabric can take a fifth of a second, and some
//! cases need ten thousand processes.

#![allow(unsafe_code)]

use std::ops::Deref;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};

use super::pipe::readable;
use super::wait::case_limit;
use super::{Pipe, sandbox};

/// A child, and the pipe to it. It dies with its parent, or when this is dropped.
pub(crate) struct Child {
    pid: Pid,
    pipe: Pipe,
    status: Option<ExitStatus>,
}

impl Child {
    /// Starts a child that, like a new program, has none of this process's descriptors.
    /// `body` must not use an object that the parent opened.
    pub(crate) fn spawn(body: impl FnOnce(Pipe)) -> Self {
        let child = Self::fork(|parent| {
            let kept = parent.as_raw_fd() as u32;
            for (first, last) in [(3, kept - 1), (kept + 1, u32::MAX)] {
                // SAFETY: their owners are the parent's objects, which a child never uses or drops.
                let closed = first > last || unsafe { libc::close_range(first, last, 0) } == 0;
                assert!(closed, "close_range: {}", std::io::Error::last_os_error());
            }
            parent.send(&[]);
            body(parent);
        });
        // Until then, the child would keep alive any socket that this process closed.
        child.recv();
        child
    }

    /// Starts a child by a plain `fork`. The caller has one thread.
    pub(crate) fn fork(body: impl FnOnce(Pipe)) -> Self {
        let (ours, theirs) = Pipe::pair();
        // SAFETY: with one thread, no lock is held. The child never returns into the parent's frames.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "fork: {}", std::io::Error::last_os_error());
        if let Some(pid) = Pid::from_raw(pid) {
            return Self { pid, pipe: ours, status: None };
        }
        drop(ours);
        sandbox::die_with_parent(true);
        let failed = catch_unwind(AssertUnwindSafe(|| body(theirs))).is_err();
        // SAFETY: ends the process, without the exit handlers that are the parent's to run.
        unsafe { libc::_exit(failed.into()) }
    }

    pub(crate) fn pid(&self) -> Pid {
        self.pid
    }

    /// Waits for the child to exit, which it must do with success.
    #[track_caller]
    pub(crate) fn join(mut self) {
        let status = self.wait();
        assert!(status.success(), "process {} ended with {status}", self.pid);
    }

    /// Kills the child, which must not have failed by itself, and waits until it is gone.
    #[track_caller]
    pub(crate) fn kill(mut self) {
        self.signal(Signal::KILL);
        let status = self.wait();
        let expected = status.success() || status.signal() == Some(libc::SIGKILL);
        assert!(expected, "process {} ended with {status}", self.pid);
    }

    /// Stops the child, and waits until it has stopped.
    pub(crate) fn stop(&self) {
        self.signal(Signal::STOP);
        let (_, status) = process::waitpid(Some(self.pid), WaitOptions::UNTRACED).unwrap().unwrap();
        assert!(status.stopped(), "process {} ended: {status:?}", self.pid);
    }

    pub(crate) fn resume(&self) {
        self.signal(Signal::CONT);
    }

    /// Waits for the child to end, in any way.
    #[track_caller]
    pub(crate) fn wait(&mut self) -> ExitStatus {
        assert!(self.ends_within(case_limit()), "process {} does not end", self.pid);
        *self.status.get_or_insert_with(|| {
            let (_, status) =
                process::waitpid(Some(self.pid), WaitOptions::empty()).unwrap().unwrap();
            ExitStatus::from_raw(status.as_raw())
        })
    }

    /// Whether the child ends within `limit`. It is not reaped.
    pub(crate) fn ends_within(&self, limit: Duration) -> bool {
        self.status.is_some()
            || self.watch().map_or_else(|| self.polled(limit), |fd| readable(&fd, limit))
    }

    fn watch(&self) -> Option<OwnedFd> {
        process::pidfd_open(self.pid, PidfdFlags::empty()).ok()
    }

    /// [`Self::ends_within`] where there is no pidfd, as under valgrind.
    fn polled(&self, limit: Duration) -> bool {
        use process::{WaitId, WaitIdOptions as Options};
        let step = Duration::from_millis(1);
        (0..=limit.as_millis()).any(|_| {
            std::thread::sleep(step);
            let options = Options::EXITED | Options::NOHANG | Options::NOWAIT;
            process::waitid(WaitId::Pid(self.pid), options).unwrap().is_some()
        })
    }

    fn signal(&self, signal: Signal) {
        assert!(self.status.is_none(), "the child is reaped, and its number no longer ours");
        process::kill_process(self.pid, signal).expect("signalling a child");
    }
}

impl Deref for Child {
    type Target = Pipe;

    fn deref(&self) -> &Pipe {
        &self.pipe
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.status.is_none() {
            self.signal(Signal::KILL);
            self.wait();
        }
    }
}
