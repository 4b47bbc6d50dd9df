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
        self.stride = if now - self.now > SLOW_POLL * polls { 1 } else { STRIDE };
        (self.now, self.countdown) = (now, self.stride);
        if std::mem::take(&mut self.worked) {
            self.last_work = now;
        }
        let idle = now - self.last_work;
        let interval = if idle < IDLE.0 { BUSY } else { (idle / 8).clamp(IDLE.0, IDLE.1) };
        let due = self.last_attended.is_none_or(|last| now - last >= interval);
        if due {
            self.last_attended = Some(now);
        }
        due
    }
}
