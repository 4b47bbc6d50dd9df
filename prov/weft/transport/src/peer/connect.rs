//! How peers enter the peer list: by our first send, or by theirs.

use std::mem;
use std::time::Instant;

use hashbrown::HashMap;
use tracing::{debug, error};
use weft_limits::memory;

use super::connection::{Connection, Recycling};
use super::probe::Prober;
use super::recycle::Recycler;
use super::table::{ConnectionOf, Connections};
use super::unreachable::Unreachable;
use crate::config::Thresholds;
use crate::link::api::{Channel, Link};
use crate::proto::stripe;
use crate::table::Key;
use crate::{Address, Config, EpAddr, Error, MAX_EAGER, RecvBuffer, SendBuffer};

pub(crate) struct Connector {
    /// What new peers are told to take for the source of our messages.
    pub(crate) alias: Option<Address>,
    pub(crate) prober: Prober,
    pub(crate) recycler: Recycler,
    pub(crate) unreachable: Unreachable,
    /// Connects that failed with no operation to report it. The next operation does.
    pub(super) unreported: HashMap<Address, Error>,
    /// The second connections that we have accepted, and are to [merge](super::merge).
    pub(crate) guests: Vec<Key>,
    /// Room for the link's list of channels with events.
    ready: Vec<Key>,
    thresholds: Thresholds,
    recycling: Recycling,
    /// Whether there was no memory for another connection.
    full: bool,
}

impl Connector {
    pub(crate) fn new(config: &Config, now: Instant) -> Self {
        let prober = Prober::new(config.peer_timeout, now);
        let (unreachable, unreported) = (Unreachable::new(config), HashMap::new());
        let max_eager = config.thresholds.max_eager.min(MAX_EAGER);
        let (ready, thresholds) =
            (Vec::with_capacity(64), Thresholds { max_eager, ..config.thresholds });
        Self {
            alias: None,
            prober,
            recycler: Recycler::new(config.connect_timeout, now),
            unreachable,
            unreported,
            guests: Vec::new(),
            ready,
            thresholds,
            recycling: if config.recycles { Recycling::Allowed } else { Recycling::Off },
            full: false,
        }
    }

    /// The connection that carries our messages to `to`, made if need be, and awake for the answer.
    /// It is cached in `to` for the [fast path](Connections::fast_path). With `more`, a batch goes on.
    /// It gives [`Error::Busy`] if operations for `to` must be [deferred](super::deferred).
    #[inline(never)]
    pub(crate) fn resolve<'a, L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &'a mut Connections<L, S, R>,
        to: &mut EpAddr,
        more: bool,
    ) -> Result<&'a mut ConnectionOf<L, S, R>, Error> {
        if !connections.deferred.is_empty() && connections.deferred.contains(to.address) {
            return Err(Error::Busy);
        }
        let cached = connections.table.at(to.index);
        let cached = cached.filter(|it| it.id == to.connection && it.is_primary());
        let known = cached.map(|it| it.io.key).or_else(|| connections.peers.primary(to.address));
        if connections.in_batch && !more {
            connections.end_batch(known);
        }
        let in_batch = connections.in_batch;
        let key = known.map_or_else(|| self.connect(connections, to.address), Ok)?;
        let connection = connections.wake(key).ok_or(Error::Reset)?;
        if connection.is_leaving() {
            return Err(Error::Busy);
        }
        (to.index, to.connection) = (key.index, connection.id);
        if !in_batch {
            connection.try_open_fast_path();
        }
        Ok(connection)
    }

    #[cold]
    pub(super) fn connect<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        peer: Address,
    ) -> Result<Key, Error> {
        // If the peer's own connect is pending here, one channel serves both sides.
        self.poll_link(connections);
        if let Some(key) = connections.peers.primary(peer) {
            return Ok(key);
        }
        if let Some(error) = self.unreported.remove(&peer) {
            return Err(error);
        }
        let room = memory::ensure().and_then(|()| connections.table.reserve());
        let key = room.map(|()| connections.table.next_key()).map_err(Error::from);
        let channel = key.and_then(|key| connections.link.connect(peer, key));
        match channel {
            Ok(channel) => {
                self.recycler.connected();
                Ok(self.register(connections, peer, channel, true))
            }
            Err(error) if self.recycler.can_mend(error, connections) => Err(Error::Busy),
            Err(error) => {
                error!("cannot reach {peer}: {}", error.advice());
                self.unreachable.note(peer, error);
                Err(error)
            }
        }
    }

    /// Wakes the connections for which the link has events, and accepts the pending ones.
    pub(crate) fn poll_link<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
    ) {
        connections.link.poll(&mut self.ready);
        if connections.link.missed_rings() {
            let rung = connections.table.values().filter(|it| it.io.channel.was_rung());
            self.ready.extend(rung.map(|it| it.io.key));
        }
        self.ready.drain(..).for_each(|key| connections.service(key));
        while self.has_room(connections)
            && let Some((channel, peer)) = connections.link.accept(connections.table.next_key())
        {
            self.accept(connections, peer, channel);
        }
        while let Some(address) = connections.link.next_wrong_key() {
            self.unreachable.note(address, Error::OtherKey);
        }
    }

    fn has_room<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
    ) -> bool {
        let room = connections.table.reserve();
        if let (Err(error), false) = (room, mem::replace(&mut self.full, room.is_err())) {
            error!("new peers must wait to be accepted: {error}");
        }
        room.is_ok()
    }

    fn accept<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        peer: Address,
        mut channel: L::Channel,
    ) {
        // Wake the peer's other channels first, so that an earlier incarnation's frames come first.
        let earlier = connections.peers.connections(peer);
        earlier.iter().for_each(|&key| connections.service(key));
        // Read each incarnation once: the peer sets it when it accepts, which may be right now.
        let incarnation = |&key| connections.get(key)?.io.channel.incarnation();
        let incarnations: Vec<_> = earlier.iter().map(incarnation).collect();
        // Moving our messages to another channel loses their order, so only a restart does it. All
        // channels are compared, since a dead incarnation's may have been accepted last.
        let mut primary = incarnations.first().is_none_or(Option::is_some)
            && !incarnations.contains(&channel.incarnation());
        if let Some(first) = earlier.first().and_then(|&key| connections.table.get_mut(key)) {
            // A handshake can name any address. While the peer lives, it is no restart.
            if primary && connections.link.is_connected(&mut first.io.channel) {
                primary = false;
                if connections.link.is_connected(&mut channel) {
                    error!(
                        "two processes claim to be {peer}, and the first keeps our messages; if hosts share that address, set FI_WEFT_IFACE"
                    );
                }
            }
            first.set_primary(!primary);
        }
        for (&key, incarnation) in earlier.iter().zip(incarnations) {
            if incarnation.is_some_and(|earlier| Some(earlier) != channel.incarnation()) {
                connections.get(key).into_iter().for_each(Connection::supersede);
            }
        }
        self.unreported.remove(&peer);
        self.unreachable.clear(peer);
        let is_guest = !primary && channel.hosts_merge();
        let key = self.register(connections, peer, channel, primary);
        self.guests.extend(is_guest.then_some(key));
    }

    /// The one place where a connection is made, and a peer enters the list.
    fn register<L: Link, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Connections<L, S, R>,
        peer: Address,
        channel: L::Channel,
        primary: bool,
    ) -> Key {
        debug!("connected with {peer} over {}", channel.kind());
        let key = connections.table.next_key();
        let mut connection = Connection::new(channel, key, peer, primary, self.thresholds);
        connection.recycling = self.recycling;
        if let Some(alias) = self.alias {
            connection.sends.send_alias(&mut connection.io, alias);
        }
        if !connections.rails.is_empty() && !connection.io.channel.capabilities().has_cma() {
            stripe::offer(&mut connection.io, connections.rails.offer(key));
        }
        connections.table.insert(connection);
        connections.peers.register(peer, key, primary);
        connections.active.push(key);
        self.prober.add(key);
        key
    }
}
