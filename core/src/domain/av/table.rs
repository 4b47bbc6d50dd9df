//! The entries of an address vector, by index and by address.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;
use std::net::SocketAddr;

use hashbrown::{DefaultHashBuilder, HashMap, HashSet, HashTable};
use weft_limits::memory;
use weft_sys::*;

use super::named::NamedTable;
use crate::error::{Result, ensure, error};
use crate::op::message::identity;

#[derive(Debug, Default)]
pub(crate) struct Table {
    addresses: Vec<Option<SocketAddr>>,
    /// The indices that may be used again. The manual has the lowest go first.
    vacant: BinaryHeap<Reverse<u32>>,
    /// The indices in use, by the hash of their address.
    reverse: HashTable<u32>,
    hasher: DefaultHashBuilder,
    /// A named address vector keeps its addresses here instead.
    named: Option<NamedTable>,
    /// What completions call each index, where the program has said.
    user_ids: HashMap<usize, fi_addr_t>,
    /// `FI_AV_USER_ID`: an index without a user ID has no name.
    pub(crate) by_user_id: bool,
    /// The indices that were inserted with `FI_FIREWALL_ADDR`.
    pub(crate) firewalled: HashSet<usize>,
}

impl Table {
    pub(crate) fn new(by_user_id: bool, named: Option<NamedTable>) -> Self {
        Self { named, by_user_id, ..Self::default() }
    }

    /// Whether other processes can insert addresses.
    pub(super) fn is_named(&self) -> bool {
        self.named.is_some()
    }

    pub(crate) fn insert(&mut self, address: SocketAddr) -> Result<fi_addr_t> {
        let reachable = address.port() != 0 && !address.ip().is_unspecified();
        ensure!(reachable, INVAL, "{address} is not the address of an endpoint");
        if let Some(named) = &self.named {
            return named.insert(address);
        }
        let Self { addresses, vacant, reverse, hasher, .. } = self;
        let hash = |addresses: &[Option<SocketAddr>], &index: &u32| {
            addresses[index as usize].map_or(0, |address| hasher.hash_one(identity(&address)))
        };
        memory::grow(|| reverse.try_reserve(1, |index| hash(addresses, index)))?;
        let index = match vacant.pop() {
            Some(Reverse(index)) => index,
            None => Self::grow(addresses)?,
        };
        addresses[index as usize] = Some(address);
        let hash = |index: &u32| hash(addresses, index);
        reverse.insert_unique(hash(&index), index, hash);
        Ok(index.into())
    }

    fn grow(addresses: &mut Vec<Option<SocketAddr>>) -> Result<u32> {
        let len = addresses.len();
        let index = u32::try_from(len).map_err(|_| error!(NOMEM, "the address vector is full"))?;
        if len == addresses.capacity() {
            // Doubling would take an address past its budget of 64 bytes.
            memory::grow(|| addresses.try_reserve_exact(len / 2 + 4))?;
        }
        addresses.push(None);
        Ok(index)
    }

    pub(super) fn get(&self, index: usize) -> Option<SocketAddr> {
        match &self.named {
            Some(named) => named.get(index).copied(),
            None => *self.addresses.get(index)?,
        }
    }

    /// Removes an address. Its index is not used again until it is [released](Self::release).
    pub(super) fn remove(&mut self, index: usize) -> Result<()> {
        self.user_ids.remove(&index);
        self.firewalled.remove(&index);
        if let Some(named) = &mut self.named {
            return named.remove(index);
        }
        let hash = self.addresses[index].take().map(|it| self.hasher.hash_one(identity(&it)));
        let is_it = |&other: &u32| other as usize == index;
        if let Some(entry) = hash.and_then(|hash| self.reverse.find_entry(hash, is_it).ok()) {
            entry.remove();
        }
        Ok(())
    }

    pub(super) fn release(&mut self, index: usize) {
        if self.named.is_none() {
            self.vacant.push(Reverse(index as u32));
        }
    }

    pub(crate) fn set_user_id(&mut self, index: usize, id: fi_addr_t) {
        self.user_ids.insert(index, id);
    }

    /// What completions call `address`, if it has been inserted.
    pub(super) fn name(&self, address: SocketAddr) -> Option<fi_addr_t> {
        let index = match &self.named {
            Some(named) => named.find(address)?,
            None => self.find(address)?,
        };
        let unnamed = if self.by_user_id { FI_ADDR_NOTAVAIL } else { index };
        Some(self.user_ids.get(&(index as usize)).copied().unwrap_or(unnamed))
    }

    /// The lowest index of `address`.
    fn find(&self, address: SocketAddr) -> Option<fi_addr_t> {
        let wanted = identity(&address);
        let same =
            |&index: &u32| self.addresses[index as usize].is_some_and(|a| identity(&a) == wanted);
        let candidates = self.reverse.iter_hash(self.hasher.hash_one(wanted));
        candidates.copied().filter(same).min().map(u64::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Errno;

    fn address(n: u32) -> SocketAddr {
        (std::net::Ipv4Addr::from(0x0a00_0001 + n), 7).into()
    }

    fn filled(count: u32) -> Table {
        let mut av = Table::default();
        for n in 0..count {
            assert_eq!(av.insert(address(n)), Ok(n.into()));
        }
        av
    }

    fn remove(av: &mut Table, index: usize) {
        av.remove(index).unwrap();
        av.release(index);
    }

    #[test]
    fn the_lowest_vacant_index_is_reused() {
        let mut av = filled(5);
        remove(&mut av, 3);
        remove(&mut av, 1);
        assert_eq!([10, 11, 12].map(|n| av.insert(address(n)).unwrap()), [1, 3, 5]);
        assert_eq!(av.get(3), Some(address(11)));
    }

    #[test]
    fn a_removed_address_is_unknown_both_ways() {
        let mut av = filled(100);
        assert_eq!(av.find(address(42)), Some(42));
        av.remove(42).unwrap();
        assert_eq!(av.find(address(42)), None);
        assert_eq!([42, 100].map(|index| av.get(index)), [None; 2]);
    }

    #[test]
    fn a_duplicate_outlives_its_twin() {
        let mut av = filled(1);
        assert_eq!(av.insert(address(0)), Ok(1));
        assert_eq!(av.find(address(0)), Some(0));
        remove(&mut av, 0);
        assert_eq!(av.find(address(0)), Some(1));
    }

    #[test]
    fn a_mapped_address_is_found_by_its_ipv4_form() {
        let mut av = filled(0);
        av.insert("[::ffff:10.0.0.1]:7".parse().unwrap()).unwrap();
        assert_eq!(av.find(address(0)), Some(0));
    }

    #[test]
    fn a_user_id_goes_with_its_address() {
        let mut av = filled(1);
        av.set_user_id(0, 77);
        assert_eq!([0, 1].map(|n| av.name(address(n))), [Some(77), None]);
        remove(&mut av, 0);
        av.insert(address(1)).unwrap();
        assert_eq!(av.name(address(1)), Some(0));
    }

    #[test]
    fn a_wildcard_takes_no_index() {
        let mut av = filled(0);
        for wildcard in ["0.0.0.0:7", "10.0.0.1:0", "[::]:7"] {
            assert_eq!(av.insert(wildcard.parse().unwrap()).unwrap_err().errno(), Errno::INVAL);
        }
        assert_eq!(av.insert(address(0)), Ok(0));
    }

    #[test]
    fn an_address_costs_at_most_64_bytes() {
        let mut av = filled(100);
        for count in 101..50_000 {
            av.insert(address(count as u32)).unwrap();
            let table = av.addresses.capacity() * size_of::<Option<SocketAddr>>();
            assert!(table + av.reverse.allocation_size() <= 64 * count, "at {count}");
        }
    }
}
