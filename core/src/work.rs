//! Work that may have to wait: transfers behind a fence or a trigger, and deferred changes of counters.

use std::collections::BTreeMap;

use weft_sys::*;

use crate::completions::Sinks;
use crate::counter::WeakCounter;
use crate::op::Buffers;
use crate::port::Port;
use crate::state::State;
use crate::transfer::{Call, source};
use crate::{
    Completions, Endpoint, Errno, Error, Filter, Header, Level, Provider, RecvOp, Result, Rma,
    SendOp, Target,
};

/// When work is to start.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trigger {
    pub(crate) counter: usize,
    pub(crate) threshold: u64,
    pub(crate) deferred: Option<Deferred>,
}

/// A request of the domain's work queue. Errors count towards its threshold too.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deferred {
    /// Its address, by which it is cancelled.
    pub(crate) request: usize,
    /// Its completion counter.
    pub(crate) counter: Option<WeakCounter>,
}

/// An operation whose arguments have been checked.
#[derive(Debug)]
pub(crate) enum Transfer {
    Send { header: Header, level: Level, op: SendOp },
    Recv { filter: Filter<'static>, op: RecvOp },
    Rma { target: Target, rma: Rma, inject: bool },
}

impl Transfer {
    /// The flags of the part that ends last, and its buffers.
    fn last(&mut self, add: u64) -> (u64, &mut Buffers) {
        match self {
            Self::Send { op, .. }
            | Self::Rma {
                rma: Rma::Write { op, .. } | Rma::Atomic { operands: op, result: None, .. },
                ..
            } => {
                op.flags |= add;
                (op.flags, &mut op.buffers)
            }
            Self::Recv { op, .. }
            | Self::Rma { rma: Rma::Read { op } | Rma::Atomic { result: Some(op), .. }, .. } => {
                op.flags |= add as u32;
                (op.flags.into(), &mut op.buffers)
            }
        }
    }
}

#[derive(Debug)]
struct Work {
    /// What it is cancelled by: the address of its request, or else its context.
    name: usize,
    job: Job,
}

#[derive(Debug)]
enum Job {
    Transfer { port: usize, context: usize, peer: fi_addr_t, fence: bool, transfer: Transfer },
    Count { counter: WeakCounter, value: u64, add: bool },
}

/// The work that waits, by counter and by whether errors count, in the order in which it starts.
#[derive(Debug, Default)]
pub(crate) struct Agenda {
    queues: BTreeMap<(usize, bool), BTreeMap<(u64, u64), Work>>,
    submitted: u64,
}

impl Agenda {
    fn push(&mut self, trigger: Trigger, work: Work) {
        self.submitted += 1;
        let queue = self.queues.entry((trigger.counter, trigger.deferred.is_some())).or_default();
        queue.insert((trigger.threshold, self.submitted), work);
    }

    fn pop_due(&mut self, sinks: &Sinks) -> Option<Work> {
        self.queues.iter_mut().find_map(|(&(counter, with_errors), queue)| {
            let counter = sinks.counters[counter];
            let count =
                counter.successes.wrapping_add(if with_errors { counter.errors } else { 0 });
            queue.first_entry().filter(|first| first.key().0 <= count).map(|first| first.remove())
        })
    }

    /// Removes what `wanted` picks, given its counter and whether it is of the domain's work queue.
    fn take(&mut self, mut wanted: impl FnMut(usize, bool, &Work) -> bool) -> Vec<Work> {
        let mut taken = Vec::new();
        self.queues.retain(|&(counter, deferred), queue| {
            let keys: Vec<_> =
                queue.iter().filter(|it| wanted(counter, deferred, it.1)).map(|it| *it.0).collect();
            taken.extend(keys.iter().filter_map(|key| queue.remove(key)));
            !queue.is_empty()
        });
        taken
    }

    /// Drops the work of an endpoint that closes, in these directions.
    pub(crate) fn drop_transfers(&mut self, key: usize, sides: u64) {
        self.take(|_, _, work| match &work.job {
            Job::Transfer { port, transfer: Transfer::Recv { .. }, .. } => {
                *port == key && sides & FI_RECV != 0
            }
            Job::Transfer { port, .. } => *port == key && sides & FI_TRANSMIT != 0,
            Job::Count { .. } => false,
        });
    }

    /// `FI_CANCEL_WORK` with a request, and `FI_FLUSH_WORK` without. Tells whether there was any.
    pub(crate) fn withdraw(&mut self, counter: Option<usize>, request: Option<usize>) -> bool {
        let wanted = |key, deferred, work: &Work| {
            deferred
                && counter.is_none_or(|it| it == key)
                && request.is_none_or(|it| it == work.name)
        };
        !self.take(wanted).is_empty()
    }
}

impl<P: Provider> State<P> {
    /// Starts a transfer, or puts it on the agenda.
    #[inline(always)]
    pub(crate) fn submit(
        &mut self,
        port: usize,
        call: Call<'_>,
        mut transfer: Transfer,
        trigger: Option<Trigger>,
    ) -> Result<()> {
        let (peer, fence) = (call.peer, call.flags & FI_FENCE != 0);
        let Some(trigger) = trigger else { return self.start(port, peer, fence, transfer) };
        let owner = &mut self.ports[port];
        match transfer {
            Transfer::Recv { .. } => drop(source(owner, &self.avs, peer)?),
            _ => drop(self.avs[owner.outlet.av].peer(peer)?),
        }
        if let Some(Deferred { counter, .. }) = trigger.deferred {
            transfer.last(FI_TRIGGER).1.count_in(counter, &mut owner.outlet.pool);
        }
        let context = call.context;
        self.schedule(trigger, context, Job::Transfer { port, context, peer, fence, transfer });
        Ok(())
    }

    /// `FI_OP_CNTR_SET` and `FI_OP_CNTR_ADD`.
    pub(crate) fn count_later(
        &mut self,
        trigger: Trigger,
        counter: WeakCounter,
        value: u64,
        add: bool,
    ) {
        self.schedule(trigger, 0, Job::Count { counter, value, add });
    }

    #[inline(never)]
    fn schedule(&mut self, trigger: Trigger, context: usize, job: Job) {
        let name = trigger.deferred.map_or(context, |deferred| deferred.request);
        self.agenda.push(trigger, Work { name, job });
        self.has_chores = true;
        self.fire();
    }

    #[inline(always)]
    fn start(
        &mut self,
        key: usize,
        peer: fi_addr_t,
        fence: bool,
        transfer: Transfer,
    ) -> Result<()> {
        self.backoff.reset();
        let Self { ports, sinks, avs, .. } = self;
        let port = &mut ports[key];
        if let Transfer::Recv { filter, op } = transfer {
            let filter = Filter { source: source(port, avs, peer)?, ..filter };
            let done = Completions { outlet: &mut port.outlet, sinks, avs };
            return done.lend(FI_RECV, |done| port.endpoint.recv(filter, op, done));
        }
        let Port { endpoint, outlet, .. } = port;
        let to = avs[outlet.av].peer(peer)?;
        let mut done = Completions { outlet, sinks, avs };
        if fence {
            endpoint.fence(to, &mut done)?;
        }
        done.lend(FI_TRANSMIT, |done| match transfer {
            Transfer::Send { header, level, op } => endpoint.send(to, header, level, op, done),
            Transfer::Rma { target, rma, inject } => endpoint.rma(to, target, rma, inject, done),
            Transfer::Recv { .. } => unreachable!("it was posted above"),
        })
    }

    /// Starts all that is due, and all that this makes due. Tells whether there was anything.
    pub(crate) fn fire(&mut self) -> bool {
        let mut fired = false;
        while let Some(Work { job, .. }) = self.agenda.pop_due(&self.sinks) {
            fired = true;
            match job {
                Job::Transfer { port, context, peer, fence, mut transfer } => {
                    let (flags, buffers) = transfer.last(0);
                    let counter = buffers.counter();
                    if let Err(error) = self.start(port, peer, fence, transfer) {
                        self.done(port).not_started(context, flags, counter, error);
                    }
                }
                Job::Count { counter, value, add } => {
                    if let Some(counter) = self.sinks.upgrade(counter) {
                        let count = &mut self.sinks.counters[counter].successes;
                        *count = if add { count.wrapping_add(value) } else { value };
                    }
                }
            }
        }
        fired
    }

    /// `fi_cancel` of an operation that waits for its trigger. Tells whether there was one.
    pub(crate) fn cancel_triggered(&mut self, key: usize, context: usize) -> bool {
        let work = self.agenda.take(|_, deferred, work| {
            let own = matches!(work.job, Job::Transfer { port, .. } if port == key);
            own && !deferred && work.name == context
        });
        let any = !work.is_empty();
        self.abandon(work, &Errno::CANCELED.into());
        any
    }

    pub(crate) fn close_counter(&mut self, key: usize) {
        let orphans = self.agenda.take(|counter, _, _| counter == key);
        self.abandon(
            orphans,
            &Errno::CANCELED.because("the counter that was to trigger it closed"),
        );
        self.sinks.counters.remove(key);
    }

    fn abandon(&mut self, work: Vec<Work>, error: &Error) {
        for Work { job, .. } in work {
            if let Job::Transfer { port, context, mut transfer, .. } = job {
                let (flags, buffers) = transfer.last(0);
                self.done(port).not_started(context, flags, buffers.counter(), error.clone());
            }
        }
    }
}
