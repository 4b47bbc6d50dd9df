//! Long transfers between local processes, by [cross-memory attach](crate::link::api::Local): what
//! the rendezvous and RMA have in common.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::io::FrameIo;
use crate::Access;
use crate::link::api::{Channel, CmaError, Local, Piece, Split};
use crate::wire::{Header, Location, Opcode};

/// Each run costs a system call. So a buffer travels as frames if it has more than a few runs, and they
/// are short on average.
const FEW_RUNS: usize = 8;
const MIN_MEAN_RUN: usize = 4096;

/// The most runs of an exposed buffer, which bounds what a peer can make us allocate.
const MAX_RUNS: usize = 1 << 16;

/// When both sides send at once, each has its own copy to lead. A split then only adds a system
/// call, which matters up to this many times the threshold.
const BUSY_PEER: usize = 32;

/// Whose buffer a [`Piece`] names: it is this and a key.
#[derive(Clone, Copy)]
pub(crate) enum Owner {
    Rendezvous,
    Rma,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Run {
    address: U64,
    len: U64,
}

impl Run {
    fn of(mut local: Local<'_>) -> Self {
        Self { address: local.address().into(), len: (local.len() as u64).into() }
    }
}

/// A buffer that the peer may reach. The buffer must not move, and this must outlive the transfer.
pub(crate) struct Exposed {
    pub(crate) location: Location,
    _runs: Vec<Run>,
}

impl Exposed {
    /// Whether a transfer of `len` bytes is to go by CMA, in which case the peer is let in.
    pub(super) fn suits<C: Channel, S, R>(
        io: &mut FrameIo<C, S, R>,
        len: usize,
        to: Access,
    ) -> bool {
        io.thresholds.cma
            && len >= io.thresholds.min_cma.max(1)
            && io.channel.capabilities().has_cma()
            && io.channel.cma_expose(to)
    }

    /// Lists the runs that `run` gives of the `len` bytes of `buffer`, unless they are too many.
    pub(super) fn new<B>(
        buffer: &mut B,
        len: usize,
        run: impl Fn(&mut B, usize) -> Local<'_>,
    ) -> Option<Self> {
        let first = Run::of(run(buffer, 0));
        let mut offset = first.len.get() as usize;
        if offset == len {
            return Some(Self {
                location: Location::contiguous(first.address.get()),
                _runs: vec![],
            });
        }
        let mut runs = vec![first];
        while offset < len && runs.len() < (len / MIN_MEAN_RUN).clamp(FEW_RUNS, MAX_RUNS) {
            let next = Run::of(run(buffer, offset));
            offset += next.len.get() as usize;
            runs.push(next);
        }
        let (address, count) = (runs.as_ptr() as u64, runs.len() as u32);
        let location = Location { address: address.into(), runs: count.into() };
        (offset == len).then_some(Self { location, _runs: runs })
    }
}

/// A buffer that the peer has exposed, as the leader goes through it from its start.
pub(super) struct PeerBuffer {
    name: [u64; 2],
    offset: usize,
    /// What is left of the present run.
    address: u64,
    left: usize,
    later: std::vec::IntoIter<Run>,
    /// The shortest copy with which the peer is asked to help.
    min_split: usize,
}

impl PeerBuffer {
    /// `peer_is_busy` says that it has a buffer of ours to copy.
    pub(super) fn open<C: Channel, S, R>(
        io: &mut FrameIo<C, S, R>,
        (owner, key): (Owner, u64),
        location: Location,
        peer_is_busy: bool,
    ) -> Result<Self, CmaError> {
        let (address, count) = (location.address.get(), location.runs.get() as usize);
        if !io.thresholds.cma || !io.channel.capabilities().has_cma() || count > MAX_RUNS {
            return Err(CmaError::Forbidden);
        }
        let mut runs = Vec::new();
        if count > 1 {
            runs.resize(count, Run::new_zeroed());
            io.channel.cma_copy(Local::Into(runs.as_mut_bytes()), address, None)?;
        }
        let factor = if peer_is_busy { BUSY_PEER } else { 1 };
        Ok(Self {
            name: [owner as u64, key],
            offset: 0,
            address,
            left: if count > 1 { 0 } else { usize::MAX },
            later: runs.into_iter(),
            min_split: io.thresholds.min_split.saturating_mul(factor),
        })
    }

    /// Copies between `local` and the next bytes.
    pub(super) fn copy<C: Channel, S, R>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        mut local: Local<'_>,
    ) -> Result<(), CmaError> {
        let mut done = 0;
        while done < local.len() {
            while self.left == 0 {
                let run = self.later.next().ok_or(CmaError::Fault)?;
                (self.address, self.left) = (run.address.get(), run.len.get() as usize);
            }
            let len = self.left.min(local.len() - done).min(Split::MAX);
            let split = (len >= self.min_split).then(|| Split {
                request: Header::new(Opcode::Help, 0, [0; 2], 0),
                whole: Piece { buffer: self.name, offset: self.offset, len },
            });
            io.channel.cma_copy(local.part(done..done + len), self.address, split)?;
            self.address = self.address.wrapping_add(len as u64);
            (self.left, self.offset, done) = (self.left - len, self.offset + len, done + len);
        }
        Ok(())
    }
}
