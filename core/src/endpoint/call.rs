//! The arguments that all transfers have, and the checks that several kinds share.

use weft_sys::*;

use crate::error::{Result, ensure};
use crate::op::iov::UserIov;
use crate::provider::Provider;

/// The flags that name a completion level.
pub(super) const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) buffers: UserIov<'a>,
    pub(crate) peer: fi_addr_t,
    pub(crate) context: usize,
    /// Its flags, or the endpoint's defaults for a call that takes none.
    pub(crate) flags: u64,
}

/// When a transfer is to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum When {
    Now,
    /// It has `FI_TRIGGER`.
    Triggered,
    /// It is in the domain's deferred work queue, where only its own flags ask for a completion.
    Deferred,
}

impl Call<'_> {
    /// `FI_COMPLETION` if its success is to be reported, on a side with that `completion_flag`.
    #[inline(always)]
    pub(super) fn completion(&self, completion_flag: u64, when: When) -> u64 {
        (self.flags | if when == When::Deferred { 0 } else { completion_flag }) & FI_COMPLETION
    }
}

#[inline(always)]
pub(super) const fn message_kind(tagged: bool) -> u64 {
    if tagged { FI_TAGGED } else { FI_MSG }
}

#[inline(always)]
pub(super) fn ensure_cq_data<P: Provider>(data: Option<u64>) -> Result<()> {
    let carried = data.is_none() || P::CAPABILITIES.cq_data_size > 0;
    ensure!(carried, OPNOTSUPP, "the provider carries no remote CQ data");
    Ok(())
}
