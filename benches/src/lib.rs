//! Benchmarks of libfabric providers, side by side.
//!
//! A machine's speed drifts, so a figure means little alone. The providers alternate in short runs,
//! each in fresh, pinned processes, and the result is the median of the rounds' ratios.
//!
//! The driver never opens a provider. It starts workers, which are this program again, and directs
//! them over their standard input and output.

mod benchmark;
mod callgrind;
mod cpu;
mod measure;
mod options;
mod plan;
mod procfs;
mod protocol;
mod provider;
mod report;
mod stats;
mod strace;
mod tools;
mod worker;
mod workers;

use std::io::{Write, stdout};

use anyhow::{Result, anyhow, bail, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use options::Options;

use benchmark::Progress;
use report::Report;

/// Does what the command line asks.
///
/// Workers are started with this process's own arguments, so a program that wraps this function
/// must reach it again when it is given them.
pub fn run(options: &Options) -> Result<()> {
    if std::env::var_os(workers::WORKER_VARIABLE).is_some() {
        return worker::serve();
    }
    if let Ok(carrier) = std::env::var(measure::rpc::SERVER_VARIABLE) {
        return measure::rpc::serve(&carrier);
    }

    let local = options.measurements.iter().find(|measurement| !measurement.works_between_hosts());
    if let Some(&measurement) = local.filter(|_| options.remote.is_some()) {
        bail!(
            "{} cannot be measured between hosts: leave out --remote",
            options::name(measurement)
        );
    }

    // A thousand peers need more descriptors than the usual soft limit.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;

    let benchmarks = plan::benchmarks(options);
    ensure!(!benchmarks.is_empty(), "that is measured only on shared memory: add shm to --links");
    let mut progress =
        Progress::new(benchmarks.iter().map(|benchmark| benchmark.trials.len()).sum());
    let mut report = Report::new(options.rounds.get());
    if !options.json {
        writeln!(stdout(), "{}", report.heading())?;
    }
    for benchmark in &benchmarks {
        let table = benchmark.run(options.rounds.get(), &mut progress);
        if !options.json {
            writeln!(stdout(), "{table}")?;
        }
        report.tables.push(table);
        if let Some(directory) = &options.out {
            report.write(directory)?;
        }
        if let Some(page) = &options.page {
            report.fill_page(page, options.machine.as_deref())?;
        }
    }
    if options.json {
        writeln!(stdout(), "{}", report.json())?;
    }
    report.unmeasured_subject().map_or(Ok(()), |reason| Err(anyhow!(reason)))
}
