//! A domain's regions, by key. Any thread may open and close one while others serve peers.

use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use weft_sys::*;

use super::region::Region;
use crate::domain::subscriber::{Subscriber, Subscribers};
use crate::error::{Result, ensure};
use crate::sync::lock;

#[derive(Debug, Default)]
pub(crate) struct Regions {
    inner: Mutex<Inner>,
    /// Serialises the atomic operations that the processor has no instruction for.
    pub(super) wide_atomics: Mutex<()>,
}

#[derive(Debug, Default)]
struct Inner {
    entries: HashMap<u64, Entry>,
    registered: u64,
}

#[derive(Debug)]
struct Entry {
    /// `None` while it closes.
    region: Option<Arc<Region>>,
    subscribers: Subscribers,
}

impl Regions {
    /// Opens `region` under `key`, or under a key that no region has had.
    pub(crate) fn insert(&self, region: Region, key: Option<u64>) -> Result<u64> {
        let mut inner = lock(&self.inner);
        let key = key.unwrap_or(inner.registered);
        let free = key != FI_KEY_NOTAVAIL && !inner.entries.contains_key(&key);
        ensure!(free, NOKEY, "key {key:#x} is not available");
        inner.registered += 1;
        let entry = Entry { region: Some(region.into()), subscribers: Subscribers::default() };
        inner.entries.insert(key, entry);
        Ok(key)
    }

    pub(crate) fn get(&self, key: u64) -> Option<Arc<Region>> {
        lock(&self.inner).entries.get(&key)?.region.clone()
    }

    /// Closes a region. Once this returns, no endpoint reads or writes its memory.
    pub(crate) fn remove(&self, key: u64) {
        let subscribers = lock(&self.inner).entries.get_mut(&key).map(|entry| {
            entry.region = None;
            entry.subscribers.to_vec()
        });
        subscribers.iter().flatten().for_each(|subscriber| subscriber.forget_region(key));
        // Only now, or another thread could register under a key that a cache still has.
        lock(&self.inner).entries.remove(&key);
    }

    /// Looks up a region for `subscriber` to cache.
    pub(super) fn subscribe(
        &self,
        key: u64,
        subscriber: &Arc<dyn Subscriber>,
    ) -> Option<Arc<Region>> {
        let mut inner = lock(&self.inner);
        let Entry { region, subscribers } = inner.entries.get_mut(&key)?;
        region.clone().inspect(|_| subscribers.add(subscriber))
    }

    pub(super) fn unsubscribe(&self, key: u64, subscriber: &Arc<dyn Subscriber>) {
        if let Some(entry) = lock(&self.inner).entries.get_mut(&key) {
            entry.subscribers.remove(subscriber);
        }
    }
}
