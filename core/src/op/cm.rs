//! Connection management: the steps that a program takes, and the events that it reads.

use std::net::SocketAddr;

use crate::error::Error;

/// The part that an endpoint plays in connections. Only a provider with
/// [`EndpointType::Msg`](crate::EndpointType::Msg) sees any but the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It has an address vector.
    Unconnected,
    /// It takes requests, and carries no data.
    Passive,
    /// It will ask for a connection.
    Connecting,
    /// It will answer this request, which a passive endpoint took.
    Accepting(ConnRequest),
}

/// A peer's request for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnRequest {
    /// The endpoint that asks.
    pub peer: SocketAddr,
    /// A word of the provider's choice.
    pub id: u64,
}

/// What a program does to a connection. Its data is within `cm_data_size`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CmStep<'a> {
    /// `fi_connect`, to a passive endpoint.
    Connect(SocketAddr, &'a [u8]),
    /// On a passive endpoint: the endpoint at this address has been opened to answer the request.
    Refer(ConnRequest, SocketAddr),
    /// `fi_reject`, on a passive endpoint. It may follow `Refer`.
    Reject(ConnRequest, &'a [u8]),
    /// `fi_accept`.
    Accept(&'a [u8]),
    /// `fi_shutdown`. Every operation of the endpoint ends in this step.
    Shutdown,
}

/// What becomes of a connection, with the peer's data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CmEvent {
    /// A passive endpoint has a request.
    Requested(ConnRequest, Vec<u8>),
    /// It stands. From now on every [`Peer`](crate::Peer) is this one, at index 0.
    Connected(SocketAddr, Vec<u8>),
    /// It could not be made.
    Failed(Error, Vec<u8>),
    /// It has ended, by either side's doing.
    Shutdown,
}
