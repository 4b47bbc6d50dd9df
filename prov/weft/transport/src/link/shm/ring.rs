//! A ring with one writer and one reader, and no atomic read-modify-write.
//!
//! A slot is published by storing the number of the lap in its stamp, so a short frame moves one
//! cache line. The reader publishes a cursor, which the writer reads only when it runs out of room
//! or awaits an acknowledgement.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use super::depth::Depth;
use super::distance::Distance;
use super::layout::*;
use super::segment::Lane;
use crate::SendBuffer;
use crate::buffer::gather;
use crate::link::api::{Full, Header, Violation};

/// How far ahead a slot's cache line is taken from the reader, so that stores do not wait.
const AHEAD: u64 = 8;

/// How far ahead the reader asks for a slot, so that in a burst it has come when its turn does.
const READ_AHEAD: u64 = 4;

/// Below this length, the fence after stores around the cache costs more than they could save.
const LONG: usize = 2 << 10;

/// Such a payload is heralded once this much is written, so that the reader can start to fetch it.
const HERALDED: usize = 8 << 10;

/// Set in the position of a slot that is heralded, but not yet published.
const HERALD: u32 = 1;

#[inline(always)]
fn slot(sequence: u64) -> usize {
    SLOTS + (sequence % SLOT_COUNT) as usize * SLOT
}

/// Starts at 1, so that untouched memory reads as the lap before the first.
#[inline(always)]
fn lap(sequence: u64) -> u32 {
    ((sequence / SLOT_COUNT) as u32).wrapping_add(1)
}

#[inline(always)]
fn pack(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline(always)]
fn unpack(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

#[inline(never)]
fn claim_data(lane: Lane<'_>, position: usize, len: usize) {
    (position..position + len).step_by(SLOT).for_each(|at| lane.claim(DATA + at % DATA_SIZE));
}

/// What it loads is not used, so a false herald does no harm. Prefetches would do no good: they do
/// not start the processor's own.
#[inline(never)]
fn fetch_heralded(lane: Lane<'_>, position: u32) {
    let start =
        (position as usize % DATA_SIZE / SLOT * SLOT).min(DATA_SIZE.saturating_sub(HERALDED));
    (start..start + HERALDED).step_by(SLOT).for_each(|offset| lane.touch(DATA + offset));
}

#[derive(Default)]
pub(super) struct Writer {
    /// The frames written.
    pub(super) head: u64,
    /// The frames known to be read.
    pub(super) tail: u64,
    /// The same in bytes of the data area, counting those that were skipped. They wrap.
    data_head: u32,
    data_tail: u32,
    /// The reader's cursor, as last seen.
    cursor: u64,
    /// Whether the reader published a cursor that cannot be.
    pub(super) corrupt: bool,
    /// What [`claim_payload`](Self::claim_payload) has to do.
    unclaimed: usize,
    depth: Depth,
    distance: Distance,
}

impl Writer {
    /// Writes a frame, leaving `spare` slots free.
    #[inline(always)]
    pub(super) fn write<B: SendBuffer + ?Sized>(
        &mut self,
        lane: Lane<'_>,
        header: &Header,
        payload: &B,
        spare: u64,
    ) -> Result<(), Full> {
        let full = |writer: &Self| writer.head - writer.tail + spare >= SLOT_COUNT;
        if full(self) && (!self.catch_up(lane) || full(self)) {
            return Err(Full);
        }
        let slot = slot(self.head);
        let mut position = 0;
        if payload.size() <= MAX_INLINE {
            gather(payload, |at, run| lane.write(slot + INLINE + at, run));
        } else {
            position = self.write_data(lane, payload)?;
        }
        for (n, word) in header.words().into_iter().enumerate() {
            lane.word(slot + HEADER + 8 * n).store(word.to_le(), Relaxed);
        }
        lane.word(slot).store(pack(lap(self.head), position), Release);
        self.head += 1;
        lane.claim(self::slot(self.head + AHEAD));
        Ok(())
    }

    /// Starts to take the next slot's line from the reader, which is polling it.
    #[inline(always)]
    pub(super) fn claim_slot(&self, lane: Lane<'_>) {
        lane.claim(slot(self.head));
    }

    /// The same for the lines behind the last short payload, which the reader's prefetcher has run into.
    #[inline(always)]
    pub(super) fn claim_payload(&mut self, lane: Lane<'_>) {
        if self.unclaimed > 0 {
            claim_data(lane, self.data_head as usize, std::mem::take(&mut self.unclaimed));
        }
    }

    #[inline(never)]
    fn write_data<B: SendBuffer + ?Sized>(
        &mut self,
        lane: Lane<'_>,
        payload: &B,
    ) -> Result<u32, Full> {
        let len = payload.size().next_multiple_of(SLOT);
        let offset = self.data_head as usize % DATA_SIZE;
        let restart = self.data_head.wrapping_add((DATA_SIZE - offset) as u32);
        let early = self.depth.is_reached(offset, len) && self.is_read(lane);
        let position = if early || offset + len > DATA_SIZE { restart } else { self.data_head };
        if early {
            // What is skipped takes no room, since nothing waits before it.
            (self.data_head, self.data_tail) = (restart, restart);
        }
        if !self.has_room(lane, position, len) {
            return Err(Full);
        }
        let start = DATA + position as usize % DATA_SIZE;
        self.data_head = position.wrapping_add(len as u32);
        if len >= LONG && self.is_far(lane) {
            let herald = (slot(self.head), pack(lap(self.head).wrapping_sub(1), position | HERALD));
            gather(payload, |at, run| lane.write_around(start + at, run, HERALDED, herald));
        } else {
            gather(payload, |at, run| lane.write(start + at, run));
        }
        if len < LONG {
            self.unclaimed = len;
            claim_data(lane, position as usize + len.max(AHEAD as usize * SLOT), len);
        }
        if position == restart {
            self.depth.start_again(Instant::now());
        }
        Ok(position)
    }

    /// Whether the reader's core shares no cache with ours. It is asked for each long payload.
    pub(super) fn is_far(&mut self, lane: Lane<'_>) -> bool {
        if self.distance.ask() {
            self.catch_up(lane);
        }
        self.distance.is_far()
    }

    fn is_read(&mut self, lane: Lane<'_>) -> bool {
        self.catch_up(lane);
        self.data_tail == self.data_head
    }

    fn has_room(&mut self, lane: Lane<'_>, position: u32, len: usize) -> bool {
        let fits =
            |writer: &Self| position.wrapping_sub(writer.data_tail) as usize + len <= DATA_SIZE;
        fits(self) || self.catch_up(lane) && fits(self)
    }

    /// Reads the reader's cursor. Returns whether it has moved.
    #[inline(never)]
    pub(super) fn catch_up(&mut self, lane: Lane<'_>) -> bool {
        let cursor = self.distance.watch(self.cursor, || lane.word(CURSOR).load(Acquire));
        let (slots, mut bytes) = unpack(cursor);
        if bytes == unpack(self.cursor).1 {
            // The tail may have skipped ahead of it.
            bytes = self.data_tail;
        }
        let read = u64::from(slots.wrapping_sub(self.tail as u32));
        let unread_bytes = self.data_head.wrapping_sub(self.data_tail);
        if read > self.head - self.tail || bytes.wrapping_sub(self.data_tail) > unread_bytes {
            self.corrupt = true;
            return false;
        }
        (self.cursor, self.tail, self.data_tail) = (cursor, self.tail + read, bytes);
        read > 0
    }
}

#[derive(Default)]
pub(super) struct Reader {
    /// The frames consumed.
    sequence: u64,
    /// The position in the data area behind the latest payload that was shown, and consumed.
    data_shown: u32,
    data_consumed: u32,
    /// Where in the lane the unread part of the shown frame's payload is.
    offset: usize,
}

impl Reader {
    /// Whether [`peek`](Self::peek) would find nothing.
    #[inline(always)]
    pub(super) fn is_empty(&self, lane: Lane<'_>) -> bool {
        unpack(lane.word(slot(self.sequence)).load(Acquire)).0 == lap(self.sequence).wrapping_sub(1)
    }

    /// The same, and it would have nothing to fetch.
    #[inline(always)]
    pub(super) fn is_idle(&self, lane: Lane<'_>) -> bool {
        let word = lane.word(slot(self.sequence)).load(Relaxed);
        word & pack(u32::MAX, HERALD) == pack(lap(self.sequence).wrapping_sub(1), 0)
    }

    #[inline(always)]
    pub(super) fn peek(&mut self, lane: Lane<'_>) -> Result<Option<Header>, Violation> {
        let slot = slot(self.sequence);
        let (stamp, position) = unpack(lane.word(slot).load(Acquire));
        match lap(self.sequence).wrapping_sub(stamp) {
            0 => {}
            1 if position & HERALD == 0 => return Ok(None),
            1 => {
                fetch_heralded(lane, position);
                return Ok(None);
            }
            _ => return Err(Violation("its ring has a stamp that is out of turn")),
        }
        lane.prefetch(self::slot(self.sequence + READ_AHEAD));
        let word = |n: usize| u64::from_le(lane.word(slot + HEADER + 8 * n).load(Relaxed));
        let header = Header::from_words([word(0), word(1), word(2)]);
        self.offset = slot + INLINE;
        if header.len() > MAX_INLINE {
            let offset = position as usize % DATA_SIZE;
            if header.len() > MAX_PAYLOAD.min(DATA_SIZE - offset) {
                return Err(Violation("its ring has a payload that is out of bounds"));
            }
            // Outside a burst too, since the copy hides the wait for it.
            lane.prefetch(self::slot(self.sequence + 1));
            self.offset = DATA + offset;
            self.data_shown = position.wrapping_add(header.len().next_multiple_of(SLOT) as u32);
        }
        Ok(Some(header))
    }

    #[inline(always)]
    pub(super) fn read(&mut self, lane: Lane<'_>, into: &mut [u8]) {
        lane.read(self.offset, into);
        self.offset += into.len();
    }

    #[inline(always)]
    pub(super) fn consume(&mut self) {
        self.sequence += 1;
        self.data_consumed = self.data_shown;
    }

    /// Gives the room of the consumed frames back to the writer.
    #[inline(always)]
    pub(super) fn release(&self, lane: Lane<'_>) {
        lane.word(CURSOR).store(pack(self.sequence as u32, self.data_consumed), Release);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::super::segment::{Arena, create};
    use super::*;

    fn length() -> impl Strategy<Value = usize> {
        (0..=MAX_PAYLOAD.ilog2()).prop_flat_map(|order| 0..=1usize << order)
    }

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::with_cases(64) })]

        #[test]
        fn bursts_arrive_whole_and_a_ring_that_is_read_has_all_its_room(
            bursts in prop::collection::vec(prop::collection::vec(length(), 1..40), 1..40),
            far: bool,
        ) {
            let segment = Arena::default().map(create().unwrap()).unwrap();
            let (lane, mut writer, mut reader) = (segment.outbound(), Writer::default(), Reader::default());
            for burst in bursts {
                if far {
                    writer.distance = Distance::far();
                }
                let count = burst.len();
                let payloads = (1..).zip(burst).map(|(byte, len)| vec![byte; len]);
                let write = |payload: &Vec<u8>| {
                    let header = Header::from_parts(0, 0, [0; 2], payload.len());
                    writer.write(lane, &header, payload, 0).is_ok()
                };
                let written: Vec<_> = payloads.take_while(write).collect();
                let taken: usize = written.iter().map(|payload| payload.len().next_multiple_of(SLOT)).sum();
                prop_assert!(written.len() == count || taken > DATA_SIZE - 2 * MAX_PAYLOAD);
                for payload in written {
                    let mut read = vec![0; reader.peek(lane).unwrap().unwrap().len()];
                    reader.read(lane, &mut read);
                    reader.consume();
                    prop_assert!(read == payload);
                }
                reader.release(lane);
            }
        }
    }
}
