//! The oracle: a record of every operation, against which each completion is checked as it happens.

use std::collections::BTreeMap;

use super::link::Shared;
use super::memory::{Incoming, Outgoing, content};
use super::net::{self, Exit, Net, Node, Pid, Socket};
use crate::wire::Opcode;
use crate::{Completions, Envelope, Error, Level, Memory, Selector, Sender};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Send(Level),
    Inject,
    Request,
    Write,
    Read,
    Atomic,
}

impl Kind {
    fn is_rma(self) -> bool {
        matches!(self, Self::Write | Self::Read | Self::Atomic)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Pending,
    Succeeded,
    Failed,
    /// It was turned down with "try again", or cancelled.
    Withdrawn,
}

#[derive(Debug)]
pub(super) struct Message {
    pub(super) from: Pid,
    pub(super) to: Node,
    pub(super) kind: Kind,
    pub(super) tag: u64,
    pub(super) len: usize,
    pub(super) state: State,
    /// Whether a receive, a discard, a handler or a region has had it.
    pub(super) delivered: bool,
    /// Whether it was discarded, or its region withdrawn.
    pub(super) denied: bool,
}

#[derive(Debug)]
pub(super) struct Receive {
    pub(super) pid: Pid,
    pub(super) selector: Selector,
    pub(super) state: State,
    pub(super) message: Option<usize>,
}

pub(super) struct Oracle {
    pub(super) net: Shared,
    /// A message carries its index here as its word of data.
    pub(super) messages: Vec<Message>,
    pub(super) receives: Vec<Receive>,
    /// The targets of the writes that are under way.
    pub(super) regions: BTreeMap<usize, Vec<u8>>,
    /// For each process, whether it is over.
    pub(super) ended: Vec<bool>,
    /// For each node, whether it was ever down, or lost a connection while it was up.
    pub(super) troubled: Vec<bool>,
    /// Who has queued a disconnect of whom.
    pub(super) evictions: Vec<(Pid, Node)>,
}

/// Whether what `socket` writes may go astray though both its endpoints live.
pub(super) fn is_broken(net: &Net, socket: Socket) -> bool {
    net[socket].cut
        || [socket, socket.far()].iter().any(|&end| net[end].exit == Some(Exit::Evicted))
}

impl Oracle {
    pub(super) fn new(net: &Shared, nodes: usize) -> Self {
        let (messages, receives, regions, ended, evictions) = Default::default();
        let troubled = vec![false; nodes];
        Self { net: Shared::clone(net), messages, receives, regions, ended, troubled, evictions }
    }

    pub(super) fn open(&mut self, from: Pid, to: Node, kind: Kind, tag: u64, len: usize) -> usize {
        let (state, delivered, denied) = (State::Pending, false, false);
        self.messages.push(Message { from, to, kind, tag, len, state, delivered, denied });
        self.net.borrow_mut().routes.push(None);
        self.messages.len() - 1
    }

    /// Ends the sending of a message.
    pub(super) fn close(&mut self, id: usize, result: Result<(), Error>) {
        let (net, message) = (self.net.borrow(), &mut self.messages[id]);
        assert!(!self.ended[message.from], "a send ended after close: {message:?}");
        assert_eq!(message.state, State::Pending, "a send ended twice: {message:?}");
        net.devices.testify(id, message);
        let socket = net.routes[id].map(|(socket, _)| socket);
        message.state = match result {
            Ok(()) => State::Succeeded,
            Err(Error::Busy) => State::Withdrawn,
            Err(_) => State::Failed,
        };
        let received = message.delivered && !message.denied && !message.kind.is_rma();
        let justified = match (result, socket) {
            (Ok(()), _) if message.kind.is_rma() => message.delivered,
            // A close may answer for a receive that it then drops.
            (Ok(()), Some(socket)) if message.kind == Kind::Send(Level::Match) => {
                message.delivered || net[socket.far()].exit.is_some()
            }
            (Ok(()), _) => socket.is_some(),
            (Err(Error::Denied), _) => message.denied,
            (Err(Error::Os(libc::EFAULT | libc::EPERM)), Some(socket)) => {
                message.kind.is_rma() && net.is_local(socket) && !message.delivered
            }
            (Err(Error::Busy), _) => socket.is_none(),
            (Err(Error::Protocol), _) => false,
            (Err(_), None) => self.troubled[message.to],
            (Err(_), Some(socket)) if is_broken(&net, socket) => true,
            // A receiver may close the moment that it has its message.
            (Err(_), Some(socket)) if received => net[socket.far()].dropped,
            (Err(_), Some(socket)) => net[socket.far()].exit.is_some(),
        };
        assert!(justified, "message {id} ended with {result:?} for no reason: {message:?}");
    }

    /// Notes that `pid` was given `envelope` and `bytes`, and returns the message's index.
    pub(super) fn deliver(&mut self, pid: Pid, envelope: &Envelope, bytes: &[u8]) -> usize {
        assert!(!self.ended[pid], "a message was delivered after close: {envelope:?}");
        let id = envelope.data.expect("every message has data") as usize;
        let (net, message) = (self.net.borrow(), &mut self.messages[id]);
        assert!(!message.delivered, "message {id} was delivered twice");
        message.delivered = true;
        let sent = (net::address(net.processes[message.from].node), message.tag, message.len);
        assert_eq!((envelope.source, envelope.tag, envelope.len), sent);
        assert_eq!(net.processes[pid].node, message.to, "message {id} went astray");
        let len = bytes.len().min(message.len);
        assert!(bytes[..len] == *content(id, len), "message {id} is corrupt: {message:?}");
        id
    }

    /// Whether a receive may fail: its message was cut short, or its source vanished.
    fn may_fail(&self, Receive { pid, selector, .. }: &Receive) -> bool {
        let net = self.net.borrow();
        let wanted = |socket: Socket| {
            let source = net::address(net[socket].node.into());
            net[socket.far()].pid() == Some(*pid) && selector.source.is_none_or(|s| s == source)
        };
        let cut_short = self.messages.iter().zip(&net.routes).any(|(message, route)| {
            let Some((socket, Opcode::Rts | Opcode::LongEager)) = *route else { return false };
            let matches = (message.tag ^ selector.tag) & !selector.ignore == 0;
            wanted(socket) && matches && !message.delivered && net[socket.far()].exit.is_some()
        });
        let vanished = net.processes[*pid].sockets.iter().any(|socket| {
            let far = &net[socket.far()];
            wanted(socket.far()) && (far.cut || far.truncated || far.exit == Some(Exit::Abrupt))
        });
        cut_short || vanished && selector.source.is_some()
    }
}

impl Completions<Outgoing, Incoming> for Oracle {
    fn sent(&mut self, buffer: Outgoing, result: Result<(), Error>) {
        if self.messages[buffer.id].kind != Kind::Atomic {
            self.close(buffer.id, result);
        }
    }

    fn fetched(&mut self, buffer: Incoming, result: Result<(), Error>) {
        let (id, len) = (buffer.id, buffer.bytes.len());
        assert!(result.is_err() || buffer.holds(content(id, len)), "fetch {id} is corrupt");
        self.close(id, result);
    }

    fn received_from(
        &mut self,
        buffer: Incoming,
        sender: &mut Sender,
        tag: u64,
        data: Option<u64>,
        len: usize,
    ) {
        let name = [1, net::node(sender.address) as u64];
        assert!([[0; 2], name].contains(&sender.cache), "{sender:?} has another source's cache");
        sender.cache = name;
        self.received(buffer, Ok(&Envelope { source: sender.address, tag, data, len }));
    }

    fn memory(&mut self) -> &mut dyn Memory {
        self
    }

    fn received(&mut self, buffer: Incoming, result: Result<&Envelope, Error>) {
        let receive = &self.receives[buffer.id];
        assert!(!self.ended[receive.pid], "a receive ended after close: {receive:?}");
        assert_eq!(receive.state, State::Pending, "a receive ended twice: {receive:?}");
        let (state, message) = match result {
            Ok(envelope) => {
                let matches = receive.selector.pattern().matches(envelope.tag, &envelope.source);
                assert!(matches, "{receive:?} took {envelope:?}");
                (State::Succeeded, Some(self.deliver(receive.pid, envelope, &buffer.bytes)))
            }
            Err(error) => {
                let justified = error != Error::Protocol && self.may_fail(receive);
                assert!(justified, "{receive:?} failed with {error:?} for no reason");
                (State::Failed, None)
            }
        };
        (self.receives[buffer.id].state, self.receives[buffer.id].message) = (state, message);
    }
}
