//! Operations that went to the provider in parts, and end with the last of them.

use slab::Slab;
use weft_sys::*;

use crate::error::Result;
use crate::op::transfer::SendOp;

/// The only flag of a part, whose context is the key of its operation here.
pub(crate) const PART: u64 = FI_MORE;

#[derive(Debug, Default)]
pub(crate) struct Joins(Slab<Join>);

#[derive(Debug)]
struct Join {
    whole: SendOp,
    pending: usize,
    /// The first failure of a part.
    result: Result<()>,
}

impl Joins {
    /// The caller counts as a part, so that the operation cannot end while it adds others.
    pub(crate) fn open(&mut self, whole: SendOp) -> usize {
        self.0.insert(Join { whole, pending: 1, result: Ok(()) })
    }

    pub(crate) fn add_part(&mut self, key: usize) {
        self.0[key].pending += 1;
    }

    /// Forgets an operation of which the provider has no part.
    pub(crate) fn abandon(&mut self, key: usize) {
        self.0.remove(key);
    }

    /// Counts the end of a part, and gives the operation with its result if that was the last.
    pub(super) fn end(&mut self, key: usize, result: Result<()>) -> Option<(SendOp, Result<()>)> {
        let join = &mut self.0[key];
        join.pending -= 1;
        if join.result.is_ok() {
            join.result = result;
        }
        (join.pending == 0).then(|| self.0.remove(key)).map(|join| (join.whole, join.result))
    }
}
