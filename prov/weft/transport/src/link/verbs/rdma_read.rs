//! RDMA reads of long messages, from the sender's buffer straight into the receiver's.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use super::VerbsError;
use super::device_context::SPARE_REQUESTS;
use super::ibv::{MemoryRegion, ProtectionDomain, QueuePair};
use crate::link::api::RemoteBuffer;

/// Frames wait behind reads in the send queue, so the reads in flight are limited in number and
/// length.
pub(super) const MAX_READS: usize = 4;
const MAX_READ: usize = 1 << 20;

/// A receive's registered buffer, and how much of it the posted reads cover.
struct ReadRequest {
    region: Arc<MemoryRegion>,
    from: RemoteBuffer,
    requested: usize,
}

/// The messages that are being read from one peer. They complete in order.
#[derive(Default)]
pub(super) struct RdmaReads {
    /// The longest read, or 0 if the path allows none.
    longest: usize,
    waiting: VecDeque<ReadRequest>,
    /// The work request IDs of the reads in flight, and whether each ends its message.
    reading: VecDeque<(u64, bool)>,
    started: u64,
    pub(super) completed: u64,
}

impl RdmaReads {
    pub(super) fn allow(&mut self, max_message: u32) {
        self.longest = MAX_READ.min(max_message as usize);
    }

    pub(super) fn are_allowed(&self) -> bool {
        self.longest > 0
    }

    pub(super) fn are_under_way(&self) -> bool {
        self.completed < self.started
    }

    /// Queues a message, and returns its number. The device may write to `into` until the message
    /// is complete or the QP is destroyed, as `Channel::rdma_read` states.
    pub(super) fn start(
        &mut self,
        pd: &ProtectionDomain,
        from: RemoteBuffer,
        into: &mut [u8],
    ) -> Result<u64, VerbsError> {
        self.waiting.push_back(ReadRequest {
            region: Arc::new(pd.register_destination(into)?),
            from,
            requested: 0,
        });
        self.started += 1;
        Ok(self.started)
    }

    /// Notes that all work requests up to `succeeded` have completed without error.
    pub(super) fn complete(&mut self, succeeded: u64) {
        while let Some(&(_, last)) = self.reading.front().filter(|(id, _)| *id <= succeeded) {
            self.completed += u64::from(last);
            self.reading.pop_front();
        }
    }

    /// Posts the reads that there is room for. A message is deregistered when its last read
    /// completes.
    pub(super) fn post(&mut self, qp: &mut QueuePair) -> Result<(), VerbsError> {
        while self.reading.len() < MAX_READS
            && qp.room() > SPARE_REQUESTS
            && let Some(request) = self.waiting.front_mut()
        {
            let range = request.requested..request.region.len.min(request.requested + self.longest);
            let address = request.from.address.wrapping_add(range.start as u64);
            request.requested = range.end;
            // SAFETY: the protocol does not touch a receive's buffer until its token is complete,
            // which is after this read, or until `detach` or `drain` has returned, which wait for
            // this read or destroy `qp`. No two reads cover the same range.
            unsafe {
                qp.rdma(crate::Access::Read, &request.region, range, address, request.from.rkey)
            }?;
            let done = request.requested == request.region.len;
            self.reading.push_back((qp.posted(), done));
            if done {
                self.waiting.pop_front();
            }
        }
        Ok(())
    }
}
