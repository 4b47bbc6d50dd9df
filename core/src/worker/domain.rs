//! A domain: the provider's own, and what its workers have in common.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;

use super::scheduler::Scheduler;
use super::state::{Worker, WorkerLock, merge};
use crate::domain::mr::table::Regions;
use crate::endpoint::state::EndpointId;
use crate::provider::Provider;
use crate::sync::lock;
use crate::trigger::Triggers;

pub(crate) struct Workers<P: Provider> {
    provider: Mutex<P::Domain>,
    pub(crate) regions: Arc<Regions>,
    pub(super) scheduler: Arc<Scheduler<Worker<P>>>,
    /// The worker of what belongs to the domain as a whole: the deferred work queue and the counters
    /// of regions. Objects join it when they come to use those.
    pub(super) common: WorkerLock<P>,
    targets: Mutex<Targets<P>>,
    opened: AtomicU64,
}

/// The endpoints that serve remote writes. Each of them counts in every region's counter.
struct Targets<P: Provider> {
    endpoints: HashMap<EndpointId, WorkerLock<P>>,
    /// Whether a region has had a counter, so that they belong to the common worker.
    joined: bool,
}

impl<P: Provider> Workers<P> {
    pub(crate) fn new(provider: P::Domain) -> Self {
        let scheduler = Arc::new(Scheduler::new());
        Self {
            provider: provider.into(),
            regions: Arc::default(),
            common: Worker::new(scheduler.clone()),
            scheduler,
            targets: Targets { endpoints: HashMap::new(), joined: false }.into(),
            opened: 0.into(),
        }
    }

    /// The worker of a new object.
    pub(super) fn new_worker(&self) -> WorkerLock<P> {
        match P::INDEPENDENT_ENDPOINTS {
            true => Worker::new(self.scheduler.clone()),
            false => self.common.clone(),
        }
    }

    pub(super) fn new_id(&self) -> EndpointId {
        EndpointId(self.opened.fetch_add(1, Relaxed))
    }

    /// Calls the provider's domain. The caller must hold no worker's lock.
    pub(crate) fn with_provider<R>(&self, call: impl FnOnce(&mut P::Domain) -> R) -> R {
        let call = || call(&mut lock(&self.provider));
        if P::INDEPENDENT_ENDPOINTS { call() } else { self.common.with(|_| call()) }
    }

    /// Works on the deferred work queue.
    pub(crate) fn with_deferred<R>(&self, work: impl FnOnce(&mut Triggers) -> R) -> R {
        self.common.with(|worker| work(&mut worker.triggers))
    }

    pub(super) fn add_target(&self, id: EndpointId, worker: &WorkerLock<P>) {
        let mut targets = lock(&self.targets);
        match targets.joined {
            true => merge(&self.common, worker),
            false => _ = targets.endpoints.insert(id, worker.clone()),
        }
    }

    pub(super) fn remove_target(&self, id: EndpointId) {
        lock(&self.targets).endpoints.remove(&id);
    }

    /// Makes one worker of `counter` and all the targets, present and future.
    pub(super) fn join_targets(&self, counter: &WorkerLock<P>) {
        let mut targets = lock(&self.targets);
        targets.joined = true;
        merge(&self.common, counter);
        targets.endpoints.drain().for_each(|(_, worker)| merge(&self.common, &worker));
    }

    /// Sets descriptors aside, so that a later wait works even in a process that has run out.
    pub(crate) fn reserve_descriptors(&self, for_wait_fd: bool) -> io::Result<()> {
        self.scheduler.put_wake_fd(self.scheduler.take_wake_fd()?);
        if for_wait_fd { self.scheduler.reserve_epoll() } else { Ok(()) }
    }
}
