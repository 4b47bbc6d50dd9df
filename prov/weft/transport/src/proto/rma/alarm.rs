//! When an initiator suspects that its target is computing, and rings for that side's standby thread.

use std::time::{Duration, Instant};

/// A target that polls answers a short request many times faster.
const PATIENCE: Duration = Duration::from_micros(20);

/// A long request is given more time, at a rate that is slower than any copy.
const BYTES_PER_NANOSECOND: usize = 1;

/// Goes off at most once for each operation that is the oldest.
#[derive(Default)]
pub(super) enum Alarm {
    #[default]
    Unset,
    Set(Instant),
    Rung,
}

impl Alarm {
    fn patience(len: usize) -> Duration {
        PATIENCE + Duration::from_nanos((len / BYTES_PER_NANOSECOND) as u64)
    }

    /// Whether to ring now, for an operation of `len` bytes. The first call starts the time.
    pub(super) fn check(&mut self, len: usize, now: Instant) -> bool {
        let due = matches!(*self, Self::Set(at) if at <= now);
        match self {
            Self::Unset => *self = Self::Set(now + Self::patience(len)),
            _ if due => *self = Self::Rung,
            _ => {}
        }
        due
    }

    /// How soon it must be checked again, if at all.
    pub(super) fn timeout(&self, len: usize) -> Option<Duration> {
        (!matches!(self, Self::Rung)).then(|| Self::patience(len))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_rings_once_and_later_for_a_long_operation() {
        let start = Instant::now();
        let rings = |len| {
            let mut alarm = Alarm::default();
            Vec::from_iter(
                (0..2000).filter(|&us| alarm.check(len, start + Duration::from_micros(us))),
            )
        };
        assert_eq!([rings(0), rings(1_000_000)], [[20], [1020]]);
    }
}
