//! Sends and receives: how one is described, posted and ended.

#![allow(unsafe_code)]

use std::cell::{RefCell, UnsafeCell};
use std::collections::VecDeque;
use std::ffi::c_int;
use std::rc::Rc;

use weft_client::sys::*;
use weft_client::{Error, Message, Result};

use super::buffer::{Buffer, piece};
use super::{Node, pattern};

/// Which of libfabric's calls posts an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// `fi_send`, `fi_senddata`, `fi_recv` and their tagged kin.
    Plain,
    /// `fi_sendv` and its kin, with as many pieces as are allowed.
    Vector,
    /// `fi_sendmsg` and its kin, with as many pieces as are allowed.
    Msg,
    /// `fi_inject`, `fi_injectdata` and their tagged kin.
    Inject,
}

/// An entry of the completion queue.
#[derive(Clone, Debug, Default)]
pub(crate) struct Done {
    /// A positive code, or 0 for success.
    pub(crate) error: c_int,
    pub(crate) flags: u64,
    pub(crate) len: usize,
    pub(crate) overflow: usize,
    pub(crate) tag: u64,
    pub(crate) data: u64,
    pub(crate) source: fi_addr_t,
    /// What a receive's buffer held when the entry was read.
    pub(crate) bytes: Vec<u8>,
}

impl Done {
    pub(crate) fn of(entry: &fi_cq_tagged_entry) -> Self {
        let fi_cq_tagged_entry { flags, len, tag, data, .. } = *entry;
        Self { flags, len, tag, data, source: FI_ADDR_NOTAVAIL, ..Self::default() }
    }

    /// Checks that the message was `pattern(seed, len)`.
    #[track_caller]
    pub(crate) fn assert_pattern(&self, seed: usize, len: usize) {
        assert_eq!(self.len, len, "the length of message {seed}");
        assert!(self.bytes == pattern(seed, len), "message {seed}, of {len} bytes, is wrong");
    }
}

/// A posted operation.
#[derive(Clone)]
pub(crate) struct Ticket(Rc<Operation>);

struct Operation {
    context: Rc<UnsafeCell<fi_context2>>,
    buffer: Buffer,
    sends: bool,
    flags: u64,
    entries: RefCell<VecDeque<Done>>,
}

impl Ticket {
    pub(crate) fn context(&self) -> usize {
        self.0.context.get() as usize
    }

    /// Whether an entry has been read, and not yet taken.
    pub(crate) fn is_done(&self) -> bool {
        !self.0.entries.borrow().is_empty()
    }

    /// Everything that the buffer holds now.
    pub(crate) fn snapshot(&self) -> Vec<u8> {
        self.0.buffer.snapshot()
    }

    /// Overwrites the buffer.
    pub(crate) fn scribble(&self) {
        self.0.buffer.scribble();
    }

    pub(super) fn take(&self) -> Done {
        self.0.entries.borrow_mut().pop_front().expect("an entry")
    }

    /// Keeps an entry, and returns whether it is the operation's last.
    #[track_caller]
    pub(super) fn record(&self, entry: &fi_cq_tagged_entry, mut done: Done) -> bool {
        let Operation { buffer, sends, flags, entries, .. } = &*self.0;
        let multi = flags & FI_MULTI_RECV != 0;
        if *sends {
            buffer.scribble();
        } else if flags & (FI_PEEK | FI_DISCARD) != 0 {
            buffer.received(0);
        } else if multi && done.error == 0 && done.len > 0 {
            done.bytes = buffer.at(entry.buf as usize, done.len);
        } else if !multi && matches!(done.error, 0 | FI_ETRUNC) {
            done.bytes = buffer.received(done.len);
        }
        let last = !multi || done.flags & FI_MULTI_RECV != 0;
        entries.borrow_mut().push_back(done);
        last
    }
}

/// An operation that is being described.
#[derive(Clone)]
#[must_use]
pub(crate) struct Post<'a> {
    node: &'a Node,
    /// `None` for a receive.
    payload: Option<&'a [u8]>,
    len: usize,
    peer: fi_addr_t,
    tag: Option<u64>,
    ignore: u64,
    data: Option<u64>,
    form: Form,
    flags: u64,
    context: Rc<UnsafeCell<fi_context2>>,
}

impl<'a> Post<'a> {
    pub(super) fn send(node: &'a Node, dest: fi_addr_t, payload: &'a [u8]) -> Self {
        Self { payload: Some(payload), peer: dest, ..Self::recv(node, payload.len()) }
    }

    pub(super) fn recv(node: &'a Node, len: usize) -> Self {
        Self {
            node,
            payload: None,
            len,
            peer: FI_ADDR_UNSPEC,
            tag: None,
            ignore: 0,
            data: None,
            form: Form::Plain,
            flags: 0,
            context: Rc::default(),
        }
    }

    pub(crate) fn from(self, peer: fi_addr_t) -> Self {
        Self { peer, ..self }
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
        let limit = if self.payload.is_some() { info.tx().iov_limit } else { info.rx().iov_limit };
        let single =
            matches!(self.form, Form::Plain | Form::Inject) || self.flags & FI_MULTI_RECV != 0;
        let pieces = if single { 1 } else { limit };
        Ticket(Rc::new(Operation {
            context: Rc::clone(&self.context),
            buffer: match self.payload {
                Some(payload) => Buffer::holding(payload, pieces),
                None => Buffer::new(self.len, pieces),
            },
            sends: self.payload.is_some(),
            flags: self.flags,
            entries: RefCell::default(),
        }))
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

    fn call(&self, ticket: &Ticket) -> Result {
        let Self { peer, ignore, .. } = *self;
        let (ep, context) = (&self.node.endpoint, ticket.context());
        let buf = ticket.0.buffer.pieces().next().expect("a piece");
        let iov: Vec<_> = ticket.0.buffer.pieces().map(|memory| piece(memory)).collect();
        let (tag, data) = (self.tag.unwrap_or(0), self.data.unwrap_or(0));
        let message = Message { iov: &iov, addr: peer, tag, ignore, context, data };
        let flags = self.flags | self.data.map_or(0, |_| FI_REMOTE_CQ_DATA);
        let (tagged, with_data) = (self.tag.is_some(), self.data.is_some());

        // SAFETY: the node keeps the buffer until the operation ends or the endpoint closes.
        unsafe {
            if self.payload.is_none() {
                return match (self.form, tagged) {
                    (Form::Plain, false) => ep.recv(buf, peer, context),
                    (Form::Plain, true) => ep.trecv(buf, peer, tag, ignore, context),
                    (Form::Vector, false) => ep.recvv(&iov, peer, context),
                    (Form::Vector, true) => ep.trecvv(&iov, peer, tag, ignore, context),
                    (Form::Msg, false) => ep.recvmsg(&message, flags),
                    (Form::Msg, true) => ep.trecvmsg(&message, flags),
                    (Form::Inject, _) => panic!("a receive cannot be injected"),
                };
            }
            match (self.form, tagged, with_data) {
                (Form::Plain, false, false) => ep.send(buf, peer, context),
                (Form::Plain, false, true) => ep.senddata(buf, data, peer, context),
                (Form::Plain, true, false) => ep.tsend(buf, peer, tag, context),
                (Form::Plain, true, true) => ep.tsenddata(buf, data, peer, tag, context),
                (Form::Vector, false, false) => ep.sendv(&iov, peer, context),
                (Form::Vector, true, false) => ep.tsendv(&iov, peer, tag, context),
                (Form::Vector, _, true) => panic!("no vector call takes data"),
                (Form::Msg, false, _) => ep.sendmsg(&message, flags),
                (Form::Msg, true, _) => ep.tsendmsg(&message, flags),
                (Form::Inject, false, false) => ep.inject(&*buf, peer),
                (Form::Inject, false, true) => ep.injectdata(&*buf, data, peer),
                (Form::Inject, true, false) => ep.tinject(&*buf, peer, tag),
                (Form::Inject, true, true) => ep.tinjectdata(&*buf, data, peer, tag),
            }
        }
    }
}
