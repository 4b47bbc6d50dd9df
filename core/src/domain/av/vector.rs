//! An address vector, which any thread may change while others transfer.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use weft_sys::*;

use super::table::Table;
use crate::domain::subscriber::{Subscriber, Subscribers};
use crate::error::{Error, Result, error};
use crate::sync::lock;

#[derive(Debug)]
pub(crate) struct AddressVector {
    /// How many of the top bits of an `fi_addr_t` name a receive context.
    context_bits: u32,
    /// Rises with every change, from 1. A cached [name](Self::name) holds while it is the same.
    generation: AtomicU64,
    inner: Mutex<Inner>,
}

#[derive(Debug)]
struct Inner {
    table: Table,
    subscribers: Subscribers,
}

#[cold]
fn unknown(name: fi_addr_t) -> Error {
    error!(INVAL, "fi_addr_t {name:#x} is not in the address vector")
}

impl AddressVector {
    pub(crate) fn new(context_bits: u32, table: Table) -> Self {
        let inner = Mutex::new(Inner { table, subscribers: Subscribers::default() });
        Self { context_bits, generation: 1.into(), inner }
    }

    /// The index and the receive context that `name` stands for.
    pub(super) fn split(&self, name: fi_addr_t) -> (usize, usize) {
        let context = name.checked_shr(64 - self.context_bits).unwrap_or(0);
        ((name & u64::MAX >> self.context_bits) as usize, context as usize)
    }

    /// Adds to the table. Endpoints cache only what they have found, so none needs to hear of it.
    pub(crate) fn extend<R>(&self, work: impl FnOnce(&mut Table) -> R) -> R {
        let table = &mut lock(&self.inner).table;
        self.generation.fetch_add(1, Relaxed);
        work(table)
    }

    pub(crate) fn set_user_id(&self, name: fi_addr_t, id: fi_addr_t) -> Result<()> {
        let (index, _) = self.split(name);
        self.extend(|table| {
            table.get(index).ok_or_else(|| unknown(name)).map(|_| table.set_user_id(index, id))
        })
    }

    pub(crate) fn lookup(&self, name: fi_addr_t) -> Result<SocketAddr> {
        lock(&self.inner).table.get(self.split(name).0).ok_or_else(|| unknown(name))
    }

    /// Looks up an address for `subscriber` to cache, and whether it is behind a firewall.
    pub(super) fn subscribe(
        &self,
        name: fi_addr_t,
        subscriber: &Arc<dyn Subscriber>,
    ) -> Result<(SocketAddr, bool)> {
        let (mut inner, (index, _)) = (lock(&self.inner), self.split(name));
        inner.subscribers.add(subscriber);
        let address = inner.table.get(index).ok_or_else(|| unknown(name))?;
        Ok((address, inner.table.firewalled.contains(&index)))
    }

    pub(super) fn unsubscribe(&self, subscriber: &Arc<dyn Subscriber>) {
        lock(&self.inner).subscribers.remove(subscriber);
    }

    /// Removes addresses. If any is unknown, none is removed.
    pub(crate) fn remove(&self, names: &[fi_addr_t]) -> Result<()> {
        let mut inner = lock(&self.inner);
        let find = |&name| {
            let (index, _) = self.split(name);
            inner.table.get(index).map(|_| index).ok_or_else(|| unknown(name))
        };
        let mut indices = names.iter().map(find).collect::<Result<Vec<_>>>()?;
        indices.sort_unstable();
        indices.dedup();
        self.generation.fetch_add(1, Relaxed);
        let removed = indices.iter().try_for_each(|&index| inner.table.remove(index));
        let subscribers = inner.subscribers.to_vec();
        drop(inner);

        subscribers.iter().for_each(|subscriber| subscriber.forget_addresses(&indices));
        // Only now, or another thread could insert at an index that a cache still has.
        let table = &mut lock(&self.inner).table;
        removed.map(|()| indices.into_iter().for_each(|index| table.release(index)))
    }

    /// What completions call `address`, if it has been inserted. The answer is left in `cache`.
    pub(crate) fn name(&self, address: SocketAddr, cache: &mut [u64; 2]) -> Option<fi_addr_t> {
        let table = &lock(&self.inner).table;
        let name = table.name(address);
        // Another process may insert it in a named one, unknown to the generation.
        if name.is_some() || !table.is_named() {
            *cache = [self.generation.load(Relaxed), name.unwrap_or(FI_ADDR_NOTAVAIL)];
        }
        name
    }

    /// The name in `cache` if it still holds, which is `FI_ADDR_NOTAVAIL` if there was none.
    #[inline(always)]
    pub(crate) fn cached_name(&self, &[generation, name]: &[u64; 2]) -> Option<fi_addr_t> {
        (generation == self.generation.load(Relaxed)).then_some(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Errno;

    fn address(port: u16) -> SocketAddr {
        ([10, 0, 0, 1], port).into()
    }

    fn with_one(context_bits: u32) -> Arc<AddressVector> {
        let av = AddressVector::new(context_bits, Table::default());
        av.extend(|table| table.insert(address(1))).unwrap();
        av.into()
    }

    #[test]
    fn the_top_bits_name_a_receive_context() {
        let av = with_one(4);
        assert_eq!((av.split(3 << 60), av.lookup(3 << 60)), ((0, 3), Ok(address(1))));
        assert!(av.lookup(1 << 59).is_err() && with_one(0).lookup(3 << 60).is_err());
    }

    #[test]
    fn an_unknown_name_spares_the_others() {
        let av = with_one(0);
        for name in [1, FI_ADDR_UNSPEC] {
            assert_eq!(av.remove(&[0, name]).unwrap_err().errno(), Errno::INVAL);
        }
        av.remove(&[0, 0]).unwrap();
        assert_eq!(av.lookup(0).unwrap_err().errno(), Errno::INVAL);
        assert_eq!([2, 3].map(|port| av.extend(|it| it.insert(address(port)))), [Ok(0), Ok(1)]);
    }

    #[test]
    fn a_cached_name_lasts_until_a_change() {
        let (av, mut cache) = (with_one(0), [0; 2]);
        assert_eq!(av.cached_name(&cache), None);
        assert_eq!((av.name(address(1), &mut cache), av.cached_name(&cache)), (Some(0), Some(0)));
        av.set_user_id(0, 77).unwrap();
        assert_eq!((av.cached_name(&cache), av.name(address(1), &mut cache)), (None, Some(77)));
        av.remove(&[0]).unwrap();
        assert_eq!((av.cached_name(&cache), av.name(address(1), &mut cache)), (None, None));
    }

    #[test]
    fn an_index_is_not_reused_while_a_cache_has_it() {
        /// Inserts at the worst moment, as another thread might.
        struct Inserter(Arc<AddressVector>);

        impl Subscriber for Inserter {
            fn forget_addresses(&self, _: &[usize]) {
                self.0.extend(|table| table.insert(address(2))).unwrap();
            }

            fn forget_region(&self, _: u64) {}

            fn end_lease(&self, _: std::num::NonZeroU64) {}

            fn review_exports(&self) {}
        }

        let av = with_one(0);
        let subscriber: Arc<dyn Subscriber> = Arc::new(Inserter(av.clone()));
        av.subscribe(0, &subscriber).unwrap();
        av.remove(&[0]).unwrap();
        av.unsubscribe(&subscriber);
        assert_eq!([0, 1].map(|name| av.lookup(name).ok()), [None, Some(address(2))]);
    }
}
