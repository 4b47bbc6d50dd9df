//! The command line.

use std::num::{NonZeroU16, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::provider::Provider;

const EXAMPLES: &str = "\
Examples:
  weft-bench latency rate bandwidth
  weft-bench bandwidth -s 64K,1M -c weft -c weft:FI_PROVIDER_PATH=old/release
  weft-bench close --links shm --peers 64 --states idle
  perf record -g weft-bench rate -c weft -r 1 -t 3000
  weft-bench instructions -c weft
  weft-bench rate -c weft -r 1 --iterations 1000 --wrap 'strace -c'";

/// Measures libfabric providers side by side.
#[derive(Debug, Parser)]
#[command(name = "weft-bench", version, after_help = EXAMPLES)]
pub struct Options {
    /// What to measure [default: everything]
    pub(crate) measurements: Vec<Measurement>,

    /// A provider and its settings; the first is compared with the best of the rest
    ///
    /// The default is weft on each link, beside the stock providers for that link. In the MPI
    /// measurements, `sm` and `ucx` name Open MPI's own transports. A provider is missing if
    /// libfabric does not know it, or one of its `FI_` settings. If the first one is missing or
    /// fails, the exit status is 1.
    #[arg(
        short = 'c',
        long = "provider",
        alias = "contestant",
        value_name = "PROVIDER[:NAME=VALUE]..."
    )]
    pub(crate) providers: Vec<Provider>,

    /// The links on which the default providers are compared
    #[arg(short, long, value_delimiter = ',', default_value = "shm,tcp")]
    #[arg(conflicts_with = "providers")]
    pub(crate) links: Vec<Link>,

    /// Message sizes, such as 8,4K,1M
    #[arg(short, long, value_delimiter = ',', value_parser = parse_size)]
    pub(crate) sizes: Vec<usize>,

    /// Numbers of peers, for close, quiet and memory
    #[arg(short, long, value_delimiter = ',')]
    pub(crate) peers: Vec<NonZeroU16>,

    /// What the peers do during a close
    #[arg(long, value_delimiter = ',', default_value = "polling,idle,dead")]
    pub(crate) states: Vec<PeerState>,

    /// How many runs each provider has; fewer where a run takes seconds
    #[arg(short, long, default_value = "9")]
    pub(crate) rounds: NonZeroUsize,

    /// The length of one run
    #[arg(short, long, value_name = "MS", default_value = "40", value_parser = parse_time)]
    pub(crate) time: Duration,

    /// Round trips or windows in one run, in place of a time; for counting instructions
    #[arg(long, conflicts_with = "time")]
    pub(crate) iterations: Option<NonZeroU64>,

    /// Runs the two measuring processes under this command, such as 'strace -c'
    #[arg(long, value_name = "COMMAND")]
    pub(crate) wrap: Option<String>,

    /// Measures between two hosts, starting the peer by this command, such as 'ssh HOST'
    ///
    /// This program and the providers must have the same paths there.
    #[arg(long, value_name = "COMMAND", conflicts_with = "links")]
    pub(crate) remote: Option<String>,

    /// Where Open MPI is installed
    #[arg(long, value_name = "PREFIX", default_value = "/usr")]
    pub(crate) mpi: PathBuf,

    /// Prints JSON, with every sample, in place of tables
    #[arg(long)]
    pub(crate) json: bool,

    /// Also writes the tables, the JSON and SVG plots here
    #[arg(short, long, value_name = "DIRECTORY")]
    pub(crate) out: Option<PathBuf>,

    /// Also puts the figures into this Markdown page, in its tables of `Benchmark` and `Work`
    #[arg(long, value_name = "FILE")]
    pub(crate) page: Option<PathBuf>,

    /// The heading of this machine's column in that page [default: the processor's name]
    #[arg(long, value_name = "NAME", requires = "page")]
    pub(crate) machine: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Measurement {
    /// What the machine does with no library
    Limits,
    /// Half a round trip
    Latency,
    /// Messages a second
    Rate,
    /// The provider's instructions for a short message; needs valgrind and a C compiler
    Instructions,
    /// Bytes a second, from and to one buffer
    Bandwidth,
    /// Bandwidth when each message has just been written
    Fresh,
    /// Bandwidth from and to buffers that are in no cache
    Cold,
    /// Bandwidth in both directions at once
    Duplex,
    /// A transfer whose sender computes and does not poll
    Overlap,
    /// Half a round trip between buffers in a GPU's memory, mapped and staged; only if it is named
    Gpu,
    /// A match in a deep queue
    Matching,
    /// Remote writes, reads and atomics
    Rma,
    /// The rate of threads that share a domain, and of threads with a domain each
    Threads,
    /// The rate beside 1,000 idle endpoints
    Idle,
    /// The time to make 1,000 connections, and latency on one more while they are idle
    Connections,
    /// The time for ten times the dying peers, triggers, shared receives and cancels
    Growth,
    /// Latency beside connected, quiet peers
    Quiet,
    /// Latency over weft's shared memory, beside an idle peer on TCP
    Mixed,
    /// Memory a process after an all-to-all
    Memory,
    /// An address that is inserted and never used; its system calls need strace
    Address,
    /// Processor time while blocked in fi_cq_sread
    Blocked,
    /// Closing an endpoint, and all objects
    Close,
    /// From a peer's kill to a send's error
    Kill,
    /// Calls by the async Rust API, beside tokio's own sockets
    Rpc,
    /// The patterns of real jobs under Open MPI, with a rank on each core
    Mpi,
    /// Their shortest messages, beside a provider that only moves a cache line
    Floor,
    /// Open MPI's collectives, with four ranks to a core
    Oversubscribed,
    /// MPI_Finalize
    Finalize,
}

impl Measurement {
    /// Whether the peer can be on another host: it must need only messages, not signals or /proc.
    pub(crate) fn works_between_hosts(self) -> bool {
        use Measurement::*;
        matches!(
            self,
            Latency | Rate | Bandwidth | Fresh | Cold | Duplex | Overlap | Gpu | Matching | Rma
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Link {
    Shm,
    Tcp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum PeerState {
    Polling,
    Idle,
    Dead,
}

/// A value's name on the command line.
pub(crate) fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().to_owned()
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = match text[digits.len()..].to_ascii_lowercase().as_str() {
        "" | "b" => Some(1),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        _ => None,
    };
    let size = unit.and_then(|unit| digits.parse::<usize>().ok()?.checked_mul(unit));
    size.filter(|&size| size <= 8 << 30).ok_or("expected bytes, with K, M or G if any, up to 8G")
}

fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let ms = text.parse::<u32>().ok().filter(|&ms| ms > 0);
    ms.map(|ms| Duration::from_millis(ms.into())).ok_or("expected milliseconds, at least 1")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_suffixes() {
        let sizes = ["0", "8B", "4k", "16KiB", "1M", "5G"].map(parse_size);
        assert_eq!(sizes, [0, 8, 4096, 16384, 1 << 20, 5 << 30].map(Ok));
    }

    #[test]
    fn bad_arguments_are_refused() {
        let bad = ["-s=K", "-s=1.5M", "-s=8X", "-s=9G", "-r=0", "-t=0", "-p=0", "speed"];
        for argument in bad {
            assert!(Options::try_parse_from(["weft-bench", argument]).is_err(), "{argument}");
        }
    }
}
