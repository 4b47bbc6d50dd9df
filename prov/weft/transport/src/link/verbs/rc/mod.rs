//! An RC endpoint: frames and RDMA reads over one reliable-connected QP.

mod frames;

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::time::{Duration, Instant};

pub(super) use self::frames::CHUNK;
use super::VerbsError;
use super::credit::{Credits, FILLER, Purpose};
use super::device_context::{DeviceContext, SPARE_REQUESTS, SharedDeviceContext};
use super::ibv::{BUFFER_SIZE, Port, QueuePair, WorkCompletion};
use super::knock::FIRST_PAUSE;
use super::manager::Manager;
use super::qp_info::QpInfo;
use super::rdma::OneSided;
use super::rdma_read::{MAX_READS, RdmaReads};
use super::reassembly::Reassembly;
use super::token::RcToken;
use crate::Level;
use crate::link::api::{BufferAttr, Header, LinkFlags, RemoteBuffer, Violation};
use crate::table::Key;

/// How long a device may take to flush a QP. That does not depend on the peer.
const FLUSH_LIMIT: Duration = Duration::from_secs(1);

/// The least time between pings. Each answer wakes a process that sleeps.
const PING_INTERVAL: Duration = Duration::from_millis(200);

/// How long a sender is idle before it gives back a widened window.
const IDLE: Duration = Duration::from_secs(1);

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
    reads: RdmaReads,
    pub(super) one_sided: OneSided,
    pub(super) context: SharedDeviceContext,
    pub(super) key: Key,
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
    /// The same for the last frame that is not expendable, and the work requests up to that.
    last_needed: (u64, u64),
    /// The fragments that had been sent when the peer was last probed, and since when that is so.
    idle: (u64, Instant),
    next_ping: Instant,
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
            reads: RdmaReads::default(),
            one_sided: OneSided::new(context, key),
            context: context.clone(),
            key,
            port,
            qp_info,
            credits: Credits::new(window),
            reassembly: Reassembly::default(),
            completions: VecDeque::new(),
            succeeded: 0,
            last_message: 0,
            last_needed: (0, 0),
            idle: (0, Instant::now()),
            next_ping: Instant::now(),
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
        self.one_sided.set_path(&self.port, &path);
        self.live = true;
        Ok(())
    }

    /// Calls the connection manager for this endpoint, and sends what that makes due.
    pub(super) fn manage<T>(&self, call: impl FnOnce(&mut Manager, Key) -> T) -> T {
        let DeviceContext { manager, woken, .. } = &mut *self.context.lock();
        let result = call(manager, self.key);
        manager.transmit(woken);
        result
    }

    /// Sends a fragment of the full size, whose acknowledgement shows that the path carries packets
    /// of the full MTU. Returns `None` if it must wait for a send buffer.
    pub(super) fn probe(&mut self) -> Result<Option<RcToken>, VerbsError> {
        let mut context = self.context.lock();
        let reserved = context.reserve_send_buffers(1, self.key);
        let Some(mut buffer) = context.send_buffers.pop_if(|_| reserved) else { return Ok(None) };
        // It may hold what was sent to another peer.
        buffer.fill(0);
        self.qp.send(buffer, BUFFER_SIZE, self.credits.spend(false) | FILLER, true)?;
        Ok(Some(RcToken::Acknowledged(self.qp.posted())))
    }

    /// The number of fragments that have arrived.
    pub(super) fn arrived(&self) -> u64 {
        self.credits.arrived
    }

    /// Sends the last frame, signalled, so that its completion covers all unsignalled sends before it.
    pub(super) fn write_last(&mut self, header: Header) {
        let header = header.with(LinkFlags::EXPENDABLE);
        if self.write_for(Purpose::Last, header, &[0; 0][..], Level::Transmit).is_err() {
            self.send_last_update();
        }
    }

    /// The same with a credit update, for a last frame that goes another way.
    pub(super) fn send_last_update(&mut self) {
        self.process_completions();
        let needed = !self.credits.are_returned() || self.succeeded < self.qp.posted();
        if needed && self.has_room(1, Purpose::Last) {
            self.send_update(true);
        }
    }

    /// Whether all that was sent has reached the peer's memory, or never will. It parks the QP, so
    /// that the next completion wakes the context.
    pub(super) fn is_settled(&mut self) -> bool {
        self.process_completions();
        self.park(false);
        !self.live || self.fault.is_some() || self.succeeded == self.qp.posted()
    }

    /// Whether the peer has every frame that any operation relies on.
    pub(super) fn has_delivered_all(&self) -> bool {
        let (fragments, requests) = self.last_needed;
        self.credits.delivered >= fragments || self.succeeded >= requests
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
        if self.qp.flush().and_then(|()| self.qp.send_inline(&[], 0, true)).is_ok() {
            self.wait(FLUSH_LIMIT, |qp| qp.finished() == qp.posted());
        }
        true
    }

    /// Sleeps until the QP is `done`, or for `limit`. Returns whether it is.
    fn wait(&mut self, limit: Duration, done: impl Fn(&QueuePair) -> bool) -> bool {
        let deadline = Instant::now() + limit;
        loop {
            self.context.lock().arm();
            self.process_completions();
            if done(&self.qp) || !self.context.lock().sleep(deadline) {
                return done(&self.qp);
            }
        }
    }

    /// Destroys the QP, while the device context lives on.
    pub(super) fn retire(mut self) {
        self.flush();
        let mut context = self.context.lock();
        let unread = self.reassembly.fragments.drain(..).map(|fragment| fragment.buffer);
        unread.for_each(|buffer| context.queues.recycle(self.qp.qp_num, buffer));
        context.destroy_qp(self.qp);
    }
}

/// A silent peer.
impl RcEndpoint {
    /// Gives the peer's device a work request to acknowledge, unless it has one.
    fn ping(&mut self) {
        self.process_completions();
        if self.live && self.qp.awaited().is_none() && self.qp.room() > SPARE_REQUESTS {
            let posted = self.qp.ping();
            self.check_posted(posted);
        }
    }

    /// The same for a probe, which may come often. If no answer comes, the channel is woken in time
    /// for the first [knock](super::knock).
    pub(super) fn check_on_peer(&mut self, now: Instant) {
        self.process_completions();
        if now >= self.next_ping {
            self.next_ping = now + PING_INTERVAL;
            self.ping();
            if self.qp.awaited().is_some() {
                self.context.lock().await_answer(self.qp.qp_num, now + FIRST_PAUSE);
            }
        }
    }

    /// The work requests that are acknowledged, if more are awaited.
    pub(super) fn stalled_at(&self) -> Option<u64> {
        self.qp.awaited().map(|_| self.succeeded)
    }

    /// Pings the peer's device, and waits for `limit` at most. Returns whether that answered.
    pub(super) fn is_answered(&mut self, limit: Duration) -> bool {
        self.ping();
        let before = self.qp.finished();
        self.wait(limit, |qp| qp.finished() > before) && self.fault.is_none()
    }

    /// Gives back a widened window if nothing has been sent for a while.
    pub(super) fn rest(&mut self, now: Instant) {
        if self.idle.0 != self.credits.sent {
            self.idle = (self.credits.sent, now);
        } else if now - self.idle.1 >= IDLE && self.has_room(1, Purpose::Frame) {
            self.context.lock().queues.replenish(&self.qp);
            let posted = self.credits.narrow().map(|it| self.qp.send_inline(&[], it, false));
            self.check_posted(posted.unwrap_or(Ok(())));
        }
    }
}

/// RDMA reads.
impl RcEndpoint {
    pub(super) fn register(&mut self, bytes: &[u8], attr: BufferAttr) -> Option<RemoteBuffer> {
        // With no room for the frame that announces it, a registration would be wasted.
        if !self.has_room(1, Purpose::Frame) {
            return None;
        }
        self.reads.offer(&mut self.context.lock().registrations, bytes, attr)
    }

    /// Whether the device can reach any of the program's buffers. Deregistering is not enough to
    /// revoke a peer's access, since an rkey may be reused: only destroying the QP is.
    pub(super) fn holds_user_buffers(&self) -> bool {
        self.reads.hold_user_buffers()
    }

    pub(super) fn deregister(&mut self, remote: RemoteBuffer) {
        self.reads.withdraw(remote);
    }

    pub(super) fn rdma_read(
        &mut self,
        from: RemoteBuffer,
        into: &mut [u8],
        attr: BufferAttr,
    ) -> Option<RcToken> {
        let number = self.reads.start(&mut self.context.lock().registrations, from, into, attr)?;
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
