//! The budget for unexpected messages.

use crate::wire::CREDIT_WINDOW;

/// The least room for headers between the budget and the default cap.
const HEADROOM: usize = 16 << 20;

/// How full the unexpected queues are. Flow control acts on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pressure {
    Free,
    OverBudget,
    OverCap,
}

/// The memory that a context's unexpected messages take.
pub(crate) struct Budget {
    limit: usize,
    cap: usize,
    held: usize,
    pressure: Pressure,
}

impl Budget {
    pub(crate) fn new(limit: usize, cap: Option<usize>) -> Self {
        let cap = cap.unwrap_or(limit.saturating_add(limit.max(HEADROOM)));
        Self { limit: limit.min(cap), cap, held: 0, pressure: Pressure::Free }
    }

    pub(crate) fn cap(&self) -> usize {
        self.cap
    }

    #[inline]
    pub(crate) fn pressure(&self) -> Pressure {
        self.pressure
    }

    /// Whether `cost` more would stay within it.
    pub(crate) fn has_room(&self, cost: usize) -> bool {
        self.pressure == Pressure::Free && self.held.saturating_add(cost) <= self.limit
    }

    #[inline]
    pub(crate) fn hold(&mut self, cost: usize) {
        self.held += cost;
        if self.held > self.limit {
            let over = if self.held > self.cap { Pressure::OverCap } else { Pressure::OverBudget };
            self.pressure = self.pressure.max(over);
        }
    }

    /// Returns whether the pressure fell. It falls well below where it rose, so that it cannot flap.
    #[inline]
    pub(crate) fn release(&mut self, cost: usize) -> bool {
        self.held -= cost;
        self.pressure = match self.pressure {
            Pressure::Free => return false,
            _ if self.held <= self.limit / 2 => Pressure::Free,
            Pressure::OverCap if self.held + CREDIT_WINDOW < self.cap => Pressure::OverBudget,
            _ => return false,
        };
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pressure_rises_at_the_budget_and_the_cap_and_falls_below_them() {
        let mut budget = Budget::new(32 << 20, Some(64 << 20));
        budget.hold(32 << 20);
        assert_eq!(budget.pressure(), Pressure::Free);
        budget.hold(1);
        assert_eq!(budget.pressure(), Pressure::OverBudget);
        budget.hold(32 << 20);
        assert_eq!(budget.pressure(), Pressure::OverCap);
        assert!(!budget.release(2));
        assert!(budget.release(32 << 20));
        assert_eq!(budget.pressure(), Pressure::OverBudget);
        assert!(budget.release(16 << 20));
        assert_eq!(budget.pressure(), Pressure::Free);
    }
}
