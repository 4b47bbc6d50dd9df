//! The instructions that a provider spends on a message of 8 bytes, at both ends together.

use anyhow::ensure;
use weft_client::sys::{FI_SOURCE, FI_THREAD_SAFE};

use crate::Options;
use crate::benchmark::Trial;
use crate::callgrind::Profile;
use crate::protocol::{Request, Setup};
use crate::report::{Metric, Unit};
use crate::workers::Workers;

const MESSAGES: usize = 6400;

pub(crate) fn all(options: &Options) -> Trial<'_> {
    let setups = [
        ("", Setup::PLAIN),
        (", FI_SOURCE", Setup { caps: FI_SOURCE, ..Setup::PLAIN }),
        (", FI_THREAD_SAFE", Setup { threading: FI_THREAD_SAFE, ..Setup::PLAIN }),
    ];
    let cases = [("in windows of 64", 64), ("alone", 1)].into_iter().flat_map(|(name, window)| {
        setups.map(|(suffix, setup)| {
            let metric = Metric::new(format!("{name}{suffix}"), Unit::Instructions);
            (metric, Request::Profile { setup, window, messages: MESSAGES })
        })
    });
    let (metrics, requests): (Vec<_>, Vec<_>) = cases.unzip();
    Trial::new(None, metrics, move |provider| {
        let profile = Profile::new()?;
        let mut workers = Workers::new(options, provider).under(profile.command()).start(0)?;
        requests.iter().try_for_each(|request| workers.ask(0..1, request).map(drop))?;
        workers.finish()?;
        let counts = profile.library_instructions()?;
        ensure!(counts.len() == requests.len(), "callgrind saw {} pairs of marks", counts.len());
        Ok(counts.into_iter().map(|count| count as f64 / MESSAGES as f64).collect())
    })
    .max_rounds(1)
}
