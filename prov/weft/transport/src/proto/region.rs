//! The program's regions: a peer's read or write while it is being served, and those that hold
//! the program's own buffers.

use crate::link::api::{BufferAttr, Channel};
use crate::wire::Status;
use crate::{Access, Memory, RmaRequest, Room};

/// Shows a channel with RDMA the region that a buffer names, so that it need not register the buffer.
pub(super) fn introduce(channel: &mut impl Channel, attr: BufferAttr, memory: &mut dyn Memory) {
    if let Some(registration) = attr.registration
        && let Some(rdma) = channel.rdma()
        && let Some(lease) = memory.lease(registration)
    {
        rdma.adopt(lease);
    }
}

/// The region is looked up again for each piece, since the program may close it at any moment.
pub(super) struct RegionCopy {
    request: RmaRequest,
    access: Access,
    /// `None` once access is denied.
    region: Option<u64>,
    pub(super) len: usize,
    pub(super) done: usize,
    bounce: Vec<u8>,
}

impl RegionCopy {
    pub(super) fn new(
        request: RmaRequest,
        access: Access,
        len: usize,
        memory: &mut dyn Memory,
    ) -> Self {
        let region = memory.permit(&request, access, len);
        Self { request, access, region, len, done: 0, bounce: Vec::new() }
    }

    pub(super) fn is_denied(&self) -> bool {
        self.region.is_none()
    }

    fn offset(&self) -> u64 {
        self.request.target.offset.wrapping_add(self.done as u64)
    }

    /// The next bytes to read. There are none at the end, or once access is denied.
    pub(super) fn readable<'a>(&mut self, memory: &'a mut dyn Memory) -> Option<&'a [u8]> {
        let region = self.region.filter(|_| self.done < self.len)?;
        let run = memory.readable(region, self.offset(), self.len - self.done);
        self.region = run.is_some().then_some(region);
        run
    }

    /// Room for up to `len` of the next bytes, unless access is denied.
    pub(super) fn writable<'a>(
        &mut self,
        len: usize,
        memory: &'a mut dyn Memory,
    ) -> Option<Room<'a>> {
        let region = self.region?;
        let run = memory.room(region, self.offset(), len);
        self.region = run.is_some().then_some(region);
        run
    }

    /// Has `read` give up to `len` of the next bytes, and returns how many, unless access is denied.
    pub(super) fn fill(
        &mut self,
        len: usize,
        memory: &mut dyn Memory,
        read: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<usize> {
        let room = self.writable(len, memory)?;
        let is_exclusive = matches!(room, Room::Exclusive(_));
        let count = room.fill(&mut self.bounce, read);
        if is_exclusive {
            self.filled(count, memory);
        }
        Some(count)
    }

    /// Says that the next `len` bytes have been written to a [`Room::Exclusive`].
    pub(super) fn filled(&mut self, len: usize, memory: &mut dyn Memory) {
        let offset = self.offset();
        self.region = self.region.filter(|&region| len == 0 || memory.filled(region, offset, len));
    }

    /// Reports the finished copy to the program, unless it was denied.
    pub(super) fn finish(&self, memory: &mut dyn Memory) -> Status {
        let report = |region| memory.copied(region, &self.request, self.access, self.len);
        self.region.map(report).map_or(Status::Denied, |()| Status::Done)
    }
}
