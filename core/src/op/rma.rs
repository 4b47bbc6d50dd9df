//! Operations on a peer's memory.

use super::buffers::Buffers;
use super::transfer::{Operation, RecvOp, SendOp};

/// A place in a peer's memory. A provider carries it to the peer as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The key of the region.
    pub key: u64,
    /// The place within it.
    pub offset: u64,
}

/// An operation on a peer's memory, which ends once it has taken effect.
///
/// Its [`SendOp`] ends as a send does, and then its [`RecvOp`] in
/// [`Completions::fetched`](crate::Completions::fetched).
#[derive(Debug)]
pub enum Rma {
    /// Copies to the target.
    Write {
        /// The bytes.
        op: SendOp,
        /// Remote CQ data.
        data: Option<u64>,
    },
    /// Copies from the target.
    Read {
        /// It is filled.
        op: RecvOp,
    },
    /// Has the target call [`Completions::atomic`](crate::Completions::atomic).
    Atomic {
        /// Which operation, on which datatype.
        code: u32,
        /// Its input.
        operands: SendOp,
        /// Room for its output.
        result: Option<RecvOp>,
        /// Remote CQ data.
        data: Option<u64>,
    },
}

impl Operation for Rma {
    #[inline(always)]
    fn buffers(&mut self) -> &mut Buffers {
        match self {
            Self::Write { op, .. } | Self::Atomic { operands: op, result: None, .. } => {
                op.buffers()
            }
            // The operands of a fetching atomic are a copy.
            Self::Read { op } | Self::Atomic { result: Some(op), .. } => op.buffers(),
        }
    }
}
