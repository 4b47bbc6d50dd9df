//! The QPs for one-sided access to and from one peer.
//!
//! Each direction gets its QP when it is first needed. It takes the path of the channel's own QP,
//! and carries no sends, so it has no receives and no credit.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use tracing::warn;

use super::{Transfers, Use};
use crate::link::api::{BufferAttr, Local, Outcome, QueueId, Rdma, RemoteBuffer, Unavailable};
use crate::link::verbs::VerbsError;
use crate::link::verbs::device_context::SharedDeviceContext;
use crate::link::verbs::ibv::{Failure, Path, Port, QueuePair, WorkCompletion};
use crate::table::Key;
use crate::{Access, Lease, Window};

/// The work requests that the QP for our accesses takes.
const DEPTH: usize = 32;

/// A stale key is refused once, and then asked for anew. A device that refuses this many in a row
/// does not serve windows.
const MAX_FAILURES: u8 = 8;

/// QP numbers and packet sequence numbers have 24 bits.
const NUMBER: u32 = (1 << 24) - 1;

/// One end of a queue.
struct End {
    qp: QueuePair,
    /// Random, so that late packets for an earlier QP of this number are dropped.
    psn: u32,
    peer: Option<QueueId>,
}

impl End {
    fn id(&self) -> QueueId {
        QueueId(u64::from(self.psn) << 32 | u64::from(self.qp.qp_num))
    }

    fn connect(&mut self, (port, path): &(Port, Path), peer: QueueId) -> Result<(), VerbsError> {
        let (qp_num, receive_psn) = (peer.0 as u32 & NUMBER, (peer.0 >> 32) as u32 & NUMBER);
        self.qp.connect(port, &Path { qp_num, send_psn: self.psn, receive_psn, ..*path })?;
        self.peer = Some(peer);
        Ok(())
    }
}

/// The QP for our accesses.
struct Outgoing {
    /// Declared first, so that the QP is destroyed before the registrations are.
    end: End,
    transfers: Transfers,
    /// The number of transfers whose outcome has been given.
    ended: u64,
    /// That of the oldest unfinished transfer, if the QP has failed.
    failure: Option<Outcome>,
}

pub(crate) struct OneSided {
    outgoing: Option<Outgoing>,
    incoming: Option<End>,
    /// That of the channel's own QP, if it allows RDMA.
    route: Option<(Port, Path)>,
    /// Whether that is known to work.
    allowed: bool,
    /// Whether our accesses have failed for a cause that would recur.
    given_up: bool,
    /// The QPs that have failed since an access was last done.
    failures: u8,
    /// Empty between calls, and kept for its allocation.
    completions: VecDeque<WorkCompletion>,
    context: SharedDeviceContext,
    key: Key,
}

impl OneSided {
    pub(crate) fn new(context: &SharedDeviceContext, key: Key) -> Self {
        Self {
            outgoing: None,
            incoming: None,
            route: None,
            allowed: false,
            given_up: false,
            failures: 0,
            completions: VecDeque::new(),
            context: context.clone(),
            key,
        }
    }

    pub(crate) fn set_path(&mut self, port: &Port, path: &Path) {
        self.route = (path.reads > 0).then(|| (port.clone(), *path));
    }

    /// Call this once the channel's own QP has shown that the path works.
    pub(crate) fn allow(&mut self) {
        self.allowed = true;
    }

    /// Asks to be woken by the next completion. Returns false if there were new ones already.
    pub(crate) fn park(&mut self) -> bool {
        let Some(outgoing) = &self.outgoing else { return true };
        let quiet = self.context.lock().park(outgoing.end.qp.qp_num, true);
        if !quiet {
            self.process_completions();
        }
        quiet
    }

    pub(crate) fn unpark(&mut self) {
        if let Some(outgoing) = &self.outgoing {
            self.context.lock().park(outgoing.end.qp.qp_num, false);
        }
    }

    fn create(&self, depth: usize) -> Result<End, VerbsError> {
        let qp = self.context.lock().create_one_sided_qp(self.key, depth)?;
        let psn = RandomState::new().hash_one(qp.qp_num) as u32 & NUMBER;
        Ok(End { qp, psn, peer: None })
    }

    fn destroy(&self, end: End) {
        self.context.lock().destroy_qp(end.qp);
    }

    fn close_outgoing(&mut self) {
        if let Some(Outgoing { end, transfers, .. }) = self.outgoing.take() {
            self.destroy(end);
            drop(transfers);
        }
    }

    fn close_incoming(&mut self) {
        if let Some(end) = self.incoming.take() {
            self.destroy(end);
        }
    }

    fn give_up(&mut self, why: &VerbsError) {
        warn!("copying long accesses to a peer that one-sided RDMA does not reach: {why}");
        self.given_up = true;
    }

    fn process_completions(&mut self) {
        let Some(outgoing) = &mut self.outgoing else { return };
        let (qp, mut context) = (&mut outgoing.end.qp, self.context.lock());
        context.collect(qp.qp_num, &mut self.completions);
        let mut fault = None;
        // Those behind a failure were only flushed.
        for completion in self.completions.drain(..) {
            match completion {
                _ if outgoing.failure.is_some() => {}
                WorkCompletion::Sent(finished) => {
                    qp.retire(finished, &mut context.send_buffers);
                    outgoing.transfers.complete(qp.finished());
                }
                WorkCompletion::Failed(_, Failure { cause, is_denied: false }) => {
                    (outgoing.failure, fault) = (Some(Outcome::Failed), Some(cause));
                }
                _ if outgoing.transfers.has_begun => outgoing.failure = Some(Outcome::CutShort),
                _ => outgoing.failure = Some(Outcome::Failed),
            }
        }
        drop(context);
        fault.inspect(|&cause| self.give_up(&VerbsError::NoPath(cause)));
        self.post();
    }

    fn post(&mut self) {
        if let Some(outgoing) = self.outgoing.as_mut().filter(|it| it.failure.is_none())
            && let Err(why) = outgoing.transfers.post(&mut outgoing.end.qp, DEPTH, 0)
        {
            outgoing.failure = Some(Outcome::Failed);
            self.give_up(&why);
        }
    }
}

impl Rdma for OneSided {
    fn adopt(&mut self, region: Lease) {
        self.context.lock().registrations.adopt(region);
    }

    fn suits(&mut self, local: Local<'_>, attr: BufferAttr) -> bool {
        !self.given_up && self.context.lock().registrations.suits(local, attr)
    }

    fn open(&mut self) -> Result<QueueId, Unavailable> {
        if !self.allowed {
            return Err(Unavailable::ForNow);
        }
        let max_message = self.route.as_ref().ok_or(Unavailable::ForGood)?.0.max_message;
        if self.outgoing.is_none() && !self.given_up {
            match self.create(DEPTH) {
                Ok(end) => {
                    let mut transfers = Transfers::default();
                    transfers.allow(max_message);
                    self.outgoing = Some(Outgoing { end, transfers, ended: 0, failure: None });
                }
                Err(why) => self.give_up(&why),
            }
        }
        self.outgoing.as_ref().map(|it| it.end.id()).ok_or(Unavailable::ForGood)
    }

    fn accept(&mut self, peer: QueueId) -> Option<QueueId> {
        if self.incoming.as_ref().is_none_or(|end| end.peer != Some(peer)) {
            self.close_incoming();
            let route = self.route.as_ref()?;
            let end = self.create(1).map(|end| self.incoming.insert(end));
            if let Err(why) = end.and_then(|end| end.connect(route, peer)) {
                warn!("serving a peer's long accesses by copying: {why}");
                self.close_incoming();
            }
        }
        self.incoming.as_ref().map(End::id)
    }

    fn connect(&mut self, peer: QueueId) -> bool {
        let (Some(Outgoing { end, .. }), Some(route)) = (&mut self.outgoing, &self.route) else {
            return false;
        };
        if end.peer.is_none()
            && let Err(why) = end.connect(route, peer)
        {
            self.give_up(&why);
            self.close_outgoing();
        }
        self.outgoing.is_some()
    }

    fn expose(&mut self, window: &Window) -> Option<RemoteBuffer> {
        self.context.lock().registrations.expose(window)
    }

    fn start(&mut self, local: Local<'_>, attr: BufferAttr, remote: RemoteBuffer) -> bool {
        let access = if matches!(local, Local::From(_)) { Access::Write } else { Access::Read };
        let local = self.context.lock().registrations.register(local, attr, Use::Ours);
        let Some((local, outgoing)) = local.zip(self.outgoing.as_mut()) else { return false };
        outgoing.transfers.start(access, local, remote);
        self.post();
        true
    }

    fn poll(&mut self) -> Option<Outcome> {
        if self.outgoing.as_ref().is_some_and(|it| it.ended == it.transfers.completed) {
            self.process_completions();
        }
        let outgoing = self.outgoing.as_mut()?;
        if outgoing.ended < outgoing.transfers.completed {
            (outgoing.ended, self.failures) = (outgoing.ended + 1, 0);
            return Some(Outcome::Done);
        }
        let failure = outgoing.failure?;
        self.close_outgoing();
        self.failures = self.failures.saturating_add(1);
        if self.failures == MAX_FAILURES {
            self.give_up(&VerbsError::NoPath("it refuses every key"));
        }
        Some(failure)
    }

    fn close(&mut self) {
        self.route = None;
        self.close_outgoing();
        self.close_incoming();
    }
}
