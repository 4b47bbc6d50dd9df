//! The frames that every link carries. Each is an active message: a header that names a handler,
//! two arguments, and a payload. All numbers are little-endian.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Address, Envelope, Label, Queue, Target, Visit};

/// Changes with any change to the frames, the greetings or the layout of shared memory.
pub(crate) const VERSION: u16 = 2;

/// The longest payload of an inject or of a program's active message.
pub const MAX_INJECT: usize = 4096;

/// The longest message whose send can complete before it has met its receive.
pub const MAX_EAGER: usize = 16 << 10;

/// The built-in handlers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opcode {
    /// A whole message. Arguments: tag, data.
    Eager = 1,
    /// Request to send. Arguments: tag, data. Payload: an [`Offer`].
    Rts,
    /// Clear to send. Arguments: the sender's key, the receiver's key. Payload: the length wanted.
    /// The flags are 1 if the offer's lead is taken, or would have been had it had one.
    Cts,
    /// The next bytes of a [`Flow`]. Arguments, for a message: the receiver's key, and whether more follow.
    Data,
    /// The receiver needs no more of a message. Argument: the sender's key. Flags: as for `Cts`.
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
    /// The latest offer, which is not cleared yet.
    Lead,
}

const TAGGED: u8 = 1 << 0;
const HAS_DATA: u8 = 1 << 1;

/// It is made and taken apart in whole words, since a load that spans narrower stores has to wait
/// for every store before them, such as the previous frame's to a line that the peer holds.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(8))]
pub(crate) struct Header {
    /// From the low end: the opcode, a byte of flags, two bytes for the link, and the length.
    meta: U64,
    args: [U64; 2],
}

impl Header {
    #[inline]
    pub(crate) fn new(opcode: Opcode, flags: u8, [a, b]: [u64; 2], len: usize) -> Self {
        Self::from_words([opcode as u64 | u64::from(flags) << 8 | (len as u64) << 32, a, b])
    }

    #[inline]
    pub(crate) fn from_words([meta, a, b]: [u64; 3]) -> Self {
        Self { meta: meta.into(), args: [a.into(), b.into()] }
    }

    #[inline]
    pub(crate) fn words(&self) -> [u64; 3] {
        [self.meta.get(), self.args[0].get(), self.args[1].get()]
    }

    /// The bits of a [`Label`], a [`Flow`], or the index of a program's handler.
    #[inline]
    pub(crate) fn flags(&self) -> u8 {
        (self.meta.get() >> 8) as u8
    }

    /// The bits that are for the link's own use.
    #[inline]
    pub(crate) fn link(&self) -> u16 {
        (self.meta.get() >> 16) as u16
    }

    #[inline]
    pub(crate) fn with_link(self, bits: u16) -> Self {
        Self { meta: U64::new(self.meta.get() & !0xffff_0000 | u64::from(bits) << 16), ..self }
    }

    /// The same as `opcode() == Some(opcode)`, with no table.
    #[inline]
    pub(crate) fn is(&self, opcode: Opcode) -> bool {
        self.meta.get() as u8 == opcode as u8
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
        [Flow::Message, Flow::Write, Flow::Fetch, Flow::Lead]
            .get(usize::from(self.flags()))
            .copied()
    }

    #[inline]
    pub(crate) fn visit(&self, source: Address, data: u64) -> Visit {
        let [key, offset] = self.args();
        let data = (self.flags() & HAS_DATA != 0).then_some(data);
        Visit { source, target: Target { key, offset }, data }
    }

    #[inline]
    pub(crate) fn opcode(&self) -> Option<Opcode> {
        use Opcode::*;
        const ALL: [Opcode; 16] = [
            Eager, Rts, Cts, Data, Done, Credit, Disconnect, Request, Reply, Write, Read, Atomic,
            Ack, Alias, Card, Switch,
        ];
        ALL.get(usize::from(self.meta.get() as u8).wrapping_sub(1)).copied()
    }

    #[inline]
    pub(crate) fn with_len(self, len: usize) -> Self {
        Self { meta: U64::new(self.meta.get() & 0xffff_ffff | (len as u64) << 32), ..self }
    }

    /// The length of the payload.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        (self.meta.get() >> 32) as usize
    }

    #[inline]
    pub(crate) fn args(&self) -> [u64; 2] {
        [self.args[0].get(), self.args[1].get()]
    }

    #[inline]
    pub(crate) fn queue(&self) -> Queue {
        if self.flags() & TAGGED == 0 { Queue::Untagged } else { Queue::Tagged }
    }

    #[inline]
    pub(crate) fn envelope(&self, source: Address, len: usize) -> Envelope {
        let [tag, data] = self.args();
        Envelope { source, tag, data: (self.flags() & HAS_DATA != 0).then_some(data), len }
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
    /// How many of its bytes will follow at once, if they find room.
    pub(crate) lead: U32,
}

/// How a peer broke the protocol. It costs that connection alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub(crate) &'static str);
