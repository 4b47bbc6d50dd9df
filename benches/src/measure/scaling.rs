//! How cost grows with queues, peers and addresses, and what waiting costs.

use anyhow::{Result, ensure};
use weft_client::sys::FI_WAIT_UNSPEC;

use super::time_pattern;
use crate::Options;
use crate::benchmark::Trial;
use crate::protocol::{Buffers, MATCH_BATCH, Pattern, Request, Setup, window};
use crate::provider::Missing;
use crate::report::{Metric, Scale, Unit};
use crate::strace::Trace;
use crate::workers::Workers;

const UNUSED: Request = Request::InsertUnused { count: 100_000 };

/// A time in an easy case, in a hard one, and their ratio.
fn growth_metrics(names: [String; 3]) -> [Metric; 3] {
    let [easy, hard, growth] = names;
    let time = |name| Metric::new(name, Unit::Microseconds);
    [time(easy), time(hard), Metric::new(growth, Unit::Times)]
}

/// The time includes the message's latency, and a sixteenth of a round trip.
pub(crate) fn matching(options: &Options, unexpected: bool) -> Trial<'_> {
    let what = if unexpected { "unexpected messages" } else { "posted receives" };
    let names = ["among 16", "among 10,000", "growth with"].map(|case| format!("{case} {what}"));
    Trial::new(None, growth_metrics(names), move |provider| {
        let mut workers = Workers::new(options, provider).start(1)?;
        let mut time = |depth| {
            let batch = time_pattern(options, &mut workers, Pattern::Match { depth, unexpected });
            batch.map(|seconds| seconds / MATCH_BATCH as f64)
        };
        let (shallow, deep) = (time(16)?, time(10_000)?);
        workers.finish().map(|()| vec![shallow, deep, deep / shallow])
    })
}

/// The seconds of a pattern in a bare pair, and in a pair with something beside it. Both pairs are
/// ready before either runs, so that the two runs are close in time.
fn time_both(options: &Options, pattern: Pattern, pairs: [Workers; 2]) -> Result<[f64; 2]> {
    let [without, with] = pairs.map(|mut pair| {
        let seconds = time_pattern(options, &mut pair, pattern)?;
        pair.finish().map(|()| seconds)
    });
    Ok([without?, with?])
}

fn latency_metrics() -> [Metric; 3] {
    growth_metrics(["8 B one way, without", "8 B one way, with", "growth with"].map(Into::into))
}

fn latency_figures(options: &Options, pairs: [Workers; 2]) -> Result<Vec<f64>> {
    let [without, with] = time_both(options, Pattern::PingPong { size: 8 }, pairs)?;
    Ok(vec![without / 2.0, with / 2.0, with / without])
}

pub(crate) fn quiet(options: &Options, peers: usize) -> Trial<'_> {
    Trial::new(Scale::Peers(peers), latency_metrics(), move |provider| {
        let start = |peers| Workers::new(options, provider).start(peers);
        latency_figures(options, [start(1)?, start(1 + peers)?])
    })
    .max_rounds(if peers > 100 { 3 } else { usize::MAX })
}

/// Both sides have the idle peer. No other provider can be told to reach just one peer by TCP.
pub(crate) fn mixed(options: &Options) -> Trial<'_> {
    Trial::new(Scale::Peers(1), latency_metrics(), |provider| {
        ensure!(provider.name == "weft", Missing("only weft can mix its links".into()));
        let over_tcp = provider.clone().with("FI_WEFT_LINKS", "tcp");
        let pair = || Workers::new(options, provider).start(1);
        latency_figures(options, [pair()?, pair()?.joined_by(&over_tcp)?])
    })
}

/// Both sides have the idle endpoints, in the domain of the busy one.
pub(crate) fn idle(options: &Options) -> Trial<'_> {
    let metrics = [
        Metric::new("rate alone", Unit::MillionsPerSecond),
        Metric::new("rate beside 1,000 idle endpoints", Unit::MillionsPerSecond),
        Metric::new("beside them, over alone", Unit::Speedup),
    ];
    Trial::new(None, metrics, |provider| {
        let pair = || Workers::new(options, provider).start(1);
        let mut with_idle = pair()?;
        with_idle.ask(0..2, &Request::OpenIdle { count: 1000 })?;
        let pattern = Pattern::Stream { size: 8, buffers: Buffers::Reused, duplex: false };
        let times = time_both(options, pattern, [pair()?, with_idle])?;
        let [without, with] = times.map(|seconds| window(8) as f64 / seconds);
        Ok(vec![without, with, with / without])
    })
}

/// Each side has all its connections on one completion queue.
pub(crate) fn connections(options: &Options) -> Trial<'_> {
    let names = ["round trip alone", "beside 1,000 idle connections", "beside them, over alone"];
    let mut metrics = growth_metrics(names.map(Into::into)).to_vec();
    metrics.push(Metric::new("making one of 1,000", Unit::Microseconds));
    Trial::new(None, metrics, |provider| {
        let connected = |count| -> Result<_> {
            let mut pair = Workers::new(options, provider).start(1)?;
            pair.tell(0..1, &Request::Connect { count, accepts: false })?;
            pair.tell(1..2, &Request::Connect { count, accepts: true })?;
            pair.replies(0..2).map(|seconds| (pair, seconds[0]))
        };
        let ((alone, _), (crowded, making)) = (connected(1)?, connected(1001)?);
        let [without, with] = time_both(options, Pattern::Connected, [alone, crowded])?;
        Ok(vec![without, with, with / without, making])
    })
}

/// The ranks' mean proportional set size.
pub(crate) fn memory(options: &Options, ranks: usize, size: usize) -> Trial<'_> {
    const ALL_TO_ALLS: u64 = 8;
    let metrics = ["whole process", "data alone"]
        .map(|part| Metric::new(format!("{part}, {ranks} ranks"), Unit::Mebibytes));
    Trial::new(Scale::Bytes(size), metrics, move |provider| {
        let mut workers = Workers::new(options, provider);
        workers.launch(ranks)?;
        for rank in 0..ranks {
            let others = [workers.addresses(rank + 1..ranks), workers.addresses(0..rank)].concat();
            workers.ask(rank..rank + 1, &Request::Insert(others))?;
        }
        workers.ask(0..ranks, &Request::Exchange { size, iterations: ALL_TO_ALLS })?;
        let pairs = workers.ask(0..ranks, &Request::Memory)?;
        let mean = |part| pairs.iter().skip(part).step_by(2).sum::<f64>() / ranks as f64;
        workers.finish().map(|()| vec![mean(0), mean(1)])
    })
    .max_rounds(1)
}

pub(crate) fn address(options: &Options) -> Trial<'_> {
    let metrics = [
        Metric::new("memory, each of 100,000", Unit::Bytes),
        Metric::new("fi_av_insert", Unit::Microseconds),
    ];
    Trial::new(None, metrics, |provider| {
        Workers::new(options, provider).start(0)?.finish_with(&UNUSED)
    })
}

/// A table that grows asks for memory now and then, so those calls are also left out.
pub(crate) fn address_calls(options: &Options) -> Trial<'_> {
    const FOR_MEMORY: [&str; 4] = ["brk", "mmap", "mremap", "munmap"];
    let names = ["system calls, all 100,000", "those that are not for memory"];
    Trial::new(None, names.map(|name| Metric::new(name, Unit::Calls)), |provider| {
        let trace = Trace::new()?;
        Workers::new(options, provider).under(trace.command()).start(0)?.finish_with(&UNUSED)?;
        let calls = trace.calls()?;
        let others = calls.iter().filter(|name| !FOR_MEMORY.contains(&name.as_str()));
        Ok(vec![calls.len() as f64, others.count() as f64])
    })
    .max_rounds(1)
}

pub(crate) fn blocked(options: &Options) -> Trial<'_> {
    Trial::new(None, [Metric::new("share of a core", Unit::Percent)], |provider| {
        let setup = Setup { wait_obj: FI_WAIT_UNSPEC, ..Setup::PLAIN };
        Workers::new(options, provider)
            .with(setup)
            .start(1)?
            .finish_with(&Request::Block { ms: 250 })
    })
    .max_rounds(3)
}
