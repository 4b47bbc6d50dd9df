//! What all QPs of a context share: the device, the protection domain, the queues, the registered
//! buffers and the connection manager.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use rustix::event::{PollFd, PollFlags};
use spin::mutex::SpinMutex;
use tracing::info;

use super::VerbsError;
use super::credit::{ANY_FRAME, WINDOWS};
use super::ibv::{
    AsyncEvent, Device, Port, ProtectionDomain, QueuePair, RegisteredBuffer, SharedQueues,
    WorkCompletion,
};
use super::manager::Manager;
use super::rdma::Registrations;
use super::rdma_read::MAX_READS;
use super::select::PortCriteria;
use crate::link::sys;
use crate::link::tcp::TcpChannel;
use crate::table::Key;
use crate::{Counters, JobKey};

/// The first `WIDE_PEERS` peers begin with this window, and the others with the narrowest.
const WIDE_WINDOW: u16 = WINDOWS[2];
const WIDE_PEERS: usize = 16;

/// The depth of a send queue. The peer's device drains it, so it can be less than a window.
const DEPTH: usize = 64;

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
    is_wide: bool,
    parked: bool,
    /// Whether no send has completed since it was [awaited](DeviceContext::await_answer).
    unanswered: bool,
}

pub(super) struct DeviceContext {
    pub(super) pd: Arc<ProtectionDomain>,
    pub(super) queues: SharedQueues,
    pub(super) manager: Manager,
    pub(super) registrations: Registrations,
    criteria: PortCriteria,
    /// The port for new QPs, and why it cannot serve now.
    port: Port,
    obstacle: Option<VerbsError>,
    qps: HashMap<u32, QpEntry>,
    wide_peers: usize,
    /// The parked channels that have work again.
    pub(super) woken: Vec<Key>,
    /// The QPs whose channels are woken at that time, unless they are answered by then.
    awaited: VecDeque<(Instant, u32)>,
    /// The sockets that channels have left, for the link to close.
    pub(super) spent_sockets: Vec<TcpChannel>,
    /// When a peer that is only silent may next get a [knock](super::knock).
    pub(super) next_knock: Instant,
    pub(super) send_buffers: Vec<RegisteredBuffer>,
    /// How many more of those may be registered.
    send_allowance: usize,
    /// The keys of the channels that wait for a send buffer, as bits, which sort by age.
    waiting_for_buffers: BTreeSet<u64>,
}

impl DeviceContext {
    pub(super) fn open(
        criteria: PortCriteria,
        key: &JobKey,
        min_registered: usize,
    ) -> Result<Self, VerbsError> {
        let (device, port) = criteria.choose(Device::open_all()?)?;
        let pd = Arc::new(ProtectionDomain::new(device)?);
        let (queues, send_buffers) = (SharedQueues::new(&pd)?, pd.buffers(SEND_BUFFERS)?);
        let Port { device, number, gid_index, gid, mtu, fabric, partition, .. } = &port;
        info!(
            "verbs uses {device}:{number}:{gid_index}:{mtu}, {fabric:?} at {gid}, with partition key {:#06x}",
            partition.key
        );
        Ok(Self {
            manager: Manager::new(&pd, &queues.channel, &port, key)?,
            registrations: Registrations::new(&pd, min_registered),
            pd,
            queues,
            criteria,
            port,
            obstacle: None,
            qps: HashMap::new(),
            wide_peers: 0,
            woken: Vec::new(),
            awaited: VecDeque::new(),
            spent_sockets: Vec::new(),
            next_knock: Instant::now(),
            send_buffers,
            send_allowance: MAX_SEND_BUFFERS - SEND_BUFFERS,
            waiting_for_buffers: BTreeSet::new(),
        })
    }

    /// Marks the packets of later connections, unless a traffic class is named.
    pub(super) fn set_dscp(&mut self, dscp: u8) {
        self.criteria.dscp = dscp;
        self.port.traffic_class = self.criteria.traffic_class(self.port.fabric);
        self.manager.move_to(&self.port);
    }

    pub(super) fn counters(&self) -> Counters {
        Counters {
            receive_buffers: self.queues.registered as u64,
            registrations: self.registrations.count(),
            ..self.manager.counters
        }
    }

    pub(super) fn has_qps(&self) -> bool {
        !self.qps.is_empty()
    }

    /// Creates a QP for the channel `key`, and posts receive buffers for its window, which it
    /// returns too.
    pub(super) fn create_qp(&mut self, key: Key) -> Result<(QueuePair, Port, u16), VerbsError> {
        let is_wide = self.wide_peers < WIDE_PEERS;
        let window = if is_wide { WIDE_WINDOW } else { WINDOWS[0] };
        let qp =
            self.add_qp(key, DEPTH, window.into()..=WINDOWS[WINDOWS.len() - 1].into(), is_wide)?;
        let ready = match qp.depth < usize::from(ANY_FRAME) + MAX_READS + SPARE_REQUESTS {
            true => Err(VerbsError::TooManyPeers),
            false => self.set_window(&qp, window),
        };
        match ready {
            Ok(()) => Ok((qp, self.port.clone(), window)),
            Err(error) => {
                self.destroy_qp(qp);
                Err(error)
            }
        }
    }

    /// Creates a QP for the channel `key` that receives nothing.
    pub(super) fn create_one_sided_qp(
        &mut self,
        key: Key,
        depth: usize,
    ) -> Result<QueuePair, VerbsError> {
        self.add_qp(key, depth, 0..=0, false)
    }

    fn add_qp(
        &mut self,
        key: Key,
        depth: usize,
        windows: RangeInclusive<usize>,
        is_wide: bool,
    ) -> Result<QueuePair, VerbsError> {
        self.obstacle.clone().map_or(Ok(()), Err)?;
        let qp = self.queues.create_qp(&self.pd, &self.port, depth, windows)?;
        self.wide_peers += usize::from(is_wide);
        let entry = QpEntry {
            key,
            completions: VecDeque::new(),
            is_wide,
            parked: false,
            unanswered: false,
        };
        self.qps.insert(qp.qp_num, entry);
        Ok(qp)
    }

    fn set_window(&mut self, qp: &QueuePair, window: u16) -> Result<(), VerbsError> {
        // A buffer whose completion is not yet polled could be taken for lost.
        self.poll();
        self.queues.set_window(&self.pd, qp, window.into())
    }

    /// Changes the window of a QP. Returns whether it has the buffers for that.
    pub(super) fn resize_window(&mut self, qp: &QueuePair, window: u16) -> bool {
        self.set_window(qp, window).is_ok()
    }

    /// Destroys a QP that has been flushed, or that receives nothing.
    pub(super) fn destroy_qp(&mut self, qp: QueuePair) {
        let qp_num = qp.qp_num;
        qp.destroy(&mut self.send_buffers);
        // Its number may be reused, so none of its completions may stay in the CQ.
        self.poll();
        let Some(entry) = self.qps.remove(&qp_num) else { return };
        self.wide_peers -= usize::from(entry.is_wide);
        let unread = entry.completions.into_iter().filter_map(WorkCompletion::into_buffer);
        unread.for_each(|buffer| self.queues.recycle(qp_num, buffer));
        self.queues.release(qp_num);
        self.wake_blocked_senders();
    }

    /// Polls the CQs of the connected QPs, and sorts the work completions by QP.
    fn poll(&mut self) {
        self.poll_for(None);
    }

    fn poll_for(&mut self, only: Option<u32>) {
        let polled = self.queues.poll(only, |qp_num, completion| match self.qps.get_mut(&qp_num) {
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

    /// Polls all CQs, and runs the connection manager.
    pub(super) fn progress(&mut self) {
        self.poll();
        self.manager.receive(&mut self.woken);
        self.manager.transmit(&mut self.woken);
        while let Some(&(due, qp_num)) = self.awaited.front() {
            match self.qps.get(&qp_num).filter(|entry| entry.unanswered) {
                Some(_) if Instant::now() < due => break,
                entry => self.woken.extend(entry.map(|entry| entry.key)),
            }
            self.awaited.pop_front();
        }
    }

    /// How soon [`progress`](Self::progress) has work that no completion will signal.
    pub(super) fn timeout(&self) -> Option<Duration> {
        let awaited = self.awaited.front().map(|&(due, _)| due - Instant::now());
        awaited.into_iter().chain(self.manager.timeout()).min()
    }

    /// Wakes the channel of a QP at `due`, unless one of its sends completes first.
    pub(super) fn await_answer(&mut self, qp_num: u32, due: Instant) {
        self.qps.get_mut(&qp_num).into_iter().for_each(|entry| entry.unanswered = true);
        self.awaited.push_back((due, qp_num));
    }

    /// Polls the CQ of a QP, and swaps `completions`, which must be empty, for its own.
    pub(super) fn collect(&mut self, qp_num: u32, completions: &mut VecDeque<WorkCompletion>) {
        self.poll_for(Some(qp_num));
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

    /// The completion channel, and the device's descriptor for asynchronous events.
    pub(super) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.queues.channel.as_fd(), self.pd.device.as_fd()]
    }

    /// Handles the events of both [`descriptors`](Self::descriptors).
    pub(super) fn handle_events(&mut self) {
        self.queues.channel.ack_events();
        self.poll();
        while let Some(event) = self.pd.device.event() {
            match event {
                AsyncEvent::QpFailed(qp_num, cause) => {
                    if let Some(entry) = self.qps.get_mut(&qp_num) {
                        entry.deliver(WorkCompletion::Failed(None, cause.into()), &mut self.woken);
                    }
                }
                AsyncEvent::Fatal(cause) => self.fail(cause),
                // Existing QPs survive a short loss of the port, and otherwise fail on their own.
                AsyncEvent::PortChanged if !self.has_failed() => {
                    let port = self.criteria.refresh(&self.pd.device, &self.port);
                    self.obstacle = port.map(|port| self.port = port).err();
                    self.manager.move_to(&self.port);
                }
                AsyncEvent::PortChanged | AsyncEvent::Other => {}
            }
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.obstacle, Some(VerbsError::Failed(_)))
    }

    #[cold]
    fn fail(&mut self, cause: &'static str) {
        if !self.has_failed() {
            self.obstacle = Some(VerbsError::Failed(cause));
            for entry in self.qps.values_mut() {
                entry.deliver(WorkCompletion::Failed(None, cause.into()), &mut self.woken);
            }
        }
    }

    /// After this, each completion has either been polled, or makes the completion channel
    /// readable.
    pub(super) fn arm(&mut self) {
        self.queues.channel.ack_events();
        if self.queues.arm().and_then(|()| self.manager.arm()).is_err() {
            self.fail("its completions cannot be awaited");
        }
        self.progress();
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
        // Only the next probe looks for a ping's answer. A wake-up would pass for traffic.
        let is_news = !matches!(&completion, WorkCompletion::Sent(sent) if sent.is_ping());
        self.unanswered &= !matches!(completion, WorkCompletion::Sent(_));
        self.completions.push_back(completion);
        if is_news && mem::take(&mut self.parked) {
            woken.push(self.key);
        }
    }
}
