//! Messages between two processes.

use anyhow::Result;

use super::{play, time_pattern};
use crate::Options;
use crate::contest::Trial;
use crate::contestant::Contestant;
use crate::crew::Crew;
use crate::protocol::{Access, Buffers, Pattern, window};
use crate::report::{Metric, Scale, Unit};

fn time(options: &Options, contestant: &Contestant, pattern: Pattern) -> Result<f64> {
    let mut crew = Crew::new(options, contestant).start(1)?;
    let seconds = time_pattern(options, &mut crew, pattern)?;
    crew.finish().map(|()| seconds)
}

pub(crate) fn latency(options: &Options, size: usize) -> Trial<'_> {
    let metric = Metric::new("one way", Unit::Microseconds);
    Trial::new(Scale::Bytes(size), [metric], move |contestant| {
        Ok(vec![time(options, contestant, Pattern::PingPong { size })? / 2.0])
    })
}

pub(crate) fn rate(options: &Options, size: usize) -> Trial<'_> {
    let pattern = Pattern::Stream { size, buffers: Buffers::Reused, duplex: false };
    let metric = Metric::new("rate", Unit::MillionsPerSecond);
    Trial::new(Scale::Bytes(size), [metric], move |contestant| {
        Ok(vec![window(size) as f64 / time(options, contestant, pattern)?])
    })
}

pub(crate) fn bandwidth(
    options: &Options,
    size: usize,
    buffers: Buffers,
    duplex: bool,
) -> Trial<'_> {
    let bytes = size * window(size) * if duplex { 2 } else { 1 };
    let metric = Metric::new("bandwidth", Unit::GigabytesPerSecond);
    Trial::new(Scale::Bytes(size), [metric], move |contestant| {
        let pattern = Pattern::Stream { size, buffers, duplex };
        Ok(vec![bytes as f64 / time(options, contestant, pattern)?])
    })
}

pub(crate) fn overlap(options: &Options, size: usize) -> Trial<'_> {
    let metric = Metric::new("until received", Unit::Microseconds);
    Trial::new(Scale::Bytes(size), [metric], move |contestant| {
        Ok(vec![unattended(options, contestant, Pattern::Overlap { size, count: 1 })?])
    })
}

/// Short messages, which a provider may hold back to send them together.
pub(crate) fn last_burst(options: &Options) -> Trial<'_> {
    let metric = Metric::new("until 16 of 8 B are received", Unit::Microseconds).with_worst();
    Trial::new(None, [metric], move |contestant| {
        Ok(vec![unattended(options, contestant, Pattern::Overlap { size: 8, count: 16 })?])
    })
}

fn unattended(options: &Options, contestant: &Contestant, pattern: Pattern) -> Result<f64> {
    // The computation, which is not counted, sets the length of the turn.
    const ITERATIONS: u64 = 16;
    let mut crew = Crew::new(options, contestant).start(1)?;
    play(&mut crew, pattern, 2)?;
    let seconds = play(&mut crew, pattern, ITERATIONS)?;
    crew.finish().map(|()| seconds / ITERATIONS as f64)
}

pub(crate) fn remote(options: &Options, access: Access) -> Trial<'_> {
    let name = match access {
        Access::Write => "write",
        Access::Read => "read",
        Access::FetchAdd => "fetch and add",
    };
    Trial::new(Scale::Bytes(8), [Metric::new(name, Unit::Microseconds)], move |contestant| {
        let mut crew = Crew::new(options, contestant).allowing(access).start(1)?;
        let seconds = time_pattern(options, &mut crew, Pattern::Remote(access))?;
        crew.finish().map(|()| vec![seconds])
    })
}
