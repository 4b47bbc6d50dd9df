//! Messages between two processes.

use anyhow::Result;
use weft_client::sys::{FI_ATOMIC, FI_HMEM, FI_RMA};

use super::{run_pattern, time_pattern};
use crate::Options;
use crate::benchmark::Trial;
use crate::protocol::{Access, Buffers, Pattern, Setup, window};
use crate::provider::Provider;
use crate::report::{Metric, Scale, Unit};
use crate::workers::Workers;

fn time(options: &Options, provider: &Provider, pattern: Pattern) -> Result<f64> {
    let mut workers = Workers::new(options, provider).start(1)?;
    let seconds = time_pattern(options, &mut workers, pattern)?;
    workers.finish().map(|()| seconds)
}

pub(crate) fn latency(options: &Options, size: usize) -> Trial<'_> {
    let metric = Metric::new("one way", Unit::Microseconds);
    Trial::new(Scale::Bytes(size), [metric], move |provider| {
        Ok(vec![time(options, provider, Pattern::PingPong { size })? / 2.0])
    })
}

pub(crate) fn on_gpu(options: &Options, size: usize) -> Trial<'_> {
    Trial::new(Scale::Bytes(size), [Metric::new("one way", Unit::Microseconds)], move |provider| {
        let setup = Setup { caps: FI_HMEM, ..Setup::PLAIN };
        let mut workers = Workers::new(options, provider).with(setup).start(1)?;
        let seconds = time_pattern(options, &mut workers, Pattern::OnGpu { size })?;
        workers.finish().map(|()| vec![seconds / 2.0])
    })
    // Each run makes two CUDA contexts.
    .max_rounds(3)
}

pub(crate) fn rate(options: &Options, size: usize) -> Trial<'_> {
    let pattern = Pattern::Stream { size, buffers: Buffers::Reused, duplex: false };
    let metric = Metric::new("rate", Unit::MillionsPerSecond);
    Trial::new(Scale::Bytes(size), [metric], move |provider| {
        Ok(vec![window(size) as f64 / time(options, provider, pattern)?])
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
    Trial::new(Scale::Bytes(size), [metric], move |provider| {
        let pattern = Pattern::Stream { size, buffers, duplex };
        Ok(vec![bytes as f64 / time(options, provider, pattern)?])
    })
}

pub(crate) fn overlap(options: &Options, size: usize) -> Trial<'_> {
    let metric = Metric::new("until received", Unit::Microseconds);
    Trial::new(Scale::Bytes(size), [metric], move |provider| {
        Ok(vec![time_beside_computation(options, provider, Pattern::Overlap { size, count: 1 })?])
    })
}

/// Short messages, which a provider may hold back to send them together.
pub(crate) fn last_burst(options: &Options) -> Trial<'_> {
    let metric = Metric::new("until 16 of 8 B are received", Unit::Microseconds).with_worst();
    Trial::new(None, [metric], move |provider| {
        Ok(vec![time_beside_computation(
            options,
            provider,
            Pattern::Overlap { size: 8, count: 16 },
        )?])
    })
}

pub(crate) fn computing_target(options: &Options) -> Trial<'_> {
    let metric = Metric::new("read of a computing target", Unit::Microseconds);
    Trial::new(Scale::Bytes(8), [metric], move |provider| {
        Ok(vec![time_beside_computation(options, provider, Pattern::ComputingTarget)?])
    })
}

fn time_beside_computation(
    options: &Options,
    provider: &Provider,
    pattern: Pattern,
) -> Result<f64> {
    // The computation, which is not counted, sets the length of the run.
    const ITERATIONS: u64 = 16;
    let caps = if pattern == Pattern::ComputingTarget { FI_RMA } else { 0 };
    let mut workers =
        Workers::new(options, provider).with(Setup { caps, ..Setup::PLAIN }).start(1)?;
    run_pattern(&mut workers, pattern, 2)?;
    let seconds = run_pattern(&mut workers, pattern, ITERATIONS)?;
    workers.finish().map(|()| seconds / ITERATIONS as f64)
}

pub(crate) fn remote(options: &Options, access: Access) -> Trial<'_> {
    let (name, caps) = match access {
        Access::Write => ("write", FI_RMA),
        Access::Read => ("read", FI_RMA),
        Access::FetchAdd => ("fetch and add", FI_ATOMIC),
    };
    Trial::new(Scale::Bytes(8), [Metric::new(name, Unit::Microseconds)], move |provider| {
        let mut workers =
            Workers::new(options, provider).with(Setup { caps, ..Setup::PLAIN }).start(1)?;
        let seconds = time_pattern(options, &mut workers, Pattern::Remote(access))?;
        workers.finish().map(|()| vec![seconds])
    })
}
