//! How peers enter the peer list: by our first send, or by theirs.

use std::mem;

use tracing::{debug, warn};

use super::Engine;
use super::connection::{Connection, Watch};
use crate::link::api::{Channel, Link};
use crate::table::Key;
use crate::{Address, EpAddr, Error, RecvBuffer, SendBuffer};

impl<L: Link, S: SendBuffer, R: RecvBuffer> Engine<L, S, R> {
    /// The connection that carries our messages to `to`, awake for the answer.
    #[inline(always)]
    pub(super) fn route(
        &mut self,
        to: &mut EpAddr,
    ) -> Result<&mut Connection<L::Channel, S, R>, Error> {
        let hinted = self.connections.at(to.hint);
        if !hinted.is_some_and(|c| c.primary && c.watch == Watch::Polled && c.peer == to.address) {
            self.reroute(to)?;
        }
        let connection = self.connections.at(to.hint).ok_or(Error::Reset)?;
        connection.quiet = 0;
        Ok(connection)
    }

    #[cold]
    fn reroute(&mut self, to: &mut EpAddr) -> Result<(), Error> {
        if !self.connections.at(to.hint).is_some_and(|c| c.primary && c.peer == to.address) {
            let known = self.peers.primary(to.address);
            to.hint = known.map_or_else(|| self.connect(to.address), Ok)?.index;
        }
        self.connections.at(to.hint).ok_or(Error::Reset)?.wake(&mut self.polled);
        Ok(())
    }

    fn connect(&mut self, peer: Address) -> Result<Key, Error> {
        // The peer may be at the door already, and then one channel serves both.
        self.listen();
        if let Some(key) = self.peers.primary(peer) {
            return Ok(key);
        }
        if let Some(error) = self.unreported.remove(&peer) {
            return Err(error);
        }
        let channel = self.link.connect(peer, self.connections.next_key());
        let channel = channel.inspect_err(|error| warn!("cannot reach {peer}: {error}"))?;
        Ok(self.register(peer, channel, true))
    }

    /// Asks the link for news: wakes the connections that have some, and admits new ones.
    pub(super) fn listen(&mut self) {
        let mut ready = mem::take(&mut self.chores.ready);
        self.link.poll(&mut ready);
        for key in ready.drain(..) {
            self.refresh(key);
        }
        self.chores.ready = ready;
        while let Some((channel, peer)) = self.link.accept(self.connections.next_key()) {
            self.admit(peer, channel);
        }
    }

    fn refresh(&mut self, key: Key) {
        if let Some(connection) = self.connections.get_mut(key) {
            self.link.service(&mut connection.channel, key);
            connection.wake(&mut self.polled);
        }
    }

    fn admit(&mut self, peer: Address, channel: L::Channel) {
        // What an earlier incarnation left in its channels is polled first.
        let earlier = self.peers.connections(peer);
        earlier.iter().for_each(|&key| self.refresh(key));
        // Each is read once, since the peer may be accepting that channel at this moment.
        let incarnation = |&key| self.connections.get_mut(key)?.channel.incarnation();
        let incarnations: Vec<_> = earlier.iter().map(incarnation).collect();
        // Only a restart moves our messages to another channel, since that loses their order. A dead
        // incarnation's late channel may be the first, ahead of one with this incarnation.
        let primary = incarnations.first().is_none_or(Option::is_some)
            && !incarnations.contains(&channel.incarnation());
        if let Some(first) = earlier.first().and_then(|&key| self.connections.get_mut(key)) {
            first.primary = !primary;
        }
        self.unreported.remove(&peer);
        self.register(peer, channel, primary);
    }

    /// The one place where a connection is made, and a peer enters the list.
    fn register(&mut self, peer: Address, channel: L::Channel, primary: bool) -> Key {
        debug!("connected with {peer} over {}", channel.kind());
        let key = self.connections.next_key();
        let mut connection = Connection::new(channel, key, peer, primary);
        self.alias.into_iter().for_each(|alias| connection.introduce(alias));
        self.connections.insert(connection);
        self.peers.register(peer, key, primary);
        self.polled.push(key);
        key
    }
}
