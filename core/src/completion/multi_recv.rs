//! The state of multi-receive buffers.
//!
//! Messages are carved from the front of such a buffer, and may complete in any order. The program
//! gets the buffer back, by `FI_MULTI_RECV` in a completion, once every piece and the rest have ended.

use slab::Slab;

use super::cq::Failure;
use crate::error::{Result, ensure};
use crate::op::buffers::Pool;
use crate::op::transfer::RecvOp;

/// The bit of a key that says that the buffer was posted to a shared receive context.
const SHARED: u32 = 1 << 31;

#[derive(Debug, Default)]
pub(crate) struct MultiRecv {
    /// The pieces that have ended.
    ended: u64,
    /// The pieces that were carved, which is known once the rest of the buffer has ended.
    carved: Option<u64>,
    /// The cancellation or failure of the rest. It is reported last, as a program frees the buffer then.
    pub(super) failure: Option<Failure>,
}

/// The buffers of an endpoint or a shared receive context, by the key that each part carries.
#[derive(Debug, Default)]
pub(crate) struct MultiRecvs {
    buffers: Slab<MultiRecv>,
    key_bits: u32,
}

pub(super) fn is_shared(part: &RecvOp) -> bool {
    part.multi_key & SHARED != 0
}

impl MultiRecvs {
    pub(crate) fn shared() -> Self {
        Self { key_bits: SHARED, ..Self::default() }
    }

    /// Makes `op` a multi-receive buffer, which stays posted while it has `min_room` bytes left.
    pub(crate) fn open(&mut self, op: &mut RecvOp, min_room: usize, pool: &mut Pool) -> Result<()> {
        ensure!(op.buffers.is_contiguous(), INVAL, "a multi-receive buffer must be contiguous");
        let key = self.buffers.insert(MultiRecv::default()) as u32;
        op.make_multi(key | self.key_bits, min_room, pool);
        Ok(())
    }

    /// Counts the end of a part, and gives the buffer's state if that was the last.
    pub(super) fn end(&mut self, part: &RecvOp, rest_failed: Option<Failure>) -> Option<MultiRecv> {
        let key = (part.multi_key & !SHARED) as usize;
        let buffer = &mut self.buffers[key];
        match part.buffers.carved() {
            None => buffer.ended += 1,
            carved => (buffer.carved, buffer.failure) = (carved, rest_failed),
        }
        (buffer.carved == Some(buffer.ended)).then(|| self.buffers.remove(key))
    }

    /// Drops the state of a buffer that the provider refused.
    pub(crate) fn refused(&mut self, key: u32) {
        self.buffers.try_remove(key as usize);
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.buffers.is_empty()
    }
}
