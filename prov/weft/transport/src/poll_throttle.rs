//! The poll throttle: how often progress may spend a system call on finding new, parked or dead peers.

use std::mem;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds of the monotonic clock. Arithmetic on `Instant` would cost more than reading it.
type Nanos = u64;

const MICROSECOND: Nanos = 1000;

#[inline(always)]
fn read(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// In a tight loop, the clock is read once in this many polls.
const STRIDE: u32 = 32;

/// Polls that are further apart than this can each afford to read the clock.
const SLOW_POLL: Nanos = MICROSECOND;

/// The time between system calls while messages flow.
const BUSY: Nanos = 500 * MICROSECOND;

/// The same when they do not. It grows with the time spent idle, within these bounds.
const IDLE: (Nanos, Nanos) = (4 * MICROSECOND, 20 * MICROSECOND);

/// The same when every peer is polled, so that a system call can find only a new or a dead one.
const ALL_POLLED: Nanos = 100 * MICROSECOND;

pub(crate) struct PollThrottle {
    /// One moment, in both forms.
    origin: (Instant, Nanos),
    /// The latest reading of the clock.
    now: Nanos,
    stride: u32,
    max_stride: u32,
    countdown: u32,
    /// Whether the polls before the latest reading were slow.
    slow: bool,
    /// The kernel's coarse clock, which is cheaper to read. Without it, a program that leaves a tight
    /// loop to poll once a second would miss its new peers for a whole stride.
    tick: Nanos,
    /// Whether a message moved since the latest reading.
    pub(crate) worked: bool,
    last_work: Nanos,
    /// Whether any peer can be heard only by a system call.
    pub(crate) needs_link_poll: bool,
    /// `None` if housekeeping is due at once.
    last_housekeeping: Option<Nanos>,
}

impl PollThrottle {
    pub(crate) fn new() -> Self {
        let now = read(ClockId::Monotonic);
        Self {
            origin: (Instant::now(), now),
            now,
            stride: 1,
            max_stride: STRIDE,
            countdown: 1,
            slow: false,
            tick: read(ClockId::MonotonicCoarse),
            worked: false,
            last_work: now,
            needs_link_poll: true,
            last_housekeeping: None,
        }
    }

    /// The latest reading of the clock.
    pub(crate) fn now(&self) -> Instant {
        self.origin.0 + Duration::from_nanos(self.now - self.origin.1)
    }

    /// Counts a poll, and says whether housekeeping is due. `urgent` is asked along with the clock.
    #[inline(always)]
    pub(crate) fn is_due(&mut self, moved: bool, urgent: impl FnOnce() -> bool) -> bool {
        self.worked |= moved;
        self.countdown -= 1;
        (self.countdown == 0 || !moved && (self.slow || self.has_ticked()))
            && (self.read_clock() || urgent())
    }

    /// Has every poll read the clock. One that moves the pieces of a striped transfer can take
    /// milliseconds, so the transfer could end within a stride, before its rails were joined.
    pub(crate) fn expect_long_polls(&mut self) {
        self.max_stride = 1;
    }

    /// Makes housekeeping due at the next poll.
    pub(crate) fn expire(&mut self) {
        (self.countdown, self.last_housekeeping) = (1, None);
    }

    #[inline(always)]
    fn has_ticked(&mut self) -> bool {
        let tick = read(ClockId::MonotonicCoarse);
        mem::replace(&mut self.tick, tick) != tick
    }

    #[inline(never)]
    fn read_clock(&mut self) -> bool {
        let now = read(ClockId::Monotonic);
        let polls = self.stride.saturating_sub(self.countdown).max(1);
        let slow = now - self.now > SLOW_POLL * Nanos::from(polls);
        // While messages flow, a few readings in each interval are enough, however slow the polls.
        self.stride = match (slow, self.worked) {
            (false, _) => self.max_stride,
            (true, false) => 1,
            (true, true) => (BUSY / 4 * Nanos::from(polls) / (now - self.now))
                .clamp(1, self.max_stride.into()) as u32,
        };
        self.slow = slow;
        (self.now, self.countdown) = (now, self.stride);
        if mem::take(&mut self.worked) {
            self.last_work = now;
        }
        let interval = match now - self.last_work {
            idle if idle < IDLE.0 => BUSY,
            idle if self.needs_link_poll => (idle / 8).clamp(IDLE.0, IDLE.1),
            _ => ALL_POLLED,
        };
        let due = self.last_housekeeping.is_none_or(|last| now - last >= interval);
        if due {
            self.last_housekeeping = Some(now);
        }
        due
    }
}
