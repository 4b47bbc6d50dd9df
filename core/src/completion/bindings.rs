//! What an endpoint is bound to, and all else that completing its operations takes.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use weft_sys::*;

use super::cq::{CompletionQueue, Entry, Failure};
use super::eq::EventQueue;
use super::joins::Joins;
use super::multi_recv::MultiRecvs;
use crate::counter::Counters;
use crate::domain::av::vector::AddressVector;
use crate::domain::mr::cache::RegionCache;
use crate::domain::mr::region::REMOTE;
use crate::error::Result;
use crate::hmem::bounce::Bounce;
use crate::hmem::table::Hmem;
use crate::op::buffers::Pool;
use crate::op::loan::Loans;

#[derive(Debug)]
pub(crate) struct Bindings {
    pub(crate) tx: Side,
    pub(crate) rx: Side,
    pub(crate) counters: Counters,
    pub(crate) av: Option<Arc<AddressVector>>,
    /// What a connected endpoint has in place of an address vector.
    pub(crate) connection: Option<Connection>,
    /// The event queue, and the address of the C object that its events name.
    pub(crate) eq: Option<(Arc<EventQueue>, usize)>,
    /// `FI_SOURCE` and `FI_SOURCE_ERR`, if the program asked for them.
    pub(super) source_caps: u64,
    /// `FI_REMOTE_READ` and `FI_REMOTE_WRITE`, if peers may do that.
    pub(crate) remote_access: u64,
    /// `FI_RMA` and `FI_ATOMIC`, if peers may do it in that way.
    pub(crate) remote_kinds: u64,
    pub(crate) regions: RegionCache,
    /// Set if the domain has `FI_HMEM`.
    pub(crate) hmem: Option<Hmem>,
    pub(super) bounce: Bounce,
    pub(crate) multi_recvs: MultiRecvs,
    pub(crate) joins: Joins,
    /// Those of its shared receive context, whose pieces end at any of the endpoints.
    pub(crate) shared_multi_recvs: Option<Arc<Mutex<MultiRecvs>>>,
    pub(crate) pool: Pool,
}

/// The transmit or the receive side of an endpoint.
#[derive(Debug)]
pub(crate) struct Side {
    pub(crate) cq: Option<CompletionQueue>,
    /// `FI_COMPLETION`, or 0 if completions are selective. It is added to every operation's flags.
    pub(crate) completion_flag: u64,
    pub(crate) loans: Loans,
}

/// The one peer of a connected endpoint, which every `fi_addr_t` names.
#[derive(Debug, Default)]
pub(crate) struct Connection {
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) ended: bool,
}

impl Bindings {
    pub(crate) fn new(caps: u64, regions: RegionCache) -> Self {
        let unbound = || Side { cq: None, completion_flag: FI_COMPLETION, loans: Loans::new() };
        Self {
            tx: unbound(),
            rx: unbound(),
            counters: Counters::default(),
            av: None,
            connection: None,
            eq: None,
            source_caps: caps & (FI_SOURCE | FI_SOURCE_ERR),
            remote_access: caps & REMOTE,
            remote_kinds: caps & (FI_RMA | FI_ATOMIC),
            hmem: regions.hmem(),
            bounce: Bounce::default(),
            regions,
            multi_recvs: MultiRecvs::default(),
            joins: Joins::default(),
            shared_multi_recvs: None,
            pool: Pool::default(),
        }
    }

    /// The side that an operation with `flags` belongs to.
    #[inline(always)]
    pub(crate) fn side(&mut self, flags: u64) -> &mut Side {
        if flags & FI_RECV != 0 { &mut self.rx } else { &mut self.tx }
    }
}

/// A side that has closed has no queue, and its last operations end unreported.
impl Side {
    /// Makes room for the entry of one more operation.
    #[inline(always)]
    pub(super) fn reserve(&self) -> Result<()> {
        if let Some(cq) = &self.cq {
            cq.reserve(self.loans.count())?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn push(&self, entry: Entry) {
        if let Some(cq) = &self.cq {
            cq.push(entry);
        }
    }

    pub(super) fn fail(&self, failure: Failure) {
        if let Some(cq) = &self.cq {
            cq.fail(failure);
        }
    }
}
