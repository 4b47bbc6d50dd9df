//! An endpoint in its worker.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use weft_sys::*;

use super::scheduler::{Heartbeat, TaskKey};
use crate::endpoint::call::Call;
use crate::endpoint::probe::probe;
use crate::endpoint::srx::SharedRx;
use crate::endpoint::state::{EndpointId, EndpointState};
use crate::endpoint::transfer::Transfer;
use crate::error::{Result, ensure};
use crate::op::loan::Loans;
use crate::op::message::Filter;
use crate::provider::{Endpoint, EndpointOf, Provider};
use crate::sync::lock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    /// It is not enabled yet, and makes no progress.
    Disabled,
    Awake(TaskKey),
    Parked(TaskKey),
}

/// Two cache lines apart from all else, since processors fetch lines in pairs.
#[repr(align(128))]
pub(super) struct Slot<P: Provider> {
    pub(super) id: EndpointId,
    pub(super) endpoint: EndpointState<P>,
    pub(super) status: Status,
    heartbeat: Arc<Heartbeat>,
    /// Its shared receive context, which is of the same worker. So the mutex is never contended.
    srx: Option<Arc<Mutex<SharedRx<P>>>>,
    /// When it was first found unused.
    quiet_since: Option<Instant>,
}

impl<P: Provider> Slot<P> {
    /// Out of line, so that the copies which boxing makes are not on the stack beside the caller's.
    #[inline(never)]
    pub(super) fn new(
        id: EndpointId,
        endpoint: EndpointState<P>,
        heartbeat: Arc<Heartbeat>,
    ) -> Box<Self> {
        Box::new(Self {
            id,
            endpoint,
            status: Status::Disabled,
            heartbeat,
            srx: None,
            quiet_since: None,
        })
    }

    pub(super) fn set_status(&mut self, status: Status) {
        (self.status, self.quiet_since) = (status, None);
        self.endpoint.open_fast_paths(matches!(status, Status::Awake(_)));
    }

    /// Has its shared receive context use it, if it is now enabled to receive.
    pub(super) fn join_srx(&mut self) {
        if let Some(srx) = self.srx.as_ref().filter(|_| self.endpoint.receives()) {
            lock(srx).add_receiver(self.id, &mut self.endpoint);
        }
    }

    /// Polls the endpoint, and tells whether it had work.
    #[inline(always)]
    pub(super) fn progress(&mut self) -> bool {
        self.heartbeat.beat();
        let mut worked = self.endpoint.progress();
        if let Some(srx) = &self.srx {
            worked |= collect(srx, self.id, &mut self.endpoint);
        }
        if worked {
            self.endpoint.used = true;
        }
        worked
    }

    /// Whether it has sent anything or had work since the last call.
    pub(super) fn take_used(&mut self) -> bool {
        let used = std::mem::take(&mut self.endpoint.used);
        self.quiet_since = self.quiet_since.filter(|_| !used);
        used
    }

    pub(super) fn quiet_for(&mut self, now: Instant) -> Duration {
        self.take_used();
        now - *self.quiet_since.get_or_insert(now)
    }

    pub(super) fn bind_srx(&mut self, srx: &Arc<Mutex<SharedRx<P>>>) -> Result<()> {
        ensure!(self.srx.is_none(), INVAL, "the endpoint already has a shared receive context");
        self.endpoint.bindings.shared_multi_recvs = Some(lock(srx).multi_recvs.clone());
        self.srx = Some(srx.clone());
        Ok(())
    }

    #[inline(always)]
    pub(super) fn start(&mut self, transfer: Transfer) -> Result<()> {
        let transfer = match (transfer, &self.srx) {
            (Transfer::Recv { from, filter, op }, Some(srx)) => {
                let member = (self.id, &mut self.endpoint);
                let Some(op) = lock(srx).recv_at_member(member, (filter, from), op) else {
                    return Ok(());
                };
                Transfer::Recv { from, filter, op }
            }
            (transfer, _) => transfer,
        };
        transfer.start(&mut self.endpoint)
    }

    /// A peek makes progress first, since programs wait for a message by peeking alone.
    pub(super) fn probe(&mut self, call: Call<'_>, filter: Filter<'_>) -> Result<()> {
        if call.flags & FI_PEEK != 0 && self.endpoint.receives() {
            self.progress();
        }
        match &self.srx {
            Some(srx) => lock(srx).probe_at_member((self.id, &mut self.endpoint), call, filter),
            None => probe(&mut self.endpoint, call, filter),
        }
    }

    /// Takes it out of its shared receive context, whose receives outlive it and so must not end
    /// silently when it closes.
    pub(super) fn leave_srx(&mut self) {
        let Some(srx) = self.srx.take() else { return };
        lock(&srx).remove(self.id, &self.endpoint);
        if self.endpoint.bindings.rx.loans.count() > 0 {
            self.endpoint.close_side(FI_TRANSMIT);
            let (provider, mut done) = self.endpoint.split();
            provider.abort(&mut done);
        }
    }

    /// Drops all but the provider's endpoint, and the counts of what it holds.
    pub(super) fn into_provider(self) -> (EndpointOf<P>, [Loans; 2]) {
        let EndpointState { provider, bindings, .. } = self.endpoint;
        (provider, [bindings.tx.loans, bindings.rx.loans])
    }
}

#[inline(never)]
fn collect<P: Provider>(
    srx: &Mutex<SharedRx<P>>,
    id: EndpointId,
    endpoint: &mut EndpointState<P>,
) -> bool {
    lock(srx).collect(id, endpoint)
}
