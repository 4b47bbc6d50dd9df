//! The target's side of RMA.

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::one_sided::Grants;
use super::{AtomicRequest, CopyRequest, ExposedRequest, unstreamed};
use crate::link::api::{Channel, CmaError, Full, Local, Violation};
use crate::matching::Pool;
use crate::proto::cma::{Owner, PeerBuffer};
use crate::proto::io::{FrameIo, Next, Output};
use crate::proto::region::RegionCopy;
use crate::wire::{DataKind, Header, MAX_EAGER, Status};
use crate::{Access, Completions, MAX_ATOMIC, Memory, RecvBuffer, Registration, SendBuffer};

/// Serves one peer's requests.
#[derive(Default)]
pub(crate) struct Responder {
    /// The write whose bytes are arriving.
    write: Option<RegionCopy>,
    /// Made when the peer first asks for a window.
    pub(super) grants: Option<Box<Grants>>,
}

impl Responder {
    /// Call this after each batch of frames, for the sake of a peer that has windows.
    #[inline(always)]
    pub(crate) fn end_batch<C, S, R>(&self, io: &mut FrameIo<C, S, R>) {
        if self.grants.as_ref().is_some_and(|grants| grants.owes_progress(io)) {
            io.output = Output::Ready;
        }
    }

    /// Tells such a peer how many of its messages were handled, if that is news.
    #[inline]
    pub(crate) fn write_progress<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
    ) -> Result<(), Full> {
        self.grants.as_mut().map_or(Ok(()), |grants| grants.write_progress(io))
    }

    /// The regions of which the peer has windows.
    pub(crate) fn windows(&self) -> impl Iterator<Item = Registration> {
        self.grants.iter().flat_map(|grants| grants.regions())
    }

    /// Tells the peer that the window of a region has gone.
    pub(crate) fn revoke<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        region: Registration,
        cq: &mut impl Completions<S, R>,
    ) {
        self.grants.iter_mut().for_each(|grants| grants.revoke(io, region, cq));
    }

    /// Reads the request at the start of a payload, and says how many bytes follow it.
    pub(super) fn read_request<T: FromBytes + IntoBytes, C: Channel, S, R>(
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
            _ if header.is_exposed() => (size_of::<ExposedRequest>(), 0),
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

    /// Serves a read or a write whose initiator has exposed its buffer. `also_initiating` says that
    /// we have exposed one too.
    pub(crate) fn on_exposed<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        (header, access): (&Header, Access),
        also_initiating: bool,
        memory: &mut dyn Memory,
    ) -> Result<Next, Violation> {
        let mut copy = self.open_copy(io, header, access, memory)?;
        let mut request = ExposedRequest::new_zeroed();
        io.channel.read(request.as_mut_bytes());
        let name = (Owner::Rma, request.sequence.get().into());
        let mut serve = || {
            let mut buffer = PeerBuffer::open(io, name, request.location, also_initiating)?;
            while copy.done < copy.len {
                let run = match access {
                    Access::Read => copy.readable(memory).map(Local::From),
                    Access::Write => copy.writable(copy.len - copy.done, memory).map(Local::from),
                };
                let Some(run) = run else { break };
                let (len, is_exclusive) = (run.len(), matches!(run, Local::Into(_)));
                buffer.copy(io, run)?;
                if is_exclusive {
                    copy.filled(len, memory);
                }
                copy.done += len;
            }
            Ok(())
        };
        let status = match serve() {
            Ok(()) => copy.finish(memory),
            Err(CmaError::Fault) => Status::Fault,
            Err(CmaError::Forbidden) => Status::Forbidden,
        };
        io.acknowledge(status);
        Ok(Next::Pause)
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
            let placed = write.fill(left, memory, |run| io.channel.read(run));
            let read = placed.unwrap_or_else(|| io.channel.read(&mut [0; 1024][..left.min(1024)]));
            if read == 0 {
                return Ok(Next::Stall);
            }
            write.done += read;
        }
        if let Some(write) = self.write.take_if(|write| write.done == write.len) {
            io.acknowledge(write.finish(memory));
        } else if len == 0 {
            // The initiator could not stage the rest.
            self.write = None;
            io.acknowledge(Status::Fault);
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
        let status = read.finish(cq.memory());
        respond(io, &block[..read.len], status, cq);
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
        respond(io, result, if allowed { Status::Done } else { Status::Denied }, cq);
        pool.put(block);
        Ok(())
    }
}

/// Responds with `bytes`, or with an `Ack` if there are none to give.
fn respond<C: Channel, S: SendBuffer, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    bytes: &[u8],
    status: Status,
    cq: &mut impl Completions<S, R>,
) {
    if status != Status::Done || bytes.is_empty() {
        io.acknowledge(status);
    } else {
        io.respond(Header::data(DataKind::Response, 0, bytes.len()), bytes, cq);
    }
}
