//! What lies between the endpoints: listeners, and pipes that are local or remote.
//!
//! A local pipe is like shared memory: a frame is there once it is written. A remote one is like a
//! socket: handshakes, bytes, acknowledgements and hang-ups each move only when they are carried.
//! What is written beyond its window moves only as the peer reads, and a close may lose that.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Instant;
use std::{fmt, mem};

use fastrand::Rng;

use super::direct::Direct;
use super::memory::Memory;
use super::rdma::Devices;
use crate::link::api::{End, LinkFlags};
use crate::table::Key;
use crate::wire::{Header, Opcode};
use crate::{Address, Error};

/// An address, at which one endpoint after another may live.
pub(super) type Node = usize;

/// One endpoint's process, from its opening to its close or death. It serves as the incarnation.
pub(super) type Pid = usize;

pub(super) fn address(node: Node) -> Address {
    SocketAddr::from((Ipv4Addr::LOCALHOST, node as u16)).into()
}

pub(super) fn node(address: Address) -> Node {
    SocketAddr::from(address).port().into()
}

/// One end of a pipe. The even one opened it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Socket(u32);

impl Socket {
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
    /// By a close that notifies, with all that is within the window on its way.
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
    pid: Option<u32>,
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
    pub(super) handshake_done: bool,
    pub(super) exit: Option<Exit>,
    /// The error that it reads after the last frame that arrived.
    ending: Option<Error>,
    pub(super) parked: bool,
    pub(super) starved: bool,
    pub(super) disconnected: bool,
    pub(super) cut: bool,
    /// Whether a remote close dropped what it had yet to send.
    pub(super) dropped: bool,
    pub(super) direct: Direct,
    /// Whether a close by notify lost frames that were beyond the window.
    pub(super) truncated: bool,
    moving: bool,
}

impl Side {
    pub(super) fn pid(&self) -> Option<Pid> {
        self.pid.map(|pid| pid as Pid)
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
    pub(super) sockets: Vec<Socket>,
    pub(super) ready: Vec<Key>,
    pub(super) pending: VecDeque<Socket>,
    /// The ends that it has let go of one by one, since the last audit.
    pub(super) detached: Vec<Socket>,
    pub(super) stopped: bool,
    /// The times that it has polled its link.
    pub(super) link_polls: usize,
}

pub(super) struct Net {
    pub(super) rng: Rng,
    pub(super) now: Instant,
    pub(super) memory: Memory,
    /// The channels that were closed at their peer's request.
    pub(super) recycled: usize,
    pub(super) devices: Devices,
    pub(super) processes: Vec<Process>,
    pub(super) listeners: Vec<Option<Pid>>,
    /// For each message, the end that wrote its first frame, and that frame's opcode.
    pub(super) routes: Vec<Option<(Socket, Opcode)>>,
    /// The frames that fit in a ring, in a send buffer, and in a receive buffer.
    pub(super) room: u32,
    hosts: usize,
    sides: Vec<Side>,
    /// The ends from which something may be waiting to be carried.
    moving: Vec<Socket>,
}

impl std::ops::Index<Socket> for Net {
    type Output = Side;

    fn index(&self, socket: Socket) -> &Side {
        &self.sides[socket.0 as usize]
    }
}

impl std::ops::IndexMut<Socket> for Net {
    fn index_mut(&mut self, socket: Socket) -> &mut Side {
        &mut self.sides[socket.0 as usize]
    }
}

impl Net {
    /// The nodes are dealt round the hosts.
    pub(super) fn new(rng: Rng, nodes: usize, hosts: usize, room: u32) -> Self {
        let (memory, recycled, devices, processes, routes, sides, moving) = Default::default();
        let (now, listeners) = (Instant::now(), vec![None; nodes]);
        Self {
            rng,
            now,
            memory,
            recycled,
            devices,
            processes,
            listeners,
            routes,
            room,
            hosts,
            sides,
            moving,
        }
    }

    pub(super) fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    pub(super) fn is_local(&self, socket: Socket) -> bool {
        let host = |socket| usize::from(self[socket].node) % self.hosts;
        host(socket) == host(socket.far())
    }

    pub(super) fn spawn(&mut self, node: Node) -> Pid {
        self.processes.push(Process { node, ..Process::default() });
        *self.listeners[node].insert(self.processes.len() - 1)
    }

    pub(super) fn connect(&mut self, pid: Pid, to: Node, key: Key) -> Result<Socket, Error> {
        let socket = Socket(self.sides.len() as u32);
        let node = self.processes[pid].node as u16;
        self.sides.push(Side { node, pid: Some(pid as u32), key: Some(key), ..Side::default() });
        self.sides.push(Side { node: to as u16, ..Side::default() });
        if self.is_local(socket) && self.listeners[to].is_none() {
            self.sides.truncate(socket.0 as usize);
            return Err(Error::Refused);
        }
        self.processes[pid].sockets.push(socket);
        // Now and then a local listener's queue is full.
        if self.is_local(socket) && !self.one_in(8) {
            self.establish(socket);
        }
        self.schedule(socket);
        Ok(socket)
    }

    pub(super) fn is_connecting(&self, socket: Socket) -> bool {
        self[socket.far()].pid.is_none()
    }

    /// Whether `socket` takes frames. A remote one that connects must first have its handshake arrive.
    pub(super) fn stands(&self, socket: Socket) -> bool {
        !self.is_connecting(socket) && (!socket.opened() || self[socket].handshake_done)
    }

    /// The frames of a remote `socket` for which it knows that its peer's kernel has room.
    pub(super) fn window(&self, socket: Socket) -> u32 {
        self[socket].acknowledged + self.room
    }

    fn establish(&mut self, socket: Socket) {
        let Some(pid) = self.listeners[usize::from(self[socket.far()].node)] else {
            self[socket.far()].exit = Some(Exit::Refused);
            return self.end(socket, Error::Refused);
        };
        self[socket.far()].pid = Some(pid as u32);
        self.processes[pid].sockets.push(socket.far());
        if self.is_local(socket) {
            self.finish_handshake(socket);
        }
        self.doorbell(socket);
    }

    pub(super) fn finish_handshake(&mut self, socket: Socket) {
        self[socket].handshake_done = true;
        if let (true, Some(pid), None) =
            (socket.opened(), self[socket.far()].pid(), self[socket.far()].exit)
        {
            self.processes[pid].pending.push_back(socket.far());
        }
    }

    /// Reports `socket` to its engine, if that has it.
    pub(super) fn report(&mut self, socket: Socket) {
        if let (Some(pid), Some(key)) = (self[socket].pid(), self[socket].key) {
            self.processes[pid].ready.push(key);
        }
    }

    /// Reports `socket` if it is parked, and so no longer polled.
    pub(super) fn doorbell(&mut self, socket: Socket) {
        if mem::take(&mut self[socket].parked) {
            self.report(socket);
        }
    }

    /// Tells a writer of room or of a token, if it has asked.
    pub(super) fn report_room(&mut self, socket: Socket) {
        if self[socket].starved {
            self.doorbell(socket);
        }
    }

    pub(super) fn end(&mut self, socket: Socket, error: Error) {
        self[socket].ending.get_or_insert(error);
        self.report(socket);
    }

    /// Closes an end. If a forked child `lingers` with a copy, a local peer is not told.
    pub(super) fn hang_up(&mut self, socket: Socket, exit: Exit, lingers: bool) {
        (self[socket].exit, self[socket].key) = (Some(exit), None);
        if self.is_local(socket) {
            if !lingers {
                self.end(socket.far(), Error::Reset);
            }
        } else if exit == Exit::Abrupt {
            self.lose_after(socket, self[socket].arrived);
            self[socket].dropped = true;
        } else if exit == Exit::Notified && self[socket].written > self.window(socket) + 1 {
            // The disconnect message has room of its own, unless it is behind frames that have none.
            self.lose_after(socket, self.window(socket).max(self[socket].arrived));
            self[socket].truncated = true;
        }
        if self[socket.far()].exit.is_some() {
            (self[socket].frames, self[socket.far()].frames) = Default::default();
        }
        self.schedule(socket);
        self.schedule(socket.far());
    }

    /// Drops the last frames of `socket`, but for the first `safe`.
    fn lose_after(&mut self, socket: Socket, safe: u32) {
        let written = self[socket].written;
        let kept = self.rng.u32(safe..=written);
        let side = &mut self[socket];
        side.frames.truncate((kept - side.consumed) as usize + usize::from(side.partial > 0));
        side.written = kept;
    }

    /// Closes all that a process still has open or waiting.
    pub(super) fn exit(&mut self, pid: Pid, exit: Exit, lingers: bool) {
        self.listeners[self.processes[pid].node].take_if(|listener| *listener == pid);
        self.processes[pid].pending.clear();
        for socket in self.processes[pid].sockets.clone() {
            if self[socket].exit.is_none() {
                self.hang_up(socket, exit, lingers && self[socket].key.is_some());
            }
        }
    }

    /// Loses the network under one of the remote pipes of `pid`.
    pub(super) fn cut(&mut self, pid: Pid) {
        let Some(&socket) = self.rng.choice(&self.processes[pid].sockets) else { return };
        if !self.is_local(socket) && !self.is_connecting(socket) {
            for socket in [socket, socket.far()] {
                self[socket].cut = true;
                self.schedule(socket);
            }
        }
    }

    pub(super) fn schedule(&mut self, socket: Socket) {
        let instant = self.is_local(socket) && !self.is_connecting(socket);
        if !instant && !mem::replace(&mut self[socket].moving, true) {
            self.moving.push(socket);
        }
    }

    /// Carries up to `count` things, on pipes picked at random. Returns whether there were any.
    pub(super) fn carry(&mut self, count: usize) -> bool {
        let mut carried = 0;
        while carried < count && !self.moving.is_empty() {
            let pick = self.rng.usize(..self.moving.len());
            let socket = self.moving[pick];
            if self.advance(socket) {
                carried += 1;
            } else {
                self[socket].moving = false;
                self.moving.swap_remove(pick);
            }
        }
        carried > 0
    }

    /// Carries the next thing from `socket` to its far end, if there is one.
    fn advance(&mut self, socket: Socket) -> bool {
        let (near, far) = (&self[socket], &self[socket.far()]);
        if far.exit.is_some() || far.ending.is_some() || near.pid.is_none() {
            return false;
        }
        if far.pid.is_none() {
            let wanted = near.exit.is_none();
            return wanted && (self.establish(socket), true).1;
        }
        if self.is_local(socket) {
            return false;
        }
        if !near.cut && near.exit.is_none() && self.finish_read(socket) {
            return true;
        }
        let (near, far) = (&self[socket], &self[socket.far()]);
        if near.cut {
            self.end(socket.far(), Error::Os(libc::ETIMEDOUT));
        } else if !near.handshake_done
            && (socket.opened() || near.key.is_some() || near.written > 0)
        {
            self.finish_handshake(socket);
            self.report_room(socket);
        } else if far.acknowledged < far.released && !near.dropped {
            self[socket.far()].acknowledged = far.released;
            self.report_room(socket.far());
        } else if near.arrived < near.written {
            return near.arrived - near.consumed < self.room && (self.deliver(socket), true).1;
        } else if let Some(exit) = near.exit {
            self.end(
                socket.far(),
                if exit == Exit::Refused { Error::Refused } else { Error::Reset },
            );
        } else {
            return false;
        }
        true
    }

    fn deliver(&mut self, socket: Socket) {
        let side = &self[socket];
        let header = side.frames[(side.arrived - side.consumed) as usize].header;
        let (len, partial) = (header.len() as u32, side.partial);
        if header.has(LinkFlags::STREAM) && partial + 1 < len && self.one_in(3) {
            let end = if self.one_in(4) { len.min(partial + 9) } else { len };
            self[socket].partial = self.rng.u32(partial + 1..end);
        } else {
            self[socket].arrived += 1;
            self[socket].partial = 0;
            self.report_room(socket);
        }
        self.doorbell(socket.far());
    }
}
