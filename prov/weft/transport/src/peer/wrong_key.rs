//! Addresses that have shown another job key. No message can come from such a peer, so a receive
//! that is directed at it must fail.
//!
//! A refused handshake proves nothing, since a stranger can write any address in it, and a peer may
//! restart with the right key. So while a receive waits for such an address, the context connects
//! to it, and the receive fails only if that does.

use std::time::{Duration, Instant};

use hashbrown::HashSet;

use super::connect::Connector;
use super::table::Connections;
use crate::link::api::{Channel, Link};
use crate::matching::Matcher;
use crate::{Address, Completions, Error, Queue, RecvBuffer, SendBuffer};

/// How often the posted receives are searched for these addresses.
const INTERVAL: Duration = Duration::from_millis(100);

/// Strangers must not be able to fill memory.
const MAX_ADDRESSES: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct WrongKeys {
    addresses: HashSet<Address>,
    next_check: Option<Instant>,
}

impl WrongKeys {
    pub(super) fn add(&mut self, address: Address) {
        if self.addresses.len() < MAX_ADDRESSES {
            self.addresses.insert(address);
        }
    }

    /// Call this when `address` has proved the right key.
    pub(super) fn clear(&mut self, address: Address) {
        self.addresses.remove(&address);
    }

    /// The error for the receives directed at `peer`, which a connect failed to reach by `cause`.
    pub(super) fn verdict(&mut self, peer: Address, cause: Error) -> Option<Error> {
        if cause == Error::OtherKey {
            self.add(peer);
        }
        self.addresses.contains(&peer).then_some(Error::OtherKey)
    }

    /// The addresses that receives are directed at.
    fn awaited<R: RecvBuffer>(&self, matcher: &Matcher<R>) -> HashSet<Address> {
        if self.addresses.is_empty() {
            return HashSet::new();
        }
        let receives =
            [Queue::Tagged, Queue::Untagged].into_iter().flat_map(|it| matcher.receives(it));
        receives.filter_map(|(it, _)| it.source).filter(|it| self.addresses.contains(it)).collect()
    }

    /// The longest sleep that does not delay a check.
    pub(crate) fn timeout<R: RecvBuffer>(&self, matcher: &Matcher<R>) -> Option<Duration> {
        (!self.awaited(matcher).is_empty()).then_some(INTERVAL)
    }
}

/// Connects to the addresses that receives wait for, if it is time.
pub(crate) fn check<L: Link, S: SendBuffer, R: RecvBuffer>(
    connector: &mut Connector,
    connections: &mut Connections<L, S, R>,
    matcher: &mut Matcher<R>,
    now: Instant,
    cq: &mut impl Completions<S, R>,
) {
    let suspects = &mut connector.wrong_keys;
    if suspects.addresses.is_empty() || suspects.next_check.is_some_and(|next| now < next) {
        return;
    }
    suspects.next_check = Some(now + INTERVAL);
    for (peer, connection) in connections.iter() {
        if connection.io.channel.incarnation().is_some() {
            suspects.clear(peer);
        }
    }
    for peer in suspects.awaited(matcher) {
        connector.unreported.remove(&peer);
        if connector.connect(connections, peer).is_err() {
            while let Some(buffer) = matcher.remove_directed(peer) {
                cq.received(buffer, Err(Error::OtherKey));
            }
        }
    }
}
