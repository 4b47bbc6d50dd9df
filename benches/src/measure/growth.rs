//! Jobs at two sizes. Ten times the job should take about ten times as long, and not a hundred.

use anyhow::Result;
use weft_client::sys::FI_TRIGGER;

use crate::Options;
use crate::benchmark::Trial;
use crate::protocol::{Job, Request, Setup};
use crate::provider::Provider;
use crate::report::{Metric, Unit};
use crate::workers::Workers;

pub(crate) fn all(options: &Options) -> Vec<Trial<'_>> {
    let alone = |name, job, caps| {
        trial(name, 20_000, move |provider, count| {
            let workers = Workers::new(options, provider).with(Setup { caps, ..Setup::PLAIN });
            Ok(workers.start(0)?.finish_with(&Request::Time { job, count })?[0])
        })
    };
    vec![
        trial("dying peers, 100 receives each", 1000, |provider, peers| {
            deaths(options, provider, peers)
        }),
        alone("triggers", Job::Triggers, FI_TRIGGER),
        alone("shared receives", Job::SharedReceives, 0),
        alone("cancels", Job::Cancels, 0),
    ]
}

/// `time` gives the seconds of a job, which is run at a tenth of `size` and at `size`.
fn trial<'a>(
    name: &str,
    size: usize,
    time: impl Fn(&Provider, usize) -> Result<f64> + 'a,
) -> Trial<'a> {
    let metrics = [
        Metric::new(format!("{size} {name}"), Unit::Milliseconds),
        Metric::new(format!("{name}, over a tenth as many"), Unit::Times),
    ];
    Trial::new(None, metrics, move |provider| {
        let (small, large) = (time(provider, size / 10)?, time(provider, size)?);
        Ok(vec![large, large / small])
    })
    .max_rounds(5)
}

/// The peers are endpoints of rank 1, so that they all die at once.
fn deaths(options: &Options, provider: &Provider, peers: usize) -> Result<f64> {
    let mut workers = Workers::new(options, provider).start(1)?;
    workers.tell(0..1, &Request::AwaitRegistered { peers, receives: 100 })?;
    workers.tell(1..2, &Request::Register { count: peers })?;
    workers.replies(0..2)?;
    workers.kill(1..2)?;
    Ok(workers.finish_with(&Request::AwaitFailures)?[0])
}
