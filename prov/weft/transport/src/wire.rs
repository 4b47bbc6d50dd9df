//! The frames that every link carries. Each is an active message: a header that names a handler,
//! two arguments, and a payload. All numbers are little-endian.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(crate) use crate::link::api::Header;
use crate::link::api::LinkFlags;
use crate::{Access, Address, Envelope, Label, Queue, RmaRequest, Target};

/// The longest payload of an inject or of a program's active message.
pub const MAX_INJECT: usize = 4096;

/// The longest message whose send can complete, on any link, before it has met its receive.
pub const MAX_EAGER: usize = 16 << 10;

/// The same over TCP, while the socket has room.
pub(crate) const MAX_UNANSWERED: usize = 64 << 10;

/// The credit that each direction of a connection starts with, and is topped up to.
pub(crate) const CREDIT_WINDOW: usize = 1 << 20;

/// The credit that a frame costs: its payload, and about its entry in the unexpected queue.
#[inline(always)]
pub(crate) const fn credit_cost(payload: usize) -> usize {
    payload + 128
}

/// The built-in handlers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opcode {
    /// A whole message. Arguments: tag, data.
    Eager = 1,
    /// Request to send. Arguments: tag, data. Payload: an [`Rts`].
    Rts,
    /// Clear to send. Arguments: the sender's key, the receiver's key. Payload: the length wanted.
    Cts,
    /// The next bytes of a [`DataKind`]. Argument, for a message: the receiver's key. With no bytes,
    /// it says that the sender could not stage the rest.
    Data,
    /// The receiver needs no more of a message. Arguments: the sender's key, and whether it was
    /// withdrawn.
    Done,
    /// Arguments: the credit added, and whether payloads may be eager.
    Credit,
    /// The sender has closed. It is the last frame. Arguments: a last count for `Ack`, and whether
    /// it duplicates the one on another channel.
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
    /// Completes the oldest of those three. Arguments: how many, and their [`Status`].
    Ack,
    /// The source of the sender's messages, if not its own address. It precedes them. Payload: an [`Address`].
    Alias,
    /// The sender is leading a copy of a buffer that the receiver has exposed, and offers its pieces.
    Help,
    /// Withdraws an RTS, unless it has been matched. Argument: the sender's key.
    Cancel,
    /// A whole message, streamed. Arguments: tag, data. Payload: the sender's key, and the message.
    LongEager,
    /// A [`MergeStep`]. Argument: the merge's secret.
    Merge,
    /// A [`StripeStep`].
    Stripe,
    /// An allocation of device memory that the receiver may map. Arguments: its address, and its
    /// length or 0 to revoke it. Payload: its handle.
    Export,
    /// A step in [one-sided RDMA](crate::proto::rma), which the flags name.
    OneSided,
    /// Asks the receiver to disconnect if it is idle, or refuses that. Argument, of a request: the
    /// receiver's credit by the sender's count.
    Recycle,
}

impl Opcode {
    pub(crate) const ALL: [Self; 22] = {
        use Opcode::*;
        [
            Eager, Rts, Cts, Data, Done, Credit, Disconnect, Request, Reply, Write, Read, Atomic,
            Ack, Alias, Help, Cancel, LongEager, Merge, Stripe, Export, OneSided, Recycle,
        ]
    };

    /// What the links need to know about such a frame.
    #[inline(always)]
    fn link_flags(self) -> LinkFlags {
        match self {
            Self::Eager => LinkFlags::MESSAGE,
            Self::Request => LinkFlags::ACTIVE_MESSAGE,
            Self::Rts | Self::Read | Self::Alias | Self::Help | Self::Cancel | Self::Export => {
                LinkFlags::EXPENDABLE
            }
            Self::Cts => LinkFlags::SOLICITS_STREAM | LinkFlags::EXPENDABLE,
            // Holding back the tails of `Data` frames measured slower than sending them.
            Self::Data | Self::LongEager => LinkFlags::STREAM | LinkFlags::NO_DELAY,
            Self::Credit | Self::Stripe | Self::OneSided | Self::Recycle => {
                LinkFlags::EXPENDABLE | LinkFlags::NO_DELAY
            }
            Self::Ack | Self::Merge => LinkFlags::NO_DELAY,
            Self::Disconnect => LinkFlags::LAST,
            Self::Done | Self::Reply | Self::Write | Self::Atomic => LinkFlags::NONE,
        }
    }
}

/// What the bytes of a `Data` frame belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DataKind {
    /// A message whose CTS was sent.
    Message,
    /// The latest `Write`.
    Write,
    /// The response to the oldest `Read` or `Atomic`.
    Response,
    /// The oldest piece that was pulled on this channel.
    Piece,
}

/// How a target answers a `Write`, a `Read` or an `Atomic`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Done,
    /// A wrong key, range or right.
    Denied,
    /// A cross-memory call failed on this operation's buffers.
    Fault,
    /// The target may make no cross-memory calls.
    Forbidden,
}

impl Status {
    pub(crate) fn from_word(word: u64) -> Option<Self> {
        [Self::Done, Self::Denied, Self::Fault, Self::Forbidden]
            .into_iter()
            .find(|&it| it as u64 == word)
    }
}

/// The frames by which two connections with one peer become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MergeStep {
    /// Asks the peer to take its messages off this connection.
    Leave,
    /// Asks it to send them on this one.
    Join,
    /// No message follows on this connection.
    Left,
    /// Those that follow come after all that preceded `Left`.
    Joined,
}

/// The frames of striped transfers. The first three travel only on a connection's own channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StripeStep {
    /// The sender has further rails. Arguments: a ticket. Payload: their addresses.
    Offer,
    /// The target of a striped read will answer its pulls.
    Ready,
    /// The initiator has all the bytes of that read.
    Fetched,
    /// The first frame on a further rail. Arguments: the ticket of the receiver's offer.
    Attach,
    /// Asks for a piece. Arguments: the sender's key for a message, offset.
    Pull,
    /// The oldest piece may be read by RDMA. Arguments: address, remote key.
    Located,
    /// The rest of the oldest piece will not come.
    Gone,
}

const TAGGED: u8 = 1 << 0;
const HAS_DATA: u8 = 1 << 1;
const EXPOSED: u8 = 1 << 2;
const WANTS_ANSWER: u8 = 1 << 2;
const STRIPED: u8 = 1 << 3;
const REFUSAL: u8 = 1 << 0;

/// The protocol's reading of the fields that are opaque to links. The flags are the bits of a
/// [`Label`], a [`DataKind`], or the index of a program's handler.
impl Header {
    #[inline]
    pub(crate) fn new(opcode: Opcode, flags: u8, args: [u64; 2], len: usize) -> Self {
        Self::from_parts(opcode as u8, flags, args, len).with(opcode.link_flags())
    }

    /// The same as `opcode() == Some(opcode)`, with no table.
    #[inline]
    pub(crate) fn is(&self, opcode: Opcode) -> bool {
        self.frame_type() == Self::new(opcode, 0, [0; 2], 0).frame_type()
    }

    /// Whether it is an `Eager` frame for `queue`, by one comparison.
    #[inline(always)]
    pub(crate) fn is_eager_for(&self, queue: Queue) -> bool {
        let wanted = Self::labelled(Opcode::Eager, &Label { queue, tag: 0, data: None }, 0);
        let compared = u64::from_le_bytes([u8::MAX, TAGGED, 0, 0, 0, 0, 0, 0]);
        self.words()[0] & compared == wanted.words()[0] & compared
    }

    #[inline]
    pub(crate) fn labelled(opcode: Opcode, label: &Label, len: usize) -> Self {
        let queue = if label.queue == Queue::Tagged { TAGGED } else { 0 };
        let data = if label.data.is_some() { HAS_DATA } else { 0 };
        Self::new(opcode, queue | data, [label.tag, label.data.unwrap_or(0)], len)
    }

    /// With `wants_answer`, its send completes by `Done`, or after a CTS.
    pub(crate) fn long_eager(label: &Label, wants_answer: bool, len: usize) -> Self {
        let labelled = Self::labelled(Opcode::LongEager, label, len);
        let (flag, link_flags) = match wants_answer {
            true => (WANTS_ANSWER, LinkFlags::EXPENDABLE),
            false => (0, LinkFlags::MESSAGE | LinkFlags::AWAITED),
        };
        Self::new(Opcode::LongEager, labelled.flags() | flag, labelled.args(), len).with(link_flags)
    }

    pub(crate) fn wants_answer(&self) -> bool {
        self.flags() & WANTS_ANSWER != 0
    }

    pub(crate) fn merge(step: MergeStep, secret: u64) -> Self {
        Self::new(Opcode::Merge, step as u8, [secret, 0], 0)
    }

    pub(crate) fn merge_step(&self) -> Option<MergeStep> {
        use MergeStep::*;
        [Leave, Join, Left, Joined].get(usize::from(self.flags())).copied()
    }

    pub(crate) fn recycle(credit: u64) -> Self {
        Self::new(Opcode::Recycle, 0, [credit, 0], 0)
    }

    pub(crate) fn refuse_recycle() -> Self {
        Self::new(Opcode::Recycle, REFUSAL, [0; 2], 0)
    }

    pub(crate) fn is_refusal(&self) -> bool {
        self.flags() & REFUSAL != 0
    }

    pub(crate) fn stripe(step: StripeStep, args: [u64; 2], len: usize) -> Self {
        let header = Self::new(Opcode::Stripe, step as u8, args, len);
        if step == StripeStep::Pull { header.with(LinkFlags::SOLICITS_STREAM) } else { header }
    }

    pub(crate) fn stripe_step(&self) -> Option<StripeStep> {
        use StripeStep::*;
        let steps = [Offer, Ready, Fetched, Attach, Pull, Located, Gone];
        steps.get(usize::from(self.flags())).copied().filter(|_| self.is(Opcode::Stripe))
    }

    /// A `Read` or a `Write` whose bytes are pulled over the rails.
    pub(crate) fn striped_rma(opcode: Opcode, target: Target, has_data: bool, len: usize) -> Self {
        let flags = STRIPED | if has_data { HAS_DATA } else { 0 };
        Self::new(opcode, flags, [target.key, target.offset], len)
    }

    /// The direction of a `Read` or a `Write`.
    pub(crate) fn access(&self) -> Access {
        if self.is(Opcode::Read) { Access::Read } else { Access::Write }
    }

    pub(crate) fn is_striped(&self) -> bool {
        self.flags() & STRIPED != 0
    }

    pub(crate) fn done(key: u64) -> Self {
        Self::new(Opcode::Done, 0, [key, 0], 0)
    }

    #[inline]
    pub(crate) fn targeted(
        opcode: Opcode,
        target: Target,
        (has_data, exposed): (bool, bool),
        len: usize,
    ) -> Self {
        let flags = if has_data { HAS_DATA } else { 0 } | if exposed { EXPOSED } else { 0 };
        Self::new(opcode, flags, [target.key, target.offset], len)
    }

    /// Whether a [targeted](Self::targeted) frame says where its buffer is, in place of the bytes.
    #[inline]
    pub(crate) fn is_exposed(&self) -> bool {
        self.flags() & EXPOSED != 0
    }

    #[inline]
    pub(crate) fn data(kind: DataKind, key: u64, len: usize) -> Self {
        Self::new(Opcode::Data, kind as u8, [key, 0], len)
    }

    /// Tells the link whether more `Data` of the message follows. Only the last completes its send.
    #[inline]
    pub(crate) fn followed(self, more: bool) -> Self {
        self.with(if more { LinkFlags::EXPENDABLE } else { LinkFlags::AWAITED })
    }

    #[inline]
    pub(crate) fn data_kind(&self) -> Option<DataKind> {
        [DataKind::Message, DataKind::Write, DataKind::Response, DataKind::Piece]
            .get(usize::from(self.flags()))
            .copied()
    }

    #[inline]
    pub(crate) fn rma_request(&self, source: Address, data: u64) -> RmaRequest {
        let [key, offset] = self.args();
        let data = (self.flags() & HAS_DATA != 0).then_some(data);
        RmaRequest { source, target: Target { key, offset }, data }
    }

    #[inline]
    pub(crate) fn opcode(&self) -> Option<Opcode> {
        let index = usize::from(self.frame_type() & Self::OPCODE_MASK).wrapping_sub(1);
        Opcode::ALL.get(index).copied().filter(|&opcode| self.is(opcode))
    }

    #[inline]
    pub(crate) fn queue(&self) -> Queue {
        if self.flags() & TAGGED == 0 { Queue::Untagged } else { Queue::Tagged }
    }

    /// The word of data in a [labelled](Self::labelled) header.
    #[inline(always)]
    pub(crate) fn cq_data(&self) -> Option<u64> {
        (self.flags() & HAS_DATA != 0).then_some(self.args()[1])
    }

    #[inline(always)]
    pub(crate) fn envelope(&self, source: Address, len: usize) -> Envelope {
        Envelope { source, tag: self.args()[0], data: self.cq_data(), len }
    }
}

/// Tells a peer where a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Location {
    /// That of the bytes if they are one run, and else that of a list of the runs. 0 is nowhere.
    pub(crate) address: U64,
    pub(crate) runs: U32,
}

impl Location {
    /// Nowhere, but the receiver may pull it in pieces.
    pub(crate) const STRIPED: Self = Self { address: U64::ZERO, runs: U32::MAX_VALUE };

    pub(crate) fn contiguous(address: u64) -> Self {
        Self { address: address.into(), runs: 1.into() }
    }

    /// In exported device memory, of which the processor can reach no run.
    pub(crate) fn mapped(address: u64) -> Self {
        Self { address: address.into(), runs: 0.into() }
    }

    pub(crate) fn mapped_address(&self) -> Option<u64> {
        (self.runs == 0).then_some(self.address.get())
    }
}

/// The payload of a request to send.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Rts {
    pub(crate) len: U64,
    /// The sender's key for the message.
    pub(crate) key: U64,
    /// Where the message is in the sender's memory, if it can be read from there.
    pub(crate) location: Location,
    /// The remote key of that memory, on a link with RDMA.
    pub(crate) rkey: U32,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A link may deliver a frame in pieces if it is flagged so, which few handlers can cope with.
    #[test]
    fn an_opcode_with_other_link_flags_is_unknown() {
        let known = |byte: u8| Header::from_words([byte.into(), 0, 0]).opcode();
        let bytes: Vec<_> = (0..=u8::MAX).filter(|&byte| known(byte).is_some()).collect();
        assert_eq!(
            bytes,
            [1, 2, 3, 5, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 19, 20, 21, 22, 0x47, 0x84, 0x91]
        );
        assert_eq!([known(0x47), known(0x84)], [Some(Opcode::Disconnect), Some(Opcode::Data)]);
    }
}
