//! Messages in device memory, which the processor cannot read.
//!
//! A short one is [staged](SendBuffer::stage) whole, and then travels as any other. A long one takes a
//! rendezvous, and is staged piece by piece as it streams.
//!
//! A local receiver copies a long one itself. The sender *exports* each allocation once, and an RTS
//! then gives only an address. The sender also decides what stays mapped, since only it can tell that
//! memory has been freed. A receiver that cannot map answers CTS, as it would for any other message.

use std::collections::BTreeMap;

use super::io::FrameIo;
use super::rndv::Match;
use crate::link::api::{Channel, Violation};
use crate::wire::{Header, Location, Opcode};
use crate::{
    Allocation, Completions, Error, Import, MAX_HANDLE, MemoryKind, RecvBuffer, SendBuffer,
};

/// The longest message that is staged before its receive is known.
const MAX_WHOLE: usize = 512 << 10;

/// The most allocations that one side of a connection has exported. Each may hold a descriptor.
const MAX_EXPORTS: usize = 64;

/// How a message in device memory is to be sent.
pub(super) enum Way {
    /// It is in host memory now.
    Staged,
    Rendezvous(Location),
    /// Not yet: its RTS would overtake an export, and so name the allocation that was there before.
    Blocked,
    Failed(Error),
}

/// The allocations that the peer may have mapped, the least recently used first.
#[derive(Default)]
pub(crate) struct Exports(Vec<Box<dyn Allocation>>);

fn size(allocation: &dyn Allocation) -> usize {
    (allocation.range().end - allocation.range().start) as usize
}

impl Exports {
    pub(super) fn choose<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        buffer: &mut S,
        cq: &mut impl Completions<S, R>,
    ) -> Way {
        let len = buffer.size();
        if len > io.thresholds.max_eager
            && len >= io.thresholds.min_mapped
            && io.channel.local_peer().is_some()
            && let Some(address) = self.expose(io, buffer, cq)
        {
            let exported = io.write_responses(cq).is_ok();
            return if exported {
                Way::Rendezvous(Location::mapped(address))
            } else {
                Way::Blocked
            };
        }
        match (len <= MAX_WHOLE).then(|| buffer.stage(0)) {
            Some(Err(error)) => Way::Failed(error),
            _ if buffer.memory() == MemoryKind::Host => {
                io.counters.staged_bytes += len as u64;
                Way::Staged
            }
            _ => Way::Rendezvous(Location::contiguous(0)),
        }
    }

    /// Exports those of a buffer's allocations that the peer lacks, and returns the buffer's address.
    fn expose<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        buffer: &mut S,
        cq: &mut impl Completions<S, R>,
    ) -> Option<u64> {
        let start = buffer.device_address()?;
        let (mut next, mut used, mut new) = (start, 0, Vec::new());
        while next - start < buffer.size() as u64 {
            let allocation = buffer.allocation(next).filter(|_| used + new.len() < MAX_EXPORTS)?;
            let (range, id) = (allocation.range(), allocation.id());
            next = range.end;
            match self.0.iter().position(|it| it.range() == range && it.id() == id) {
                Some(at) => {
                    self.0[at..].rotate_left(1);
                    used += 1;
                }
                None => new.push(allocation),
            }
        }
        for mut allocation in new {
            let handle = allocation.export()?;
            self.make_room(io, &*allocation, used, cq);
            let args = [allocation.range().start, size(&*allocation) as u64];
            io.respond(Header::new(Opcode::Export, 0, args, handle.len()), &handle, cq);
            self.0.push(allocation);
            used += 1;
        }
        Some(start)
    }

    /// Revokes what has been freed, and then the oldest until `new` fits. The latest `used` stay.
    fn make_room<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        new: &dyn Allocation,
        used: usize,
        cq: &mut impl Completions<S, R>,
    ) {
        self.review(io, cq);
        let mut bytes = size(new) + self.0.iter().map(|it| size(&**it)).sum::<usize>();
        while self.0.len() >= MAX_EXPORTS || self.0.len() > used && bytes > io.thresholds.max_mapped
        {
            let oldest = self.0.remove(0);
            bytes -= size(&*oldest);
            revoke(io, &*oldest, cq);
        }
    }

    /// Revokes the allocations that are no longer live. Returns whether there were any.
    pub(crate) fn review<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        cq: &mut impl Completions<S, R>,
    ) -> bool {
        self.0.extract_if(.., |it| !it.is_live()).map(|it| revoke(io, &*it, cq)).count() > 0
    }
}

fn revoke<C: Channel, S: SendBuffer, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    allocation: &dyn Allocation,
    cq: &mut impl Completions<S, R>,
) {
    io.respond(Header::new(Opcode::Export, 0, [allocation.range().start, 0], 0), &[], cq);
}

/// The allocations that the peer has exported, with their lengths, by their addresses there.
#[derive(Default)]
pub(crate) struct Imports(BTreeMap<u64, (usize, Import)>);

impl Imports {
    /// Handles an `Export` frame.
    pub(crate) fn on_export<C: Channel, S, R>(
        &mut self,
        channel: &mut C,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let [address, len] = header.args();
        self.0.remove(&address);
        if self.0.len() == MAX_EXPORTS || header.len() > MAX_HANDLE {
            return Err(Violation("it exported too many allocations, or too long a handle"));
        }
        let handle = &mut [0; MAX_HANDLE][..header.len()];
        channel.read(handle);
        if len > 0
            && let Some(process) = channel.local_peer()
            && let Some(import) = cq.import(handle, len as usize, process)
        {
            self.0.insert(address, (len as usize, import));
        }
        Ok(())
    }

    /// Copies a message from its sender's device. Any other, and one that cannot be mapped, is given
    /// back for the rendezvous to fetch.
    pub(crate) fn pull<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        mut matched: Match<R>,
        cq: &mut impl Completions<S, R>,
    ) -> Option<Match<R>> {
        let Match { rts, envelope, buffer } = &mut matched;
        let Some(address) = rts.location.mapped_address() else { return Some(matched) };
        let wanted = envelope.len.min(buffer.capacity());
        // A sender that has left may have reused its buffer, before the copy or during it.
        let mut copy = || {
            io.channel.local_peer()?;
            self.copy(address, wanted, buffer, cq)?;
            io.channel.local_peer()
        };
        if wanted == 0 || copy().is_none() {
            rts.location = Location::contiguous(0);
            return Some(matched);
        }
        io.counters.mapped_bytes += wanted as u64;
        io.queue_done(Header::done(rts.key.get()), matched.buffer, matched.envelope);
        io.try_write_responses(cq);
        None
    }

    fn copy<S, R>(
        &mut self,
        mut address: u64,
        mut left: usize,
        buffer: &mut R,
        cq: &mut impl Completions<S, R>,
    ) -> Option<()> {
        let (&first, _) = self.0.range(..=address).next_back()?;
        let (mut imports, mut parts) = (self.0.range_mut(first..), Vec::new());
        while left > 0 {
            let (&start, (len, import)) = imports.next()?;
            let offset = address.checked_sub(start)? as usize;
            let count = len.checked_sub(offset)?.min(left);
            parts.push((import, offset..offset + count));
            (address, left) = (address.checked_add(count as u64)?, left - count);
        }
        cq.pull(buffer, parts).then_some(())
    }
}
