//! An endpoint, as the program's threads reach it.
//!
//! A send or a receive first tries the fast path: the lock is biased to this thread, and a pointer
//! leads straight to the endpoint. If that declines, the call starts again through the worker.

#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::ptr::NonNull;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use weft_sys::*;

use super::counter::{Condition, CounterHandle};
use super::cq::CqHandle;
use super::domain::Workers;
use super::progress;
use super::scheduler::{Heartbeat, Task};
use super::slot::Slot;
use super::srx::SrxHandle;
use super::state::{Worker, WorkerLock, merge};
use crate::endpoint::call::{Call, When};
use crate::endpoint::rma::{self, RmaArgs};
use crate::endpoint::segments::Segment;
use crate::endpoint::state::{BOTH, EndpointId, EndpointState};
use crate::endpoint::transfer::Transfer;
use crate::endpoint::{recv, send};
use crate::error::{Errno, Result, cold, ensure};
use crate::op::cm::CmStep;
use crate::op::loan::Loans;
use crate::op::message::{Filter, Header};
use crate::provider::{Domain, Endpoint, EndpointConfig, EndpointOf, Provider};
use crate::trigger::{self, Job};

pub(crate) struct EndpointHandle<P: Provider> {
    lock: WorkerLock<P>,
    /// Valid until [`close`](Self::close).
    slot: NonNull<Slot<P>>,
    task: Arc<Task<Worker<P>>>,
    /// Once it has closed, the operations that its provider may have kept.
    kept: OnceLock<[Loans; 2]>,
}

impl<P: Provider> Clone for EndpointHandle<P> {
    fn clone(&self) -> Self {
        Self {
            lock: self.lock.clone(),
            slot: self.slot,
            task: self.task.clone(),
            kept: OnceLock::new(),
        }
    }
}

impl<P: Provider> EndpointHandle<P> {
    pub(crate) fn new(domain: &Workers<P>, provider: EndpointOf<P>, caps: u64) -> Self {
        let (id, lock, heartbeat) =
            (domain.new_id(), domain.new_worker(), Arc::<Heartbeat>::default());
        let task = Arc::new(Task { id, worker: lock.clone(), heartbeat: heartbeat.clone() });
        let endpoint = EndpointState::new(provider, caps, domain.regions.clone(), task.clone());
        let slot = Slot::new(id, endpoint, heartbeat);
        let slot = lock.with(|worker| worker.slots.insert(id, slot));
        if caps & FI_REMOTE_WRITE != 0 {
            domain.add_target(id, &lock);
        }
        Self { lock, slot, task, kept: OnceLock::new() }
    }

    /// Closes an endpoint, or all those of a scalable one. That may wait for the network, so it is
    /// done outside the workers, whose other endpoints go on meanwhile.
    ///
    /// # Safety
    ///
    /// Neither the handles nor their clones are used again, except for
    /// [`ensure_returned`](Self::ensure_returned).
    pub(crate) unsafe fn close(domain: &Workers<P>, handles: &[Self]) {
        let endpoints = Self::remove_all(domain, handles);
        domain.with_provider(|provider| provider.begin_close(endpoints))();
    }

    /// Out of line, since endpoints pass through its frame, and the close that follows needs the stack.
    #[inline(never)]
    fn remove_all(domain: &Workers<P>, handles: &[Self]) -> Vec<EndpointOf<P>> {
        let remove = |Self { lock, task, kept, .. }: &Self| {
            domain.remove_target(task.id);
            let (endpoint, loans) = lock.with(|worker| worker.remove(task.id));
            kept.get_or_init(|| loans);
            endpoint
        };
        handles.iter().map(remove).collect()
    }

    /// Fails while the provider has operations of a closed endpoint, or of the closed `side` of an
    /// open one.
    pub(crate) fn ensure_returned(&self, side: u64) -> Result<()> {
        let kept: usize = match self.kept.get() {
            Some(sides) => sides.iter().map(Loans::count).sum(),
            None => self.with(|endpoint| endpoint.bindings.side(side).loans.count()),
        };
        if kept > 0 {
            tracing::error!(
                "the provider has kept {kept} operations of an endpoint that is closing"
            );
        }
        ensure!(kept == 0, BUSY, "the buffers of its operations are still in use");
        Ok(())
    }

    #[inline(always)]
    fn fast<R>(&self, work: impl FnOnce(&mut EndpointState<P>) -> Option<R>) -> Option<R> {
        // SAFETY: only entry points call this, and no code under a worker's lock calls one. The
        // endpoint is open, so its slot is in the worker whose lock is then held. `work` cannot
        // reach the worker, so nothing else borrows the slot.
        unsafe {
            self.lock.as_owner(
                #[inline(always)]
                |_| work(&mut (*self.slot.as_ptr()).endpoint),
            )
        }
    }

    /// Works on its bindings and options.
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut EndpointState<P>) -> R) -> R {
        self.lock.with(|worker| work(&mut worker.slot(self.task.id).endpoint))
    }

    /// If this declines, the call goes to [`inject`](Self::inject).
    #[inline(always)]
    pub(crate) fn try_inject(&self, to: fi_addr_t, header: Header, payload: &[u8]) -> bool {
        let done = self.fast(
            #[inline(always)]
            |endpoint| send::try_inject(endpoint, to, header, payload).then_some(()),
        );
        done.is_some()
    }

    /// If this declines, the call goes to [`recv_plain`](Self::recv_plain).
    #[inline(always)]
    pub(crate) fn try_recv(&self, call: Call<'_>, filter: Filter<'_>) -> bool {
        let done = self.fast(
            #[inline(always)]
            |endpoint| recv::try_recv(endpoint, call, filter).then_some(()),
        );
        done.is_some()
    }

    #[inline(always)]
    pub(crate) fn inject(&self, to: fi_addr_t, header: Header, payload: &[u8]) -> Result<()> {
        let fast = self.fast(
            #[inline(always)]
            |endpoint| send::inject_plain(endpoint, to, header, payload),
        );
        match fast {
            Some(result) => result,
            None => cold(move || self.inject_slowly(to, header, payload)),
        }
    }

    #[inline(never)]
    fn inject_slowly(&self, to: fi_addr_t, header: Header, payload: &[u8]) -> Result<()> {
        self.lock
            .with(|it| send::inject(&mut it.unpark(self.task.id).endpoint, to, header, payload))
    }

    /// If this declines, the call goes to [`send`](Self::send).
    #[inline(always)]
    pub(crate) fn send_plain(&self, call: Call<'_>, header: Header) -> Option<Result<()>> {
        self.fast(
            #[inline(always)]
            |endpoint| send::send_plain(endpoint, call, header),
        )
    }

    /// If this declines, the call goes to [`recv`](Self::recv).
    #[inline(always)]
    pub(crate) fn recv_plain(&self, call: Call<'_>, filter: Filter<'_>) -> Option<Result<()>> {
        self.fast(
            #[inline(always)]
            |endpoint| recv::recv_plain(endpoint, call, filter),
        )
    }

    pub(crate) fn send(
        &self,
        call: Call<'_>,
        header: Header,
        after: Option<Condition<'_, P>>,
    ) -> Result<()> {
        self.submit(after, |endpoint, when| send::prepare(endpoint, call, header, when))
    }

    pub(crate) fn recv(
        &self,
        call: Call<'_>,
        filter: Filter<'static>,
        after: Option<Condition<'_, P>>,
    ) -> Result<()> {
        if after.is_none() && filter.tagged && call.flags & recv::PROBE != 0 {
            return self.lock.with(|worker| worker.unpark(self.task.id).probe(call, filter));
        }
        self.submit(after, |endpoint, when| recv::prepare(endpoint, call, filter, when))
    }

    #[inline(never)]
    pub(crate) fn rma(
        &self,
        call: Call<'_>,
        remote: RmaArgs<'_>,
        after: Option<Condition<'_, P>>,
    ) -> Result<()> {
        self.submit(after, |endpoint, when| rma::prepare(endpoint, call, remote, when))
    }

    /// The same for several remote segments, of which `remote` describes the sum.
    #[cold]
    pub(crate) fn rma_in_segments(
        &self,
        call: Call<'_>,
        remote: RmaArgs<'_>,
        segments: &[Segment],
        after: Option<Condition<'_, P>>,
    ) -> Result<()> {
        self.submit(after, |endpoint, when| {
            let whole = rma::prepare(endpoint, call, remote, when)?;
            Ok(whole.split(segments, &mut endpoint.bindings.pool))
        })
    }

    /// Starts the transfer that `prepare` makes, now or `after` a condition. The endpoint then
    /// shares that counter, and so its worker.
    #[inline(always)]
    fn submit(
        &self,
        after: Option<Condition<'_, P>>,
        prepare: impl FnOnce(&mut EndpointState<P>, When) -> Result<Transfer>,
    ) -> Result<()> {
        let trigger = after.map(|Condition { trigger, lock }| {
            merge(&self.lock, lock);
            trigger
        });
        if trigger.is_some() {
            weft_limits::memory::ensure()?;
        }
        self.lock.with(|worker| {
            let slot = worker.unpark(self.task.id);
            let mut transfer = prepare(&mut slot.endpoint, trigger::when(&trigger))?;
            let Some(trigger) = trigger else { return slot.start(transfer) };
            transfer.check_peer(&mut slot.endpoint)?;
            if let Some(deferred) = &trigger.deferred {
                transfer.defer(deferred.counter.clone(), &mut slot.endpoint);
            }
            worker.schedule(trigger, Job::Transfer(self.task.id, transfer));
            Ok(())
        })
    }

    /// Cancels the operation with `context`, if it still waits for its trigger or its match.
    pub(crate) fn cancel(&self, context: usize) {
        self.lock.with(|worker| {
            let triggered = worker.triggers.take_context(self.task.id, context);
            if !triggered.is_empty() {
                return worker.abandon(triggered, &Errno::CANCELED.into());
            }
            let (provider, mut done) = worker.unpark(self.task.id).endpoint.split();
            if let Some(op) = provider.cancel_context(context) {
                done.recv_failed(op, Errno::CANCELED.into());
            } else if done.bindings.tx.loans.count() > 0 {
                provider.cancel_send(context, &mut done);
            }
        });
    }

    pub(crate) fn bind_cq(&self, cq: &CqHandle<P>, flags: u64) -> Result<()> {
        merge(&self.lock, &cq.lock);
        // SAFETY: the queue and the endpoint are now of one worker, for good, and each uses its
        // references only under that worker's lock.
        self.bind(|slot| slot.endpoint.bind_cq(|| unsafe { cq.queue.share() }, flags))
    }

    pub(crate) fn bind_counter(&self, counter: &CounterHandle<P>, events: u64) -> Result<()> {
        merge(&self.lock, &counter.lock);
        self.bind(|slot| slot.endpoint.bindings.counters.bind(&counter.counter, events))
    }

    pub(crate) fn bind_srx(&self, srx: &SrxHandle<P>) -> Result<()> {
        merge(&self.lock, &srx.lock);
        self.bind(|slot| slot.bind_srx(&srx.srx))
    }

    /// The manual has bindings come before `fi_enable`, but stock providers take them later too, and
    /// OpenSHMEM relies on that. So what depends on them is worked out again.
    fn bind(&self, bind: impl FnOnce(&mut Slot<P>) -> Result<()>) -> Result<()> {
        self.lock.with(|worker| {
            let slot = worker.unpark(self.task.id);
            bind(slot)?;
            slot.set_status(slot.status);
            slot.join_srx();
            Ok(())
        })
    }

    /// Has it make progress from now on, if `enable` succeeds.
    pub(crate) fn start(
        &self,
        enable: impl FnOnce(&mut EndpointState<P>) -> Result<()>,
    ) -> Result<()> {
        self.lock.with(|worker| {
            enable(&mut worker.slot(self.task.id).endpoint)?;
            worker.enable(&self.task);
            // A program that opens many endpoints may never use them all.
            if worker.scheduler.enabled() > 1 {
                progress::visit(worker, self.task.id, Instant::now(), Duration::ZERO);
            }
            Ok(())
        })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.with(|endpoint| endpoint.provider.address())
    }

    /// Moves an endpoint that is not yet enabled to another address.
    pub(crate) fn rename(&self, domain: &Workers<P>, config: &EndpointConfig<'_>) -> Result<()> {
        self.with(|endpoint| endpoint.ensure_disabled(BOTH))?;
        if self.address() != config.address {
            let new = domain.with_provider(|provider| provider.endpoint(config))?;
            // Another thread may have enabled it meanwhile, and then the new one is closed instead.
            let (old, swapped) = self.with(|endpoint| match endpoint.ensure_disabled(BOTH) {
                Ok(()) => (std::mem::replace(&mut endpoint.provider, new), Ok(())),
                refusal => (new, refusal),
            });
            domain.with_provider(|provider| provider.close_endpoints(vec![old]));
            return swapped;
        }
        Ok(())
    }

    pub(crate) fn manage(&self, step: CmStep<'_>) -> Result<()> {
        self.lock.with(|worker| manage(worker, self.task.id, step))
    }

    pub(crate) fn downgrade(&self) -> WeakEndpoint<P> {
        WeakEndpoint(self.task.clone())
    }

    /// Closes one context of a scalable endpoint.
    pub(crate) fn close_side(&self, side: u64) {
        self.lock.with(|worker| {
            worker.triggers.drop_transfers(self.task.id, side);
            worker.unpark(self.task.id).endpoint.close_side(side);
        });
    }
}

/// A way to an endpoint that stays safe once it has closed.
pub(crate) struct WeakEndpoint<P: Provider>(Arc<Task<Worker<P>>>);

impl<P: Provider> WeakEndpoint<P> {
    /// `None` if it has closed.
    pub(crate) fn manage(&self, step: CmStep<'_>) -> Option<Result<()>> {
        let Task { id, worker, .. } = &*self.0;
        worker.with(|worker| worker.slots.contains(*id).then(|| manage(worker, *id, step)))
    }
}

impl<P: Provider> Clone for WeakEndpoint<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Provider> PartialEq for WeakEndpoint<P> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

fn manage<P: Provider>(worker: &mut Worker<P>, id: EndpointId, step: CmStep<'_>) -> Result<()> {
    if step == CmStep::Shutdown {
        worker.triggers.drop_transfers(id, BOTH);
    }
    let (provider, mut done) = worker.unpark(id).endpoint.split();
    let taken = provider.manage(step, &mut done);
    // Or a server would poll all the connections that it has made of late, for each one more. An
    // endpoint that cannot be parked stays awake.
    _ = worker.park(id);
    taken
}
