//! The target's side: the windows that peers have.

use std::collections::BTreeSet;

use hashbrown::HashMap;
use zerocopy::IntoBytes;

use super::{Grant, Report, Step};
use crate::link::api::{Channel, Full, QueueId, Rdma, Violation};
use crate::proto::io::FrameIo;
use crate::proto::region::RegionCopy;
use crate::table::Key;
use crate::wire::Status;
use crate::{
    Access, Completions, Memory, RecvBuffer, Registration, RmaRequest, SendBuffer, Target, Window,
};

/// The connections that have a window of each region, so that its close costs by those alone.
#[derive(Default)]
pub(crate) struct Grantees(HashMap<Registration, BTreeSet<u64>>);

impl Grantees {
    pub(crate) fn remove(&mut self, region: Registration, connection: Key) {
        if let Some(keys) = self.0.get_mut(&region) {
            keys.remove(&connection.to_bits());
        }
    }

    /// Forgets a region, and returns its connections.
    pub(crate) fn take(&mut self, region: Registration) -> impl Iterator<Item = Key> + use<> {
        self.0.remove(&region).into_iter().flatten().map(Key::from_bits)
    }
}

/// One peer's windows.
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
        [key, queue]: [u64; 2],
        grantees: &mut Grantees,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Violation> {
        io.rx_credit.charge(0)?;
        self.told = io.counters.received;
        let granted = io.channel.rdma().and_then(|rdma| {
            let window = cq.memory().window(key)?;
            weft_limits::memory::grow(|| self.keys.try_reserve(1)).ok()?;
            let (grant, queue) = (expose(rdma, &window)?, rdma.accept(QueueId(queue))?);
            self.keys.insert(window.lease.registration, key);
            grantees.0.entry(window.lease.registration).or_default().insert(io.key.to_bits());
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

    pub(crate) fn regions(&self) -> impl Iterator<Item = Registration> {
        self.keys.keys().copied()
    }

    /// The peer is told unasked how many messages were handled: when it next needs to know, our
    /// program may be making no calls.
    pub(crate) fn owes_progress<C, S, R>(&self, io: &FrameIo<C, S, R>) -> bool {
        self.told != io.counters.received && !self.keys.is_empty()
    }

    pub(crate) fn write_progress<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
    ) -> Result<(), Full> {
        if self.owes_progress(io) {
            io.write(Step::Seen.header([io.counters.received, 0], 0), &[])?;
            self.told = io.counters.received;
        }
        Ok(())
    }

    /// The link has revoked the access. This spares the peer finding that out by a failed queue.
    pub(crate) fn revoke<C: Channel, S: SendBuffer, R: RecvBuffer>(
        &mut self,
        io: &mut FrameIo<C, S, R>,
        region: Registration,
        cq: &mut impl Completions<S, R>,
    ) {
        if let Some(key) = self.keys.remove(&region) {
            io.respond(Step::Revoke.header([key, 0], 0), &[], cq);
        }
    }
}

/// Tells the program of an access that the peer's device has made. If the region has closed
/// since, the access is denied, as one is that the target was serving then.
pub(super) fn on_report<C: Channel, S: SendBuffer, R: RecvBuffer>(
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
    let request = RmaRequest { source: io.sender.address, target: Target { key, offset }, data };
    let is_open =
        memory.window(key).is_some_and(|it| it.lease.registration.0.get() == report.region.get());
    io.acknowledge(match is_open {
        true => RegionCopy::new(request, access, len, memory).finish(memory),
        false => Status::Denied,
    });
    Ok(())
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
