//! The system calls that a worker makes between two marks, in all its threads and children.

use std::ffi::OsString;
use std::fs;
use std::process::{Command, Stdio};

use anyhow::{Result, bail, ensure};
use tempfile::NamedTempFile;

use crate::provider::Missing;

const MARK: &str = "/proc/self/weft-bench-mark";

/// Makes one system call that stands out in a trace.
pub(crate) fn mark() {
    let _ = fs::read_link(MARK);
}

pub(crate) struct Trace(NamedTempFile);

impl Trace {
    /// Gives `Missing` where there is no strace, or it may not trace.
    pub(crate) fn new() -> Result<Self> {
        let trace = Self(NamedTempFile::new()?);
        let [strace, arguments @ ..] = trace.command();
        let trial = Command::new(strace).args(arguments).arg("true").stderr(Stdio::null()).status();
        ensure!(
            trial.is_ok_and(|status| status.success()),
            Missing("strace is not installed, or may not trace here".into())
        );
        Ok(trace)
    }

    /// The words to put before the worker's.
    pub(crate) fn command(&self) -> [OsString; 3] {
        ["strace".into(), "-fo".into(), self.0.path().into()]
    }

    /// The names of the calls, once the worker has exited.
    pub(crate) fn calls(&self) -> Result<Vec<String>> {
        marked_calls(&fs::read_to_string(&self.0)?)
    }
}

/// A call's line is `PID NAME(...`. Others tell of a signal, an exit or the rest of a call.
fn marked_calls(trace: &str) -> Result<Vec<String>> {
    let [_, marked, _] = trace.split(MARK).collect::<Vec<_>>()[..] else {
        bail!("the trace does not have two marks");
    };
    // The first and the last line are the marks' own.
    let lines = marked.rsplit_once('\n').unwrap_or_default().0.lines().skip(1);
    let names = lines.filter_map(|line| Some(line.split_whitespace().nth(1)?.split_once('(')?.0));
    Ok(names.map(Into::into).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_call_between_the_marks_counts_once() {
        let mark = format!("7  readlink(\"{MARK}\", 0x10, 256) = -1 ENOENT (No such file)\n");
        let calls = "\
7  brk(0x5000) = 0x5000
8  futex(0x20, FUTEX_WAIT, 0, NULL <unfinished ...>
7  --- SIGCHLD {si_signo=SIGCHLD} ---
8  <... futex resumed>) = -1 EAGAIN (Try again)
8  +++ exited with 0 +++
";
        let trace = format!("{calls}{mark}{calls}{mark}{calls}");
        assert_eq!(marked_calls(&trace).unwrap(), ["brk", "futex"]);
        assert!(marked_calls(&mark.repeat(2)).unwrap().is_empty());
        assert!(marked_calls(&format!("{mark}{calls}")).is_err());
    }
}
