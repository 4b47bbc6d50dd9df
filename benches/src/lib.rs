//! Benchmarks of libfabric providers, side by side.
//!
//! A machine's speed drifts, so a figure means little alone. Contestants take turns at short runs,
//! each in fresh, pinned processes, and the result is the median of the rounds' ratios.
//!
//! The driver never opens a provider. It starts workers, which are this program again, and directs
//! them over their standard input and output.

mod contest;
mod contestant;
mod cpu;
mod crew;
mod measure;
mod options;
mod plan;
mod procfs;
mod protocol;
mod report;
mod stats;
mod strace;
mod worker;

use std::io::{Write, stdout};

use anyhow::{Result, bail, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use options::Options;

use contest::Progress;
use report::Report;

/// Does what the command line asks.
///
/// Workers are started with this process's own arguments, so a program that wraps this function
/// must reach it again when it is given them.
pub fn run(options: &Options) -> Result<()> {
    if std::env::var_os(crew::WORKER_VARIABLE).is_some() {
        return worker::serve();
    }

    let local = options.measurements.iter().find(|measurement| !measurement.travels());
    if let Some(&measurement) = local.filter(|_| options.remote.is_some()) {
        bail!(
            "{} cannot be measured between hosts: leave out --remote",
            options::name(measurement)
        );
    }

    // A thousand peers need more descriptors than the usual soft limit.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;

    let contests = plan::contests(options);
    let mut progress = Progress::new(contests.iter().map(|contest| contest.trials.len()).sum());
    let mut report = Report::new(options.rounds.get());
    if !options.json {
        writeln!(stdout(), "{}", report.heading())?;
    }
    for contest in &contests {
        let table = contest.hold(options.rounds.get(), &mut progress);
        if !options.json {
            writeln!(stdout(), "{table}")?;
        }
        report.tables.push(table);
        if let Some(directory) = &options.out {
            report.write(directory)?;
        }
    }
    if options.json {
        writeln!(stdout(), "{}", report.json())?;
    }
    ensure!(!report.has_failed_subject(), "a measurement failed; the results say which, and why");
    Ok(())
}
