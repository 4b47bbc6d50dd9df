//! Whether long payloads are written through the cache, or around it.
//!
//! Between cores that share a cache, plain stores are the fastest. Between those that do not, each
//! must first take its line from the reader, and stores straight to memory are three times as fast.
//! Threads move, and so do virtual processors, so both ways are timed as they are used.

use std::time::Instant;

use super::layout::MAX_PAYLOAD;

/// Below this, the fence after the stores costs more than they could save.
pub(super) const MIN_LEN: usize = 4096;

/// One copy in this many is timed, and one in that many tries the way that is not in favour.
const SAMPLE: u32 = 8;
const TRIAL: u32 = 128;

/// By the power of two of the length.
#[derive(Default)]
pub(super) struct Bypass([Class; MAX_PAYLOAD.div_ceil(MIN_LEN).ilog2() as usize + 1]);

#[derive(Clone, Copy, Default)]
struct Class {
    copies: u32,
    /// The nanoseconds for [`MIN_LEN`] bytes through the cache and around it, or 0 until tried.
    costs: [u32; 2],
}

impl Bypass {
    /// Has `copy` write `len` bytes, and tells it whether to bypass the cache. Returns the same.
    #[inline]
    pub(super) fn run(&mut self, len: usize, copy: impl FnOnce(bool)) -> bool {
        let class = &mut self.0[(len / MIN_LEN).ilog2() as usize];
        let (bypass, timed) = class.next();
        let start = timed.then(Instant::now);
        copy(bypass);
        if let Some(start) = start {
            let cost = start.elapsed().as_nanos() as u64 * MIN_LEN as u64 / len as u64;
            class.learn(bypass, u32::try_from(cost).unwrap_or(u32::MAX));
        }
        bypass
    }
}

impl Class {
    /// Whether the next copy bypasses the cache, and whether it is timed.
    fn next(&mut self) -> (bool, bool) {
        self.copies = self.copies.wrapping_add(1);
        let [through, around] = self.costs;
        // It must win clearly, since the reader then pays for reading from memory.
        let favoured = around != 0 && around.saturating_add(around / 2) < through;
        let timed = self.copies.is_multiple_of(SAMPLE);
        // Trials come sooner at first, while little is known.
        let trial = self.copies.is_multiple_of(TRIAL)
            || self.copies > SAMPLE && self.copies.is_power_of_two();
        (favoured != trial, timed)
    }

    /// A fault or an interrupt only ever adds time, so a cost falls at once and rises slowly.
    fn learn(&mut self, bypass: bool, sample: u32) {
        let cost = &mut self.costs[usize::from(bypass)];
        *cost = if *cost == 0 { sample } else { sample.min(cost.saturating_add(cost.div_ceil(4))) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a thousand copies bypass the cache, once as many have gone to learn these costs.
    fn bypassed(class: &mut Class, costs: [u32; 2]) -> usize {
        let mut copy = || {
            let (bypass, timed) = class.next();
            if timed {
                class.learn(bypass, costs[usize::from(bypass)]);
            }
            bypass
        };
        (0..2000).filter(|&n| copy() && n >= 1000).count()
    }

    #[test]
    fn the_choice_follows_the_cores_as_they_move() {
        let mut class = Class::default();
        for _ in 0..3 {
            assert!(bypassed(&mut class, [120, 180]) < 20);
            assert!(bypassed(&mut class, [680, 180]) > 980);
        }
    }

    #[test]
    fn one_interrupted_copy_changes_nothing() {
        let mut class = Class { copies: 0, costs: [120, 180] };
        class.learn(false, 1_000_000);
        assert!(!class.next().0);
    }
}
