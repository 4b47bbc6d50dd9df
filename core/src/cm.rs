//! Connection management: the steps that a program takes, and the events that it reads.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use weft_sys::*;

use crate::monitor::Monitor;
use crate::{Completions, Error};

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

/// An entry of an event queue.
#[derive(Debug)]
pub(crate) enum Event {
    /// By `fi_eq_write`.
    Written(u32, Vec<u8>),
    /// Of the object at that address. A request's `fi_info` is made when it is first read.
    Cm { fid: usize, event: CmEvent, info: usize },
}

pub(crate) type Events = Monitor<VecDeque<Event>>;

/// Where an endpoint's events go, and the address of its C object.
pub(crate) struct Tap(pub(crate) Arc<Events>, pub(crate) usize);

impl std::fmt::Debug for Tap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Tap").field(&self.1).finish_non_exhaustive()
    }
}

impl CmEvent {
    /// Its code and its data. A failure has no code.
    pub(crate) fn parts(&self) -> (Option<u32>, &[u8]) {
        match self {
            Self::Requested(_, data) => (Some(FI_CONNREQ), data),
            Self::Connected(_, data) => (Some(FI_CONNECTED), data),
            Self::Shutdown => (Some(FI_SHUTDOWN), &[]),
            Self::Failed(_, data) => (None, data),
        }
    }
}

impl Completions<'_> {
    /// Tells the program what has become of the endpoint's connection.
    pub fn connection(&mut self, event: CmEvent) {
        if let Some(connection) = self.avs.get(self.outlet.av).and_then(|av| av.connection()) {
            match event {
                CmEvent::Requested(..) => {
                    return tracing::error!("only a passive endpoint can take a request");
                }
                CmEvent::Connected(peer, _) => _ = connection.peer.set(peer),
                _ => connection.ended.set(true),
            }
        }
        if let CmEvent::Failed(error, _) = &event
            && let Some(cause) = error.cause()
        {
            tracing::warn!("a connection failed: {cause}");
        }
        if let Some(Tap(events, fid)) = &self.outlet.tap {
            events.enter(|events| events.push_back(Event::Cm { fid: *fid, event, info: 0 }));
        }
    }
}
