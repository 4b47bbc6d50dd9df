//! The operations whose buffers the context holds, and all else that it calls back for.

use std::sync::{Arc, mpsc};
use std::task::Waker;

use super::buffer::{Buffer, Incoming, Outgoing, Salvaged};
use super::departure::Departure;
use super::error::Error;
use super::region::Regions;
use super::slots::{Key, Slots};
use crate::{Address, Completions, Envelope, Memory};

/// How a transfer ended, and the bytes of one that was incoming.
pub(super) type Ended = (Result<(), Error>, Vec<u8>);

/// What runs the program's code, and so has to wait until the endpoint's lock is released.
#[derive(Default)]
pub(super) struct Deferred {
    pub(super) wakers: Vec<Waker>,
    pub(super) buffers: Vec<Arc<dyn Buffer>>,
}

pub(super) struct Transfers {
    /// Each with its peer.
    pub(super) slots: Slots<Address, Ended>,
    pub(super) regions: Regions,
    pub(super) deferred: Deferred,
    /// These are acted on only once the messages that came before them are matched.
    pub(super) departures: Vec<Departure>,
    salvage: (mpsc::Sender<Salvaged>, mpsc::Receiver<Salvaged>),
}

impl Transfers {
    pub(super) fn new() -> Self {
        let (regions, deferred, departures) = Default::default();
        Self { slots: Slots::new(), regions, deferred, departures, salvage: mpsc::channel() }
    }

    pub(super) fn outgoing(&mut self, peer: Address, bytes: Arc<dyn Buffer>) -> Outgoing {
        Outgoing { key: self.slots.insert(peer), bytes }
    }

    /// With `lent`, the bytes are the program's, and come back even if the endpoint closes.
    pub(super) fn incoming(&mut self, peer: Address, bytes: Vec<u8>, lent: bool) -> Incoming {
        Incoming {
            key: self.slots.insert(peer),
            bytes,
            salvage: lent.then(|| self.salvage.0.clone()),
        }
    }

    fn end(&mut self, key: Key, result: Result<(), crate::Error>, bytes: Vec<u8>) {
        let peer = *self.slots.wanted(key).expect("a transfer keeps its slot until it ends");
        let result = result.map_err(|cause| Error::at(peer, cause));
        self.slots.complete(key, (result, bytes), &mut self.deferred.wakers);
    }

    /// Fails the transfers that the context dropped as it closed.
    pub(super) fn closed(&mut self) {
        let wakers = &mut self.deferred.wakers;
        for (key, bytes) in self.salvage.1.try_iter() {
            self.slots.complete(key, (Err(Error::Closed), bytes), wakers);
        }
        for key in self.slots.pending().map(|(key, _)| key).collect::<Vec<_>>() {
            self.slots.complete(key, (Err(Error::Closed), Vec::new()), wakers);
        }
    }
}

impl Completions<Outgoing, Incoming> for Transfers {
    fn sent(&mut self, Outgoing { key, bytes }: Outgoing, result: Result<(), crate::Error>) {
        self.end(key, result, Vec::new());
        // A future lets go of the bytes only after it has left its slot, under the lock.
        if self.slots.is_vacant(key) {
            self.deferred.buffers.push(bytes);
        }
    }

    fn received(&mut self, buffer: Incoming, result: Result<&Envelope, crate::Error>) {
        self.fetched(buffer, result.map(drop));
    }

    fn fetched(&mut self, buffer: Incoming, result: Result<(), crate::Error>) {
        self.end(buffer.key, result, buffer.into_bytes());
    }

    fn departed(&mut self, peer: Address, cause: Option<crate::Error>) {
        self.departures.push(Departure { peer, cause });
    }

    fn restarted(&mut self, peer: Address) {
        self.departed(peer, Some(crate::Error::Reset));
    }

    fn memory(&mut self) -> &mut dyn Memory {
        &mut self.regions
    }
}
