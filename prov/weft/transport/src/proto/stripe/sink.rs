//! The side of a striped transfer that wants the bytes. It alone knows what is missing, so it alone
//! decides which lane carries a piece, and asks again if that lane fails.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::frames::{Name, Pull, PullPayload};
use crate::buffer::scatter;
use crate::link::api::{BufferAttr, Channel, CompletionToken, RemoteBuffer, Violation};
use crate::proto::io::Next;
use crate::proto::order::Turn;
use crate::proto::region::{RegionCopy, introduce};
use crate::table::{Key, Table};
use crate::wire::{Header, StripeStep};
use crate::{Envelope, Level, Memory, RecvBuffer};

/// A link takes many seconds to give a cut rail up, so its pieces move to the others after this
/// much silence. If the source was only busy, that costs one window of duplicates.
pub(super) const PATIENCE: Duration = Duration::from_millis(250);

const UNASKED: Violation = Violation("it sent a piece that was not pulled");

/// Where the bytes of a transfer go.
pub(super) enum Destination<R> {
    Receive {
        /// The sender's key.
        key: u64,
        /// Boxed, since a device may have the address of its room.
        buffer: Box<R>,
        envelope: Envelope,
        /// If the receive is silent.
        turn: Option<Turn>,
    },
    /// The buffer of our read.
    Read(R),
    /// The region of the peer's write.
    Write(RegionCopy),
}

impl<R: RecvBuffer> Destination<R> {
    fn name(&self) -> Name {
        match *self {
            Self::Receive { key, .. } => Name::Message(key),
            Self::Read(_) => Name::Read,
            Self::Write(_) => Name::Write,
        }
    }

    /// Places up to `len` bytes of the current frame, and returns how many.
    fn fill(
        &mut self,
        (offset, len): (usize, usize),
        channel: &mut impl Channel,
        memory: &mut dyn Memory,
    ) -> usize {
        let buffer = match self {
            Self::Receive { buffer, .. } => &mut **buffer,
            Self::Read(buffer) => buffer,
            Self::Write(region) => {
                region.done = offset;
                let placed = region.fill(len, memory, |run| channel.read(run));
                return placed.unwrap_or_else(|| discard(channel, len));
            }
        };
        scatter(buffer, offset, offset + len, |_, run| channel.read(run)) - offset
    }

    /// The room of a whole piece, if a device may write it.
    fn room(&mut self, offset: usize, len: usize) -> Option<(&mut [u8], BufferAttr)> {
        let Self::Receive { buffer, .. } = self else { return None };
        let attr = BufferAttr { memory: buffer.memory(), registration: buffer.registration() };
        Some((buffer.run_mut(offset).get_mut(..len)?, attr))
    }
}

fn discard(channel: &mut impl Channel, len: usize) -> usize {
    channel.read(&mut [0; 2048][..len.min(2048)])
}

struct Transfer<R> {
    destination: Destination<R>,
    missing: usize,
}

/// Bytes of a transfer that have yet to arrive.
#[derive(Clone, Copy)]
struct Piece {
    transfer: Key,
    offset: usize,
    len: usize,
    /// Whether an RDMA read of it could not be started.
    needs_frames: bool,
}

impl Piece {
    fn skip(&mut self, len: usize) {
        (self.offset, self.len) = (self.offset + len, self.len - len);
    }
}

/// What has been pulled on one lane. The answers come in order.
#[derive(Default)]
pub(super) struct Asked {
    pieces: VecDeque<Piece>,
    /// How many of the oldest have been pulled again elsewhere. Their answers are dropped.
    void: usize,
    /// The RDMA reads under way, oldest first.
    reading: VecDeque<(CompletionToken, Piece)>,
    /// Whether a read behind those could not be started. The source takes each further pull to
    /// mean that the oldest read has ended, so none asks for RDMA until they all have.
    is_out_of_order: bool,
    silent_since: Option<Instant>,
    /// The bytes that the lane has delivered.
    pub(super) delivered: u64,
}

impl Asked {
    pub(super) fn len(&self) -> usize {
        self.pieces.len() + self.reading.len()
    }

    /// Whether silence would move its pieces elsewhere. A read cannot be called off, so it is left
    /// to the device's own timeout.
    pub(super) fn is_timed(&self) -> bool {
        self.pieces.len() > self.void && self.reading.is_empty()
    }

    /// Whether it has been silent for too long.
    pub(super) fn is_overdue(&mut self, now: Instant) -> bool {
        self.silent_since = self.is_timed().then(|| self.silent_since.unwrap_or(now));
        self.silent_since.is_some_and(|since| now - since >= PATIENCE)
    }

    /// Takes the oldest piece, which the peer has answered as a whole, unless it is void.
    fn take(&mut self) -> Result<Option<Piece>, Violation> {
        let piece = self.pieces.pop_front().ok_or(UNASKED)?;
        let is_live = self.void == 0;
        (self.void, self.silent_since) = (self.void.saturating_sub(1), None);
        Ok(is_live.then_some(piece))
    }
}

/// The striped transfers from one peer.
pub(super) struct Sink<R> {
    transfers: Table<Transfer<R>>,
    /// What no lane has been asked for, in the order in which it will be.
    unasked: VecDeque<Piece>,
    whole: VecDeque<Key>,
    piece_len: usize,
}

impl<R: RecvBuffer> Sink<R> {
    pub(super) fn new(piece_len: usize) -> Self {
        let (transfers, unasked, whole) = Default::default();
        Self { transfers, unasked, whole, piece_len }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.transfers.len() == 0
    }

    /// `len` must not be 0.
    pub(super) fn start(&mut self, destination: Destination<R>, len: usize) {
        let transfer = self.transfers.insert(Transfer { destination, missing: len });
        self.unasked.push_back(Piece { transfer, offset: 0, len, needs_frames: false });
    }

    /// Pulls the next piece on a lane, unless that has yet to catch up. Returns whether it did.
    pub(super) fn pull(&mut self, asked: &mut Asked, channel: &mut impl Channel) -> bool {
        let Some(rest) = self.unasked.front_mut().filter(|_| asked.void == 0) else { return false };
        let Piece { transfer: key, offset, needs_frames, .. } = *rest;
        let transfer = self.transfers.get_mut(key).expect("it lasts until no byte is missing");
        // A short tail would not be worth a registration, so it goes with the last piece.
        let len = if rest.len < 2 * self.piece_len { rest.len } else { self.piece_len };
        asked.is_out_of_order &= !asked.reading.is_empty();
        let by_rdma = channel.capabilities().has_rdma_read()
            && !(needs_frames || asked.is_out_of_order)
            && transfer.destination.room(offset, len).is_some();
        let (args, payload) =
            Pull { name: transfer.destination.name(), offset, len, by_rdma }.encode();
        let header = Header::stripe(StripeStep::Pull, args, size_of::<PullPayload>());
        if channel.write(header, payload.as_bytes(), Level::Inject).is_err() {
            return false;
        }
        asked.pieces.push_back(Piece { len, ..*rest });
        rest.skip(len);
        if rest.len == 0 {
            self.unasked.pop_front();
        }
        true
    }

    /// Handles a `Data` frame with the next `len` bytes of a lane's oldest piece.
    pub(super) fn on_data(
        &mut self,
        asked: &mut Asked,
        channel: &mut impl Channel,
        mut len: usize,
        memory: &mut dyn Memory,
    ) -> Result<Next, Violation> {
        let piece = asked.pieces.front_mut().filter(|piece| len <= piece.len).ok_or(UNASKED)?;
        while len > 0 {
            let read = match self.transfers.get_mut(piece.transfer).filter(|_| asked.void == 0) {
                Some(transfer) => {
                    let read = transfer.destination.fill((piece.offset, len), channel, memory);
                    asked.delivered += read as u64;
                    self.arrived(piece.transfer, read);
                    read
                }
                None => discard(channel, len),
            };
            if read == 0 {
                return Ok(Next::Stall);
            }
            piece.skip(read);
            (len, asked.silent_since) = (len - read, None);
        }
        if piece.len == 0 {
            asked.take()?;
        }
        Ok(Next::Release)
    }

    /// Starts to read a lane's oldest piece, which the peer has registered.
    pub(super) fn on_located(
        &mut self,
        asked: &mut Asked,
        channel: &mut impl Channel,
        remote: RemoteBuffer,
        memory: &mut dyn Memory,
    ) -> Result<(), Violation> {
        let Some(piece) = asked.take()? else { return Ok(()) };
        let transfer = self.transfers.get_mut(piece.transfer);
        let room = transfer.and_then(|it| it.destination.room(piece.offset, piece.len));
        let read = |(room, attr)| {
            introduce(channel, attr, memory);
            channel.rdma_read(remote, room, attr)
        };
        match room.and_then(read) {
            Some(token) => asked.reading.push_back((token, piece)),
            None => {
                asked.is_out_of_order = true;
                self.unasked.push_front(Piece { needs_frames: true, ..piece });
            }
        }
        Ok(())
    }

    /// Notes that the rest of a lane's oldest piece will not come. Of the transfers that are not
    /// over, that can happen only to a read whose region was withdrawn, and its `Ack` will say so.
    pub(super) fn on_gone(&mut self, asked: &mut Asked) -> Result<(), Violation> {
        let Some(piece) = asked.take()? else { return Ok(()) };
        if self
            .transfers
            .get_mut(piece.transfer)
            .is_none_or(|it| it.destination.name() != Name::Read)
        {
            return Err(Violation("it withheld a piece"));
        }
        self.arrived(piece.transfer, piece.len);
        Ok(())
    }

    /// Counts a lane's RDMA reads that have finished, and returns their bytes.
    pub(super) fn complete_reads(&mut self, asked: &mut Asked, channel: &mut impl Channel) -> u64 {
        let before = asked.delivered;
        while asked.reading.front().is_some_and(|&(token, _)| channel.is_complete(token))
            && let Some((_, piece)) = asked.reading.pop_front()
        {
            asked.delivered += piece.len as u64;
            self.arrived(piece.transfer, piece.len);
        }
        asked.delivered - before
    }

    fn arrived(&mut self, key: Key, len: usize) {
        if let Some(transfer) = self.transfers.get_mut(key).filter(|_| len > 0) {
            transfer.missing -= len;
            self.whole.extend((transfer.missing == 0).then_some(key));
        }
    }

    /// Has the other lanes carry what a lane was asked for. It must have no read under way, or else
    /// be detached.
    pub(super) fn reassign(&mut self, asked: &mut Asked) {
        let reads = mem::take(&mut asked.reading).into_iter().map(|(_, piece)| piece);
        let live = reads.chain(asked.pieces.range(asked.void..).copied());
        live.rev().for_each(|piece| self.unasked.push_front(piece));
        asked.void = asked.pieces.len();
    }

    /// The next transfer that has all its bytes.
    pub(super) fn take_whole(&mut self) -> Option<Destination<R>> {
        Some(self.transfers.remove(self.whole.pop_front()?)?.destination)
    }

    /// The destinations of the unfinished transfers.
    pub(super) fn finish(&mut self) -> impl Iterator<Item = Destination<R>> {
        self.transfers.drain().map(|transfer| transfer.destination)
    }
}
