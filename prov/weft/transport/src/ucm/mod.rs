//! Connection management over one unreliable-datagram (UD) queue pair. It has no I/O and no clock:
//! a driver feeds a [`Ucm`] with datagrams and the time, and [polls](Ucm::poll) it.
//!
//! A first message must not wait for the peer's program, so a channel begins on a socket. That
//! carries an [`Invitation`], and its receiver then sends the request. Each [`connection`] thus
//! exists at both ends before any [`datagram`] names it, and no datagram ever creates one. A late
//! one finds nothing, so nothing need be remembered of a connection that has ended. Two endpoints
//! that invite each other at once have two connections, as they have two channels.
//!
//! A peer that computes answers no datagram, so silence proves nothing. While a connection is being
//! made, the machine asks its driver for evidence, by [`Event::Silent`]. After that it has no timer:
//! the driver probes the connected QP, for which the peer's device answers, and
//! [removes](Ucm::remove) the connection if that fails.
//!
//! A close by notify [disconnects](Ucm::disconnect) each connection, and goes on until there is no
//! [`timeout`](Ucm::timeout). A forced close drops the machine.

#![forbid(unsafe_code)]

mod connection;
#[cfg(test)]
pub(crate) mod cost;
mod datagram;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use self::connection::{Action, Connection};
use self::datagram::{Codec, Kind, Name};
pub(crate) use self::datagram::{Datagram, Dropped, Invitation, Plain};
use crate::link::api::Incarnation;

/// The most disconnect replies that wait to be sent. Any more count as lost.
const MAX_REPLIES: usize = 4096;

/// The driver's name for a connection, which it must never use for another.
// Tests have their own comparisons, which count the cost of each search.
#[derive(Clone, Copy, Debug, Eq)]
#[cfg_attr(not(test), derive(PartialEq, PartialOrd, Ord))]
pub(crate) struct Id(pub(crate) u64);

/// What the driver must act on, before it polls again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event<T> {
    /// Our invitation was taken up, on these terms. Connect the QP.
    Requested(Id, T),
    /// Our request was accepted, on these terms. Connect the QP; the peer has done so.
    Replied(Id, T),
    /// The peer that requested has connected its QP.
    Ready(Id),
    /// The peer does not answer, and retries have paused. Ask its program for a sign of life by
    /// the socket, and [report](Ucm::peer_polled) that. If it is dead, the socket hangs up.
    Silent(Id),
    /// The peer's program polls, and yet has answered nothing: there is no path for datagrams.
    /// The connection is gone, as it is after the next two.
    Unreachable(Id),
    /// The peer has disconnected.
    Disconnected(Id),
    /// Our disconnect was answered, or crossed by the peer's, or has reached its deadline.
    Released(Id),
}

impl<T> Event<T> {
    fn is_last(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Disconnected(_) | Self::Released(_))
    }
}

pub(crate) enum Output<A, T> {
    /// A datagram for that address. To drop it is no worse than its loss.
    Send(A, Datagram<A, T>),
    Event(Event<T>),
}

/// The connections of one endpoint. `A` is the address of a UD QP, and `T` the terms that two ends
/// exchange in order to connect their own QPs. Each call costs O(log connections).
pub(crate) struct Ucm<A, T> {
    address: A,
    incarnation: Incarnation,
    codec: Codec,
    connections: BTreeMap<Id, Connection<A, T>>,
    /// Exactly the connections that are [due](Connection::due) at some time.
    timers: BTreeSet<(Instant, Id)>,
    /// The disconnects that await our reply: the name that each was for, and its sender.
    replies: VecDeque<(Name, Invitation<A>)>,
}

impl<A: Plain, T: Plain> Ucm<A, T> {
    pub(crate) fn new(address: A, incarnation: Incarnation, job_key: &[u8]) -> Self {
        let (connections, timers, replies) = Default::default();
        Self { address, incarnation, codec: Codec::new(job_key), connections, timers, replies }
    }

    /// Changes the address that later invitations and datagrams give, as when the port has a new one.
    pub(crate) fn set_address(&mut self, address: A) {
        self.address = address;
    }

    /// Opens a connection. The invitation must reach the peer by some reliable means.
    pub(crate) fn invite(&mut self, id: Id, terms: T) -> Invitation<A> {
        self.insert(id, Connection::invited(terms));
        Invitation { name: Name::new(self.incarnation, id), address: self.address }
    }

    /// Opens the other end of the connection that a peer has invited us to.
    pub(crate) fn request(&mut self, id: Id, invitation: &Invitation<A>, terms: T, now: Instant) {
        self.insert(id, Connection::requesting(*invitation, terms, now));
    }

    /// Resumes the retries of a connection that was [`Silent`](Event::Silent).
    pub(crate) fn peer_polled(&mut self, id: Id, now: Instant) {
        self.update(id, |connection| connection.on_peer_polled(now), |()| false);
    }

    /// Tells the peer, at least once, and again until it answers or `deadline` has come. Then the
    /// connection is [`Released`](Event::Released). A second call can bring the deadline forward.
    pub(crate) fn disconnect(&mut self, id: Id, now: Instant, deadline: Instant) {
        self.update(id, |connection| connection.disconnect(now, deadline), |()| false);
    }

    /// Frees a connection at once, with no datagram and no event.
    pub(crate) fn remove(&mut self, id: Id) {
        self.update(id, |_| (), |()| true);
    }

    /// Takes a datagram from the network. A duplicate or a late one has no event.
    pub(crate) fn receive(
        &mut self,
        bytes: &[u8],
        now: Instant,
    ) -> Result<Option<Event<T>>, Dropped> {
        let (kind, datagram) = self.codec.decode(bytes)?;
        // The reply says that there is no such connection here, so it is right even if there was
        // none before: an earlier reply may have been lost.
        if kind == Kind::Disconnect && self.replies.len() < MAX_REPLIES {
            self.replies.push_back((datagram.to, datagram.from));
        }
        let Some(id) = datagram.to.id_at(self.incarnation) else { return Ok(None) };
        let step =
            |connection: &mut Connection<A, T>| connection.on_datagram(id, kind, &datagram, now);
        Ok(self.update(id, step, |event| event.as_ref().is_some_and(Event::is_last)).flatten())
    }

    /// The next thing to do. The wait for an answer starts only when its datagram is taken from
    /// here, so a driver whose send queue is full can simply stop polling.
    pub(crate) fn poll(&mut self, now: Instant) -> Option<Output<A, T>> {
        if let Some((name, peer)) = self.replies.pop_front() {
            if self.replies.is_empty() {
                self.replies.shrink_to_fit();
            }
            return Some(self.send(Kind::DisconnectReply, name, peer, None));
        }
        let &(_, id) = self.timers.first().filter(|&&(due, _)| due <= now)?;
        let is_last = |action: &_| matches!(action, Action::Report(event) if event.is_last());
        Some(match self.update(id, |connection| connection.on_timer(id, now), is_last)? {
            Action::Send(kind, peer, terms) => {
                self.send(kind, Name::new(self.incarnation, id), peer, terms)
            }
            Action::Report(event) => Output::Event(event),
        })
    }

    /// How soon [`poll`](Self::poll) has something, unless a datagram comes first.
    pub(crate) fn timeout(&self, now: Instant) -> Option<Duration> {
        if !self.replies.is_empty() {
            return Some(Duration::ZERO);
        }
        self.timers.first().map(|&(due, _)| due.saturating_duration_since(now))
    }

    /// The connections, timers and room for replies that it holds.
    #[cfg(test)]
    pub(crate) fn footprint(&self) -> [usize; 3] {
        [self.connections.len(), self.timers.len(), self.replies.capacity()]
    }

    fn send(&self, kind: Kind, name: Name, to: Invitation<A>, terms: Option<T>) -> Output<A, T> {
        let from = Invitation { name, address: self.address };
        Output::Send(to.address(), self.codec.encode(kind, from, to.name, terms))
    }

    fn insert(&mut self, id: Id, connection: Connection<A, T>) {
        self.timers.extend(connection.due().map(|due| (due, id)));
        let replaced = self.connections.insert(id, connection);
        debug_assert!(replaced.is_none(), "{id:?} names two connections");
    }

    /// Finds a connection, runs `step` on it, and frees it if that was its last. All changes come
    /// this way, so that no timer can outlive its connection or disagree with it.
    fn update<R>(
        &mut self,
        id: Id,
        step: impl FnOnce(&mut Connection<A, T>) -> R,
        is_last: impl FnOnce(&R) -> bool,
    ) -> Option<R> {
        let Entry::Occupied(mut entry) = self.connections.entry(id) else { return None };
        if let Some(due) = entry.get().due() {
            self.timers.remove(&(due, id));
        }
        let result = step(entry.get_mut());
        if is_last(&result) {
            entry.remove();
        } else {
            self.timers.extend(entry.get().due().map(|due| (due, id)));
        }
        Some(result)
    }
}
