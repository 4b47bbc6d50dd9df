//! The promises that take more than one operation to see: after each step, at each close, and once
//! all has come to rest.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use super::ledger::{Kind, State, is_broken};
use super::link::{DEADLINE, GRACE};
use super::memory::LONGEST;
use super::net::{self, Exit, Life, Net, Node, Port};
use super::world::{Action, Endpoint, World, selector};
use crate::{Disconnect, Level};

/// More rounds than any world needs to come to rest.
const ROUNDS: usize = 5000;

/// What a close is compared with.
pub(super) struct BeforeClose {
    looks: usize,
    now: std::time::Instant,
    /// The ends that are open or at the door, and the frames that each had written.
    ports: Vec<(Port, u32)>,
}

fn open_ports(net: &Net, life: Life) -> impl Iterator<Item = Port> {
    net.processes[life].ports.iter().copied().filter(|&port| net[port].key.is_some())
}

impl World {
    /// Checks the endpoint at `node`, which has just taken a step.
    pub(super) fn audit(&mut self, node: Node) {
        let Some(endpoint) = &mut self.endpoints[node] else { return };
        let (net, life) = (&mut *self.net.borrow_mut(), endpoint.life);
        let peer = |net: &Net, port: Port| Node::from(net[port.far()].node);

        let mut listed: Vec<_> =
            endpoint.engine.peers.addresses().into_iter().map(net::node).collect();
        let mut connected: Vec<_> = open_ports(net, life).map(|port| peer(net, port)).collect();
        listed.sort_unstable();
        connected.sort_unstable();
        connected.dedup();
        assert_eq!(listed, connected, "the peer list is not the peers that have channels");

        let detached = mem::take(&mut net.processes[life].detached);
        for (index, &port) in detached.iter().enumerate() {
            let (source, far) = (peer(net, port), &net[port.far()]);
            let asked = self.ledger.evictions.contains(&(life, source));
            let evicted = net[port].exit == Some(Exit::Evicted);
            assert!(asked || !evicted, "node {source} was dropped for no reason");

            let vanished =
                !evicted && far.exit == Some(Exit::Abrupt) && !far.notice && far.introduced;
            if vanished
                && connected.binary_search(&source).is_err()
                && detached[index + 1..].iter().all(|&later| peer(net, later) != source)
            {
                let source = Some(net::address(source));
                let receives = &self.ledger.receives;
                let left = endpoint.engine.cancel(|b| receives[b.id].selector.source == source);
                assert!(left.is_none(), "a receive still waits for {source:?}, which vanished");
            }
        }

        // Only a short sleep may rely on its alarm.
        if endpoint.asleep.is_some_and(|alarm| alarm.is_none_or(|at| at > net.now + GRACE)) {
            let deaf = open_ports(net, life).find(|&port| !net[port].parked);
            let woken = !net.processes[life].ready.is_empty();
            assert!(woken || deaf.is_none(), "it sleeps, and {deaf:?} would not wake it");
        }
    }

    pub(super) fn before_close(&self, endpoint: &Endpoint) -> BeforeClose {
        let net = self.net.borrow();
        let process = &net.processes[endpoint.life];
        let ports = open_ports(&net, endpoint.life).chain(process.door.iter().copied());
        let ports = ports.map(|port| (port, net[port].written)).collect();
        BeforeClose { looks: process.looks, now: net.now, ports }
    }

    pub(super) fn audit_close(&self, endpoint: &Endpoint, how: Disconnect, before: &BeforeClose) {
        let net = self.net.borrow();
        assert_eq!(endpoint.engine.peers.addresses(), [], "close left peers in the list");
        let looks = net.processes[endpoint.life].looks - before.looks;
        assert!(looks <= 1, "close asked for news {looks} times, so it waits for its peers");
        let limit = if how == Disconnect::Notify { DEADLINE } else { Duration::ZERO };
        assert!(net.now - before.now <= limit, "close outlasted its deadline");

        if how == Disconnect::Force {
            let silent = before.ports.iter().all(|&(port, written)| net[port].written <= written);
            return assert!(silent, "a forced close wrote a frame");
        }
        let peers = |wanted: &dyn Fn(Port) -> bool| -> BTreeSet<_> {
            let ports = before.ports.iter().filter(|&&(port, _)| wanted(port));
            ports.map(|(port, _)| net[port.far()].node).collect()
        };
        let (told, reached) = (peers(&|port| net[port].notice), peers(&|p| !net.is_dialling(p)));
        assert_eq!(told, reached, "not every peer was sent a disconnect message");
    }

    /// Lets every endpoint run until all sleep and nothing is under way. Only news or a short
    /// alarm wakes one, so a lost wake-up leaves work undone.
    pub(super) fn settle(&mut self, nodes: impl Iterator<Item = Node> + Clone) {
        for _ in 0..ROUNDS {
            let mut moved = self.net.borrow_mut().carry(usize::MAX);
            for node in nodes.clone() {
                if self.is_runnable(node) {
                    self.act(node, Action::Sleep);
                    self.audit(node);
                    moved = true;
                }
            }
            if moved {
                continue;
            }
            // A dead peer whose child keeps the channel open is found only by the long alarm.
            let net = &mut *self.net.borrow_mut();
            let alarms = nodes.clone().filter_map(|node| {
                let Endpoint { life, asleep, .. } = self.endpoints[node].as_ref()?;
                let alarm = (*asleep)??;
                let waits = |port: Port| !net[port].parked || net[port.far()].exit.is_some();
                (!net.processes[*life].stopped && open_ports(net, *life).any(waits))
                    .then_some(alarm)
            });
            let Some(alarm) = alarms.min() else { return };
            net.now = alarm;
        }
        panic!("the world does not come to rest");
    }

    /// Receives all that is left at `node`. Returns whether there was anything.
    pub(super) fn receive_rest(&mut self, node: Node) -> bool {
        let mut any = false;
        while let Some(endpoint) = &mut self.endpoints[node]
            && let Some(envelope) = endpoint.engine.peek(&selector(None, None))
        {
            let capacity = envelope.len.min(LONGEST);
            self.act(node, Action::Recv { from: None, tag: None, capacity });
            any = true;
        }
        any
    }

    /// Brings all to rest, and checks that every operation has ended as it should.
    pub(super) fn conclude(&mut self) {
        let nodes = 0..self.plan.nodes;
        nodes.clone().for_each(|node| self.act(node, Action::Stop(false)));
        self.settle(nodes.clone());
        while nodes.clone().fold(false, |any, node| self.receive_rest(node) | any) {
            self.settle(nodes.clone());
        }
        for endpoint in self.endpoints.iter_mut().flatten() {
            while endpoint.cancel(&mut self.ledger) {}
            let net = self.net.borrow();
            let stale = open_ports(&net, endpoint.life).find(|port| net[port.far()].exit.is_some());
            assert_eq!(stale, None, "a peer that has gone is still connected");
        }
        self.audit_endings();
        self.audit_order();
    }

    fn audit_endings(&self) {
        let (net, ledger) = (self.net.borrow(), &self.ledger);
        for receive in ledger.receives.iter().filter(|receive| !ledger.ended[receive.life]) {
            assert_ne!(receive.state, State::Pending, "a receive hangs: {receive:?}");
        }
        for (id, (message, route)) in ledger.messages.iter().zip(&net.routes).enumerate() {
            let hangs = message.state == State::Pending && !ledger.ended[message.from];
            let pipe = || route.map(|(port, _)| [&net[port], &net[port.far()]]);
            assert!(!hangs, "message {id} hangs: {message:?} in {:#?}", pipe());
            let (State::Succeeded, false, Some((port, _))) =
                (message.state, message.delivered, *route)
            else {
                continue;
            };
            let far = &net[port.far()];
            let closed = far.life().is_none_or(|life| ledger.ended[life]);
            let acknowledged = matches!(message.kind, Kind::Send(level) if level > Level::Inject);
            let lost = !acknowledged && (net[port].cut || net[port].dropped);
            let excused = closed || lost || far.exit == Some(Exit::Evicted);
            assert!(excused, "message {id} was accepted, but not delivered: {message:?}");
        }
    }

    /// No message overtakes an earlier one from the same sender that its receive would have taken.
    fn audit_order(&self) {
        let (net, ledger) = (self.net.borrow(), &self.ledger);
        let matches =
            ledger.receives.iter().filter_map(|receive| Some((receive, receive.message?)));
        let mut rest = matches;
        while let Some((first, overtaker)) = rest.next() {
            for (_, id) in rest.clone().filter(|&(r, id)| r.life == first.life && id < overtaker) {
                let (message, port) = (&ledger.messages[id], net.routes[id].unwrap().0);
                let wanted = (message.tag ^ first.selector.tag) & !first.selector.ignore == 0;
                let rerouted = is_broken(&net, port) && net.routes[overtaker].unwrap().0 != port;
                let overtaken = message.from == ledger.messages[overtaker].from && wanted;
                assert!(!overtaken || rerouted, "message {overtaker} overtook message {id}");
            }
        }
    }
}
