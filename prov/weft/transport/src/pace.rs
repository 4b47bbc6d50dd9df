//! When progress may spend a system call on looking for new, parked or dead peers.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

/// In a tight loop, the clock is read once in this many polls.
const STRIDE: u32 = 32;

/// Polls that are further apart than this can each afford a reading.
const SLOW_POLL: Duration = Duration::from_micros(1);

/// The time between system calls while messages flow.
const BUSY: Duration = Duration::from_micros(500);

/// The same when they do not. It grows with the time spent idle, within these bounds.
const IDLE: (Duration, Duration) = (Duration::from_micros(4), Duration::from_micros(20));

/// The same when every peer is polled, so that only an arrival or a death can be news.
const WATCHFUL: Duration = Duration::from_micros(100);

/// The slow, fruitless polls in a row that show a thread to be sharing its processor.
const CROWDED: u8 = 4;

pub(crate) struct Pace {
    /// The latest reading of the clock.
    pub(crate) now: Instant,
    stride: u32,
    countdown: u32,
    /// The kernel's tick, which is cheaper to read, and shows that a loop is no longer tight.
    tick: Timespec,
    /// Whether a message moved since the latest reading.
    pub(crate) worked: bool,
    last_work: Instant,
    slow_polls: u8,
    /// Whether any peer depends on a system call to be heard.
    pub(crate) any_parked: bool,
    /// `None` if the link must be asked at once.
    last_attended: Option<Instant>,
}

impl Pace {
    pub(crate) fn new(now: Instant) -> Self {
        let tick = clock_gettime(ClockId::MonotonicCoarse);
        Self {
            now,
            stride: 1,
            countdown: 1,
            tick,
            worked: false,
            last_work: now,
            slow_polls: 0,
            any_parked: true,
            last_attended: None,
        }
    }

    /// Counts a poll, and says whether it is time to ask the link for news.
    #[inline(always)]
    pub(crate) fn due(&mut self, moved: bool) -> bool {
        self.worked |= moved;
        self.countdown -= 1;
        (self.countdown == 0 || !moved && self.ticked()) && self.read_clock()
    }

    /// Whether the thread has had other things to do than to poll.
    pub(crate) fn is_crowded(&self) -> bool {
        self.slow_polls >= CROWDED
    }

    /// Makes the next poll ask the link.
    pub(crate) fn hurry(&mut self) {
        (self.countdown, self.last_attended) = (1, None);
    }

    #[inline(always)]
    fn ticked(&mut self) -> bool {
        let tick = clock_gettime(ClockId::MonotonicCoarse);
        std::mem::replace(&mut self.tick, tick) != tick
    }

    #[inline(never)]
    fn read_clock(&mut self) -> bool {
        let now = Instant::now();
        let polls = self.stride.saturating_sub(self.countdown).max(1);
        let slow = now - self.now > SLOW_POLL * polls;
        self.stride = if slow { 1 } else { STRIDE };
        (self.now, self.countdown) = (now, self.stride);
        if std::mem::take(&mut self.worked) {
            self.last_work = now;
        } else if slow {
            self.slow_polls = self.slow_polls.saturating_add(1);
        } else if polls == STRIDE {
            self.slow_polls = 0;
        }
        let interval = match now - self.last_work {
            idle if idle < IDLE.0 => BUSY,
            idle if self.any_parked => (idle / 8).clamp(IDLE.0, IDLE.1),
            _ => WATCHFUL,
        };
        let due = self.last_attended.is_none_or(|last| now - last >= interval);
        if due {
            self.last_attended = Some(now);
        }
        due
    }
}
