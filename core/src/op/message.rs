//! The parts of a message: its destination, header, match filter and completion level.

use std::net::{IpAddr, SocketAddr};

/// What tells endpoints apart.
pub(crate) type Identity = (IpAddr, u16);

/// A provider may report a source without its IPv6 scope, or as mapped IPv4, so neither counts.
pub(crate) fn identity(address: &SocketAddr) -> Identity {
    (address.ip().to_canonical(), address.port())
}

/// An entry of the endpoint's address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer<'a> {
    /// Its place. Indices are dense, so a provider can keep its routes in a `Vec`. An index names
    /// the same address until [`Endpoint::forget`](crate::Endpoint::forget).
    pub index: usize,
    /// Its address.
    pub address: &'a SocketAddr,
    /// Which of its receive contexts is meant. It is 0 unless the program names one of a scalable
    /// endpoint's.
    pub context: usize,
}

/// What a sender writes on a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Whether it is an `FI_TAGGED` message. The two kinds never match each other's receives.
    pub tagged: bool,
    /// The tag, or 0 for an untagged message.
    pub tag: u64,
    /// Remote CQ data.
    pub data: Option<u64>,
}

/// The messages that a receive takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter<'a> {
    /// Whether it takes tagged or untagged messages.
    pub tagged: bool,
    /// The tag to match, or 0 for an untagged receive.
    pub tag: u64,
    /// The bits of the tag that do not count.
    pub ignore: u64,
    /// The only sender to match, or any.
    pub source: Option<Peer<'a>>,
}

/// What a receiver learns of a message.
///
/// The source may be of any type that converts to a `SocketAddr`. It is converted only for a
/// program that asked for `FI_SOURCE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope<A = SocketAddr> {
    /// The sender, whether or not it is in the address vector.
    pub source: A,
    /// The sender's tag.
    pub tag: u64,
    /// The sender's remote CQ data.
    pub data: Option<u64>,
    /// The length that was sent, even if the receive had less room.
    pub len: usize,
}

/// How far a message must have come for its send to complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// `FI_INJECT_COMPLETE`, the default: the buffer may be reused.
    Inject,
    /// `FI_TRANSMIT_COMPLETE`: the message no longer depends on the sender or the network.
    Transmit,
    /// `FI_DELIVERY_COMPLETE`: the receiver has placed or buffered it.
    Delivery,
    /// `FI_MATCH_COMPLETE`: the receiver has matched it with a receive.
    Match,
}
