//! Remote memory access: what an initiator asks for, and what a target lends.

use crate::Address;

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
        /// A word for the peer's program.
        data: Option<u64>,
    },
    /// Copies from the target.
    Read {
        /// It is filled.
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
        /// A word for the peer's program.
        data: Option<u64>,
    },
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
pub struct Visit {
    /// The initiator.
    pub source: Address,
    /// Where.
    pub target: Target,
    /// The initiator's word of data.
    pub data: Option<u64>,
}

/// The memory that peers may reach.
///
/// A context keeps no pointer into it. It asks again for each piece of a long copy, so a region can
/// be withdrawn at any moment, and the initiator then gets [`Error::Denied`](crate::Error::Denied).
pub trait Memory {
    /// Allows a copy of `len` bytes, by a handle that must not outlive the region, or denies it.
    fn permit(&mut self, visit: &Visit, access: Access, len: usize) -> Option<u64>;

    /// From 1 to `len` contiguous bytes at `offset`, or `None` if the region is gone.
    fn readable(&mut self, region: u64, offset: u64, len: usize) -> Option<&[u8]>;

    /// The same, to be written.
    fn writable(&mut self, region: u64, offset: u64, len: usize) -> Option<&mut [u8]>;

    /// The last byte of a permitted copy has been moved.
    fn copied(&mut self, region: u64, visit: &Visit, access: Access, len: usize);

    /// Runs an atomic operation and fills `result`, or else changes nothing and returns false.
    fn atomic(&mut self, visit: &Visit, code: u32, operands: &[u8], result: &mut [u8]) -> bool;
}

/// Denies everything.
impl Memory for () {
    fn permit(&mut self, _: &Visit, _: Access, _: usize) -> Option<u64> {
        None
    }

    fn readable(&mut self, _: u64, _: u64, _: usize) -> Option<&[u8]> {
        None
    }

    fn writable(&mut self, _: u64, _: u64, _: usize) -> Option<&mut [u8]> {
        None
    }

    fn copied(&mut self, _: u64, _: &Visit, _: Access, _: usize) {}

    fn atomic(&mut self, _: &Visit, _: u32, _: &[u8], _: &mut [u8]) -> bool {
        false
    }
}
