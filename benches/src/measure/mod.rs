//! The trials: what a provider does in a run, and what the figures mean.

pub(crate) mod growth;
pub(crate) mod instructions;
pub(crate) mod limits;
pub(crate) mod mpi;
pub(crate) mod rpc;
pub(crate) mod scaling;
pub(crate) mod teardown;
pub(crate) mod threads;
pub(crate) mod transfer;

use anyhow::Result;

use crate::Options;
use crate::protocol::{Pattern, Request};
use crate::workers::Workers;

/// The seconds of one iteration, in a run of about `--time`. `run` does a number of iterations and
/// gives their seconds. Shorter runs come first, to warm up and to find that number.
fn time_iteration(options: &Options, mut run: impl FnMut(u64) -> Result<f64>) -> Result<f64> {
    // The first pays for page faults.
    run(1)?;
    if let Some(count) = options.iterations {
        return Ok(run(count.get())? / count.get() as f64);
    }
    let length = options.time.as_secs_f64();
    let (mut count, mut is_estimate) = (1, false);
    loop {
        let seconds = run(count)?;
        // An estimate from a disturbed run is too low, and is made again.
        if is_estimate && seconds >= length / 2.0 {
            return Ok(seconds / count as f64);
        }
        is_estimate = seconds >= length / 8.0;
        count =
            if is_estimate { (count as f64 * length / seconds).ceil() as u64 } else { count * 4 };
    }
}

/// Seconds for iterations of a pattern between ranks 0 and 1.
fn run_pattern(workers: &mut Workers, pattern: Pattern, iterations: u64) -> Result<f64> {
    workers.tell(1..2, &Request::Run { pattern, iterations, measures: false })?;
    workers.tell(0..1, &Request::Run { pattern, iterations, measures: true })?;
    Ok(workers.replies(0..2)?[0])
}

fn time_pattern(options: &Options, workers: &mut Workers, pattern: Pattern) -> Result<f64> {
    time_iteration(options, |iterations| run_pattern(workers, pattern, iterations))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn a_disturbed_warm_up_does_not_shorten_the_run() {
        let options = Options::parse_from(["weft-bench", "--time", "100"]);
        let mut counts = Vec::new();
        let figure = time_iteration(&options, |count| {
            counts.push(count);
            Ok(count as f64 / 1e6 + if count == 4 { 0.05 } else { 0.0 })
        });
        assert!((figure.unwrap() - 1e-6).abs() < 1e-12);
        assert!(matches!(counts.last(), Some(100_000..=100_001)), "{counts:?}");
    }
}
