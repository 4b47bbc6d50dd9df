//! An endpoint's copy of the address vector entries that it uses.

use std::net::SocketAddr;
use std::sync::Arc;

use hashbrown::HashMap;
use weft_limits::memory;
use weft_sys::*;

use super::vector::AddressVector;
use crate::domain::subscriber::Subscriber;
use crate::error::Result;
use crate::op::message::Peer;

/// A [`Peer`] that borrows nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Resolved {
    pub(crate) index: usize,
    pub(crate) address: SocketAddr,
    pub(crate) context: usize,
    /// `FI_FIREWALL_ADDR`: it must not be connected to.
    pub(crate) firewalled: bool,
}

impl Resolved {
    pub(crate) fn peer(&self) -> Peer<'_> {
        Peer { index: self.index, address: &self.address, context: self.context }
    }
}

#[derive(Debug)]
pub(crate) struct AddressCache {
    addresses: Vec<Option<SocketAddr>>,
    /// Those behind a firewall are kept apart, so that the fast path misses and each use is checked.
    firewalled: HashMap<usize, SocketAddr>,
    subscriber: Arc<dyn Subscriber>,
    /// The address vector, once it has been asked for anything.
    subscribed: Option<Arc<AddressVector>>,
}

impl AddressCache {
    pub(crate) fn new(subscriber: Arc<dyn Subscriber>) -> Self {
        Self { addresses: Vec::new(), firewalled: HashMap::new(), subscriber, subscribed: None }
    }

    /// The fast path. A name with a receive context in its top bits is past the end, and misses.
    #[inline(always)]
    pub(crate) fn get(&self, name: fi_addr_t) -> Option<Peer<'_>> {
        let index = name as usize;
        Some(Peer { index, address: self.addresses.get(index)?.as_ref()?, context: 0 })
    }

    pub(crate) fn resolve(&mut self, av: &Arc<AddressVector>, name: fi_addr_t) -> Result<Resolved> {
        let (index, context) = av.split(name);
        if let Some(&Some(address)) = self.addresses.get(index) {
            return Ok(Resolved { index, address, context, firewalled: false });
        }
        if let Some(&address) = self.firewalled.get(&index) {
            return Ok(Resolved { index, address, context, firewalled: true });
        }
        let (address, firewalled) =
            self.subscribed.get_or_insert_with(|| av.clone()).subscribe(name, &self.subscriber)?;
        if firewalled {
            self.firewalled.insert(index, address);
        } else {
            if let Some(more) = (index + 1).checked_sub(self.addresses.len()) {
                memory::grow(|| self.addresses.try_reserve(more))?;
                self.addresses.resize(index + 1, None);
            }
            self.addresses[index] = Some(address);
        }
        Ok(Resolved { index, address, context, firewalled })
    }

    /// Drops an entry, and tells whether it had it.
    pub(crate) fn forget(&mut self, index: usize) -> bool {
        let open = self.addresses.get_mut(index).and_then(Option::take);
        open.or_else(|| self.firewalled.remove(&index)).is_some()
    }
}

impl Drop for AddressCache {
    fn drop(&mut self) {
        if let Some(av) = &self.subscribed {
            av.unsubscribe(&self.subscriber);
        }
    }
}
