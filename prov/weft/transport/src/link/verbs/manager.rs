//! The connection manager: the state machine of [`ucm`](crate::ucm), on a context's one UD QP.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use tracing::{debug, warn};
use zerocopy::IntoBytes;

use super::VerbsError;
use super::ibv::{
    CompletionChannel, DatagramQp, Destination, MAX_DATAGRAM, Port, ProtectionDomain,
};
use super::qp_info::{QpAddress, QpInfo};
use crate::link::incarnation;
use crate::table::Key;
use crate::ucm::{self, Datagram, Id, Output, Ucm};
use crate::{Counters, JobKey};

pub(super) type Invitation = ucm::Invitation<QpAddress>;
pub(super) type Event = ucm::Event<QpInfo>;

// A longer one is cut to that length, and must not then pass for whole.
const _: () = assert!(size_of::<Datagram<QpAddress, QpInfo>>() < MAX_DATAGRAM);

pub(super) struct Manager {
    machine: Ucm<QpAddress, QpInfo>,
    qp: DatagramQp,
    pd: Arc<ProtectionDomain>,
    port: Port,
    mailboxes: Mailboxes,
    warned: bool,
    pub(super) counters: Counters,
}

/// The events that wait for their channels.
#[derive(Default)]
struct Mailboxes {
    events: HashMap<u64, Vec<Event>>,
    /// The requests among them. A reply says that the QP is connected, so nothing is sent until
    /// their channels have seen to that.
    requests: usize,
}

impl Mailboxes {
    fn deliver(&mut self, event: Event, woken: &mut Vec<Key>) {
        use ucm::Event::*;
        let (Requested(Id(id), _)
        | Replied(Id(id), _)
        | Silent(Id(id))
        | Unreachable(Id(id))
        | Disconnected(Id(id))) = event
        else {
            return;
        };
        self.requests += usize::from(matches!(event, Requested(..)));
        self.events.entry(id).or_default().push(event);
        woken.push(Key::from_bits(id));
    }

    fn take(&mut self, key: Key) -> Vec<Event> {
        let events = self.events.remove(&key.to_bits()).unwrap_or_default();
        self.requests -= events.iter().filter(|it| matches!(it, Event::Requested(..))).count();
        events
    }
}

fn id(key: Key) -> Id {
    Id(key.to_bits())
}

/// For the channels, which it knows by their keys.
impl Manager {
    pub(super) fn invite(&mut self, key: Key, terms: QpInfo) -> Invitation {
        self.machine.invite(id(key), terms)
    }

    pub(super) fn request(
        &mut self,
        key: Key,
        invitation: &Invitation,
        terms: QpInfo,
    ) -> Result<(), VerbsError> {
        self.resolve(&invitation.address())?;
        self.machine.request(id(key), invitation, terms, Instant::now());
        Ok(())
    }

    /// Makes an address handle for the port of `peer`. That can block, and is kept, so it is done
    /// only for a channel's peer: a datagram for any other port is not sent.
    pub(super) fn resolve(&mut self, peer: &QpAddress) -> Result<(), VerbsError> {
        let (to, _) = self.route_to(peer)?;
        self.qp.resolve(&self.pd, &self.port, to)
    }

    fn route_to(&self, peer: &QpAddress) -> Result<(Destination, u32), VerbsError> {
        QpAddress::new(&self.port, self.qp.qp_num).route_to(peer)
    }

    pub(super) fn take_events(&mut self, key: Key) -> Vec<Event> {
        self.mailboxes.take(key)
    }

    /// Resumes the retries to a peer that was silent, whose program has shown that it polls.
    pub(super) fn peer_polled(&mut self, key: Key) {
        self.machine.peer_polled(id(key), Instant::now());
    }

    /// Ends a connection. With some `patience` the peer is told, at least once, and again for so
    /// long unless it answers.
    pub(super) fn end(&mut self, key: Key, patience: Option<Duration>) {
        self.mailboxes.take(key);
        match patience.map(|patience| (Instant::now(), patience)) {
            Some((now, patience)) => self.machine.disconnect(id(key), now, now + patience),
            None => self.machine.remove(id(key)),
        }
    }
}

/// For the device context. The channels that get events are added to `woken`.
impl Manager {
    pub(super) fn new(
        pd: &Arc<ProtectionDomain>,
        channel: &CompletionChannel,
        port: &Port,
        key: &JobKey,
    ) -> Result<Self, VerbsError> {
        let qp = DatagramQp::new(pd, channel, port)?;
        let incarnation = incarnation().map_err(|errno| VerbsError::Call("getrandom", errno))?;
        let machine = Ucm::new(QpAddress::new(port, qp.qp_num), incarnation, key.secret());
        let (mailboxes, warned, counters) = Default::default();
        Ok(Self { machine, qp, pd: pd.clone(), port: port.clone(), mailboxes, warned, counters })
    }

    /// Follows a change in the port's address or traffic class.
    pub(super) fn move_to(&mut self, port: &Port) {
        if self.port != *port {
            self.port = port.clone();
            self.machine.set_address(QpAddress::new(port, self.qp.qp_num));
            self.qp.forget_addresses();
        }
    }

    /// Reads the datagrams that have arrived.
    pub(super) fn receive(&mut self, woken: &mut Vec<Key>) {
        let polled = self.qp.poll(|bytes| {
            self.counters.datagrams_received += 1;
            match self.machine.receive(bytes, Instant::now()) {
                Ok(event) => event.into_iter().for_each(|it| self.mailboxes.deliver(it, woken)),
                Err(why) => {
                    self.counters.datagrams_dropped += 1;
                    debug!("dropping a datagram: {why:?}");
                }
            }
        });
        if let Err(why) = polled
            && !mem::replace(&mut self.warned, true)
        {
            warn!("datagrams fail, so new peers may not be connected over verbs: {why}");
        }
    }

    /// Sends the datagrams that are due, as far as there is room.
    pub(super) fn transmit(&mut self, woken: &mut Vec<Key>) {
        let now = Instant::now();
        while self.mailboxes.requests == 0 && self.qp.has_room() {
            match self.machine.poll(now) {
                Some(Output::Send(to, datagram)) => self.send(&to, datagram.as_bytes()),
                Some(Output::Event(event)) => self.mailboxes.deliver(event, woken),
                None => return,
            }
        }
    }

    /// One that cannot be sent is as good as lost.
    fn send(&mut self, to: &QpAddress, datagram: &[u8]) {
        match self.route_to(to).and_then(|route| self.qp.send(route, datagram)) {
            Ok(()) => self.counters.datagrams_sent += 1,
            Err(why) => debug!("cannot send a datagram: {why}"),
        }
    }

    /// How soon it has a datagram to send, unless it waits for room, which a completion signals.
    pub(super) fn timeout(&self) -> Option<Duration> {
        self.machine.timeout(Instant::now()).filter(|_| self.qp.has_room())
    }

    /// When a close that waits for its datagrams, until `deadline`, next has work. `None` if all
    /// that are due have left.
    pub(super) fn sending_until(&self, deadline: Instant) -> Option<Instant> {
        match Instant::now() {
            now if now >= deadline => None,
            now if self.timeout() == Some(Duration::ZERO) => Some(now),
            _ => self.qp.is_sending().then_some(deadline),
        }
    }

    pub(super) fn arm(&self) -> Result<(), VerbsError> {
        self.qp.arm()
    }
}
