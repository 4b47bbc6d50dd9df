//! The target's side of RMA.

use zerocopy::{FromBytes, IntoBytes};

use super::{AtomicRequest, CopyRequest, unstreamed};
use crate::link::api::{Channel, Violation};
use crate::matching::Pool;
use crate::proto::io::{FrameIo, Next};
use crate::proto::region::RegionCopy;
use crate::wire::{DataKind, Header, MAX_EAGER};
use crate::{Access, Completions, MAX_ATOMIC, Memory, RecvBuffer, SendBuffer};

/// Serves one peer's requests.
#[derive(Default)]
pub(crate) struct Responder {
    /// The write whose bytes are arriving.
    write: Option<RegionCopy>,
}

impl Responder {
    /// Reads the request at the start of a payload, and says how many bytes follow it.
    fn read_request<T: FromBytes + IntoBytes, C: Channel, S, R>(
        &self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
    ) -> Result<(T, usize), Violation> {
        if self.write.is_some() {
            return Err(Violation("it made a request in the middle of a write"));
        }
        let rest =
            header.len().checked_sub(size_of::<T>()).ok_or(Violation("a request is too short"))?;
        let mut request = T::new_zeroed();
        io.channel.read(request.as_mut_bytes());
        io.counters.rma_received += 1;
        Ok((request, rest))
    }

    fn open_copy<C: Channel, S, R>(
        &self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
        access: Access,
        memory: &mut dyn Memory,
    ) -> Result<RegionCopy, Violation> {
        let (request, rest): (CopyRequest, _) = self.read_request(io, header)?;
        let len = isize::try_from(request.len.get());
        let len = len.map_err(|_| Violation("it asked for an impossible length"))?.unsigned_abs();
        let (in_request, in_response) = match access {
            Access::Write => (unstreamed(len), 0),
            Access::Read => (0, unstreamed(len)),
        };
        if rest != in_request {
            return Err(Violation("a request has the wrong length"));
        }
        io.rx_credit.charge(in_response)?;
        Ok(RegionCopy::new(
            header.rma_request(io.sender.address, request.data.get()),
            access,
            len,
            memory,
        ))
    }

    pub(crate) fn on_write<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
        memory: &mut dyn Memory,
    ) -> Result<(), Violation> {
        let write = self.open_copy(io, header, Access::Write, memory)?;
        let len = self.write.insert(write).len;
        if len <= MAX_EAGER { self.on_write_data(io, len, memory).map(drop) } else { Ok(()) }
    }

    /// Places the next `len` bytes of the current write, or drops them if it is denied.
    pub(crate) fn on_write_data<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        len: usize,
        memory: &mut dyn Memory,
    ) -> Result<Next, Violation> {
        let write = self.write.as_mut().filter(|write| len <= write.len - write.done);
        let write = write.ok_or(Violation("it sent bytes that belong to no write"))?;
        let end = write.done + len;
        while write.done < end {
            let left = end - write.done;
            let read = match write.writable(left, memory) {
                Some(run) => io.channel.read(run),
                None => io.channel.read(&mut [0; 1024][..left.min(1024)]),
            };
            if read == 0 {
                return Ok(Next::Stall);
            }
            write.done += read;
        }
        if let Some(write) = self.write.take_if(|write| write.done == write.len) {
            io.acknowledge(write.finish(memory));
        }
        Ok(Next::Release)
    }

    pub(crate) fn on_read<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
        pool: &mut Pool,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let mut read = self.open_copy(io, header, Access::Read, cq.memory())?;
        if read.len > MAX_EAGER {
            io.respond_read(read, cq);
            return Ok(());
        }
        // Copy the bytes now, since the next frame may be a write to the same place.
        let mut block = pool.take(read.len);
        while let Some(run) = read.readable(cq.memory()) {
            block[read.done..][..run.len()].copy_from_slice(run);
            read.done += run.len();
        }
        let denied = read.finish(cq.memory());
        respond(io, &block[..read.len], denied, cq);
        pool.put(block);
        Ok(())
    }

    pub(crate) fn on_atomic<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        header: &Header,
        pool: &mut Pool,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let (atomic, len): (AtomicRequest, _) = self.read_request(io, header)?;
        let result_len = atomic.result_len.get() as usize;
        if len.max(result_len) > MAX_ATOMIC {
            return Err(Violation("an atomic operation is too long"));
        }
        io.rx_credit.charge(result_len)?;
        let mut block = pool.take(len + result_len);
        let (operands, result) = block[..len + result_len].split_at_mut(len);
        io.channel.read(operands);
        result.fill(0);
        let request = header.rma_request(io.sender.address, atomic.data.get());
        let allowed = cq.memory().atomic(&request, atomic.code.get(), operands, result);
        respond(io, result, !allowed, cq);
        pool.put(block);
        Ok(())
    }
}

/// Responds with `bytes`, or with an `Ack` if there are none to give.
fn respond<C: Channel, S: SendBuffer, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    bytes: &[u8],
    denied: bool,
    cq: &mut impl Completions<S, R>,
) {
    if denied || bytes.is_empty() {
        io.acknowledge(denied);
    } else {
        io.respond(Header::data(DataKind::Response, 0, bytes.len()), bytes, cq);
    }
}
