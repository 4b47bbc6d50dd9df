//! Address vectors. Both kinds are a table, so an `fi_addr_t` is always an index.

pub(crate) mod shared;

use std::cell::{Cell, OnceCell};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;
use std::net::SocketAddr;

use hashbrown::{DefaultHashBuilder, HashMap, HashTable};
use weft_sys::*;

use self::shared::SharedTable;
use crate::error::{ensure, error};
use crate::{Error, Peer, Result};

#[derive(Debug, Default)]
pub(crate) struct AddressVector {
    table: Vec<Option<SocketAddr>>,
    /// Indices that were removed. The manual has the lowest reused first.
    vacant: BinaryHeap<Reverse<u32>>,
    /// The indices in use, by the hash of their address.
    reverse: HashTable<u32>,
    hasher: DefaultHashBuilder,
    /// What stands in for the table, which is then empty. Only a miss looks here.
    substitute: Option<Substitute>,
    /// The top bits of an `fi_addr_t`, which name a receive context.
    context_bits: u32,
    /// What completions call each index, where the program has said.
    user_ids: HashMap<fi_addr_t, fi_addr_t>,
    /// `FI_AV_USER_ID`: an index without a user ID has no name.
    pub(crate) by_user_id: bool,
}

#[derive(Debug)]
enum Substitute {
    Shared(Box<SharedTable>),
    Connection(Box<Connection>),
}

/// The one peer of a connected endpoint, which every `fi_addr_t` names.
#[derive(Debug, Default)]
pub(crate) struct Connection {
    pub(crate) peer: OnceCell<SocketAddr>,
    pub(crate) ended: Cell<bool>,
}

/// What tells endpoints apart: a provider may report a source without its scope, or as mapped IPv4.
fn identity(address: &SocketAddr) -> (std::net::IpAddr, u16) {
    (address.ip().to_canonical(), address.port())
}

impl AddressVector {
    pub(crate) fn new(context_bits: u32, by_user_id: bool, shared: Option<SharedTable>) -> Self {
        let substitute = shared.map(|table| Substitute::Shared(table.into()));
        Self { substitute, context_bits, by_user_id, ..Self::default() }
    }

    pub(crate) fn for_connection() -> Self {
        Self { substitute: Some(Substitute::Connection(Box::default())), ..Self::default() }
    }

    pub(crate) fn connection(&self) -> Option<&Connection> {
        match &self.substitute {
            Some(Substitute::Connection(connection)) => Some(connection),
            _ => None,
        }
    }

    pub(crate) fn insert(&mut self, address: SocketAddr) -> Result<fi_addr_t> {
        let reachable = address.port() != 0 && !address.ip().is_unspecified();
        ensure!(reachable, INVAL, "{address} is not the address of an endpoint");
        if let Some(Substitute::Shared(shared)) = &self.substitute {
            return shared.insert(address);
        }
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
        let peer = self.peer(index)?;
        let (index, hash) = (peer.index as u64, self.hasher.hash_one(identity(peer.address)));
        self.user_ids.remove(&index);
        if let Some(Substitute::Shared(shared)) = &mut self.substitute {
            return shared.remove(index as usize);
        }
        if let Ok(entry) = self.reverse.find_entry(hash, |&other| u64::from(other) == index) {
            self.vacant.push(Reverse(entry.remove().0));
        }
        self.table[index as usize] = None;
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn peer(&self, index: fi_addr_t) -> Result<Peer<'_>> {
        match self.table.get(index as usize) {
            Some(Some(address)) => Ok(Peer { index: index as usize, address, context: 0 }),
            _ => match self.locate(index) {
                Some((address, index, context)) => Ok(Peer { index, address, context }),
                None => Err(self.unknown(index)),
            },
        }
    }

    /// The address, index and receive context of a name that is not in the table as it stands.
    #[cold]
    #[inline(never)]
    fn locate(&self, name: fi_addr_t) -> Option<(&SocketAddr, usize, usize)> {
        let context = name.checked_shr(64 - self.context_bits).unwrap_or(0) as usize;
        let index = (name & u64::MAX >> self.context_bits) as usize;
        match &self.substitute {
            None => Some((self.table.get(index)?.as_ref()?, index, context)),
            Some(Substitute::Shared(shared)) => Some((shared.get(index)?, index, context)),
            Some(Substitute::Connection(it)) => {
                Some((it.peer.get().filter(|_| !it.ended.get())?, 0, 0))
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn unknown(&self, name: fi_addr_t) -> Error {
        match self.connection() {
            Some(_) => error!(NOTCONN, "the endpoint is not connected"),
            None => error!(INVAL, "fi_addr_t {name:#x} is not in the address vector"),
        }
    }

    pub(crate) fn set_user_id(&mut self, index: fi_addr_t, id: fi_addr_t) -> Result<()> {
        self.user_ids.insert(self.peer(index)?.index as u64, id);
        Ok(())
    }

    /// What completions call `address`, if it has been inserted.
    pub(crate) fn name(&self, address: SocketAddr) -> Option<fi_addr_t> {
        let index = match &self.substitute {
            Some(Substitute::Shared(shared)) => shared.find(address)?,
            _ => self.find(address)?,
        };
        let unnamed = if self.by_user_id { FI_ADDR_NOTAVAIL } else { index };
        Some(self.user_ids.get(&index).copied().unwrap_or(unnamed))
    }

    /// The lowest index of `address`.
    #[inline(never)]
    fn find(&self, address: SocketAddr) -> Option<fi_addr_t> {
        let wanted = identity(&address);
        let same =
            |&index: &u32| self.table[index as usize].is_some_and(|a| identity(&a) == wanted);
        let candidates = self.reverse.iter_hash(self.hasher.hash_one(wanted));
        candidates.copied().filter(same).min().map(u64::from)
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
        assert_eq!(av.find(address(42)), Some(42));
        av.remove(42).unwrap();
        assert_eq!(av.find(address(42)), None);
        for index in [42, 100, FI_ADDR_UNSPEC] {
            assert_eq!(av.peer(index).unwrap_err().errno(), Errno::INVAL);
            assert_eq!(av.remove(index).unwrap_err().errno(), Errno::INVAL);
        }
    }

    #[test]
    fn a_duplicate_outlives_its_twin() {
        let mut av = filled(1);
        assert_eq!(av.insert(address(0)), Ok(1));
        assert_eq!(av.find(address(0)), Some(0));
        av.remove(0).unwrap();
        assert_eq!(av.find(address(0)), Some(1));
    }

    #[test]
    fn a_mapped_address_is_found_by_its_ipv4_form() {
        let mut av = filled(0);
        av.insert("[::ffff:10.0.0.1]:7".parse().unwrap()).unwrap();
        assert_eq!(av.find(address(0)), Some(0));
    }

    #[test]
    fn the_top_bits_name_a_receive_context() {
        let mut av = AddressVector::new(4, false, None);
        av.insert(address(0)).unwrap();
        assert_eq!(av.peer(3 << 60), Ok(Peer { index: 0, address: &address(0), context: 3 }));
        assert!(av.peer(1 << 59).is_err() && filled(1).peer(3 << 60).is_err());
    }

    #[test]
    fn a_user_id_goes_with_its_address() {
        let mut av = filled(1);
        av.set_user_id(0, 77).unwrap();
        assert_eq!([0, 1].map(|n| av.name(address(n))), [Some(77), None]);
        av.remove(0).unwrap();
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
            let table = av.table.capacity() * size_of::<Option<SocketAddr>>();
            assert!(table + av.reverse.allocation_size() <= 64 * count, "at {count}");
        }
    }
}
