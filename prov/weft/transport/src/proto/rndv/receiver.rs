//! The receiver's side of a rendezvous.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use crate::buffer::scatter;
use crate::link::api::{BufferAttr, Channel, CompletionToken, End, RemoteBuffer, Violation};
use crate::matching::{Body, Matcher};
use crate::proto::io::{FrameIo, Next, Output};
use crate::table::{Key, Table};
use crate::wire::{DataKind, Header, Opcode, Rts};
use crate::{Completions, Envelope, RecvBuffer, SendBuffer};

/// How long a sender may be silent before it counts as not polling. A frame can take 10 µs to write.
const SILENCE: Duration = Duration::from_micros(16);

/// The bounds of one CMA read, after which the channel is polled again.
const MIN_CMA_READ: usize = 64 << 10;
const MAX_CMA_READ: usize = 4 << 20;

/// A context's choice between a stream and a CMA read, where a link has both.
///
/// A stream's second copy pays only between two sides that attend to each other. Among many peers,
/// every core has its own copying to do, and streams would touch a payload buffer for each pair.
#[derive(Default)]
pub(crate) struct StreamPolicy {
    /// Whether the thread shares its core, so that its polls are too far apart for a stream.
    pub(crate) oversubscribed: bool,
    /// The connection of the latest RTS that was matched.
    latest: Option<Key>,
}

impl StreamPolicy {
    fn prefers_stream(&mut self, connection: Key) -> bool {
        self.latest.replace(connection).is_none_or(|last| last == connection)
            && !self.oversubscribed
    }
}

/// A receive that an RTS has matched. The bytes in `front..back` are still missing.
struct Transfer<R> {
    /// Boxed, since a device may have the address of its room.
    buffer: Box<R>,
    envelope: Envelope,
    rts: Rts,
    front: usize,
    back: usize,
    wanted: usize,
    sent_cts: bool,
    takes_prefix: bool,
    /// Since when the eager prefix has made no progress. A full channel cuts a prefix short.
    stalled_since: Option<Instant>,
}

impl<R: RecvBuffer> Transfer<R> {
    fn send_cts<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        key: Key,
        cq: &mut impl Completions<S, R>,
    ) {
        self.sent_cts = true;
        let (keys, wanted) = ([self.rts.key.get(), key.to_bits()], U64::new(self.wanted as u64));
        let header = Header::new(Opcode::Cts, self.takes_prefix.into(), keys, size_of::<U64>());
        io.respond(header, wanted.as_bytes(), cq);
    }

    fn send_done<C: Channel, S: SendBuffer>(
        self,
        io: &mut FrameIo<C, S, R>,
        cq: &mut impl Completions<S, R>,
    ) {
        self.queue_done(io);
        io.try_write_responses(cq);
    }

    fn queue_done<C: Channel, S: SendBuffer>(self, io: &mut FrameIo<C, S, R>) {
        io.queue_done(done(&self.rts, self.takes_prefix), *self.buffer, self.envelope);
    }

    /// The bytes that come without a CTS.
    fn prefix(&self) -> usize {
        if self.takes_prefix { self.rts.prefix.get() as usize } else { 0 }
    }
}

fn done(rts: &Rts, takes_prefix: bool) -> Header {
    Header::new(Opcode::Done, takes_prefix.into(), [rts.key.get(), 0], 0)
}

/// An RTS and the receive that it has matched.
pub(crate) struct Match<R> {
    pub(crate) rts: Rts,
    pub(crate) envelope: Envelope,
    pub(crate) buffer: R,
    /// Whether the receive was posted first, so that the eager prefix is still in the channel.
    pub(crate) expected: bool,
}

/// The rendezvous receives from one peer.
pub(crate) struct Receiver<R> {
    transfers: Table<Transfer<R>>,
    /// Those that CMA can read, oldest first. The first is never one that has ended.
    cma_queue: VecDeque<Key>,
    /// The transfer that takes the eager prefix of the latest RTS.
    prefix_target: Option<Key>,
    silent_since: Option<Instant>,
    /// The length of the latest CMA read, if the sender has streamed nothing since. Such a sender
    /// is not waited for again. Reads start short and grow, in case it was only interrupted.
    cma_len: Option<usize>,
    /// A CMA read that has yet to be [confirmed](Self::confirm_cma_read), and its start offset.
    unconfirmed: Option<(Key, usize)>,
    /// The RDMA reads under way, oldest first. No frame can refer to these transfers.
    rdma_reads: VecDeque<(CompletionToken, Transfer<R>)>,
}

impl<R: RecvBuffer> Receiver<R> {
    pub(crate) fn new() -> Self {
        let (transfers, cma_queue, rdma_reads) = Default::default();
        let (prefix_target, silent_since, cma_len, unconfirmed) = Default::default();
        Self { transfers, cma_queue, prefix_target, silent_since, cma_len, unconfirmed, rdma_reads }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.transfers.len() == 0 && self.rdma_reads.is_empty()
    }

    #[inline]
    pub(crate) fn wants_cma_read(&self) -> bool {
        !self.cma_queue.is_empty()
    }

    #[inline]
    pub(crate) fn rdma_reads(&self) -> usize {
        self.rdma_reads.len()
    }

    /// Notes that frames are arriving, so the sender is polling.
    #[inline]
    pub(crate) fn heard(&mut self) {
        self.silent_since = None;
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
        self.prefix_target = None;
        let envelope = header.envelope(io.sender.address, len);
        let Some(buffer) = matcher.take_posted(header.queue(), &envelope) else {
            io.keep_unexpected(matcher, header.queue(), envelope, Body::Rts(rts));
            return Ok(None);
        };
        Ok(Some(Match { rts, envelope, buffer, expected: true }))
    }

    /// Tells the sender that its unexpected message was discarded.
    pub(crate) fn discard<C: Channel, S: SendBuffer>(
        io: &mut FrameIo<C, S, R>,
        rts: &Rts,
        cq: &mut impl Completions<S, R>,
    ) {
        io.respond(done(rts, false), &[], cq);
    }

    /// Chooses how to get as much of a message as its receive holds. `also_sending` says that a
    /// rendezvous goes the other way too.
    #[inline(never)]
    pub(crate) fn start<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        Match { rts, envelope, buffer, expected }: Match<R>,
        policy: &mut StreamPolicy,
        also_sending: bool,
        cq: &mut impl Completions<S, R>,
    ) {
        let (wanted, link) = (envelope.len.min(buffer.capacity()), io.channel.capabilities());
        let attr = BufferAttr { memory: buffer.memory(), registration: buffer.registration() };
        let cma = rts.address != 0 && link.has_cma_read();
        // Streams in both directions make each core do both copies, which pays only within a cache.
        let streams = policy.prefers_stream(io.key)
            && (!also_sending || wanted <= MIN_CMA_READ || io.channel.shares_cache());
        let takes_prefix = expected && streams && cma && wanted == envelope.len;
        let all_prefix = takes_prefix && rts.prefix.get() as usize >= wanted;
        let mut transfer = Transfer {
            buffer: Box::new(buffer),
            envelope,
            rts,
            front: 0,
            back: wanted,
            wanted,
            sent_cts: false,
            takes_prefix,
            stalled_since: None,
        };
        if wanted == 0 {
            return transfer.send_done(io, cq);
        }
        let remote = RemoteBuffer { address: rts.address.get(), rkey: rts.rkey.get() };
        if remote.address != 0
            && link.has_rdma_read()
            && let Some(room) = transfer.buffer.run_mut(0).get_mut(..wanted)
            && let Some(token) = io.channel.rdma_read(remote, room, attr)
        {
            self.rdma_reads.push_back((token, transfer));
            io.output = Output::Ready;
            return;
        }
        if !cma || streams && !all_prefix {
            transfer.send_cts(io, self.transfers.next_key(), cq);
        }
        let key = self.transfers.insert(transfer);
        if takes_prefix {
            self.prefix_target = Some(key);
        }
        if cma {
            self.cma_queue.push_back(key);
        }
    }

    /// Handles a `Data` frame of a stream.
    pub(crate) fn on_data<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, Violation> {
        self.cma_len = None;
        self.place(io, Key::from_bits(header.args()[0]), header, cq)
    }

    /// Handles a `Data` frame of an eager prefix, which does not show that the sender is polling.
    pub(crate) fn on_prefix<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, Violation> {
        if !io.channel.capabilities().has_cma_read() {
            return Err(Violation("it sent an eager prefix over a network"));
        }
        self.prefix_target.map_or(Ok(Next::Release), |key| self.place(io, key, header, cq))
    }

    fn place<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        key: Key,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, Violation> {
        let transfer = match self.transfers.get_mut(key) {
            Some(transfer) => transfer,
            // A CMA read has finished it meanwhile.
            None if io.channel.capabilities().has_cma_read() => return Ok(Next::Release),
            None => return Err(Violation("it sent bytes of a message that has had no CTS")),
        };
        if header.len() > transfer.wanted - transfer.front {
            return Err(Violation("it sent more of a message than the CTS asked for"));
        }
        transfer.stalled_since = None;
        let end = transfer.front + header.len();
        transfer.front =
            scatter(&mut *transfer.buffer, transfer.front, end, |_, run| io.channel.read(run));
        if transfer.front < end {
            return Ok(Next::Stall);
        }
        // A sender that wrote the end of a stream has had a CTS, and needs no `Done`.
        if transfer.front == transfer.wanted && header.data_kind() == Some(DataKind::Message) {
            if let Some(transfer) = self.remove(key) {
                io.received(*transfer.buffer, &transfer.envelope, cq);
            }
        } else {
            self.finish_if_whole(io, key, cq);
        }
        Ok(Next::Release)
    }

    /// Reads by CMA if the sender is not polling. Call it only when the channel was just found
    /// empty. Returns whether anything moved.
    #[inline(never)]
    pub(crate) fn progress_cma<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        now: Instant,
        cq: &mut impl Completions<S, R>,
    ) -> Result<bool, End> {
        let moved = self.confirm_cma_read(io, cq) | self.cma_read(io, now, cq);
        // A program that gets no completion may yield its core, so do not wait for the next poll.
        if self.unconfirmed.is_some() && io.channel.peek()?.is_none() {
            self.confirm_cma_read(io, cq);
        }
        Ok(moved)
    }

    /// A CMA read can race with the sender reusing its buffer. That happens only after the sender's
    /// last frame, so the read is good if the channel is still empty afterwards.
    fn confirm_cma_read<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        cq: &mut impl Completions<S, R>,
    ) -> bool {
        let Some((key, start)) = self.unconfirmed.take() else { return false };
        let Some(transfer) = self.transfers.get_mut(key) else { return false };
        io.counters.pulled_bytes += (transfer.back - start) as u64;
        transfer.back = start;
        self.finish_if_whole(io, key, cq);
        true
    }

    /// Reads the last missing bytes of the oldest transfer, unless they are likely on their way.
    fn cma_read<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        now: Instant,
        cq: &mut impl Completions<S, R>,
    ) -> bool {
        let Some(&key) = self.cma_queue.front() else { return false };
        let Some(transfer) = self.transfers.get_mut(key) else { return false };
        let only_prefix = transfer.back <= transfer.prefix();
        let floor =
            if only_prefix { transfer.front } else { transfer.front.max(transfer.prefix()) };
        let on_their_way = only_prefix || transfer.sent_cts && self.cma_len.is_none();
        // After CTS, any frame shows that the sender is polling, so time the connection's silence.
        // A prefix that was cut short is never resumed, so without CTS time this transfer alone.
        let since = match transfer.sent_cts {
            true => &mut self.silent_since,
            false => &mut transfer.stalled_since,
        };
        if on_their_way && now - *since.get_or_insert(now) < SILENCE {
            return false;
        }
        let mut len = MAX_CMA_READ;
        if transfer.sent_cts {
            len = self.cma_len.map_or(MIN_CMA_READ, |len| MAX_CMA_READ.min(4 * len));
            self.cma_len = Some(len);
        }
        let start = transfer.back.saturating_sub(len).max(floor);
        let address = transfer.rts.address.get();
        let end = scatter(&mut *transfer.buffer, start, transfer.back, |at, run| {
            if io.channel.cma_read(address.wrapping_add(at as u64), run) { run.len() } else { 0 }
        });
        if end == transfer.back {
            self.unconfirmed = Some((key, start));
        } else {
            self.fall_back_to_streams(io, cq);
        }
        true
    }

    fn fall_back_to_streams<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        cq: &mut impl Completions<S, R>,
    ) {
        for key in mem::take(&mut self.cma_queue) {
            if let Some(transfer) = self.transfers.get_mut(key).filter(|it| !it.sent_cts) {
                transfer.send_cts(io, key, cq);
            }
        }
    }

    /// Queues a `Done` for each RDMA read that has finished.
    #[inline]
    pub(crate) fn complete_rdma_reads<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
    ) {
        while self.rdma_reads.front().is_some_and(|read| io.channel.is_complete(read.0))
            && let Some((_, transfer)) = self.rdma_reads.pop_front()
        {
            io.counters.pulled_bytes += transfer.wanted as u64;
            transfer.queue_done(io);
        }
    }

    fn finish_if_whole<C: Channel, S: SendBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        key: Key,
        cq: &mut impl Completions<S, R>,
    ) {
        if self.transfers.get_mut(key).is_some_and(|it| it.front >= it.back)
            && let Some(transfer) = self.remove(key)
        {
            transfer.send_done(io, cq);
        }
    }

    fn remove(&mut self, key: Key) -> Option<Transfer<R>> {
        let transfer = self.transfers.remove(key);
        while self.cma_queue.front().is_some_and(|&key| self.transfers.get_mut(key).is_none()) {
            self.cma_queue.pop_front();
        }
        transfer
    }

    /// The buffers of the unfinished receives.
    pub(crate) fn finish(mut self) -> Vec<R> {
        let reading = self.rdma_reads.into_iter().map(|(_, transfer)| transfer);
        self.transfers.drain().chain(reading).map(|transfer| *transfer.buffer).collect()
    }
}
