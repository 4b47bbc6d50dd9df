//! The pieces of host memory that a device's bytes pass through.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use weft_limits::memory;

use super::driver::{Device, MemoryKind};
use super::handle::Handles;
use crate::error::Result;
use crate::sync::lock;

/// The bytes of a pinned piece: enough that a copy takes longer than the calls which drive it.
pub(crate) const PIECE: usize = 512 << 10;

/// The most pieces that are pinned for one device. Beyond them, the driver copies to pageable memory.
const MAX_PINNED: usize = 32;

/// No page is larger.
const PAGE: usize = 64 << 10;

/// A device that a domain has opened, and its pinned pieces.
pub(crate) struct OpenDevice {
    pub(crate) kind: MemoryKind,
    pub(super) device: Box<dyn Device>,
    pub(super) handles: Handles,
    pinned: Mutex<Pinned>,
}

#[derive(Default)]
struct Pinned {
    idle: Vec<Vec<u8>>,
    made: usize,
}

/// It goes back to its device when it is dropped. No copy may be under way then.
pub(super) struct Piece {
    bytes: Vec<u8>,
    used: Range<usize>,
    pinned_by: Option<Arc<OpenDevice>>,
}

fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    memory::grow(|| bytes.try_reserve_exact(len))?;
    bytes.resize(len, 0);
    Ok(bytes)
}

/// The whole pages within a pinned piece's bytes.
fn pages(bytes: &[u8]) -> Range<usize> {
    let start = bytes.as_ptr().addr().wrapping_neg() % PAGE;
    start..start + PIECE
}

impl OpenDevice {
    pub(super) fn new(kind: MemoryKind, device: Box<dyn Device>) -> Arc<Self> {
        Arc::new(Self { kind, device, handles: Handles::default(), pinned: Mutex::default() })
    }

    /// A piece of at least `wanted` bytes, or else of [`PIECE`].
    pub(super) fn piece(self: &Arc<Self>, wanted: usize) -> Result<Piece> {
        let mut pinned = lock(&self.pinned);
        if pinned.idle.is_empty() && pinned.made < MAX_PINNED {
            let mut bytes = zeroed(PIECE + PAGE)?;
            let start = bytes.as_mut_ptr().expose_provenance() + pages(&bytes).start;
            // SAFETY: these are whole pages. They come back here, and are unpinned before they are freed.
            match unsafe { self.device.pin(start..start + PIECE) } {
                Ok(()) => {
                    pinned.made += 1;
                    pinned.idle.push(bytes);
                }
                Err(error) => {
                    tracing::warn!("staging through pageable memory, which is slower: {error}");
                    pinned.made = MAX_PINNED;
                }
            }
        }
        let Some(bytes) = pinned.idle.pop() else {
            let len = wanted.min(PIECE);
            return Ok(Piece { bytes: zeroed(len)?, used: 0..len, pinned_by: None });
        };
        Ok(Piece { used: pages(&bytes), bytes, pinned_by: Some(self.clone()) })
    }
}

impl Drop for OpenDevice {
    fn drop(&mut self) {
        for bytes in &lock(&self.pinned).idle {
            self.device.unpin(bytes.as_ptr().addr() + pages(bytes).start);
        }
    }
}

impl fmt::Debug for OpenDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind.fmt(f)
    }
}

impl Piece {
    /// Where it starts. No reference is made, since a copy may be under way.
    pub(super) fn address(&mut self) -> usize {
        self.bytes.as_mut_ptr().expose_provenance() + self.used.start
    }

    pub(super) fn capacity(&self) -> usize {
        self.used.len()
    }
}

impl Deref for Piece {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.used.clone()]
    }
}

impl DerefMut for Piece {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.used.clone()]
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        if let Some(device) = &self.pinned_by {
            lock(&device.pinned).idle.push(mem::take(&mut self.bytes));
        }
    }
}

impl fmt::Debug for Piece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Piece({})", self.capacity())
    }
}
