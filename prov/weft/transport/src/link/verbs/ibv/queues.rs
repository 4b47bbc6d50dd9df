//! The completion and receive queues that a context's connected QPs share.
//!
//! An overrun of a CQ would fail all its QPs, and not every device can resize one. So a QP reserves
//! its entries, and when no CQ has room a larger one is added. Receives go to one shared receive
//! queue (SRQ). Where that is missing or crowded, a QP has its own, and shares only the free buffers.

use std::ops::RangeInclusive;

use hashbrown::HashMap;
use tracing::info;

use super::cq::{CompletionQueue, Entry};
use super::qp::Receives;
use super::receive::{ReceiveBuffers, Srq};
use super::{
    BUFFER_SIZE, CompletionChannel, Port, ProtectionDomain, QueuePair, RegisteredBuffer,
    VerbsError, WorkCompletion,
};

/// The most buffers in the SRQ, if the device takes as many.
const MAX_SHARED: usize = 16 << 10;

/// The most in a QP's own queue. They cannot be taken back from a peer that has gone quiet.
const MAX_OWN: usize = 64;

/// Receive buffers are registered at least this many at a time.
const MIN_REGISTERED: usize = 16;

/// The first CQ's size, and the factor by which each exceeds the last.
const FIRST_ENTRIES: usize = 1024;
const GROWTH: usize = 4;

/// What a QP has of the shared queues.
struct Share {
    /// Its CQ, and the entries that it has reserved there.
    cq: usize,
    entries: usize,
    window: usize,
}

struct Receiving {
    /// With its capacity.
    shared: Option<(Srq, ReceiveBuffers, usize)>,
    own: HashMap<u32, ReceiveBuffers>,
}

impl Receiving {
    /// The queue that serves a QP, and its capacity.
    fn of(&mut self, qp_num: u32) -> Option<(&mut ReceiveBuffers, usize)> {
        let own = self.own.get_mut(&qp_num).map(|buffers| (buffers, MAX_OWN));
        own.or(self.shared.as_mut().map(|(_, buffers, capacity)| (buffers, *capacity)))
    }
}

pub(crate) struct SharedQueues {
    pub(crate) channel: CompletionChannel,
    /// Each with the number of its entries that no QP has reserved.
    cqs: Vec<(CompletionQueue, usize)>,
    next_entries: usize,
    shares: HashMap<u32, Share>,
    receiving: Receiving,
    /// The receive buffers that belong to no queue, and the number of all.
    free: Vec<RegisteredBuffer>,
    pub(crate) registered: usize,
}

/// QPs and their completions.
impl SharedQueues {
    pub(crate) fn new(pd: &ProtectionDomain) -> Result<Self, VerbsError> {
        let capacity = MAX_SHARED.min(pd.device.limits.max_srq_wr as usize);
        let srq = (capacity > 0).then(|| Srq::new(pd, capacity).ok()).flatten();
        if srq.is_none() {
            info!("{} gives no shared receive queue, so each peer has its own", pd.device.name);
        }
        let shared = srq.map(|srq| (srq, ReceiveBuffers::default(), capacity));
        Ok(Self {
            channel: CompletionChannel::new(&pd.device)?,
            cqs: Vec::new(),
            next_entries: FIRST_ENTRIES,
            shares: HashMap::new(),
            receiving: Receiving { shared, own: HashMap::new() },
            free: Vec::new(),
            registered: 0,
        })
    }

    /// Creates a QP for up to `depth` work requests, whose window will be within `windows`. It has
    /// no receive buffers until it gets a [window](Self::set_window).
    pub(crate) fn create_qp(
        &mut self,
        pd: &ProtectionDomain,
        port: &Port,
        depth: usize,
        windows: RangeInclusive<usize>,
    ) -> Result<QueuePair, VerbsError> {
        let (first, widest) = windows.into_inner();
        let entries = depth + widest;
        let cq = self.cq_with_room(pd, entries)?;
        let receives = match &self.receiving.shared {
            // Half of it is kept for windows to widen into.
            Some((srq, buffers, capacity))
                if first > 0 && buffers.promised + first <= capacity / 2 =>
            {
                Receives::Shared(srq)
            }
            _ => Receives::Own(widest.clamp(1, MAX_OWN)),
        };
        let qp = QueuePair::new(pd, &self.cqs[cq].0, receives, port, depth)?;
        if let Receives::Own(_) = receives {
            self.receiving.own.insert(qp.qp_num, ReceiveBuffers::default());
        }
        self.cqs[cq].1 -= entries;
        self.shares.insert(qp.qp_num, Share { cq, entries, window: 0 });
        Ok(qp)
    }

    fn cq_with_room(&mut self, pd: &ProtectionDomain, entries: usize) -> Result<usize, VerbsError> {
        if let Some(index) = self.cqs.iter().position(|&(_, room)| room >= entries) {
            return Ok(index);
        }
        // Devices add an entry, and round up to a power of two.
        let size = (self.next_entries - 1).min(pd.device.limits.max_cqe as usize);
        if size < entries {
            return Err(VerbsError::TooManyPeers);
        }
        self.cqs.push((CompletionQueue::new(&pd.device, &self.channel, size)?, size));
        self.next_entries = GROWTH * (size + 1);
        Ok(self.cqs.len() - 1)
    }

    /// Frees the share of a QP that is destroyed, once its last completions have been polled and
    /// its buffers [recycled](Self::recycle).
    pub(crate) fn release(&mut self, qp_num: u32) {
        let Some(share) = self.shares.remove(&qp_num) else { return };
        self.cqs[share.cq].1 += share.entries;
        if let Some(buffers) = self.receiving.own.remove(&qp_num) {
            self.free.extend(buffers.into_buffers());
        } else if let Some((srq, buffers, _)) = &mut self.receiving.shared {
            buffers.promised -= share.window;
            buffers.replenish(srq);
        }
    }

    /// Drains the CQ of one QP, or else all of them, into `deliver`. That gets the QP number too,
    /// and may return a buffer to post again.
    pub(crate) fn poll(
        &mut self,
        only: Option<u32>,
        mut deliver: impl FnMut(u32, WorkCompletion) -> Option<RegisteredBuffer>,
    ) -> Result<(), VerbsError> {
        let cqs = match only.filter(|_| self.cqs.len() > 1).and_then(|it| self.shares.get(&it)) {
            Some(share) => &self.cqs[share.cq..=share.cq],
            None => &self.cqs,
        };
        let mut interpret = |qp_num, entry| {
            let (id, arrived) = match entry {
                Entry::Receive(id, arrived) => (id, arrived),
                Entry::Send(finished, Ok(())) => {
                    return drop(deliver(qp_num, WorkCompletion::Sent(finished)));
                }
                Entry::Send(finished, Err(why)) => {
                    return drop(deliver(qp_num, WorkCompletion::Failed(Some(finished), why)));
                }
            };
            let Some((buffers, _)) = self.receiving.of(qp_num) else { return };
            let completion = match (buffers.complete(id), arrived) {
                (Some(buffer), Ok((len, immediate))) => {
                    WorkCompletion::Received { buffer, len: len.min(BUFFER_SIZE), immediate }
                }
                (None, Ok(_)) => WorkCompletion::Failed(None, "a receive completed twice".into()),
                (buffer, Err(why)) => {
                    buffers.spare.extend(buffer);
                    WorkCompletion::Failed(None, why)
                }
            };
            buffers.spare.extend(deliver(qp_num, completion));
        };
        cqs.iter().try_for_each(|(cq, _)| cq.poll(&mut interpret))
    }

    /// Requests an event for the next work completion. Earlier ones raise none, so poll after this.
    pub(crate) fn arm(&self) -> Result<(), VerbsError> {
        self.cqs.iter().try_for_each(|(cq, _)| cq.arm())
    }
}

/// Receive buffers.
impl SharedQueues {
    /// Sets the number of fragments that `qp` may receive at once. It fails unless a buffer can be
    /// posted for each.
    pub(crate) fn set_window(
        &mut self,
        pd: &ProtectionDomain,
        qp: &QueuePair,
        window: usize,
    ) -> Result<(), VerbsError> {
        let share = self.shares.get_mut(&qp.qp_num).zip(self.receiving.of(qp.qp_num));
        let (share, (buffers, capacity)) = share.ok_or(VerbsError::TooManyPeers)?;
        let promised = buffers.promised - share.window + window;
        let needed = if window > share.window { promised + buffers.overtaken() } else { 0 };
        if needed > capacity {
            return Err(VerbsError::TooManyPeers);
        }
        let missing = needed.saturating_sub(buffers.owned);
        if missing > self.free.len() {
            let mut more = pd.buffers(MIN_REGISTERED.max(missing - self.free.len()))?;
            self.registered += more.len();
            self.free.append(&mut more);
        }
        buffers.spare.extend(self.free.drain(self.free.len() - missing..));
        (buffers.owned, buffers.promised) = (buffers.owned + missing, promised);
        share.window = window;
        self.replenish(qp);
        Ok(())
    }

    /// Takes back a buffer that a QP has received into, for [`replenish`](Self::replenish).
    pub(crate) fn recycle(&mut self, qp_num: u32, buffer: RegisteredBuffer) {
        match (self.receiving.own.get_mut(&qp_num), &mut self.receiving.shared) {
            (Some(buffers), _) if buffers.owned > buffers.promised => {
                buffers.owned -= 1;
                self.free.push(buffer);
            }
            (Some(buffers), _) | (None, Some((_, buffers, _))) => buffers.spare.push(buffer),
            (None, None) => self.free.push(buffer),
        }
    }

    /// Posts the recycled buffers of the queue that serves `qp`.
    pub(crate) fn replenish(&mut self, qp: &QueuePair) {
        match (self.receiving.own.get_mut(&qp.qp_num), &mut self.receiving.shared) {
            (Some(buffers), _) => buffers.replenish(qp),
            (None, Some((srq, buffers, _))) => buffers.replenish(srq),
            (None, None) => {}
        }
    }
}
