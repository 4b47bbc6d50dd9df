//! A channel through shared memory: a ring each way.

use std::sync::Arc;
use std::time::Instant;

use tracing::{error, warn};

use super::cma::Cma;
use super::connect::Connecting;
use super::doorbell::Doorbell;
use super::layout::MAX_PAYLOAD;
use super::presence::{self, Presence};
use super::process::Process;
use super::ring::{Reader, Writer};
use super::segment::Segment;
use super::socket::UnixSocket;
use super::trim::Trim;
use super::wakeup::{GRACE, Published, WakeState, may_be_parked, needs_doorbell};
use crate::link::LOST;
use crate::link::api::{
    Capabilities, Channel, CmaError, CompletionToken, End, Full, Header, Incarnation, Inline,
    LinkFlags, Local, Parked, Piece, RemoteAccess, Split, Violation,
};
use crate::link::poller::Poller;
use crate::table::Key;
use crate::{Access, Address, Error, Level, LinkKind, SendBuffer};

/// After this many batches read without parking, a side declares itself [`WakeState::BusyPolling`].
const BUSY_POLL_BATCHES: u32 = 32;

pub(crate) struct ShmChannel {
    writer: Writer,
    reader: Reader,
    pub(super) segment: Segment,
    /// Set until the handshake is sent. No frame is accepted before that, since it might never
    /// arrive.
    pub(super) connecting: Option<Connecting>,
    pub(super) presence: Presence,
    pub(super) peer: Address,
    pub(super) process: Option<Process>,
    /// Why the channel ends. It is reported once the inbound ring is empty.
    pub(super) end: Option<End>,
    /// The frames written up to and including the last [`LinkFlags::MESSAGE`].
    last_message: u64,
    /// The writer's tail when a write or a token first had to wait. Once the tail moves, there is
    /// reason to try again.
    blocked_at: Option<u64>,
    batches_to_busy_poll: u32,
    /// When the [`GRACE`] period ends, after a side that was busy polling has parked.
    grace_ends: Option<Instant>,
    parked: bool,
    trim: Trim,
    cma: Cma,
    /// The frames written up to and including the last request for help.
    last_help: u64,
    /// Whether it leads to its own context.
    pub(super) loopback: bool,
}

impl ShmChannel {
    /// A channel that writes the outbound ring of `segment`, and is rung at `doorbell` as `key`.
    pub(super) fn new(
        segment: Segment,
        peer: Address,
        doorbell: impl Into<Option<Arc<Doorbell>>>,
        key: Key,
    ) -> Self {
        Self {
            presence: Presence::new(&segment, doorbell.into(), key),
            writer: Writer::default(),
            reader: Reader::default(),
            segment,
            connecting: None,
            peer,
            process: None,
            end: None,
            last_message: 0,
            blocked_at: None,
            batches_to_busy_poll: BUSY_POLL_BATCHES,
            grace_ends: None,
            parked: false,
            trim: Trim::default(),
            cma: Cma::default(),
            last_help: 0,
            loopback: false,
        }
    }

    #[inline(always)]
    fn wake_peer(&self, published: Published) {
        if needs_doorbell(self.segment.outbound(), published) {
            self.presence.ring(&self.segment);
        }
    }

    /// What few inline frames need. As one call, it leaves the fast path nothing to keep in registers.
    #[inline(never)]
    fn finish_inline(&self) {
        if self.writer.is_claim_due() {
            self.writer.claim_slots(self.segment.outbound());
        }
        self.wake_peer(Published::Frame);
    }

    #[cold]
    fn note_blocked(&mut self) -> Full {
        self.blocked_at.get_or_insert(self.writer.tail);
        if self.writer.corrupt {
            self.end.get_or_insert(Violation("its ring has an impossible cursor").into());
        }
        Full
    }

    /// Records the end that the peer has stated, or else the one that was `seen`.
    #[cold]
    fn note_end(&mut self, seen: Option<End>) {
        self.end = self.end.or(presence::end(&self.segment)).or(seen);
    }

    /// Records a hang-up or a refusal on the socket, if this side holds one.
    pub(super) fn read_socket(&mut self, poller: &Poller) {
        let seen = self.presence.read_socket(&self.segment, poller);
        self.note_end(seen);
    }

    /// Looks whether the peer is still there. `listener` is our own.
    pub(super) fn probe(&mut self, listener: Option<&UnixSocket>) {
        let is_dead = self.process.is_some_and(|process| !process.is_alive())
            || self.connecting.is_none()
                && listener.is_some_and(|it| self.presence.is_gone(&self.segment, it));
        self.note_end(is_dead.then_some(End::Lost(Error::Reset)));
        self.trim.run(&mut self.writer, self.segment.outbound());
    }

    /// Whether a later probe would have no pages to free.
    pub(in crate::link) fn is_trimmed(&self) -> bool {
        self.trim.is_done(&self.writer)
    }

    /// Tells the peer that no frame follows.
    pub(super) fn hang_up(&self) {
        presence::close(&self.segment, Error::Reset);
        self.wake_peer(Published::Frame);
    }

    #[inline(always)]
    pub(in crate::link) fn has_ended(&self) -> bool {
        self.end.is_some() || presence::is_closed(&self.segment)
    }

    /// The last frames may have come since the ring was found empty, so it is read once more.
    #[cold]
    fn peek_at_end(&mut self) -> Result<Option<Header>, End> {
        self.note_end(None);
        match self.reader.peek(self.segment.inbound())? {
            None => self.end.map_or(Ok(None), Err),
            header => Ok(header),
        }
    }

    /// A request that is still unread will serve for this copy too. Another for each copy would fill
    /// the ring of a peer that is not polling.
    fn ask_for_help(&mut self, request: Header) {
        if self.writer.tail < self.last_help && !self.cma.was_helped() {
            self.writer.read_cursor(self.segment.outbound());
            if self.writer.tail < self.last_help {
                return;
            }
        }
        if self.write(request, &[][..], Level::Inject).is_ok() {
            self.last_help = self.writer.head;
        }
    }

    /// Logs the messages that the peer has not read. They are lost only if it has left.
    pub(super) fn report_unread(&mut self) {
        self.writer.read_cursor(self.segment.outbound());
        let (peer, unread) = (self.peer, self.last_message.saturating_sub(self.writer.tail));
        if unread == 0 {
            return;
        }
        if self.has_ended() || matches!(self.peek(), Ok(Some(it)) if it.has(LinkFlags::LAST)) {
            error!("{peer} has left with up to {unread} messages unread; {LOST}");
        } else {
            warn!("{peer} was disconnected with up to {unread} messages unread");
        }
    }
}

impl Channel for ShmChannel {
    fn kind(&self) -> LinkKind {
        LinkKind::Shm
    }

    #[inline(always)]
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_eager: MAX_PAYLOAD,
            max_chunk: MAX_PAYLOAD,
            remote_read: Some(RemoteAccess::Cma),
            cheap_poll: true,
        }
    }

    fn incarnation(&self) -> Option<Incarnation> {
        presence::incarnation(&self.segment)
    }

    #[inline(always)]
    fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<CompletionToken>, Full> {
        // One slot is reserved for the last frame.
        if self.connecting.is_some()
            || self.writer.write(self.segment.outbound(), &header, payload, 1).is_err()
        {
            return Err(self.note_blocked());
        }
        if header.has(LinkFlags::MESSAGE) {
            self.last_message = self.writer.head;
        }
        self.wake_peer(Published::Frame);
        // The peer may have closed, or be about to refuse us, so only its cursor shows an arrival.
        Ok((level > Level::Inject).then_some(CompletionToken(self.writer.head)))
    }

    #[inline(always)]
    fn inline(&mut self) -> Option<&mut impl Inline> {
        Some(self)
    }

    fn write_last(&mut self, header: Header) -> Result<(), Full> {
        if self.connecting.is_some() {
            return Err(Full);
        }
        // No doorbell is needed: the hang-up that follows wakes the peer.
        self.writer.write(self.segment.outbound(), &header, &[][..], 0)
    }

    #[inline]
    fn is_complete(&mut self, CompletionToken(frames): CompletionToken) -> bool {
        if self.writer.tail < frames {
            self.writer.read_cursor(self.segment.outbound());
        }
        self.writer.tail >= frames || {
            self.note_blocked();
            false
        }
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.reader.is_empty(self.segment.inbound()) && !self.has_ended()
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Option<Header>, End> {
        match self.reader.peek(self.segment.inbound())? {
            None if self.has_ended() => self.peek_at_end(),
            header => Ok(header),
        }
    }

    #[inline(always)]
    fn read(&mut self, into: &mut [u8]) -> usize {
        self.reader.read(self.segment.inbound(), into);
        into.len()
    }

    #[inline(always)]
    fn consume(&mut self) {
        self.reader.consume();
    }

    #[inline(always)]
    fn release(&mut self) {
        // The peer polls the reply's slot, so an earlier prefetch would lose the line again.
        self.writer.prefetch_slot(self.segment.outbound());
        self.reader.release(self.segment.inbound());
        self.wake_peer(Published::Room);
        if self.batches_to_busy_poll > 0 {
            self.batches_to_busy_poll -= 1;
            if self.batches_to_busy_poll == 0 {
                WakeState::BusyPolling.publish(self.segment.inbound());
            }
        }
    }

    #[inline(always)]
    fn is_drained_loopback(&mut self) -> bool {
        self.loopback && !self.has_unread()
    }

    fn local_peer(&self) -> Option<u32> {
        let id = self.process?.0.as_raw_pid().unsigned_abs();
        (id != std::process::id() && !self.has_ended()).then_some(id)
    }

    fn cma_expose(&mut self, access: Access) -> bool {
        self.cma.expose(&self.segment, self.process, access)
    }

    fn cma_copy(
        &mut self,
        mut local: Local<'_>,
        address: u64,
        split: Option<Split>,
    ) -> Result<(), CmaError> {
        if let Some(Split { request, whole }) = split
            && self.cma.split(&self.segment, self.process, &mut local, whole)
        {
            self.ask_for_help(request);
            return self.cma.lead(&self.segment, self.process, local, address);
        }
        self.cma.copy(&self.segment, self.process, local, address)
    }

    fn cma_revoke(&mut self) {
        self.cma.revoke(&self.segment, self.process);
    }

    fn cma_claim(&mut self) -> Option<Piece> {
        self.cma.claim(&self.segment, self.process)
    }

    fn cma_help(&mut self, local: Option<Local<'_>>) {
        self.cma.help(&self.segment, self.process, local);
    }

    fn alert(&mut self) {
        if self.has_unread() {
            self.presence.ring(&self.segment);
        }
    }

    fn park(&mut self) -> Parked {
        let now = Instant::now();
        if std::mem::replace(&mut self.batches_to_busy_poll, BUSY_POLL_BATCHES) == 0 {
            self.grace_ends = Some(now + GRACE);
        }
        let state =
            if self.blocked_at.is_some() { WakeState::ParkedForRoom } else { WakeState::Parked };
        state.publish(self.segment.inbound());
        self.parked = true;
        self.writer.read_cursor(self.segment.outbound());
        let has_room = self.blocked_at.take_if(|&mut tail| tail != self.writer.tail).is_some();
        let ends = self.has_ended() || self.writer.corrupt && self.blocked_at.is_some();
        if has_room || ends || !self.reader.is_empty(self.segment.inbound()) {
            return Parked::No;
        }
        self.grace_ends.take_if(|&mut end| end <= now);
        self.grace_ends.map_or(Parked::Yes, |end| Parked::For(end - now))
    }

    fn unpark(&mut self) {
        WakeState::Awake.publish(self.segment.inbound());
        self.parked = false;
    }

    fn was_rung(&self) -> bool {
        self.parked && WakeState::was_rung(self.segment.inbound())
    }

    fn needs_probe(&self) -> bool {
        self.presence.socket.is_none()
    }

    fn has_unread(&mut self) -> bool {
        if self.writer.tail < self.writer.head {
            self.writer.read_cursor(self.segment.outbound());
        }
        self.writer.tail < self.writer.head
    }
}

impl Inline for ShmChannel {
    #[inline(always)]
    fn has_inline_room(&self, len: usize) -> bool {
        self.writer.has_inline_room(len)
    }

    #[inline(always)]
    fn write_inline(&mut self, header: Header, payload: &[u8]) {
        self.last_message = self.writer.head + 1;
        let ring = self.segment.outbound();
        self.writer.write_inline(ring, &header, payload);
        if self.writer.is_claim_due() || may_be_parked(ring) {
            self.finish_inline();
        }
    }

    #[inline(always)]
    fn peek_inline(&self) -> Option<Header> {
        self.reader.peek_inline(self.segment.inbound())
    }

    #[inline(always)]
    fn take_inline(&mut self, into: &mut [u8]) {
        self.reader.take_inline(self.segment.inbound(), into);
    }

    #[inline(always)]
    fn release_inline(&mut self) {
        self.release();
    }
}
