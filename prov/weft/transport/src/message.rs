//! How messages are labelled, selected and completed.

use std::ops::Range;
use std::time::Duration;

use weft_matching::Pattern;

use crate::{Address, Error, Import, Memory};

/// What a sender writes on a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    /// The matched queue that it goes to.
    pub queue: Queue,
    /// What receives select it by.
    pub tag: u64,
    /// A word that the receiver gets with its completion.
    pub data: Option<u64>,
}

/// A context has two matched queues, and a message meets only the receives of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// By convention, for messages whose tag is 0.
    Untagged,
    /// For all others.
    Tagged,
}

/// What a receiver learns of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The sender.
    pub source: Address,
    /// The sender's tag.
    pub tag: u64,
    /// The sender's word of data.
    pub data: Option<u64>,
    /// The length that was sent. What did not fit the receive buffer is dropped.
    pub len: usize,
}

/// The messages that a receive takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    /// The matched queue to look in.
    pub queue: Queue,
    /// The tag to match.
    pub tag: u64,
    /// The bits of the tag that do not count.
    pub ignore: u64,
    /// The only sender to match, or any.
    pub source: Option<Address>,
}

impl Selector {
    #[inline(always)]
    pub(crate) fn pattern(&self) -> Pattern<Address> {
        Pattern { tag: self.tag, ignore: self.ignore, source: self.source }
    }
}

/// The source of a connection's messages.
#[derive(Debug)]
#[non_exhaustive]
pub struct Sender {
    /// Its address.
    pub address: Address,
    /// Two words that are kept for the program, zero at first. It can cache its own name for the
    /// source here, and so need not look the address up for each message.
    pub cache: [u64; 2],
}

impl Sender {
    pub(crate) fn new(address: Address) -> Self {
        Self { address, cache: [0; 2] }
    }
}

/// How far a message must have come for its send to complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Its bytes are in the link.
    Inject,
    /// It no longer depends on the sender or the network.
    Transmit,
    /// The receiver has placed or buffered it.
    Delivery,
    /// The receiver has placed it in a receive's buffer.
    Match,
}

/// What a thread with nothing else to do may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// There is work: make progress again.
    Busy,
    /// Sleep until the context's descriptor is readable, but no longer than this.
    Sleep(Option<Duration>),
}

/// Where operations end. Each gives its buffer back exactly once, unless its context closes first.
pub trait Completions<S, R> {
    /// A send has ended.
    fn sent(&mut self, buffer: S, result: Result<(), Error>);

    /// A receive has ended.
    fn received(&mut self, buffer: R, result: Result<&Envelope, Error>);

    /// A receive has got a message of `len` bytes from a sender that is connected. This is the usual
    /// way for one to succeed, and by default it calls [`received`](Self::received).
    #[inline(always)]
    fn received_from(
        &mut self,
        buffer: R,
        sender: &mut Sender,
        tag: u64,
        data: Option<u64>,
        len: usize,
    ) {
        self.received(buffer, Ok(&Envelope { source: sender.address, tag, data, len }));
    }

    /// A remote read, or an atomic operation with a result, has ended.
    fn fetched(&mut self, buffer: R, result: Result<(), Error>) {
        let _ = (buffer, result);
    }

    /// A peer has left the peer list: in good order, or else lost or never reached for this reason.
    fn departed(&mut self, peer: Address, cause: Option<Error>) {
        let _ = (peer, cause);
    }

    /// A peer has died and started again before its departure was seen, so it stays in the peer list.
    /// The earlier process will answer nothing more.
    fn restarted(&mut self, peer: Address) {
        let _ = peer;
    }

    /// Takes the handle of an [allocation](crate::Allocation) of `len` bytes, which the local process
    /// of that id has exported. With `None`, the messages in it are staged.
    fn import(&mut self, handle: &[u8], len: usize, process: u32) -> Option<Import> {
        let _ = (handle, len, process);
        None
    }

    /// Fills `buffer` from its start with these parts of imports, and says whether it could. The copy
    /// is over when it returns.
    fn pull(&mut self, buffer: &mut R, parts: Vec<(&mut Import, Range<usize>)>) -> bool {
        let _ = (buffer, parts);
        false
    }

    /// The memory that peers may reach. By default there is none.
    fn memory(&mut self) -> &mut dyn Memory {
        Box::leak(Box::new(()))
    }
}
