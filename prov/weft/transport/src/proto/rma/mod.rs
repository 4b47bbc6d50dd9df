//! Remote reads, writes and atomics, which the target serves.
//!
//! The target serves requests in the order of their arrival, and responds in that order: with the
//! bytes that were asked for, or with an `Ack`. So a response needs no identifier, and one `Ack`
//! serves for a run of writes.
//!
//! The bytes travel as frames. Between local processes, the initiator of a long copy exposes its
//! buffer instead, and the target copies by [CMA](super::cma) before it looks at the next frame.
//! On a link with RDMA, the initiator's device makes a long copy [alone](one_sided).

mod alarm;
mod initiator;
mod one_sided;
mod request;
mod responder;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(crate) use self::initiator::{Initiator, complete};
pub(crate) use self::one_sided::{Grantees, on_frame as on_one_sided};
pub(crate) use self::request::Request;
pub(crate) use self::responder::Responder;
use crate::wire::{Location, MAX_EAGER};

/// The payload of a `Read`, and the start of that of a `Write`. The bytes of a short write follow
/// it, and those of a long one come as `Data`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct CopyRequest {
    len: U64,
    data: U64,
}

/// Follows the [`CopyRequest`] of a buffer that is exposed.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct ExposedRequest {
    /// The initiator's count of its operations, which names the buffer when it is asked to help.
    sequence: U32,
    location: Location,
}

/// The start of the payload of an `Atomic`. The operands follow it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct AtomicRequest {
    code: U32,
    result_len: U32,
    data: U64,
}

/// The bytes of a copy of `len` that travel in one frame: all or none, since a long one is streamed.
/// The target may have to buffer such a response, so the initiator pays credit for it.
fn unstreamed(len: usize) -> usize {
    if len <= MAX_EAGER { len } else { 0 }
}
