//! What a worker's lock guards: its endpoints, which of them are awake, and its triggered work.

use std::io;
use std::num::NonZeroU64;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::backoff::Backoff;
use super::scheduler::{Scheduler, Task};
use super::slot::{Slot, Status};
use super::slots::Slots;
use super::throttle::Throttle;
use crate::domain::subscriber::Subscriber;
use crate::endpoint::srx::Members;
use crate::endpoint::state::{BOTH, EndpointId, EndpointState};
use crate::error::Error;
use crate::op::loan::Loans;
use crate::provider::{Endpoint, EndpointOf, Provider, Wait};
use crate::sync::group::GroupLock;
use crate::trigger::{Job, Trigger, Triggers};

/// An object's way to its worker.
pub(super) type WorkerLock<P> = GroupLock<Worker<P>>;

/// Makes one worker of two. The caller must hold neither's lock.
pub(super) fn merge<P: Provider>(one: &WorkerLock<P>, other: &WorkerLock<P>) {
    one.merge(other, |into, from| {
        into.slots.absorb(&mut from.slots);
        into.triggers.absorb(&mut from.triggers);
    });
}

pub(super) struct Worker<P: Provider> {
    pub(super) slots: Slots<Slot<P>>,
    pub(super) scheduler: Arc<Scheduler<Self>>,
    pub(super) triggers: Triggers,
    pub(super) backoff: Backoff,
    pub(super) throttle: Throttle,
    /// The awake endpoints of other workers that the last sweep found no one else polling.
    pub(super) adopted: Vec<Weak<Task<Self>>>,
    pub(super) adopted_polls: usize,
    /// Counts the reads that found entries in their queue.
    pub(super) nonempty_reads: usize,
}

impl<P: Provider> Worker<P> {
    pub(super) fn new(scheduler: Arc<Scheduler<Self>>) -> WorkerLock<P> {
        let (slots, triggers, adopted, adopted_polls, nonempty_reads) = Default::default();
        let (backoff, throttle) = (Backoff::new(), Throttle::new());
        GroupLock::new(Self {
            slots,
            scheduler,
            triggers,
            backoff,
            throttle,
            adopted,
            adopted_polls,
            nonempty_reads,
        })
    }

    /// An open endpoint, for a call that does not reach the provider's data path.
    pub(super) fn slot(&mut self, id: EndpointId) -> &mut Slot<P> {
        self.slots.get(id).expect("an open endpoint is in its worker")
    }

    /// An open endpoint, for any call. Such a call undoes the arming of a parked one, so it wakes.
    #[inline]
    pub(super) fn unpark(&mut self, id: EndpointId) -> &mut Slot<P> {
        if let Status::Parked(key) = self.slot(id).status {
            self.scheduler.unpark(key);
            self.slots.set_awake(id, true);
            self.slot(id).set_status(Status::Awake(key));
        }
        self.slot(id)
    }

    /// Has polls skip an endpoint until it has an event. Returns false if it has work to do instead.
    /// Unless this succeeds, the endpoint is left awake.
    pub(super) fn park(&mut self, id: EndpointId) -> io::Result<bool> {
        let Some(slot) = self.slots.get(id) else { return Ok(true) };
        let (Status::Awake(key) | Status::Parked(key)) = slot.status else { return Ok(true) };
        let parked = match slot.endpoint.provider.arm() {
            Wait::Busy => Ok(false),
            Wait::Sleep(limit) => {
                let timer = limit.and_then(|limit| Instant::now().checked_add(limit));
                self.scheduler.park(key, slot.endpoint.provider.wait_on(), timer).map(|()| true)
            }
        };
        if let Ok(true) = parked {
            slot.set_status(Status::Parked(key));
            self.slots.set_awake(id, false);
        } else {
            self.unpark(id).endpoint.used = true;
        }
        parked
    }

    /// Has an endpoint make progress from now on, or takes note that it has enabled another side.
    pub(super) fn enable(&mut self, task: &Arc<Task<Self>>) {
        let status = match self.unpark(task.id).status {
            Status::Disabled => Status::Awake(self.scheduler.add(task.clone())),
            status => status,
        };
        self.slots.set_awake(task.id, true);
        self.slot(task.id).set_status(status);
        self.slot(task.id).join_srx();
    }

    /// Takes an endpoint out, for its domain to close.
    pub(super) fn remove(&mut self, id: EndpointId) -> (EndpointOf<P>, [Loans; 2]) {
        self.triggers.drop_transfers(id, BOTH);
        let mut slot = self.slots.remove(id).expect("an open endpoint is in its worker");
        if let Status::Awake(key) | Status::Parked(key) = slot.status {
            self.scheduler.remove(key, slot.endpoint.provider.wait_on());
        }
        slot.leave_srx();
        slot.endpoint.end_leases();
        self.triggers.changed.append(&mut slot.endpoint.bindings.counters.changed);
        self.fire();
        slot.into_provider()
    }

    /// Queues work for `trigger`, and starts it if that is due already.
    pub(super) fn schedule(&mut self, trigger: Trigger, job: Job) {
        self.triggers.push(trigger, job);
        self.fire();
    }

    /// Notes the watched counters that an endpoint has changed, for [`fire`](Self::fire).
    pub(super) fn collect_counters(&mut self, id: EndpointId) {
        if let Some(slot) = self.slots.get(id) {
            self.triggers.changed.append(&mut slot.endpoint.bindings.counters.changed);
        }
    }

    /// Starts all work that is due, and all that this makes due. Tells whether there was any.
    #[inline(never)]
    pub(super) fn fire(&mut self) -> bool {
        let mut fired = false;
        while let Some(job) = self.triggers.pop_due() {
            fired = true;
            match job {
                Job::Transfer(id, mut transfer) => {
                    let (slot, info) = (self.unpark(id), transfer.failure_info());
                    if let Err(error) = slot.start(transfer) {
                        info.fail(&mut slot.endpoint.split().1, error);
                    }
                    self.collect_counters(id);
                }
                Job::Count(counter, change) => {
                    counter.successes.change(change);
                    self.triggers.changed.push(counter);
                }
            }
        }
        fired
    }

    /// Fails the transfers among `jobs`, which will never start.
    pub(super) fn abandon(&mut self, jobs: Vec<Job>, error: &Error) {
        for job in jobs {
            if let Job::Transfer(id, mut transfer) = job {
                transfer.failure_info().fail(&mut self.slot(id).endpoint.split().1, error.clone());
                self.collect_counters(id);
            }
        }
        self.fire();
    }

    /// Counts a read that found something or nothing. Tells whether the thread should now yield.
    #[inline(always)]
    pub(super) fn should_yield(&mut self, found_nothing: bool) -> bool {
        self.backoff.polled(found_nothing) && self.check_backoff()
    }

    #[inline(never)]
    fn check_backoff(&mut self) -> bool {
        let used = self.slots.awake().fold(false, |any, slot| slot.take_used() | any);
        self.backoff.check(used)
    }
}

impl<P: Provider> Members<P> for Worker<P> {
    fn member(&mut self, id: EndpointId) -> &mut EndpointState<P> {
        &mut self.unpark(id).endpoint
    }
}

/// The endpoint may have closed since the table listed its subscribers.
impl<P: Provider> Subscriber for Task<Worker<P>> {
    fn forget_addresses(&self, indices: &[usize]) {
        self.worker.with(|worker| {
            let Some(Slot { endpoint, .. }) = worker.slots.get(self.id) else { return };
            if indices.iter().fold(false, |any, &index| endpoint.forget_address(index) | any) {
                worker.unpark(self.id);
            }
        });
    }

    fn review_exports(&self) {
        self.worker.with(|worker| {
            if worker.slots.contains(self.id) {
                let (provider, mut done) = worker.unpark(self.id).endpoint.split();
                provider.review_exports(&mut done);
            }
        });
    }

    fn forget_region(&self, key: u64) {
        self.worker.with(|worker| {
            if let Some(slot) = worker.slots.get(self.id) {
                slot.endpoint.bindings.regions.forget(key);
            }
        });
    }

    fn end_lease(&self, id: NonZeroU64) {
        self.worker.with(|worker| {
            if worker.slots.get(self.id).is_some() {
                worker.unpark(self.id).endpoint.end_lease(id);
                worker.collect_counters(self.id);
                worker.fire();
            }
        });
    }
}
