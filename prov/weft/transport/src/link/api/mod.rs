//! The interface between the protocols and the links. It does no I/O.
//!
//! A [`Link`] opens and closes [`Channel`]s. A channel moves frames, and states in its
//! [`Capabilities`] what else it can do. The protocols choose by those, never by the link's kind.

#![forbid(unsafe_code)]

mod cma;
mod header;
mod rdma;

use std::convert::Infallible;
use std::time::Duration;

pub(crate) use self::cma::{CmaError, Local, Piece, Split};
pub(crate) use self::header::{Header, LinkFlags, WIRE_VERSION};
pub(crate) use self::rdma::{Outcome, QueueId, Rdma, Unavailable};
use crate::table::Key;
use crate::{
    Access, Address, Disconnect, Error, Level, LinkKind, MemoryKind, Registration, SendBuffer,
    Stats,
};

/// The longest payload that travels with its header, which is all that the fast paths take.
pub const MAX_INLINE: usize = 32;

/// Tells a restarted context from an earlier one at the same address.
pub(crate) type Incarnation = u64;

/// What a channel can do. That may change as it connects, so it is asked for at each use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    /// The longest payload that is sure to arrive in one piece.
    pub(crate) max_eager: usize,
    /// The longest payload that pays for a [`STREAM`](LinkFlags::STREAM) frame.
    pub(crate) max_chunk: usize,
    /// How either side can read the other's memory, if at all.
    pub(crate) remote_read: Option<RemoteAccess>,
    /// Whether a [`peek`](Channel::peek) that finds nothing makes no system call.
    pub(crate) cheap_poll: bool,
}

impl Capabilities {
    #[inline]
    pub(crate) fn has_cma(self) -> bool {
        self.remote_read == Some(RemoteAccess::Cma)
    }

    #[inline]
    pub(crate) fn has_rdma_read(self) -> bool {
        self.remote_read == Some(RemoteAccess::Rdma)
    }
}

/// A way to reach a peer's memory. Any one attempt may fail, and the bytes then travel as frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RemoteAccess {
    /// Cross-memory attach: synchronous, at any address, with no registration.
    Cma,
    /// Asynchronous, in a buffer that its owner has registered.
    Rdma,
}

/// A channel has no room for a frame now.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Full;

/// Names a write that has yet to reach its completion level, or an RDMA read that is under way.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CompletionToken(pub(crate) u64);

/// What a peer needs to read a buffer that its owner has [registered](Channel::register).
#[derive(Clone, Copy, Debug)]
pub(crate) struct RemoteBuffer {
    pub(crate) address: u64,
    pub(crate) rkey: u32,
}

/// What the program has said about a buffer that a device is to reach.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BufferAttr {
    pub(crate) memory: MemoryKind,
    pub(crate) registration: Option<Registration>,
}

/// How a peer broke the rules of the wire. It costs that connection alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Violation(pub(crate) &'static str);

/// Why no more frames will come from a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    /// The peer sent its disconnect message.
    Disconnected,
    /// The peer went away without one.
    Lost(Error),
    /// The peer was never reached, or refused the handshake.
    Unreached(Error),
    /// The peer broke the rules of the wire.
    Violation(Violation),
    /// This side chose to end it.
    Evicted,
}

impl End {
    /// The error for the operations that it leaves unfinished.
    pub(crate) fn error(self) -> Error {
        match self {
            Self::Disconnected | Self::Evicted => Error::Reset,
            Self::Lost(error) | Self::Unreached(error) => error,
            Self::Violation(_) => Error::Protocol,
        }
    }
}

impl From<Violation> for End {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

/// The answer to [`Channel::park`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Parked {
    /// There is work already.
    No,
    /// An event could still be missed, so the channel must be polled again after this long.
    For(Duration),
    /// [`Link::poll`] will report any event.
    Yes,
}

impl Parked {
    /// The answer for two things together.
    pub(crate) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::No, _) | (_, Self::No) => Self::No,
            (Self::For(one), Self::For(other)) => Self::For(one.min(other)),
            (Self::Yes, parked) | (parked, Self::Yes) => parked,
        }
    }

    /// The same with a timer, if there is one.
    pub(crate) fn within(self, timeout: Option<Duration>) -> Self {
        self.and(timeout.map_or(Self::Yes, Self::For))
    }
}

/// An ordered, reliable path for frames, in both directions, to one peer.
pub(crate) trait Channel {
    /// The label of the channel's statistics and log lines.
    fn kind(&self) -> LinkKind;

    fn capabilities(&self) -> Capabilities;

    /// The peer's incarnation, once the handshake has told it.
    fn incarnation(&self) -> Option<Incarnation>;

    /// Whether it pays to merge two such channels with one peer, and this side is to propose that.
    fn hosts_merge(&self) -> bool {
        false
    }

    /// Whether it takes one of the process's descriptors for as long as it lives.
    fn holds_descriptor(&self) -> bool {
        false
    }

    /// The best payload size for the next [`STREAM`](LinkFlags::STREAM) frame. Unlike
    /// [`Capabilities::max_chunk`], it may follow the free room, and cost a system call.
    fn chunk(&mut self) -> usize {
        self.capabilities().max_chunk
    }

    /// Whether a [`STREAM`](LinkFlags::STREAM) frame with `len` bytes would be taken now, and would
    /// then travel with no further call.
    fn takes_at_once(&mut self, _len: usize) -> bool {
        false
    }

    /// Takes a frame whole, or not at all. Returns a token if `level` is yet to be reached.
    fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<CompletionToken>, Full>;

    /// The fast path for short messages, if the channel has one.
    fn inline(&mut self) -> Option<&mut impl Inline> {
        None::<&mut Infallible>
    }

    /// Takes the [`LAST`](LinkFlags::LAST) frame. It fails only if the peer is out of reach.
    fn write_last(&mut self, header: Header) -> Result<(), Full>;

    /// Tests a token. Writes complete in order, and so do RDMA reads.
    fn is_complete(&mut self, token: CompletionToken) -> bool;

    /// A quick check: true only if [`peek`](Self::peek) would find nothing.
    fn is_idle(&self) -> bool {
        false
    }

    /// The header of the next frame, whose length is that of the payload still unread.
    /// The end is reported only after every frame that arrived.
    fn peek(&mut self) -> Result<Option<Header>, End>;

    /// Copies out the next bytes of that frame's payload, and returns their number. Only a
    /// [`STREAM`](LinkFlags::STREAM) frame may fall short of `into`.
    fn read(&mut self, into: &mut [u8]) -> usize;

    /// Moves past that frame.
    fn consume(&mut self);

    /// Gives the room of the consumed frames back to the peer, and acknowledges them. It also sends
    /// the frames that were kept back for [more](SendBuffer::has_more).
    fn release(&mut self);

    /// Whether the channel leads to its own context, and all that was written has been read.
    fn is_drained_loopback(&mut self) -> bool {
        false
    }

    /// The id of the peer's process, if that is another of this host, and has not hung up.
    fn local_peer(&self) -> Option<u32> {
        None
    }

    /// Lets the peer make that access by CMA, to any buffer whose address it is told, until that is
    /// [revoked](Self::cma_revoke). Returns whether it may.
    fn cma_expose(&mut self, _access: Access) -> bool {
        false
    }

    /// Keeps the peer from the exposed buffers for good. It waits for a write that is under way.
    fn cma_revoke(&mut self) {}

    /// Leads a copy between `local` and `address` in a buffer that the peer has exposed. Once it
    /// returns, the peer cannot reach `local`.
    fn cma_copy(
        &mut self,
        _local: Local<'_>,
        _address: u64,
        _split: Option<Split>,
    ) -> Result<(), CmaError> {
        Err(CmaError::Forbidden)
    }

    /// Takes a piece of the copy that the peer is leading. [`cma_help`](Self::cma_help) must follow.
    fn cma_claim(&mut self) -> Option<Piece> {
        None
    }

    /// Copies that piece, or without `local` leaves it and the rest to the peer.
    fn cma_help(&mut self, _local: Option<Local<'_>>) {}

    /// Lets the peer read `bytes` by RDMA, until they are deregistered or the channel is detached.
    fn register(&mut self, _bytes: &[u8], _attr: BufferAttr) -> Option<RemoteBuffer> {
        None
    }

    fn deregister(&mut self, _buffer: RemoteBuffer) {}

    /// Starts to read a buffer that the peer has registered. The device may write to `into` until
    /// the token [is complete](Self::is_complete), or the channel is detached.
    fn rdma_read(
        &mut self,
        _from: RemoteBuffer,
        _into: &mut [u8],
        _attr: BufferAttr,
    ) -> Option<CompletionToken> {
        None
    }

    /// One-sided RDMA and the program's regions, if the channel has a device.
    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        None
    }

    /// Rings the peer's doorbell if it has frames unread, though it has not asked for that.
    fn alert(&mut self) {}

    /// Asks to be reported by [`Link::poll`], rather than polled: for a frame, an end, a token
    /// that completes, or room after a refused write.
    fn park(&mut self) -> Parked;

    /// Says that the channel is being polled again.
    fn unpark(&mut self);

    /// Whether the peer has asked for this parked channel to be polled. See [`Link::missed_rings`].
    fn was_rung(&self) -> bool {
        false
    }

    /// Whether only a [probe](Link::probe) can find that the peer's process has been killed.
    fn needs_probe(&self) -> bool {
        false
    }

    /// Whether the peer is known to have frames of ours still to read.
    fn has_unread(&mut self) -> bool {
        false
    }
}

/// A channel's fast path, for frames whose payload travels inline with its header. These are the
/// same frames in the same order as the [`Channel`]'s, so it may decline any frame, and leave it
/// to the general calls.
pub(crate) trait Inline {
    /// Whether there is known to be room for a frame with `len` bytes inline.
    fn has_inline_room(&self, len: usize) -> bool;

    /// Writes a [`MESSAGE`](LinkFlags::MESSAGE) frame into that room.
    fn write_inline(&mut self, header: Header, payload: &[u8]);

    /// The header of the next frame, if that has arrived and is inline.
    fn peek_inline(&self) -> Option<Header>;

    /// Copies out the start of that frame's payload, and moves past the frame.
    fn take_inline(&mut self, into: &mut [u8]);

    /// The same as [`Channel::release`].
    fn release_inline(&mut self);
}

/// The fast path of a channel that has none.
impl Inline for Infallible {
    fn has_inline_room(&self, _: usize) -> bool {
        match *self {}
    }

    fn write_inline(&mut self, _: Header, _: &[u8]) {
        match *self {}
    }

    fn peek_inline(&self) -> Option<Header> {
        match *self {}
    }

    fn take_inline(&mut self, _: &mut [u8]) {
        match *self {}
    }

    fn release_inline(&mut self) {
        match *self {}
    }
}

/// The source of channels, and of their events.
pub(crate) trait Link {
    type Channel: Channel;

    /// Opens a channel that [`poll`](Self::poll) will know as `key`.
    fn connect(&mut self, to: Address, key: Key) -> Result<Self::Channel, Error>;

    /// Lists the channels that need [`service`](Self::service), and notes incoming connections.
    fn poll(&mut self, ready: &mut Vec<Key>);

    /// Whether [`poll`](Self::poll) may have left out channels that [were rung](Channel::was_rung),
    /// since this was last asked.
    fn missed_rings(&mut self) -> bool {
        false
    }

    /// The next channel that a peer has opened, with the address that its handshake gave.
    fn accept(&mut self, key: Key) -> Option<(Self::Channel, Address)>;

    /// Whether a peer has had to wait to be accepted for want of a descriptor, since this was last asked.
    fn lacked_descriptor(&mut self) -> bool {
        false
    }

    /// Handles a channel's events: doorbells, hang-ups, and retries of its connect.
    fn service(&mut self, channel: &mut Self::Channel, key: Key);

    /// Checks that a silent peer is alive. Returns false if its channel must be polled, as it must
    /// to end.
    fn probe(&mut self, channel: &mut Self::Channel) -> bool;

    /// Whether an idle channel can do without probes, since an event will tell of its loss.
    fn is_at_rest(&self, _channel: &Self::Channel) -> bool {
        false
    }

    /// Whether the context at a channel's other end still holds it. Unlike [`probe`](Self::probe),
    /// this sees a hang-up that is behind unread frames.
    fn is_connected(&mut self, channel: &mut Self::Channel) -> bool {
        self.probe(channel)
    }

    /// The address in a handshake that was refused for its key. Nothing proves that it is true.
    fn next_wrong_key(&mut self) -> Option<Address> {
        None
    }

    /// How soon [`poll`](Self::poll) has work that no descriptor will signal.
    fn timeout(&self) -> Option<Duration>;

    /// Ends the registrations of a region that a channel has [adopted](Rdma::adopt) or
    /// [exposed](Rdma::expose). Once this returns, no peer's access reaches it.
    fn forget_region(&mut self, _region: Registration) {}

    /// Refuses new channels. Those already opened can still be accepted.
    fn stop_listening(&mut self);

    /// Closes one channel, while the link lives on. It waits only while a device can still reach a
    /// buffer that was given to [`Channel::register`] or [`Channel::rdma_read`].
    fn detach(&mut self, channel: Self::Channel);

    /// Begins to close all channels at once, and starts the link's one deadline. It does not wait.
    fn detach_all(&mut self, channels: Vec<Self::Channel>, how: Disconnect);

    /// Waits for links whose channels are all detached, until the bytes that they accepted have
    /// left or their deadlines have passed. After that no device can reach any buffer.
    fn drain(_links: &mut [&mut Self]) {}

    /// Adds what it has counted apart from its channels.
    fn count(&self, _stats: &mut Stats) {}
}
