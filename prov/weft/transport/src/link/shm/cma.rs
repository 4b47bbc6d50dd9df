//! Cross-memory copies with one peer: as the owner of exposed buffers, as a leader, and as a helper.
//!
//! A peer reaches this process through two [gates](super::gate). The one to exposed buffers is shut
//! when the connection ends. The one for a helper matters only while we lead a copy, which does
//! not return until the helper is done or shut out.

use std::cell::Cell;
use std::hint;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use rustix::io::{self, Errno};
use tracing::info;

use super::claims::Claims;
use super::gate::Gate;
use super::layout::{EXPOSED_GATE, EXPOSED_WRITER, HELPER_GATE, SPLIT};
use super::process::Process;
use super::segment::{Ring, Segment};
use crate::Access;
use crate::link::api::{CmaError, Local, Piece, Split};
use crate::sync::fence;

/// The longest piece of a split copy. A leader may have to wait for as long as the helper's last takes.
const MAX_PIECE: usize = 256 << 10;

/// The longest call of a leader that has no helper. The peer's close may have to wait for one.
const MAX_CALL: usize = 2 << 20;

/// How long a leader spins for the helper's last piece, before it suspects that the helper is stopped.
const PATIENCE: Duration = Duration::from_micros(200);

const _: () = assert!(Split::MAX / MAX_PIECE <= u16::MAX as usize);

#[derive(Default)]
pub(super) struct Cma {
    exposed_gate_is_open: bool,
    helper_gate_is_open: bool,
    /// Whether the peer [can be watched](Process::can_be_watched), once that has been asked.
    watchable: Option<bool>,
    forbidden: bool,
    /// Whether the helper took a piece of the last copy that we led.
    helped: bool,
    /// The address, in the leader, of the piece that we have claimed.
    claimed: u64,
    /// The thread that last made a call.
    thread: u32,
}

/// Half of a short copy, and else [`MAX_PIECE`].
fn piece_len(whole: usize) -> usize {
    whole.div_ceil(2).next_multiple_of(64).min(MAX_PIECE)
}

fn exposed_gate(ring: Ring<'_>) -> Gate<'_> {
    Gate { ring, offset: EXPOSED_GATE }
}

fn helper_gate(ring: Ring<'_>) -> Gate<'_> {
    Gate { ring, offset: HELPER_GATE }
}

impl Cma {
    /// The calling thread's id. `gettid` would delay every piece, so it is cached. A forked child
    /// inherits the thread's cache, but opens new channels, so the cache counts only if the channel's agrees.
    fn this_thread(&mut self) -> u32 {
        thread_local!(static ID: Cell<u32> = const { Cell::new(0) });
        if self.thread == 0 || self.thread != ID.get() {
            self.thread = rustix::thread::gettid().as_raw_pid().unsigned_abs();
            ID.set(self.thread);
        }
        self.thread
    }

    /// A peer may write here only if we can tell whether its call is under way.
    fn may_write(&mut self, peer: Option<Process>) -> bool {
        *self.watchable.get_or_insert_with(|| peer.is_some_and(Process::can_be_watched))
    }

    pub(super) fn expose(&mut self, segment: &Segment, peer: Option<Process>, to: Access) -> bool {
        self.exposed_gate_is_open =
            self.exposed_gate_is_open || exposed_gate(segment.outbound()).open();
        self.exposed_gate_is_open && (to == Access::Read || self.may_write(peer))
    }

    /// After this the peer writes to no exposed buffer, and discards what it reads from one.
    pub(super) fn revoke(&self, segment: &Segment, peer: Option<Process>) {
        if self.exposed_gate_is_open {
            let writer = || segment.outbound().word(EXPOSED_WRITER).load(Acquire) as u32;
            exposed_gate(segment.outbound()).shut(peer, || Some(writer()).filter(|&id| id != 0));
        }
    }

    pub(super) fn was_helped(&self) -> bool {
        self.helped
    }

    /// Leads a copy alone.
    pub(super) fn copy(
        &mut self,
        segment: &Segment,
        peer: Option<Process>,
        mut local: Local<'_>,
        address: u64,
    ) -> Result<(), CmaError> {
        let peer = peer.filter(|_| !self.forbidden).ok_or(CmaError::Forbidden)?;
        let (gate, len) = (exposed_gate(segment.inbound()), local.len());
        let writer = matches!(local, Local::From(_)).then(|| gate.ring.word(EXPOSED_WRITER));
        let copied = (0..len).step_by(MAX_CALL).try_for_each(|at| {
            if let Some(writer) = writer {
                writer.store(self.this_thread().into(), Relaxed);
                fence(SeqCst);
            }
            let part = local.part(at..len.min(at + MAX_CALL));
            let copied = gate.copy(peer, part, address.wrapping_add(at as u64));
            writer.inspect(|writer| writer.store(0, Release));
            copied
        });
        // The owner does not wait for a read, and may have reused its buffer in the middle of one.
        self.judge(copied).and(if gate.is_shut() { Err(CmaError::Fault) } else { Ok(()) })
    }

    /// Offers the pieces of `whole` to the peer. If that succeeds, [`lead`](Self::lead) must follow.
    pub(super) fn split(
        &mut self,
        segment: &Segment,
        peer: Option<Process>,
        local: &mut Local<'_>,
        whole: Piece,
    ) -> bool {
        let ring = segment.outbound();
        // A helper that was shut out may yet enter its system call, so the gate stays shut until it reports.
        if self.forbidden || !self.may_write(peer) || Claims(ring).helper().is_some() {
            return false;
        }
        self.helper_gate_is_open = self.helper_gate_is_open || helper_gate(ring).open();
        if !self.helper_gate_is_open {
            return false;
        }
        let Piece { buffer: [kind, key], offset, len } = whole;
        let words = [kind, key, offset as u64, len as u64, local.address()];
        for (n, word) in words.into_iter().enumerate() {
            ring.word(SPLIT + 8 * n).store(word, Relaxed);
        }
        Claims(ring).open(len.div_ceil(piece_len(len)) as u16);
        true
    }

    /// Copies the pieces that the helper does not. Once it returns, the helper is done with `local`.
    pub(super) fn lead(
        &mut self,
        segment: &Segment,
        peer: Option<Process>,
        mut local: Local<'_>,
        address: u64,
    ) -> Result<(), CmaError> {
        let (claims, len, step) = (Claims(segment.outbound()), local.len(), piece_len(local.len()));
        let mut copy = |cma: &mut Self, piece: usize| {
            let range = len.min(piece * step)..len.min((piece + 1) * step);
            let address = address.wrapping_add(range.start as u64);
            cma.copy(segment, peer, local.part(range), address)
        };
        // A corrupt word could offer pieces for ever.
        let unclaimed = || std::iter::from_fn(|| claims.take_front()).take(len.div_ceil(step));
        let (mut last, mut ours) = (0, [0].into_iter().chain(unclaimed()));
        let copied = ours.try_for_each(|piece| {
            last = piece;
            copy(self, piece)
        });
        self.helped = copied.is_ok() && last + 1 < len.div_ceil(step);
        if copied.is_err() {
            claims.close();
        }
        let abandoned = self.await_helper(segment.outbound(), peer);
        copied?;
        abandoned.into_iter().chain(unclaimed()).try_for_each(|piece| copy(self, piece))
    }

    /// Waits for the helper's last piece. If that takes long, shuts the helper out and returns the piece.
    fn await_helper(&mut self, ring: Ring<'_>, peer: Option<Process>) -> Option<usize> {
        let (claims, mut since) = (Claims(ring), None);
        while claims.helper().is_some() {
            if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                let piece = claims.close();
                self.helper_gate_is_open = false;
                helper_gate(ring).shut(peer, || claims.helper());
                return claims.helper().map(|_| piece);
            }
            hint::spin_loop();
        }
        None
    }

    /// Takes a piece of the copy that the peer leads. [`help`](Self::help) must follow.
    pub(super) fn claim(&mut self, segment: &Segment, peer: Option<Process>) -> Option<Piece> {
        peer.filter(|_| !self.forbidden)?;
        let ring = segment.inbound();
        let piece = Claims(ring).take_back(self.this_thread())?;
        // The leader leaves these alone for as long as we have a piece.
        let [kind, key, offset, len, address] =
            std::array::from_fn(|n| ring.word(SPLIT + 8 * n).load(Relaxed));
        let whole = Split::MAX.min(len as usize);
        let start = whole.min(piece * piece_len(whole));
        self.claimed = address.wrapping_add(start as u64);
        let (offset, len) = (start.wrapping_add(offset as usize), whole - start);
        Some(Piece { buffer: [kind, key], offset, len: len.min(piece_len(whole)) })
    }

    /// Copies the piece that was claimed. Without `local`, or if that fails, the leader has it back.
    pub(super) fn help(
        &mut self,
        segment: &Segment,
        peer: Option<Process>,
        local: Option<Local<'_>>,
    ) {
        let gate = helper_gate(segment.inbound());
        let copied = peer.zip(local).map(|(peer, local)| gate.copy(peer, local, self.claimed));
        Claims(gate.ring).finish(copied.is_some_and(|copied| self.judge(copied).is_ok()));
    }

    /// Only a refusal by the system is remembered. Any other failure is that one copy's.
    fn judge(&mut self, copied: io::Result<()>) -> Result<(), CmaError> {
        match copied {
            Ok(()) => Ok(()),
            Err(errno @ (Errno::PERM | Errno::ACCESS | Errno::NOSYS)) => {
                info!(
                    "long transfers will be copied twice, since cross-memory calls fail: {errno}"
                );
                self.forbidden = true;
                Err(CmaError::Forbidden)
            }
            Err(_) => Err(CmaError::Fault),
        }
    }
}
