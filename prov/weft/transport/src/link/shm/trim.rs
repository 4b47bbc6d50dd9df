//! Gives the pages of a quiet channel's data area back to the system.
//!
//! Only the writer can, since only it knows that no payload is on its way there.

use std::time::{Duration, Instant};

use super::layout::{DATA, DATA_SIZE};
use super::ring::Writer;
use super::segment::Ring;

/// Faulting a whole area in again takes about a thousandth of this.
const QUIET: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Trim {
    /// The writer's position in the data area, when it was last looked at.
    position: u32,
    /// Since when it has been there, unless the pages have been freed.
    since: Option<Instant>,
}

impl Trim {
    pub(super) fn is_done(&self, writer: &Writer) -> bool {
        self.position == writer.data_head && self.since.is_none()
    }

    /// Frees the pages if the area is drained, and has stayed unused since an earlier call.
    pub(super) fn run(&mut self, writer: &mut Writer, ring: Ring<'_>) {
        if self.position != writer.data_head {
            (self.position, self.since) = (writer.data_head, Some(Instant::now()));
        } else if self
            .since
            .take_if(|it| it.elapsed() >= QUIET && writer.is_drained(ring))
            .is_some()
        {
            ring.discard(DATA, DATA_SIZE);
        }
    }
}
