//! A provider's endpoint, with what the program has bound to it and set on it. A scalable endpoint
//! has one of these for each index, whose two sides are that index's contexts.

use std::num::NonZeroU64;
use std::sync::Arc;

use hashbrown::HashMap;
use weft_sys::*;

use super::limits::Limits;
use crate::completion::bindings::{Bindings, Connection};
use crate::completion::completions::Completions;
use crate::completion::cq::CompletionQueue;
use crate::counter::events_of;
use crate::domain::av::cache::{AddressCache, Resolved};
use crate::domain::av::vector::AddressVector;
use crate::domain::mr::cache::RegionCache;
use crate::domain::mr::region::REMOTE;
use crate::domain::mr::table::Regions;
use crate::domain::subscriber::Subscriber;
use crate::error::{Errno, Result, ensure, ensure_flags, error};
use crate::hmem::table::DEVICE;
use crate::info::negotiate::{Attrs, MEMORY};
use crate::info::service::Service;
use crate::op::message::Envelope;
use crate::provider::{ClaimOf, Endpoint, EndpointOf, Provider};

/// Both sides of an endpoint.
pub(crate) const BOTH: u64 = FI_TRANSMIT | FI_RECV;

/// The default of `FI_OPT_MIN_MULTI_RECV`.
pub(super) const MIN_MULTI_RECV: usize = 64;

/// An endpoint's number, which is unique in its domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct EndpointId(pub(crate) u64);

/// Which fast paths are open. Each flag is all the state that its path checks.
#[derive(Default)]
pub(super) struct FastPaths {
    pub(super) send: Gate,
    /// The same, if it has an address vector, no counter for sends and no lowered limit.
    pub(super) inject: bool,
    pub(super) recv: Gate,
}

/// The descriptors below this number pass. One comparison thus shows both that a fast path is open,
/// and that a buffer is the host's.
#[derive(Clone, Copy, Default)]
pub(super) struct Gate(usize);

impl Gate {
    fn new(open: bool) -> Self {
        Self(if open { DEVICE } else { 0 })
    }

    #[inline(always)]
    pub(super) fn admits(self, desc: usize) -> bool {
        desc < self.0
    }

    #[inline(always)]
    pub(super) fn is_open(self) -> bool {
        self.admits(0)
    }
}

pub(crate) struct EndpointState<P: Provider> {
    pub(crate) provider: EndpointOf<P>,
    pub(crate) bindings: Bindings,
    pub(super) addresses: AddressCache,
    pub(super) fast: FastPaths,
    /// Set whenever it sends or makes progress. Its worker clears it, to find out if it is quiet.
    pub(crate) used: bool,
    pub(crate) caps: u64,
    /// The sides that are enabled. Those of a scalable endpoint are enabled one by one.
    enabled: u64,
    /// The sides of a scalable endpoint's index that the program has a context for.
    open_contexts: u64,
    pub(super) limits: Limits,
    service: Service,
    pub(crate) min_multi_recv: usize,
    /// The messages that `FI_CLAIM` has set aside, by context.
    pub(super) claims: HashMap<usize, (ClaimOf<P>, Envelope)>,
}

impl<P: Provider> EndpointState<P> {
    pub(crate) fn new(
        provider: EndpointOf<P>,
        caps: u64,
        regions: Arc<Regions>,
        subscriber: Arc<dyn Subscriber>,
    ) -> Self {
        Self {
            provider,
            bindings: Bindings::new(caps, RegionCache::new(regions, subscriber.clone())),
            addresses: AddressCache::new(subscriber),
            fast: FastPaths::default(),
            used: false,
            caps,
            enabled: 0,
            open_contexts: 0,
            limits: Limits::new(&P::CAPABILITIES, P::CAPABILITIES.max_msg_size),
            service: Service::default(),
            min_multi_recv: MIN_MULTI_RECV,
            claims: HashMap::new(),
        }
    }

    /// Gives these sides, which are not enabled, their negotiated attributes.
    pub(crate) fn configure(&mut self, sides: u64, Attrs { tx, rx, ep, .. }: &Attrs) {
        let directions = events_of(sides);
        self.caps = self.caps & !directions | (tx.caps | rx.caps) & directions;
        if sides == BOTH {
            self.limits = Limits::new(&P::CAPABILITIES, ep.max_msg_size);
        }
        if sides & FI_TRANSMIT != 0 {
            self.service = Service::of(tx);
        }
        if sides & FI_RECV != 0 {
            self.bindings.remote_access = rx.caps & REMOTE;
            self.bindings.remote_kinds = rx.caps & MEMORY;
        }
    }

    /// Borrows the provider's endpoint, and beside it the [`Completions`] to pass to it.
    #[inline(always)]
    pub(crate) fn split(&mut self) -> (&mut EndpointOf<P>, Completions<'_>) {
        (&mut self.provider, Completions { bindings: &mut self.bindings })
    }

    #[inline(always)]
    pub(crate) fn progress(&mut self) -> bool {
        let (provider, mut done) = self.split();
        provider.progress(&mut done)
    }

    /// The fast paths call the provider without telling the worker, so they are open only while
    /// the worker polls the endpoint anyway.
    pub(crate) fn open_fast_paths(&mut self, polled: bool) {
        let send = polled && self.enabled & self.caps & FI_SEND != 0;
        let plain = !self.bindings.counters.has(FI_SEND) && self.limits.injects_are_whole();
        let inject = send && self.bindings.av.is_some() && plain;
        let recv = polled && self.receives() && self.bindings.shared_multi_recvs.is_none();
        self.fast = FastPaths { send: Gate::new(send), inject, recv: Gate::new(recv) };
    }

    /// The peer that `name` stands for. On a connected endpoint, every name is the one peer.
    pub(super) fn resolve(&mut self, name: fi_addr_t) -> Result<Resolved> {
        match (&self.bindings.av, &self.bindings.connection) {
            (Some(av), _) => self.addresses.resolve(av, name),
            (_, &Some(Connection { peer: Some(address), ended: false })) => {
                Ok(Resolved { index: 0, address, context: 0, firewalled: false })
            }
            _ => Err(error!(NOTCONN, "the endpoint is not connected")),
        }
    }

    /// The same for the destination of a transfer that starts now.
    #[inline]
    pub(super) fn resolve_destination(&mut self, name: fi_addr_t) -> Result<Resolved> {
        let to @ Resolved { address, firewalled, .. } = self.resolve(name)?;
        let barred = firewalled && self.provider.must_connect(&address);
        ensure!(!barred, FIREWALLADDR, "{address} is behind a firewall, and has not connected");
        Ok(to)
    }

    /// Whether a receive for `from` takes only that peer's messages. Without the capability, the
    /// address is ignored.
    #[inline(always)]
    pub(super) fn is_directed(&self, from: fi_addr_t) -> bool {
        from != FI_ADDR_UNSPEC && self.caps & FI_DIRECTED_RECV != 0
    }

    /// The sender that a receive for `from` is directed at.
    pub(super) fn resolve_source(&mut self, from: fi_addr_t) -> Result<Option<Resolved>> {
        self.is_directed(from).then(|| self.resolve(from)).transpose()
    }

    /// Drops a removed address. Returns whether the provider knew it, and so had to be called.
    pub(crate) fn forget_address(&mut self, index: usize) -> bool {
        let known = self.addresses.forget(index);
        if known {
            self.provider.forget(index);
        }
        known
    }

    pub(crate) fn ensure_disabled(&self, sides: u64) -> Result<()> {
        ensure!(self.enabled & sides == 0, OPBADSTATE, "the endpoint is already enabled");
        Ok(())
    }

    /// Checks that `side` is enabled, and is `able` to do what `verb` says.
    pub(super) fn ensure_ready(&self, side: u64, able: bool, verb: &'static str) -> Result<()> {
        let enabled = self.enabled & side != 0;
        ensure!(enabled, OPBADSTATE, "the endpoint must be enabled before it can {verb}");
        ensure!(able, OPNOTSUPP, "the endpoint was not opened to {verb}");
        Ok(())
    }

    pub(crate) fn receives(&self) -> bool {
        self.enabled & self.caps & FI_RECV != 0 && self.bindings.rx.cq.is_some()
    }

    /// Whether it has an address vector, or is connected and so needs none.
    pub(crate) fn has_peers(&self) -> bool {
        self.bindings.av.is_some() || self.bindings.connection.is_some()
    }

    pub(crate) fn bind_av(&mut self, av: &Arc<AddressVector>) -> Result<()> {
        self.ensure_disabled(BOTH)?;
        ensure!(!self.has_peers(), INVAL, "the endpoint already has an address vector");
        self.bindings.av = Some(av.clone());
        Ok(())
    }

    /// Binds the queue that `cq` gives a reference to.
    pub(crate) fn bind_cq(&mut self, cq: impl Fn() -> CompletionQueue, flags: u64) -> Result<()> {
        ensure_flags(flags, BOTH | FI_SELECTIVE_COMPLETION)?;
        let directed = flags & BOTH != 0;
        ensure!(directed, BADFLAGS, "a completion queue is bound for FI_TRANSMIT, FI_RECV or both");
        let sides = [FI_TRANSMIT, FI_RECV].into_iter().filter(|side| flags & side != 0);
        let taken = sides.clone().any(|side| self.bindings.side(side).cq.is_some());
        if taken {
            self.ensure_disabled(flags)?;
            return Err(error!(INVAL, "the endpoint already has a queue for that direction"));
        }
        for side in sides {
            let side = self.bindings.side(side);
            side.cq = Some(cq());
            side.completion_flag =
                if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
        }
        Ok(())
    }

    pub(crate) fn enable(&mut self, sides: u64) -> Result<()> {
        let Bindings { tx, rx, .. } = &self.bindings;
        let transmits = sides & FI_TRANSMIT != 0 && self.caps & (FI_SEND | FI_READ | FI_WRITE) != 0;
        let ready = !transmits || tx.cq.is_some();
        ensure!(ready, NOCQ, "no completion queue is bound for FI_TRANSMIT");
        // Open MPI enables a receive context without one, to be the target of RMA alone.
        let receives = sides == BOTH && self.caps & FI_RECV != 0;
        ensure!(!receives || rx.cq.is_some(), NOCQ, "no completion queue is bound for FI_RECV");
        ensure!(self.has_peers(), NOAV, "no address vector is bound");
        if sides & !self.enabled & FI_TRANSMIT != 0 {
            self.provider.set_service(self.service);
        }
        self.enabled |= sides;
        Ok(())
    }

    /// Enables a passive endpoint, which has no bindings to check.
    pub(crate) fn listen(&mut self) {
        self.enabled = BOTH;
    }

    /// Gives the program one side as a context of a scalable endpoint, unless it has it already.
    pub(crate) fn open_context(&mut self, side: u64) -> bool {
        let free = self.open_contexts & side == 0;
        self.open_contexts |= side;
        free
    }

    /// Has the provider keep its device from a region. Only then may that region's close skip us.
    pub(crate) fn end_lease(&mut self, id: NonZeroU64) {
        let (provider, mut done) = self.split();
        provider.forget_region(id, &mut done);
        self.bindings.regions.end_lease(id);
    }

    /// The same for all, when it stops serving peers.
    pub(crate) fn end_leases(&mut self) {
        self.bindings.regions.leased().into_iter().for_each(|id| self.end_lease(id));
    }

    /// Closes one side. The other goes on with the provider's endpoint, so this side's operations
    /// cannot be dropped with that: they are ended here, with no queue or counter to report to.
    pub(crate) fn close_side(&mut self, side: u64) {
        (self.enabled, self.open_contexts) = (self.enabled & !side, self.open_contexts & !side);
        self.open_fast_paths(self.fast.send.is_open() || self.fast.recv.is_open());
        self.bindings.side(side).cq = None;
        self.bindings.counters.unbind(events_of(side));
        if side == FI_RECV {
            self.bindings.remote_access = 0;
            self.end_leases();
        }
        let Self { provider, bindings, claims, .. } = self;
        let done = &mut Completions { bindings };
        if side == FI_RECV {
            claims.drain().for_each(|(_, (claim, _))| provider.discard(claim, done));
            while let Some(op) = provider.cancel(|_| true) {
                done.recv_failed(op, Errno::CANCELED.into());
            }
        }
        if done.bindings.side(side).loans.count() > 0 {
            provider.progress(done);
        }
        if done.bindings.side(side).loans.count() > 0 {
            provider.abort(done);
        }
    }

    /// The value of an option, as a size.
    pub(crate) fn size_option(&self, name: i32) -> Option<usize> {
        match name {
            FI_OPT_MIN_MULTI_RECV => Some(self.min_multi_recv),
            FI_OPT_CM_DATA_SIZE => Some(P::CAPABILITIES.cm_data_size),
            FI_OPT_TX_SIZE | FI_OPT_RX_SIZE => Some(P::CAPABILITIES.queue_size),
            FI_OPT_FI_HMEM_P2P => self.bindings.hmem.as_ref().map(|hmem| hmem.p2p as usize),
            FI_OPT_CUDA_API_PERMITTED => self.bindings.hmem.as_ref().map(|_| 1),
            _ => self.limits.get(name),
        }
    }

    /// Sets such an option.
    pub(crate) fn set_size_option(&mut self, name: i32, value: usize) -> Result<()> {
        if let Some(set) = self.limits.set(name, value) {
            self.open_fast_paths(self.fast.send.is_open() || self.fast.recv.is_open());
            return set;
        }
        match (name, &mut self.bindings.hmem) {
            (FI_OPT_FI_HMEM_P2P, Some(hmem)) => return hmem.set_p2p(value as i32),
            (FI_OPT_CUDA_API_PERMITTED, _) => {
                ensure!(value != 0, OPNOTSUPP, "only CUDA's own calls can copy its memory");
                return Ok(());
            }
            _ => {}
        }
        ensure!(name != FI_OPT_CM_DATA_SIZE, OPNOTSUPP, "FI_OPT_CM_DATA_SIZE is read only");
        if name == FI_OPT_MIN_MULTI_RECV {
            self.min_multi_recv = value;
        }
        // A queue has at least the size that is asked for.
        let limit = self.size_option(name).unwrap_or(0);
        ensure!(value <= limit, INVAL, "option {name} is {value}, but can be at most {limit}");
        Ok(())
    }
}
