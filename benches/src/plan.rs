//! From the command line to benchmarks: which providers, and at what sizes.

use clap::ValueEnum;

use crate::Options;
use crate::benchmark::{Benchmark, Comparison, Trial};
use crate::measure::{
    growth, instructions, limits, mpi, rpc, scaling, teardown, threads, transfer,
};
use crate::options::{Link, Measurement, PeerState, name};
use crate::protocol::{Access, Buffers};
use crate::provider::Provider;

const K: usize = 1 << 10;
const M: usize = 1 << 20;
const EVERY_SIZE: [usize; 9] = [8, 256, K, 4 * K, 16 * K, 64 * K, 256 * K, M, 16 * M];

pub(crate) fn benchmarks(options: &Options) -> Vec<Benchmark<'_>> {
    let mut benchmarks = Vec::new();
    let mut all = Measurement::value_variants().to_vec();
    all.retain(|measurement| options.remote.is_none() || measurement.works_between_hosts());
    // Calls do not go through libfabric, so they are no measure of a chosen provider.
    all.retain(|&measurement| options.providers.is_empty() || measurement != Measurement::Rpc);
    all.retain(|&measurement| measurement != Measurement::Gpu);
    for measurement in chosen_or(&options.measurements, &all) {
        for (link, comparison) in comparisons(options, measurement) {
            let (title, trials) = trials(options, measurement);
            let (name, title) = match link.map(name) {
                Some(link) => {
                    (format!("{}-{link}", name(measurement)), format!("{title} ({link})"))
                }
                None => (name(measurement), title.to_owned()),
            };
            benchmarks.push(Benchmark { name, title, comparison, trials });
        }
    }
    benchmarks
}

fn chosen_or<T: Clone>(chosen: &[T], default: &[T]) -> Vec<T> {
    if chosen.is_empty() { default } else { chosen }.to_vec()
}

fn comparisons(options: &Options, measurement: Measurement) -> Vec<(Option<Link>, Comparison)> {
    // The floor has no network, and most of TCP's instructions are the kernel's.
    let shm_only = matches!(measurement, Measurement::Floor | Measurement::Instructions);
    let links = options.links.iter().filter(|&&link| link == Link::Shm || !shm_only);
    match (measurement, options.providers.split_first()) {
        (Measurement::Limits, _) => {
            vec![(
                None,
                Comparison { subjects: vec![Provider::new("bare")], baselines: Vec::new() },
            )]
        }
        (_, Some((first, rest))) => {
            vec![(None, Comparison { subjects: vec![first.clone()], baselines: rest.to_vec() })]
        }
        (Measurement::Mixed, None) => {
            vec![(
                None,
                Comparison { subjects: vec![Provider::new("weft")], baselines: Vec::new() },
            )]
        }
        // Stock shm holds only 256 addresses and cannot leave its host, so tcp is the baseline.
        (_, None) if measurement == Measurement::Address || options.remote.is_some() => {
            let [subjects, baselines] = ["weft", "tcp"].map(|name| vec![Provider::new(name)]);
            vec![(None, Comparison { subjects, baselines })]
        }
        (_, None) => {
            links.map(|&link| (Some(link), default_comparison(measurement, link))).collect()
        }
    }
}

fn default_comparison(measurement: Measurement, link: Link) -> Comparison {
    use Measurement::*;

    let weft = match link {
        Link::Shm => Provider::new("weft"),
        Link::Tcp => Provider::new("weft").with("FI_WEFT_LINKS", "tcp"),
    };
    let subjects = match measurement {
        Gpu => {
            let weft = weft.with("FI_WEFT_HMEM", "yes");
            let with = |least| weft.clone().with("FI_WEFT_HMEM_DIRECT_MIN", least);
            // On one host, each path by itself shows where the default should change between them.
            if link == Link::Shm { vec![weft.clone(), with("0"), with("16G")] } else { vec![weft] }
        }
        Close | Finalize => {
            ["notify", "force"].map(|mode| weft.clone().with("FI_WEFT_DISCONNECT", mode)).into()
        }
        _ => vec![weft],
    };
    let baselines: &[&str] = match (measurement, link) {
        // These compare weft with itself.
        (Idle | Growth | Gpu, _) => &[],
        // Stock shm has no connected endpoints.
        (Connections, _) => &["tcp"],
        // Stock tcp hangs with thousands of unexpected messages.
        (Matching, Link::Tcp) => &[],
        (Rpc, Link::Shm) => &["tokio-unix"],
        (Rpc, Link::Tcp) => &["tokio-tcp"],
        (Floor, _) => &[mpi::FLOOR],
        (Mpi | Oversubscribed | Finalize, Link::Shm) => &["sm", "ucx"],
        // Open MPI cannot enable an endpoint of plain tcp.
        (Mpi | Oversubscribed | Finalize, Link::Tcp) => &["tcp;ofi_rxm"],
        // All users of sm2 share one file, which killed or numerous processes would spoil.
        (Close | Kill | Quiet | Memory | Threads | Instructions, Link::Shm) => &["shm"],
        (_, Link::Shm) => &["shm", "sm2"],
        (_, Link::Tcp) => &["tcp"],
    };
    Comparison { subjects, baselines: baselines.iter().copied().map(Provider::new).collect() }
}

fn trials(options: &Options, measurement: Measurement) -> (&'static str, Vec<Trial<'_>>) {
    let chosen_peers: Vec<usize> = options.peers.iter().map(|count| count.get().into()).collect();
    let sizes = |default: &[usize]| chosen_or(&options.sizes, default).into_iter();
    let peers = |default: &[usize]| chosen_or(&chosen_peers, default).into_iter();
    let bandwidth = |default: &[usize], buffers, duplex| {
        sizes(default).map(|size| transfer::bandwidth(options, size, buffers, duplex)).collect()
    };
    let some_sizes = [4 * K, 64 * K, M];

    match measurement {
        Measurement::Limits => ("The machine's limits", limits::all(options)),
        Measurement::Latency => {
            ("Latency", sizes(&EVERY_SIZE).map(|size| transfer::latency(options, size)).collect())
        }
        Measurement::Rate => {
            ("Message rate", sizes(&[8]).map(|size| transfer::rate(options, size)).collect())
        }
        Measurement::Instructions => ("Instructions a message", vec![instructions::all(options)]),
        Measurement::Bandwidth => {
            ("Bandwidth", bandwidth(&EVERY_SIZE[1..], Buffers::Reused, false))
        }
        Measurement::Fresh => {
            ("Freshly written buffers", bandwidth(&some_sizes, Buffers::Fresh, false))
        }
        Measurement::Cold => ("Cache-cold buffers", bandwidth(&some_sizes, Buffers::Cold, false)),
        Measurement::Duplex => {
            ("Both directions at once", bandwidth(&some_sizes, Buffers::Reused, true))
        }
        Measurement::Overlap => {
            let trials = sizes(&[64 * K, M, 16 * M]).map(|size| transfer::overlap(options, size));
            (
                "A sender that computes for 2 ms",
                trials.chain([transfer::last_burst(options)]).collect(),
            )
        }
        Measurement::Gpu => {
            let sizes = sizes(&[8, 64 * K, 256 * K, M, 16 * M, 256 * M]);
            ("Buffers on a GPU", sizes.map(|size| transfer::on_gpu(options, size)).collect())
        }
        Measurement::Matching => {
            ("Matching", [false, true].map(|kind| scaling::matching(options, kind)).into())
        }
        Measurement::Rma => {
            let kinds = [Access::Write, Access::Read, Access::FetchAdd];
            let trials = kinds.into_iter().map(|access| transfer::remote(options, access));
            ("Remote memory", trials.chain([transfer::computing_target(options)]).collect())
        }
        Measurement::Threads => ("Threads that pass messages of 8 B", threads::all(options)),
        Measurement::Idle => ("Idle endpoints", vec![scaling::idle(options)]),
        Measurement::Connections => ("Idle connections", vec![scaling::connections(options)]),
        Measurement::Growth => ("Processor time for ten times the job", growth::all(options)),
        Measurement::Quiet => {
            ("Quiet peers", peers(&[255]).map(|peers| scaling::quiet(options, peers)).collect())
        }
        Measurement::Mixed => ("An idle peer on TCP", vec![scaling::mixed(options)]),
        Measurement::Memory => {
            let trials = peers(&[63]).flat_map(|peers| {
                sizes(&[8, 64 * K]).map(move |size| scaling::memory(options, peers + 1, size))
            });
            ("Memory a process after all-to-alls", trials.collect())
        }
        Measurement::Address => {
            ("An unused address", vec![scaling::address(options), scaling::address_calls(options)])
        }
        Measurement::Blocked => ("Blocked in fi_cq_sread", vec![scaling::blocked(options)]),
        Measurement::Close => {
            let trials = options.states.iter().flat_map(|&state| {
                let default = if state == PeerState::Idle { &[1, 8, 64, 1000][..] } else { &[64] };
                peers(default).map(move |count| teardown::close(options, count, state))
            });
            ("Close", trials.collect())
        }
        Measurement::Kill => ("A killed peer", vec![teardown::kill(options)]),
        Measurement::Rpc => ("Async calls", rpc::all(options)),
        Measurement::Mpi => ("Open MPI, a rank on each core", vec![mpi::patterns(options)]),
        Measurement::Floor => ("Open MPI's short messages", vec![mpi::short_patterns(options)]),
        Measurement::Oversubscribed => {
            ("Open MPI, four ranks to a core", vec![mpi::oversubscribed(options)])
        }
        Measurement::Finalize => ("Open MPI's teardown", vec![mpi::finalize(options)]),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    /// A line for each benchmark: its name, its number of trials and its comparison.
    fn plan(arguments: &str) -> Vec<String> {
        let options = Options::parse_from(["weft-bench"].into_iter().chain(arguments.split(' ')));
        let list = |all: &[Provider]| all.iter().map(|c| format!("[{c}]")).collect::<String>();
        let describe = |Benchmark { name, comparison, trials, .. }: &Benchmark| {
            format!(
                "{name} {} {} v {}",
                trials.len(),
                list(&comparison.subjects),
                list(&comparison.baselines)
            )
        };
        benchmarks(&options).iter().map(describe).collect()
    }

    #[test]
    fn chosen_providers_are_compared_once_at_the_chosen_sizes() {
        assert_eq!(
            plan("latency -s 8,1K -c a --provider b --contestant c:X=y"),
            ["latency 2 [a] v [b][c y]"]
        );
    }

    #[test]
    fn between_hosts_weft_is_compared_with_tcp() {
        let benchmarks = plan("--remote ssh");
        assert_eq!(benchmarks[0], "latency 9 [weft] v [tcp]");
        assert!(!benchmarks.iter().any(|benchmark| benchmark.starts_with("kill")));
    }

    #[test]
    fn close_sets_both_modes_against_each_links_baseline() {
        let expected = [
            "close-shm 6 [weft notify][weft force] v [shm]",
            "close-tcp 6 [weft tcp notify][weft tcp force] v [tcp]",
        ];
        assert_eq!(plan("close -p 1,64"), expected);
    }
}
