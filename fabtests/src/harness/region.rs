//! Memory that peers may reach.

#![allow(unsafe_code)]

use weft_client::sys::*;
use weft_client::{Domain, Mr, Object, Remote};

use super::buffer::{Buffer, piece};
use super::{Node, Peer, gpu};

/// The key of most cases' regions. Its top bit is set, as in MPICH's.
pub(crate) const KEY: u64 = 1 << 63 | 0x6b_6579;

/// Registered memory, with guards around each of its segments.
pub(crate) struct Region {
    /// Closes before the memory is freed.
    mr: Option<Mr>,
    buffer: Buffer,
}

impl Node {
    /// Lets peers read and write a copy of `contents`, under [`KEY`].
    #[track_caller]
    pub(crate) fn register(&self, contents: &[u8]) -> Region {
        self.register_as(contents, KEY, FI_REMOTE_READ | FI_REMOTE_WRITE, 1)
    }

    #[track_caller]
    pub(crate) fn register_as(
        &self,
        contents: &[u8],
        key: u64,
        access: u64,
        segments: usize,
    ) -> Region {
        // Device memory takes no atomic operations.
        let may_move = self.setup.memory && self.setup.caps & FI_ATOMIC == 0;
        let kind = may_move.then(|| gpu::next_kind(true)).flatten();
        Region::of(&self.domain, Buffer::holding(contents, segments, 1).moved(kind), key, access)
    }

    /// As [`register`](Self::register), in device memory.
    #[track_caller]
    pub(crate) fn register_on_gpu(&self, contents: &[u8]) -> Region {
        let buffer = Buffer::holding(contents, 1, 1).moved(Some(gpu::Allocator::Plain));
        assert!(buffer.on_gpu.is_some(), "fork before the first use of a GPU");
        Region::of(&self.domain, buffer, KEY, FI_REMOTE_READ | FI_REMOTE_WRITE)
    }
}

impl Region {
    /// Registers a copy of `contents`, in that many segments.
    #[track_caller]
    pub(crate) fn register(
        domain: &Domain,
        contents: &[u8],
        key: u64,
        access: u64,
        segments: usize,
    ) -> Self {
        Self::of(domain, Buffer::holding(contents, segments, 1), key, access)
    }

    #[track_caller]
    fn of(domain: &Domain, buffer: Buffer, key: u64, access: u64) -> Self {
        let iov: Vec<_> = buffer.pieces().map(|memory| piece(memory)).collect();
        let mr = match buffer.on_gpu {
            Some(_) => gpu::register(domain, &iov, FI_HMEM_CUDA, access, key),
            // SAFETY: the region closes before its buffer goes.
            None => unsafe { Mr::register_vector(domain, &iov, access, key) },
        };
        Self { mr: Some(mr.expect("registering")), buffer }
    }

    pub(crate) fn mr(&self) -> &Mr {
        self.mr.as_ref().expect("the region is open")
    }

    /// The virtual address of its first byte.
    pub(crate) fn address(&self) -> u64 {
        self.buffer.pieces().next().expect("a segment").expose_provenance() as u64
    }

    /// What it holds now. The guards must be untouched.
    #[track_caller]
    pub(crate) fn contents(&self) -> Vec<u8> {
        self.buffer.received(self.buffer.len())
    }

    /// Closes the region, and keeps the memory.
    #[track_caller]
    pub(crate) fn close(&mut self) {
        self.mr.take().expect("the region is open").close().expect("closing a region");
    }

    pub(crate) fn first_word(&self) -> u64 {
        self.buffer.first_word()
    }

    /// Overwrites the memory, as a program that reuses it does.
    pub(crate) fn fill(&self, byte: u8) {
        self.buffer.fill(byte);
    }
}

impl<P> Peer<P> {
    /// A place in the peer's region of [`KEY`].
    pub(crate) fn at(&self, offset: usize) -> Remote {
        Remote { peer: self.addr, addr: offset as u64, key: KEY }
    }
}
