//! The program's own active messages: requests, replies, and the table of their handlers.

use tracing::error;

use super::io::FrameIo;
use crate::link::api::{Channel, Violation};
use crate::matching::Pool;
use crate::wire::{Header, MAX_INJECT, Opcode};
use crate::{Address, Completions, Error, RecvBuffer, SendBuffer};

/// A message that runs a handler where it arrives. It is ordered with matched messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ActiveMessage<'a> {
    /// The index of the handler. A message for one that is not registered is dropped, and logged.
    pub handler: u8,
    /// Words for the handler.
    pub args: [u64; 2],
    /// At most [`MAX_INJECT`] bytes.
    pub payload: &'a [u8],
}

impl ActiveMessage<'_> {
    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.payload.len() <= MAX_INJECT { Ok(()) } else { Err(Error::TooLong) }
    }

    pub(super) fn header(&self, opcode: Opcode) -> Header {
        Header::new(opcode, self.handler, self.args, self.payload.len())
    }
}

/// A handler's access to the sender of its message.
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
        message.check()?;
        self.reply = Some((message.header(Opcode::Reply), message.payload.to_vec()));
        self.may_reply = false;
        Ok(())
    }
}

pub(crate) type Handler = Box<dyn FnMut(&mut Token, ActiveMessage<'_>) + Send>;

#[derive(Default)]
pub(crate) struct Handlers {
    table: Vec<Option<Handler>>,
    /// The indices with no handler that the log has told of.
    missed: Vec<u8>,
}

impl Handlers {
    pub(crate) fn register(&mut self, index: u8, handler: Handler) {
        let index = usize::from(index);
        self.table.resize_with(self.table.len().max(index + 1), || None);
        self.table[index] = Some(handler);
    }

    #[cold]
    fn log_missing(&mut self, index: u8, peer: Address) {
        if !self.missed.contains(&index) {
            self.missed.push(index);
            error!(
                "dropping messages for handler {index}, which is not registered; the first is from {peer}"
            );
        }
    }

    /// Handles a `Request` or a `Reply` frame from `peer`.
    pub(crate) fn run<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
        peer: Address,
        pool: &mut Pool,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let len = header.len();
        if len > MAX_INJECT {
            return Err(Violation("an active message is too long"));
        }
        let may_reply = header.is(Opcode::Request);
        if may_reply {
            io.rx_credit.charge(len)?;
        }
        let mut block = pool.take(len);
        io.channel.read(&mut block[..len]);
        let mut token = Token { source: peer, may_reply, reply: None };
        let message =
            ActiveMessage { handler: header.flags(), args: header.args(), payload: &block[..len] };
        match self.table.get_mut(usize::from(message.handler)) {
            Some(Some(handler)) => handler(&mut token, message),
            _ => self.log_missing(message.handler, peer),
        }
        pool.put(block);
        if let Some((header, payload)) = token.reply {
            io.respond(header, &payload, cq);
        }
        Ok(())
    }
}
