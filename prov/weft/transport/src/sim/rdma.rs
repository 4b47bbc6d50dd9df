//! One-sided RDMA on a remote pipe. An access takes effect at a random poll of its initiator's, with
//! no step of the target's. It must overtake no frame, and no frame may overtake it.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::link::SimChannel;
use super::memory::content;
use super::net::{Net, Pid, Socket};
use super::oracle::Message;
use super::region;
use crate::link::api::{BufferAttr, Local, Outcome, QueueId, Rdma, RemoteBuffer, Unavailable};
use crate::wire::{DataKind, Header, Opcode};
use crate::{Lease, Registration, Right, Window};

/// The device addresses of one window.
const WINDOW: u64 = 1 << 40;

struct Access {
    id: usize,
    opcode: Opcode,
    local: u64,
    window: u64,
}

/// The queue for the accesses of one end of a pipe.
struct Queue {
    initiator: Socket,
    id: QueueId,
    /// Whether the target has its end, and whether the initiator has joined that.
    accepted: bool,
    connected: bool,
    accesses: VecDeque<Access>,
}

#[derive(Default)]
pub(super) struct Devices {
    queues: Vec<Queue>,
    /// The address of each window that is exposed.
    windows: HashMap<(Pid, Registration), u64>,
    /// For each access that has begun: its window, and whether it is whole.
    begun: BTreeMap<usize, (u64, bool)>,
    /// Names queues and windows.
    serial: u64,
    /// How many accesses were done, were cut short, and failed.
    pub(super) outcomes: [usize; 3],
}

/// Whether a frame has a place in the order of the program's operations.
fn is_ordered(header: &Header) -> bool {
    use Opcode::{Atomic, Data, Eager, LongEager, Read, Request, Rts, Write};
    match header.opcode() {
        Some(Eager | LongEager | Rts | Request | Write | Read | Atomic) => true,
        Some(Data) => header.data_kind() == Some(DataKind::Write),
        _ => false,
    }
}

impl Devices {
    fn queue(&mut self, initiator: Socket) -> Option<&mut Queue> {
        self.queues.iter_mut().find(|queue| queue.initiator == initiator)
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn is_exposed(&self, window: u64) -> bool {
        self.windows.values().any(|&address| address == window)
    }

    pub(super) fn forget(&mut self, pid: Pid, region: Registration) {
        self.windows.remove(&(pid, region));
    }

    pub(super) fn has_placed(&self, id: usize) -> bool {
        self.begun.get(&id).is_some_and(|&(_, whole)| whole)
    }

    /// Adds what the devices did to the record of an operation that is ending.
    pub(super) fn testify(&self, id: usize, message: &mut Message) {
        let Some(&(window, whole)) = self.begun.get(&id) else { return };
        message.delivered |= whole && region::right(region::target(id).key) == Right::Granted;
        message.denied |= !self.is_exposed(window);
    }

    pub(super) fn check_write(&mut self, socket: Socket, header: &Header) {
        let is_busy = self.queue(socket).is_some_and(|queue| !queue.accesses.is_empty());
        assert!(!(is_busy && is_ordered(header)), "{header:?} may overtake an access");
    }

    pub(super) fn check_closed(&mut self, socket: Socket) {
        let accepts = self.queue(socket.far()).is_some_and(|queue| queue.accepted);
        assert!(self.queue(socket).is_none() && !accepts, "a queue outlives its channel");
    }
}

impl Net {
    /// Whether `socket` has an access that its target's device would answer.
    pub(super) fn has_answerable_access(&mut self, socket: Socket) -> bool {
        let is_there = !self[socket].cut && self[socket.far()].exit.is_none();
        let queue = self.devices.queue(socket);
        is_there && queue.is_some_and(|queue| queue.accepted && !queue.accesses.is_empty())
    }

    fn make_access(&mut self, socket: Socket, access: Access) -> Outcome {
        let Access { id, opcode, local, window } = access;
        assert!(self.memory.copy(Local::Into(&mut [0]), local), "RDMA reached a returned buffer");
        // A long eager message is seen once it has begun.
        let is_seen = |(at, header): (usize, Header)| {
            !is_ordered(&header) || at == 0 && header.is(Opcode::LongEager)
        };
        let mut unread = self[socket].frames.iter().map(|frame| frame.header).enumerate();
        assert!(unread.all(is_seen), "access {id} overtook one of {:?}", self[socket].frames);
        let outcome = match self.devices.is_exposed(window) {
            true if !self.one_in(16) => Outcome::Done,
            false if self.one_in(2) => Outcome::CutShort,
            _ => return Outcome::Failed,
        };
        if outcome == Outcome::Done {
            assert!(
                self.routes[id].replace((socket, opcode)).is_none(),
                "access {id} was made twice"
            );
        }
        self.devices.begun.insert(id, (window, outcome == Outcome::Done));
        outcome
    }
}

impl Rdma for SimChannel {
    fn adopt(&mut self, _: Lease) {}

    fn suits(&mut self, local: Local<'_>, _: BufferAttr) -> bool {
        !local.len().is_multiple_of(8)
    }

    fn open(&mut self) -> Result<QueueId, Unavailable> {
        let net = &mut *self.net.borrow_mut();
        if let Some(queue) = net.devices.queue(self.socket) {
            return Ok(queue.id);
        }
        if net.one_in(16) {
            return Err(Unavailable::ForGood);
        }
        let (initiator, id) = (self.socket, QueueId(net.devices.next_serial()));
        let (accepted, connected, accesses) = Default::default();
        net.devices.queues.push(Queue { initiator, id, accepted, connected, accesses });
        Ok(id)
    }

    fn accept(&mut self, peer: QueueId) -> Option<QueueId> {
        let devices = &mut self.net.borrow_mut().devices;
        if let Some(queue) = devices.queue(self.socket.far()) {
            queue.accepted = queue.id == peer;
        }
        Some(peer)
    }

    fn connect(&mut self, peer: QueueId) -> bool {
        let devices = &mut self.net.borrow_mut().devices;
        devices.queue(self.socket).is_some_and(|queue| {
            assert_eq!(queue.id, peer, "a queue was joined to the end of an earlier one");
            queue.connected = true;
            true
        })
    }

    fn expose(&mut self, window: &Window) -> Option<RemoteBuffer> {
        let net = &mut *self.net.borrow_mut();
        let (name, fresh) =
            ((net[self.socket].pid()?, window.lease.registration), net.devices.next_serial());
        let address = *net.devices.windows.entry(name).or_insert(fresh * WINDOW);
        Some(RemoteBuffer { address, rkey: 1 })
    }

    /// A read's bytes are there at once, but count only once it has taken effect.
    fn start(&mut self, mut local: Local<'_>, _: BufferAttr, remote: RemoteBuffer) -> bool {
        let net = &mut *self.net.borrow_mut();
        if net.one_in(16) {
            return false;
        }
        let (window, offset) = (remote.address / WINDOW * WINDOW, remote.address % WINDOW);
        let id = region::operation(region::ORIGIN + offset);
        assert_eq!(region::target(id).offset, region::ORIGIN + offset, "an access went astray");
        let (address, bytes) = (local.address(), content(id, local.len()));
        let opcode = match local {
            Local::From(source) => {
                assert!(source == bytes, "access {id} writes other bytes");
                Opcode::Write
            }
            Local::Into(room) => {
                room.copy_from_slice(bytes);
                Opcode::Read
            }
            Local::IntoShared(_) => unreachable!("no initiator's buffer is shared"),
        };
        let queue = net.devices.queue(self.socket).filter(|queue| queue.connected);
        let accesses = &mut queue.expect("an access needs a queue that stands").accesses;
        assert!(accesses.iter().all(|it| it.opcode == opcode), "a write may overtake a read");
        accesses.push_back(Access { id, opcode, local: address, window });
        true
    }

    fn poll(&mut self) -> Option<Outcome> {
        let net = &mut *self.net.borrow_mut();
        if !net.has_answerable_access(self.socket) || net.one_in(2) {
            return None;
        }
        let access = net.devices.queue(self.socket)?.accesses.pop_front()?;
        let outcome = net.make_access(self.socket, access);
        net.devices.outcomes[outcome as usize] += 1;
        if outcome != Outcome::Done {
            net.devices.queues.retain(|queue| queue.initiator != self.socket);
        }
        Some(outcome)
    }

    fn close(&mut self) {
        let devices = &mut self.net.borrow_mut().devices;
        devices.queues.retain(|queue| queue.initiator != self.socket);
        devices.queue(self.socket.far()).into_iter().for_each(|queue| queue.accepted = false);
    }
}
