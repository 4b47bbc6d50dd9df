//! The target's side: the windows that one peer has.

use std::num::NonZeroU64;

use hashbrown::HashMap;
use zerocopy::IntoBytes;

use super::{Grant, Report, Step};
use crate::link::api::{Channel, QueueId, Rdma, Violation};
use crate::proto::io::FrameIo;
use crate::proto::region::RegionCopy;
use crate::wire::Status;
use crate::{
    Access, Completions, Memory, RecvBuffer, Registration, RmaRequest, SendBuffer, Target, Window,
};

#[derive(Default)]
pub(crate) struct Grants {
    keys: HashMap<Registration, u64>,
    /// The number of its messages that the peer knows us to have handled.
    told: u64,
}

impl Grants {
    pub(super) fn on_ask<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        key: u64,
        queue: u64,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        io.rx_credit.charge(0)?;
        self.told = io.counters.received;
        let granted = io.channel.rdma().and_then(|rdma| {
            let window = cq.memory().window(key)?;
            weft_limits::memory::grow(|| self.keys.try_reserve(1)).ok()?;
            let (grant, queue) = (expose(rdma, &window)?, rdma.accept(QueueId(queue))?);
            self.keys.insert(window.lease.registration, key);
            Some((grant, queue))
        });
        match granted {
            Some((grant, QueueId(queue))) => {
                io.respond(Step::Grant.header([queue, 0], size_of::<Grant>()), grant.as_bytes(), cq)
            }
            None => io.respond(Step::Refuse.header([0; 2], 0), &[], cq),
        }
        Ok(())
    }

    /// Tells the program of an access that the peer's device has made. If the region has closed
    /// since, the access is denied, as one is that the target was serving then.
    pub(super) fn on_report<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &self,
        io: &mut FrameIo<C, S, R>,
        step: Step,
        [key, offset]: [u64; 2],
        report: Report,
        memory: &mut dyn Memory,
    ) -> Result<(), Violation> {
        io.rx_credit.charge(0)?;
        let len = isize::try_from(report.len.get());
        let len = len.map_err(|_| Violation("it reported an impossible length"))?.unsigned_abs();
        let access = if step == Step::Read { Access::Read } else { Access::Write };
        let data = (step == Step::WrittenWithData).then_some(report.data.get());
        let request =
            RmaRequest { source: io.sender.address, target: Target { key, offset }, data };
        let region = NonZeroU64::new(report.region.get()).map(Registration);
        io.acknowledge(match region.and_then(|region| self.keys.get(&region)) == Some(&key) {
            true => RegionCopy::new(request, access, len, memory).finish(memory),
            false => Status::Denied,
        });
        Ok(())
    }

    /// Says unasked how many messages were handled: when the peer next needs to know, our program
    /// may be making no calls.
    #[inline(never)]
    pub(crate) fn tell_progress<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        cq: &mut impl Completions<S, R>,
    ) {
        if self.told != io.counters.received && !self.keys.is_empty() {
            self.told = io.counters.received;
            io.respond(Step::Seen.header([self.told, 0], 0), &[], cq);
        }
    }

    /// The link has revoked the access. This spares the peer finding that out by a failed queue.
    pub(crate) fn revoke<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        region: Registration,
        cq: &mut impl Completions<S, R>,
    ) -> bool {
        let Some(key) = self.keys.remove(&region) else { return false };
        io.respond(Step::Revoke.header([key, 0], 0), &[], cq);
        true
    }
}

fn expose(rdma: &mut dyn Rdma, window: &Window) -> Option<Grant> {
    let remote = rdma.expose(window)?;
    Some(Grant {
        region: window.lease.registration.0.get().into(),
        origin: window.origin.into(),
        len: (window.lease.cells().len() as u64).into(),
        address: remote.address.into(),
        rkey: remote.rkey.into(),
        read: window.read as u8,
        write: window.write as u8,
    })
}
