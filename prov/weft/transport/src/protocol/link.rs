//! What the protocol asks of the links below it.

use std::time::Duration;

use super::table::Key;
use super::wire::{Header, Violation};
use crate::{Address, Disconnect, Error, Level, LinkKind, SendBuffer};

/// Tells a restarted context from an earlier one at the same address.
pub(crate) type Incarnation = u64;

/// A channel has no room for a frame now.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Full;

/// Names a written frame whose completion level is not yet reached.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Receipt(pub(crate) u64);

/// Bytes that their owner has [exposed](Channel::expose).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remote {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

/// Why no more frames will come from a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    /// The peer sent its disconnect message.
    Notice,
    /// The peer went away without one.
    Lost(Error),
    /// The peer was never reached, or would not have us.
    Unreached(Error),
    /// The peer broke the protocol.
    Violation(Violation),
    /// This side chose to end it.
    Evicted,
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
    /// News will most likely be reported, but the channel must be polled again after this long.
    For(Duration),
    /// [`Link::poll`] will report any news.
    Yes,
}

/// An ordered, reliable path for frames, in both directions, to one peer.
pub(crate) trait Channel {
    fn kind(&self) -> LinkKind;

    /// The peer's incarnation, once it has said it.
    fn incarnation(&self) -> Option<Incarnation>;

    /// The best payload size for the frames of a long message.
    fn chunk(&self) -> usize;

    /// Takes a frame whole, or not at all. There is a receipt if `level` is yet to be reached.
    fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<Receipt>, Full>;

    /// Takes the last frame, for which there is always room, unless the peer was never reached.
    fn write_last(&mut self, header: Header) -> Result<(), Full>;

    /// Whether the frame of `receipt` has reached its level. Receipts fall due in order.
    fn reached(&mut self, receipt: Receipt) -> bool;

    /// A quick look: true only if [`peek`](Self::peek) would find nothing.
    fn is_idle(&self) -> bool {
        false
    }

    /// The header of the next frame, whose length is that of the payload still unread.
    /// The end comes only after every frame that arrived.
    fn peek(&mut self) -> Result<Option<Header>, End>;

    /// Reads on in the payload of that frame. Only a `Data` frame's may fall short of `into`.
    fn read(&mut self, into: &mut [u8]) -> usize;

    /// Moves past that frame.
    fn consume(&mut self);

    /// Tells the peer of the frames consumed.
    fn release(&mut self);

    /// Whether [`pull`](Self::pull) may work, in either direction.
    fn can_pull(&self) -> bool;

    /// Whether a copy through the channel goes from cache to cache, for now.
    fn shares_cache(&mut self) -> bool {
        false
    }

    /// Copies from `location` in the peer's memory. Returns whether that worked, and the peer was
    /// still connected afterwards.
    fn pull(&mut self, location: u64, into: &mut [u8]) -> bool;

    /// Lets the peer [`fetch`](Self::fetch) `bytes`, until they are concealed or the channel is
    /// detached.
    fn expose(&mut self, _bytes: &[u8]) -> Option<Remote> {
        None
    }

    fn conceal(&mut self, _remote: Remote) {}

    /// Starts to copy bytes that the peer has exposed. The memory of `into` is the link's until
    /// the receipt is [`reached`](Self::reached), or the channel is detached.
    fn fetch(&mut self, _from: Remote, _into: &mut [u8]) -> Option<Receipt> {
        None
    }

    /// Whether a [`peek`](Self::peek) that finds nothing costs next to nothing.
    fn cheap_to_poll(&self) -> bool;

    /// Asks to be reported by [`Link::poll`], rather than polled: for a frame, an end, a receipt
    /// that falls due, or room after a refused write.
    fn park(&mut self) -> Parked;

    /// Says that the channel is being polled again.
    fn unpark(&mut self);
}

/// The source of channels, and of news about them.
pub(crate) trait Link {
    type Channel: Channel;

    /// Opens a channel that [`poll`](Self::poll) will know as `key`.
    fn connect(&mut self, to: Address, key: Key) -> Result<Self::Channel, Error>;

    /// Lists the channels that need [`service`](Self::service), and notes new arrivals.
    fn poll(&mut self, ready: &mut Vec<Key>);

    /// The next channel that a peer has opened, with the address in its greeting.
    fn accept(&mut self, key: Key) -> Option<(Self::Channel, Address)>;

    /// Brings a channel up to date with the system: doorbells, hang-ups, retries.
    fn service(&mut self, channel: &mut Self::Channel, key: Key);

    /// Checks that a silent peer is alive. Returns false if it is not, and its channel will end.
    fn probe(&mut self, channel: &mut Self::Channel) -> bool;

    /// How soon [`poll`](Self::poll) has news that no descriptor will announce.
    fn timeout(&self) -> Option<Duration>;

    /// Refuses new channels. Those already opened can still be accepted.
    fn stop_listening(&mut self);

    /// Closes one channel, while the link lives on. It waits only for a device that has been lent
    /// a buffer, by [`Channel::expose`] or [`Channel::fetch`].
    fn detach(&mut self, channel: Self::Channel);

    /// Begins to close all channels at once, and starts the link's one deadline. It does not wait.
    fn detach_all(&mut self, channels: Vec<Self::Channel>, how: Disconnect);

    /// Waits for links whose channels are all detached, until the bytes that they accepted have
    /// left or their deadlines have passed. Only then is no buffer lent any more.
    fn finish(_links: &mut [&mut Self]) {}
}
