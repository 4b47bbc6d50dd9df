//! How the message rate of threads depends on their sharing a domain.

use std::ffi::c_uint;

use anyhow::Result;
use weft_client::sys::{FI_THREAD_COMPLETION, FI_THREAD_DOMAIN, FI_THREAD_SAFE};

use super::time_iteration;
use crate::benchmark::Trial;
use crate::protocol::{Request, window};
use crate::report::{Metric, Scale, Unit};
use crate::workers::Workers;
use crate::{Options, cpu};

/// Two threads, twice as many, and so on up to one on each processor.
pub(crate) fn all(options: &Options) -> Vec<Trial<'_>> {
    let most = cpu::count();
    let counts = std::iter::successors(Some(2), |&n| (n < most).then(|| (2 * n).min(most)));
    counts.map(|threads| trial(options, threads)).collect()
}

fn trial(options: &Options, threads: usize) -> Trial<'_> {
    let metrics = [
        Metric::new("a domain each", Unit::MillionsPerSecond),
        Metric::new("one domain, FI_THREAD_COMPLETION", Unit::MillionsPerSecond),
        Metric::new("one domain, FI_THREAD_SAFE", Unit::MillionsPerSecond),
        Metric::new("FI_THREAD_COMPLETION over a domain each", Unit::Speedup),
        Metric::new("FI_THREAD_SAFE over a domain each", Unit::Speedup),
    ];
    Trial::new(Scale::Threads(threads), metrics, move |provider| {
        let cpus = &cpu::allowed()?[..threads];
        let mut workers = Workers::new(options, provider).start(0)?;
        let mut rate = |threading: c_uint, shared| -> Result<f64> {
            let seconds = time_iteration(options, |windows| {
                let request = Request::Threads { cpus: cpus.to_vec(), threading, shared, windows };
                Ok(workers.ask(0..1, &request)?[0])
            })?;
            Ok((threads * window(8)) as f64 / seconds)
        };
        let apart = rate(FI_THREAD_DOMAIN, false)?;
        let (completion, safe) = (rate(FI_THREAD_COMPLETION, true)?, rate(FI_THREAD_SAFE, true)?);
        workers.finish().map(|()| vec![apart, completion, safe, completion / apart, safe / apart])
    })
}
