//! An operation's buffers in device memory, as the host sees them: one window at a time.
//!
//! There are two pieces. While the provider works on the *near* one, the device fills or drains the
//! *far* one. So a wait is for one piece at most, and a link that is slower than the device has none.

#![allow(unsafe_code)]

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use super::driver::MemoryKind;
use super::handle::Handle;
use super::piece::{OpenDevice, Piece};
use super::table::{DeviceRegion, Devices};
use crate::error::{Error, Result};

/// The most that a receive takes of pageable memory at a time: its message may be much shorter than it.
const PAGEABLE: usize = 64 << 10;

/// A piece, and the offsets in the operation that it stands for.
#[derive(Debug, Default)]
struct Window {
    piece: Option<Piece>,
    range: Range<usize>,
}

#[derive(Debug)]
pub(crate) struct Staging {
    pub(super) region: Arc<DeviceRegion>,
    /// Set if peers may map it.
    pub(super) shared: Option<Arc<Devices>>,
    /// The addresses of the buffers, of which some may be the host's.
    segments: Vec<Range<usize>>,
    len: usize,
    near: Window,
    far: Window,
    /// Whether a copy may be under way.
    busy: bool,
    failure: Option<Error>,
    /// Takes the rest of a message whose receive has failed.
    sink: Vec<u8>,
    handles: Vec<Arc<Handle>>,
}

impl Staging {
    /// # Safety
    ///
    /// The segments are the operation's until this is dropped. Only those of a receive get [`room`](Self::room).
    pub(crate) unsafe fn new(
        region: Arc<DeviceRegion>,
        shared: Option<Arc<Devices>>,
        segments: Vec<Range<usize>>,
    ) -> Box<Self> {
        let len = segments.iter().map(Range::len).sum();
        let (near, far, busy, failure, sink, handles) = Default::default();
        Box::new(Self { region, shared, segments, len, near, far, busy, failure, sink, handles })
    }

    /// The same for some of its segments' bytes.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new).
    pub(crate) unsafe fn part(&self, segments: Vec<Range<usize>>) -> Box<Self> {
        // SAFETY: the caller vouches for the segments.
        unsafe { Self::new(self.region.clone(), self.shared.clone(), segments) }
    }

    /// Splits the first `len` bytes off one segment.
    pub(crate) fn carve(&mut self, len: usize) -> Box<Self> {
        let front = self.segments[0].start..self.segments[0].start + len;
        self.len = self.len.checked_sub(len).expect("it has room");
        self.segments[0].start = front.end;
        // SAFETY: those bytes were ours, and no longer are.
        unsafe { self.part(vec![front]) }
    }

    pub(crate) fn device(&self) -> &Arc<OpenDevice> {
        &self.region.device
    }

    /// The kind of memory that a send's bytes are in, which is the host's once all are staged.
    #[inline(never)]
    pub(crate) fn kind(&self) -> MemoryKind {
        if self.near.range == (0..self.len) { MemoryKind::Host } else { self.device().kind }
    }

    /// Where its bytes start, if peers may map them.
    pub(crate) fn address(&self) -> Option<usize> {
        (self.shared.is_some() && self.segments.len() == 1).then(|| self.segments[0].start)
    }

    /// Keeps the handle of one of its allocations until the operation ends.
    pub(super) fn hold(&mut self, handle: &Arc<Handle>) {
        if !self.handles.iter().any(|held| Arc::ptr_eq(held, handle)) {
            self.handles.push(handle.clone());
        }
    }

    /// The bytes from `offset` on, as far as they are staged.
    #[inline(never)]
    pub(crate) fn bytes(&self, offset: usize) -> &[u8] {
        match &self.near {
            Window { piece: Some(piece), range } if range.contains(&offset) => {
                &piece[offset - range.start..range.len()]
            }
            _ => &[],
        }
    }

    /// Brings the bytes from `offset` on near, and starts to fetch those behind them.
    pub(crate) fn stage(&mut self, offset: usize) -> Result<()> {
        self.attempt(|this| {
            if this.near.range.contains(&offset) || offset >= this.len {
                return Ok(());
            }
            if !this.far.range.contains(&offset) {
                this.wait()?;
                this.fetch(offset)?;
            }
            this.wait()?;
            mem::swap(&mut this.near, &mut this.far);
            if this.near.range.end < this.len { this.fetch(this.near.range.end) } else { Ok(()) }
        })
    }

    fn fetch(&mut self, offset: usize) -> Result<()> {
        self.aim_far(offset, self.len - offset)?;
        self.copy_far(|host, device| (host, device))
    }

    /// Room for the bytes from `offset` on. The near piece is drained once its end has been reached,
    /// so they must be written in order. It cannot fail: [`finish`](Self::finish) tells of that.
    pub(crate) fn room(&mut self, offset: usize) -> &mut [u8] {
        if offset >= self.len {
            return &mut [];
        }
        let moved = self.attempt(|this| {
            if this.near.range.contains(&offset) {
                return Ok(());
            }
            this.wait()?;
            this.aim_far(offset, PAGEABLE.min(this.len - offset))?;
            mem::swap(&mut this.near, &mut this.far);
            if this.far.range.end == offset { this.drain() } else { Ok(()) }
        });
        match (&mut self.near, moved) {
            (Window { piece: Some(piece), range }, Ok(())) => {
                &mut piece[offset - range.start..range.len()]
            }
            _ => {
                self.sink.resize(4096, 0);
                &mut self.sink[..4096.min(self.len - offset)]
            }
        }
    }

    fn drain(&mut self) -> Result<()> {
        self.copy_far(|host, device| (device, host))
    }

    /// Sees that the device has the first `len` bytes of a receive.
    pub(crate) fn finish(&mut self, len: usize) -> Result<()> {
        let drained = self.attempt(|this| {
            // The piece that was far is kept until its copy is over.
            mem::swap(&mut this.near, &mut this.far);
            this.far.range.end = this.far.range.end.min(len);
            this.drain()
        });
        let waited = self.wait();
        (self.near, self.far) = Default::default();
        drained.and(waited)
    }

    /// Has the far piece, which no copy is using, stand for the bytes from `offset` on.
    fn aim_far(&mut self, offset: usize, wanted: usize) -> Result<()> {
        let piece = self.far.piece.take().map_or_else(|| self.device().piece(wanted), Ok)?;
        self.far.range = offset..self.len.min(offset + piece.capacity());
        self.far.piece = Some(piece);
        Ok(())
    }

    /// Starts the copies between the far piece and the segments, in the direction that `to_from` gives.
    fn copy_far(&mut self, to_from: fn(usize, usize) -> (usize, usize)) -> Result<()> {
        let Some(mut host) = self.far.piece.as_mut().map(Piece::address) else { return Ok(()) };
        for run in runs(&self.segments, self.far.range.clone()) {
            let (to, from) = to_from(host, run.start);
            self.busy = true;
            // SAFETY: the run is the operation's, and the piece has room for all runs. That is neither
            // lent nor freed before a wait, which a drop makes too.
            unsafe { self.region.device.device.copy(to, from, run.len()) }?;
            host += run.len();
        }
        Ok(())
    }

    pub(crate) fn wait(&mut self) -> Result<()> {
        if mem::take(&mut self.busy) { self.region.device.device.wait() } else { Ok(()) }
    }

    /// Takes a step, unless an earlier one has failed.
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        step(self).inspect_err(|error| {
            _ = self.wait();
            (self.near, self.far, self.failure) =
                (Window::default(), Window::default(), Some(error.clone()));
        })
    }
}

/// A copy cannot be cancelled.
impl Drop for Staging {
    fn drop(&mut self) {
        _ = self.wait();
    }
}

/// The addresses of the bytes at the offsets `wanted`, within `segments` laid end to end.
pub(super) fn runs(
    segments: &[Range<usize>],
    wanted: Range<usize>,
) -> impl Iterator<Item = Range<usize>> {
    let mut offset = 0;
    segments.iter().filter_map(move |segment| {
        let within = |at: usize| segment.start + at.saturating_sub(offset).min(segment.len());
        let run = within(wanted.start)..within(wanted.end);
        offset += segment.len();
        (!run.is_empty()).then_some(run)
    })
}
