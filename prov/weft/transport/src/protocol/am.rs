//! The program's own active messages: requests, replies, and the table of their handlers.

use super::Engine;
use super::answer::Answer;
use super::connection::Connection;
use super::pool::Pool;
use super::wire::{Header, MAX_INJECT, Opcode, Violation};
use crate::link::api::{Channel, Link};
use crate::{Address, Completions, EpAddr, Error, RecvBuffer, SendBuffer};

/// A message that runs a handler where it arrives. It is ordered with matched messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActiveMessage<'a> {
    /// The index of the handler. A message for one that is not registered ends its connection.
    pub handler: u8,
    /// Words for the handler.
    pub args: [u64; 2],
    /// At most [`MAX_INJECT`] bytes.
    pub payload: &'a [u8],
}

impl ActiveMessage<'_> {
    fn header(&self, opcode: Opcode) -> Result<Header, Error> {
        let fits = self.payload.len() <= MAX_INJECT;
        fits.then(|| Header::new(opcode, self.handler, self.args, self.payload.len()))
            .ok_or(Error::TooLong)
    }
}

/// What a handler has besides its message.
#[derive(Debug)]
pub struct Token {
    source: Address,
    may_reply: bool,
    reply: Option<(Header, Vec<u8>)>,
}

impl Token {
    /// The sender, which is in the peer list.
    pub fn source(&self) -> Address {
        self.source
    }

    /// Answers a request, once, on the channel by which it came. A reply cannot be answered.
    pub fn reply(&mut self, message: ActiveMessage<'_>) -> Result<(), Error> {
        if !self.may_reply {
            return Err(Error::NoRequest);
        }
        self.reply = Some((message.header(Opcode::Reply)?, message.payload.to_vec()));
        self.may_reply = false;
        Ok(())
    }
}

pub(crate) type Handler = Box<dyn FnMut(&mut Token, ActiveMessage<'_>) + Send>;

#[derive(Default)]
pub(crate) struct Handlers(Vec<Option<Handler>>);

impl Handlers {
    pub(crate) fn register(&mut self, index: u8, handler: Handler) {
        let index = usize::from(index);
        self.0.resize_with(self.0.len().max(index + 1), || None);
        self.0[index] = Some(handler);
    }
}

impl<L: Link, S: SendBuffer, R: RecvBuffer> Engine<L, S, R> {
    pub(crate) fn request(
        &mut self,
        to: &mut EpAddr,
        message: ActiveMessage<'_>,
    ) -> Result<(), Error> {
        let header = message.header(Opcode::Request)?;
        self.route(to)?.inject(header, message.payload)
    }
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    pub(super) fn on_active(
        &mut self,
        header: &Header,
        handlers: &mut Handlers,
        pool: &mut Pool,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let handler = handlers.0.get_mut(usize::from(header.flags())).and_then(Option::as_mut);
        let handler = handler.ok_or(Violation("it named a handler that is not registered"))?;
        let len = header.len();
        if len > MAX_INJECT {
            return Err(Violation("an active message is too long"));
        }
        let may_reply = header.opcode() == Some(Opcode::Request);
        if may_reply {
            self.inflow.charge(len)?;
        }
        let mut block = pool.take(len);
        self.channel.read(&mut block[..len]);
        let mut token = Token { source: self.peer, may_reply, reply: None };
        let message =
            ActiveMessage { handler: header.flags(), args: header.args(), payload: &block[..len] };
        handler(&mut token, message);
        pool.put(block);
        if let Some((header, payload)) = token.reply {
            self.answer(Answer::Frame { header, payload }, cq);
        }
        Ok(())
    }
}
