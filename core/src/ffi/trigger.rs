//! Triggered operations, and a domain's queue of deferred work.

use std::ffi::c_int;
use std::ptr;

use weft_sys::*;

use super::cntr::Cntr;
use super::domain::Domain;
use super::endpoint::Ep;
use super::object::Object;
use super::transfer::{ANY_UNTAGGED, call, cq_data, list, many, matching, tagged, untagged};
use super::{atomic, required};
use crate::counter::Change;
use crate::endpoint::rma::RmaKind;
use crate::error::{ensure, error};
use crate::worker::counter::{Condition, CounterHandle};
use crate::{Provider, Result};

impl<P: Provider> Ep<P> {
    /// The counter and threshold that a call waits for, if it has `FI_TRIGGER`.
    ///
    /// # Safety
    ///
    /// With `FI_TRIGGER`, `context` is null or the address of an `fi_triggered_context`.
    #[inline(always)]
    pub(super) unsafe fn condition(
        &self,
        flags: u64,
        context: usize,
    ) -> Result<Option<Condition<'_, P>>> {
        // SAFETY: the flag is set, so the context is what `threshold` requires.
        (flags & FI_TRIGGER != 0).then(|| unsafe { self.threshold(context) }).transpose()
    }

    /// # Safety
    ///
    /// `context` is null or the address of an `fi_triggered_context`.
    #[cold]
    unsafe fn threshold(&self, context: usize) -> Result<Condition<'_, P>> {
        let able = self.handle.with(|endpoint| endpoint.caps & FI_TRIGGER != 0);
        ensure!(able, BADFLAGS, "the flags have FI_TRIGGER, but the endpoint's caps do not");
        let context = ptr::with_exposed_provenance::<fi_triggered_context>(context);
        // SAFETY: `context` is null or an `fi_triggered_context`, whose union has room for a
        // threshold whatever its event type.
        let (event, fi_trigger_threshold { cntr, threshold }) = unsafe {
            let context = required(context, "the context of a triggered operation")?;
            (context.event_type, context.trigger.as_ptr().cast::<fi_trigger_threshold>().read())
        };
        ensure!(
            event == FI_TRIGGER_THRESHOLD,
            NOSYS,
            "event_type is {event}; supported: FI_TRIGGER_THRESHOLD"
        );
        Ok(self.domain.counter(cntr)?.reaching(threshold as u64))
    }
}

impl<P: Provider> Object<Domain<P>> {
    fn counter(&self, cntr: *mut fid_cntr) -> Result<&'static CounterHandle<P>> {
        // SAFETY: a domain opens counters of no other type.
        let counter = unsafe { self.child::<Cntr<P>>(cntr.cast()) }.map(|cntr| &cntr.handle);
        counter.ok_or_else(|| error!(INVAL, "the object is no counter of this domain"))
    }

    fn endpoint(&self, ep: *mut fid_ep) -> Result<&'static Object<Ep<P>>> {
        // SAFETY: a domain opens endpoints of no other type.
        let ep = unsafe { self.child(ep.cast()) };
        ep.ok_or_else(|| error!(INVAL, "the object is no endpoint of this domain"))
    }

    /// `FI_QUEUE_WORK`, `FI_CANCEL_WORK` and `FI_FLUSH_WORK`.
    ///
    /// # Safety
    ///
    /// `work` is null or a valid `fi_deferred_work`. For `FI_QUEUE_WORK`, it is as
    /// [`queue`](Self::queue) requires.
    pub(super) unsafe fn work(&self, command: c_int, work: *mut fi_deferred_work) -> Result<()> {
        // An `fi_deferred_work` starts with its `fi_context2`, so its address is also its context.
        let context = work.expose_provenance();
        // SAFETY: `work` is null or a valid `fi_deferred_work`.
        let request = unsafe { required(work, "the work request") };
        match command {
            // SAFETY: the request's `op` matches its `op_type`, and its buffers stay valid until the
            // operation completes.
            FI_QUEUE_WORK => unsafe { self.queue(request?, context) },
            FI_CANCEL_WORK => {
                let found = self.workers.with_deferred(|queue| queue.cancel_deferred(context));
                ensure!(found, NOENT, "the work request is not queued");
                Ok(())
            }
            _ => {
                let cntr = request.ok().map(|it| it.triggering_cntr).filter(|it| !it.is_null());
                let counter =
                    cntr.map(|cntr| self.counter(cntr)).transpose()?.map(|it| &*it.counter);
                self.workers.with_deferred(|queue| queue.flush_deferred(counter));
                Ok(())
            }
        }
    }

    /// # Safety
    ///
    /// `work.op` is null or points to the structure for `op_type`, whose lists are valid and whose
    /// buffers stay so until the operation completes.
    unsafe fn queue(&self, work: &fi_deferred_work, request: usize) -> Result<()> {
        let &fi_deferred_work { threshold, completion_cntr, op_type, .. } = work;
        let completion = (!completion_cntr.is_null()).then(|| self.counter(completion_cntr));
        let completion = completion.transpose()?;
        let after = self.counter(work.triggering_cntr)?.reaching(threshold);
        let after = after.deferred(&self.workers, request, completion);
        macro_rules! op {
            ($ty:ty) => {
                required(ptr::with_exposed_provenance::<$ty>(work.op), "op")?
            };
        }
        // SAFETY: `op_type` says what `op` points to. Each list there is null or has its count of
        // elements, and the buffers stay valid until the operation completes.
        unsafe {
            match op_type {
                FI_OP_SEND | FI_OP_RECV => {
                    let &fi_op_msg { ep, msg, flags } = op!(fi_op_msg);
                    let call = call(
                        many(self, msg.msg_iov, msg.desc, msg.iov_count)?,
                        msg.addr,
                        msg.context,
                        flags,
                    );
                    let ep = &self.endpoint(ep)?.handle;
                    match op_type {
                        FI_OP_SEND => {
                            ep.send(call, untagged(cq_data(flags, msg.data)), Some(after))
                        }
                        _ => ep.recv(call, ANY_UNTAGGED, Some(after)),
                    }
                }
                FI_OP_TSEND | FI_OP_TRECV => {
                    let &fi_op_tagged { ep, msg, flags } = op!(fi_op_tagged);
                    let call = call(
                        many(self, msg.msg_iov, msg.desc, msg.iov_count)?,
                        msg.addr,
                        msg.context,
                        flags,
                    );
                    let ep = &self.endpoint(ep)?.handle;
                    match op_type {
                        FI_OP_TSEND => {
                            ep.send(call, tagged(msg.tag, cq_data(flags, msg.data)), Some(after))
                        }
                        _ => ep.recv(call, matching(msg.tag, msg.ignore), Some(after)),
                    }
                }
                FI_OP_READ | FI_OP_WRITE => {
                    let fi_op_rma { ep, msg, flags } = op!(fi_op_rma);
                    let kind = if op_type == FI_OP_READ { RmaKind::Read } else { RmaKind::Write };
                    self.endpoint(*ep)?.rma_msg(msg, kind, *flags, Some(after))
                }
                FI_OP_ATOMIC => {
                    let fi_op_atomic { ep, msg, flags } = op!(fi_op_atomic);
                    let (request, arrays) = atomic::unpack::<P>(msg, *flags)?;
                    self.endpoint(*ep)?.atomic_when(request, arrays, Some(after))
                }
                FI_OP_FETCH_ATOMIC => {
                    let fi_op_fetch_atomic { ep, msg, fetch, flags } = op!(fi_op_fetch_atomic);
                    let (request, arrays) = atomic::unpack::<P>(msg, *flags)?;
                    let arrays =
                        arrays.fetch(list::<P, _>(fetch.msg_iov, fetch.iov_count)?, fetch.desc);
                    self.endpoint(*ep)?.atomic_when(request, arrays, Some(after))
                }
                FI_OP_COMPARE_ATOMIC => {
                    let fi_op_compare_atomic { ep, msg, fetch, compare, flags } =
                        op!(fi_op_compare_atomic);
                    let (request, arrays) = atomic::unpack::<P>(msg, *flags)?;
                    let arrays =
                        arrays.fetch(list::<P, _>(fetch.msg_iov, fetch.iov_count)?, fetch.desc);
                    let arrays = arrays
                        .compare(list::<P, _>(compare.msg_iov, compare.iov_count)?, compare.desc);
                    self.endpoint(*ep)?.atomic_when(request, arrays, Some(after))
                }
                FI_OP_CNTR_SET | FI_OP_CNTR_ADD => {
                    ensure!(
                        completion_cntr.is_null(),
                        INVAL,
                        "a change of a counter has no completion_cntr"
                    );
                    let &fi_op_cntr { cntr, value } = op!(fi_op_cntr);
                    let add = op_type == FI_OP_CNTR_ADD;
                    let change = if add { Change::Add(value) } else { Change::Set(value) };
                    weft_limits::memory::ensure()?;
                    after.then_change(self.counter(cntr)?, change);
                    Ok(())
                }
                _ => Err(error!(NOSYS, "{op_type} is no type of deferred operation")),
            }
        }
    }
}
