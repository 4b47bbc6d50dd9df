//! Frames over one queue pair.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use zerocopy::IntoBytes;

use super::Obstacle;
use super::card::Card;
use super::credit::{Credits, MAX_SEGMENTS, Purpose};
use super::fetch::{Fetches, MAX_READS};
use super::hub::SharedHub;
use super::ibv::{BUFFER, Completion, Port, QueuePair, Region};
use super::inbox::{Inbox, Segment};
use super::milestone::Milestone;
use crate::link::api::{Full, Header, LinkFlags, RemoteBuffer, Violation};
use crate::table::Key;
use crate::{Level, SendBuffer};

/// The payload that fills whole segments.
pub(super) const CHUNK: usize = 4 * BUFFER - Header::SIZE;
const _: () = assert!(CHUNK < (MAX_SEGMENTS - 1) * BUFFER);

/// The longest frame that is sent inline, if the device allows as much.
const MAX_INLINE: usize = 256;

/// A shorter message is copied, which spares both sides a registration.
const MIN_EXPOSED: usize = 64 << 10;

/// The most buffers that are pinned for one peer, which may be long in asking for them.
const MAX_EXPOSED: usize = 256;

/// How long a device may take to flush a queue pair. The peer has no part in that.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

/// Why a stream carries no more.
#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Device(&'static str),
    Peer(Violation),
}

pub(super) struct Stream {
    /// It goes before the regions: a peer that is reading one must meet silence, not a refusal.
    pair: QueuePair,
    exposed: HashMap<u32, Region>,
    fetches: Fetches,
    hub: SharedHub,
    key: Key,
    port: Port,
    pub(super) card: Card,
    credits: Credits,
    pub(super) inbox: Inbox,
    mail: VecDeque<Completion>,
    /// The latest work request that is known to have succeeded.
    succeeded: u64,
    /// The segments up to the last whole message, whose sender thinks it on its way.
    promised: u64,
    pub(super) fault: Option<Fault>,
    /// Whether it is connected, and not yet flushed.
    live: bool,
    /// Whether a write or a token has had to wait, and whether anything has completed since.
    starved: bool,
    relieved: bool,
}

/// Its beginning and its end.
impl Stream {
    pub(super) fn new(hub: &SharedHub, key: Key) -> Result<Self, Obstacle> {
        let (pair, port, window) = hub.lock().admit(key)?;
        let psn = RandomState::new().hash_one(pair.number) as u32;
        let card = Card::new(&port, pair.number, psn, window, pair.max_reads.min(MAX_READS as u8));
        Ok(Self {
            pair,
            exposed: HashMap::new(),
            fetches: Fetches::default(),
            hub: hub.clone(),
            key,
            port,
            card,
            credits: Credits::new(window),
            inbox: Inbox::default(),
            mail: VecDeque::new(),
            succeeded: 0,
            promised: 0,
            fault: None,
            live: false,
            starved: false,
            relieved: false,
        })
    }

    pub(super) fn connect(&mut self, peer: &Card) -> Result<(), Obstacle> {
        let path = self.card.path_to(peer)?;
        self.pair.connect(&self.port, &path)?;
        self.credits.open(peer.window());
        self.fetches.allow(if path.reads > 0 { self.port.max_message } else { 0 });
        self.live = true;
        Ok(())
    }

    /// Sends an empty segment, whose acknowledgement shows that packets pass both ways.
    pub(super) fn probe(&mut self) -> Result<Milestone, Obstacle> {
        self.pair.send_inline(&[], self.credits.spend(false), true)?;
        Ok(Milestone::Acknowledged(self.pair.posted()))
    }

    /// Tells the peer how much was read. Its acknowledgement stands for that of all before it.
    pub(super) fn sign_off(&mut self) {
        self.absorb();
        let needed = !self.credits.are_returned() || self.succeeded < self.pair.posted();
        if needed && self.has_room(1, Purpose::Last) {
            self.hub.lock().queues.replenish();
            let posted = self.pair.send_inline(&[], self.credits.spend(false), true);
            self.note(posted);
        }
    }

    /// Whether all that was sent has reached the peer's memory, or never will. If not, the next
    /// completion keeps the context from sleeping.
    pub(super) fn is_settled(&mut self) -> bool {
        self.absorb();
        self.park(false);
        !self.live || self.fault.is_some() || self.succeeded == self.pair.posted()
    }

    /// The segments of whole messages that the peer is not known to have read.
    pub(super) fn unread(&self) -> u64 {
        self.promised.saturating_sub(self.credits.delivered)
    }

    /// Stops the queue pair, and waits for its last completion. Then all that came is in the inbox.
    /// Returns false if it was not running.
    pub(super) fn flush(&mut self) -> bool {
        if !mem::take(&mut self.live) {
            return false;
        }
        // The completion of one more request marks the end.
        if self.pair.flush().and_then(|()| self.pair.send_inline(&[], 0, true)).is_err() {
            return true;
        }
        let deadline = Instant::now() + FLUSH_LIMIT;
        loop {
            self.hub.lock().arm();
            self.absorb();
            let done = self.pair.finished() == self.pair.posted();
            if done || !self.hub.lock().sleep(deadline) {
                return true;
            }
        }
    }

    /// Destroys the queue pair while others live on.
    pub(super) fn retire(mut self) {
        self.flush();
        let mut hub = self.hub.lock();
        hub.queues.spare.extend(self.inbox.segments.drain(..).map(|segment| segment.buffer));
        hub.evict(self.pair);
    }
}

/// Its traffic.
impl Stream {
    /// Acts on the completions that have come.
    pub(super) fn absorb(&mut self) {
        let mut hub = self.hub.lock();
        hub.collect(self.pair.number, &mut self.mail);
        if self.mail.is_empty() {
            return;
        }
        self.relieved |= self.starved;
        while let Some(completion) = self.mail.pop_front() {
            match completion {
                Completion::Received { buffer, len, immediate } => {
                    let spoilt = matches!(self.fault, Some(Fault::Peer(_)));
                    match self.credits.arrive(immediate) {
                        Ok(()) if !spoilt => {
                            self.inbox.segments.push_back(Segment { buffer, len, immediate });
                        }
                        arrived => {
                            self.fault = arrived.err().map(Fault::Peer).or(self.fault);
                            hub.queues.spare.push(buffer);
                        }
                    }
                }
                Completion::Sent(finished) => {
                    self.pair.retire(finished, &mut hub.send_buffers);
                    self.succeeded = self.pair.finished();
                    hub.feed();
                }
                Completion::Failed(finished, cause) => {
                    finished.into_iter().for_each(|it| self.pair.retire(it, &mut hub.send_buffers));
                    self.fault = self.fault.or(self.live.then_some(Fault::Device(cause)));
                }
            }
        }
        drop(hub);
        self.fetches.complete(self.succeeded);
        self.post_reads();
        self.release();
    }

    /// Like credits, places in the send queue are left for what matters more, and one for a flush.
    fn has_room(&self, segments: usize, purpose: Purpose) -> bool {
        self.live
            && self.fault.is_none()
            && self.credits.afford(segments, purpose)
            && self.pair.room() > segments + purpose as usize
    }

    fn note(&mut self, posted: Result<(), Obstacle>) {
        if posted.is_err() {
            self.fault.get_or_insert(Fault::Device("the device refused a work request"));
        }
    }

    pub(super) fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<Milestone>, Full> {
        let len = Header::SIZE + payload.size();
        let count = len.div_ceil(BUFFER);
        if !self.has_room(count, Purpose::Frame) {
            self.absorb();
        }
        let (room, urgent) = (self.has_room(count, Purpose::Frame), level > Level::Transmit);
        let mut hub = self.hub.lock();
        let inline = len <= self.pair.max_inline.min(MAX_INLINE);
        if !room || !inline && !hub.stock(count, self.key) {
            self.starved = true;
            return Err(Full);
        }
        // The segments will return credit for all that is read.
        hub.queues.replenish();
        let posted = if inline {
            let mut bytes = [0; MAX_INLINE];
            copy_frame(&header, payload, 0, &mut bytes[..len]);
            self.pair.send_inline(
                &bytes[..len],
                self.credits.spend(urgent),
                level == Level::Transmit,
            )
        } else {
            let first = hub.send_buffers.len() - count;
            hub.send_buffers.drain(first..).enumerate().try_for_each(|(n, mut buffer)| {
                let (part, last) = (BUFFER.min(len - n * BUFFER), n + 1 == count);
                copy_frame(&header, payload, n * BUFFER, &mut buffer[..part]);
                // The buffers are everyone's, so a frame's last asks for them all back.
                self.pair.send(buffer, part, self.credits.spend(urgent && last), last)
            })
        };
        drop(hub);
        if posted.is_err() {
            self.note(posted);
            return Err(Full);
        }
        if header.has(LinkFlags::MESSAGE) {
            self.promised = self.credits.sent;
        }
        Ok(match level {
            Level::Inject => None,
            Level::Transmit => Some(Milestone::Acknowledged(self.pair.posted())),
            Level::Delivery | Level::Match => Some(Milestone::Delivered(self.credits.sent)),
        })
    }

    pub(super) fn has_reached(&mut self, milestone: Milestone) -> bool {
        let reached = |stream: &Self| match milestone {
            Milestone::Acknowledged(request) => request <= stream.succeeded,
            Milestone::Delivered(segments) => segments <= stream.credits.delivered,
            Milestone::Fetched(messages) => messages <= stream.fetches.completed,
        };
        if !reached(self) {
            self.absorb();
            self.starved |= !reached(self);
        }
        reached(self)
    }

    pub(super) fn peek(&mut self) -> Result<Option<Header>, Violation> {
        if self.inbox.is_waiting() {
            self.absorb();
        }
        while let Some(update) = self.inbox.take_update() {
            self.credits.consume(update.immediate);
            self.hub.lock().queues.spare.push(update.buffer);
            self.release();
        }
        self.inbox.peek()
    }

    pub(super) fn consume(&mut self) {
        let mut hub = self.hub.lock();
        for segment in self.inbox.take_frame() {
            self.credits.consume(segment.immediate);
            hub.queues.spare.push(segment.buffer);
        }
    }

    /// Posts the buffers that are read, and tells the peer if it needs to know.
    pub(super) fn release(&mut self) {
        self.hub.lock().queues.replenish();
        if self.credits.update_is_due() && self.has_room(1, Purpose::Update) {
            let posted = self.pair.send_inline(&[], self.credits.spend(false), false);
            self.note(posted);
        }
    }

    /// Asks to be woken by the next completion. Returns false if there is news already, which a
    /// frame is once the channel is `reading` them.
    pub(super) fn park(&mut self, reading: bool) -> bool {
        let unread = reading && !self.inbox.is_waiting();
        let relieved = mem::take(&mut self.relieved);
        self.starved &= !relieved;
        self.hub.lock().park(self.pair.number, true) && !relieved && !unread && self.fault.is_none()
    }

    pub(super) fn unpark(&mut self) {
        self.hub.lock().park(self.pair.number, false);
    }
}

/// Its long messages.
impl Stream {
    pub(super) fn register(&mut self, bytes: &[u8]) -> Option<RemoteBuffer> {
        // An offer that finds no room would be registered in vain.
        let worthwhile = bytes.len() >= MIN_EXPOSED && self.has_room(1, Purpose::Frame);
        if !worthwhile || !self.fetches.are_allowed() || self.exposed.len() == MAX_EXPOSED {
            return None;
        }
        let mut hub = self.hub.lock();
        let region = hub.domain.expose(bytes).inspect_err(|why| hub.must_copy(why)).ok()?;
        let key = region.remote_key();
        self.exposed.insert(key, region);
        Some(RemoteBuffer { address: bytes.as_ptr().addr() as u64, rkey: key })
    }

    /// Whether the device has any of the program's buffers. Only the queue pair's end takes them
    /// back for sure: the key of a region that is dropped may be given out again.
    pub(super) fn holds_user_buffers(&self) -> bool {
        !self.exposed.is_empty() || self.fetches.are_under_way()
    }

    pub(super) fn deregister(&mut self, remote: RemoteBuffer) {
        self.exposed.remove(&remote.rkey);
    }

    pub(super) fn rdma_read(&mut self, from: RemoteBuffer, into: &mut [u8]) -> Option<Milestone> {
        if !self.fetches.are_allowed() {
            return None;
        }
        let mut hub = self.hub.lock();
        let started = self.fetches.start(&hub.domain, from, into);
        let number = started.inspect_err(|why| hub.must_copy(why)).ok()?;
        drop(hub);
        self.post_reads();
        Some(Milestone::Fetched(number))
    }

    fn post_reads(&mut self) {
        if self.live && self.fault.is_none() {
            let posted = self.fetches.post(&mut self.pair);
            self.note(posted);
        }
    }
}

/// Fills `into` with a frame's bytes from `start`, which is 0 or past the header.
fn copy_frame<B: SendBuffer + ?Sized>(header: &Header, payload: &B, start: usize, into: &mut [u8]) {
    let mut filled = 0;
    if start == 0 {
        into[..Header::SIZE].copy_from_slice(header.as_bytes());
        filled = Header::SIZE;
    }
    while filled < into.len() {
        let run = payload.run(start + filled - Header::SIZE);
        let len = run.len().min(into.len() - filled);
        into[filled..filled + len].copy_from_slice(&run[..len]);
        filled += len;
    }
}
