//! The patterns of `mpi/bench.c`, under Open MPI on a provider or on its own transports.

mod launch;

use crate::benchmark::Trial;
use crate::report::{Metric, Scale, Unit};
use crate::{Options, cpu};
pub(crate) use launch::FLOOR;
use launch::OpenMpi;

const K: usize = 1 << 10;
const M: usize = 1 << 20;

/// Each pattern with its message sizes.
const PATTERNS: [(&str, &[usize]); 9] = [
    ("pingpong", &[8, 16 * K, 64 * K, M]),
    ("pingpong-fresh", &[K, 16 * K, 64 * K, M]),
    ("window", &[8, 64 * K, M]),
    ("halo", &[512, 8 * K, 128 * K]),
    ("incast", &[8]),
    ("barrier", &[0]),
    ("allreduce", &[8, 4 * K, M]),
    ("alltoall", &[8, K, 16 * K, 256 * K]),
    ("bcast", &[M]),
];

type Case = (&'static str, usize);

fn cases() -> impl Iterator<Item = Case> {
    PATTERNS.into_iter().flat_map(|(name, sizes)| sizes.iter().map(move |&size| (name, size)))
}

/// A rank on each processor. Some patterns pair the ranks, so their number is even.
fn ranks() -> usize {
    cpu::count() & !1
}

pub(crate) fn patterns(options: &Options) -> Trial<'_> {
    trial(options, ranks(), cases().collect()).max_rounds(5)
}

/// Those that the floor can carry.
pub(crate) fn short_patterns(options: &Options) -> Trial<'_> {
    trial(options, ranks(), cases().filter(|&(_, size)| size <= 8).collect())
}

pub(crate) fn oversubscribed(options: &Options) -> Trial<'_> {
    let cases = ["allreduce", "alltoall"].into_iter().flat_map(|name| [(name, 8), (name, 64 * K)]);
    trial(options, 4 * ranks(), cases.collect()).max_rounds(5)
}

/// One job runs all the cases. The last row is the geometric mean of their times.
fn trial(options: &Options, ranks: usize, cases: Vec<Case>) -> Trial<'_> {
    let time = |name| Metric::new(name, Unit::Microseconds);
    let row = |&(name, size): &Case| (time(name), (size > 0).then_some(Scale::Bytes(size)));
    let rows = cases.iter().map(row).chain([(time("geometric mean"), None)]).collect();
    let mpi = OpenMpi::new(options, ranks);
    Trial::with_rows(rows, move |provider| {
        let mut times = mpi.run(provider, &cases)?;
        times.push((times.iter().copied().map(f64::ln).sum::<f64>() / times.len() as f64).exp());
        Ok(times)
    })
}

pub(crate) fn finalize(options: &Options) -> Trial<'_> {
    let mpi = OpenMpi::new(options, 8);
    let metric = Metric::new("MPI_Finalize, 8 ranks", Unit::Milliseconds).with_worst();
    Trial::new(None, [metric], move |provider| mpi.run(provider, &[("finalize", 8)])).max_rounds(5)
}
