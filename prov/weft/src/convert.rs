//! The framework's types in the transport's terms, and back.

use std::net::SocketAddr;

use weft_core::{self as core, RecvOp, SendOp};
use weft_transport::{self as transport, Address, Label, Queue, Selector};

use crate::errno;

pub(crate) struct Send(pub(crate) SendOp);

impl transport::SendBuffer for Send {
    #[inline(always)]
    fn size(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    fn run(&self, offset: usize) -> &[u8] {
        self.0.chunk(offset)
    }
}

pub(crate) struct Recv(pub(crate) RecvOp);

impl transport::RecvBuffer for Recv {
    #[inline(always)]
    fn capacity(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    fn run_mut(&mut self, offset: usize) -> &mut [u8] {
        self.0.chunk_mut(offset)
    }

    #[inline(always)]
    fn carve(&mut self, len: usize) -> Option<Self> {
        self.0.carve(len).map(Self)
    }
}

pub(crate) struct Done<'a, 'b>(pub(crate) &'a mut core::Completions<'b>);

impl transport::Completions<Send, Recv> for Done<'_, '_> {
    #[inline(always)]
    fn sent(&mut self, Send(op): Send, result: Result<(), transport::Error>) {
        match result {
            Ok(()) => self.0.sent(op),
            Err(cause) => self.0.send_failed(op, errno::explain(cause)),
        }
    }

    #[inline(always)]
    fn received(&mut self, Recv(op): Recv, result: Result<&transport::Envelope, transport::Error>) {
        match result {
            Ok(message) => self.0.received(op, envelope::<Address>(message)),
            Err(cause) => self.0.recv_failed(op, errno::explain(cause)),
        }
    }
}

#[inline(always)]
fn queue(tagged: bool) -> Queue {
    if tagged { Queue::Tagged } else { Queue::Untagged }
}

#[inline(always)]
pub(crate) fn label(core::Header { tagged, tag, data }: core::Header) -> Label {
    Label { queue: queue(tagged), tag, data }
}

#[inline(always)]
pub(crate) fn selector(core::Filter { tagged, tag, ignore, source }: core::Filter<'_>) -> Selector {
    Selector {
        queue: queue(tagged),
        tag,
        ignore,
        source: source.map(|peer| (*peer.address).into()),
    }
}

#[inline(always)]
pub(crate) fn envelope<A: From<Address> + Into<SocketAddr>>(
    message: &transport::Envelope,
) -> core::Envelope<A> {
    let &transport::Envelope { source, tag, data, len } = message;
    core::Envelope { source: source.into(), tag, data, len }
}

#[inline(always)]
pub(crate) fn level(level: core::Level) -> transport::Level {
    match level {
        core::Level::Inject => transport::Level::Inject,
        core::Level::Transmit => transport::Level::Transmit,
        core::Level::Delivery => transport::Level::Delivery,
        core::Level::Match => transport::Level::Match,
    }
}
