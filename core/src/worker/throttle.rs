//! When a poll may sweep the domain, which takes a shared lock and often a system call.

use std::time::{Duration, Instant};

/// The time between sweeps while the worker has no work of its own.
const IDLE: Duration = Duration::from_micros(20);

/// The same while it has.
const BUSY: Duration = Duration::from_micros(250);

/// A sweep costs by the awake endpoints, so a slow one puts off the next: by this many times its
/// length, but no more than [`LONGEST`].
const DUTY: u32 = 32;
const LONGEST: Duration = Duration::from_millis(2);

/// A poll that found work reads the clock once in this many. One that found none has the time.
const STRIDE: u32 = 16;

pub(super) struct Throttle {
    busy_polls: u32,
    worked: bool,
    last_work: Instant,
    /// When the last sweep ended and how long it put off the next, or `None` if one is due.
    last_sweep: Option<(Instant, Duration)>,
}

impl Throttle {
    pub(super) fn new() -> Self {
        Self { busy_polls: 0, worked: false, last_work: Instant::now(), last_sweep: None }
    }

    /// Counts a poll, and gives the time if it is to sweep.
    #[inline]
    pub(super) fn poll(&mut self, worked: bool) -> Option<Instant> {
        if worked {
            (self.worked, self.busy_polls) = (true, self.busy_polls.wrapping_add(1));
            if !self.busy_polls.is_multiple_of(STRIDE) {
                return None;
            }
        }
        Some(Instant::now()).filter(|&now| self.is_due(now))
    }

    fn is_due(&mut self, now: Instant) -> bool {
        if std::mem::take(&mut self.worked) {
            self.last_work = now;
        }
        let interval = if now - self.last_work < IDLE { BUSY } else { IDLE };
        self.last_sweep.is_none_or(|(ended, pause)| now - ended >= interval.max(pause))
    }

    pub(super) fn swept(&mut self, started: Instant, ended: Instant) {
        self.last_sweep = Some((ended, ((ended - started) * DUTY).min(LONGEST)));
    }

    /// Makes the next poll that finds no work sweep.
    pub(super) fn hurry(&mut self) {
        self.last_sweep = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sweeps in 10 ms of polls that are 1 µs apart, if each sweep takes `length` µs.
    fn sweeps(worked: bool, length: u64) -> usize {
        let mut throttle = Throttle::new();
        let (mut now, mut sweeps) = (throttle.last_work + IDLE, 0);
        let end = now + Duration::from_millis(10);
        while now < end {
            throttle.worked = worked;
            if throttle.is_due(now) {
                let started = now;
                now += Duration::from_micros(length);
                throttle.swept(started, now);
                sweeps += 1;
            }
            now += Duration::from_micros(1);
        }
        sweeps
    }

    #[test]
    fn sweeps_are_rarer_while_there_is_work_and_when_they_are_slow() {
        assert_eq!([sweeps(false, 0), sweeps(true, 0)], [500, 40]);
        assert_eq!([sweeps(false, 10), sweeps(false, 500)], [31, 4]);
    }
}
