//! Frames over an RC endpoint: cut into fragments, sent on credit, and put together again.

use std::mem;

use zerocopy::IntoBytes;

use super::{RcEndpoint, RcFault};
use crate::link::api::{Full, Header, LinkFlags, Violation};
use crate::link::verbs::VerbsError;
use crate::link::verbs::credit::{Credits, FILLER, MAX_FRAGMENTS, Purpose};
use crate::link::verbs::device_context::DeviceContext;
use crate::link::verbs::ibv::{BUFFER_SIZE, Failure, QueuePair, WorkCompletion};
use crate::link::verbs::reassembly::Fragment;
use crate::link::verbs::token::RcToken;
use crate::{Level, SendBuffer};

/// The longest payload, which with its header fills four fragments exactly.
pub(in crate::link::verbs) const CHUNK: usize = 4 * BUFFER_SIZE - Header::SIZE;
const _: () = assert!(CHUNK < (MAX_FRAGMENTS - 1) * BUFFER_SIZE);

/// The longest frame that is sent inline, if the device allows as much.
const MAX_INLINE: usize = 256;

impl RcEndpoint {
    /// Polls the CQ, and handles the work completions of this QP.
    pub(in crate::link::verbs) fn process_completions(&mut self) {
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
                            let len = if immediate & FILLER == 0 { len } else { 0 };
                            let fragment = Fragment { buffer, len, immediate };
                            self.reassembly.fragments.push_back(fragment);
                        }
                        arrived => {
                            self.fault = arrived.err().map(RcFault::Peer).or(self.fault);
                            context.queues.recycle(self.qp.qp_num, buffer);
                        }
                    }
                }
                WorkCompletion::Sent(finished) => {
                    self.qp.retire(finished, &mut context.send_buffers);
                    self.succeeded = self.qp.finished();
                    context.wake_blocked_senders();
                }
                WorkCompletion::Failed(finished, Failure { cause, .. }) => {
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
    pub(super) fn has_room(&self, fragments: usize, purpose: Purpose) -> bool {
        self.live
            && self.fault.is_none()
            && self.credits.afford(fragments, purpose)
            && self.qp.room() > fragments + purpose as usize
    }

    pub(super) fn check_posted(&mut self, posted: Result<(), VerbsError>) {
        if posted.is_err() {
            self.fault.get_or_insert(RcFault::Device("the device refused a work request"));
        }
    }

    pub(super) fn send_update(&mut self, signal: bool) {
        self.context.lock().queues.replenish(&self.qp);
        let posted = self.qp.send_inline(&[], self.credits.spend(false), signal);
        self.check_posted(posted);
    }

    pub(in crate::link::verbs) fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<RcToken>, Full> {
        self.write_for(Purpose::Frame, header, payload, level)
    }

    pub(super) fn write_for<B: SendBuffer + ?Sized>(
        &mut self,
        purpose: Purpose,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<RcToken>, Full> {
        let len = Header::SIZE + payload.size();
        let count = len.div_ceil(BUFFER_SIZE);
        if !self.has_room(count, purpose) {
            self.process_completions();
            let asks = !self.credits.afford(count, purpose) && self.credits.ask_for_more();
            if asks && self.has_room(1, Purpose::Frame) {
                self.send_update(false);
            }
        }
        let (room, urgent) = (self.has_room(count, purpose), level > Level::Transmit);
        let mut context = self.context.lock();
        let inline = len <= self.qp.max_inline.min(MAX_INLINE);
        if !room || !inline && !context.reserve_send_buffers(count, self.key) {
            self.blocked = true;
            return Err(Full);
        }
        // The fragments return credit for all that is consumed, so post those buffers first.
        context.queues.replenish(&self.qp);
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
            self.last_needed = (self.credits.sent, self.qp.posted());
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

    pub(in crate::link::verbs) fn is_complete(&mut self, token: RcToken) -> bool {
        let reached = |rc: &Self| match token {
            RcToken::Acknowledged(request) => request <= rc.succeeded,
            RcToken::Delivered(fragments) => fragments <= rc.credits.delivered,
            RcToken::Read(messages) => messages <= rc.reads.completed(),
        };
        if !reached(self) {
            self.process_completions();
            self.blocked |= !reached(self);
        }
        reached(self)
    }

    pub(in crate::link::verbs) fn peek(&mut self) -> Result<Option<Header>, Violation> {
        if self.reassembly.is_waiting() {
            self.process_completions();
        }
        while let Some(update) = self.reassembly.take_update() {
            recycle(update, &self.qp, &mut self.credits, &mut self.context.lock());
            self.release();
        }
        self.reassembly.peek()
    }

    pub(in crate::link::verbs) fn consume(&mut self) {
        let mut context = self.context.lock();
        for fragment in self.reassembly.take_frame() {
            recycle(fragment, &self.qp, &mut self.credits, &mut context);
        }
    }

    /// Posts the consumed buffers again, and sends a credit update if one is due.
    pub(in crate::link::verbs) fn release(&mut self) {
        match self.credits.update_is_due() && self.has_room(1, Purpose::Update) {
            true => self.send_update(false),
            false => self.context.lock().queues.replenish(&self.qp),
        }
    }

    /// Asks to be woken by the next completion. Returns false if there is work already. An unread
    /// frame is work only if the channel is `reading` from the QP.
    pub(in crate::link::verbs) fn park(&mut self, reading: bool) -> bool {
        let unread = reading && !self.reassembly.is_waiting();
        let unblocked = mem::take(&mut self.unblocked);
        self.blocked &= !unblocked;
        self.one_sided.park()
            && self.context.lock().park(self.qp.qp_num, true)
            && !unblocked
            && !unread
            && self.fault.is_none()
    }

    pub(in crate::link::verbs) fn unpark(&mut self) {
        self.one_sided.unpark();
        self.context.lock().park(self.qp.qp_num, false);
    }
}

/// Gives back the buffer of a fragment that is consumed, and resizes the window if it says so.
fn recycle(fragment: Fragment, qp: &QueuePair, credits: &mut Credits, context: &mut DeviceContext) {
    context.queues.recycle(qp.qp_num, fragment.buffer);
    credits.consume(fragment.immediate, |window| context.resize_window(qp, window));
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
