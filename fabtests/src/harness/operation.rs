//! How an operation is described and posted.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::rc::Rc;

use weft_client::sys::*;
use weft_client::{Atomic, Counter, Endpoint, Error, Remote, Result};

use super::buffer::Buffer;
use super::gpu::{self, OnGpu};
use super::ticket::{Context, Operation};
use super::{Done, Node, Ticket, element_size};

/// Which of libfabric's calls posts an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// `fi_send`, `fi_senddata`, `fi_recv`, `fi_write` and their kin.
    Plain,
    /// `fi_sendv` and its kin, with as many pieces as are allowed.
    Vector,
    /// `fi_sendmsg` and its kin, with as many pieces as are allowed.
    Msg,
    /// `fi_inject`, `fi_inject_write` and their kin.
    Inject,
}

/// What an operation does.
#[derive(Clone, Copy)]
pub(super) enum Verb<'a> {
    Send(&'a [u8]),
    Recv(usize),
    Write(&'a [u8]),
    Read(usize),
    /// With the operands, the values to compare, and whether the old values come back.
    Atomic(Atomic, &'a [u8], Option<&'a [u8]>, bool),
}

/// An operation that is being described.
#[derive(Clone)]
#[must_use]
pub(crate) struct Post<'a> {
    pub(super) node: &'a Node,
    pub(super) endpoint: &'a Endpoint,
    pub(super) verb: Verb<'a>,
    /// The peer, and for an access to its memory, the place.
    pub(super) remote: Remote,
    /// Places with their lengths, which stand for that one.
    pub(super) segments: &'a [(Remote, usize)],
    pub(super) tag: Option<u64>,
    pub(super) ignore: u64,
    pub(super) data: Option<u64>,
    pub(super) form: Form,
    pub(super) flags: u64,
    pub(super) start: Start<'a>,
    /// Memory of the case's own and its descriptor, in place of a buffer of the operation's.
    pub(super) lent: Option<(*mut [u8], *mut c_void)>,
    context: Context,
}

/// When an operation starts.
#[derive(Clone, Copy)]
pub(super) enum Start<'a> {
    Now,
    /// When a counter reaches a threshold.
    Triggered(&'a Counter, u64),
    /// The same, as work of the domain, with its completion counter.
    Deferred(&'a Counter, u64, Option<&'a Counter>),
}

impl Node {
    /// Starts to describe an untagged send.
    pub(crate) fn send<'a>(&'a self, dest: fi_addr_t, payload: &'a [u8]) -> Post<'a> {
        Post::new(self, Verb::Send(payload), NOWHERE).from(dest)
    }

    /// Starts to describe an untagged receive from anyone.
    pub(crate) fn recv(&self, len: usize) -> Post<'_> {
        Post::new(self, Verb::Recv(len), NOWHERE)
    }

    pub(crate) fn write<'a>(&'a self, to: Remote, payload: &'a [u8]) -> Post<'a> {
        Post::new(self, Verb::Write(payload), to)
    }

    pub(crate) fn read(&self, from: Remote, len: usize) -> Post<'_> {
        Post::new(self, Verb::Read(len), from)
    }

    /// Starts to describe an atomic of the base family.
    pub(crate) fn atomic<'a>(&'a self, at: Remote, what: Atomic, operands: &'a [u8]) -> Post<'a> {
        Post::new(self, Verb::Atomic(what, operands, None, false), at)
    }

    pub(crate) fn fetch<'a>(&'a self, at: Remote, what: Atomic, operands: &'a [u8]) -> Post<'a> {
        Post::new(self, Verb::Atomic(what, operands, None, true), at)
    }

    pub(crate) fn compare<'a>(
        &'a self,
        at: Remote,
        what: Atomic,
        operands: &'a [u8],
        compared: &'a [u8],
    ) -> Post<'a> {
        Post::new(self, Verb::Atomic(what, operands, Some(compared), true), at)
    }
}

const NOWHERE: Remote = Remote { peer: FI_ADDR_UNSPEC, addr: 0, key: 0 };

impl<'a> Post<'a> {
    fn new(node: &'a Node, verb: Verb<'a>, remote: Remote) -> Self {
        Self {
            node,
            endpoint: &node.endpoint,
            verb,
            remote,
            segments: &[],
            tag: None,
            ignore: 0,
            data: None,
            form: Form::Plain,
            flags: 0,
            start: Start::Now,
            lent: None,
            context: Rc::default(),
        }
    }

    /// Posts to another endpoint or context, which reports to the node's queue.
    pub(crate) fn via(self, endpoint: &'a Endpoint) -> Self {
        Self { endpoint, ..self }
    }

    /// Has a message or an access take all of `buffer`, which the case keeps until the operation ends.
    pub(crate) fn using(self, buffer: &OnGpu) -> Self {
        self.lending(buffer.memory.raw(), buffer.desc())
    }

    /// The same for any memory and descriptor.
    pub(crate) fn lending(self, memory: *mut [u8], desc: *mut c_void) -> Self {
        Self { lent: Some((memory, desc)), ..self }
    }

    /// Makes it a triggered operation.
    pub(crate) fn after(self, counter: &'a Counter, threshold: u64) -> Self {
        Self { start: Start::Triggered(counter, threshold), form: Form::Msg, ..self }
    }

    /// Makes it deferred work, whose end `counted` counts.
    pub(crate) fn deferred(
        self,
        counter: &'a Counter,
        threshold: u64,
        counted: Option<&'a Counter>,
    ) -> Self {
        Self { start: Start::Deferred(counter, threshold, counted), form: Form::Msg, ..self }
    }

    /// Spreads an access over several places of the same peer.
    pub(crate) fn over(self, segments: &'a [(Remote, usize)]) -> Self {
        Self { segments, form: Form::Msg, ..self }
    }

    pub(crate) fn from(self, peer: fi_addr_t) -> Self {
        Self { remote: Remote { peer, ..self.remote }, ..self }
    }

    pub(crate) fn tag(self, tag: impl Into<Option<u64>>) -> Self {
        Self { tag: tag.into(), ..self }
    }

    pub(crate) fn ignore(self, ignore: u64) -> Self {
        Self { ignore, ..self }
    }

    pub(crate) fn any_tag(self) -> Self {
        self.tag(0).ignore(u64::MAX)
    }

    pub(crate) fn data(self, data: impl Into<Option<u64>>) -> Self {
        Self { data: data.into(), ..self }
    }

    pub(crate) fn form(self, form: Form) -> Self {
        Self { form, ..self }
    }

    /// Sets the flags, and so the form that takes them.
    pub(crate) fn flags(self, flags: u64) -> Self {
        Self { flags, form: Form::Msg, ..self }
    }

    /// Uses the context of an earlier operation, as a claim must.
    pub(crate) fn context_of(self, earlier: &Ticket) -> Self {
        Self { context: Rc::clone(&earlier.0.context), ..self }
    }

    /// Makes the call once.
    pub(crate) fn try_post(&self) -> Result<Ticket> {
        let ticket = self.prepare();
        self.submit(&ticket).map(|()| ticket)
    }

    /// Makes the call, and progress for as long as it gives `FI_EAGAIN`.
    #[track_caller]
    pub(crate) fn attempt(&self) -> Result<Ticket> {
        let (ticket, mut result) = (self.prepare(), Err(Error(FI_EAGAIN)));
        self.node.until("room to post", || {
            if result == Err(Error(FI_EAGAIN)) {
                result = self.submit(&ticket);
            }
            result != Err(Error(FI_EAGAIN))
        });
        result.map(|()| ticket)
    }

    #[track_caller]
    pub(crate) fn post(&self) -> Ticket {
        self.attempt().expect("posting")
    }

    /// Posts, and waits for success.
    #[track_caller]
    pub(crate) fn done(&self) -> Done {
        self.node.wait(&self.post())
    }

    /// Posts and waits. Returns the error, whether the call or the queue gave it, or 0.
    #[track_caller]
    pub(crate) fn error(&self) -> c_int {
        match self.attempt() {
            Ok(ticket) => self.node.outcome(&ticket).error,
            Err(Error(code)) => code,
        }
    }

    fn prepare(&self) -> Ticket {
        let info = &self.node.info;
        let receives = matches!(self.verb, Verb::Recv(_));
        let limit = if receives { info.rx().iov_limit } else { info.tx().iov_limit };
        let single =
            matches!(self.form, Form::Plain | Form::Inject) || self.flags & FI_MULTI_RECV != 0;
        let (pieces, unit) = (if single { 1 } else { limit }, self.unit());
        let (inputs, output) = match self.verb {
            Verb::Send(payload) | Verb::Write(payload) => ([Some(payload), None], None),
            Verb::Recv(len) | Verb::Read(len) => ([None, None], Some(len)),
            Verb::Atomic(_, operands, compared, fetches) => {
                ([Some(operands), compared], fetches.then_some(operands.len()))
            }
        };
        // The other calls are not given descriptors.
        let may_move = self.node.setup.memory
            && self.form != Form::Inject
            && !matches!((self.verb, self.start), (Verb::Atomic(..), _) | (_, Start::Deferred(..)));
        let placed = |buffer: Buffer| {
            let buffer = buffer.moved(may_move.then(|| gpu::next_kind(output.is_some())).flatten());
            buffer.on_gpu.iter().for_each(|on_gpu| on_gpu.register(self.node));
            buffer
        };
        let holding = |input| placed(Buffer::holding(input, pieces, unit));
        Ticket(Rc::new(Operation {
            context: Rc::clone(&self.context),
            inputs: inputs.into_iter().flatten().map(holding).collect(),
            output: output.map(|len| placed(Buffer::new(len, pieces, unit))),
            fetched: output.filter(|_| !receives),
            flags: self.flags,
            entries: RefCell::default(),
            description: RefCell::default(),
        }))
    }

    /// The bytes of an element.
    pub(super) fn unit(&self) -> usize {
        if let Verb::Atomic(what, ..) = self.verb { element_size(what.datatype) } else { 1 }
    }

    fn submit(&self, ticket: &Ticket) -> Result {
        self.call(ticket)?;
        if self.form == Form::Inject || self.flags & FI_INJECT != 0 {
            ticket.scribble();
        }
        if self.form == Form::Inject {
            // An inject has no entry: its return is its end.
            ticket.0.entries.borrow_mut().push_back(Done::default());
        } else {
            self.node.pending.borrow_mut().insert(ticket.context(), ticket.clone());
        }
        Ok(())
    }
}
