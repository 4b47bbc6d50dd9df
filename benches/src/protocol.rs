//! What the driver and a worker say to each other: a line of JSON for a request, one for its reply.

use std::io::{BufRead, Write};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// An endpoint's name.
pub(crate) type Address = Vec<u8>;

/// The first request.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Open {
    pub(crate) provider: String,
    /// Settings that libfabric must know of.
    pub(crate) variables: Vec<String>,
    pub(crate) cpu: usize,
    /// Whether the completion queue has a wait object.
    pub(crate) waitable: bool,
    /// What the endpoint needs besides tagged messages.
    pub(crate) access: Option<Access>,
}

/// Every later request. "The peer" is the first that was inserted.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Request {
    Insert(Vec<Address>),
    /// Plays one side of a pattern with the peer. The leader's figure is the seconds it took.
    /// From then on the worker polls between requests, since its peer may not have finished.
    Play {
        pattern: Pattern,
        iterations: u64,
        leads: bool,
    },
    /// Sends to every peer and receives from each, and then polls as after `Play`.
    Exchange {
        size: usize,
        iterations: u64,
    },
    /// Answers one empty `Exchange` of every peer but the first `skip`, and then polls.
    Welcome {
        skip: usize,
    },
    /// Polls until the next request.
    Poll,
    /// Stops polling.
    Rest,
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
    /// Gives the seconds to close the endpoint, and to close all objects.
    Close,
}

/// Traffic between two workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Pattern {
    /// An iteration is a round trip.
    PingPong { size: usize },
    /// An iteration is a window of messages, one way or both, and its reply.
    Stream { size: usize, buffers: Buffers, duplex: bool },
    /// An iteration is `count` messages to the leader, whose sender computes before it polls.
    Overlap { size: usize, count: usize },
    /// An iteration matches `MATCH_BATCH` of `depth` waiting receives or messages.
    Match { depth: u64, unexpected: bool },
    /// An iteration is one operation of the leader on 8 bytes of its peer, to its completion there.
    Remote(Access),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Access {
    Write,
    Read,
    FetchAdd,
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
    /// Both sides go round more memory than the cache holds.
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
