//! The frames that every link carries. Each is an active message: a header that names a handler,
//! two arguments, and a payload. All numbers are little-endian.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Address, Envelope, Label, Queue, Target, Visit};

/// Changes with any change to the frames, the greetings or the layout of shared memory.
pub(crate) const VERSION: u16 = 1;

/// The longest payload of an inject or of a program's active message.
pub const MAX_INJECT: usize = 4096;

/// The longest message that is sent without waiting for its receive.
pub(crate) const MAX_EAGER: usize = 16 << 10;

/// The built-in handlers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opcode {
    /// A whole message. Arguments: tag, data.
    Eager = 1,
    /// Request to send. Arguments: tag, data. Payload: an [`Offer`].
    Rts,
    /// Clear to send. Arguments: the sender's key, the receiver's key. Payload: the length wanted.
    Cts,
    /// The next bytes of a [`Flow`]. Argument, for a message: the receiver's key.
    Data,
    /// The receiver needs no more of a message. Argument: the sender's key.
    Done,
    /// Arguments: the credit added, and whether payloads may be eager.
    Credit,
    /// The sender has closed. It is the last frame. Arguments: a last count for `Ack`, and whether
    /// it is a copy of the one on another channel.
    Disconnect,
    /// For the program's handler table, and may be answered.
    Request,
    /// The answer to a request.
    Reply,
    /// To the receiver's memory. Arguments: key, offset.
    Write,
    /// From the receiver's memory. Arguments: key, offset.
    Read,
    /// On the receiver's memory. Arguments: key, offset.
    Atomic,
    /// Ends the oldest of those three. Arguments: how many, and whether they were denied.
    Ack,
    /// What the sender's messages come from, if not its own address. Payload: an [`Address`].
    Alias,
    /// The verbs link's own. Payload: the sender's queue pair, or nothing if it will have none.
    Card,
    /// The verbs link's own: the sender's later frames are on that queue pair.
    Switch,
}

/// What the bytes of a `Data` frame belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    /// A message that was cleared.
    Message,
    /// The latest `Write`.
    Write,
    /// The answer to the oldest `Read` or `Atomic`.
    Fetch,
}

const TAGGED: u8 = 1 << 0;
const HAS_DATA: u8 = 1 << 1;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Header {
    opcode: u8,
    /// The bits of a [`Label`], a [`Flow`], or the index of a program's handler.
    pub(crate) flags: u8,
    /// For the link's own use.
    pub(crate) link: [u8; 2],
    len: U32,
    args: [U64; 2],
}

impl Header {
    #[inline]
    pub(crate) fn new(opcode: Opcode, flags: u8, args: [u64; 2], len: usize) -> Self {
        let args = args.map(U64::new);
        Self { opcode: opcode as u8, flags, link: [0; 2], len: U32::new(len as u32), args }
    }

    #[inline]
    pub(crate) fn labelled(opcode: Opcode, label: &Label, len: usize) -> Self {
        let queue = if label.queue == Queue::Tagged { TAGGED } else { 0 };
        let data = if label.data.is_some() { HAS_DATA } else { 0 };
        Self::new(opcode, queue | data, [label.tag, label.data.unwrap_or(0)], len)
    }

    #[inline]
    pub(crate) fn targeted(opcode: Opcode, target: Target, has_data: bool, len: usize) -> Self {
        Self::new(opcode, if has_data { HAS_DATA } else { 0 }, [target.key, target.offset], len)
    }

    #[inline]
    pub(crate) fn data(flow: Flow, key: u64, len: usize) -> Self {
        Self::new(Opcode::Data, flow as u8, [key, 0], len)
    }

    /// Says whether more `Data` of the message follows. If so, no send has completed on its account.
    #[inline]
    pub(crate) fn followed(self, more: bool) -> Self {
        Self { args: [self.args[0], U64::new(more.into())], ..self }
    }

    #[inline]
    pub(crate) fn flow(&self) -> Option<Flow> {
        [Flow::Message, Flow::Write, Flow::Fetch].get(usize::from(self.flags)).copied()
    }

    #[inline]
    pub(crate) fn visit(&self, source: Address, data: u64) -> Visit {
        let [key, offset] = self.args();
        let data = (self.flags & HAS_DATA != 0).then_some(data);
        Visit { source, target: Target { key, offset }, data }
    }

    #[inline]
    pub(crate) fn opcode(&self) -> Option<Opcode> {
        use Opcode::*;
        const ALL: [Opcode; 16] = [
            Eager, Rts, Cts, Data, Done, Credit, Disconnect, Request, Reply, Write, Read, Atomic,
            Ack, Alias, Card, Switch,
        ];
        ALL.get(usize::from(self.opcode).wrapping_sub(1)).copied()
    }

    #[inline]
    pub(crate) fn with_len(self, len: usize) -> Self {
        Self { len: U32::new(len as u32), ..self }
    }

    /// The length of the payload.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len.get() as usize
    }

    #[inline]
    pub(crate) fn args(&self) -> [u64; 2] {
        self.args.map(U64::get)
    }

    #[inline]
    pub(crate) fn queue(&self) -> Queue {
        if self.flags & TAGGED == 0 { Queue::Untagged } else { Queue::Tagged }
    }

    #[inline]
    pub(crate) fn envelope(&self, source: Address, len: usize) -> Envelope {
        let [tag, data] = self.args();
        Envelope { source, tag, data: (self.flags & HAS_DATA != 0).then_some(data), len }
    }
}

/// A message whose bytes wait at the sender.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Offer {
    pub(crate) len: U64,
    /// The sender's key for it.
    pub(crate) key: U64,
    /// Where it is in the sender's memory, or 0 if it cannot be read from there.
    pub(crate) location: U64,
    /// The key to that place, on a link that has keys.
    pub(crate) region: U32,
}

/// How a peer broke the protocol. It costs that connection alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub(crate) &'static str);
