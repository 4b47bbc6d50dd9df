//! Addresses from which no message may ever come, so that a receive directed there must fail: those
//! that have shown another job key, and, where all peers are known to be up, those that a connect
//! did not reach.
//!
//! A refused handshake proves nothing, since a stranger can write any address in it, and a peer may
//! restart. So while a receive waits for such an address, the context connects to it, and the receive
//! fails only if that does.

use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};

use super::connect::Connector;
use super::table::Connections;
use crate::link::api::{Channel, Link};
use crate::matching::Matcher;
use crate::{Address, Completions, Config, Error, Queue, RecvBuffer, SendBuffer};

/// How often the posted receives are searched for these addresses.
const INTERVAL: Duration = Duration::from_millis(100);

/// Strangers must not be able to fill memory.
const MAX_ADDRESSES: usize = 1 << 16;

pub(crate) struct Unreachable {
    addresses: HashMap<Address, Error>,
    next_check: Option<Instant>,
    peers_are_up: bool,
}

impl Unreachable {
    pub(super) fn new(config: &Config) -> Self {
        Self { addresses: HashMap::new(), next_check: None, peers_are_up: config.peers_are_up }
    }

    /// Notes that a connect, in either direction, failed by `cause`. Returns the error for the
    /// receives directed at `peer`, unless it may yet start.
    pub(super) fn note(&mut self, peer: Address, cause: Error) -> Option<Error> {
        let is_final = cause == Error::OtherKey || self.peers_are_up;
        if is_final && self.addresses.len() < MAX_ADDRESSES {
            self.addresses.entry(peer).or_insert(cause);
        }
        self.addresses.get(&peer).copied()
    }

    /// Call this when `address` has completed a handshake.
    pub(super) fn clear(&mut self, address: Address) {
        self.addresses.remove(&address);
    }

    /// The addresses that receives are directed at.
    fn awaited<R: RecvBuffer>(&self, matcher: &Matcher<R>) -> HashSet<Address> {
        if self.addresses.is_empty() {
            return HashSet::new();
        }
        let receives =
            [Queue::Tagged, Queue::Untagged].into_iter().flat_map(|it| matcher.receives(it));
        receives
            .filter_map(|(it, _)| it.source)
            .filter(|it| self.addresses.contains_key(it))
            .collect()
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
    let suspects = &mut connector.unreachable;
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
        if let Err(cause) = connector.connect(connections, peer)
            && cause != Error::Busy
        {
            let error = connector.unreachable.note(peer, cause).unwrap_or(cause);
            while let Some(buffer) = matcher.remove_directed(peer) {
                cq.received(buffer, Err(error));
            }
        }
    }
}
