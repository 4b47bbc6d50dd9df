//! The piece through which an endpoint serves its peers' accesses to device memory.
//!
//! Peers take turns at it, and a region may close between any two calls, so no copy outlasts its call.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::piece::{OpenDevice, PIECE, Piece};
use crate::error::Result;

#[derive(Debug, Default)]
pub(crate) struct Bounce {
    piece: Option<Piece>,
    /// The addresses whose bytes the piece has.
    holds: Range<usize>,
}

fn logged<T>(result: Result<T>) -> Option<T> {
    result
        .inspect_err(|error| tracing::error!("a peer's access to device memory fails: {error}"))
        .ok()
}

impl Bounce {
    /// Forgets what it holds, which is too old for an access that begins now.
    #[inline(always)]
    pub(crate) fn expire(&mut self) {
        self.holds.end = 0;
    }

    /// Room for up to `len` bytes.
    pub(crate) fn room(&mut self, device: &Arc<OpenDevice>, len: usize) -> Option<&mut [u8]> {
        self.expire();
        let piece = logged(self.piece.take().map_or_else(|| device.piece(PIECE), Ok))?;
        Some(&mut self.piece.insert(piece)[..len.min(PIECE)])
    }

    /// The first bytes of `from`.
    ///
    /// # Safety
    ///
    /// Those addresses are readable by `device`.
    pub(crate) unsafe fn read(
        &mut self,
        device: &Arc<OpenDevice>,
        from: Range<usize>,
    ) -> Option<&[u8]> {
        if !self.holds.contains(&from.start) {
            let len = self.room(device, from.len())?.len();
            // SAFETY: the piece has room for that many of the bytes.
            logged(unsafe { copy(device, self.piece.as_mut()?.address(), from.start, len) })?;
            self.holds = from.start..from.start + len;
        }
        let wanted = from.start - self.holds.start..from.end.min(self.holds.end) - self.holds.start;
        self.piece.as_ref()?.get(wanted)
    }

    /// Copies the start of the [room](Self::room) to `to`.
    ///
    /// # Safety
    ///
    /// Those addresses are writable by `device`.
    pub(crate) unsafe fn write(&mut self, device: &OpenDevice, to: Range<usize>) -> Option<()> {
        let piece = self.piece.as_mut().filter(|piece| to.len() <= piece.capacity())?;
        // SAFETY: the piece has that many bytes.
        logged(unsafe { copy(device, to.start, piece.address(), to.len()) })
    }
}

/// # Safety
///
/// Both ranges are valid.
unsafe fn copy(device: &OpenDevice, to: usize, from: usize, len: usize) -> Result<()> {
    // SAFETY: they stay so until the wait has returned.
    unsafe { device.device.copy(to, from, len) }.and_then(|()| device.device.wait())
}
