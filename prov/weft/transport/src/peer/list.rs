//! The peer list: an epaddr context for each peer, under one lock.
//!
//! The lock is taken when a peer comes or goes, never for a message. Each method is one critical
//! section, so nothing can be found in one step and freed in another.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::link::api::{End, Incarnation};
use crate::sync::{AtomicBool, Mutex};
use crate::table::Key;
use crate::{Address, Error};

#[cfg(not(test))]
pub(super) type Hasher = hashbrown::DefaultHashBuilder;

/// Peers are visited in the same order whenever a simulated schedule is replayed.
#[cfg(test)]
pub(super) type Hasher = std::hash::BuildHasherDefault<std::hash::DefaultHasher>;

/// What a context knows of one peer.
#[derive(Debug, Default)]
pub(crate) struct EpAddrContext {
    /// The first carries our messages. There are two if both sides connected at once.
    pub(crate) connections: Vec<Key>,
    /// Whether the connection that ended last did so with a disconnect message.
    notified: bool,
    /// The error for the receives directed at this peer, unless it left in good order.
    pub(crate) loss: Option<Error>,
    /// Why a connect failed.
    pub(crate) unreached: Option<Error>,
    disconnect_pending: bool,
}

/// A context's peers: all that it has sent to or heard from, and that have not left.
///
/// A clone is the same list, and any thread may use it. It is empty once the context has closed.
#[derive(Clone, Debug, Default)]
pub struct PeerList(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    locked: Mutex<Locked>,
    /// Spares the owner the lock while no disconnect is pending.
    any_pending: AtomicBool,
}

#[derive(Debug, Default)]
struct Locked {
    peers: HashMap<Address, EpAddrContext, Hasher>,
    /// The peers whose disconnect is pending. One that has left meanwhile is skipped.
    pending: Vec<Address>,
}

impl PeerList {
    /// The addresses of the peers, in no order.
    pub fn addresses(&self) -> Vec<Address> {
        self.0.locked.lock().peers.keys().copied().collect()
    }

    /// Whether `peer` is in the list.
    pub fn contains(&self, peer: Address) -> bool {
        self.0.locked.lock().peers.contains_key(&peer)
    }

    /// Queues a disconnect of `peer`, for the context's owner to run in the course of its progress.
    /// To the peer it is as if the context had closed. Returns whether the peer was in the list.
    pub fn disconnect(&self, peer: Address) -> bool {
        let Locked { peers, pending } = &mut *self.0.locked.lock();
        let Some(context) = peers.get_mut(&peer) else { return false };
        if !mem::replace(&mut context.disconnect_pending, true) {
            pending.push(peer);
        }
        self.0.any_pending.store(true, Ordering::Relaxed);
        true
    }

    /// Adds a connection, and `peer` itself if it is new. A primary one goes ahead of the others.
    pub(crate) fn register(&self, peer: Address, connection: Key, primary: bool) {
        let peers = &mut self.0.locked.lock().peers;
        let connections = &mut peers.entry(peer).or_default().connections;
        connections.insert(if primary { 0 } else { connections.len() }, connection);
    }

    /// Makes one of the connections of `peer` the one that carries our messages.
    pub(crate) fn promote(&self, peer: Address, connection: Key) {
        if let Some(context) = self.0.locked.lock().peers.get_mut(&peer) {
            context.connections.sort_by_key(|&key| key != connection);
        }
    }

    pub(crate) fn connections(&self, peer: Address) -> Vec<Key> {
        self.0
            .locked
            .lock()
            .peers
            .get(&peer)
            .map_or_else(Vec::new, |context| context.connections.clone())
    }

    /// The connection that carries our messages to `peer`.
    pub(crate) fn primary(&self, peer: Address) -> Option<Key> {
        self.0.locked.lock().peers.get(&peer)?.connections.first().copied()
    }

    /// Removes a connection that has ended. Returns the one that now carries our messages.
    pub(crate) fn unlink(
        &self,
        peer: Address,
        connection: Key,
        incarnation: Option<Incarnation>,
        end: End,
    ) -> Option<Key> {
        let peers = &mut self.0.locked.lock().peers;
        let context = peers.get_mut(&peer)?;
        context.connections.retain(|&key| key != connection);
        match end {
            End::Disconnected => (context.notified, context.loss) = (true, None),
            // A peer that closed could not send its disconnect message on a channel it never accepted.
            End::Lost(_) if context.notified && incarnation.is_none() => {}
            End::Lost(error) => (context.notified, context.loss) = (false, Some(error)),
            End::Violation(_) => context.loss = Some(Error::Protocol),
            End::Unreached(error) => context.unreached = Some(error),
            End::Evicted => {}
        }
        context.connections.first().copied()
    }

    /// Frees `peer` if it has no connection left. Short of close, this is the only way out.
    pub(crate) fn remove_if_unconnected(&self, peer: Address) -> Option<EpAddrContext> {
        match self.0.locked.lock().peers.entry(peer) {
            Entry::Occupied(entry) if entry.get().connections.is_empty() => Some(entry.remove()),
            _ => None,
        }
    }

    pub(crate) fn any_disconnect_pending(&self) -> bool {
        self.0.any_pending.load(Ordering::Relaxed)
    }

    /// The connections of each peer whose disconnect is pending.
    pub(crate) fn take_pending_disconnects(&self) -> Vec<Vec<Key>> {
        if !self.any_disconnect_pending() {
            return Vec::new();
        }
        let Locked { peers, pending } = &mut *self.0.locked.lock();
        self.0.any_pending.store(false, Ordering::Relaxed);
        let connections = |peer| {
            let context = peers.get_mut(&peer)?;
            mem::take(&mut context.disconnect_pending).then(|| context.connections.clone())
        };
        pending.drain(..).filter_map(connections).collect()
    }

    /// Moves the whole list out, for close to work on unlocked.
    pub(crate) fn take_all(&self) -> impl Iterator<Item = EpAddrContext> + use<> {
        mem::take(&mut self.0.locked.lock().peers).into_values()
    }
}
