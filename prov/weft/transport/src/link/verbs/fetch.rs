//! Long messages, read from the sender's buffer straight into the receiver's.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use super::Obstacle;
use super::hub::SPARE_REQUESTS;
use super::ibv::{Domain, QueuePair, Region};
use crate::link::api::RemoteBuffer;

/// Frames wait behind reads in the send queue, so reads are few and short.
pub(super) const MAX_READS: usize = 4;
const MAX_READ: usize = 1 << 20;

/// A receive's buffer, and how much of it is asked for.
struct Landing {
    region: Arc<Region>,
    from: RemoteBuffer,
    requested: usize,
}

/// The messages that are being read from one peer. They complete in order.
#[derive(Default)]
pub(super) struct Fetches {
    /// The longest read, or 0 if there can be none.
    longest: usize,
    waiting: VecDeque<Landing>,
    /// The work requests of the reads under way, and whether each ends its message.
    reading: VecDeque<(u64, bool)>,
    started: u64,
    pub(super) completed: u64,
}

impl Fetches {
    pub(super) fn allow(&mut self, max_message: u32) {
        self.longest = MAX_READ.min(max_message as usize);
    }

    pub(super) fn are_allowed(&self) -> bool {
        self.longest > 0
    }

    pub(super) fn are_under_way(&self) -> bool {
        self.completed < self.started
    }

    /// Queues a message, on the terms of `Channel::rdma_read`, and gives its number.
    pub(super) fn start(
        &mut self,
        domain: &Domain,
        from: RemoteBuffer,
        into: &mut [u8],
    ) -> Result<u64, Obstacle> {
        self.waiting.push_back(Landing {
            region: Arc::new(domain.landing(into)?),
            from,
            requested: 0,
        });
        self.started += 1;
        Ok(self.started)
    }

    /// Notes that the work requests up to `succeeded` have done so.
    pub(super) fn complete(&mut self, succeeded: u64) {
        while let Some(&(_, last)) = self.reading.front().filter(|(id, _)| *id <= succeeded) {
            self.completed += u64::from(last);
            self.reading.pop_front();
        }
    }

    /// Posts the reads that there is room for. A message's registration goes with its last read.
    pub(super) fn post(&mut self, pair: &mut QueuePair) -> Result<(), Obstacle> {
        while self.reading.len() < MAX_READS
            && pair.room() > SPARE_REQUESTS
            && let Some(landing) = self.waiting.front_mut()
        {
            let range = landing.requested..landing.region.len.min(landing.requested + self.longest);
            let address = landing.from.address.wrapping_add(range.start as u64);
            landing.requested = range.end;
            // SAFETY: the protocol leaves a receive's buffer alone until its token is reached,
            // which is after this read, or until the channel is detached, which waits for the
            // read or drops `pair`.
            unsafe { pair.read(&landing.region, range, address, landing.from.rkey) }?;
            let done = landing.requested == landing.region.len;
            self.reading.push_back((pair.posted(), done));
            if done {
                self.waiting.pop_front();
            }
        }
        Ok(())
    }
}
