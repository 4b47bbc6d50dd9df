//! The endpoints that cache a table's entries, and must hear of removals.

use std::fmt;
use std::num::NonZeroU64;
use std::sync::Arc;

use hashbrown::HashMap;

/// All calls wait for the endpoint's lock, so the caller must hold no lock.
pub(crate) trait Subscriber: Send + Sync {
    fn forget_addresses(&self, indices: &[usize]);

    fn forget_region(&self, key: u64);

    fn end_lease(&self, id: NonZeroU64);

    fn review_exports(&self);
}

impl fmt::Debug for dyn Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Subscriber")
    }
}

#[derive(Debug, Default)]
pub(super) struct Subscribers(HashMap<usize, Arc<dyn Subscriber>>);

impl Subscribers {
    pub(super) fn add(&mut self, subscriber: &Arc<dyn Subscriber>) {
        self.0.entry(Arc::as_ptr(subscriber).addr()).or_insert_with(|| subscriber.clone());
    }

    pub(super) fn remove(&mut self, subscriber: &Arc<dyn Subscriber>) {
        self.0.remove(&Arc::as_ptr(subscriber).addr());
    }

    /// A copy of the list, to go through once the table's lock is released.
    pub(super) fn to_vec(&self) -> Vec<Arc<dyn Subscriber>> {
        self.0.values().cloned().collect()
    }
}
