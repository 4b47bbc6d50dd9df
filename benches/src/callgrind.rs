//! The instructions that a worker runs between two marks, outside this program's own code.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::provider::Missing;
use crate::tools;

const SLOW_CLOCK: &str = include_str!("../callgrind/slow_clock.c");

/// Makes callgrind write out and reset its counts. The mark is a function of libc that no provider
/// calls, since this program may have been stripped of its own symbols.
pub(crate) fn mark() {
    std::hint::black_box(std::os::unix::process::parent_id());
}

pub(crate) struct Profile(TempDir);

impl Profile {
    /// Gives `Missing` where there is no valgrind.
    pub(crate) fn new() -> Result<Self> {
        let is_installed = Command::new("valgrind").arg("--version").output().is_ok();
        ensure!(is_installed, Missing("valgrind is not installed".into()));
        let directory = TempDir::new()?;
        tools::compile_library(SLOW_CLOCK, &[], &directory.path().join("slow_clock.so"))?;
        Ok(Self(directory))
    }

    /// The words to put before the worker's.
    pub(crate) fn command(&self) -> Vec<OsString> {
        let assign = |name: &str, file| {
            OsString::from_iter([name.as_ref(), "=".as_ref(), self.0.path().join(file).as_os_str()])
        };
        let valgrind = "valgrind -q --tool=callgrind --dump-before=getppid --compress-strings=no";
        let mut words = vec!["env".into(), assign("LD_PRELOAD", "slow_clock.so")];
        words.extend(valgrind.split(' ').map(Into::into));
        words.push(assign("--callgrind-out-file", "part"));
        words
    }

    /// A count for each pair of marks, once the worker has exited.
    pub(crate) fn library_instructions(&self) -> Result<Vec<u64>> {
        let program = env::current_exe()?;
        // Part N ends at mark N, so the even parts lie within the pairs.
        let parts = (2..).step_by(2).map(|n| self.0.path().join(format!("part.{n}")));
        let count = |part| cost_outside(&program, &fs::read_to_string(part)?);
        parts.take_while(|part| part.exists()).map(count).collect()
    }
}

/// Sums the lines `POSITION COST` of every object (`ob=`) but `program`. The line after `calls=`
/// repeats the cost of the callee.
fn cost_outside(program: &Path, profile: &str) -> Result<u64> {
    let (mut lines, mut is_outside, mut sum) = (profile.lines(), false, 0);
    while let Some(line) = lines.next() {
        if let Some(object) = line.strip_prefix("ob=") {
            is_outside = Path::new(object) != program;
        } else if line.starts_with("calls=") {
            lines.next();
        } else if is_outside && line.starts_with(|c: char| c.is_ascii_digit() || "+-*".contains(c))
        {
            let cost = line.split(' ').nth(1).unwrap_or("0").parse::<u64>();
            sum += cost.with_context(|| format!("callgrind wrote '{line}'"))?;
        }
    }
    Ok(sum)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_program_is_left_out_and_a_callee_counts_once() {
        let profile = "\
events: Ir
summary: 1123

ob=/bin/bench
fn=main
3 1000
cob=/lib/provider.so
cfn=send
calls=1 7
* 123

ob=/lib/provider.so
fn=send
7 100
cob=/lib/libc.so
cfn=memcpy
calls=1 9
+1 3
-1 20

ob=/lib/libc.so
fn=memcpy
9 3
";
        assert_eq!(cost_outside(Path::new("/bin/bench"), profile).unwrap(), 123);
    }
}
