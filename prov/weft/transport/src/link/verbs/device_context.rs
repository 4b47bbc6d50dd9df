//! What all QPs of a context share: the device, the protection domain, the CQ, the SRQ and the
//! registered buffers.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashMap;
use rustix::event::{PollFd, PollFlags};
use spin::mutex::SpinMutex;
use tracing::{info, warn};

use super::VerbsError;
use super::credit::MIN_WINDOW;
use super::ibv::{
    AsyncEvent, Device, Port, ProtectionDomain, QueuePair, RegisteredBuffer, SharedQueues,
    WorkCompletion,
};
use super::rdma_read::MAX_READS;
use super::select::PortCriteria;
use crate::link::sys;
use crate::table::Key;

/// The first `WIDE_PEERS` peers get this many receive buffers each, and the others [`MIN_WINDOW`].
const WIDE_WINDOW: u16 = 64;
const WIDE_PEERS: usize = 16;

/// The send queue entries beyond those for a window of fragments and for reads.
pub(super) const SPARE_REQUESTS: usize = 4;

/// Send buffers are registered this many at a time, up to a limit.
const SEND_BUFFERS: usize = 64;
const MAX_SEND_BUFFERS: usize = 4096;

/// The lock is never contended, since one thread at a time drives a context. It only lets the
/// channels share this mutably.
pub(super) type SharedDeviceContext = Arc<SpinMutex<DeviceContext>>;

/// What the device context keeps for one QP.
struct QpEntry {
    key: Key,
    /// Its work completions that were polled from the CQ, but not yet collected.
    completions: VecDeque<WorkCompletion>,
    window: usize,
    depth: usize,
    parked: bool,
}

pub(super) struct DeviceContext {
    pub(super) pd: ProtectionDomain,
    pub(super) queues: SharedQueues,
    criteria: PortCriteria,
    /// The port for new QPs.
    port: Result<Port, VerbsError>,
    qps: HashMap<u32, QpEntry>,
    /// The parked channels that have work again.
    pub(super) woken: Vec<Key>,
    /// The number of receive buffers that were registered.
    receive_buffers: usize,
    /// The sums of the QPs' windows and send queue depths.
    total_windows: usize,
    total_depth: usize,
    pub(super) send_buffers: Vec<RegisteredBuffer>,
    /// How many more of those may be registered.
    send_allowance: usize,
    /// The keys of the channels that wait for a send buffer, as bits, which sort by age.
    waiting_for_buffers: BTreeSet<u64>,
    warned_of_copying: bool,
}

impl DeviceContext {
    pub(super) fn open(criteria: PortCriteria) -> Result<Self, VerbsError> {
        let devices = Device::open_all()?;
        let ports = devices.iter().map(Device::ports).collect::<Result<Vec<_>, _>>()?;
        let port = criteria.choose(ports.concat())?;
        let device = devices.into_iter().find(|device| device.name == port.device);
        let pd = ProtectionDomain::new(device.ok_or(VerbsError::NoDevice)?)?;
        let (queues, send_buffers) = (SharedQueues::new(&pd)?, pd.buffers(SEND_BUFFERS)?);
        let Port { device, number, gid_index, gid, mtu, fabric, .. } = &port;
        info!("verbs uses {device}:{number}:{gid_index}:{mtu}, {fabric:?} at {gid}");
        Ok(Self {
            pd,
            queues,
            criteria,
            port: Ok(port),
            qps: HashMap::new(),
            woken: Vec::new(),
            receive_buffers: 0,
            total_windows: 0,
            total_depth: 0,
            send_buffers,
            send_allowance: MAX_SEND_BUFFERS - SEND_BUFFERS,
            waiting_for_buffers: BTreeSet::new(),
            warned_of_copying: false,
        })
    }

    /// Creates a QP for the channel `key`, and posts receive buffers for its window, which it
    /// returns too.
    pub(super) fn create_qp(&mut self, key: Key) -> Result<(QueuePair, Port, u16), VerbsError> {
        let port = self.port.clone()?;
        let granted = if self.qps.len() < WIDE_PEERS { WIDE_WINDOW } else { MIN_WINDOW };
        let (window, others) = (usize::from(granted), MAX_READS + SPARE_REQUESTS);
        let qp = QueuePair::new(&self.pd, &self.queues, &port, window + others)?;
        if qp.depth < usize::from(MIN_WINDOW) + others {
            return Err(VerbsError::TooManyPeers);
        }
        // Once the SRQ is at its limit, the peers' windows overlap, and RNR retries cover any
        // shortage.
        let wanted =
            self.queues.max_receives.min(self.total_windows + window + self.queues.overtaken());
        let missing = wanted.saturating_sub(self.receive_buffers);
        self.queues.reserve(self.receive_buffers + missing + self.total_depth + qp.depth)?;
        if missing > 0 {
            self.queues.spare.append(&mut self.pd.buffers(missing)?);
            self.receive_buffers += missing;
        }
        self.queues.replenish();
        let (completions, depth) = (VecDeque::new(), qp.depth);
        self.total_windows += window;
        self.total_depth += depth;
        let entry = QpEntry { key, completions, window, depth, parked: false };
        self.qps.insert(qp.qp_num, entry);
        Ok((qp, port, granted))
    }

    /// Destroys a QP that has been flushed.
    pub(super) fn destroy_qp(&mut self, qp: QueuePair) {
        let qp_num = qp.qp_num;
        qp.destroy(&mut self.send_buffers);
        // Its number may be reused, so none of its completions may stay in the CQ.
        self.poll();
        let Some(entry) = self.qps.remove(&qp_num) else { return };
        self.total_windows -= entry.window;
        self.total_depth -= entry.depth;
        let unread = entry.completions.into_iter().filter_map(WorkCompletion::into_buffer);
        self.queues.spare.extend(unread);
        self.queues.replenish();
        self.wake_blocked_senders();
    }

    /// Polls the CQ, and sorts the work completions by QP.
    pub(super) fn poll(&mut self) {
        let polled = self.queues.poll(|qp_num, completion| match self.qps.get_mut(&qp_num) {
            Some(entry) => {
                entry.deliver(completion, &mut self.woken);
                None
            }
            None => completion.into_buffer(),
        });
        if polled.is_err() {
            self.fail("its completions cannot be read");
        }
    }

    /// Polls the CQ, and swaps `completions`, which must be empty, for those of a QP.
    pub(super) fn collect(&mut self, qp_num: u32, completions: &mut VecDeque<WorkCompletion>) {
        self.poll();
        if let Some(entry) = self.qps.get_mut(&qp_num) {
            mem::swap(&mut entry.completions, completions);
        }
    }

    /// Sets whether a QP's next completion wakes its channel. Returns whether it has none yet.
    pub(super) fn park(&mut self, qp_num: u32, parked: bool) -> bool {
        self.qps.get_mut(&qp_num).is_some_and(|entry| {
            entry.parked = parked;
            entry.completions.is_empty()
        })
    }

    /// Whether `count` send buffers are free, after registering more if need be. If not, the
    /// channel is woken when some return.
    pub(super) fn reserve_send_buffers(&mut self, count: usize, key: Key) -> bool {
        if self.send_buffers.len() < count && self.send_allowance > 0 {
            let more = self.pd.buffers(SEND_BUFFERS);
            self.send_allowance = more.as_ref().map_or(0, |more| self.send_allowance - more.len());
            self.send_buffers.extend(more.into_iter().flatten());
        }
        let enough = self.send_buffers.len() >= count;
        if !enough {
            self.waiting_for_buffers.insert(key.to_bits());
        }
        enough
    }

    /// Call this when send buffers have returned.
    pub(super) fn wake_blocked_senders(&mut self) {
        self.woken.extend(mem::take(&mut self.waiting_for_buffers).into_iter().map(Key::from_bits));
    }

    /// Logs, once, that long messages are copied because they cannot be registered.
    pub(super) fn warn_of_copying(&mut self, error: &VerbsError) {
        if !mem::replace(&mut self.warned_of_copying, true) {
            warn!("copying long messages that cannot be registered: {error}");
        }
    }

    /// The completion channel, and the device's descriptor for asynchronous events.
    pub(super) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.queues.channel.as_fd(), self.pd.device.as_fd()]
    }

    /// Handles the events of both [`descriptors`](Self::descriptors).
    pub(super) fn handle_events(&mut self) {
        self.queues.ack_events();
        self.poll();
        while let Some(event) = self.pd.device.event() {
            match event {
                AsyncEvent::QpFailed(qp_num, cause) => {
                    if let Some(entry) = self.qps.get_mut(&qp_num) {
                        entry.deliver(WorkCompletion::Failed(None, cause), &mut self.woken);
                    }
                }
                AsyncEvent::Fatal(cause) => self.fail(cause),
                // Existing QPs survive a short loss of the port, and otherwise fail on their own.
                AsyncEvent::PortChanged if !self.has_failed() => {
                    let ports = self.pd.device.ports();
                    self.port = ports.and_then(|ports| self.criteria.choose(ports));
                }
                AsyncEvent::PortChanged | AsyncEvent::Other => {}
            }
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.port, Err(VerbsError::Failed(_)))
    }

    #[cold]
    fn fail(&mut self, cause: &'static str) {
        if !self.has_failed() {
            self.port = Err(VerbsError::Failed(cause));
            for entry in self.qps.values_mut() {
                entry.deliver(WorkCompletion::Failed(None, cause), &mut self.woken);
            }
        }
    }

    /// After this, each completion has either been polled, or makes the completion channel
    /// readable.
    pub(super) fn arm(&mut self) {
        self.queues.ack_events();
        if self.queues.arm().is_err() {
            self.fail("its completions cannot be awaited");
        }
        self.poll();
    }

    /// Sleeps, once [armed](Self::arm), until a completion or `deadline`. Returns false if that had
    /// passed.
    pub(super) fn sleep(&self, deadline: Instant) -> bool {
        let in_time = Instant::now() <= deadline;
        if in_time {
            sys::sleep_until(&mut [PollFd::new(&self.queues.channel, PollFlags::IN)], deadline);
        }
        in_time
    }
}

impl QpEntry {
    fn deliver(&mut self, completion: WorkCompletion, woken: &mut Vec<Key>) {
        self.completions.push_back(completion);
        if mem::take(&mut self.parked) {
            woken.push(self.key);
        }
    }
}
