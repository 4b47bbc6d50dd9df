//! The accounts of multi-receive buffers. A buffer goes back to the program when all of it has ended.

use slab::Slab;

use crate::cq::Failure;
use crate::error::ensure;
use crate::op::Pool;
use crate::{RecvOp, Result};

/// Where a buffer was posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    Port(usize),
    Shared(usize),
}

#[derive(Debug)]
pub(crate) struct Account {
    owner: Owner,
    /// The pieces that have ended.
    ended: u64,
    /// The pieces that were cut, which is known once the rest of the buffer has ended.
    carved: Option<u64>,
    /// The cancellation or failure of the rest. It is reported last, as a program frees the buffer then.
    pub(crate) withdrawn: Option<Failure>,
}

/// The accounts of a domain, by the key that each part of a buffer carries.
#[derive(Debug, Default)]
pub(crate) struct Ledger(Slab<Account>);

impl Ledger {
    /// Makes `op` a multi-receive buffer, which stays posted while it has `min_room` bytes left.
    pub(crate) fn open(
        &mut self,
        op: &mut RecvOp,
        owner: Owner,
        min_room: usize,
        pool: &mut Pool,
    ) -> Result<()> {
        ensure!(op.buffers.is_contiguous(), INVAL, "a multi-receive buffer must be contiguous");
        let key = self.0.insert(Account { owner, ended: 0, carved: None, withdrawn: None });
        op.make_multi(key as u32, min_room, pool);
        Ok(())
    }

    pub(crate) fn is_shared(&self, part: &RecvOp) -> bool {
        matches!(self.0[part.account as usize].owner, Owner::Shared(_))
    }

    /// Keeps the failure of the rest of a buffer until its pieces have ended.
    pub(crate) fn withdraw(&mut self, rest: &RecvOp, failure: Failure) {
        self.0[rest.account as usize].withdrawn = Some(failure);
    }

    /// Counts the end of a part, and closes the account if that was the last.
    pub(crate) fn end(&mut self, part: &RecvOp) -> Option<Account> {
        let account = &mut self.0[part.account as usize];
        match part.carved() {
            None => account.ended += 1,
            carved => account.carved = carved,
        }
        (account.carved == Some(account.ended)).then(|| self.0.remove(part.account as usize))
    }

    /// Drops the account of a buffer that the provider refused.
    pub(crate) fn refused(&mut self, account: u32) {
        self.0.try_remove(account as usize);
    }

    /// Drops the accounts of an owner that closes.
    pub(crate) fn close(&mut self, owner: Owner) {
        self.0.retain(|_, account| account.owner != owner);
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
