//! A context's further rails: links on other interfaces, whose channels carry the pieces of
//! [striped](crate::proto::stripe) transfers.
//!
//! Each new connection tells its peer where they listen. The peer joins them to its own, in order,
//! when it first has something to pull. So a peer that gets only short messages costs no channel.

use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::net::SocketAddr;

use tracing::{debug, error};
use zerocopy::FromZeros;

use super::table::{ConnectionOf, Connections};
use crate::link::api::{Channel, Link, Parked};
use crate::proto::io::Output;
use crate::proto::stripe::{Offer, RailChannel};
use crate::table::{Key, Table};
use crate::wire::StripeStep;
use crate::{Address, Disconnect, Error, MAX_RAILS, RecvBuffer, SendBuffer};

/// What a key of a rail's link stands for.
enum Slot<C> {
    /// A channel that hangs on this connection.
    Attached(Key),
    /// An accepted channel whose first frame has yet to name its connection.
    Unattached(C),
}

struct Rail<L: Link> {
    /// From 1. It is paired with the peer's rail of the same number.
    number: usize,
    link: L,
    address: Address,
    slots: Table<Slot<L::Channel>>,
    /// The unattached channels that are not parked.
    awake: Vec<Key>,
    /// Whether the log has told of a failure. That is likely to be the same for every peer.
    reported: bool,
}

pub(crate) struct Rails<L: Link> {
    rails: Vec<Rail<L>>,
    /// Makes the tickets, so that no other peer can attach a channel to a connection.
    secret: RandomState,
}

impl<L: Link> Rails<L> {
    pub(super) fn new() -> Self {
        Self { rails: Vec::new(), secret: RandomState::new() }
    }

    pub(crate) fn add(&mut self, number: usize, link: L, address: Address) {
        let (slots, awake, reported) = Default::default();
        self.rails.push(Rail { number, link, address, slots, awake, reported });
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rails.is_empty()
    }

    pub(super) fn links(&mut self) -> impl Iterator<Item = &mut L> {
        self.rails.iter_mut().map(|rail| &mut rail.link)
    }

    /// What to tell the peer of the connection `key`.
    pub(super) fn offer(&self, key: Key) -> Offer {
        let mut addresses = <[Address; MAX_RAILS - 1]>::new_zeroed();
        self.rails.iter().for_each(|rail| addresses[rail.number - 1] = rail.address);
        Offer { ticket: [key.to_bits(), self.secret.hash_one(key.to_bits())], addresses }
    }

    fn rail(&mut self, number: usize) -> &mut Rail<L> {
        let rail = self.rails.iter_mut().find(|rail| rail.number == number);
        rail.expect("a channel comes from one of the rails")
    }

    fn detach(&mut self, RailChannel { rail, key, channel, .. }: RailChannel<L::Channel>) {
        let rail = self.rail(rail);
        rail.slots.remove(key);
        rail.link.detach(channel);
    }

    /// Closes the channels of a connection that has ended, so that no device reaches its buffers.
    pub(super) fn leave<S: SendBuffer, R: RecvBuffer>(&mut self, it: &mut ConnectionOf<L, S, R>) {
        if let Some(stripes) = &mut it.stripes {
            stripes.leave(&mut it.io.counters, |_| true, |channel| self.detach(channel));
        }
    }

    /// Returns false if a connection has a channel that must be polled.
    pub(super) fn probe<S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connection: &mut ConnectionOf<L, S, R>,
    ) -> bool {
        let channels = connection.stripes.iter_mut().flat_map(|stripes| &mut stripes.rails);
        channels.filter(|it| it.is_busy()).all(|it| self.rail(it.rail).link.probe(&mut it.channel))
    }

    /// Has any event make the links' descriptors readable, but for those of attached channels.
    pub(super) fn park(&mut self) -> Parked {
        self.rails.iter_mut().map(Rail::park).fold(Parked::Yes, Parked::and)
    }

    /// Closes all channels in bulk. Nothing relies on what they have yet to deliver.
    pub(super) fn close<S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Table<ConnectionOf<L, S, R>>,
    ) {
        let mut channels = [const { Vec::new() }; MAX_RAILS];
        for (_, it) in connections.iter_mut() {
            let Some(stripes) = &mut it.stripes else { continue };
            stripes.leave(&mut it.io.counters, |_| true, |it| channels[it.rail].push(it.channel));
        }
        for rail in &mut self.rails {
            let mut channels = mem::take(&mut channels[rail.number]);
            channels.extend(rail.slots.drain().filter_map(Slot::into_channel));
            rail.link.stop_listening();
            rail.link.detach_all(channels, Disconnect::Force);
        }
    }
}

impl<C> Slot<C> {
    fn into_channel(self) -> Option<C> {
        let Self::Unattached(channel) = self else { return None };
        Some(channel)
    }
}

impl<L: Link> Rail<L> {
    fn connect(&mut self, owner: Key, offer: &Offer) -> Result<RailChannel<L::Channel>, Error> {
        self.slots.reserve()?;
        let channel = self.link.connect(offer.addresses[self.number - 1], self.slots.next_key())?;
        let key = self.slots.insert(Slot::Attached(owner));
        Ok(RailChannel::new(self.number, key, channel, Some(offer.ticket)))
    }

    /// Handles the link's events, and adds the connections that have any to `woken`.
    fn poll<S: SendBuffer, R: RecvBuffer>(
        &mut self,
        connections: &mut Table<ConnectionOf<L, S, R>>,
        woken: &mut Vec<Key>,
    ) {
        let mut ready = mem::take(&mut self.awake);
        self.link.poll(&mut ready);
        ready.sort_unstable_by_key(|key| key.to_bits());
        ready.dedup();
        for key in ready {
            match self.slots.get_mut(key) {
                Some(&mut Slot::Attached(owner)) => {
                    let stripes = connections.get_mut(owner).and_then(|it| it.stripes.as_mut());
                    let channels = stripes.into_iter().flat_map(|stripes| &mut stripes.rails);
                    for it in channels.filter(|it| (it.rail, it.key) == (self.number, key)) {
                        self.link.service(&mut it.channel, key);
                    }
                    woken.push(owner);
                }
                Some(Slot::Unattached(channel)) => {
                    self.link.service(channel, key);
                    channel.unpark();
                    self.awake.push(key);
                }
                None => {}
            }
        }
        while self.slots.reserve().is_ok()
            && let Some((channel, _)) = self.link.accept(self.slots.next_key())
        {
            self.awake.push(self.slots.insert(Slot::Unattached(channel)));
        }
        // The link has logged them, and no receive is directed at a rail.
        while self.link.next_wrong_key().is_some() {}
    }

    /// Gives an unattached channel to the connection that its first frame names, and returns that.
    fn attach<S: SendBuffer, R: RecvBuffer>(
        &mut self,
        key: Key,
        secret: &RandomState,
        connections: &mut Table<ConnectionOf<L, S, R>>,
    ) -> Option<Key> {
        let Slot::Unattached(channel) = self.slots.get_mut(key)? else { return None };
        let Some(first) = channel.peek().transpose() else {
            self.awake.extend((channel.park() != Parked::Yes).then_some(key));
            return None;
        };
        let attach = first.ok().filter(|it| it.stripe_step() == Some(StripeStep::Attach));
        let ticket = attach.map(|it| it.args()).filter(|&[it, proof]| secret.hash_one(it) == proof);
        let owner = ticket.and_then(|[owner, _]| connections.get_mut(Key::from_bits(owner)));
        // If both sides connect at once, a rail has two channels.
        let Some(owner) = owner.filter(|it| it.channels_on(self.number) < 2) else {
            debug!("a channel on rail {} belongs to no connection", self.number);
            self.link.detach(self.slots.remove(key)?.into_channel()?);
            return None;
        };
        channel.consume();
        channel.release();
        let slot = mem::replace(self.slots.get_mut(key)?, Slot::Attached(owner.io.key));
        owner.attach(RailChannel::new(self.number, key, slot.into_channel()?, None));
        Some(owner.io.key)
    }

    fn park(&mut self) -> Parked {
        let park = |&key| match self.slots.get_mut(key) {
            Some(Slot::Unattached(channel)) => channel.park(),
            _ => Parked::Yes,
        };
        self.awake.iter().map(park).fold(Parked::Yes, Parked::and).within(self.link.timeout())
    }

    fn report(&mut self, peer: Address, error: Error) {
        let (number, ip) = (self.number, SocketAddr::from(self.address).ip());
        if mem::replace(&mut self.reported, true) {
            return debug!("leaving out rail {number} to {peer}: {error}");
        }
        error!(
            "leaving out rail {number} ({ip}) to {peer}: {error}; check that network, and that FI_WEFT_RAILS has the same order on both hosts"
        );
    }
}

/// Opens and closes the channels that those connections have asked about.
pub(crate) fn review<L: Link, S: SendBuffer, R: RecvBuffer>(
    connections: &mut Connections<L, S, R>,
    keys: &mut Vec<Key>,
) {
    for key in keys.drain(..) {
        connections.wake(key);
        let Connections { rails, table, .. } = &mut *connections;
        let Some(connection) = table.get_mut(key) else { continue };
        let (peer, io) = (connection.peer, &mut connection.io);
        io.output = Output::Ready;
        let Some(stripes) = &mut connection.stripes else { continue };
        let mut lost = Vec::from_iter(stripes.unreported.take());
        let detach = |it: RailChannel<_>| {
            lost.extend(it.end.map(|end| (it.rail, end.error())));
            rails.detach(it);
        };
        stripes.leave(&mut io.counters, |it| it.end.is_some(), detach);
        for (number, error) in lost {
            // A peer that closes takes its rails with it, and those may be seen to end first. So
            // that is a failure only once there is more to pull from it.
            match error {
                Error::Reset | Error::Refused if !stripes.is_pulling() => {
                    stripes.unreported = Some((number, error));
                }
                _ => rails.rail(number).report(peer, error),
            }
        }

        let Some(offer) = stripes.take_offer() else { continue };
        for rail in &mut rails.rails {
            let is_offered = SocketAddr::from(offer.addresses[rail.number - 1]).port() != 0;
            if is_offered && stripes.rails.iter().all(|it| it.rail != rail.number) {
                let channel = rail.connect(key, &offer);
                stripes.rails.extend(channel.inspect_err(|&error| rail.report(peer, error)));
            }
        }
    }
}

/// Wakes the connections for whose channels a rail has events, and attaches the new channels.
pub(crate) fn poll_links<L: Link, S: SendBuffer, R: RecvBuffer>(
    connections: &mut Connections<L, S, R>,
) {
    let (Connections { rails, table, .. }, mut woken) = (&mut *connections, Vec::new());
    for rail in &mut rails.rails {
        rail.poll(table, &mut woken);
        for key in mem::take(&mut rail.awake) {
            woken.extend(rail.attach(key, &rails.secret, table));
        }
    }
    woken.into_iter().for_each(|key| _ = connections.wake(key));
}
