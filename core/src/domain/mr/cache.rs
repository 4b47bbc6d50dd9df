//! The regions that peers have reached through one endpoint.

use std::num::NonZeroU64;
use std::sync::Arc;

use hashbrown::HashMap;
use slab::Slab;

use super::lease::Lease;
use super::region::Region;
use super::table::Regions;
use crate::domain::subscriber::Subscriber;
use crate::hmem::table::Hmem;
use crate::op::rma::Target;
use crate::sync::lock;

/// A provider names a region by a handle: its slot here, under a serial number. So a handle that
/// outlives its region does not reach the next one in that slot.
#[derive(Debug)]
pub(crate) struct RegionCache {
    handles: HashMap<u64, u64>,
    slots: Slab<(u64, Arc<Region>)>,
    serial: u32,
    leases: HashMap<NonZeroU64, Lease>,
    /// The endpoint's authorization key, which all its peers have proved to know.
    pub(crate) auth_key: Option<Vec<u8>>,
    table: Arc<Regions>,
    subscriber: Arc<dyn Subscriber>,
}

fn slot(handle: u64) -> usize {
    handle as u32 as usize
}

impl RegionCache {
    pub(crate) fn new(table: Arc<Regions>, subscriber: Arc<dyn Subscriber>) -> Self {
        let (handles, slots, serial, leases, auth_key) = Default::default();
        if table.devices.get().is_some() {
            lock(&table.exporters).add(&subscriber);
        }
        Self { handles, slots, serial, leases, auth_key, table, subscriber }
    }

    pub(crate) fn hmem(&self) -> Option<Hmem> {
        self.table.hmem()
    }

    /// The handle of the region that allows this access, or the reason why none does.
    pub(crate) fn check(
        &mut self,
        at: Target,
        len: usize,
        rights: u64,
    ) -> Result<u64, &'static str> {
        let handle = self.handle(at.key)?;
        self.slots[slot(handle)].1.check(at.offset, len, rights).map(|()| handle)
    }

    #[inline]
    pub(crate) fn handle(&mut self, key: u64) -> Result<u64, &'static str> {
        let known = self.handles.get(&key).copied();
        known.map_or_else(|| self.fetch(key), Ok)
    }

    pub(crate) fn lease(&mut self, id: NonZeroU64) -> Option<Lease> {
        if !self.leases.contains_key(&id) {
            self.leases.insert(id, self.table.leases.subscribe(id, &self.subscriber)?);
        }
        self.leases.get(&id).cloned()
    }

    pub(crate) fn leased(&self) -> Vec<NonZeroU64> {
        self.leases.keys().copied().collect()
    }

    pub(crate) fn end_lease(&mut self, id: NonZeroU64) {
        self.leases.remove(&id);
        self.table.leases.unsubscribe(id, &self.subscriber);
    }

    #[cold]
    fn fetch(&mut self, key: u64) -> Result<u64, &'static str> {
        let region = self.table.subscribe(key, &self.subscriber).ok_or("no region has that key")?;
        if region.auth_key.is_some() && region.auth_key != self.auth_key {
            self.table.unsubscribe(key, &self.subscriber);
            return Err("the region has another auth_key than the endpoint");
        }
        self.serial = self.serial.wrapping_add(1);
        let handle = u64::from(self.serial) << 32 | self.slots.vacant_key() as u64;
        self.slots.insert((handle, region));
        self.handles.insert(key, handle);
        Ok(handle)
    }

    /// The region of `handle`, unless it has closed.
    pub(crate) fn get(&mut self, handle: u64) -> Option<&mut Arc<Region>> {
        self.slots.get_mut(slot(handle)).filter(|it| it.0 == handle).map(|it| &mut it.1)
    }

    /// Changes one element atomically, as [`Region::update`] does.
    pub(crate) fn update(
        &self,
        handle: u64,
        offset: u64,
        old: &mut [u8],
        change: impl Fn(&mut [u8]),
    ) -> Option<()> {
        let (_, region) = self.slots.get(slot(handle)).filter(|it| it.0 == handle)?;
        region.update(offset, old, &self.table.wide_atomics, change)
    }

    pub(crate) fn forget(&mut self, key: u64) {
        if let Some(handle) = self.handles.remove(&key) {
            self.slots.remove(slot(handle));
        }
    }
}

impl Drop for RegionCache {
    fn drop(&mut self) {
        lock(&self.table.exporters).remove(&self.subscriber);
        self.handles.keys().for_each(|&key| self.table.unsubscribe(key, &self.subscriber));
        self.leases.keys().for_each(|&id| self.table.leases.unsubscribe(id, &self.subscriber));
    }
}
