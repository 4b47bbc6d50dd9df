//! An operation on its way to the target.

use zerocopy::IntoBytes;

use super::{AtomicRequest, CopyRequest, ExposedRequest};
use crate::buffer::Prefixed;
use crate::link::api::{BufferAttr, Channel, Full, Local, RemoteAccess};
use crate::proto::io::FrameIo;
use crate::wire::{Header, MAX_EAGER, Opcode};
use crate::{Error, Level, MemoryKind, RecvBuffer, Rma, SendBuffer, Target};

/// An operation that is not yet wholly written.
pub(crate) struct Request<S, R> {
    pub(super) target: Target,
    pub(crate) rma: Rma<S, R>,
    /// For a long write whose first frame is written, the bytes that have followed it.
    pub(super) streamed: Option<usize>,
    /// Whether it has turned out not to suit CMA or RDMA.
    pub(super) needs_frames: bool,
}

impl<S: SendBuffer, R: RecvBuffer> Request<S, R> {
    /// Fails if the operation has more than `max_input` bytes to send, or is too long an atomic.
    pub(crate) fn new(target: Target, rma: Rma<S, R>, max_input: usize) -> Result<Self, Error> {
        rma.check(max_input)?;
        Ok(Self { target, rma, streamed: None, needs_frames: false })
    }

    pub(crate) fn into_parts(self) -> (Target, Rma<S, R>) {
        (self.target, self.rma)
    }

    /// What the program has said about the buffer of a read or a write.
    pub(super) fn attr(&self) -> BufferAttr {
        let (memory, registration) = match &self.rma {
            Rma::Read { buffer } => (buffer.memory(), buffer.registration()),
            Rma::Write { buffer, .. } | Rma::Atomic { operands: buffer, .. } => {
                (buffer.memory(), buffer.registration())
            }
        };
        BufferAttr { memory, registration }
    }

    /// Whether its bytes may go straight between its buffer and the target's region.
    pub(super) fn may_skip_frames(&self) -> bool {
        self.rma.len() > MAX_EAGER
            && self.streamed.is_none()
            && !self.needs_frames
            && self.attr().memory == MemoryKind::Host
    }

    /// Whether to stripe it. RDMA spares the target's program, so that is tried first.
    pub(crate) fn suits_striping<C: Channel>(&self, io: &FrameIo<C, S, R>) -> bool {
        !matches!(self.rma, Rma::Atomic { .. })
            && io.suits_striping(self.rma.len(), self.attr().memory)
            && self.streamed.is_none()
            && match io.channel.capabilities().remote_read {
                None => true,
                Some(RemoteAccess::Rdma) => self.needs_frames,
                Some(RemoteAccess::Cma) => false,
            }
    }

    /// The bytes from `offset` on of a read's or a write's buffer.
    pub(super) fn run(&mut self, offset: usize) -> Local<'_> {
        match &mut self.rma {
            Rma::Read { buffer } => Local::Into(buffer.run_mut(offset)),
            Rma::Write { buffer, .. } | Rma::Atomic { operands: buffer, .. } => {
                Local::From(buffer.run(offset))
            }
        }
    }

    pub(super) fn write_first_frame(
        &mut self,
        channel: &mut impl Channel,
        exposed: Option<&ExposedRequest>,
    ) -> Result<(), Full> {
        let (input_len, output_len) = (self.rma.input_len(), self.rma.output_len());
        let (opcode, data, input) = match &self.rma {
            Rma::Write { buffer, data } => (Opcode::Write, *data, Some(buffer)),
            Rma::Read { .. } => (Opcode::Read, None, None),
            Rma::Atomic { operands, data, .. } => (Opcode::Atomic, *data, Some(operands)),
        };
        let word = data.unwrap_or(0).into();
        let (copy, atomic);
        let request = if let Rma::Atomic { code, .. } = self.rma {
            let result_len = (output_len as u32).into();
            atomic = AtomicRequest { code: code.into(), result_len, data: word };
            atomic.as_bytes()
        } else {
            copy = CopyRequest { len: (self.rma.len() as u64).into(), data: word };
            copy.as_bytes()
        };
        let flags = (data.is_some(), exposed.is_some());
        let header = |rest| Header::targeted(opcode, self.target, flags, request.len() + rest);
        match (exposed.map(IntoBytes::as_bytes), input.filter(|_| input_len <= MAX_EAGER)) {
            (Some(rest), _) => {
                channel.write(header(rest.len()), &Prefixed(request, rest), Level::Inject)?
            }
            (None, Some(input)) => {
                channel.write(header(input_len), &Prefixed(request, input), Level::Inject)?
            }
            (None, None) => channel.write(header(0), request, Level::Inject)?,
        };
        self.streamed = (input_len > MAX_EAGER && exposed.is_none()).then_some(0);
        Ok(())
    }
}
