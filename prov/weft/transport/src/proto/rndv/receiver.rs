//! The receiver's side of a rendezvous.

use std::collections::VecDeque;

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use crate::buffer::scatter;
use crate::link::api::{BufferAttr, Channel, CompletionToken, Local, RemoteBuffer, Violation};
use crate::matching::{Body, Matcher};
use crate::proto::cma::{Owner, PeerBuffer};
use crate::proto::io::{FrameIo, Next, Output};
use crate::proto::order::Turn;
use crate::proto::region;
use crate::table::{Key, Table};
use crate::wire::{Header, Opcode, Rts};
use crate::{Completions, Envelope, Error, RecvBuffer, SendBuffer};

/// An RTS and the receive that it has matched.
pub(crate) struct Match<R> {
    pub(crate) rts: Rts,
    pub(crate) envelope: Envelope,
    pub(crate) buffer: R,
}

/// A receive whose bytes are on their way.
struct Transfer<R> {
    /// Boxed, since a device may have the address of its room.
    buffer: Box<R>,
    envelope: Envelope,
    rts: Rts,
    filled: usize,
    wanted: usize,
    /// If the receive is silent.
    turn: Option<Turn>,
}

fn done(rts: &Rts) -> Header {
    Header::done(rts.key.get())
}

/// The rendezvous receives from one peer.
pub(crate) struct Receiver<R> {
    streams: Table<Transfer<R>>,
    /// The RDMA reads under way, oldest first.
    rdma_reads: VecDeque<(CompletionToken, Transfer<R>)>,
}

impl<R: RecvBuffer> Receiver<R> {
    pub(crate) fn new() -> Self {
        Self { streams: Table::default(), rdma_reads: VecDeque::new() }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.streams.len() == 0 && self.rdma_reads.is_empty()
    }

    #[inline]
    pub(crate) fn rdma_reads(&self) -> usize {
        self.rdma_reads.len()
    }

    /// Handles an `Rts` frame. Returns its match, which is to be [started](Self::start), if it has one.
    pub(crate) fn on_rts<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
        matcher: &mut Matcher<R>,
    ) -> Result<Option<Match<R>>, Violation> {
        let rts: Rts = io.read_payload(header)?;
        let len = isize::try_from(rts.len.get());
        let len = len.map_err(|_| Violation("its RTS has an impossible length"))?.unsigned_abs();
        io.rx_credit.charge(0)?;
        io.counters.count_received(1, len);
        let envelope = header.envelope(io.sender.address, len);
        let Some(buffer) = matcher.take_posted(header.queue(), &envelope) else {
            io.keep_unexpected(matcher, header.queue(), envelope, Body::Rts(rts));
            return Ok(None);
        };
        Ok(Some(Match { rts, envelope, buffer }))
    }

    /// Tells the sender that its unexpected message was discarded.
    pub(crate) fn discard<C: Channel, S: SendBuffer>(
        io: &mut FrameIo<C, S, R>,
        rts: &Rts,
        cq: &mut impl Completions<S, R>,
    ) {
        io.respond(done(rts), &[], cq);
    }

    /// Gets as much of a message as its receive holds. `also_sending` says that a rendezvous goes
    /// the other way too.
    #[inline(never)]
    pub(crate) fn start<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        Match { rts, envelope, mut buffer }: Match<R>,
        also_sending: bool,
        cq: &mut impl Completions<S, R>,
    ) {
        let (wanted, address) = (envelope.len.min(buffer.capacity()), rts.location.address.get());
        if wanted == 0 || address != 0 && copy_by_cma(io, &rts, &mut buffer, wanted, also_sending) {
            io.counters.pulled_bytes += wanted as u64;
            io.queue_done(done(&rts), buffer, envelope);
            return io.try_write_responses(cq);
        }
        let attr = BufferAttr { memory: buffer.memory(), registration: buffer.registration() };
        if address != 0 {
            region::introduce(&mut io.channel, attr, cq.memory());
        }
        let (turn, buffer) = (buffer.is_silent().then(|| io.order.start()), Box::new(buffer));
        let mut transfer = Transfer { buffer, envelope, rts, filled: 0, wanted, turn };
        if address != 0
            && io.channel.capabilities().has_rdma_read()
            && let Some(room) = transfer.buffer.run_mut(0).get_mut(..wanted)
            && let remote = (RemoteBuffer { address, rkey: rts.rkey.get() })
            && let Some(token) = io.channel.rdma_read(remote, room, attr)
        {
            self.rdma_reads.push_back((token, transfer));
            io.output = Output::Ready;
            return;
        }
        let keys = [rts.key.get(), self.streams.insert(transfer).to_bits()];
        let cts = Header::new(Opcode::Cts, 0, keys, size_of::<U64>());
        io.respond(cts, U64::new(wanted as u64).as_bytes(), cq);
    }

    /// Handles a `Data` frame of a stream.
    pub(crate) fn on_data<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, Violation> {
        let key = Key::from_bits(header.args()[0]);
        let stream = self.streams.get_mut(key);
        let stream = stream.ok_or(Violation("it sent bytes of a message that has had no CTS"))?;
        if header.len() > stream.wanted - stream.filled {
            return Err(Violation("it sent more of a message than the CTS asked for"));
        }
        let end = stream.filled + header.len();
        stream.filled =
            scatter(&mut *stream.buffer, stream.filled, end, |_, run| io.channel.read(run));
        if stream.filled < end {
            return Ok(Next::Stall);
        }
        let is_whole = end == stream.wanted;
        if (is_whole || header.len() == 0)
            && let Some(stream) = self.streams.remove(key)
        {
            io.end_turn(stream.turn, cq);
            match is_whole {
                true => io.received(*stream.buffer, &stream.envelope, cq),
                false => cq.received(*stream.buffer, Err(Error::Device)),
            }
        }
        Ok(Next::Release)
    }

    /// Queues a `Done` for each RDMA read that has finished.
    #[inline]
    pub(crate) fn complete_rdma_reads<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        cq: &mut impl Completions<S, R>,
    ) {
        while self.rdma_reads.front().is_some_and(|read| io.channel.is_complete(read.0))
            && let Some((_, read)) = self.rdma_reads.pop_front()
        {
            io.counters.pulled_bytes += read.wanted as u64;
            io.end_turn(read.turn, cq);
            io.queue_done(done(&read.rts), *read.buffer, read.envelope);
        }
    }

    /// The buffers of the unfinished receives.
    pub(crate) fn finish(mut self) -> Vec<R> {
        let reading = self.rdma_reads.into_iter().map(|(_, transfer)| transfer);
        self.streams.drain().chain(reading).map(|transfer| *transfer.buffer).collect()
    }
}

/// Returns whether `buffer` now has the first `wanted` bytes of the message.
fn copy_by_cma<C: Channel, S, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    rts: &Rts,
    buffer: &mut R,
    wanted: usize,
    also_sending: bool,
) -> bool {
    let name = (Owner::Rendezvous, rts.key.get());
    let Ok(mut message) = PeerBuffer::open(io, name, rts.location, also_sending) else {
        return false;
    };
    let fill = |_, run: &mut [u8]| {
        let len = run.len();
        message.copy(io, Local::Into(run)).map_or(0, |()| len)
    };
    scatter(buffer, 0, wanted, fill) == wanted
}
