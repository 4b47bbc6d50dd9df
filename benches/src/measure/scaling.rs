//! How cost grows with queues, peers and addresses, and what waiting costs.

use anyhow::{Result, ensure};

use super::time_pattern;
use crate::Options;
use crate::contest::Trial;
use crate::contestant::Missing;
use crate::crew::Crew;
use crate::protocol::{MATCH_BATCH, Pattern, Request};
use crate::report::{Metric, Scale, Unit};
use crate::strace::Trace;

const UNUSED: Request = Request::InsertUnused { count: 100_000 };

/// A time in an easy case, in a hard one, and their ratio.
fn growth_metrics(names: [String; 3]) -> [Metric; 3] {
    let [easy, hard, growth] = names;
    let time = |name| Metric::new(name, Unit::Microseconds);
    [time(easy), time(hard), Metric::new(growth, Unit::Times)]
}

/// The time includes the message's journey, and a sixteenth of a round trip.
pub(crate) fn matching(options: &Options, unexpected: bool) -> Trial<'_> {
    let what = if unexpected { "unexpected messages" } else { "posted receives" };
    let names = ["among 16", "among 10,000", "growth with"].map(|case| format!("{case} {what}"));
    Trial::new(None, growth_metrics(names), move |contestant| {
        let mut crew = Crew::new(options, contestant).start(1)?;
        let mut time = |depth| {
            let batch = time_pattern(options, &mut crew, Pattern::Match { depth, unexpected });
            batch.map(|seconds| seconds / MATCH_BATCH as f64)
        };
        let (shallow, deep) = (time(16)?, time(10_000)?);
        crew.finish().map(|()| vec![shallow, deep, deep / shallow])
    })
}

fn crowd_metrics() -> [Metric; 3] {
    growth_metrics(["8 B one way, without", "8 B one way, with", "growth with"].map(Into::into))
}

/// Both crews are ready before either runs, so that the two runs are close in time.
fn crowd_figures(options: &Options, mut crowd: Crew, mut pair: Crew) -> Result<Vec<f64>> {
    const PATTERN: Pattern = Pattern::PingPong { size: 8 };
    let alone = time_pattern(options, &mut pair, PATTERN)? / 2.0;
    pair.finish()?;
    let crowded = time_pattern(options, &mut crowd, PATTERN)? / 2.0;
    crowd.finish().map(|()| vec![alone, crowded, crowded / alone])
}

pub(crate) fn quiet(options: &Options, peers: usize) -> Trial<'_> {
    Trial::new(Scale::Peers(peers), crowd_metrics(), move |contestant| {
        let crew = |peers| Crew::new(options, contestant).start(peers);
        crowd_figures(options, crew(1 + peers)?, crew(1)?)
    })
}

/// Both sides have the idle peer. No other provider can be told to reach just one peer by TCP.
pub(crate) fn mixed(options: &Options) -> Trial<'_> {
    Trial::new(Scale::Peers(1), crowd_metrics(), |contestant| {
        ensure!(contestant.provider == "weft", Missing("only weft can mix its links".into()));
        let distant = contestant.clone().with("FI_WEFT_LINKS", "tcp");
        let pair = || Crew::new(options, contestant).start(1);
        crowd_figures(options, pair()?.joined_by(&distant)?, pair()?)
    })
}

/// The ranks' mean proportional set size.
pub(crate) fn memory(options: &Options, ranks: usize, size: usize) -> Trial<'_> {
    const ALL_TO_ALLS: u64 = 8;
    let metrics = ["whole process", "data alone"]
        .map(|part| Metric::new(format!("{part}, {ranks} ranks"), Unit::Mebibytes));
    Trial::new(Scale::Bytes(size), metrics, move |contestant| {
        let mut crew = Crew::new(options, contestant);
        crew.hire(ranks)?;
        for rank in 0..ranks {
            let others = [crew.addresses(rank + 1..ranks), crew.addresses(0..rank)].concat();
            crew.ask(rank..rank + 1, &Request::Insert(others))?;
        }
        crew.ask(0..ranks, &Request::Exchange { size, iterations: ALL_TO_ALLS })?;
        let pairs = crew.ask(0..ranks, &Request::Memory)?;
        let mean = |part| pairs.iter().skip(part).step_by(2).sum::<f64>() / ranks as f64;
        crew.finish().map(|()| vec![mean(0), mean(1)])
    })
}

pub(crate) fn address(options: &Options) -> Trial<'_> {
    let metrics = [
        Metric::new("memory, each of 100,000", Unit::Bytes),
        Metric::new("fi_av_insert", Unit::Microseconds),
    ];
    Trial::new(None, metrics, |contestant| {
        let mut crew = Crew::new(options, contestant).start(0)?;
        let figures = crew.ask(0..1, &UNUSED)?;
        crew.finish().map(|()| figures)
    })
}

/// A table that grows asks for memory now and then, so those calls are also left out.
pub(crate) fn address_calls(options: &Options) -> Trial<'_> {
    const FOR_MEMORY: [&str; 4] = ["brk", "mmap", "mremap", "munmap"];
    let names = ["system calls, all 100,000", "those that are not for memory"];
    Trial::new(None, names.map(|name| Metric::new(name, Unit::Calls)), |contestant| {
        let trace = Trace::new()?;
        let mut crew = Crew::new(options, contestant).under(trace.command()).start(0)?;
        crew.ask(0..1, &UNUSED)?;
        crew.finish()?;
        let calls = trace.calls()?;
        let others = calls.iter().filter(|name| !FOR_MEMORY.contains(&name.as_str()));
        Ok(vec![calls.len() as f64, others.count() as f64])
    })
}

pub(crate) fn blocked(options: &Options) -> Trial<'_> {
    Trial::new(None, [Metric::new("share of a core", Unit::Percent)], |contestant| {
        let mut crew = Crew::new(options, contestant).waitable().start(1)?;
        let figures = crew.ask(0..1, &Request::Block { ms: 250 })?;
        crew.finish().map(|()| figures)
    })
}
