//! The trials: what a contestant does in a turn, and what the figures mean.

pub(crate) mod limits;
pub(crate) mod mpi;
pub(crate) mod scaling;
pub(crate) mod teardown;
pub(crate) mod transfer;

use anyhow::Result;

use crate::Options;
use crate::crew::Crew;
use crate::protocol::{Pattern, Request};

/// Seconds an iteration, in a run of about a turn's length. `run` does a number of iterations and
/// gives their seconds; shorter runs warm up, and find the number.
fn time_iteration(options: &Options, mut run: impl FnMut(u64) -> Result<f64>) -> Result<f64> {
    // The first pays for page faults.
    run(1)?;
    let turn = options.time.as_secs_f64();
    let mut count = 1;
    let count = loop {
        if let Some(fixed) = options.iterations {
            break fixed.get();
        }
        let seconds = run(count)?;
        if seconds >= turn / 8.0 {
            break (count as f64 * turn / seconds).ceil() as u64;
        }
        count *= 4;
    };
    Ok(run(count)? / count as f64)
}

/// Seconds for iterations of a pattern between ranks 0 and 1.
fn play(crew: &mut Crew, pattern: Pattern, iterations: u64) -> Result<f64> {
    crew.tell(1..2, &Request::Play { pattern, iterations, leads: false })?;
    crew.tell(0..1, &Request::Play { pattern, iterations, leads: true })?;
    Ok(crew.replies(0..2)?[0])
}

fn time_pattern(options: &Options, crew: &mut Crew, pattern: Pattern) -> Result<f64> {
    time_iteration(options, |iterations| play(crew, pattern, iterations))
}
