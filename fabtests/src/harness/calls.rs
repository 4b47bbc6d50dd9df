//! The libfabric call for each kind and form of operation.

#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use weft_client::sys::*;
use weft_client::{Atomic, AtomicMessage, Counter, Message, Object, Result, RmaMessage};

use super::buffer::{Buffer, piece};
use super::gpu::OnGpu;
use super::operation::{Start, Verb};
use super::{Form, Post, Ticket};

/// The arrays at which a call's arguments point.
struct Lists {
    iov: Vec<iovec>,
    rma_iov: Vec<fi_rma_iov>,
    operands: Vec<fi_ioc>,
    compared: Vec<fi_ioc>,
    results: Vec<fi_ioc>,
    rma_ioc: Vec<fi_rma_ioc>,
}

impl Post<'_> {
    pub(super) fn call(&self, ticket: &Ticket) -> Result {
        let (lists, context) = (self.lists(ticket), ticket.context());
        let mut flags = self.flags | self.data.map_or(0, |_| FI_REMOTE_CQ_DATA);
        match self.start {
            Start::Now => {}
            Start::Triggered(counter, threshold) => {
                let trigger = [counter.as_raw().expose_provenance(), threshold as usize, 0];
                let triggered = fi_triggered_context { event_type: FI_TRIGGER_THRESHOLD, trigger };
                // SAFETY: the context has room, and is not yet lent.
                unsafe { ticket.0.context.get().cast::<fi_triggered_context>().write(triggered) };
                flags |= FI_TRIGGER;
            }
            Start::Deferred(counter, threshold, counted) => {
                let (op_type, op) = self.work(&lists, context, flags);
                let work = ticket.0.context.get();
                let request = fi_deferred_work {
                    threshold,
                    triggering_cntr: counter.as_raw(),
                    completion_cntr: counted.map_or(null_mut(), Counter::as_raw),
                    op_type,
                    op: (&raw const *op).expose_provenance(),
                    ..Default::default()
                };
                ticket.0.description.replace(vec![op, Box::new(lists)]);
                // SAFETY: the node keeps the ticket, and so the request with all that it points at.
                return unsafe {
                    work.write(request);
                    self.node.domain.control(FI_QUEUE_WORK, work.cast())
                };
            }
        }
        let buffer = ticket.buffer();
        let desc = buffer.on_gpu.as_ref().map_or(null_mut(), OnGpu::desc);
        let buf = self.lent.unwrap_or((buffer.pieces().next().expect("a piece"), desc));
        // SAFETY: the node keeps the buffers until the operation ends or the endpoint closes.
        unsafe {
            match self.verb {
                Verb::Send(_) | Verb::Recv(_) => self.call_message(buf, &lists, context, flags),
                Verb::Write(_) | Verb::Read(_) => self.call_rma(buf, &lists, context, flags),
                Verb::Atomic(what, ..) => self.call_atomic(what, &lists, context, flags),
            }
        }
    }

    fn lists(&self, ticket: &Ticket) -> Lists {
        let len = self.lent.map_or(ticket.buffer().len(), |(memory, _)| memory.len());
        let (one, unit) = ([(self.remote, len)], self.unit());
        let segments = if self.segments.is_empty() { &one } else { self.segments };
        let segments = || segments.iter().map(|&(at, len)| (at.addr, len, at.key));
        let elements = |buffer: Option<&Buffer>| {
            let pieces = buffer.into_iter().flat_map(Buffer::pieces);
            pieces.map(|piece| fi_ioc { addr: piece.cast(), count: piece.len() / unit }).collect()
        };
        Lists {
            iov: match self.lent {
                Some((memory, _)) => vec![piece(memory)],
                None => ticket.buffer().pieces().map(|memory| piece(memory)).collect(),
            },
            rma_iov: segments().map(|(addr, len, key)| fi_rma_iov { addr, len, key }).collect(),
            operands: elements(ticket.0.inputs.first()),
            compared: elements(ticket.0.inputs.get(1)),
            results: elements(ticket.0.output.as_ref()),
            rma_ioc: segments()
                .map(|(addr, len, key)| fi_rma_ioc { addr, count: len / unit, key })
                .collect(),
        }
    }

    fn message<'a>(&self, lists: &'a Lists, context: usize) -> Message<'a> {
        let (tag, data) = (self.tag.unwrap_or(0), self.data.unwrap_or(0));
        Message { iov: &lists.iov, addr: self.remote.peer, tag, ignore: self.ignore, context, data }
    }

    fn rma_message<'a>(&self, lists: &'a Lists, context: usize) -> RmaMessage<'a> {
        let Message { iov, addr, data, .. } = self.message(lists, context);
        RmaMessage { iov, addr, rma_iov: &lists.rma_iov, context, data }
    }

    fn atomic_message<'a>(
        &self,
        atomic: Atomic,
        lists: &'a Lists,
        context: usize,
    ) -> AtomicMessage<'a> {
        let Message { addr, data, .. } = self.message(lists, context);
        AtomicMessage { iov: &lists.operands, addr, rma_iov: &lists.rma_ioc, atomic, context, data }
    }

    /// The type and the structure of the operation as deferred work.
    fn work(&self, lists: &Lists, context: usize, flags: u64) -> (c_uint, Box<dyn Any>) {
        let (ep, message, desc) =
            (self.endpoint.as_raw(), self.message(lists, context), null_mut());
        let untagged = || Box::new(fi_op_msg { ep, msg: message.untagged(), flags });
        let tagged = || Box::new(fi_op_tagged { ep, msg: message.tagged(), flags });
        let rma = || Box::new(fi_op_rma { ep, msg: self.rma_message(lists, context).raw(), flags });
        match (self.verb, self.tag) {
            (Verb::Send(_), None) => (FI_OP_SEND, untagged()),
            (Verb::Send(_), Some(_)) => (FI_OP_TSEND, tagged()),
            (Verb::Recv(_), None) => (FI_OP_RECV, untagged()),
            (Verb::Recv(_), Some(_)) => (FI_OP_TRECV, tagged()),
            (Verb::Write(_), _) => (FI_OP_WRITE, rma()),
            (Verb::Read(_), _) => (FI_OP_READ, rma()),
            (Verb::Atomic(what, _, compared, fetches), _) => {
                let msg = self.atomic_message(what, lists, context).raw();
                let (msg_iov, iov_count) = (lists.results.as_ptr().cast_mut(), lists.results.len());
                let fetch = fi_msg_fetch { msg_iov, desc, iov_count };
                let compare = fi_msg_compare { msg_iov: lists.compared.as_ptr(), desc, iov_count };
                if compared.is_some() {
                    let op = fi_op_compare_atomic { ep, msg, fetch, compare, flags };
                    (FI_OP_COMPARE_ATOMIC, Box::new(op))
                } else if fetches {
                    (FI_OP_FETCH_ATOMIC, Box::new(fi_op_fetch_atomic { ep, msg, fetch, flags }))
                } else {
                    (FI_OP_ATOMIC, Box::new(fi_op_atomic { ep, msg, flags }))
                }
            }
        }
    }

    /// # Safety
    /// The buffers last until the operation ends or the endpoint closes.
    unsafe fn call_message(
        &self,
        (buf, desc): (*mut [u8], *mut c_void),
        lists: &Lists,
        context: usize,
        flags: u64,
    ) -> Result {
        let (ep, message) = (self.endpoint.described(desc), self.message(lists, context));
        let Message { iov, addr: peer, tag, ignore, data, .. } = message;
        let (tagged, with_data) = (self.tag.is_some(), self.data.is_some());
        // SAFETY: the buffers last until the operation ends or the endpoint closes.
        unsafe {
            if matches!(self.verb, Verb::Recv(_)) {
                return match (self.form, tagged) {
                    (Form::Plain, false) => ep.recv(buf, peer, context),
                    (Form::Plain, true) => ep.trecv(buf, peer, tag, ignore, context),
                    (Form::Vector, false) => ep.recvv(iov, peer, context),
                    (Form::Vector, true) => ep.trecvv(iov, peer, tag, ignore, context),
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
                (Form::Vector, false, false) => ep.sendv(iov, peer, context),
                (Form::Vector, true, false) => ep.tsendv(iov, peer, tag, context),
                (Form::Vector, _, true) => panic!("no vector call takes data"),
                (Form::Msg, false, _) => ep.sendmsg(&message, flags),
                (Form::Msg, true, _) => ep.tsendmsg(&message, flags),
                (Form::Inject, false, false) => self.endpoint.inject(&*buf, peer),
                (Form::Inject, false, true) => self.endpoint.injectdata(&*buf, data, peer),
                (Form::Inject, true, false) => self.endpoint.tinject(&*buf, peer, tag),
                (Form::Inject, true, true) => self.endpoint.tinjectdata(&*buf, data, peer, tag),
            }
        }
    }

    /// # Safety
    /// The buffers last until the operation ends or the endpoint closes.
    unsafe fn call_rma(
        &self,
        (buf, desc): (*mut [u8], *mut c_void),
        lists: &Lists,
        context: usize,
        flags: u64,
    ) -> Result {
        let (ep, at, message) =
            (self.endpoint.described(desc), self.remote, self.rma_message(lists, context));
        // SAFETY: the buffers last until the operation ends or the endpoint closes.
        unsafe {
            match (self.verb, self.form, self.data) {
                (Verb::Read(_), Form::Plain, None) => ep.read(buf, at, context),
                (Verb::Read(_), Form::Vector, None) => ep.readv(&lists.iov, at, context),
                (Verb::Read(_), Form::Msg, None) => ep.readmsg(&message, flags),
                (Verb::Write(_), Form::Plain, None) => ep.write(buf, at, context),
                (Verb::Write(_), Form::Plain, Some(data)) => ep.writedata(buf, data, at, context),
                (Verb::Write(_), Form::Vector, None) => ep.writev(&lists.iov, at, context),
                (Verb::Write(_), Form::Msg, _) => ep.writemsg(&message, flags),
                (Verb::Write(_), Form::Inject, None) => self.endpoint.inject_write(&*buf, at),
                (Verb::Write(_), Form::Inject, Some(data)) => {
                    self.endpoint.inject_writedata(&*buf, data, at)
                }
                _ => panic!("there is no such call"),
            }
        }
    }

    /// # Safety
    /// The buffers last until the operation ends or the endpoint closes.
    unsafe fn call_atomic(
        &self,
        what: Atomic,
        lists: &Lists,
        context: usize,
        flags: u64,
    ) -> Result {
        let (ep, at, message) =
            (self.endpoint, self.remote, self.atomic_message(what, lists, context));
        let Lists { operands, compared, results, .. } = lists;
        assert!(self.data.is_none() || self.form == Form::Msg, "only a message has data");
        // SAFETY: the buffers last until the operation ends or the endpoint closes.
        unsafe {
            match (self.form, compared.first(), results.first()) {
                (Form::Plain, _, None) => ep.atomic(operands[0], at, what, context),
                (Form::Vector, _, None) => ep.atomicv(operands, at, what, context),
                (Form::Msg, _, None) => ep.atomicmsg(&message, flags),
                (Form::Inject, _, None) => ep.inject_atomic(operands[0], at, what),
                (Form::Plain, None, Some(result)) => {
                    ep.fetch_atomic(operands[0], result.addr, at, what, context)
                }
                (Form::Vector, None, _) => ep.fetch_atomicv(operands, results, at, what, context),
                (Form::Msg, None, _) => ep.fetch_atomicmsg(&message, results, flags),
                (Form::Plain, Some(compare), Some(result)) => {
                    ep.compare_atomic(operands[0], compare.addr, result.addr, at, what, context)
                }
                (Form::Vector, ..) => {
                    ep.compare_atomicv(operands, compared, results, at, what, context)
                }
                (Form::Msg, ..) => ep.compare_atomicmsg(&message, compared, results, flags),
                (Form::Inject, ..) => panic!("a fetch cannot be injected"),
            }
        }
    }
}
