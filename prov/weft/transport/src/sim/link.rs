//! The contract of a link, kept over the simulated [`Net`], with every liberty that it allows.

use std::cell::RefCell;
use std::mem;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::net::{self, Exit, Frame, Net, Pid, Socket};
use super::region;
use crate::buffer::gather;
use crate::link::api::{
    BufferAttr, Capabilities, Channel, CmaError, CompletionToken, End, Full, Incarnation, Inline,
    Link, LinkFlags, Local, Parked, Piece, Rdma, RemoteAccess, RemoteBuffer, Split,
};
use crate::table::Key;
use crate::wire::{Header, MAX_EAGER, Opcode};
use crate::{Access, Address, Disconnect, Error, Level, LinkKind, Registration, SendBuffer};

/// How long a parking may stay uncertain.
pub(super) const GRACE: Duration = Duration::from_millis(1);

/// The one deadline of a close.
pub(super) const DEADLINE: Duration = Duration::from_secs(5);

/// Marks the token of an RDMA read.
const READ: u64 = 1 << 63;

/// Marks a token that waits for the window, and not for an acknowledgement.
const WINDOW: u64 = 1 << 40;

/// The [`Net::room`] of the worlds that have no RDMA.
pub(super) const PLAIN_ROOM: u32 = 5;

pub(super) type Shared = Rc<RefCell<Net>>;

pub(super) struct SimChannel {
    pub(super) net: Shared,
    pub(super) socket: Socket,
    local: bool,
    /// The bytes read of the frame that is shown.
    offset: usize,
    /// Whether the hang-up is noticed. A local one is not, until the channel is serviced.
    serviced: bool,
    /// Whether the engine has been shown a reason to let go of it.
    ended: bool,
    /// Whether the frame that is shown asks it to disconnect.
    asked: bool,
    /// The pipe's [`progress`](Self::progress) when a write or a token first had to wait.
    starved_at: Option<u32>,
    grace_ends: Option<Instant>,
}

impl SimChannel {
    fn new(net: &Shared, socket: Socket) -> Self {
        let (net, local) = (Rc::clone(net), net.borrow().is_local(socket));
        let (offset, ended, asked, starved_at, grace_ends) = Default::default();
        Self { net, socket, local, offset, serviced: !local, ended, asked, starved_at, grace_ends }
    }

    /// Grows with all that a writer can wait for.
    fn progress(&self, net: &Net) -> u32 {
        let side = &net[self.socket];
        let left = if self.local { 0 } else { side.arrived };
        left + side.acknowledged + side.direct.reads_done + u32::from(net.stands(self.socket))
    }

    /// In some worlds the remote pipes are plain sockets.
    fn has_device(&self) -> bool {
        !self.local && self.net.borrow().room != PLAIN_ROOM
    }

    fn is_full(&self) -> bool {
        let net = self.net.borrow();
        let side = &net[self.socket];
        let left = if self.local { side.released } else { side.arrived };
        !net.stands(self.socket) || side.written - left >= net.room
    }

    /// Whether so many frames are sure to arrive with no step of the peer's.
    fn admits(&self, frames: u32) -> bool {
        self.local || frames <= self.net.borrow().window(self.socket)
    }

    fn starve(&mut self) {
        let progress = self.progress(&self.net.borrow());
        self.starved_at.get_or_insert(progress);
    }

    /// The next frame's header, and how many of its bytes have arrived, unless all those are read.
    fn next(&self, net: &Net) -> Option<(Header, usize)> {
        let far = &net[self.socket.far()];
        let header = far.frames.front()?.header;
        let partial = far.partial as usize;
        match far.consumed < far.arrived {
            true => Some((header, header.len())),
            false => (partial > self.offset).then_some((header, partial)),
        }
    }

    fn push(&self, header: Header, payload: Box<[u8]>) -> u32 {
        assert_eq!(header.len(), payload.len());
        let net = &mut *self.net.borrow_mut();
        net.devices.check_write(self.socket, &header);
        use Opcode::{Atomic, Eager, LongEager, Read, Request, Rts, Write};
        if let Some(first @ (Eager | LongEager | Rts | Request | Write | Read | Atomic)) =
            header.opcode()
        {
            let id = match (first, header.args()[1]) {
                (Write | Read | Atomic, offset) => region::operation(offset),
                (_, id) => id as usize,
            };
            let earlier = net.routes[id].replace((self.socket, first));
            let retried = matches!(first, Write | Read) && self.local && !header.is_exposed();
            assert!(earlier.is_none() || retried, "a message was written twice");
        }
        let side = &mut net[self.socket];
        assert!(!side.disconnected, "a frame follows the disconnect message");
        side.disconnected = header.opcode() == Some(Opcode::Disconnect);
        side.frames.push_back(Frame { header, payload });
        side.written += 1;
        if self.local {
            side.arrived += 1;
            net.doorbell(self.socket.far());
        }
        net.schedule(self.socket);
        net[self.socket].written
    }
}

impl Channel for SimChannel {
    fn kind(&self) -> LinkKind {
        LinkKind::Shm
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_eager: 2 * MAX_EAGER,
            max_chunk: 7000,
            remote_read: match self.local {
                true => Some(RemoteAccess::Cma),
                false => self.has_device().then_some(RemoteAccess::Rdma),
            },
            cheap_poll: self.local && self.net.borrow().room.is_multiple_of(2),
        }
    }

    fn incarnation(&self) -> Option<Incarnation> {
        let far = &self.net.borrow()[self.socket.far()];
        far.pid().filter(|_| far.handshake_done).map(|pid| pid as Incarnation)
    }

    fn hosts_merge(&self) -> bool {
        let net = self.net.borrow();
        !self.local && net[self.socket].pid() < net[self.socket.far()].pid()
    }

    fn holds_descriptor(&self) -> bool {
        !self.local && !self.has_device()
    }

    fn takes_at_once(&mut self, _: usize) -> bool {
        !self.local && self.net.borrow_mut().one_in(2)
    }

    fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<CompletionToken>, Full> {
        let is_admitted = self.admits(self.net.borrow()[self.socket].written + 1);
        let can_wait = header.has(LinkFlags::EXPENDABLE | LinkFlags::AWAITED);
        if self.is_full() || !is_admitted && !can_wait {
            self.starve();
            return Err(Full);
        }
        let mut bytes = Vec::with_capacity(payload.size());
        gather(payload, |_, run| bytes.extend_from_slice(run));
        let frames = self.push(header, bytes.into());
        let token = u64::from(frames) | if level > Level::Inject { 0 } else { WINDOW };
        Ok((level > Level::Inject || !is_admitted).then_some(CompletionToken(token)))
    }

    fn inline(&mut self) -> Option<&mut impl Inline> {
        self.local.then_some(self)
    }

    fn write_last(&mut self, header: Header) -> Result<(), Full> {
        if self.net.borrow().is_connecting(self.socket) {
            return Err(Full);
        }
        // It then counts as following its peer, which excuses no loss and no error.
        self.ended |= self.asked;
        self.net.borrow_mut().recycled += usize::from(self.asked);
        self.push(header, Box::default());
        Ok(())
    }

    fn is_complete(&mut self, CompletionToken(token): CompletionToken) -> bool {
        let count = {
            let net = self.net.borrow();
            match token & (READ | WINDOW) {
                READ => net[self.socket].direct.reads_done,
                WINDOW => net.window(self.socket),
                _ => net[self.socket].acknowledged,
            }
        };
        let reached = u64::from(count) >= token & !(READ | WINDOW);
        if !reached {
            self.starve();
        }
        reached
    }

    fn peek(&mut self) -> Result<Option<Header>, End> {
        let net = &mut *self.net.borrow_mut();
        let ending = net[self.socket].ending().filter(|_| self.serviced);
        let Some((header, _)) = self.next(net) else {
            self.ended |= ending.is_some();
            return ending.map_or(Ok(None), Err);
        };
        let opcode = header.opcode().expect("engines write known opcodes");
        self.ended |= opcode == Opcode::Disconnect;
        self.asked = opcode == Opcode::Recycle;
        Ok(Some(header.with_len(header.len() - self.offset)))
    }

    fn read(&mut self, into: &mut [u8]) -> usize {
        let net = self.net.borrow();
        let Some((header, arrived)) = self.next(&net) else { return 0 };
        assert!(self.offset + into.len() <= header.len(), "a read goes beyond its frame");
        let len = into.len().min(arrived - self.offset);
        into[..len]
            .copy_from_slice(&net[self.socket.far()].frames[0].payload[self.offset..][..len]);
        self.offset += len;
        len
    }

    fn consume(&mut self) {
        let far = &mut self.net.borrow_mut()[self.socket.far()];
        assert!(far.consumed < far.arrived, "a frame was consumed before it had arrived");
        far.frames.pop_front();
        far.consumed += 1;
        (self.offset, self.asked) = (0, false);
    }

    fn release(&mut self) {
        let (net, far) = (&mut *self.net.borrow_mut(), self.socket.far());
        net[far].released = net[far].consumed;
        if self.local {
            net[far].acknowledged = net[far].released;
            net.report_room(far);
            self.grace_ends = net.one_in(4).then(|| net.now + GRACE);
        }
        net.schedule(self.socket);
        net.schedule(far);
    }

    fn cma_expose(&mut self, access: Access) -> bool {
        access == Access::Read || !self.net.borrow_mut().one_in(8)
    }

    fn cma_copy(
        &mut self,
        local: Local<'_>,
        address: u64,
        split: Option<Split>,
    ) -> Result<(), CmaError> {
        self.net.borrow_mut().cma_copy(self.socket, local, address, split.map(|it| it.whole))?;
        split.inspect(|split| _ = self.write(split.request, &[][..], Level::Inject));
        Ok(())
    }

    fn cma_revoke(&mut self) {
        self.net.borrow_mut()[self.socket].direct.revoked = true;
    }

    fn cma_claim(&mut self) -> Option<Piece> {
        self.net.borrow()[self.socket].direct.offered.map(|(piece, _)| piece)
    }

    fn cma_help(&mut self, local: Option<Local<'_>>) {
        self.net.borrow_mut().cma_help(self.socket, local);
    }

    fn register(&mut self, bytes: &[u8], _: BufferAttr) -> Option<RemoteBuffer> {
        self.net.borrow_mut().register(self.socket, bytes)
    }

    fn deregister(&mut self, buffer: RemoteBuffer) {
        let removed = self.net.borrow_mut()[self.socket].direct.registered.remove(&buffer.address);
        assert!(removed, "a buffer was deregistered twice");
    }

    fn rdma_read(
        &mut self,
        from: RemoteBuffer,
        into: &mut [u8],
        _: BufferAttr,
    ) -> Option<CompletionToken> {
        let number = self.net.borrow_mut().start_read(self.socket, from.address, into)?;
        Some(CompletionToken(READ | u64::from(number)))
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        self.has_device().then_some(self)
    }

    fn park(&mut self) -> Parked {
        let net = &mut *self.net.borrow_mut();
        let progress = self.progress(net);
        let has_room = self.starved_at.take_if(|&mut at| at != progress).is_some();
        if has_room
            || self.next(net).is_some()
            || self.serviced && net[self.socket].ending().is_some()
        {
            return Parked::No;
        }
        // An access takes effect only when it is polled for.
        if net.has_answerable_access(self.socket) {
            return Parked::For(GRACE);
        }
        // Until its grace has ended, it misses every doorbell.
        if let Some(end) = self.grace_ends.filter(|&end| end > net.now) {
            return Parked::For(end - net.now);
        }
        (net[self.socket].parked, net[self.socket].starved) = (true, self.starved_at.is_some());
        Parked::Yes
    }

    fn unpark(&mut self) {
        self.net.borrow_mut()[self.socket].parked = false;
    }
}

/// It declines at random, so that frames take the two paths in any mix.
impl Inline for SimChannel {
    fn has_inline_room(&self, _: usize) -> bool {
        !self.is_full() && !self.net.borrow_mut().one_in(4)
    }

    fn write_inline(&mut self, header: Header, payload: &[u8]) {
        self.push(header, payload.into());
    }

    fn peek_inline(&self) -> Option<Header> {
        let net = &mut *self.net.borrow_mut();
        self.next(net).map(|(header, _)| header).filter(|_| !net.one_in(4))
    }

    fn take_inline(&mut self, into: &mut [u8]) {
        assert_eq!(self.read(into), into.len());
        self.consume();
    }

    fn release_inline(&mut self) {
        self.release();
    }
}

pub(super) struct SimLink {
    net: Shared,
    pid: Pid,
    /// Whether a poll has seen the listener since it was last found empty.
    readable: bool,
    /// Whether an accept has found no descriptor, and whether the next connect will find none.
    pub(super) lacked_descriptor: bool,
    pub(super) lacks_descriptor: bool,
    listening: bool,
    closed: bool,
}

impl SimLink {
    fn holds_descriptors(&self) -> bool {
        let net = self.net.borrow();
        let is_held = |&socket: &Socket| net[socket].key.is_some() && !net.is_local(socket);
        net.room == PLAIN_ROOM && net.processes[self.pid].sockets.iter().any(is_held)
    }

    pub(super) fn new(net: &Shared, pid: Pid) -> Self {
        Self {
            net: Rc::clone(net),
            pid,
            readable: false,
            lacked_descriptor: false,
            lacks_descriptor: false,
            listening: true,
            closed: false,
        }
    }
}

impl Link for SimLink {
    type Channel = SimChannel;

    fn connect(&mut self, to: Address, key: Key) -> Result<SimChannel, Error> {
        if mem::take(&mut self.lacks_descriptor) && self.holds_descriptors() {
            return Err(Error::Os(libc::EMFILE));
        }
        let socket = self.net.borrow_mut().connect(self.pid, net::node(to), key)?;
        Ok(SimChannel::new(&self.net, socket))
    }

    fn poll(&mut self, ready: &mut Vec<Key>) {
        let process = &mut self.net.borrow_mut().processes[self.pid];
        process.link_polls += 1;
        assert!(process.link_polls < 1 << 20, "an endpoint polls for what will not come");
        ready.append(&mut process.ready);
        self.readable = true;
    }

    fn accept(&mut self, key: Key) -> Option<(SimChannel, Address)> {
        let mut net = self.net.borrow_mut();
        self.readable &= !net.processes[self.pid].pending.is_empty();
        let socket = self.readable.then(|| net.processes[self.pid].pending.pop_front())??;
        net[socket].key = Some(key);
        if net.is_local(socket) {
            net.finish_handshake(socket);
        }
        if net[socket].ending().is_some() {
            net.report(socket);
        }
        net.schedule(socket);
        let peer = net::address(net[socket.far()].node.into());
        drop(net);
        Some((SimChannel::new(&self.net, socket), peer))
    }

    fn lacked_descriptor(&mut self) -> bool {
        mem::take(&mut self.lacked_descriptor)
    }

    fn service(&mut self, channel: &mut SimChannel, _: Key) {
        channel.serviced |= self.net.borrow()[channel.socket].ending().is_some();
    }

    fn probe(&mut self, channel: &mut SimChannel) -> bool {
        let mut net = self.net.borrow_mut();
        let far = &net[channel.socket.far()];
        let dead = channel.local && far.pid().is_some() && far.exit.is_some();
        if dead {
            let reported = mem::take(&mut net.processes[self.pid].ready);
            net.end(channel.socket, Error::Reset);
            net.processes[self.pid].ready = reported;
            channel.serviced = true;
        }
        !dead
    }

    fn is_connected(&mut self, channel: &mut SimChannel) -> bool {
        self.net.borrow()[channel.socket.far()].exit.is_none()
    }

    fn timeout(&self) -> Option<Duration> {
        None
    }

    fn forget_region(&mut self, region: Registration) {
        self.net.borrow_mut().devices.forget(self.pid, region);
    }

    fn stop_listening(&mut self) {
        let net = &mut *self.net.borrow_mut();
        net.listeners[net.processes[self.pid].node] = None;
        self.listening = false;
    }

    fn detach(&mut self, channel: SimChannel) {
        assert!(self.listening, "close frees channels one by one");
        let mut net = self.net.borrow_mut();
        net.devices.check_closed(channel.socket);
        let exit = if channel.ended { Exit::Followed } else { Exit::Evicted };
        net.hang_up(channel.socket, exit, false);
        net.processes[self.pid].detached.push(channel.socket);
    }

    fn detach_all(&mut self, channels: Vec<SimChannel>, how: Disconnect) {
        assert!(!self.listening, "channels are freed while more can come in");
        assert!(!mem::replace(&mut self.closed, true), "a close has more than one deadline");
        let net = &mut *self.net.borrow_mut();
        let mut late = false;
        for &SimChannel { socket, local, .. } in &channels {
            net.devices.check_closed(socket);
            let stuck = !local && net[socket].cut;
            let notified = how == Disconnect::Notify && !stuck;
            late |= how == Disconnect::Notify && stuck;
            net.hang_up(socket, if notified { Exit::Notified } else { Exit::Abrupt }, false);
        }
        if late {
            net.now += DEADLINE;
        }
        let left = |&socket: &Socket| net[socket].key.is_some();
        assert!(!net.processes[self.pid].sockets.iter().any(left), "close left a channel open");
        net.exit(
            self.pid,
            if how == Disconnect::Notify { Exit::Refused } else { Exit::Abrupt },
            false,
        );
    }
}
