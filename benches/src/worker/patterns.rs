//! The timed loops. They allocate nothing and read no clock between messages.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use weft_client::sys::fi_addr_t;

use super::buffer::Buffer;
use super::connections::Connections;
use super::endpoint::Endpoint;
use super::gpu::DeviceBuffers;
use crate::protocol::{Access, Buffers, MATCH_BATCH, Pattern, window};

// Tags. Those of `Pattern::Match` count up from `FIRST_MATCH`.
const EXCHANGE: u64 = 1;
const SIGNAL: u64 = 2;
const DATA: u64 = 3;
const FIRST_MATCH: u64 = 16;

// The bytes of a message, and of a buffer that none has reached.
const PAYLOAD: u8 = 0x5a;
const BLANK: u8 = 0xff;

/// Several times a last-level cache.
const COLD_BYTES: usize = 128 << 20;

/// How long a side computes, without a call.
const COMPUTATION: Duration = Duration::from_millis(2);

fn compute() {
    let start = Instant::now();
    while start.elapsed() < COMPUTATION {}
}

/// Buffers of one size, used in turn.
struct Pool {
    memory: Buffer,
    size: usize,
    stride: usize,
    offset: usize,
}

impl Pool {
    fn new(size: usize, buffers: Buffers, byte: u8) -> Self {
        let stride = size.max(1).next_multiple_of(64);
        let count = match buffers {
            Buffers::Reused => 1,
            Buffers::Fresh => window(size),
            Buffers::Cold => COLD_BYTES.div_ceil(stride),
        };
        Self { memory: Buffer::leak(stride * count, byte), size, stride, offset: 0 }
    }

    fn first(&self) -> Buffer {
        self.memory.slice(0, self.size)
    }

    #[inline]
    fn next(&mut self) -> Buffer {
        let buffer = self.memory.slice(self.offset, self.size);
        self.offset += self.stride;
        if self.offset == self.memory.len() {
            self.offset = 0;
        }
        buffer
    }
}

/// Keeps a pattern's buffers, so that the warm-up warms those that the timed run uses.
#[derive(Default)]
pub(super) struct Runner {
    pools: Option<(Pattern, Pool, Pool)>,
    pub(super) connections: Option<Connections>,
    on_gpu: Option<(usize, DeviceBuffers)>,
}

impl Runner {
    pub(super) fn run(
        &mut self,
        endpoint: &mut Endpoint,
        pattern: Pattern,
        iterations: u64,
        measures: bool,
    ) -> Result<Duration> {
        let (size, buffers, receives) = match pattern {
            Pattern::Connected => {
                let connections = self.connections.as_ref().context("there is no connection")?;
                return connections.ping_pong(iterations, measures);
            }
            Pattern::OnGpu { size } => {
                let known = self.on_gpu.take().filter(|it| it.0 == size).map(|it| it.1);
                let buffers = known.map_or_else(|| DeviceBuffers::new(endpoint, size), Ok)?;
                return self
                    .on_gpu
                    .insert((size, buffers))
                    .1
                    .ping_pong(endpoint, size, iterations, measures);
            }
            Pattern::PingPong { size } => (size, Buffers::Reused, true),
            Pattern::Stream { size, buffers, duplex } => (size, buffers, duplex || !measures),
            Pattern::Overlap { size, .. } => (size, Buffers::Reused, measures),
            Pattern::Match { .. } => (8, Buffers::Reused, measures),
            Pattern::Remote(_) | Pattern::ComputingTarget => (8, Buffers::Reused, true),
        };
        let sends = !receives || !matches!(pattern, Pattern::Stream { duplex: false, .. });
        let pool = |is_used, byte| match is_used {
            true => Pool::new(size, buffers, byte),
            false => Pool::new(0, Buffers::Reused, byte),
        };
        self.pools.take_if(|(known, ..)| *known != pattern);
        let is_new = self.pools.is_none();
        let (_, outgoing, incoming) = self
            .pools
            .get_or_insert_with(|| (pattern, pool(sends, PAYLOAD), pool(receives, BLANK)));

        endpoint.yields = false;
        let mut side =
            Side { peer: endpoint.peers[0], endpoint, outgoing, incoming, measures, iterations };
        let time = match pattern {
            Pattern::PingPong { .. } | Pattern::OnGpu { .. } | Pattern::Connected => {
                side.ping_pong()
            }
            Pattern::Stream { duplex, .. } => side.stream(size, buffers, duplex),
            Pattern::Overlap { count, .. } => side.overlap(count),
            Pattern::Match { depth, unexpected: false } => side.match_posted(depth),
            Pattern::Match { depth, unexpected: true } => side.match_unexpected(depth),
            Pattern::Remote(access) => return side.remote(access),
            Pattern::ComputingTarget => return side.computing_target(),
        }?;
        side.endpoint.wait(0)?;
        ensure!(!is_new || incoming.first().holds(PAYLOAD), "a message arrived damaged");
        Ok(time)
    }
}

/// One worker's part in a pattern.
struct Side<'a> {
    endpoint: &'a mut Endpoint,
    peer: fi_addr_t,
    outgoing: &'a mut Pool,
    incoming: &'a mut Pool,
    measures: bool,
    iterations: u64,
}

impl Side<'_> {
    #[inline]
    fn signal(&mut self) -> Result<()> {
        self.endpoint.send(Buffer::empty(), self.peer, SIGNAL)
    }

    /// Waits for the peer's signal, and for all but `left` of this side's operations.
    #[inline]
    fn await_signal(&mut self, left: usize) -> Result<()> {
        self.endpoint.receive(Buffer::empty(), self.peer, SIGNAL)?;
        self.endpoint.wait(left)
    }

    /// Synchronises with the peer, and then times the iterations.
    #[inline]
    fn timed(
        &mut self,
        left: usize,
        mut iteration: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<Duration> {
        self.signal()?;
        self.await_signal(left)?;
        let start = Instant::now();
        for _ in 0..self.iterations {
            iteration(self)?;
        }
        Ok(start.elapsed())
    }

    fn ping_pong(&mut self) -> Result<Duration> {
        let (outgoing, incoming) = (self.outgoing.first(), self.incoming.first());
        self.timed(0, |side| {
            if side.measures {
                side.endpoint.send(outgoing, side.peer, DATA)?;
            }
            side.endpoint.receive(incoming, side.peer, DATA)?;
            side.endpoint.wait(0)?;
            if side.measures { Ok(()) } else { side.endpoint.send(outgoing, side.peer, DATA) }
        })
    }

    fn remote(&mut self, access: Access) -> Result<Duration> {
        let (input, output) = (self.outgoing.first(), self.incoming.first());
        if !self.measures {
            self.iterations = 0;
        }
        let time = self.timed(0, |side| {
            side.endpoint.access(access, input, output, side.peer)?;
            side.endpoint.wait(0)
        })?;
        // The peer serves while it waits for this.
        self.signal()?;
        self.await_signal(0).map(|()| time)
    }

    /// Counts only the reads. The target polls for a while first, as it would in a collective.
    fn computing_target(&mut self) -> Result<Duration> {
        let (buffer, mut waited) = (self.incoming.first(), Duration::ZERO);
        self.timed(0, |side| {
            if !side.measures {
                side.await_signal(0)?;
                side.signal()?;
                compute();
                side.signal()?;
                return side.endpoint.wait(0);
            }
            compute();
            side.signal()?;
            side.await_signal(0)?;
            let start = Instant::now();
            side.endpoint.access(Access::Read, buffer, buffer, side.peer)?;
            side.endpoint.wait(0)?;
            waited += start.elapsed();
            side.await_signal(0)
        })?;
        Ok(waited)
    }

    fn stream(&mut self, size: usize, buffers: Buffers, duplex: bool) -> Result<Duration> {
        let window = window(size);
        self.timed(0, |side| {
            if duplex || !side.measures {
                for _ in 0..window {
                    side.endpoint.receive(side.incoming.next(), side.peer, DATA)?;
                }
            }
            if duplex || side.measures {
                for _ in 0..window {
                    let buffer = side.outgoing.next();
                    if buffers == Buffers::Fresh {
                        buffer.fill(PAYLOAD);
                    }
                    side.endpoint.send(buffer, side.peer, DATA)?;
                }
            }
            if side.measures {
                return side.await_signal(0);
            }
            side.endpoint.wait(0)?;
            side.signal()
        })
    }

    /// Counts only the time from the measuring side's request until it has the messages.
    fn overlap(&mut self, count: usize) -> Result<Duration> {
        let mut waited = Duration::ZERO;
        self.timed(0, |side| {
            if side.measures {
                (0..count).try_for_each(|_| {
                    side.endpoint.receive(side.incoming.first(), side.peer, DATA)
                })?;
                let start = Instant::now();
                side.signal()?;
                side.endpoint.wait(0)?;
                waited += start.elapsed();
                return side.await_signal(0);
            }
            side.await_signal(0)?;
            (0..count)
                .try_for_each(|_| side.endpoint.send(side.outgoing.first(), side.peer, DATA))?;
            compute();
            side.endpoint.wait(0)?;
            side.signal()
        })?;
        Ok(waited)
    }

    /// Receives or sends a message for each tag.
    #[inline]
    fn post(&mut self, mut tags: impl Iterator<Item = u64>) -> Result<()> {
        tags.try_for_each(|tag| match self.measures {
            true => self.endpoint.receive(self.incoming.first(), self.peer, FIRST_MATCH + tag),
            false => self.endpoint.send(self.outgoing.first(), self.peer, FIRST_MATCH + tag),
        })
    }

    /// The measuring side keeps `depth` receives posted, and replaces each batch that is matched.
    fn match_posted(&mut self, depth: u64) -> Result<Duration> {
        let (mut batches, posted) = (Batches::new(depth), depth as usize);
        if !self.measures {
            let time = self.timed(0, |side| {
                side.await_signal(0)?;
                side.post(batches.next().rev())
            })?;
            self.await_signal(0)?;
            return self.post(0..depth).map(|()| time);
        }
        self.post(0..depth)?;
        let time = self.timed(posted, |side| {
            side.signal()?;
            side.endpoint.wait(posted - MATCH_BATCH as usize)?;
            side.post(batches.next())
        })?;
        self.signal().map(|()| time)
    }

    /// The measuring side holds `depth` unexpected messages. Its peer replaces each batch taken.
    fn match_unexpected(&mut self, depth: u64) -> Result<Duration> {
        let mut batches = Batches::new(depth);
        if !self.measures {
            self.post(0..depth)?;
            return self.timed(0, |side| {
                side.await_signal(0)?;
                side.post(batches.next())?;
                side.signal()
            });
        }
        let time = self.timed(0, |side| {
            side.post(batches.next().rev())?;
            side.signal()?;
            side.await_signal(0)
        })?;
        self.post(0..depth).map(|()| time)
    }
}

/// Ranges of tags from anywhere in a queue, in an order that both sides can work out.
struct Batches {
    count: u64,
    state: u64,
}

impl Batches {
    fn new(depth: u64) -> Self {
        Self { count: depth / MATCH_BATCH, state: 0 }
    }

    fn next(&mut self) -> std::ops::Range<u64> {
        // Knuth's linear congruential generator, whose high bits are the good ones.
        self.state = self.state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let first = (self.state >> 32) % self.count * MATCH_BATCH;
        first..first + MATCH_BATCH
    }
}

pub(super) fn exchange(endpoint: &mut Endpoint, size: usize, iterations: u64) -> Result<()> {
    let (outgoing, incoming) = (Buffer::leak(size, PAYLOAD), Buffer::leak(size, BLANK));
    let peers = endpoint.peers.clone();
    endpoint.yields = true;
    for iteration in 0..iterations {
        let tag = iteration << 8 | EXCHANGE;
        peers.iter().try_for_each(|&peer| endpoint.receive(incoming, peer, tag))?;
        peers.iter().try_for_each(|&peer| endpoint.send(outgoing, peer, tag))?;
        endpoint.wait(0)?;
    }
    Ok(())
}

/// Sends only after it has received, so that each pair makes one connection and not two.
pub(super) fn answer_exchange(endpoint: &mut Endpoint, skip: usize) -> Result<()> {
    let peers = endpoint.peers[skip..].to_vec();
    endpoint.yields = true;
    peers.iter().try_for_each(|&peer| endpoint.receive(Buffer::empty(), peer, EXCHANGE))?;
    endpoint.wait(0)?;
    peers.iter().try_for_each(|&peer| endpoint.send(Buffer::empty(), peer, EXCHANGE))
}
