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
use crate::link::api::{Channel, End, Link, Parked};
use crate::proto::io::Output;
use crate::proto::stripe::{Offer, RailChannel};
use crate::table::{Key, Table};
use crate::wire::StripeStep;
use crate::{Address, Disconnect, Error, MAX_RAILS, RecvBuffer, SendBuffer};

struct Rail<L: Link> {
    /// From 1. It is paired with the peer's rail of the same number.
    number: usize,
    link: L,
    address: Address,
    /// The connection of each channel, once that is known.
    owners: Table<Option<Key>>,
    /// The accepted channels whose first frame has yet to name their connection.
    unattached: Vec<(Key, L::Channel)>,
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
        let (owners, unattached) = Default::default();
        self.rails.push(Rail { number, link, address, owners, unattached });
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
        rail.owners.remove(key);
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
        let park = |rail: &mut Rail<L>| {
            let channels = rail.unattached.iter_mut().map(|(_, channel)| channel.park());
            channels.fold(Parked::Yes, Parked::and).within(rail.link.timeout())
        };
        self.rails.iter_mut().map(park).fold(Parked::Yes, Parked::and)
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
            channels.extend(rail.unattached.drain(..).map(|(_, channel)| channel));
            rail.link.stop_listening();
            rail.link.detach_all(channels, Disconnect::Force);
        }
    }
}

impl<L: Link> Rail<L> {
    fn connect(&mut self, owner: Key, offer: &Offer) -> Result<RailChannel<L::Channel>, Error> {
        self.owners.reserve()?;
        let channel =
            self.link.connect(offer.addresses[self.number - 1], self.owners.next_key())?;
        let key = self.owners.insert(Some(owner));
        Ok(RailChannel::new(self.number, key, channel, Some(offer.ticket)))
    }

    fn accept(&mut self) {
        while self.owners.reserve().is_ok()
            && let Some((channel, _)) = self.link.accept(self.owners.next_key())
        {
            self.unattached.push((self.owners.insert(None), channel));
        }
    }

    /// A peer that closes takes its rails with it, and those may be seen to end first. That is a
    /// failure only if pieces were wanted of them.
    fn report(&self, peer: Address, error: Error, is_pulling: bool) {
        let (number, ip) = (self.number, SocketAddr::from(self.address).ip());
        if is_pulling || !matches!(error, Error::Reset | Error::Refused) {
            error!(
                "leaving out rail {number} ({ip}) to {peer}: {error}; check that network, and that FI_WEFT_RAILS has the same order on both hosts"
            );
        }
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
        let is_pulling = stripes.is_pulling();
        let detach = |it: RailChannel<_>| {
            let error = it.end.map_or(Error::Reset, End::error);
            rails.rail(it.rail).report(peer, error, is_pulling);
            rails.detach(it);
        };
        stripes.leave(&mut io.counters, |it| it.end.is_some(), detach);

        let Some(offer) = stripes.take_offer() else { continue };
        for rail in &mut rails.rails {
            let is_offered = SocketAddr::from(offer.addresses[rail.number - 1]).port() != 0;
            if is_offered && stripes.rails.iter().all(|it| it.rail != rail.number) {
                let channel = rail.connect(key, &offer);
                stripes.rails.extend(channel.inspect_err(|&it| rail.report(peer, it, true)));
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
        let mut ready = Vec::new();
        rail.link.poll(&mut ready);
        for key in ready {
            let Some(&mut Some(owner)) = rail.owners.get_mut(key) else { continue };
            let stripes = table.get_mut(owner).and_then(|it| it.stripes.as_mut());
            let channels = stripes.into_iter().flat_map(|stripes| &mut stripes.rails);
            for it in channels.filter(|it| (it.rail, it.key) == (rail.number, key)) {
                rail.link.service(&mut it.channel, key);
            }
            woken.push(owner);
        }
        rail.accept();
        for (key, mut channel) in mem::take(&mut rail.unattached) {
            rail.link.service(&mut channel, key);
            channel.unpark();
            let Some(first) = channel.peek().transpose() else {
                rail.unattached.push((key, channel));
                continue;
            };
            let attach = first.ok().filter(|it| it.stripe_step() == Some(StripeStep::Attach));
            let ticket = attach.map(|it| it.args());
            let owner = ticket.filter(|&[owner, proof]| rails.secret.hash_one(owner) == proof);
            let owner = owner.and_then(|[owner, _]| table.get_mut(Key::from_bits(owner)));
            // If both sides connect at once, a rail has two channels.
            match owner.filter(|it| it.channels_on(rail.number) < 2) {
                Some(owner) => {
                    channel.consume();
                    channel.release();
                    rail.owners.get_mut(key).into_iter().for_each(|it| *it = Some(owner.io.key));
                    owner.attach(RailChannel::new(rail.number, key, channel, None));
                    woken.push(owner.io.key);
                }
                None => {
                    debug!("a channel on rail {} belongs to no connection", rail.number);
                    rail.owners.remove(key);
                    rail.link.detach(channel);
                }
            }
        }
    }
    woken.into_iter().for_each(|key| _ = connections.wake(key));
}
