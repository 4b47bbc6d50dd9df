//! A caller, a listener and an acceptor, under seeded delays, refusals, deaths and shutdowns.

use std::net::SocketAddr;

use fastrand::Rng;

use super::*;

const CALLER: usize = 0;
const LISTENER: usize = 1;
const ACCEPTOR: usize = 2;

fn address(node: usize) -> Address {
    SocketAddr::from(([127, 0, 0, 1], node as u16)).into()
}

struct World {
    rng: Rng,
    /// `None` before a node opens and after it has gone.
    managers: [Option<Manager>; 3],
    events: [Vec<Event>; 3],
    /// By sender and receiver.
    wires: [[VecDeque<Message>; 3]; 3],
    /// Whether the first has the second in its peer list.
    peers: [[bool; 3]; 3],
    losses: [Option<Error>; 3],
    call: Option<Call>,
    /// One step in this many is a fault. With 0 there is none.
    faults: u32,
}

impl World {
    fn new(seed: u64, faults: u32) -> Self {
        let mut caller = Manager::caller(seed);
        caller.connect(address(LISTENER), b"hello").unwrap();
        let (events, wires, peers, losses, call) = Default::default();
        let managers = [Some(caller), Some(Manager::listener()), None];
        Self { rng: Rng::with_seed(seed), managers, events, wires, peers, losses, call, faults }
    }

    fn fault(&mut self) -> bool {
        self.faults > 0 && self.rng.u32(..self.faults) == 0
    }

    fn step(&mut self) {
        let (node, other) = (self.rng.usize(..3), self.rng.usize(..3));
        let Some(mut manager) = self.managers[node].take() else { return };
        let dies = self.fault();
        match self.rng.u8(..4) {
            0 => manager.flush(|to, message| self.send(node, to, message)),
            1 => self.deliver(&mut manager, other, node),
            2 if self.fault() => _ = manager.shutdown(),
            _ => self.answer(&mut manager, node),
        }
        self.events[node].extend(std::iter::from_fn(|| manager.event()));
        if dies {
            self.losses[node] = self.rng.bool().then_some(Error::Reset);
        } else {
            self.managers[node] = Some(manager);
        }
    }

    fn send(&mut self, from: usize, to: Address, message: &Message) -> Result<(), Error> {
        let to = usize::from(SocketAddr::from(to).port());
        if self.rng.u8(..3) == 0 {
            return Err(Error::Busy);
        }
        // A link refuses at once, or else tells of a departure later.
        if self.managers[to].is_none() && !self.peers[from][to] && self.rng.bool() {
            return Err(Error::Refused);
        }
        (self.peers[from][to], self.peers[to][from]) = (true, true);
        self.wires[from][to].push_back(Message::decode(message.encode(0)).unwrap());
        Ok(())
    }

    fn deliver(&mut self, manager: &mut Manager, from: usize, to: usize) {
        if let Some(message) = self.wires[from][to].pop_front() {
            manager.received(address(from), message);
        } else if self.managers[from].is_none() && std::mem::take(&mut self.peers[to][from]) {
            manager.departed(address(from), self.losses[from]);
        }
    }

    /// What the server's program does.
    fn answer(&mut self, manager: &mut Manager, node: usize) {
        if node == ACCEPTOR {
            _ = manager.accept(b"welcome");
        } else if let (Some(&Event::Requested(call, _)), None) =
            (self.events[node].first(), self.call)
        {
            self.call = Some(call);
            if !self.fault() {
                self.managers[ACCEPTOR] = Some(Manager::acceptor(call));
                manager.refer(call, address(ACCEPTOR)).unwrap();
            }
            if self.managers[ACCEPTOR].is_none() || self.fault() {
                manager.reject(call, b"no").unwrap();
            }
        }
    }

    /// Runs with faults for a while, and then without until all is quiet.
    fn run(mut self) -> Self {
        (0..self.rng.u32(..200)).for_each(|_| self.step());
        self.faults = 0;
        (0..1500).for_each(|_| self.step());
        self
    }

    fn state(&self, node: usize) -> Option<State> {
        self.managers[node].as_ref().map(|manager| manager.state)
    }
}

#[test]
fn without_faults_both_sides_connect_and_have_the_data() {
    for seed in 0..200 {
        let World { events, .. } = World::new(seed, 0).run();
        let call = Call { caller: address(CALLER), id: seed };
        assert_eq!(events[LISTENER], [Event::Requested(call, b"hello".into())]);
        assert_eq!(events[CALLER], [Event::Connected(address(ACCEPTOR), b"welcome".into())]);
        assert_eq!(events[ACCEPTOR], [Event::Connected(address(CALLER), vec![])]);
    }
}

#[test]
fn no_side_is_left_waiting_or_connected_alone() {
    let mut outcomes = std::collections::HashSet::new();
    for seed in 0..5000 {
        let world = World::new(seed, [8, 30, 100][seed as usize % 3]).run();
        for (node, other) in [(CALLER, ACCEPTOR), (ACCEPTOR, CALLER)] {
            let events = &world.events[node][..];
            outcomes.extend(events.last().map(std::mem::discriminant));
            let sound = match (world.state(node), events) {
                (Some(State::Connected(_)), [Event::Connected(..)]) => {
                    world.state(other) == Some(State::Connected(address(node)))
                }
                (None | Some(State::Over), [Event::Connected(..), Event::Ended(_)])
                | (
                    None | Some(State::Over),
                    [Event::Rejected(_) | Event::Failed(_) | Event::Ended(None)],
                )
                | (None, [] | [Event::Connected(..)]) => true,
                _ => false,
            };
            assert!(sound, "seed {seed}, node {node}: {:?} after {events:?}", world.state(node));
        }
    }
    assert_eq!(outcomes.len(), 4, "the faults did not lead to every kind of end");
}
