//! The endpoints, and all that a program or fate can do to them.

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::link::{Shared, SimLink};
use super::memory::{Incoming, Outgoing, content};
use super::net::{self, Exit, Net, Node, Pid};
use super::oracle::{Kind, Oracle, Receive, State};
use super::region;
use crate::engine::Engine;
use crate::{
    ActiveMessage, Config, Disconnect, Envelope, EpAddr, Label, MAX_EAGER, Queue, Rma, Selector,
    Stats, Token, Wait,
};

/// The tags of requests: what their handler does besides replying.
pub(super) const STAY: u64 = 0;
pub(super) const EVICT: u64 = 1;

const REQUEST: u8 = 0;
const REPLY: u8 = 1;

/// What one round of progress takes.
const POLL: Duration = Duration::from_micros(6);

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Post {
        to: Node,
        kind: Kind,
        tag: u64,
        len: usize,
    },
    Recv {
        from: Option<Node>,
        tag: Option<u64>,
        capacity: usize,
    },
    /// Claims the oldest message, and drops it.
    Discard,
    Cancel,
    Fence(Node),
    /// Revokes the windows of its regions.
    Revoke,
    /// Polls, without a system call.
    Poll,
    Progress,
    Sleep,
    Evict(Node),
    /// Finds no descriptor for an accept, nor for its next connect, and so asks idle peers to disconnect.
    Recycle,
    Close(Disconnect),
    Kill {
        child_lingers: bool,
    },
    Restart,
    /// Stops the process, or lets it go on.
    Stop(bool),
    Cut,
    /// Cuts a channel on a further rail, which must cost nothing.
    CutRail,
    Carry(usize),
    Wait(Duration),
}

/// The shape of a world.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub(super) nodes: usize,
    pub(super) hosts: usize,
    /// The frames that fit in a pipe.
    pub(super) room: u32,
    pub(super) budget: usize,
    /// The most further rails that an endpoint has.
    pub(super) rails: usize,
}

impl Plan {
    /// Where the rail of that number listens, on the same host as `node`.
    fn rail(&self, node: Node, number: usize) -> Node {
        node + number * self.nodes * self.hosts
    }
}

pub(super) struct Endpoint {
    pub(super) pid: Pid,
    /// To the network, each further rail is a process of its own.
    rails: Vec<Pid>,
    pub(super) engine: Engine<SimLink, Outgoing, Incoming>,
    /// When it wakes by itself, if it sleeps.
    pub(super) asleep: Option<Option<Instant>>,
    destinations: Vec<EpAddr>,
    /// What its request handler has seen.
    handled: Receiver<(Envelope, Vec<u8>)>,
}

pub(super) struct World {
    pub(super) plan: Plan,
    pub(super) net: Shared,
    pub(super) oracle: Oracle,
    pub(super) endpoints: Vec<Option<Endpoint>>,
    /// What each close reported.
    pub(super) reports: Vec<Stats>,
}

pub(super) fn selector(from: Option<Node>, tag: Option<u64>) -> Selector {
    let (source, ignore) = (from.map(net::address), if tag.is_some() { 0 } else { u64::MAX });
    Selector { queue: Queue::Tagged, tag: tag.unwrap_or(0), ignore, source }
}

impl World {
    /// A world in which every node is up.
    pub(super) fn new(plan: Plan, seed: u64) -> Self {
        let net = Net::new(
            Rng::with_seed(seed),
            plan.rail(plan.nodes, plan.rails),
            plan.hosts,
            plan.room,
        );
        let net = Rc::new(RefCell::new(net));
        let oracle = Oracle::new(&net, plan.nodes);
        let mut world = Self { plan, net, oracle, endpoints: Vec::new(), reports: Vec::new() };
        world.endpoints = (0..plan.nodes).map(|node| Some(world.open(node))).collect();
        world
    }

    fn open(&mut self, node: Node) -> Endpoint {
        let pid = self.net.borrow_mut().spawn(node);
        self.oracle.ended.push(false);
        let mut config = Config::new(Ipv4Addr::LOCALHOST.into());
        config.unexpected_budget = self.plan.budget;
        (config.recycles, config.connect_timeout) = (true, Duration::MAX);
        config.thresholds.min_split = 0;
        config.thresholds.min_cma = MAX_EAGER + 1;
        config.thresholds.min_stripe = 0;
        let mut engine = Engine::new(SimLink::new(&self.net, pid), &config, self.net.borrow().now);
        let mut rails = Vec::new();
        for number in 1..=self.plan.rails {
            let (net, rail) = (&mut *self.net.borrow_mut(), self.plan.rail(node, number));
            if !net.one_in(6) {
                let pid = net.spawn(rail);
                self.oracle.ended.push(false);
                engine.rails().add(number, SimLink::new(&self.net, pid), net::address(rail));
                rails.push(pid);
            }
        }
        let (peers, (log, handled)) = (engine.peers().clone(), mpsc::channel());
        let on_request = move |token: &mut Token, message: ActiveMessage<'_>| {
            let (source, [tag, id]) = (token.source(), message.args);
            if tag == EVICT {
                assert!(peers.disconnect(source), "a handler's source is not in the peer list");
            }
            assert!(peers.addresses().contains(&source), "a peer was freed under its handler");
            token.reply(ActiveMessage { handler: REPLY, ..message }).unwrap();
            let envelope = Envelope { source, tag, data: Some(id), len: message.payload.len() };
            log.send((envelope, message.payload.to_vec())).unwrap();
        };
        engine.register(REQUEST, Box::new(on_request));
        let on_reply = |_: &mut Token, message: ActiveMessage<'_>| {
            assert_eq!(message.payload, content(message.args[1] as usize, message.payload.len()));
        };
        engine.register(REPLY, Box::new(on_reply));
        Endpoint { pid, rails, engine, asleep: None, destinations: Vec::new(), handled }
    }

    /// Whether the endpoint at `node` would run if it were given a processor.
    pub(super) fn is_runnable(&self, node: Node) -> bool {
        let (net, Some(endpoint)) = (self.net.borrow(), &self.endpoints[node]) else {
            return false;
        };
        let process = &net.processes[endpoint.pid];
        let mut links = endpoint.rails.iter().map(|&pid| &net.processes[pid]).chain([process]);
        let readable = links.any(|it| !it.ready.is_empty() || !it.pending.is_empty());
        let due = |alarm: Option<Instant>| readable || alarm.is_some_and(|at| at <= net.now);
        !process.stopped && endpoint.asleep.is_none_or(due)
    }

    /// Has `action` happen at `node`, if it can.
    pub(super) fn act(&mut self, node: Node, action: Action) {
        let pid = self.endpoints[node].as_ref().map(|endpoint| endpoint.pid);
        match (action, pid) {
            (Action::Carry(count), _) => _ = self.net.borrow_mut().carry(count),
            (Action::Wait(time), _) => self.net.borrow_mut().now += time,
            (Action::Restart, None) => self.endpoints[node] = Some(self.open(node)),
            (Action::Restart, _) | (_, None) => {}
            (Action::Stop(stop), Some(pid)) => self.net.borrow_mut().processes[pid].stopped = stop,
            (Action::Cut, Some(pid)) => {
                self.oracle.troubled.fill(true);
                self.net.borrow_mut().cut(pid);
            }
            (Action::CutRail, Some(_)) => {
                let net = &mut *self.net.borrow_mut();
                let rails = self.endpoints[node].iter().flat_map(|endpoint| &endpoint.rails);
                rails.for_each(|&rail| {
                    if net.one_in(2) {
                        net.cut(rail)
                    }
                });
            }
            (Action::Kill { child_lingers }, Some(pid)) => {
                (self.oracle.ended[pid], self.oracle.troubled[node]) = (true, true);
                self.net.borrow_mut().unmap(pid);
                self.net.borrow_mut().exit(pid, Exit::Abrupt, child_lingers);
                for rail in self.endpoints[node].take().unwrap().rails {
                    self.net.borrow_mut().exit(rail, Exit::Abrupt, false);
                }
            }
            (_, Some(pid)) if self.net.borrow().processes[pid].stopped => {}
            (Action::Poll | Action::Progress | Action::Sleep, _) if !self.is_runnable(node) => {}
            (Action::Close(how), _) => self.close(node, how),
            _ => self.endpoints[node].as_mut().unwrap().call(action, &mut self.oracle),
        }
    }

    fn close(&mut self, node: Node, how: Disconnect) {
        let mut endpoint = self.endpoints[node].take().unwrap();
        (self.oracle.ended[endpoint.pid], self.oracle.troubled[node]) = (true, true);
        let before = self.before_close(&endpoint);
        let stats = endpoint.engine.close(how);
        self.audit_close(&endpoint, how, &before);
        self.reports.push(stats);
        // The oracle fails the test if these calls complete anything.
        endpoint.call(Action::Progress, &mut self.oracle);
    }
}

impl Endpoint {
    /// Makes one of a program's calls.
    fn call(&mut self, action: Action, oracle: &mut Oracle) {
        let now = oracle.net.borrow().now + POLL;
        oracle.net.borrow_mut().now = now;
        self.asleep = None;
        match action {
            Action::Post { to, kind, tag, len } => self.post(to, kind, tag, len, oracle),
            Action::Recv { from, tag, capacity } => {
                let (id, selector) = (oracle.receives.len(), selector(from, tag));
                let (pid, state) = (self.pid, State::Pending);
                oracle.receives.push(Receive { pid, selector, state, message: None });
                let split = oracle.net.borrow_mut().rng.usize(..=4 * capacity);
                self.engine.recv(
                    selector,
                    Incoming { id, bytes: vec![0; capacity], split, lease: None },
                    oracle,
                );
            }
            Action::Discard => {
                if let Some(claim) = self.engine.claim(&selector(None, None)) {
                    let id = oracle.deliver(self.pid, claim.envelope(), &[]);
                    oracle.messages[id].denied = true;
                    self.engine.recv_claimed(claim, None, oracle);
                }
            }
            Action::Cancel => _ = self.cancel(oracle),
            Action::Fence(peer) => self.engine.fence(net::address(peer)).unwrap(),
            Action::Revoke => {
                region::registrations().for_each(|it| self.engine.forget_region(it, oracle))
            }
            Action::Evict(peer) => {
                if self.engine.peers().disconnect(net::address(peer)) {
                    self.note_eviction(peer, oracle);
                }
            }
            Action::Recycle => {
                let link = self.engine.link_mut();
                (link.lacked_descriptor, link.lacks_descriptor) = (true, true);
                self.engine.housekeep(now, oracle);
            }
            Action::Poll => _ = self.engine.poll(&|| now, oracle),
            Action::Progress | Action::Sleep => {
                self.engine.housekeep(now, oracle);
                self.engine.poll(&|| now, oracle);
                if let Action::Sleep = action
                    && let Wait::Sleep(timeout) = self.engine.arm(now)
                {
                    self.asleep = Some(timeout.map(|timeout| now + timeout));
                }
            }
            _ => unreachable!("{action:?} is not a call"),
        }
        while let Ok((envelope, payload)) = self.handled.try_recv() {
            oracle.deliver(self.pid, &envelope, &payload);
            if envelope.tag == EVICT {
                self.note_eviction(net::node(envelope.source), oracle);
            }
        }
    }

    fn post(&mut self, to: Node, kind: Kind, tag: u64, len: usize, oracle: &mut Oracle) {
        let id = oracle.open(self.pid, to, kind, tag, len);
        let label = Label { queue: Queue::Tagged, tag, data: Some(id as u64) };
        let known = self.destinations.len();
        self.destinations.extend((known..=to).map(|node| EpAddr::new(net::address(node))));
        let (destination, payload) = (&mut self.destinations[to], content(id, len));
        let net = Rc::clone(&oracle.net);
        let split = net.borrow_mut().rng.usize(..=4 * len);
        let outgoing = || net.borrow_mut().memory.outgoing(id, len, split);
        let incoming = || net.borrow_mut().memory.incoming(id, len, split);
        let result = match kind {
            Kind::Inject if self.engine.try_inject(destination, label, payload) => Ok(()),
            Kind::Inject => self.engine.inject(destination, label, payload),
            Kind::Request => {
                let message = ActiveMessage { handler: REQUEST, args: [tag, id as u64], payload };
                self.engine.request(destination, message)
            }
            Kind::Send(level) => self.engine.send(destination, label, outgoing(), level, oracle),
            Kind::Write | Kind::Read | Kind::Atomic => {
                let rma = match kind {
                    Kind::Write => Rma::Write { buffer: outgoing(), data: None },
                    Kind::Read => Rma::Read { buffer: incoming() },
                    _ => Rma::Atomic {
                        code: 0,
                        operands: outgoing(),
                        result: Some(incoming()),
                        data: None,
                    },
                };
                self.engine.rma(destination, region::target(id), rma, oracle)
            }
        };
        if result.is_err() || matches!(kind, Kind::Inject | Kind::Request) {
            oracle.close(id, result);
        }
    }

    /// Takes back the oldest receive that is unmatched. Returns whether there was one.
    pub(super) fn cancel(&mut self, oracle: &mut Oracle) -> bool {
        let pending =
            oracle.receives.iter().position(|it| it.pid == self.pid && it.state == State::Pending);
        // By id if the oldest pending receive is unmatched, and else by a scan.
        let cancelled = pending.and_then(|id| self.engine.cancel_by_id(id as u64));
        assert!(cancelled.as_ref().is_none_or(|buffer| Some(buffer.id) == pending));
        let cancelled = cancelled.or_else(|| self.engine.cancel(|_| true));
        cancelled.map(|buffer| oracle.receives[buffer.id].state = State::Withdrawn).is_some()
    }

    fn note_eviction(&self, peer: Node, oracle: &mut Oracle) {
        oracle.evictions.push((self.pid, peer));
        oracle.troubled[peer] = true;
        oracle.troubled[oracle.net.borrow().processes[self.pid].node] = true;
    }
}
