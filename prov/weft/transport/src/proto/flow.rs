//! Flow control: credit bounds what a sender has in flight, and a budget what a receiver buffers.
//!
//! A receiver never refuses a frame, so a receive for a later message cannot be stuck behind an
//! earlier message. Instead, once it is over its budget it tells senders to keep their payloads and
//! send RTS. Over a higher cap, a sender that floods it gets no more credit.

use tracing::error;

use crate::Address;
use crate::link::api::Violation;
use crate::matching::{Budget, Pressure};
use crate::wire::{CREDIT_WINDOW, Header, Opcode, credit_cost};

/// A payload up to this long is always eager, since its RTS would take as much of the budget.
const ALWAYS_EAGER: usize = credit_cost(0);

/// More credit for a sender, and whether it may send eager payloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    credit: usize,
    eager: bool,
}

impl Grant {
    pub(crate) fn header(self) -> Header {
        Header::new(Opcode::Credit, 0, [self.credit as u64, self.eager.into()], 0)
    }

    pub(crate) fn of(header: &Header) -> Self {
        let [credit, eager] = header.args();
        Self { credit: usize::try_from(credit).unwrap_or(usize::MAX), eager: eager != 0 }
    }
}

/// The sender's side of one connection.
pub(crate) struct TxCredit {
    credit: usize,
    eager: bool,
}

impl TxCredit {
    pub(crate) fn new() -> Self {
        Self { credit: CREDIT_WINDOW, eager: true }
    }

    /// Whether a payload of `len` bytes may be sent before its receive is known.
    #[inline]
    pub(crate) fn allows_eager(&self, len: usize) -> bool {
        len <= ALWAYS_EAGER || self.eager
    }

    #[inline]
    pub(crate) fn covers(&self, payload: usize) -> bool {
        self.credit >= credit_cost(payload)
    }

    #[inline]
    pub(crate) fn spend(&mut self, payload: usize) {
        self.credit -= credit_cost(payload);
    }

    pub(crate) fn balance(&self) -> u64 {
        self.credit as u64
    }

    pub(crate) fn accept(&mut self, grant: Grant) -> Result<(), Violation> {
        if grant.credit > CREDIT_WINDOW - self.credit {
            return Err(Violation("it granted more credit than was spent"));
        }
        self.credit += grant.credit;
        self.eager = grant.eager;
        Ok(())
    }
}

/// The receiver's side of one connection.
pub(crate) struct RxCredit {
    /// The sender's credit, not counting its frames in flight. It is negative if it was overdrawn.
    credit: isize,
    eager: bool,
    /// This sender's part of the budget.
    held: usize,
    /// Whether the log has told of its present stall.
    warned: bool,
}

impl RxCredit {
    pub(crate) fn new() -> Self {
        Self { credit: CREDIT_WINDOW as isize, eager: true, held: 0, warned: false }
    }

    #[inline]
    pub(crate) fn charge(&mut self, payload: usize) -> Result<(), Violation> {
        self.charge_batch(1, payload);
        self.check()
    }

    /// Charges for several frames at once. If the credit is then low, it must be checked.
    #[inline]
    pub(crate) fn charge_batch(&mut self, frames: usize, payload: usize) {
        self.credit -= (frames * credit_cost(0) + payload) as isize;
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<(), Violation> {
        if self.credit < 0 { Err(Violation("it sent beyond its credit")) } else { Ok(()) }
    }

    /// It is the sender's [balance](TxCredit::balance), unless frames are in flight.
    pub(crate) fn balance(&self) -> u64 {
        self.credit as u64
    }

    #[inline]
    pub(crate) fn is_low(&self) -> bool {
        self.credit < CREDIT_WINDOW as isize / 2
    }

    /// Notes that one of the sender's messages has entered the unexpected queue.
    #[inline]
    pub(crate) fn hold(&mut self, cost: usize, budget: &Budget, sender: &Address) {
        self.held += cost;
        if budget.pressure() == Pressure::Free {
            self.warned = false;
        } else if !self.warned && self.is_stalled(budget.pressure()) {
            self.warn(budget, sender);
        }
    }

    #[cold]
    fn warn(&mut self, budget: &Budget, sender: &Address) {
        self.warned = true;
        error!(
            "stalling {sender}: unexpected messages are past the cap of {} bytes; post their receives, or raise FI_WEFT_UNEXPECTED_CAP",
            budget.cap()
        );
    }

    /// Notes that such a message has left it.
    #[inline]
    pub(crate) fn release(&mut self, cost: usize) {
        self.held -= cost;
    }

    /// Whether the sender is held back, or soon will be.
    #[inline]
    pub(crate) fn is_throttled(&self) -> bool {
        self.is_low() || !self.eager
    }

    /// Whether the sender is denied credit. One with little waiting here is not the flooder.
    fn is_stalled(&self, pressure: Pressure) -> bool {
        pressure == Pressure::OverCap && self.held > CREDIT_WINDOW / 4
    }

    /// Whether the sender's credit is low, or its terms are out of date.
    #[inline]
    pub(crate) fn wants_grant(&self, pressure: Pressure) -> bool {
        self.is_low() || self.eager != (pressure == Pressure::Free)
    }

    /// The grant that the sender is owed.
    pub(crate) fn due(&self, pressure: Pressure) -> Option<Grant> {
        let grant = Grant {
            credit: (CREDIT_WINDOW as isize).abs_diff(self.credit),
            eager: pressure == Pressure::Free,
        };
        (self.wants_grant(pressure) && !self.is_stalled(pressure)).then_some(grant)
    }

    pub(crate) fn granted(&mut self, grant: Grant) {
        self.credit += grant.credit as isize;
        self.eager = grant.eager;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_flooder_is_stalled_at_the_cap() {
        let mut credit = RxCredit::new();
        credit.charge(CREDIT_WINDOW / 2).unwrap();
        let grant = Grant { credit: credit_cost(CREDIT_WINDOW / 2), eager: false };
        assert_eq!(credit.due(Pressure::OverCap), Some(grant));
        credit.held = CREDIT_WINDOW / 2;
        assert_eq!(credit.due(Pressure::OverCap), None);
        assert_eq!(credit.due(Pressure::OverBudget), Some(grant));
    }

    #[test]
    fn neither_side_believes_impossible_credit() {
        assert!(RxCredit::new().charge(CREDIT_WINDOW).is_err());
        assert!(TxCredit::new().accept(Grant { credit: 1, eager: true }).is_err());
    }
}
