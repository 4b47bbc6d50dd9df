//! The payloads of `Stripe` frames.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::link::api::Violation;
use crate::{Address, MAX_RAILS};

/// A transfer, as its source knows it. Each direction has one striped RMA operation at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Name {
    /// The rendezvous send with this key.
    Message(u64),
    /// The write that the source has initiated.
    Write,
    /// The read that it serves.
    Read,
}

/// A request for a piece.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pull {
    pub(super) name: Name,
    pub(super) offset: usize,
    pub(super) len: usize,
    /// Whether the sink would rather read it by RDMA.
    pub(super) by_rdma: bool,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct PullPayload {
    len: U64,
    kind: u8,
    by_rdma: u8,
}

impl Pull {
    pub(super) fn encode(&self) -> ([u64; 2], PullPayload) {
        let (kind, key) = match self.name {
            Name::Message(key) => (0, key),
            Name::Write => (1, 0),
            Name::Read => (2, 0),
        };
        let (len, by_rdma) = (U64::new(self.len as u64), self.by_rdma.into());
        ([key, self.offset as u64], PullPayload { len, kind, by_rdma })
    }

    pub(super) fn decode([key, offset]: [u64; 2], rest: &PullPayload) -> Result<Self, Violation> {
        let name =
            [Name::Message(key), Name::Write, Name::Read].get(usize::from(rest.kind)).copied();
        let end = offset.checked_add(rest.len.get()).and_then(|end| usize::try_from(end).ok());
        let (Some(name), Some(end), 1..) = (name, end, rest.len.get()) else {
            return Err(Violation("it pulled an impossible piece"));
        };
        let offset = offset as usize;
        Ok(Self { name, offset, len: end - offset, by_rdma: rest.by_rdma != 0 })
    }
}

/// The payload of a striped `Read` or `Write`.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct RmaPayload {
    pub(super) len: U64,
    pub(super) data: U64,
}

/// Invites the peer to join further rails to a connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    /// Names the connection, and proves that the peer is at its other end.
    pub(crate) ticket: [u64; 2],
    /// Where each further rail listens. Port 0 stands for none.
    pub(crate) addresses: [Address; MAX_RAILS - 1],
}
