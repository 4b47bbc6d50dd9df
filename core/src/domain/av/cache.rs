//! An endpoint's copy of the address vector entries that it uses.

use std::net::SocketAddr;
use std::sync::Arc;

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
}

impl Resolved {
    pub(crate) fn peer(&self) -> Peer<'_> {
        Peer { index: self.index, address: &self.address, context: self.context }
    }
}

#[derive(Debug)]
pub(crate) struct AddressCache {
    addresses: Vec<Option<SocketAddr>>,
    subscriber: Arc<dyn Subscriber>,
    /// The address vector, once it has been asked for anything.
    subscribed: Option<Arc<AddressVector>>,
}

impl AddressCache {
    pub(crate) fn new(subscriber: Arc<dyn Subscriber>) -> Self {
        Self { addresses: Vec::new(), subscriber, subscribed: None }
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
            return Ok(Resolved { index, address, context });
        }
        let address =
            self.subscribed.get_or_insert_with(|| av.clone()).subscribe(name, &self.subscriber)?;
        self.addresses.resize(self.addresses.len().max(index + 1), None);
        self.addresses[index] = Some(address);
        Ok(Resolved { index, address, context })
    }

    /// Drops an entry, and tells whether it had it.
    pub(crate) fn forget(&mut self, index: usize) -> bool {
        self.addresses.get_mut(index).and_then(Option::take).is_some()
    }
}

impl Drop for AddressCache {
    fn drop(&mut self) {
        if let Some(av) = &self.subscribed {
            av.unsubscribe(&self.subscriber);
        }
    }
}
