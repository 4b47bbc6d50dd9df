//! What the driver and a worker say to each other: a line of JSON for a request, one for its reply.

use std::ffi::c_uint;
use std::io::{BufRead, Write};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weft_client::sys::{FI_THREAD_DOMAIN, FI_WAIT_NONE};

/// An endpoint's name.
pub(crate) type Address = Vec<u8>;

/// The first request.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Open {
    pub(crate) provider: String,
    /// Settings that libfabric must know of.
    pub(crate) variables: Vec<String>,
    pub(crate) cpu: usize,
    pub(crate) setup: Setup,
}

/// What a benchmark needs of a domain, beyond tagged messages from one thread.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Setup {
    pub(crate) caps: u64,
    pub(crate) threading: c_uint,
    /// The wait object of its completion queues.
    pub(crate) wait_obj: c_uint,
}

impl Setup {
    pub(crate) const PLAIN: Self =
        Self { caps: 0, threading: FI_THREAD_DOMAIN, wait_obj: FI_WAIT_NONE };
}

/// Every later request. "The peer" is the first that was inserted.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Request {
    Insert(Vec<Address>),
    /// Runs one side of a pattern with the peer. The side that `measures` gives the seconds it took.
    /// From then on the worker polls between requests, since its peer may not have finished.
    Run {
        pattern: Pattern,
        iterations: u64,
        measures: bool,
    },
    /// Sends to every peer and receives from each, and then polls as after `Run`.
    Exchange {
        size: usize,
        iterations: u64,
    },
    /// Answers one empty `Exchange` of every peer but the first `skip`, and then polls.
    AnswerExchange {
        skip: usize,
    },
    /// Polls until the next request.
    Poll,
    /// Stops polling.
    Idle,
    /// Gives the proportional set size in bytes, with and without the program and its libraries.
    Memory,
    /// Inserts made-up addresses, and gives the bytes and the seconds that one took. A trace
    /// shows a mark before the first and after the last.
    InsertUnused {
        count: u32,
    },
    /// Blocks in `fi_cq_sread`, and gives the share of a core that it used.
    Block {
        ms: i32,
    },
    /// Kills the peer, and gives the seconds until a send to it fails.
    Kill {
        pid: u32,
    },
    /// Opens endpoints that are never used, each with a queue of its own.
    OpenIdle {
        count: usize,
    },
    /// Makes connections with the peer. The side that does not accept gives the seconds for one.
    Connect {
        count: usize,
        accepts: bool,
    },
    /// Has a thread on each processor pass windows of messages to the next, and gives the seconds.
    /// Their domains are `shared`, or one each.
    Threads {
        cpus: Vec<usize>,
        threading: c_uint,
        shared: bool,
        windows: u64,
    },
    /// Passes `messages` between two new domains of this process, between two marks for callgrind.
    Profile {
        setup: Setup,
        window: usize,
        messages: usize,
    },
    /// Gives the processor seconds for a job of `count` operations.
    Time {
        job: Job,
        count: usize,
    },
    /// Opens endpoints that each send their name to the peer, and then polls.
    Register {
        count: usize,
    },
    /// Takes the names of `Register`, and posts `receives` directed receives for each.
    AwaitRegistered {
        peers: usize,
        receives: usize,
    },
    /// Gives the processor seconds until every pending operation has failed.
    AwaitFailures,
    /// Gives the seconds to close the endpoint, and to close all objects.
    Close,
}

/// Traffic between two workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Pattern {
    /// An iteration is a round trip.
    PingPong { size: usize },
    /// The same between buffers in a GPU's memory.
    OnGpu { size: usize },
    /// The same with 8 bytes, on the first connection of [`Request::Connect`].
    Connected,
    /// An iteration is a window of messages, one way or both, and its reply.
    Stream { size: usize, buffers: Buffers, duplex: bool },
    /// An iteration is `count` messages to the measuring side, whose sender computes before it polls.
    Overlap { size: usize, count: usize },
    /// An iteration matches `MATCH_BATCH` of `depth` waiting receives or messages.
    Match { depth: u64, unexpected: bool },
    /// An iteration is one operation on 8 bytes of the peer's memory, until it has taken effect.
    Remote(Access),
    /// An iteration is a read of 8 bytes from a peer that has just begun to compute.
    ComputingTarget,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Access {
    Write,
    Read,
    FetchAdd,
}

/// Work of one process, whose time should grow as its size does.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) enum Job {
    /// Counters, each with a triggered send, are armed, fired and closed.
    Triggers,
    /// Receives are posted on a shared context beside an unexpected message, and matched last first.
    SharedReceives,
    /// Receives are posted, and cancelled last first.
    Cancels,
}

pub(crate) const MATCH_BATCH: u64 = 16;

/// Messages in a window: 64, or fewer where that would be more than 256 MiB.
pub(crate) fn window(size: usize) -> usize {
    ((256 << 20) / size.max(1)).clamp(1, 64)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Buffers {
    /// One buffer, which stays in the cache.
    Reused,
    /// The sender writes each message just before it sends it.
    Fresh,
    /// Both sides cycle through more memory than the cache holds.
    Cold,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Reply {
    Opened(Address),
    Figures(Vec<f64>),
    Missing(String),
    Failed(String),
}

pub(crate) fn write(mut to: impl Write, message: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)?;
    Ok(to.flush()?)
}

/// The next message, or `None` once the other side has gone.
pub(crate) fn read<T: DeserializeOwned>(from: impl BufRead) -> Result<Option<T>> {
    let Some(line) = from.lines().next().transpose()? else { return Ok(None) };
    serde_json::from_str(&line).with_context(|| format!("unexpected line '{line}'")).map(Some)
}
