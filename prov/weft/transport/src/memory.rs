//! Remote memory access: the initiator's operations, and the target's memory.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use crate::{Address, Error, RecvBuffer, Registration, Room, SendBuffer};

/// The most bytes of operands, and of results, in one atomic operation.
pub const MAX_ATOMIC: usize = 8192;

/// A place in a peer's memory. Only that peer's [`Memory`] gives the numbers a meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The region.
    pub key: u64,
    /// The place within it.
    pub offset: u64,
}

/// An operation on a peer's memory. It takes effect in order with all else sent to that peer.
///
/// It completes once it has taken effect. Its `S` comes back by
/// [`sent`](crate::Completions::sent), and then its `R` by [`fetched`](crate::Completions::fetched).
#[derive(Debug)]
pub enum Rma<S, R> {
    /// Copies to the target.
    Write {
        /// The bytes.
        buffer: S,
        /// Immediate data, which the target gets in its [`RmaRequest`].
        data: Option<u64>,
    },
    /// Copies from the target.
    Read {
        /// Room for the bytes, which also gives their number.
        buffer: R,
    },
    /// Runs [`Memory::atomic`] on the target.
    Atomic {
        /// Which operation.
        code: u32,
        /// Its input.
        operands: S,
        /// Room for its output.
        result: Option<R>,
        /// Immediate data, which the target gets in its [`RmaRequest`].
        data: Option<u64>,
    },
}

impl<S: SendBuffer, R: RecvBuffer> Rma<S, R> {
    /// Fails if it has more than `max_input` bytes to send, or is too long an atomic.
    pub(crate) fn check(&self, max_input: usize) -> Result<(), Error> {
        let is_long_atomic = matches!(self, Self::Atomic { .. }) && self.len() > MAX_ATOMIC;
        if self.input_len() > max_input || is_long_atomic { Err(Error::TooLong) } else { Ok(()) }
    }

    pub(crate) fn input_len(&self) -> usize {
        match self {
            Self::Write { buffer, .. } | Self::Atomic { operands: buffer, .. } => buffer.size(),
            Self::Read { .. } => 0,
        }
    }

    pub(crate) fn output_len(&self) -> usize {
        match self {
            Self::Read { buffer } | Self::Atomic { result: Some(buffer), .. } => buffer.capacity(),
            _ => 0,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.input_len().max(self.output_len())
    }

    pub(crate) fn output(&mut self) -> Option<&mut R> {
        match self {
            Self::Write { .. } => None,
            Self::Read { buffer } => Some(buffer),
            Self::Atomic { result, .. } => result.as_mut(),
        }
    }
}

/// The direction of a copy, as its initiator sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// From the target.
    Read,
    /// To the target.
    Write,
}

/// A copy or an atomic operation that a peer asks of this context's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RmaRequest {
    /// The initiator.
    pub source: Address,
    /// The region and the offset.
    pub target: Target,
    /// The initiator's immediate data.
    pub data: Option<u64>,
}

/// A contiguous region that a context may keep registered with an RDMA device, until it is told to
/// [forget](crate::Context::forget_region) it.
#[derive(Clone)]
pub struct Lease {
    /// The region's name. No other region ever has the same.
    pub registration: Registration,
    /// Its bytes.
    pub bytes: Arc<dyn AsRef<[AtomicU8]> + Send + Sync>,
}

impl Lease {
    pub(crate) fn cells(&self) -> &[AtomicU8] {
        (*self.bytes).as_ref()
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("registration", &self.registration).finish_non_exhaustive()
    }
}

/// Whether peers may make one kind of [`Access`] to a [`Window`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    /// They may not.
    Denied,
    /// They may, and the program hears only of the writes that have immediate data.
    Granted,
    /// They may, and the program hears of each, by [`Memory::copied`].
    Reported,
}

/// A region that peers may reach by RDMA, with no call of the target's.
#[derive(Clone, Debug)]
pub struct Window {
    /// The region.
    pub lease: Lease,
    /// The [offset](Target::offset) by which peers name its first byte.
    pub origin: u64,
    /// For [`Access::Read`].
    pub read: Right,
    /// For [`Access::Write`].
    pub write: Right,
}

/// The memory that peers may reach.
///
/// A context keeps no pointer into it, but for what it is given as a [`Lease`]. It asks again for
/// each piece of a long copy, so a region can be withdrawn at any moment, and the initiator then
/// gets [`Error::Denied`](crate::Error::Denied).
pub trait Memory {
    /// Allows a copy of `len` bytes, by a handle that must not outlive the region, or denies it.
    fn permit(&mut self, request: &RmaRequest, access: Access, len: usize) -> Option<u64>;

    /// From 1 to `len` contiguous bytes at `offset`, or `None` if the region is gone.
    fn readable(&mut self, region: u64, offset: u64, len: usize) -> Option<&[u8]>;

    /// The same, to be written. Implement either this or [`room`](Self::room).
    fn writable(&mut self, region: u64, offset: u64, len: usize) -> Option<&mut [u8]> {
        let _ = (region, offset, len);
        None
    }

    /// The same, for memory that others may be looking at meanwhile.
    fn room(&mut self, region: u64, offset: u64, len: usize) -> Option<Room<'_>> {
        self.writable(region, offset, len).map(Room::Exclusive)
    }

    /// Says that `len` bytes at `offset` have been written to the latest [`Room::Exclusive`], which may
    /// stand in for a device's memory. With false, the access is denied.
    fn filled(&mut self, region: u64, offset: u64, len: usize) -> bool {
        let _ = (region, offset, len);
        true
    }

    /// Reports that a permitted remote read or write has finished.
    fn copied(&mut self, region: u64, request: &RmaRequest, access: Access, len: usize);

    /// Runs an atomic operation and fills `result`, or else changes nothing and returns false.
    fn atomic(
        &mut self,
        request: &RmaRequest,
        code: u32,
        operands: &[u8],
        result: &mut [u8],
    ) -> bool;

    /// The region of `key`, if any peer that knows the key may reach it by RDMA. Without one, the
    /// context serves each access itself.
    fn window(&mut self, key: u64) -> Option<Window> {
        let _ = key;
        None
    }

    /// The region that a buffer has [named](SendBuffer::registration). Without one, a long buffer is
    /// registered for its one transfer, or copied.
    fn lease(&mut self, registration: Registration) -> Option<Lease> {
        let _ = registration;
        None
    }
}

/// Denies everything.
impl Memory for () {
    fn permit(&mut self, _: &RmaRequest, _: Access, _: usize) -> Option<u64> {
        None
    }

    fn readable(&mut self, _: u64, _: u64, _: usize) -> Option<&[u8]> {
        None
    }

    fn copied(&mut self, _: u64, _: &RmaRequest, _: Access, _: usize) {}

    fn atomic(&mut self, _: &RmaRequest, _: u32, _: &[u8], _: &mut [u8]) -> bool {
        false
    }
}
