//! Receives that are filled straight from the device memory of a local peer.

#![allow(unsafe_code)]

use std::ops::Range;

use super::completions::Completions;
use crate::hmem::ipc::{self, Import};
use crate::op::transfer::RecvOp;

impl Completions<'_> {
    /// Takes the handle of an [allocation](crate::Allocation::export) of `len` bytes, from the process
    /// of that id. It gives `None` if the endpoint is to map nothing.
    pub fn import(&mut self, handle: &[u8], len: usize, process: u32) -> Option<Import> {
        self.bindings.hmem.as_ref()?.shared().map(|_| Import::new(handle, len, process))
    }

    /// Fills `op` from its start with these parts of imports, and waits for the copy. With `false`, the
    /// bytes have to come another way. That is so for host memory in a domain that has had no device's:
    /// the copy would need a context on the device.
    pub fn pull<'a>(
        &mut self,
        op: &mut RecvOp,
        parts: impl Iterator<Item = (&'a mut Import, Range<usize>)>,
    ) -> bool {
        let Some(hmem) = &self.bindings.hmem else { return false };
        let device = op.buffers.staging().map(|staging| staging.device().clone());
        // Whatever has been staged is dropped, or it would land on top.
        op.buffers.finish(0).is_ok()
            // SAFETY: the segments are those of a receive, which is borrowed meanwhile.
            && unsafe { ipc::pull(&hmem.devices, device, &op.buffers.segments(), parts) }.is_some()
    }
}
