//! The two ends of a single-producer, single-consumer ring. There is no atomic read-modify-write.
//!
//! The writer publishes a slot by storing the lap number in its stamp, so a short frame moves one
//! cache line. The reader publishes a cursor, which the writer loads only when it is out of room or
//! awaits an acknowledgement.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use super::layout::*;
use super::locality::Locality;
use super::rewind::Rewind;
use super::segment::Ring;
use crate::SendBuffer;
use crate::buffer::gather;
use crate::link::api::{Full, Header, Violation};

/// The writer takes ownership of this many slots' cache lines at a time: see [`Writer::claim_slots`].
const CLAIM: u64 = if cfg!(loom) { 1 } else { 8 };

/// Below this length, the fence after non-temporal stores costs more than they save.
const NON_TEMPORAL_MIN: usize = 2 << 10;

#[inline(always)]
fn slot(sequence: u64) -> usize {
    SLOTS + (sequence % SLOT_COUNT) as usize * SLOT
}

/// Laps start at 1, so that zeroed memory reads as lap 0, which is empty.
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

#[inline(always)]
fn store_header(ring: Ring<'_>, sequence: u64, header: &Header) {
    for (n, word) in header.words().into_iter().enumerate() {
        ring.word(slot(sequence) + SLOT_HEADER + 8 * n).store(word.to_le(), Relaxed);
    }
}

#[inline(always)]
fn load_header(ring: Ring<'_>, sequence: u64) -> Header {
    let word =
        |n: usize| u64::from_le(ring.word(slot(sequence) + SLOT_HEADER + 8 * n).load(Relaxed));
    Header::from_words([word(0), word(1), word(2)])
}

#[derive(Default)]
pub(super) struct Writer {
    /// The frames written.
    pub(super) head: u64,
    /// The frames known to be read.
    pub(super) tail: u64,
    /// [`write_inline`](Self::write_inline) has room up to this head. Only [`write`](Self::write)
    /// raises it, so it is 0 for as long as the channel accepts no frames.
    limit: u64,
    /// Head and tail in the data area, in bytes, skipped bytes included. They wrap.
    pub(super) data_head: u32,
    data_tail: u32,
    /// The reader's cursor, as last seen.
    cursor: u64,
    /// Whether the reader has published an impossible cursor.
    pub(super) corrupt: bool,
    rewind: Rewind,
    locality: Locality,
}

impl Writer {
    /// Writes a frame, leaving `spare` slots free.
    #[inline(always)]
    pub(super) fn write<B: SendBuffer + ?Sized>(
        &mut self,
        ring: Ring<'_>,
        header: &Header,
        payload: &B,
        spare: u64,
    ) -> Result<(), Full> {
        let full = |writer: &Self| writer.head - writer.tail + spare >= SLOT_COUNT;
        if full(self) && (!self.read_cursor(ring) || full(self)) {
            return Err(Full);
        }
        let slot = slot(self.head);
        let mut position = 0;
        if payload.size() <= MAX_INLINE {
            gather(payload, |at, run| ring.write(slot + SLOT_PAYLOAD + at, run));
        } else {
            position = self.write_data(ring, payload)?;
        }
        self.limit = self.tail + SLOT_COUNT - spare;
        store_header(ring, self.head, header);
        self.publish(ring, self.head, position);
        if self.is_claim_due() {
            self.claim_slots(ring);
        }
        if (MAX_INLINE + 1..NON_TEMPORAL_MIN).contains(&payload.size()) {
            self.claim_data(ring, payload.size());
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn has_inline_room(&self, len: usize) -> bool {
        len <= MAX_INLINE && self.head < self.limit
    }

    /// Writes a frame for which [`has_inline_room`](Self::has_inline_room) is true. The caller must
    /// then [claim](Self::claim_slots) slots if that [is due](Self::is_claim_due).
    #[inline(always)]
    pub(super) fn write_inline(&mut self, ring: Ring<'_>, header: &Header, payload: &[u8]) {
        debug_assert!(self.has_inline_room(payload.len()));
        let sequence = self.head;
        store_header(ring, sequence, header);
        ring.write_short(slot(sequence) + SLOT_PAYLOAD, payload);
        self.publish(ring, sequence, 0);
    }

    /// Stamps the slot at the head, which makes its frame visible, and moves on.
    #[inline(always)]
    fn publish(&mut self, ring: Ring<'_>, sequence: u64, position: u32) {
        ring.word(slot(sequence)).store(pack(lap(sequence), position), Release);
        self.head = sequence + 1;
    }

    #[inline(always)]
    pub(super) fn is_claim_due(&self) -> bool {
        self.head.is_multiple_of(CLAIM)
    }

    /// Takes the cache lines of the next slots from the reader, which has had them since the last lap.
    ///
    /// A frame's first store waits for its line, and the frame's other stores fill the store buffer
    /// behind it, so frames would get their lines one at a time. One store to each of several free
    /// slots gets them together. It has to be a store: a write prefetch did not do it on Zen 4.
    #[inline(never)]
    pub(super) fn claim_slots(&self, ring: Ring<'_>) {
        // The ring's size is a multiple of `CLAIM`, so these do not wrap.
        let first = slot(self.head) + SLOT_HEADER;
        if self.head + CLAIM <= self.limit {
            (0..CLAIM as usize).for_each(|n| ring.word(first + n * SLOT).store(0, Relaxed));
        }
    }

    /// The same for the room that another payload of `len` bytes would take, if that is free. The
    /// lines then travel while the reader handles this frame.
    #[inline(never)]
    fn claim_data(&self, ring: Ring<'_>, len: usize) {
        let start = self.data_head as usize;
        if self.data_head.wrapping_sub(self.data_tail) as usize + len <= DATA_SIZE {
            let lines = (start..start + len).step_by(SLOT);
            lines.for_each(|at| ring.write_short(DATA + at % DATA_SIZE, &[0]));
        }
    }

    /// Prefetches the next slot for writing. The reader holds its line, since it polls it.
    #[inline(always)]
    pub(super) fn prefetch_slot(&self, ring: Ring<'_>) {
        ring.prefetch_write(slot(self.head));
    }

    /// Copies a payload into the data area, and returns its position.
    #[inline(never)]
    fn write_data<B: SendBuffer + ?Sized>(
        &mut self,
        ring: Ring<'_>,
        payload: &B,
    ) -> Result<u32, Full> {
        let len = payload.size().next_multiple_of(SLOT);
        let offset = self.data_head as usize % DATA_SIZE;
        let restart = self.data_head.wrapping_add((DATA_SIZE - offset) as u32);
        let rewinds = self.rewind.is_due(offset, len) && self.is_drained(ring);
        let position = if rewinds || offset + len > DATA_SIZE { restart } else { self.data_head };
        if rewinds {
            // The area is drained, so the tail can skip ahead with the head.
            (self.data_head, self.data_tail) = (restart, restart);
        }
        if !self.has_room(ring, position, len) {
            return Err(Full);
        }
        let start = DATA + position as usize % DATA_SIZE;
        self.data_head = position.wrapping_add(len as u32);
        if len >= NON_TEMPORAL_MIN && self.is_far(ring) {
            gather(payload, |at, run| ring.write_non_temporal(start + at, run));
        } else {
            gather(payload, |at, run| ring.write(start + at, run));
        }
        if position == restart {
            self.rewind.record(Instant::now());
        }
        Ok(position)
    }

    /// Whether the reader's core shares no cache with ours. Each call counts toward the next
    /// sample.
    fn is_far(&mut self, ring: Ring<'_>) -> bool {
        if self.locality.wants_sample() {
            self.read_cursor(ring);
        }
        self.locality.is_far()
    }

    pub(super) fn is_drained(&mut self, ring: Ring<'_>) -> bool {
        self.read_cursor(ring);
        self.data_tail == self.data_head
    }

    fn has_room(&mut self, ring: Ring<'_>, position: u32, len: usize) -> bool {
        let fits =
            |writer: &Self| position.wrapping_sub(writer.data_tail) as usize + len <= DATA_SIZE;
        fits(self) || self.read_cursor(ring) && fits(self)
    }

    /// Loads the reader's cursor, and advances the tails. Returns whether more frames were read.
    #[inline(never)]
    pub(super) fn read_cursor(&mut self, ring: Ring<'_>) -> bool {
        let cursor = self.locality.time_load(self.cursor, || ring.word(CURSOR).load(Acquire));
        let (slots, mut bytes) = unpack(cursor);
        if bytes == unpack(self.cursor).1 {
            // The reader has consumed no data since, and a rewind may have moved the tail past it.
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
    /// The end, in the data area, of the latest payload that was peeked at, and that was consumed.
    data_peeked: u32,
    data_consumed: u32,
    /// The offset in the ring of the unread part of the current payload.
    offset: usize,
}

impl Reader {
    /// Whether [`peek`](Self::peek) would find nothing.
    #[inline(always)]
    pub(super) fn is_empty(&self, ring: Ring<'_>) -> bool {
        unpack(ring.word(slot(self.sequence)).load(Acquire)).0 == lap(self.sequence).wrapping_sub(1)
    }

    #[inline(always)]
    pub(super) fn peek(&mut self, ring: Ring<'_>) -> Result<Option<Header>, Violation> {
        let slot = slot(self.sequence);
        let (stamp, position) = unpack(ring.word(slot).load(Acquire));
        match lap(self.sequence).wrapping_sub(stamp) {
            0 => {}
            1 => return Ok(None),
            _ => return Err(Violation("its ring has a stamp that is out of turn")),
        }
        let header = load_header(ring, self.sequence);
        self.offset = slot + SLOT_PAYLOAD;
        if header.len() > MAX_INLINE {
            let offset = position as usize % DATA_SIZE;
            if header.len() > MAX_PAYLOAD.min(DATA_SIZE - offset) {
                return Err(Violation("its ring has a payload that is out of bounds"));
            }
            // The copy hides the latency of the next slot, so this pays even outside a burst.
            ring.prefetch(self::slot(self.sequence + 1));
            self.offset = DATA + offset;
            self.data_peeked = position.wrapping_add(header.len().next_multiple_of(SLOT) as u32);
        }
        Ok(Some(header))
    }

    /// The header of the next frame, if that is published and its payload is in its slot.
    #[inline(always)]
    pub(super) fn peek_inline(&self, ring: Ring<'_>) -> Option<Header> {
        let sequence = self.sequence;
        let published = unpack(ring.word(slot(sequence)).load(Acquire)).0 == lap(sequence);
        published.then(|| load_header(ring, sequence)).filter(|header| header.len() <= MAX_INLINE)
    }

    /// Copies out the start of that frame's payload, and consumes the frame.
    #[inline(always)]
    pub(super) fn take_inline(&mut self, ring: Ring<'_>, into: &mut [u8]) {
        let sequence = self.sequence;
        self.sequence = sequence + 1;
        ring.read_short(slot(sequence) + SLOT_PAYLOAD, into);
    }

    #[inline(always)]
    pub(super) fn read(&mut self, ring: Ring<'_>, into: &mut [u8]) {
        ring.read(self.offset, into);
        self.offset += into.len();
    }

    #[inline(always)]
    pub(super) fn consume(&mut self) {
        self.sequence += 1;
        self.data_consumed = self.data_peeked;
    }

    /// Gives the room of the consumed frames back to the writer.
    #[inline(always)]
    pub(super) fn release(&self, ring: Ring<'_>) {
        ring.word(CURSOR).store(pack(self.sequence as u32, self.data_consumed), Release);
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
            let (ring, mut writer, mut reader) = (segment.outbound(), Writer::default(), Reader::default());
            for burst in bursts {
                if far {
                    writer.locality = Locality::far();
                }
                let count = burst.len();
                let payloads = (1..).zip(burst).map(|(byte, len)| vec![byte; len]);
                let write = |payload: &Vec<u8>| {
                    let header = Header::from_parts(0, 0, [0; 2], payload.len());
                    writer.write(ring, &header, payload, 0).is_ok()
                };
                let written: Vec<_> = payloads.take_while(write).collect();
                let taken: usize = written.iter().map(|payload| payload.len().next_multiple_of(SLOT)).sum();
                prop_assert!(written.len() == count || taken > DATA_SIZE - 2 * MAX_PAYLOAD);
                for payload in written {
                    let mut read = vec![0; reader.peek(ring).unwrap().unwrap().len()];
                    reader.read(ring, &mut read);
                    reader.consume();
                    prop_assert!(read == payload);
                }
                reader.release(ring);
            }
        }
    }
}
