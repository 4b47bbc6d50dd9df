//! From the command line to contests: who meets whom, and at what sizes.

use clap::ValueEnum;

use crate::Options;
use crate::contest::{Contest, Field, Trial};
use crate::contestant::Contestant;
use crate::measure::{limits, mpi, scaling, teardown, transfer};
use crate::options::{Link, Measurement, name};
use crate::protocol::{Access, Buffers};

const K: usize = 1 << 10;
const M: usize = 1 << 20;
const EVERY_SIZE: [usize; 13] =
    [0, 8, 64, 256, K, 4 * K, 16 * K, 64 * K, 256 * K, M, 4 * M, 16 * M, 64 * M];

pub(crate) fn contests(options: &Options) -> Vec<Contest<'_>> {
    let mut contests = Vec::new();
    let mut all = Measurement::value_variants().to_vec();
    all.retain(|measurement| options.remote.is_none() || measurement.travels());
    for measurement in chosen_or(&options.measurements, &all) {
        for (link, field) in fields(options, measurement) {
            let (title, trials) = trials(options, measurement);
            let (name, title) = match link.map(name) {
                Some(link) => {
                    (format!("{}-{link}", name(measurement)), format!("{title} ({link})"))
                }
                None => (name(measurement), title.to_owned()),
            };
            contests.push(Contest { name, title, field, trials });
        }
    }
    contests
}

fn chosen_or<T: Clone>(chosen: &[T], default: &[T]) -> Vec<T> {
    if chosen.is_empty() { default } else { chosen }.to_vec()
}

fn fields(options: &Options, measurement: Measurement) -> Vec<(Option<Link>, Field)> {
    let links = options.links.iter();
    match (measurement, options.contestants.split_first()) {
        (Measurement::Limits, _) => {
            vec![(None, Field { subjects: vec![Contestant::new("bare")], peers: Vec::new() })]
        }
        (_, Some((first, rest))) => {
            vec![(None, Field { subjects: vec![first.clone()], peers: rest.to_vec() })]
        }
        (Measurement::Mixed, None) => {
            vec![(None, Field { subjects: vec![Contestant::new("weft")], peers: Vec::new() })]
        }
        // An unused address has no link, and stock shm takes only 256. Nor does it leave its host.
        (_, None) if measurement == Measurement::Address || options.remote.is_some() => {
            let [subjects, peers] = ["weft", "tcp"].map(|name| vec![Contestant::new(name)]);
            vec![(None, Field { subjects, peers })]
        }
        (_, None) => links.map(|&link| (Some(link), default_field(measurement, link))).collect(),
    }
}

fn default_field(measurement: Measurement, link: Link) -> Field {
    use Measurement::*;

    let weft = match link {
        Link::Shm => Contestant::new("weft"),
        Link::Tcp => Contestant::new("weft").with("FI_WEFT_LINKS", "tcp"),
    };
    let subjects = match measurement {
        Close | Finalize => {
            ["notify", "force"].map(|mode| weft.clone().with("FI_WEFT_DISCONNECT", mode)).into()
        }
        _ => vec![weft],
    };
    let peers: &[&str] = match (measurement, link) {
        (Mpi | Finalize, Link::Shm) => &["sm", "ucx"],
        // Open MPI cannot enable an endpoint of plain tcp.
        (Mpi | Finalize, Link::Tcp) => &["tcp;ofi_rxm"],
        // All users of sm2 share one file, which killed processes and crowds would spoil.
        (Close | Kill | Quiet | Memory, Link::Shm) => &["shm"],
        (_, Link::Shm) => &["shm", "sm2"],
        (_, Link::Tcp) => &["tcp"],
    };
    Field { subjects, peers: peers.iter().copied().map(Contestant::new).collect() }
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
            ("Message rate", sizes(&[0, 8]).map(|size| transfer::rate(options, size)).collect())
        }
        // Empty messages have only a rate.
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
        Measurement::Matching => {
            ("Matching", [false, true].map(|kind| scaling::matching(options, kind)).into())
        }
        Measurement::Rma => {
            let kinds = [Access::Write, Access::Read, Access::FetchAdd];
            ("Remote memory", kinds.map(|access| transfer::remote(options, access)).into())
        }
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
                peers(&[1, 8, 64, 250, 1000]).map(move |n| teardown::close(options, n, state))
            });
            ("Close", trials.collect())
        }
        Measurement::Kill => ("A killed peer", vec![teardown::kill(options)]),
        Measurement::Mpi => ("Open MPI", mpi::operations(options)),
        Measurement::Finalize => ("Open MPI's teardown", mpi::finalize(options)),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    /// A line for each contest: its name, its number of trials and its field.
    fn plan(arguments: &str) -> Vec<String> {
        let options = Options::parse_from(["weft-bench"].into_iter().chain(arguments.split(' ')));
        let list = |all: &[Contestant]| all.iter().map(|c| format!("[{c}]")).collect::<String>();
        let describe = |Contest { name, field, trials, .. }: &Contest| {
            format!("{name} {} {} v {}", trials.len(), list(&field.subjects), list(&field.peers))
        };
        contests(&options).iter().map(describe).collect()
    }

    #[test]
    fn chosen_contestants_meet_once_at_the_chosen_sizes() {
        assert_eq!(plan("latency -s 8,1K -c a -c b -c c:X=y"), ["latency 2 [a] v [b][c y]"]);
    }

    #[test]
    fn between_hosts_weft_meets_tcp_in_what_needs_only_messages() {
        let contests = plan("--remote ssh");
        assert_eq!(contests[0], "latency 13 [weft] v [tcp]");
        assert!(!contests.iter().any(|contest| contest.starts_with("kill")));
    }

    #[test]
    fn close_sets_both_modes_against_each_links_peer() {
        let expected = [
            "close-shm 6 [weft notify][weft force] v [shm]",
            "close-tcp 6 [weft tcp notify][weft tcp force] v [tcp]",
        ];
        assert_eq!(plan("close -p 1,64"), expected);
    }
}
