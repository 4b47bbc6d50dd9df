//! A domain's regions, by key. Any thread may open and close one while others serve peers.

use std::sync::{Arc, Mutex, OnceLock};

use hashbrown::HashMap;
use rustix::rand::{GetRandomFlags, getrandom};
use weft_limits::memory;
use weft_sys::*;

use super::lease::Leases;
use super::region::Region;
use crate::domain::subscriber::{Subscriber, Subscribers};
use crate::error::{Result, ensure};
use crate::hmem::table::{Devices, Hmem};
use crate::sync::lock;

#[derive(Debug, Default)]
pub(crate) struct Regions {
    entries: Mutex<HashMap<u64, Entry>>,
    pub(crate) leases: Leases,
    /// Serialises the atomic operations that the processor has no instruction for.
    pub(super) wide_atomics: Mutex<()>,
    /// Set if the domain has `FI_HMEM`, before it has any endpoint.
    pub(crate) devices: OnceLock<Arc<Devices>>,
    /// The endpoints of such a domain.
    pub(super) exporters: Mutex<Subscribers>,
}

#[derive(Debug)]
struct Entry {
    /// `None` while it closes.
    region: Option<Arc<Region>>,
    subscribers: Subscribers,
}

fn random_key() -> Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty()).map_err(std::io::Error::from)?;
    Ok(u64::from_ne_bytes(bytes))
}

impl Regions {
    /// Opens `region` under `key`, or under a random one. A peer that knows a key can reach the
    /// memory, so those that we choose must not be predictable.
    pub(crate) fn insert(&self, region: Region, key: Option<u64>) -> Result<u64> {
        let key = key.map_or_else(random_key, Ok)?;
        let mut entries = lock(&self.entries);
        let free = key != FI_KEY_NOTAVAIL && !entries.contains_key(&key);
        ensure!(free, NOKEY, "key {key:#x} is not available");
        memory::grow(|| entries.try_reserve(1))?;
        let entry = Entry { region: Some(region.into()), subscribers: Subscribers::default() };
        entries.insert(key, entry);
        Ok(key)
    }

    pub(crate) fn get(&self, key: u64) -> Option<Arc<Region>> {
        lock(&self.entries).get(&key)?.region.clone()
    }

    /// Closes a region. Once this returns, no endpoint reads or writes its memory.
    pub(crate) fn remove(&self, key: u64) {
        let subscribers = lock(&self.entries).get_mut(&key).map(|entry| {
            entry.region = None;
            entry.subscribers.to_vec()
        });
        subscribers.iter().flatten().for_each(|subscriber| subscriber.forget_region(key));
        // Only now, or another thread could register under a key that a cache still has.
        lock(&self.entries).remove(&key);
    }

    pub(crate) fn hmem(&self) -> Option<Hmem> {
        self.devices.get().cloned().map(Hmem::new)
    }

    /// Closes the descriptor of a region in device memory, and has peers told to unmap that.
    pub(crate) fn remove_device(&self, desc: usize) {
        if self.devices.get().is_some_and(|devices| devices.remove(desc)) {
            let exporters = lock(&self.exporters).to_vec();
            exporters.iter().for_each(|endpoint| endpoint.review_exports());
        }
    }

    /// Looks up a region for `subscriber` to cache.
    pub(super) fn subscribe(
        &self,
        key: u64,
        subscriber: &Arc<dyn Subscriber>,
    ) -> Option<Arc<Region>> {
        let mut entries = lock(&self.entries);
        let Entry { region, subscribers } = entries.get_mut(&key)?;
        region.clone().inspect(|_| subscribers.add(subscriber))
    }

    pub(super) fn unsubscribe(&self, key: u64, subscriber: &Arc<dyn Subscriber>) {
        if let Some(entry) = lock(&self.entries).get_mut(&key) {
            entry.subscribers.remove(subscriber);
        }
    }
}
