//! The promises that take more than one operation to see: after each step, at each close, and once
//! all has come to rest.

use std::collections::BTreeSet;
use std::mem;
use std::time::Duration;

use super::link::{DEADLINE, GRACE};
use super::memory::LONGEST;
use super::net::{self, Exit, Net, Node, Pid, Socket};
use super::oracle::{Kind, State, is_broken};
use super::world::{Action, Endpoint, World, selector};
use crate::{Disconnect, Level};

/// More rounds than any world needs to come to rest.
const ROUNDS: usize = 5000;

/// What a close is compared with.
pub(super) struct BeforeClose {
    link_polls: usize,
    now: std::time::Instant,
    /// The ends that are open or pending, and the frames that each had written.
    sockets: Vec<(Socket, u32)>,
}

fn open_sockets(net: &Net, pid: Pid) -> impl Iterator<Item = Socket> {
    net.processes[pid].sockets.iter().copied().filter(|&socket| net[socket].key.is_some())
}

impl World {
    /// Checks the endpoint at `node`, which has just taken a step.
    pub(super) fn audit(&mut self, node: Node) {
        let Some(endpoint) = &mut self.endpoints[node] else { return };
        let (net, pid) = (&mut *self.net.borrow_mut(), endpoint.pid);
        let peer = |net: &Net, socket: Socket| Node::from(net[socket.far()].node);

        let mut listed: Vec<_> =
            endpoint.engine.peers().addresses().into_iter().map(net::node).collect();
        let mut connected: Vec<_> =
            open_sockets(net, pid).map(|socket| peer(net, socket)).collect();
        listed.sort_unstable();
        connected.sort_unstable();
        connected.dedup();
        assert_eq!(listed, connected, "the peer list is not the peers that have channels");

        let detached = mem::take(&mut net.processes[pid].detached);
        for (index, &socket) in detached.iter().enumerate() {
            let (source, far) = (peer(net, socket), &net[socket.far()]);
            let asked = self.oracle.evictions.contains(&(pid, source));
            let evicted = net[socket].exit == Some(Exit::Evicted);
            assert!(asked || !evicted, "node {source} was dropped for no reason");

            // A side that disconnects, of itself or when asked, does not learn of a death.
            let vanished = !evicted
                && !net[socket].disconnected
                && far.exit == Some(Exit::Abrupt)
                && !far.disconnected
                && far.handshake_done;
            if vanished
                && connected.binary_search(&source).is_err()
                && detached[index + 1..].iter().all(|&later| peer(net, later) != source)
            {
                let source = Some(net::address(source));
                let receives = &self.oracle.receives;
                let left = endpoint.engine.cancel(|b| receives[b.id].selector.source == source);
                assert!(left.is_none(), "a receive still waits for {source:?}, which vanished");
            }
        }

        // Only a short sleep may rely on its alarm.
        if endpoint.asleep.is_some_and(|alarm| alarm.is_none_or(|at| at > net.now + GRACE)) {
            let deaf = open_sockets(net, pid).find(|&socket| !net[socket].parked);
            let woken = !net.processes[pid].ready.is_empty();
            assert!(woken || deaf.is_none(), "it sleeps, and {deaf:?} would not wake it");
        }
    }

    pub(super) fn before_close(&self, endpoint: &Endpoint) -> BeforeClose {
        let net = self.net.borrow();
        let process = &net.processes[endpoint.pid];
        let sockets = open_sockets(&net, endpoint.pid).chain(process.pending.iter().copied());
        let sockets = sockets.map(|socket| (socket, net[socket].written)).collect();
        BeforeClose { link_polls: process.link_polls, now: net.now, sockets }
    }

    pub(super) fn audit_close(&self, endpoint: &Endpoint, how: Disconnect, before: &BeforeClose) {
        let net = self.net.borrow();
        assert_eq!(endpoint.engine.peers().addresses(), [], "close left peers in the list");
        let link_polls = net.processes[endpoint.pid].link_polls - before.link_polls;
        assert!(
            link_polls <= 1,
            "close polled its link {link_polls} times, so it waits for its peers"
        );
        let limit = if how == Disconnect::Notify { DEADLINE } else { Duration::ZERO };
        assert!(net.now - before.now <= limit, "close outlasted its deadline");

        if how == Disconnect::Force {
            let silent =
                before.sockets.iter().all(|&(socket, written)| net[socket].written <= written);
            return assert!(silent, "a forced close wrote a frame");
        }
        let peers = |wanted: &dyn Fn(Socket) -> bool| -> BTreeSet<_> {
            let sockets = before.sockets.iter().filter(|&&(socket, _)| wanted(socket));
            sockets.map(|(socket, _)| net[socket.far()].node).collect()
        };
        let (told, reached) =
            (peers(&|socket| net[socket].disconnected), peers(&|p| !net.is_connecting(p)));
        assert_eq!(told, reached, "not every peer was sent a disconnect message");
    }

    /// Lets every endpoint run until all sleep and nothing is under way. Only an event or a short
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
                let Endpoint { pid, asleep, engine, .. } = self.endpoints[node].as_ref()?;
                let alarm = (*asleep)??;
                let waits =
                    |socket: Socket| !net[socket].parked || net[socket.far()].exit.is_some();
                let is_due = engine.has_deferred() || open_sockets(net, *pid).any(waits);
                (!net.processes[*pid].stopped && is_due).then_some(alarm)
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
            while endpoint.cancel(&mut self.oracle) {}
            let net = self.net.borrow();
            let stale =
                open_sockets(&net, endpoint.pid).find(|socket| net[socket.far()].exit.is_some());
            assert_eq!(stale, None, "a peer that has gone is still connected");
        }
        self.audit_endings();
        self.audit_order();
    }

    fn audit_endings(&self) {
        let (net, oracle) = (self.net.borrow(), &self.oracle);
        for receive in oracle.receives.iter().filter(|receive| !oracle.ended[receive.pid]) {
            assert_ne!(receive.state, State::Pending, "a receive hangs: {receive:?}");
        }
        for (id, (message, route)) in oracle.messages.iter().zip(&net.routes).enumerate() {
            let hangs = message.state == State::Pending && !oracle.ended[message.from];
            let pipe = || route.map(|(socket, _)| [&net[socket], &net[socket.far()]]);
            assert!(!hangs, "message {id} hangs: {message:?} in {:#?}", pipe());
            let (State::Succeeded, false, Some((socket, _))) =
                (message.state, message.delivered, *route)
            else {
                continue;
            };
            let far = &net[socket.far()];
            let closed = far.pid().is_none_or(|pid| oracle.ended[pid]);
            let acknowledged = matches!(message.kind, Kind::Send(level) if level > Level::Inject);
            let lost = !acknowledged && (net[socket].cut || net[socket].dropped);
            let excused = closed || lost || far.exit == Some(Exit::Evicted);
            assert!(excused, "message {id} was accepted, but not delivered: {message:?}");
        }
    }

    /// No message overtakes an earlier one from the same sender that its receive would have taken.
    fn audit_order(&self) {
        let (net, oracle) = (self.net.borrow(), &self.oracle);
        let matches =
            oracle.receives.iter().filter_map(|receive| Some((receive, receive.message?)));
        let mut rest = matches;
        while let Some((first, overtaker)) = rest.next() {
            for (_, id) in rest.clone().filter(|&(r, id)| r.pid == first.pid && id < overtaker) {
                let (message, socket) = (&oracle.messages[id], net.routes[id].unwrap().0);
                let wanted = (message.tag ^ first.selector.tag) & !first.selector.ignore == 0;
                let rerouted =
                    is_broken(&net, socket) && net.routes[overtaker].unwrap().0 != socket;
                let overtaken = message.from == oracle.messages[overtaker].from && wanted;
                assert!(!overtaken || rerouted, "message {overtaker} overtook message {id}");
            }
        }
    }
}
