//! Flow control: credits bound what a sender has under way, and a budget what a receiver holds.
//!
//! Channels are always drained, so a receive for a later message is never stuck behind an earlier
//! one. Past the budget, senders keep their payloads and send headers. Past a higher cap, those
//! that flood get no more credit.

use super::wire::Violation;

/// The credit that each direction of a connection starts with, and is topped up to.
const WINDOW: usize = 1 << 20;

/// What a message costs besides its payload: about its place in the unexpected queue.
const OVERHEAD: usize = 128;

/// The least room for headers between the budget and the cap.
const HEADROOM: usize = 16 << 20;

#[inline]
pub(crate) fn cost(payload: usize) -> usize {
    payload + OVERHEAD
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pressure {
    Free,
    OverBudget,
    OverCap,
}

/// The memory that a context's unexpected messages take.
pub(crate) struct Budget {
    limit: usize,
    held: usize,
    pressure: Pressure,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        Self { limit, held: 0, pressure: Pressure::Free }
    }

    pub(crate) fn cap(&self) -> usize {
        self.limit.saturating_add(self.limit.max(HEADROOM))
    }

    #[inline]
    pub(crate) fn pressure(&self) -> Pressure {
        self.pressure
    }

    #[inline]
    pub(crate) fn hold(&mut self, cost: usize) {
        self.held += cost;
        if self.held > self.limit {
            let over =
                if self.held > self.cap() { Pressure::OverCap } else { Pressure::OverBudget };
            self.pressure = self.pressure.max(over);
        }
    }

    /// Returns whether the pressure fell. It does so some way below where it rose, not to flap.
    #[inline]
    pub(crate) fn release(&mut self, cost: usize) -> bool {
        self.held -= cost;
        self.pressure = match self.pressure {
            Pressure::OverBudget | Pressure::OverCap if self.held <= self.limit / 2 => {
                Pressure::Free
            }
            Pressure::OverCap if self.held < self.cap() - WINDOW => Pressure::OverBudget,
            _ => return false,
        };
        true
    }
}

/// More credit for a sender, and the terms on which it comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) credit: usize,
    pub(crate) eager: bool,
}

/// The sender's side of one connection.
pub(crate) struct Outflow {
    credit: usize,
    eager: bool,
}

impl Outflow {
    pub(crate) fn new() -> Self {
        Self { credit: WINDOW, eager: true }
    }

    /// Whether a payload of `len` bytes may go before its receive is known.
    #[inline]
    pub(crate) fn may_be_eager(&self, len: usize) -> bool {
        self.eager || len <= OVERHEAD
    }

    #[inline]
    pub(crate) fn affords(&self, payload: usize) -> bool {
        self.credit >= cost(payload)
    }

    #[inline]
    pub(crate) fn spend(&mut self, payload: usize) {
        self.credit -= cost(payload);
    }

    pub(crate) fn accept(&mut self, grant: Grant) -> Result<(), Violation> {
        if grant.credit > WINDOW - self.credit {
            return Err(Violation("it granted more credit than was spent"));
        }
        self.credit += grant.credit;
        self.eager = grant.eager;
        Ok(())
    }
}

/// The receiver's side of one connection.
pub(crate) struct Inflow {
    /// The sender's credit, less what is on its way.
    credit: usize,
    eager: bool,
    /// This sender's part of the budget.
    pub(crate) held: usize,
}

impl Inflow {
    pub(crate) fn new() -> Self {
        Self { credit: WINDOW, eager: true, held: 0 }
    }

    #[inline]
    pub(crate) fn charge(&mut self, payload: usize) -> Result<(), Violation> {
        let credit = self.credit.checked_sub(cost(payload));
        self.credit = credit.ok_or(Violation("it sent beyond its credit"))?;
        Ok(())
    }

    /// Whether the sender is held back, or soon will be.
    #[inline]
    pub(crate) fn restrained(&self) -> bool {
        self.credit < WINDOW / 2 || !self.eager
    }

    /// Whether the sender is denied credit. One with little waiting here is not the flooder.
    pub(crate) fn stalled(&self, pressure: Pressure) -> bool {
        pressure == Pressure::OverCap && self.held > WINDOW / 4
    }

    /// The grant that the sender is owed.
    #[inline]
    pub(crate) fn due(&self, pressure: Pressure) -> Option<Grant> {
        let eager = pressure == Pressure::Free;
        let owed = self.credit < WINDOW / 2 || eager != self.eager;
        (owed && !self.stalled(pressure)).then(|| Grant { credit: WINDOW - self.credit, eager })
    }

    pub(crate) fn granted(&mut self, grant: Grant) {
        self.credit += grant.credit;
        self.eager = grant.eager;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pressure_rises_at_the_budget_and_the_cap_and_falls_below_them() {
        let mut budget = Budget::new(32 << 20);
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

    #[test]
    fn only_a_flooder_is_stalled_at_the_cap() {
        let mut inflow = Inflow::new();
        inflow.charge(WINDOW / 2).unwrap();
        let grant = Grant { credit: cost(WINDOW / 2), eager: false };
        assert_eq!(inflow.due(Pressure::OverCap), Some(grant));
        inflow.held = WINDOW / 2;
        assert_eq!(inflow.due(Pressure::OverCap), None);
        assert_eq!(inflow.due(Pressure::OverBudget), Some(grant));
    }

    #[test]
    fn neither_side_believes_impossible_credit() {
        assert!(Inflow::new().charge(WINDOW).is_err());
        assert!(Outflow::new().accept(Grant { credit: 1, eager: true }).is_err());
    }
}
