//! The RDMA reads and writes of one QP, cut into work requests. They complete in order.

#![allow(unsafe_code)]

use std::collections::VecDeque;

use super::Registered;
use crate::Access;
use crate::link::api::RemoteBuffer;
use crate::link::verbs::VerbsError;
use crate::link::verbs::ibv::QueuePair;

/// The longest work request. Whatever else the QP carries waits behind it.
const PIECE: u32 = 1 << 20;

/// What no work request covers yet.
struct Rest {
    access: Access,
    local: Registered,
    remote: RemoteBuffer,
}

#[derive(Default)]
pub(crate) struct Transfers {
    /// The longest work request, or 0 if the path allows none.
    piece: u64,
    waiting: VecDeque<Rest>,
    /// The IDs of the work requests in flight, and whether each ends its transfer.
    posted: VecDeque<(u64, bool)>,
    started: u64,
    pub(crate) completed: u64,
    /// Whether a part of the oldest unfinished transfer is complete.
    pub(crate) has_begun: bool,
}

impl Transfers {
    pub(crate) fn allow(&mut self, max_message: u32) {
        self.piece = PIECE.min(max_message).into();
    }

    pub(crate) fn are_allowed(&self) -> bool {
        self.piece > 0
    }

    pub(crate) fn are_under_way(&self) -> bool {
        self.completed < self.started
    }

    /// Queues a transfer, and returns its number. The device may reach `local` until the transfer
    /// is complete or the QP is destroyed, as `Channel::rdma_read` and `Rdma::start` state.
    pub(crate) fn start(&mut self, access: Access, local: Registered, remote: RemoteBuffer) -> u64 {
        self.waiting.push_back(Rest { access, local, remote });
        self.started += 1;
        self.started
    }

    /// Notes that all work requests up to `succeeded` have completed without error.
    pub(crate) fn complete(&mut self, succeeded: u64) {
        while let Some(&(_, last)) = self.posted.front().filter(|(id, _)| *id <= succeeded) {
            self.completed += u64::from(last);
            self.has_begun = !last;
            self.posted.pop_front();
        }
    }

    /// Posts work requests until `most` are in flight, or the QP has room for only `spare`. A
    /// transfer lets go of its registration when its last one completes.
    pub(crate) fn post(
        &mut self,
        qp: &mut QueuePair,
        most: usize,
        spare: usize,
    ) -> Result<(), VerbsError> {
        while self.posted.len() < most
            && qp.room() > spare
            && let Some(Rest { access, local, remote }) = self.waiting.front_mut()
        {
            let left = &mut local.addresses;
            let len = self.piece.min(left.end - left.start);
            let start = (left.start - local.region.address) as usize;
            let range = start..start + len as usize;
            // SAFETY: the protocol does not touch an operation's buffer until its transfer is
            // complete, which is after this work request, or until `qp` is destroyed. No two work
            // requests cover the same bytes.
            unsafe { qp.rdma(*access, &local.region, range, remote.address, remote.rkey) }?;
            left.start += len;
            remote.address = remote.address.wrapping_add(len);
            self.posted.push_back((qp.posted(), left.is_empty()));
            if left.is_empty() {
                self.waiting.pop_front();
            }
        }
        Ok(())
    }
}
