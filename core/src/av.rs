//! Address vectors. Both kinds are a table, so an `fi_addr_t` is always an index.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;
use std::net::SocketAddr;

use hashbrown::{DefaultHashBuilder, HashTable};
use weft_sys::*;

use crate::error::{ensure, error};
use crate::{Peer, Result};

#[derive(Debug, Default)]
pub(crate) struct AddressVector {
    table: Vec<Option<SocketAddr>>,
    /// Indices that were removed. The manual has the lowest reused first.
    vacant: BinaryHeap<Reverse<u32>>,
    /// The indices in use, by the hash of their address.
    reverse: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

/// What tells endpoints apart: a provider may report a source without its scope, or as mapped IPv4.
fn identity(address: &SocketAddr) -> (std::net::IpAddr, u16) {
    (address.ip().to_canonical(), address.port())
}

impl AddressVector {
    pub(crate) fn insert(&mut self, address: SocketAddr) -> Result<fi_addr_t> {
        let reachable = address.port() != 0 && !address.ip().is_unspecified();
        ensure!(reachable, INVAL, "{address} is not the address of an endpoint");
        let index = match self.vacant.pop() {
            Some(Reverse(index)) => index,
            None => self.grow()?,
        };
        let Self { table, reverse, hasher, .. } = self;
        table[index as usize] = Some(address);
        let hash = |&index: &u32| {
            table[index as usize].map_or(0, |address| hasher.hash_one(identity(&address)))
        };
        reverse.insert_unique(hash(&index), index, hash);
        Ok(index.into())
    }

    fn grow(&mut self) -> Result<u32> {
        let len = self.table.len();
        let index = u32::try_from(len).map_err(|_| error!(NOMEM, "the address vector is full"))?;
        if len == self.table.capacity() {
            // Doubling would take an address past its budget of 64 bytes.
            self.table.reserve_exact(len / 2 + 4);
        }
        self.table.push(None);
        Ok(index)
    }

    pub(crate) fn remove(&mut self, index: fi_addr_t) -> Result<()> {
        let hash = self.hasher.hash_one(identity(self.peer(index)?.address));
        if let Ok(entry) = self.reverse.find_entry(hash, |&other| u64::from(other) == index) {
            self.vacant.push(Reverse(entry.remove().0));
        }
        self.table[index as usize] = None;
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn peer(&self, index: fi_addr_t) -> Result<Peer<'_>> {
        match self.table.get(index as usize) {
            Some(Some(address)) => Ok(Peer { index: index as usize, address }),
            _ => Err(error!(INVAL, "fi_addr_t {index:#x} is not in the address vector")),
        }
    }

    /// What completions call `address`, if it has been inserted.
    pub(crate) fn name(&self, address: SocketAddr) -> Option<fi_addr_t> {
        Some(self.find(address)).filter(|&index| index != FI_ADDR_NOTAVAIL)
    }

    /// The lowest index of `address`, or `FI_ADDR_NOTAVAIL`.
    #[inline(never)]
    pub(crate) fn find(&self, address: SocketAddr) -> fi_addr_t {
        let wanted = identity(&address);
        let same =
            |&index: &u32| self.table[index as usize].is_some_and(|a| identity(&a) == wanted);
        let candidates = self.reverse.iter_hash(self.hasher.hash_one(wanted));
        candidates.copied().filter(same).min().map_or(FI_ADDR_NOTAVAIL, u64::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Errno;

    fn address(n: u32) -> SocketAddr {
        (std::net::Ipv4Addr::from(0x0a00_0001 + n), 7).into()
    }

    fn filled(count: u32) -> AddressVector {
        let mut av = AddressVector::default();
        for n in 0..count {
            assert_eq!(av.insert(address(n)), Ok(n.into()));
        }
        av
    }

    #[test]
    fn the_lowest_vacant_index_is_reused() {
        let mut av = filled(5);
        av.remove(3).unwrap();
        av.remove(1).unwrap();
        assert_eq!([10, 11, 12].map(|n| av.insert(address(n)).unwrap()), [1, 3, 5]);
        assert_eq!(av.peer(3).unwrap().address, &address(11));
    }

    #[test]
    fn a_removed_address_is_unknown_both_ways() {
        let mut av = filled(100);
        assert_eq!(av.find(address(42)), 42);
        av.remove(42).unwrap();
        assert_eq!(av.find(address(42)), FI_ADDR_NOTAVAIL);
        for index in [42, 100, FI_ADDR_UNSPEC] {
            assert_eq!(av.peer(index).unwrap_err().errno(), Errno::INVAL);
            assert_eq!(av.remove(index).unwrap_err().errno(), Errno::INVAL);
        }
    }

    #[test]
    fn a_duplicate_outlives_its_twin() {
        let mut av = filled(1);
        assert_eq!(av.insert(address(0)), Ok(1));
        assert_eq!(av.find(address(0)), 0);
        av.remove(0).unwrap();
        assert_eq!(av.find(address(0)), 1);
    }

    #[test]
    fn a_mapped_address_is_found_by_its_ipv4_form() {
        let mut av = filled(0);
        av.insert("[::ffff:10.0.0.1]:7".parse().unwrap()).unwrap();
        assert_eq!(av.find(address(0)), 0);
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
            let table = av.table.capacity() * size_of::<Option<SocketAddr>>();
            assert!(table + av.reverse.allocation_size() <= 64 * count, "at {count}");
        }
    }
}
