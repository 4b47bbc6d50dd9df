//! What an initiator knows of one target's regions.

use hashbrown::{HashMap, HashSet};

use super::{Grant, Step};
use crate::link::api::{Channel, QueueId, Unavailable};
use crate::proto::io::FrameIo;
use crate::{RecvBuffer, SendBuffer};

/// With more windows than this, all are dropped, and those in use are asked for again.
const MAX_WINDOWS: usize = 1024;

/// A key that was refused may get a window later, and nothing tells of that. So refusals are
/// forgotten once they have sent this many accesses by frames.
const REFUSAL_USES: usize = 256;

#[derive(Default)]
pub(crate) struct Windows {
    granted: HashMap<u64, Grant>,
    refused: HashSet<u64>,
    refusal_uses: usize,
    /// The key that has yet to be answered, and the number of messages that were sent before it.
    asked: Option<(u64, u64)>,
    /// The number of our messages that the target is known to have handled.
    seen: u64,
}

impl Windows {
    /// The window of `key`. If it is not known, this asks for it.
    pub(super) fn find<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        key: u64,
    ) -> Result<Grant, Unavailable> {
        if let Some(&grant) = self.granted.get(&key) {
            return Ok(grant);
        }
        if self.refused.contains(&key) {
            self.refusal_uses += 1;
            if self.refusal_uses == REFUSAL_USES {
                (self.refused, self.refusal_uses) = Default::default();
            }
            return Err(Unavailable::ForGood);
        }
        if self.asked.is_none() && io.tx_credit.covers(0) {
            let QueueId(queue) = io.channel.rdma().ok_or(Unavailable::ForGood)?.open()?;
            if io.write(Step::Ask.header([key, queue], 0), &[]).is_ok() {
                io.tx_credit.spend(0);
                self.asked = Some((key, io.counters.sent));
            }
        }
        Err(Unavailable::ForNow)
    }

    /// Whether the target has handled all of the `sent` messages.
    pub(super) fn has_seen(&self, sent: u64) -> bool {
        self.seen >= sent
    }

    /// Has the next access to each region ask again, which also makes a new queue if need be.
    pub(crate) fn clear(&mut self) {
        self.granted.clear();
    }

    /// The target answers in turn, so it has handled all that came before the question.
    fn on_answer(&mut self) -> Option<u64> {
        let (key, sent) = self.asked.take()?;
        self.on_seen(sent);
        Some(key)
    }

    pub(super) fn on_grant(
        &mut self,
        channel: &mut impl Channel,
        queue: u64,
        grant: Grant,
    ) -> Option<()> {
        let key = self.on_answer()?;
        if self.granted.len() == MAX_WINDOWS {
            self.clear();
        }
        if channel.rdma().is_some_and(|rdma| rdma.connect(QueueId(queue))) {
            self.granted.insert(key, grant);
        }
        Some(())
    }

    pub(super) fn on_refusal(&mut self) -> Option<()> {
        let key = self.on_answer()?;
        self.refused.insert(key);
        Some(())
    }

    pub(super) fn on_revoke(&mut self, key: u64) {
        self.granted.remove(&key);
    }

    pub(super) fn on_seen(&mut self, messages: u64) {
        self.seen = self.seen.max(messages);
    }
}
