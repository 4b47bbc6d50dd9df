//! A rate limit for log lines that peers can provoke.

use std::fmt;
use std::time::{Duration, Instant};

/// The most lines in a period.
const LINES: u32 = 10;
const PERIOD: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Throttle {
    period_ends: Option<Instant>,
    lines: u32,
    omitted: u64,
}

/// The lines left out since the last. It displays as the end of a line.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Omitted(u64);

impl Throttle {
    /// Whether a line may be logged.
    pub(crate) fn admit(&mut self, now: Instant) -> Option<Omitted> {
        if self.period_ends.is_none_or(|end| end <= now) {
            (self.period_ends, self.lines) = (Some(now + PERIOD), 0);
        }
        if self.lines == LINES {
            self.omitted += 1;
            return None;
        }
        self.lines += 1;
        Some(Omitted(std::mem::take(&mut self.omitted)))
    }
}

impl fmt::Display for Omitted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 { Ok(()) } else { write!(f, " ({} such lines were left out)", self.0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_period_tells_what_was_left_out() {
        let (mut throttle, now) = (Throttle::default(), Instant::now());
        assert_eq!((0..25).filter_map(|_| throttle.admit(now)).count(), 10);
        assert_eq!(throttle.admit(now + PERIOD), Some(Omitted(15)));
        assert_eq!(throttle.admit(now + PERIOD), Some(Omitted(0)));
    }
}
