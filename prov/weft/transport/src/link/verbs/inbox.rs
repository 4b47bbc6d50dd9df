//! The segments that have arrived from one peer, and the frames that they make.
//!
//! A frame starts a segment, and fills as many as it needs.

use std::collections::VecDeque;

use zerocopy::FromBytes;

use super::credit::MAX_SEGMENTS;
use super::ibv::{BUFFER, Buffer};
use crate::link::api::{Header, Violation};

pub(super) struct Segment {
    pub(super) buffer: Buffer,
    pub(super) len: usize,
    pub(super) immediate: u32,
}

impl Segment {
    fn header(&self) -> Option<Header> {
        Header::read_from_prefix(&self.buffer[..self.len]).ok().map(|(header, _)| header)
    }
}

#[derive(Default)]
pub(super) struct Inbox {
    pub(super) segments: VecDeque<Segment>,
    /// The first frame's length with its header, and how much of that is read.
    len: usize,
    position: usize,
}

impl Inbox {
    /// The header of the first frame, if all of it is here. An update reads as `None`.
    pub(super) fn peek(&mut self) -> Result<Option<Header>, Violation> {
        let Some(first) = self.segments.front().filter(|first| first.len > 0) else {
            return Ok(None);
        };
        let header = first.header().ok_or(Violation("a segment is shorter than a header"))?;
        let len = Header::SIZE.saturating_add(header.len());
        let count = len.div_ceil(BUFFER);
        let fits = |(n, segment): (usize, &Segment)| segment.len == BUFFER.min(len - n * BUFFER);
        if count > MAX_SEGMENTS || !self.segments.iter().take(count).enumerate().all(fits) {
            return Err(Violation("a frame does not fit its segments"));
        }
        (self.len, self.position) = (len, Header::SIZE);
        Ok((count <= self.segments.len()).then_some(header))
    }

    /// Whether nothing can be read until more arrives.
    pub(super) fn is_waiting(&self) -> bool {
        self.segments.front().is_none_or(|first| {
            let len = first.header().map_or(0, |header| Header::SIZE.saturating_add(header.len()));
            (self.segments.len() + 1..=MAX_SEGMENTS).contains(&len.div_ceil(BUFFER))
        })
    }

    pub(super) fn read(&mut self, into: &mut [u8]) -> usize {
        let wanted = into.len().min(self.len - self.position);
        let mut done = 0;
        while done < wanted {
            let bytes = &self.segments[self.position / BUFFER].buffer[self.position % BUFFER..];
            let len = bytes.len().min(wanted - done);
            into[done..done + len].copy_from_slice(&bytes[..len]);
            (done, self.position) = (done + len, self.position + len);
        }
        wanted
    }

    /// Takes out the frame that was peeked at.
    pub(super) fn take_frame(&mut self) -> impl Iterator<Item = Segment> {
        self.segments.drain(..self.len.div_ceil(BUFFER))
    }

    pub(super) fn take_update(&mut self) -> Option<Segment> {
        self.segments.front().filter(|first| first.len == 0)?;
        self.segments.pop_front()
    }
}
