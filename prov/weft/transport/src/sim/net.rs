//! What lies between the endpoints: listeners, and pipes that are local or remote.
//!
//! A local pipe is like shared memory: a frame is there once it is written. A remote one is like a
//! socket: greetings, bytes, acknowledgements and hang-ups each move only when they are carried.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Instant;
use std::{fmt, mem};

use fastrand::Rng;

use super::memory::Memory;
use crate::link::api::End;
use crate::protocol::wire::{Header, Opcode};
use crate::table::Key;
use crate::{Address, Error};

/// An address, at which one endpoint after another may live.
pub(super) type Node = usize;

/// One endpoint, from its opening to its close or death. It serves as the incarnation.
pub(super) type Life = usize;

pub(super) fn address(node: Node) -> Address {
    SocketAddr::from((Ipv4Addr::LOCALHOST, node as u16)).into()
}

pub(super) fn node(address: Address) -> Node {
    SocketAddr::from(address).port().into()
}

/// One end of a pipe. The even one opened it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Port(u32);

impl Port {
    pub(super) fn far(self) -> Self {
        Self(self.0 ^ 1)
    }

    fn opened(self) -> bool {
        self.0 & 1 == 0
    }
}

/// Why an end was closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exit {
    /// By a close that notifies, with all bytes on their way.
    Notified,
    /// By a forced close, a close that met its deadline, or death.
    Abrupt,
    /// By a queued disconnect.
    Evicted,
    /// Because the far end had gone.
    Followed,
    /// It was never open: nothing listened, or the listener had stopped.
    Refused,
}

pub(super) struct Frame {
    pub(super) header: Header,
    pub(super) payload: Box<[u8]>,
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.header.opcode().fmt(f)
    }
}

/// An end of a pipe, with the frames that it writes. The counts are of those frames.
#[derive(Debug, Default)]
pub(super) struct Side {
    pub(super) node: u16,
    life: Option<u32>,
    /// The engine's name for it, while the engine has it.
    pub(super) key: Option<Key>,
    /// Those that are not yet consumed.
    pub(super) frames: VecDeque<Frame>,
    pub(super) written: u32,
    pub(super) arrived: u32,
    pub(super) consumed: u32,
    pub(super) released: u32,
    pub(super) acknowledged: u32,
    /// The bytes that have arrived of the next frame.
    pub(super) partial: u32,
    /// Whether the far end knows its incarnation.
    pub(super) introduced: bool,
    pub(super) exit: Option<Exit>,
    /// The error that it reads after the last frame that arrived.
    ending: Option<Error>,
    pub(super) parked: bool,
    pub(super) starved: bool,
    pub(super) notice: bool,
    pub(super) cut: bool,
    /// Whether a remote close dropped what it had yet to send.
    pub(super) dropped: bool,
    moving: bool,
}

impl Side {
    pub(super) fn life(&self) -> Option<Life> {
        self.life.map(|life| life as Life)
    }

    pub(super) fn ending(&self) -> Option<End> {
        self.ending.map(|error| match error {
            Error::Refused => End::Unreached(error),
            _ => End::Lost(error),
        })
    }
}

/// What the system keeps for an endpoint.
#[derive(Default)]
pub(super) struct Process {
    pub(super) node: Node,
    /// Every end that it ever had, or that waited for it.
    pub(super) ports: Vec<Port>,
    pub(super) ready: Vec<Key>,
    pub(super) door: VecDeque<Port>,
    /// The ends that it has let go of one by one, since the last audit.
    pub(super) detached: Vec<Port>,
    pub(super) stopped: bool,
    /// The times that it has asked the system for news.
    pub(super) looks: usize,
}

pub(super) struct Net {
    pub(super) rng: Rng,
    pub(super) now: Instant,
    pub(super) memory: Memory,
    pub(super) processes: Vec<Process>,
    pub(super) listeners: Vec<Option<Life>>,
    /// For each message, the end that wrote its first frame, and that frame's opcode.
    pub(super) routes: Vec<Option<(Port, Opcode)>>,
    /// The frames that fit in a ring, in a send buffer, and in a receive buffer.
    pub(super) room: u32,
    hosts: usize,
    sides: Vec<Side>,
    /// The ends from which something may be waiting to be carried.
    moving: Vec<Port>,
}

impl std::ops::Index<Port> for Net {
    type Output = Side;

    fn index(&self, port: Port) -> &Side {
        &self.sides[port.0 as usize]
    }
}

impl std::ops::IndexMut<Port> for Net {
    fn index_mut(&mut self, port: Port) -> &mut Side {
        &mut self.sides[port.0 as usize]
    }
}

impl Net {
    /// The nodes are dealt round the hosts.
    pub(super) fn new(rng: Rng, nodes: usize, hosts: usize, room: u32) -> Self {
        let (memory, processes, routes, sides, moving) = Default::default();
        let (now, listeners) = (Instant::now(), vec![None; nodes]);
        Self { rng, now, memory, processes, listeners, routes, room, hosts, sides, moving }
    }

    pub(super) fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    pub(super) fn is_local(&self, port: Port) -> bool {
        let host = |port| usize::from(self[port].node) % self.hosts;
        host(port) == host(port.far())
    }

    pub(super) fn spawn(&mut self, node: Node) -> Life {
        self.processes.push(Process { node, ..Process::default() });
        *self.listeners[node].insert(self.processes.len() - 1)
    }

    pub(super) fn dial(&mut self, life: Life, to: Node, key: Key) -> Result<Port, Error> {
        let port = Port(self.sides.len() as u32);
        let node = self.processes[life].node as u16;
        self.sides.push(Side { node, life: Some(life as u32), key: Some(key), ..Side::default() });
        self.sides.push(Side { node: to as u16, ..Side::default() });
        if self.is_local(port) && self.listeners[to].is_none() {
            self.sides.truncate(port.0 as usize);
            return Err(Error::Refused);
        }
        self.processes[life].ports.push(port);
        // Now and then a local listener's queue is full.
        if self.is_local(port) && !self.one_in(8) {
            self.establish(port);
        }
        self.stir(port);
        Ok(port)
    }

    pub(super) fn is_dialling(&self, port: Port) -> bool {
        self[port.far()].life.is_none()
    }

    fn establish(&mut self, port: Port) {
        let Some(life) = self.listeners[usize::from(self[port.far()].node)] else {
            self[port.far()].exit = Some(Exit::Refused);
            return self.end(port, Error::Refused);
        };
        self[port.far()].life = Some(life as u32);
        self.processes[life].ports.push(port.far());
        if self.is_local(port) {
            self.introduce(port);
        }
        self.ring(port);
    }

    pub(super) fn introduce(&mut self, port: Port) {
        self[port].introduced = true;
        if let (true, Some(life), None) =
            (port.opened(), self[port.far()].life(), self[port.far()].exit)
        {
            self.processes[life].door.push_back(port.far());
        }
    }

    /// Reports `port` to its engine, if that has it.
    pub(super) fn report(&mut self, port: Port) {
        if let (Some(life), Some(key)) = (self[port].life(), self[port].key) {
            self.processes[life].ready.push(key);
        }
    }

    /// Reports `port` if it is parked, and so no longer polled.
    pub(super) fn ring(&mut self, port: Port) {
        if mem::take(&mut self[port].parked) {
            self.report(port);
        }
    }

    /// Tells a writer of room or of a token, if it has asked.
    pub(super) fn feed(&mut self, port: Port) {
        if self[port].starved {
            self.ring(port);
        }
    }

    pub(super) fn end(&mut self, port: Port, error: Error) {
        self[port].ending.get_or_insert(error);
        self.report(port);
    }

    /// Closes an end. If a forked child `lingers` with a copy, a local peer is not told.
    pub(super) fn hang_up(&mut self, port: Port, exit: Exit, lingers: bool) {
        (self[port].exit, self[port].key) = (Some(exit), None);
        if self.is_local(port) {
            self.memory.revoke(port);
            if !lingers {
                self.end(port.far(), Error::Reset);
            }
        } else if exit == Exit::Abrupt {
            let (arrived, written) = (self[port].arrived, self[port].written);
            let kept = self.rng.u32(arrived..=written);
            let side = &mut self[port];
            side.frames.truncate((kept - side.consumed) as usize + usize::from(side.partial > 0));
            (side.written, side.dropped) = (kept, true);
        }
        if self[port.far()].exit.is_some() {
            (self[port].frames, self[port.far()].frames) = Default::default();
        }
        self.stir(port);
        self.stir(port.far());
    }

    /// Closes all that a process still has open or waiting.
    pub(super) fn exit(&mut self, life: Life, exit: Exit, lingers: bool) {
        self.listeners[self.processes[life].node].take_if(|listener| *listener == life);
        self.processes[life].door.clear();
        for port in self.processes[life].ports.clone() {
            if self[port].exit.is_none() {
                self.hang_up(port, exit, lingers && self[port].key.is_some());
            }
        }
    }

    /// Loses the network under one of the remote pipes of `life`.
    pub(super) fn cut(&mut self, life: Life) {
        let Some(&port) = self.rng.choice(&self.processes[life].ports) else { return };
        if !self.is_local(port) && !self.is_dialling(port) {
            for port in [port, port.far()] {
                self[port].cut = true;
                self.stir(port);
            }
        }
    }

    pub(super) fn stir(&mut self, port: Port) {
        let instant = self.is_local(port) && !self.is_dialling(port);
        if !instant && !mem::replace(&mut self[port].moving, true) {
            self.moving.push(port);
        }
    }

    /// Carries up to `count` things, on pipes picked at random. Returns whether there were any.
    pub(super) fn carry(&mut self, count: usize) -> bool {
        let mut carried = 0;
        while carried < count && !self.moving.is_empty() {
            let pick = self.rng.usize(..self.moving.len());
            let port = self.moving[pick];
            if self.advance(port) {
                carried += 1;
            } else {
                self[port].moving = false;
                self.moving.swap_remove(pick);
            }
        }
        carried > 0
    }

    /// Carries the next thing from `port` to its far end, if there is one.
    fn advance(&mut self, port: Port) -> bool {
        let (near, far) = (&self[port], &self[port.far()]);
        if far.exit.is_some() || far.ending.is_some() || near.life.is_none() {
            return false;
        }
        if far.life.is_none() {
            let wanted = near.exit.is_none();
            return wanted && (self.establish(port), true).1;
        }
        if self.is_local(port) {
            return false;
        }
        if near.cut {
            self.end(port.far(), Error::Os(libc::ETIMEDOUT));
        } else if !near.introduced && (port.opened() || near.key.is_some() || near.written > 0) {
            self.introduce(port);
        } else if far.acknowledged < far.released && !near.dropped {
            self[port.far()].acknowledged = far.released;
            self.feed(port.far());
        } else if near.arrived < near.written {
            return near.arrived - near.consumed < self.room && (self.deliver(port), true).1;
        } else if let Some(exit) = near.exit {
            self.end(port.far(), if exit == Exit::Refused { Error::Refused } else { Error::Reset });
        } else {
            return false;
        }
        true
    }

    fn deliver(&mut self, port: Port) {
        let side = &self[port];
        let header = side.frames[(side.arrived - side.consumed) as usize].header;
        let (len, partial) = (header.len() as u32, side.partial);
        if header.opcode() == Some(Opcode::Data) && partial + 1 < len && self.one_in(3) {
            self[port].partial = self.rng.u32(partial + 1..len);
        } else {
            self[port].arrived += 1;
            self[port].partial = 0;
            self.feed(port);
        }
        self.ring(port.far());
    }
}
