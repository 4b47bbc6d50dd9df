//! Progress: a worker polls its awake endpoints, and now and then sweeps its domain.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::scheduler::Scheduler;
use super::slot::Status;
use super::state::Worker;
use crate::endpoint::state::EndpointId;
use crate::provider::Provider;

/// How long an endpoint is quiet before it is parked. Waking it costs some microseconds.
pub(super) const QUIET: Duration = Duration::from_millis(3);

/// Polls a worker, and tells whether there was any work.
#[inline(never)]
pub(super) fn poll<P: Provider>(worker: &mut Worker<P>) -> bool {
    poll_inline(worker)
}

/// The same, inlined into the fast path of `fi_cq_read`.
#[inline(always)]
pub(super) fn poll_inline<P: Provider>(worker: &mut Worker<P>) -> bool {
    // The usual MPI rank: the domain has one endpoint, so there is nothing to sweep.
    if worker.scheduler.enabled() != 1 {
        return poll_many(worker);
    }
    let Some(slot) = worker.slots.only_awake() else { return poll_many(worker) };
    let worked = slot.progress();
    if slot.endpoint.bindings.counters.changed.is_empty() {
        return worked;
    }
    let id = slot.id;
    worker.collect_counters(id);
    worker.fire() | worked
}

#[inline(never)]
fn poll_many<P: Provider>(worker: &mut Worker<P>) -> bool {
    let mut worked = false;
    for slot in worker.slots.awake() {
        worked |= slot.progress();
        let changed = &mut slot.endpoint.bindings.counters.changed;
        if !changed.is_empty() {
            worker.triggers.changed.append(changed);
        }
    }
    if !worker.triggers.changed.is_empty() {
        worked |= worker.fire();
    }
    let helped = match worker.throttle.poll(worked) {
        Some(now) => sweep_from(worker, now, QUIET),
        None => !worked && poll_adopted(worker),
    };
    if helped {
        worker.backoff.reset();
    }
    worked | helped
}

/// A sweep is too rare for an endpoint that is busy and has no thread of its own, such as the target
/// endpoint of OpenSHMEM. So each poll that finds nothing to do polls one of those.
fn poll_adopted<P: Provider>(worker: &mut Worker<P>) -> bool {
    let Some(next) = worker.adopted_polls.checked_rem(worker.adopted.len()) else { return false };
    worker.adopted_polls = worker.adopted_polls.wrapping_add(1);
    let task = worker.adopted[next].upgrade().filter(|task| task.worker.was_last_taken_here());
    let Some(task) = task else { return false };
    let poll = |other: &mut Worker<P>| is_awake(other, task.id) && poll_endpoint(other, task.id);
    task.worker.try_with(poll).unwrap_or(false)
}

/// Sweeps the domain of a worker whose lock is held. Other workers' endpoints are parked if they
/// have been quiet for `park_after`.
#[inline(never)]
pub(super) fn sweep_from<P: Provider>(
    worker: &mut Worker<P>,
    now: Instant,
    park_after: Duration,
) -> bool {
    let mut worked = false;
    worker.adopted.clear();
    for task in worker.scheduler.due(now) {
        if worker.slots.contains(task.id) {
            // Polling one endpoint costs less than watching for its events would.
            let park_after = if worker.slots.awake().len() == 1 { Duration::MAX } else { QUIET };
            worked |= visit(worker, task.id, now, park_after);
            continue;
        }
        let outcome =
            task.worker.try_with(|it| (visit(it, task.id, now, park_after), is_awake(it, task.id)));
        let Some((any, awake)) = outcome else { continue };
        worked |= any;
        worker.adopted.extend(awake.then(|| Arc::downgrade(&task)));
    }
    worker.throttle.swept(now, Instant::now());
    worked
}

/// Sweeps a domain for a thread that has no worker there.
pub(super) fn sweep<P: Provider>(scheduler: &Scheduler<Worker<P>>, park_after: Duration) -> bool {
    let now = Instant::now();
    let visits = scheduler.due(now).into_iter();
    let visits = visits.map(|task| task.worker.try_with(|it| visit(it, task.id, now, park_after)));
    visits.fold(false, |any, worked| any | (worked == Some(true)))
}

/// Polls an endpoint, and then leaves it awake or parked. Tells whether it had work, or still has.
pub(super) fn visit<P: Provider>(
    worker: &mut Worker<P>,
    id: EndpointId,
    now: Instant,
    park_after: Duration,
) -> bool {
    let was_awake = is_awake(worker, id);
    if poll_endpoint(worker, id) {
        worker.unpark(id);
        return true;
    }
    if was_awake && worker.slot(id).quiet_for(now) < park_after {
        return false;
    }
    worker.park(id).map(|parked| !parked).unwrap_or_else(|error| {
        tracing::debug!("a quiet endpoint must be polled, since it cannot be watched: {error}");
        false
    })
}

/// The endpoint may have closed since the scheduler listed it.
fn poll_endpoint<P: Provider>(worker: &mut Worker<P>, id: EndpointId) -> bool {
    let Some(slot) = worker.slots.get(id) else { return false };
    let worked = slot.progress();
    worker.collect_counters(id);
    worker.fire() | worked
}

fn is_awake<P: Provider>(worker: &mut Worker<P>, id: EndpointId) -> bool {
    worker.slots.get(id).is_some_and(|slot| matches!(slot.status, Status::Awake(_)))
}
