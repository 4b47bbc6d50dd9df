//! RDMA reads of long messages, from the sender's buffer straight into the receiver's.

use std::collections::VecDeque;

use super::VerbsError;
use super::device_context::SPARE_REQUESTS;
use super::ibv::QueuePair;
use super::rdma::{Registered, Registrations, Transfers, Use};
use crate::Access;
use crate::link::api::{BufferAttr, Local, RemoteBuffer};

/// Frames wait behind reads in the send queue, so the reads in flight are limited.
pub(super) const MAX_READS: usize = 4;

/// The most send buffers that are offered to one peer, which may take long to read them.
const MAX_OFFERED: usize = 256;

/// The messages that one peer is to read, and those that are being read from it.
#[derive(Default)]
pub(super) struct RdmaReads {
    /// Oldest first, which is mostly the order in which they are read.
    offered: VecDeque<Registered>,
    reads: Transfers,
}

impl RdmaReads {
    /// With a `max_message` of 0, the path allows no reads.
    pub(super) fn allow(&mut self, max_message: u32) {
        self.reads.allow(max_message);
    }

    pub(super) fn hold_user_buffers(&self) -> bool {
        !self.offered.is_empty() || self.reads.are_under_way()
    }

    /// Lets the peer read a message, unless it is better copied.
    pub(super) fn offer(
        &mut self,
        registrations: &mut Registrations,
        bytes: &[u8],
        attr: BufferAttr,
    ) -> Option<RemoteBuffer> {
        if !self.reads.are_allowed() || self.offered.len() == MAX_OFFERED {
            return None;
        }
        let message = registrations.register(Local::From(bytes), attr, Use::Peers)?;
        let remote = message.remote();
        self.offered.push_back(message);
        Some(remote)
    }

    pub(super) fn withdraw(&mut self, remote: RemoteBuffer) {
        let name = |it: RemoteBuffer| (it.address, it.rkey);
        let found = self.offered.iter().position(|it| name(it.remote()) == name(remote));
        found.inspect(|&index| drop(self.offered.remove(index)));
    }

    /// Queues a message, and returns its number, unless it is better copied. Reads complete in order.
    pub(super) fn start(
        &mut self,
        registrations: &mut Registrations,
        from: RemoteBuffer,
        into: &mut [u8],
        attr: BufferAttr,
    ) -> Option<u64> {
        let allowed = self.reads.are_allowed();
        let into =
            allowed.then(|| registrations.register(Local::Into(into), attr, Use::Ours))??;
        Some(self.reads.start(Access::Read, into, from))
    }

    /// The number of messages that have been read.
    pub(super) fn completed(&self) -> u64 {
        self.reads.completed
    }

    /// Notes that all work requests up to `succeeded` have completed without error.
    pub(super) fn complete(&mut self, succeeded: u64) {
        self.reads.complete(succeeded);
    }

    /// Posts the reads that there is room for.
    pub(super) fn post(&mut self, qp: &mut QueuePair) -> Result<(), VerbsError> {
        self.reads.post(qp, MAX_READS, SPARE_REQUESTS)
    }
}
