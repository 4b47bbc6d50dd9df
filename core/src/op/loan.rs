//! The count of operations that a provider holds.
//!
//! An operation points into the program's memory, and safe code can keep it anywhere, for as long as
//! it likes. So the program is told that it has a buffer back only on proof that the operation is
//! gone: it was handed in for its completion, or it was dropped. Handing it in is the usual way,
//! and is counted by plain arithmetic under the worker's lock. A drop can happen on any thread, and
//! is counted in a [`Ledger`] that each operation points to.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::lock;

/// The address and the length of an operation's memory.
pub(crate) type Span = (usize, usize);

thread_local! {
    /// Set as a panic unwinds past an operation that the provider has kept. The entry point that
    /// catches the panic must then not fail, which would give the buffers back.
    pub(crate) static KEPT_IN_PANIC: Cell<bool> = const { Cell::new(false) };
}

#[derive(Debug, Default)]
struct Ledger {
    /// The pieces that were carved from multi-receive buffers, less the operations that were dropped.
    balance: AtomicIsize,
    last_dropped: Mutex<Option<Span>>,
}

/// The operations of one side of an endpoint that its provider holds.
#[derive(Debug)]
pub(crate) struct Loans {
    /// Those that were lent, less those that were handed in.
    lent: isize,
    ledger: NonNull<Ledger>,
}

/// The part of an operation that keeps it counted.
#[derive(Debug)]
pub(super) struct Loan(NonNull<Ledger>);

// SAFETY: it owns the ledger, all of whose fields are `Sync`.
unsafe impl Send for Loans {}
// SAFETY: a shared reference reaches only those fields.
unsafe impl Sync for Loans {}

impl Loans {
    pub(crate) fn new() -> Self {
        Self { lent: 0, ledger: Box::leak(Box::<Ledger>::default()).into() }
    }

    fn ledger(&self) -> &Ledger {
        // SAFETY: the ledger is freed only when `self` is dropped.
        unsafe { self.ledger.as_ref() }
    }

    /// How many operations are out. Once this is 0, no thread is using their memory.
    pub(crate) fn count(&self) -> usize {
        (self.lent + self.ledger().balance.load(Acquire)) as usize
    }

    /// A new loan, which must be [counted](Self::add) before the worker's lock is released.
    #[inline(always)]
    pub(super) fn open(&self) -> Loan {
        Loan(self.ledger)
    }

    #[inline(always)]
    pub(crate) fn add(&mut self) {
        self.lent += 1;
    }

    /// Ends `loan`, if it is one of these.
    #[inline(always)]
    pub(super) fn end(&mut self, loan: &mut Option<Loan>) -> bool {
        let ours = loan.as_ref().map_or(0, |it| it.0.addr().get()) == self.ledger.addr().get();
        if ours {
            (*loan, self.lent) = (None, self.lent - 1);
        }
        ours
    }

    /// The memory of the operation that was dropped last, unless an earlier call has told of that.
    pub(crate) fn take_last_dropped(&self) -> Option<Span> {
        lock(&self.ledger().last_dropped).take()
    }
}

impl Drop for Loans {
    fn drop(&mut self) {
        if self.count() == 0 {
            // SAFETY: `new` made the box, and no loan is left to point to it. Otherwise it is leaked.
            drop(unsafe { Box::from_raw(self.ledger.as_ptr()) });
        }
    }
}

impl Loan {
    /// The loan of a piece that is carved from this one's memory.
    #[inline(always)]
    pub(super) fn split(&self) -> Self {
        // SAFETY: the ledger lives while it counts this loan.
        unsafe { self.0.as_ref() }.balance.fetch_add(1, Relaxed);
        Self(self.0)
    }

    /// Ends the loan of an operation that is dropped.
    #[cold]
    #[inline(never)]
    pub(super) fn dropped(self, memory: Span) {
        // SAFETY: the ledger lives while it counts this loan, which is until its last use here.
        let Ledger { balance, last_dropped } = unsafe { self.0.as_ref() };
        *lock(last_dropped) = Some(memory);
        balance.fetch_sub(1, Release);
    }
}
