//! An RC endpoint: frames and RDMA reads over one reliable-connected QP.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use zerocopy::IntoBytes;

use super::VerbsError;
use super::credit::{Credits, MAX_FRAGMENTS, Purpose};
use super::device_context::SharedDeviceContext;
use super::ibv::{BUFFER_SIZE, MemoryRegion, Port, QueuePair, WorkCompletion};
use super::qp_info::QpInfo;
use super::rdma_read::{MAX_READS, RdmaReads};
use super::reassembly::{Fragment, Reassembly};
use super::token::RcToken;
use crate::link::api::{Full, Header, LinkFlags, RemoteBuffer, Violation};
use crate::table::Key;
use crate::{Level, SendBuffer};

/// The longest payload, which with its header fills four fragments exactly.
pub(super) const CHUNK: usize = 4 * BUFFER_SIZE - Header::SIZE;
const _: () = assert!(CHUNK < (MAX_FRAGMENTS - 1) * BUFFER_SIZE);

/// The longest frame that is sent inline, if the device allows as much.
const MAX_INLINE: usize = 256;

/// A shorter message is sent as frames, which saves both sides a registration.
const MIN_REGISTERED: usize = 64 << 10;

/// The most send buffers that are registered for one peer, which may take long to read them.
const MAX_REGISTERED: usize = 256;

/// How long a device may take to flush a QP. That does not depend on the peer.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

/// Why an endpoint has failed.
#[derive(Clone, Copy, Debug)]
pub(super) enum RcFault {
    Device(&'static str),
    Peer(Violation),
}

pub(super) struct RcEndpoint {
    /// Declared first, so that it is destroyed before the regions. A peer that is reading one must
    /// see no answer, rather than a remote access error.
    qp: QueuePair,
    registered: HashMap<u32, MemoryRegion>,
    reads: RdmaReads,
    context: SharedDeviceContext,
    key: Key,
    port: Port,
    pub(super) qp_info: QpInfo,
    credits: Credits,
    pub(super) reassembly: Reassembly,
    /// Empty between calls. It is swapped with the queue in the device context, to reuse both
    /// allocations.
    completions: VecDeque<WorkCompletion>,
    /// The latest work request that is known to have succeeded.
    succeeded: u64,
    /// The fragments sent up to and including the last [`LinkFlags::MESSAGE`].
    last_message: u64,
    /// The same for the last frame that is not expendable.
    last_needed: u64,
    pub(super) fault: Option<RcFault>,
    /// Whether it is connected, and not yet flushed.
    live: bool,
    /// Whether a write or a token has had to wait, and whether anything has completed since.
    blocked: bool,
    unblocked: bool,
}

/// Connecting and closing.
impl RcEndpoint {
    pub(super) fn new(context: &SharedDeviceContext, key: Key) -> Result<Self, VerbsError> {
        let (qp, port, window) = context.lock().create_qp(key)?;
        let psn = RandomState::new().hash_one(qp.qp_num) as u32;
        let qp_info = QpInfo::new(&port, qp.qp_num, psn, window, qp.max_reads.min(MAX_READS as u8));
        Ok(Self {
            qp,
            registered: HashMap::new(),
            reads: RdmaReads::default(),
            context: context.clone(),
            key,
            port,
            qp_info,
            credits: Credits::new(window),
            reassembly: Reassembly::default(),
            completions: VecDeque::new(),
            succeeded: 0,
            last_message: 0,
            last_needed: 0,
            fault: None,
            live: false,
            blocked: false,
            unblocked: false,
        })
    }

    pub(super) fn connect(&mut self, peer: &QpInfo) -> Result<(), VerbsError> {
        let path = self.qp_info.path_to(peer)?;
        self.qp.connect(&self.port, &path)?;
        self.credits.open(peer.window());
        self.reads.allow(if path.reads > 0 { self.port.max_message } else { 0 });
        self.live = true;
        Ok(())
    }

    /// Sends an empty fragment, whose acknowledgement shows that the path works both ways.
    pub(super) fn probe(&mut self) -> Result<RcToken, VerbsError> {
        self.qp.send_inline(&[], self.credits.spend(false), true)?;
        Ok(RcToken::Acknowledged(self.qp.posted()))
    }

    /// Sends a last credit update, signalled, so that its completion covers all unsignalled sends
    /// before it.
    pub(super) fn send_last_update(&mut self) {
        self.process_completions();
        let needed = !self.credits.are_returned() || self.succeeded < self.qp.posted();
        if needed && self.has_room(1, Purpose::Last) {
            self.context.lock().queues.replenish();
            let posted = self.qp.send_inline(&[], self.credits.spend(false), true);
            self.check_posted(posted);
        }
    }

    /// Whether all that was sent has reached the peer's memory, or never will. It parks the QP, so
    /// that the next completion wakes the context.
    pub(super) fn is_settled(&mut self) -> bool {
        self.process_completions();
        self.park(false);
        !self.live || self.fault.is_some() || self.succeeded == self.qp.posted()
    }

    /// Whether the peer has consumed every frame that any operation relies on.
    pub(super) fn has_delivered_all(&self) -> bool {
        self.credits.delivered >= self.last_needed
    }

    /// The fragments of messages that the peer is not known to have consumed.
    pub(super) fn unread(&self) -> u64 {
        self.last_message.saturating_sub(self.credits.delivered)
    }

    /// Moves the QP to the error state, and waits for its last completion. All that it received is
    /// then in the reassembly queue. Returns false if it was not live.
    pub(super) fn flush(&mut self) -> bool {
        if !mem::take(&mut self.live) {
            return false;
        }
        // Sends complete in order, so the completion of one more marks the end of the flush.
        if self.qp.flush().and_then(|()| self.qp.send_inline(&[], 0, true)).is_err() {
            return true;
        }
        let deadline = Instant::now() + FLUSH_LIMIT;
        loop {
            self.context.lock().arm();
            self.process_completions();
            let done = self.qp.finished() == self.qp.posted();
            if done || !self.context.lock().sleep(deadline) {
                return true;
            }
        }
    }

    /// Destroys the QP, while the device context lives on.
    pub(super) fn retire(mut self) {
        self.flush();
        let mut context = self.context.lock();
        let unread = self.reassembly.fragments.drain(..).map(|fragment| fragment.buffer);
        context.queues.spare.extend(unread);
        context.destroy_qp(self.qp);
    }
}

/// Frames.
impl RcEndpoint {
    /// Polls the CQ, and handles the work completions of this QP.
    pub(super) fn process_completions(&mut self) {
        let mut context = self.context.lock();
        context.collect(self.qp.qp_num, &mut self.completions);
        if self.completions.is_empty() {
            return;
        }
        self.unblocked |= self.blocked;
        while let Some(completion) = self.completions.pop_front() {
            match completion {
                WorkCompletion::Received { buffer, len, immediate } => {
                    let broken = matches!(self.fault, Some(RcFault::Peer(_)));
                    match self.credits.arrive(immediate) {
                        Ok(()) if !broken => {
                            let fragment = Fragment { buffer, len, immediate };
                            self.reassembly.fragments.push_back(fragment);
                        }
                        arrived => {
                            self.fault = arrived.err().map(RcFault::Peer).or(self.fault);
                            context.queues.spare.push(buffer);
                        }
                    }
                }
                WorkCompletion::Sent(finished) => {
                    self.qp.retire(finished, &mut context.send_buffers);
                    self.succeeded = self.qp.finished();
                    context.wake_blocked_senders();
                }
                WorkCompletion::Failed(finished, cause) => {
                    if let Some(finished) = finished {
                        self.qp.retire(finished, &mut context.send_buffers);
                    }
                    self.fault = self.fault.or(self.live.then_some(RcFault::Device(cause)));
                }
            }
        }
        drop(context);
        self.reads.complete(self.succeeded);
        self.post_reads();
        self.release();
    }

    /// Send queue entries are reserved as credits are, by `purpose`, with one more for a flush.
    fn has_room(&self, fragments: usize, purpose: Purpose) -> bool {
        self.live
            && self.fault.is_none()
            && self.credits.afford(fragments, purpose)
            && self.qp.room() > fragments + purpose as usize
    }

    fn check_posted(&mut self, posted: Result<(), VerbsError>) {
        if posted.is_err() {
            self.fault.get_or_insert(RcFault::Device("the device refused a work request"));
        }
    }

    pub(super) fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<RcToken>, Full> {
        let len = Header::SIZE + payload.size();
        let count = len.div_ceil(BUFFER_SIZE);
        if !self.has_room(count, Purpose::Frame) {
            self.process_completions();
        }
        let (room, urgent) = (self.has_room(count, Purpose::Frame), level > Level::Transmit);
        let mut context = self.context.lock();
        let inline = len <= self.qp.max_inline.min(MAX_INLINE);
        if !room || !inline && !context.reserve_send_buffers(count, self.key) {
            self.blocked = true;
            return Err(Full);
        }
        // The fragments return credit for all that is consumed, so post those buffers first.
        context.queues.replenish();
        let posted = if inline {
            let mut bytes = [0; MAX_INLINE];
            copy_frame(&header, payload, 0, &mut bytes[..len]);
            self.qp.send_inline(&bytes[..len], self.credits.spend(urgent), level == Level::Transmit)
        } else {
            let first = context.send_buffers.len() - count;
            context.send_buffers.drain(first..).enumerate().try_for_each(|(n, mut buffer)| {
                let (part, last) = (BUFFER_SIZE.min(len - n * BUFFER_SIZE), n + 1 == count);
                copy_frame(&header, payload, n * BUFFER_SIZE, &mut buffer[..part]);
                // All QPs share the send buffers, so a frame's last fragment is signalled to get
                // them back promptly.
                self.qp.send(buffer, part, self.credits.spend(urgent && last), last)
            })
        };
        drop(context);
        if posted.is_err() {
            self.check_posted(posted);
            return Err(Full);
        }
        if !header.has(LinkFlags::EXPENDABLE) {
            self.last_needed = self.credits.sent;
        }
        if header.has(LinkFlags::MESSAGE) {
            self.last_message = self.credits.sent;
        }
        Ok(match level {
            Level::Inject => None,
            Level::Transmit => Some(RcToken::Acknowledged(self.qp.posted())),
            Level::Delivery | Level::Match => Some(RcToken::Delivered(self.credits.sent)),
        })
    }

    pub(super) fn is_complete(&mut self, token: RcToken) -> bool {
        let reached = |rc: &Self| match token {
            RcToken::Acknowledged(request) => request <= rc.succeeded,
            RcToken::Delivered(fragments) => fragments <= rc.credits.delivered,
            RcToken::Read(messages) => messages <= rc.reads.completed,
        };
        if !reached(self) {
            self.process_completions();
            self.blocked |= !reached(self);
        }
        reached(self)
    }

    pub(super) fn peek(&mut self) -> Result<Option<Header>, Violation> {
        if self.reassembly.is_waiting() {
            self.process_completions();
        }
        while let Some(update) = self.reassembly.take_update() {
            self.credits.consume(update.immediate);
            self.context.lock().queues.spare.push(update.buffer);
            self.release();
        }
        self.reassembly.peek()
    }

    pub(super) fn consume(&mut self) {
        let mut context = self.context.lock();
        for fragment in self.reassembly.take_frame() {
            self.credits.consume(fragment.immediate);
            context.queues.spare.push(fragment.buffer);
        }
    }

    /// Posts the consumed buffers again, and sends a credit update if one is due.
    pub(super) fn release(&mut self) {
        self.context.lock().queues.replenish();
        if self.credits.update_is_due() && self.has_room(1, Purpose::Update) {
            let posted = self.qp.send_inline(&[], self.credits.spend(false), false);
            self.check_posted(posted);
        }
    }

    /// Asks to be woken by the next completion. Returns false if there is work already. An unread
    /// frame is work only if the channel is `reading` from the QP.
    pub(super) fn park(&mut self, reading: bool) -> bool {
        let unread = reading && !self.reassembly.is_waiting();
        let unblocked = mem::take(&mut self.unblocked);
        self.blocked &= !unblocked;
        self.context.lock().park(self.qp.qp_num, true)
            && !unblocked
            && !unread
            && self.fault.is_none()
    }

    pub(super) fn unpark(&mut self) {
        self.context.lock().park(self.qp.qp_num, false);
    }
}

/// RDMA reads.
impl RcEndpoint {
    pub(super) fn register(&mut self, bytes: &[u8]) -> Option<RemoteBuffer> {
        // With no room for the frame that announces it, a registration would be wasted.
        let worthwhile = bytes.len() >= MIN_REGISTERED && self.has_room(1, Purpose::Frame);
        if !worthwhile || !self.reads.are_allowed() || self.registered.len() == MAX_REGISTERED {
            return None;
        }
        let mut context = self.context.lock();
        let region = context.pd.register_source(bytes);
        let region = region.inspect_err(|why| context.warn_of_copying(why)).ok()?;
        let rkey = region.rkey();
        self.registered.insert(rkey, region);
        Some(RemoteBuffer { address: bytes.as_ptr().addr() as u64, rkey })
    }

    /// Whether the device can reach any of the program's buffers. Deregistering is not enough to
    /// revoke a peer's access, since an rkey may be reused: only destroying the QP is.
    pub(super) fn holds_user_buffers(&self) -> bool {
        !self.registered.is_empty() || self.reads.are_under_way()
    }

    pub(super) fn deregister(&mut self, remote: RemoteBuffer) {
        self.registered.remove(&remote.rkey);
    }

    pub(super) fn rdma_read(&mut self, from: RemoteBuffer, into: &mut [u8]) -> Option<RcToken> {
        if !self.reads.are_allowed() {
            return None;
        }
        let mut context = self.context.lock();
        let started = self.reads.start(&context.pd, from, into);
        let number = started.inspect_err(|why| context.warn_of_copying(why)).ok()?;
        drop(context);
        self.post_reads();
        Some(RcToken::Read(number))
    }

    fn post_reads(&mut self) {
        if self.live && self.fault.is_none() {
            let posted = self.reads.post(&mut self.qp);
            self.check_posted(posted);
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
