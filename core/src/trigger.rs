//! Work that waits for a counter: triggered operations, and the domain's deferred work queue.
//!
//! A counter that work waits for is [watched](Counter::watch), and reports its next change. So work
//! that is not due costs a poll nothing, and every step here is logarithmic in the work that waits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::counter::{Change, Counter};
use crate::endpoint::call::When;
use crate::endpoint::state::EndpointId;
use crate::endpoint::transfer::Transfer;

/// When work is to start.
#[derive(Debug)]
pub(crate) struct Trigger {
    pub(crate) counter: Arc<Counter>,
    pub(crate) threshold: u64,
    pub(crate) deferred: Option<Deferred>,
}

/// A request of the domain's work queue. Errors count towards its threshold too.
#[derive(Debug)]
pub(crate) struct Deferred {
    /// Its address, by which it is cancelled.
    pub(crate) request: usize,
    /// Its completion counter.
    pub(crate) counter: Option<Arc<Counter>>,
}

pub(crate) fn when(trigger: &Option<Trigger>) -> When {
    match trigger {
        None => When::Now,
        Some(Trigger { deferred: None, .. }) => When::Triggered,
        Some(_) => When::Deferred,
    }
}

#[derive(Debug)]
pub(crate) enum Job {
    Transfer(EndpointId, Transfer),
    /// `FI_OP_CNTR_SET` and `FI_OP_CNTR_ADD`.
    Count(Arc<Counter>, Change),
}

/// The work of one counter sorts together, and in the order in which it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// Its address. A counter's work is removed when it closes.
    counter: usize,
    deferred: bool,
    threshold: u64,
    serial: u64,
}

impl Key {
    const MIN: Self = Self { counter: 0, deferred: false, threshold: 0, serial: 0 };
    const MAX: Self = Self { counter: !0, deferred: true, threshold: !0, serial: !0 };

    fn first(counter: &Counter, deferred: bool) -> Self {
        Self { counter: std::ptr::from_ref(counter).addr(), deferred, ..Self::MIN }
    }

    fn last(counter: &Counter, deferred: bool) -> Self {
        Self { threshold: !0, serial: !0, ..Self::first(counter, deferred) }
    }
}

/// What else work is found by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Name {
    /// A transfer's endpoint and context.
    Context(EndpointId, usize),
    Request(usize),
}

/// A worker's waiting work.
#[derive(Debug, Default)]
pub(crate) struct Triggers {
    work: BTreeMap<Key, (Job, [Option<Name>; 2])>,
    names: BTreeSet<(Name, Key)>,
    /// The counters that may have reached a threshold.
    pub(crate) changed: Vec<Arc<Counter>>,
    serial: u64,
}

impl Triggers {
    pub(crate) fn absorb(&mut self, other: &mut Self) {
        let Self { work, names, changed, serial } = std::mem::take(other);
        self.work.extend(work);
        self.names.extend(names);
        self.changed.extend(changed);
        self.serial = self.serial.max(serial);
    }

    pub(crate) fn push(&mut self, trigger: Trigger, mut job: Job) {
        let Trigger { counter, threshold, deferred } = trigger;
        self.serial += 1;
        let key =
            Key { threshold, serial: self.serial, ..Key::first(&counter, deferred.is_some()) };
        let context = match &mut job {
            Job::Transfer(id, transfer) => {
                Some(Name::Context(*id, transfer.failure_info().context))
            }
            Job::Count(..) => None,
        };
        let names = [context, deferred.map(|it| Name::Request(it.request))];
        self.names.extend(names.into_iter().flatten().map(|name| (name, key)));
        self.work.insert(key, (job, names));
        self.changed.push(counter);
    }

    /// Takes the next job whose threshold a changed counter has reached.
    pub(crate) fn pop_due(&mut self) -> Option<Job> {
        while let Some(counter) = self.changed.last() {
            let next = [false, true].map(|deferred| {
                let keys = Key::first(counter, deferred)..=Key::last(counter, deferred);
                self.work.range(keys).next().map(|(&key, _)| key)
            });
            let count =
                |key: &Key| if key.deferred { counter.total() } else { counter.successes.get() };
            if let Some(key) = next.into_iter().flatten().find(|key| key.threshold <= count(key)) {
                return self.remove(key);
            }
            if next.iter().any(Option::is_some) {
                counter.watch();
            }
            self.changed.pop();
        }
        None
    }

    fn remove(&mut self, key: Key) -> Option<Job> {
        let (job, names) = self.work.remove(&key)?;
        names.into_iter().flatten().for_each(|name| _ = self.names.remove(&(name, key)));
        Some(job)
    }

    fn remove_all(&mut self, keys: Vec<Key>) -> Vec<Job> {
        keys.into_iter().filter_map(|key| self.remove(key)).collect()
    }

    fn named(&self, first: Name, last: Name) -> impl Iterator<Item = Key> {
        self.names.range((first, Key::MIN)..=(last, Key::MAX)).map(|&(_, key)| key)
    }

    fn keys(&self, first: Key, last: Key) -> Vec<Key> {
        self.work.range(first..=last).map(|(&key, _)| key).collect()
    }

    /// Removes all the work that waits for `counter`.
    pub(crate) fn take_counter(&mut self, counter: &Counter) -> Vec<Job> {
        self.remove_all(self.keys(Key::first(counter, false), Key::last(counter, true)))
    }

    /// Removes an endpoint's triggered operations that have `context`.
    pub(crate) fn take_context(&mut self, id: EndpointId, context: usize) -> Vec<Job> {
        let name = Name::Context(id, context);
        self.remove_all(self.named(name, name).filter(|key| !key.deferred).collect())
    }

    /// Drops the transfers of these sides of an endpoint.
    pub(crate) fn drop_transfers(&mut self, id: EndpointId, sides: u64) {
        let of_sides =
            |key: &Key| matches!(&self.work[key].0, Job::Transfer(_, it) if it.side() & sides != 0);
        let keys = self.named(Name::Context(id, 0), Name::Context(id, !0)).filter(of_sides);
        self.remove_all(keys.collect());
    }

    /// `FI_CANCEL_WORK`. Tells whether the request was queued.
    pub(crate) fn cancel_deferred(&mut self, request: usize) -> bool {
        let name = Name::Request(request);
        !self.remove_all(self.named(name, name).collect()).is_empty()
    }

    /// `FI_FLUSH_WORK`, for one triggering counter or for all.
    pub(crate) fn flush_deferred(&mut self, counter: Option<&Counter>) {
        self.remove_all(match counter {
            Some(counter) => self.keys(Key::first(counter, true), Key::last(counter, true)),
            None => self.named(Name::Request(0), Name::Request(!0)).collect(),
        });
    }
}
