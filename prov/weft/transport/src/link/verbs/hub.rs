//! What a context's queue pairs share: a device, its queues, and the buffers.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use hashbrown::HashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use spin::mutex::SpinMutex;
use tracing::{info, warn};

use super::Obstacle;
use super::credit::MIN_WINDOW;
use super::fetch::MAX_READS;
use super::ibv::{Buffer, Completion, Device, Domain, Event, Port, QueuePair, Queues};
use super::select::Criteria;
use crate::table::Key;

/// The first few peers get a window of this many buffers, and the others the least.
const WIDE_WINDOW: u16 = 64;
const FEW: usize = 16;

/// The places in a send queue besides those for a window of segments and for reads.
pub(super) const SPARE_REQUESTS: usize = 4;

/// Send buffers are registered this many at a time, up to a limit.
const SEND_BUFFERS: usize = 64;
const MAX_SEND_BUFFERS: usize = 4096;

/// Only its context's owner takes the lock, which is there for the channels to share it.
pub(super) type SharedHub = Arc<SpinMutex<Hub>>;

/// What the hub keeps for one queue pair.
struct Tenant {
    key: Key,
    /// The completions that it has yet to collect.
    mail: VecDeque<Completion>,
    window: usize,
    depth: usize,
    parked: bool,
}

pub(super) struct Hub {
    pub(super) domain: Domain,
    pub(super) queues: Queues,
    criteria: Criteria,
    /// The port for new queue pairs.
    port: Result<Port, Obstacle>,
    tenants: HashMap<u32, Tenant>,
    /// The channels that have news, but are not being polled.
    pub(super) woken: Vec<Key>,
    /// The receive buffers that were registered.
    receives: usize,
    /// The sums of the tenants' windows and depths.
    promised: usize,
    requests: usize,
    pub(super) send_buffers: Vec<Buffer>,
    /// How many more of those may be registered.
    send_allowance: usize,
    /// The channels that wait for some.
    starved: Vec<Key>,
    /// Whether a long message was copied for want of a registration, which is said once.
    copying: bool,
}

impl Hub {
    pub(super) fn open(criteria: Criteria) -> Result<Self, Obstacle> {
        let devices = Device::open_all()?;
        let ports = devices.iter().map(Device::ports).collect::<Result<Vec<_>, _>>()?;
        let port = criteria.choose(ports.concat())?;
        let device = devices.into_iter().find(|device| device.name == port.device);
        let domain = Domain::new(device.ok_or(Obstacle::NoDevice)?)?;
        let (queues, send_buffers) = (Queues::new(&domain)?, domain.buffers(SEND_BUFFERS)?);
        let Port { device, number, gid_index, gid, mtu, fabric, .. } = &port;
        info!("verbs uses {device}:{number}:{gid_index}:{mtu}, {fabric:?} at {gid}");
        Ok(Self {
            domain,
            queues,
            criteria,
            port: Ok(port),
            tenants: HashMap::new(),
            woken: Vec::new(),
            receives: 0,
            promised: 0,
            requests: 0,
            send_buffers,
            send_allowance: MAX_SEND_BUFFERS - SEND_BUFFERS,
            starved: Vec::new(),
            copying: false,
        })
    }

    /// Makes a queue pair for the channel of `key`, with buffers for the window that it gets.
    pub(super) fn admit(&mut self, key: Key) -> Result<(QueuePair, Port, u16), Obstacle> {
        let port = self.port.clone()?;
        let granted = if self.tenants.len() < FEW { WIDE_WINDOW } else { MIN_WINDOW };
        let (window, others) = (usize::from(granted), MAX_READS + SPARE_REQUESTS);
        let pair = QueuePair::new(&self.domain, &self.queues, &port, window + others)?;
        if pair.depth < usize::from(MIN_WINDOW) + others {
            return Err(Obstacle::TooManyPeers);
        }
        // Once the shared queue is at its limit, windows overlap, and the device's retries serve.
        let wanted = self.queues.max_receives.min(self.promised + window + self.queues.overtaken());
        let missing = wanted.saturating_sub(self.receives);
        self.queues.reserve(self.receives + missing + self.requests + pair.depth)?;
        if missing > 0 {
            self.queues.spare.append(&mut self.domain.buffers(missing)?);
            self.receives += missing;
        }
        self.queues.replenish();
        let (mail, depth) = (VecDeque::new(), pair.depth);
        self.promised += window;
        self.requests += depth;
        let tenant = Tenant { key, mail, window, depth, parked: false };
        self.tenants.insert(pair.number, tenant);
        Ok((pair, port, granted))
    }

    /// Destroys a queue pair that is flushed.
    pub(super) fn evict(&mut self, pair: QueuePair) {
        let number = pair.number;
        pair.destroy(&mut self.send_buffers);
        // Its number may be given out again, so nothing of it may stay in the queue.
        self.poll();
        let Some(tenant) = self.tenants.remove(&number) else { return };
        self.promised -= tenant.window;
        self.requests -= tenant.depth;
        self.queues.spare.extend(tenant.mail.into_iter().filter_map(Completion::into_buffer));
        self.queues.replenish();
        self.feed();
    }

    /// Sorts the device's completions by queue pair.
    pub(super) fn poll(&mut self) {
        let polled = self.queues.poll(|number, completion| match self.tenants.get_mut(&number) {
            Some(tenant) => {
                tenant.deliver(completion, &mut self.woken);
                None
            }
            None => completion.into_buffer(),
        });
        if polled.is_err() {
            self.fail("its completions cannot be read");
        }
    }

    /// Exchanges `mail`, which is empty, for the completions of a queue pair.
    pub(super) fn collect(&mut self, number: u32, mail: &mut VecDeque<Completion>) {
        self.poll();
        if let Some(tenant) = self.tenants.get_mut(&number) {
            mem::swap(&mut tenant.mail, mail);
        }
    }

    /// Has a queue pair's next completion wake its channel, or not. Returns whether it has none yet.
    pub(super) fn park(&mut self, number: u32, parked: bool) -> bool {
        self.tenants.get_mut(&number).is_some_and(|tenant| {
            tenant.parked = parked;
            tenant.mail.is_empty()
        })
    }

    /// Whether there are `count` send buffers. If not, the channel is woken when some come back.
    pub(super) fn stock(&mut self, count: usize, key: Key) -> bool {
        if self.send_buffers.len() < count && self.send_allowance > 0 {
            let more = self.domain.buffers(SEND_BUFFERS);
            self.send_allowance = more.as_ref().map_or(0, |more| self.send_allowance - more.len());
            self.send_buffers.extend(more.into_iter().flatten());
        }
        let enough = self.send_buffers.len() >= count;
        if !enough && !self.starved.contains(&key) {
            self.starved.push(key);
        }
        enough
    }

    /// Says that send buffers have come back.
    pub(super) fn feed(&mut self) {
        self.woken.append(&mut self.starved);
    }

    /// Takes note of why a long message cannot be read in place.
    pub(super) fn must_copy(&mut self, obstacle: &Obstacle) {
        if !mem::replace(&mut self.copying, true) {
            warn!("copying long messages that cannot be registered: {obstacle}");
        }
    }

    /// They announce completions, once armed, and the device's other events.
    pub(super) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.queues.channel.as_fd(), self.domain.device.as_fd()]
    }

    /// Acts on what the descriptors announce.
    pub(super) fn attend(&mut self) {
        self.queues.silence();
        self.poll();
        while let Some(event) = self.domain.device.event() {
            match event {
                Event::PairFailed(number, cause) => {
                    if let Some(tenant) = self.tenants.get_mut(&number) {
                        tenant.deliver(Completion::Failed(None, cause), &mut self.woken);
                    }
                }
                Event::Fatal(cause) => self.fail(cause),
                // Queue pairs ride out a short loss of the port, and fail by themselves otherwise.
                Event::PortChanged if !self.has_failed() => {
                    let ports = self.domain.device.ports();
                    self.port = ports.and_then(|ports| self.criteria.choose(ports));
                }
                Event::PortChanged | Event::Other => {}
            }
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        matches!(self.port, Err(Obstacle::Failed(_)))
    }

    #[cold]
    fn fail(&mut self, cause: &'static str) {
        if !self.has_failed() {
            self.port = Err(Obstacle::Failed(cause));
            for tenant in self.tenants.values_mut() {
                tenant.deliver(Completion::Failed(None, cause), &mut self.woken);
            }
        }
    }

    /// After this, a completion is either sorted or makes the queue's descriptor readable.
    pub(super) fn arm(&mut self) {
        self.queues.silence();
        if self.queues.arm().is_err() {
            self.fail("its completions cannot be awaited");
        }
        self.poll();
    }

    /// Sleeps, once [armed](Self::arm), until a completion or `deadline`. Returns false if the time
    /// is over.
    pub(super) fn sleep(&self, deadline: Instant) -> bool {
        let Some(left) = deadline.checked_duration_since(Instant::now()) else { return false };
        let mut watched = [PollFd::new(&self.queues.channel, PollFlags::IN)];
        // An interruption is as good as news.
        _ = poll(&mut watched, Timespec::try_from(left).ok().as_ref());
        true
    }
}

impl Tenant {
    fn deliver(&mut self, completion: Completion, woken: &mut Vec<Key>) {
        self.mail.push_back(completion);
        if mem::take(&mut self.parked) {
            woken.push(self.key);
        }
    }
}
