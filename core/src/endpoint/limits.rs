//! The longest transfer and the longest inject of each kind, which a program may lower by `fi_setopt`.

use weft_sys::*;

use crate::error::{Result, ensure};
use crate::info::capabilities::Capabilities;

/// The options, in the order of their numbers.
const OPTIONS: [&str; 8] = [
    "FI_OPT_MAX_MSG_SIZE",
    "FI_OPT_MAX_TAGGED_SIZE",
    "FI_OPT_MAX_RMA_SIZE",
    "FI_OPT_MAX_ATOMIC_SIZE",
    "FI_OPT_INJECT_MSG_SIZE",
    "FI_OPT_INJECT_TAGGED_SIZE",
    "FI_OPT_INJECT_RMA_SIZE",
    "FI_OPT_INJECT_ATOMIC_SIZE",
];

/// A kind of transfer, as the place of its first option.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Msg,
    Tagged,
    Rma,
    Atomic,
}

/// How far an inject's option is behind that.
const INJECT: usize = 4;

impl Kind {
    #[inline(always)]
    pub(super) fn of_message(tagged: bool) -> Self {
        if tagged { Self::Tagged } else { Self::Msg }
    }
}

pub(super) struct Limits {
    values: [usize; 8],
    ceilings: [usize; 8],
}

impl Limits {
    pub(super) fn new(provider: &Capabilities, max_msg_size: usize) -> Self {
        let mut values = [provider.inject_size; 8];
        values[..INJECT].fill(max_msg_size);
        values[Kind::Atomic as usize] = provider.max_atomic_size;
        Self { values, ceilings: values }
    }

    fn place(option: i32) -> Option<usize> {
        usize::try_from(option.checked_sub(FI_OPT_MAX_MSG_SIZE)?)
            .ok()
            .filter(|&n| n < OPTIONS.len())
    }

    pub(super) fn get(&self, option: i32) -> Option<usize> {
        Self::place(option).map(|n| self.values[n])
    }

    /// Gives `None` if `option` is none of these.
    pub(super) fn set(&mut self, option: i32, value: usize) -> Option<Result<()>> {
        Self::place(option).map(|n| {
            let (name, ceiling) = (OPTIONS[n], self.ceilings[n]);
            ensure!(value <= ceiling, INVAL, "{name} is {value}, but can be at most {ceiling}");
            self.values[n] = value;
            Ok(())
        })
    }

    #[inline(always)]
    pub(super) fn longest(&self, kind: Kind) -> usize {
        self.values[kind as usize]
    }

    #[inline(always)]
    pub(super) fn longest_inject(&self, kind: Kind) -> usize {
        self.values[INJECT + kind as usize]
    }

    /// Whether messages may be injected up to the provider's own limit.
    pub(super) fn injects_are_whole(&self) -> bool {
        self.values[INJECT..][..2] == self.ceilings[INJECT..][..2]
    }

    #[inline(always)]
    pub(super) fn ensure_fits(&self, kind: Kind, len: usize) -> Result<()> {
        let limit = self.longest(kind);
        ensure!(len <= limit, MSGSIZE, "a transfer of {len} bytes exceeds max_msg_size, {limit}");
        Ok(())
    }

    #[inline(always)]
    pub(super) fn ensure_injectable(&self, kind: Kind, len: usize) -> Result<()> {
        ensure_injectable(len, self.longest_inject(kind))
    }
}

#[inline(always)]
pub(crate) fn ensure_injectable(len: usize, limit: usize) -> Result<()> {
    ensure!(len <= limit, MSGSIZE, "an inject of {len} bytes exceeds inject_size, {limit}");
    Ok(())
}
