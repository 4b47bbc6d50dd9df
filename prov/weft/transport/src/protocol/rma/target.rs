//! The side whose memory is reached.

use zerocopy::{FromBytes, IntoBytes};

use super::{AtomicRequest, CopyRequest, held};
use crate::link::api::{Channel, Full};
use crate::protocol::answer::Answer;
use crate::protocol::connection::Connection;
use crate::protocol::dispatch::Next;
use crate::protocol::pool::Pool;
use crate::protocol::wire::{Flow, Header, MAX_EAGER, Violation};
use crate::{Access, Completions, MAX_ATOMIC, Memory, RecvBuffer, SendBuffer, Visit};

/// A copy that is being served.
pub(crate) struct Serving {
    visit: Visit,
    /// `None` once it is denied.
    region: Option<u64>,
    len: usize,
    done: usize,
}

impl Serving {
    fn offset(&self) -> u64 {
        self.visit.target.offset.wrapping_add(self.done as u64)
    }

    fn readable<'a>(&mut self, memory: &'a mut dyn Memory) -> Option<&'a [u8]> {
        let run = memory.readable(self.region?, self.offset(), self.len - self.done);
        self.region = self.region.filter(|_| run.is_some());
        run
    }

    /// Tells the program of the copy, unless it was denied. Returns whether it was.
    fn finish(&self, access: Access, memory: &mut dyn Memory) -> bool {
        self.region.map(|region| memory.copied(region, &self.visit, access, self.len)).is_none()
    }
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    /// Reads the request at the start of a payload, and says how many bytes follow it.
    fn read_request<T: FromBytes + IntoBytes>(
        &mut self,
        header: &Header,
    ) -> Result<(T, usize), Violation> {
        if self.serving.is_some() {
            return Err(Violation("it made a request in the middle of a write"));
        }
        let rest =
            header.len().checked_sub(size_of::<T>()).ok_or(Violation("a request is too short"))?;
        let mut request = T::new_zeroed();
        self.channel.read(request.as_mut_bytes());
        self.counters.rma_received += 1;
        Ok((request, rest))
    }

    fn open_copy(
        &mut self,
        header: &Header,
        access: Access,
        memory: &mut dyn Memory,
    ) -> Result<Serving, Violation> {
        let (request, rest) = self.read_request::<CopyRequest>(header)?;
        let len = isize::try_from(request.len.get());
        let len = len.map_err(|_| Violation("it asked for an impossible length"))?.unsigned_abs();
        let (carried, answered) =
            if access == Access::Write { (held(len), 0) } else { (0, held(len)) };
        if rest != carried {
            return Err(Violation("a request has the wrong length"));
        }
        self.inflow.charge(answered)?;
        let visit = header.visit(self.source, request.data.get());
        Ok(Serving { visit, region: memory.permit(&visit, access, len), len, done: 0 })
    }

    pub(crate) fn on_write(
        &mut self,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let write = self.open_copy(header, Access::Write, cq.memory())?;
        let len = write.len;
        self.serving = Some(write);
        if len <= MAX_EAGER { self.on_written(len, cq).map(drop) } else { Ok(()) }
    }

    /// The next `len` bytes of the write that is being served. Returns whether all had arrived.
    pub(crate) fn on_written(
        &mut self,
        len: usize,
        cq: &mut impl Completions<S, R>,
    ) -> Result<bool, Violation> {
        let write = self.serving.as_mut().filter(|write| len <= write.len - write.done);
        let write = write.ok_or(Violation("it sent bytes that belong to no write"))?;
        let (memory, end) = (cq.memory(), write.done + len);
        while write.done < end {
            let left = end - write.done;
            let read =
                match write.region.and_then(|region| memory.writable(region, write.offset(), left))
                {
                    Some(run) => self.channel.read(run),
                    None => {
                        write.region = None;
                        self.channel.read(&mut [0; 1024][..left.min(1024)])
                    }
                };
            if read == 0 {
                return Ok(false);
            }
            write.done += read;
        }
        if let Some(write) = self.serving.take_if(|write| write.done == write.len) {
            let denied = write.finish(Access::Write, memory);
            self.acknowledge(denied);
        }
        Ok(true)
    }

    pub(crate) fn on_read(
        &mut self,
        header: &Header,
        pool: &mut Pool,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let mut read = self.open_copy(header, Access::Read, cq.memory())?;
        if read.len > MAX_EAGER {
            self.answer(Answer::Read(read), cq);
            return Ok(());
        }
        // It is read now, since the next frame may be a write to the same place.
        let mut block = pool.take(read.len);
        while read.done < read.len
            && let Some(run) = read.readable(cq.memory())
        {
            block[read.done..][..run.len()].copy_from_slice(run);
            read.done += run.len();
        }
        let denied = read.finish(Access::Read, cq.memory());
        self.give(&block[..read.len], denied, cq);
        pool.put(block);
        Ok(())
    }

    /// Writes on in the answer to a long read. Returns whether it was denied.
    pub(crate) fn stream_read(
        &mut self,
        read: &mut Serving,
        memory: &mut dyn Memory,
    ) -> Result<bool, Full> {
        while read.done < read.len
            && let Some(run) = read.readable(memory)
        {
            read.done += self.write_chunk(Flow::Fetch, run)?;
        }
        Ok(read.finish(Access::Read, memory))
    }

    pub(crate) fn on_atomic(
        &mut self,
        header: &Header,
        pool: &mut Pool,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let (request, len) = self.read_request::<AtomicRequest>(header)?;
        let result_len = request.result_len.get() as usize;
        if len.max(result_len) > MAX_ATOMIC {
            return Err(Violation("an atomic operation is too long"));
        }
        self.inflow.charge(result_len)?;
        let mut block = pool.take(len + result_len);
        let (operands, result) = block[..len + result_len].split_at_mut(len);
        self.channel.read(operands);
        result.fill(0);
        let visit = header.visit(self.source, request.data.get());
        let allowed = cq.memory().atomic(&visit, request.code.get(), operands, result);
        self.give(result, !allowed, cq);
        pool.put(block);
        Ok(())
    }

    /// Answers with `bytes`, if there are any to give.
    fn give(&mut self, bytes: &[u8], denied: bool, cq: &mut impl Completions<S, R>) {
        if denied || bytes.is_empty() {
            self.acknowledge(denied);
        } else {
            self.reply(Header::data(Flow::Fetch, 0, bytes.len()), bytes, cq);
        }
    }

    /// The next bytes of a long write.
    pub(crate) fn on_write_data(
        &mut self,
        header: &Header,
        cq: &mut impl Completions<S, R>,
    ) -> Result<Next, Violation> {
        Ok(if self.on_written(header.len(), cq)? { Next::Release } else { Next::Stall })
    }
}
