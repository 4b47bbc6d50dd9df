//! The endpoints, and all that a program or fate can do to them.

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::ledger::{Kind, Ledger, Receive, State};
use super::link::{Shared, SimLink};
use super::memory::{Incoming, Outgoing, content};
use super::net::{self, Exit, Life, Net, Node};
use super::region;
use crate::protocol::Engine;
use crate::{
    ActiveMessage, Config, Disconnect, Envelope, EpAddr, Label, Queue, Rma, Selector, Stats, Token,
    Wait,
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
    /// Polls, without a system call.
    Poll,
    Progress,
    Sleep,
    Evict(Node),
    Close(Disconnect),
    Kill {
        child_lingers: bool,
    },
    Restart,
    /// Stops the process, or lets it go on.
    Stop(bool),
    Cut,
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
}

pub(super) struct Endpoint {
    pub(super) life: Life,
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
    pub(super) ledger: Ledger,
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
        let net = Net::new(Rng::with_seed(seed), plan.nodes, plan.hosts, plan.room);
        let net = Rc::new(RefCell::new(net));
        let ledger = Ledger::new(&net, plan.nodes);
        let mut world = Self { plan, net, ledger, endpoints: Vec::new(), reports: Vec::new() };
        world.endpoints = (0..plan.nodes).map(|node| Some(world.open(node))).collect();
        world
    }

    fn open(&mut self, node: Node) -> Endpoint {
        let life = self.net.borrow_mut().spawn(node);
        self.ledger.ended.push(false);
        let mut config = Config::new(Ipv4Addr::LOCALHOST.into());
        config.unexpected_budget = self.plan.budget;
        let mut engine = Engine::new(SimLink::new(&self.net, life), &config, self.net.borrow().now);
        let (peers, (log, handled)) = (engine.peers.clone(), mpsc::channel());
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
        engine.handlers.register(REQUEST, Box::new(on_request));
        let on_reply = |_: &mut Token, message: ActiveMessage<'_>| {
            assert_eq!(message.payload, content(message.args[1] as usize, message.payload.len()));
        };
        engine.handlers.register(REPLY, Box::new(on_reply));
        Endpoint { life, engine, asleep: None, destinations: Vec::new(), handled }
    }

    /// Whether the endpoint at `node` would run if it were given a processor.
    pub(super) fn is_runnable(&self, node: Node) -> bool {
        let (net, Some(endpoint)) = (self.net.borrow(), &self.endpoints[node]) else {
            return false;
        };
        let process = &net.processes[endpoint.life];
        let readable = !process.ready.is_empty() || !process.door.is_empty();
        let due = |alarm: Option<Instant>| readable || alarm.is_some_and(|at| at <= net.now);
        !process.stopped && endpoint.asleep.is_none_or(due)
    }

    /// Has `action` happen at `node`, if it can.
    pub(super) fn act(&mut self, node: Node, action: Action) {
        let life = self.endpoints[node].as_ref().map(|endpoint| endpoint.life);
        match (action, life) {
            (Action::Carry(count), _) => _ = self.net.borrow_mut().carry(count),
            (Action::Wait(time), _) => self.net.borrow_mut().now += time,
            (Action::Restart, None) => self.endpoints[node] = Some(self.open(node)),
            (Action::Restart, _) | (_, None) => {}
            (Action::Stop(stop), Some(life)) => {
                self.net.borrow_mut().processes[life].stopped = stop
            }
            (Action::Cut, Some(life)) => {
                self.ledger.troubled.fill(true);
                self.net.borrow_mut().cut(life);
            }
            (Action::Kill { child_lingers }, Some(life)) => {
                (self.ledger.ended[life], self.ledger.troubled[node]) = (true, true);
                self.net.borrow_mut().exit(life, Exit::Abrupt, child_lingers);
                self.endpoints[node] = None;
            }
            (_, Some(life)) if self.net.borrow().processes[life].stopped => {}
            (Action::Poll | Action::Progress | Action::Sleep, _) if !self.is_runnable(node) => {}
            (Action::Close(how), _) => self.close(node, how),
            _ => self.endpoints[node].as_mut().unwrap().call(action, &mut self.ledger),
        }
    }

    fn close(&mut self, node: Node, how: Disconnect) {
        let mut endpoint = self.endpoints[node].take().unwrap();
        (self.ledger.ended[endpoint.life], self.ledger.troubled[node]) = (true, true);
        let before = self.before_close(&endpoint);
        let stats = endpoint.engine.close(how);
        self.audit_close(&endpoint, how, &before);
        self.reports.push(stats);
        // The ledger objects to anything that these calls bring forth.
        endpoint.call(Action::Progress, &mut self.ledger);
    }
}

impl Endpoint {
    /// Makes one of a program's calls.
    fn call(&mut self, action: Action, ledger: &mut Ledger) {
        let now = ledger.net.borrow().now + POLL;
        ledger.net.borrow_mut().now = now;
        self.asleep = None;
        match action {
            Action::Post { to, kind, tag, len } => self.post(to, kind, tag, len, ledger),
            Action::Recv { from, tag, capacity } => {
                let (id, selector) = (ledger.receives.len(), selector(from, tag));
                let (life, state) = (self.life, State::Pending);
                ledger.receives.push(Receive { life, selector, state, message: None });
                let split = ledger.net.borrow_mut().rng.usize(..=4 * capacity);
                self.engine.recv(
                    selector,
                    Incoming { id, bytes: vec![0; capacity], split },
                    ledger,
                );
            }
            Action::Discard => {
                if let Some(claim) = self.engine.claim(&selector(None, None)) {
                    let id = ledger.deliver(self.life, claim.envelope(), &[]);
                    ledger.messages[id].denied = true;
                    self.engine.settle(claim, None, ledger);
                }
            }
            Action::Cancel => _ = self.cancel(ledger),
            Action::Fence(peer) => self.engine.fence(net::address(peer)).unwrap(),
            Action::Evict(peer) => {
                if self.engine.peers.disconnect(net::address(peer)) {
                    self.note_eviction(peer, ledger);
                }
            }
            Action::Poll => _ = self.engine.poll(&now, ledger),
            Action::Progress | Action::Sleep => {
                self.engine.attend(now, ledger);
                self.engine.poll(&now, ledger);
                if let Action::Sleep = action
                    && let Wait::Sleep(timeout) = self.engine.arm(now)
                {
                    self.asleep = Some(timeout.map(|timeout| now + timeout));
                }
            }
            _ => unreachable!("{action:?} is not a call"),
        }
        while let Ok((envelope, payload)) = self.handled.try_recv() {
            ledger.deliver(self.life, &envelope, &payload);
            if envelope.tag == EVICT {
                self.note_eviction(net::node(envelope.source), ledger);
            }
        }
    }

    fn post(&mut self, to: Node, kind: Kind, tag: u64, len: usize, ledger: &mut Ledger) {
        let id = ledger.open(self.life, to, kind, tag, len);
        let label = Label { queue: Queue::Tagged, tag, data: Some(id as u64) };
        let known = self.destinations.len();
        self.destinations.extend((known..=to).map(|node| EpAddr::new(net::address(node))));
        let (destination, payload) = (&mut self.destinations[to], content(id, len));
        let net = Rc::clone(&ledger.net);
        let split = net.borrow_mut().rng.usize(..=4 * len);
        let outgoing = || net.borrow_mut().memory.outgoing(id, len, split);
        let incoming = || Incoming { id, bytes: vec![0; len], split };
        let result = match kind {
            Kind::Inject => self.engine.inject(destination, label, payload),
            Kind::Request => {
                let message = ActiveMessage { handler: REQUEST, args: [tag, id as u64], payload };
                self.engine.request(destination, message)
            }
            Kind::Send(level) => self.engine.send(destination, label, outgoing(), level, ledger),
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
                self.engine.rma(destination, region::target(id), rma, ledger)
            }
        };
        if result.is_err() || matches!(kind, Kind::Inject | Kind::Request) {
            ledger.close(id, result);
        }
    }

    /// Takes back the oldest receive that is unmatched. Returns whether there was one.
    pub(super) fn cancel(&mut self, ledger: &mut Ledger) -> bool {
        let cancelled = self.engine.cancel(|_| true);
        cancelled.map(|buffer| ledger.receives[buffer.id].state = State::Withdrawn).is_some()
    }

    fn note_eviction(&self, peer: Node, ledger: &mut Ledger) {
        ledger.evictions.push((self.life, peer));
        ledger.troubled[peer] = true;
        ledger.troubled[ledger.net.borrow().processes[self.life].node] = true;
    }
}
