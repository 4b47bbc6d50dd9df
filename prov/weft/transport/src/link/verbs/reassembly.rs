//! Reassembles one peer's fragments into frames.
//!
//! A fragment is one verbs send. A frame starts a new fragment, and fills as many as it needs. An
//! empty fragment is a credit update.

use std::collections::VecDeque;

use zerocopy::FromBytes;

use super::credit::MAX_FRAGMENTS;
use super::ibv::{BUFFER_SIZE, RegisteredBuffer};
use crate::link::api::{Header, Violation};

pub(super) struct Fragment {
    pub(super) buffer: RegisteredBuffer,
    pub(super) len: usize,
    pub(super) immediate: u32,
}

impl Fragment {
    fn header(&self) -> Option<Header> {
        Header::read_from_prefix(&self.buffer[..self.len]).ok().map(|(header, _)| header)
    }
}

#[derive(Default)]
pub(super) struct Reassembly {
    pub(super) fragments: VecDeque<Fragment>,
    /// The first frame's length with its header, and how much of that is read.
    len: usize,
    position: usize,
}

impl Reassembly {
    /// The header of the first frame, if all of it has arrived. A credit update reads as `None`.
    pub(super) fn peek(&mut self) -> Result<Option<Header>, Violation> {
        let Some(first) = self.fragments.front().filter(|first| first.len > 0) else {
            return Ok(None);
        };
        let header = first.header().ok_or(Violation("a fragment is shorter than a header"))?;
        let len = Header::SIZE.saturating_add(header.len());
        let count = len.div_ceil(BUFFER_SIZE);
        let fits = |(n, fragment): (usize, &Fragment)| {
            fragment.len == BUFFER_SIZE.min(len - n * BUFFER_SIZE)
        };
        if count > MAX_FRAGMENTS || !self.fragments.iter().take(count).enumerate().all(fits) {
            return Err(Violation("a frame does not fit its fragments"));
        }
        (self.len, self.position) = (len, Header::SIZE);
        Ok((count <= self.fragments.len()).then_some(header))
    }

    /// Whether nothing can be read until more arrives.
    pub(super) fn is_waiting(&self) -> bool {
        self.fragments.front().is_none_or(|first| {
            let len = first.header().map_or(0, |header| Header::SIZE.saturating_add(header.len()));
            (self.fragments.len() + 1..=MAX_FRAGMENTS).contains(&len.div_ceil(BUFFER_SIZE))
        })
    }

    pub(super) fn read(&mut self, into: &mut [u8]) -> usize {
        let wanted = into.len().min(self.len - self.position);
        let mut done = 0;
        while done < wanted {
            let bytes =
                &self.fragments[self.position / BUFFER_SIZE].buffer[self.position % BUFFER_SIZE..];
            let len = bytes.len().min(wanted - done);
            into[done..done + len].copy_from_slice(&bytes[..len]);
            (done, self.position) = (done + len, self.position + len);
        }
        wanted
    }

    /// Removes the fragments of the frame that was peeked at.
    pub(super) fn take_frame(&mut self) -> impl Iterator<Item = Fragment> {
        self.fragments.drain(..self.len.div_ceil(BUFFER_SIZE))
    }

    pub(super) fn take_update(&mut self) -> Option<Fragment> {
        self.fragments.front().filter(|first| first.len == 0)?;
        self.fragments.pop_front()
    }
}
