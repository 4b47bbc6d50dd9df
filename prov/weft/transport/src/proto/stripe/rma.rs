//! Striped reads and writes.
//!
//! Their pieces land in no order, so such an operation has its connection to itself: it starts once
//! all earlier RMA has ended, and all else waits for its `Ack`.
//!
//! ```text
//! write   initiator -- Write -->  target pulls                                -- Ack -->
//! read    initiator -- Read -->   target -- Ready -->  initiator pulls -- Fetched -->  -- Ack -->
//! ```

use zerocopy::IntoBytes;

use super::frames::RmaPayload;
use super::sink::{Destination, Sink};
use crate::link::api::{Channel, Violation};
use crate::proto::io::FrameIo;
use crate::proto::region::RegionCopy;
use crate::proto::rma::complete;
use crate::wire::{Header, Opcode, Status, StripeStep};
use crate::{Access, Completions, Error, Memory, RecvBuffer, Rma, SendBuffer, Target};

const OUT_OF_TURN: Violation = Violation("it took a step of a striped operation out of turn");

/// Our operation on the peer's memory.
enum Initiated<S, R> {
    /// A write, or a read that awaits `Ready`.
    Requested(Rma<S, R>),
    /// A read whose buffer is with the sink.
    Pulling,
    Fetched(R),
}

/// The peer's operation on ours.
enum Served {
    Read(RegionCopy),
    /// Its region is with the sink.
    Write,
}

pub(super) struct StripedRma<S, R> {
    initiated: Option<Initiated<S, R>>,
    served: Option<Served>,
}

impl<S: SendBuffer, R: RecvBuffer> StripedRma<S, R> {
    pub(super) fn new() -> Self {
        Self { initiated: None, served: None }
    }

    pub(super) fn awaits_ack(&self) -> bool {
        self.initiated.is_some()
    }

    pub(super) fn initiate<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        (target, rma): (Target, Rma<S, R>),
        cq: &mut impl Completions<S, R>,
    ) {
        let (opcode, data) = match rma {
            Rma::Write { data, .. } => (Opcode::Write, data),
            _ => (Opcode::Read, None),
        };
        let payload = RmaPayload { len: (rma.len() as u64).into(), data: data.unwrap_or(0).into() };
        let header = Header::striped_rma(opcode, target, data.is_some(), size_of_val(&payload));
        io.respond(header, payload.as_bytes(), cq);
        io.tx_credit.spend(0);
        io.counters.rma_sent += 1;
        self.initiated = Some(Initiated::Requested(rma));
    }

    pub(super) fn on_request<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        (header, access): (&Header, Access),
        sink: &mut Sink<R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let RmaPayload { len, data } = io.read_payload(header)?;
        let len = isize::try_from(len.get()).ok().filter(|&len| len > 0);
        let len = len.ok_or(Violation("it asked for an impossible length"))?.unsigned_abs();
        if self.served.is_some() {
            return Err(OUT_OF_TURN);
        }
        io.rx_credit.charge(0)?;
        io.counters.rma_received += 1;
        let request = header.rma_request(io.sender.address, data.get());
        let region = RegionCopy::new(request, access, len, cq.memory());
        match access {
            _ if region.is_denied() => io.acknowledge(Status::Denied),
            Access::Write => {
                sink.start(Destination::Write(region), len);
                self.served = Some(Served::Write);
            }
            Access::Read => {
                io.respond(Header::stripe(StripeStep::Ready, [0; 2], 0), &[], cq);
                self.served = Some(Served::Read(region));
            }
        }
        Ok(())
    }

    /// A pull on another rail could have overtaken the request, so a read's pulls wait for this.
    pub(super) fn on_ready(&mut self, sink: &mut Sink<R>) -> Result<(), Violation> {
        let is_read = |it: &mut _| matches!(it, Initiated::Requested(Rma::Read { .. }));
        let Some(Initiated::Requested(Rma::Read { buffer })) = self.initiated.take_if(is_read)
        else {
            return Err(OUT_OF_TURN);
        };
        let len = buffer.capacity();
        sink.start(Destination::Read(buffer), len);
        self.initiated = Some(Initiated::Pulling);
        Ok(())
    }

    /// The bytes from `offset` on of our write.
    pub(super) fn written(&self, offset: usize) -> Option<&[u8]> {
        let Some(Initiated::Requested(Rma::Write { buffer, .. })) = &self.initiated else {
            return None;
        };
        (offset < buffer.size()).then(|| buffer.run(offset))
    }

    /// The same of the peer's read.
    pub(super) fn read<'a>(
        &mut self,
        offset: usize,
        memory: &'a mut dyn Memory,
    ) -> Option<&'a [u8]> {
        let Some(Served::Read(region)) = &mut self.served else { return None };
        region.done = offset;
        region.readable(memory)
    }

    /// Our read has all its bytes.
    pub(super) fn fetched<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        buffer: R,
        cq: &mut impl Completions<S, R>,
    ) {
        io.respond(Header::stripe(StripeStep::Fetched, [0; 2], 0), &[], cq);
        self.initiated = Some(Initiated::Fetched(buffer));
    }

    pub(super) fn on_fetched<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        memory: &mut dyn Memory,
    ) -> Result<(), Violation> {
        let Some(Served::Read(region)) = self.served.take() else { return Err(OUT_OF_TURN) };
        self.acknowledge(io, &region, memory);
        Ok(())
    }

    /// The peer's operation has moved all its bytes.
    pub(super) fn acknowledge<C: Channel>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        region: &RegionCopy,
        memory: &mut dyn Memory,
    ) {
        io.acknowledge(region.finish(memory));
        self.served = None;
    }

    pub(super) fn on_ack(
        &mut self,
        [count, status]: [u64; 2],
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        let result = match (count, Status::from_word(status), &self.initiated) {
            (_, _, Some(Initiated::Pulling)) => return Err(OUT_OF_TURN),
            (1, Some(Status::Denied), _) => Err(Error::Denied),
            (_, _, Some(Initiated::Requested(Rma::Read { .. }))) => return Err(OUT_OF_TURN),
            (1, Some(Status::Done), _) => Ok(()),
            _ => return Err(OUT_OF_TURN),
        };
        self.finish().into_iter().for_each(|rma| complete(rma, result, cq));
        Ok(())
    }

    /// Our operation, unless its buffer is with the sink.
    pub(super) fn finish(&mut self) -> Option<Rma<S, R>> {
        match self.initiated.take()? {
            Initiated::Requested(rma) => Some(rma),
            Initiated::Pulling => None,
            Initiated::Fetched(buffer) => Some(Rma::Read { buffer }),
        }
    }
}
