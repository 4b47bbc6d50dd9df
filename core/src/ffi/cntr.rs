//! `fid_cntr`.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use weft_sys::*;

use super::domain::Domain;
use super::object::{Class, Object};
use super::waitable::WaitObject;
use super::{Out, required, status, table, timeout};
use crate::counter::{Counter, WeakCounter};
use crate::error::{ensure, ensure_flags};
use crate::state::State;
use crate::wait::{Signal, wait};
use crate::{Errno, Provider, Result};

pub(super) struct Cntr<P: Provider> {
    domain: &'static Object<Domain<P>>,
    pub(super) counter: WeakCounter,
    wait: WaitObject,
    /// The sum of both counts when the program last looked. The domain's lock guards it.
    seen: Cell<u64>,
}

impl<P: Provider> Class for Cntr<P> {
    type Fid = fid_cntr;
    const CLASS: usize = FI_CLASS_CNTR;
    const NAME: &'static str = "counter";

    fn header(&self, fid: fid) -> fid_cntr {
        fid_cntr { fid, ops: table(&Self::OPS) }
    }

    fn close(this: &Object<Self>) {
        this.domain.state.enter(|state| state.close_counter(this.counter.key));
        this.wait.rest(&this.domain.state);
    }

    unsafe fn control(
        this: &'static Object<Self>,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<()> {
        // SAFETY: as promised.
        unsafe { this.wait.control::<Self>(command, argument) }
    }
}

pub(super) unsafe extern "C" fn open<P: Provider>(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    status("fi_cntr_open", || {
        // SAFETY: by the caller's contract.
        let (domain, &fi_cntr_attr { events, wait_obj, flags, .. }, out) = unsafe {
            (Object::<Domain<P>>::of(domain), required(attr, "attr")?, Out::new(out, "cntr")?)
        };
        ensure_flags(flags, 0)?;
        ensure!(
            events == FI_CNTR_EVENTS_COMP,
            INVAL,
            "events is {events}; supported: FI_CNTR_EVENTS_COMP"
        );
        // Programs wait even on a counter that has no wait object.
        let wait = WaitObject::new(wait_obj, &domain.state)?;
        let counter = domain.state.enter(|state| state.sinks.open_counter());
        Object::open(Cntr { domain, counter, wait, seen: 0.into() }, context, out).uses(domain);
        Ok(())
    })
}

impl<P: Provider> Cntr<P> {
    const OPS: fi_ops_cntr = fi_ops_cntr {
        read: Some(Self::read::<false>),
        readerr: Some(Self::read::<true>),
        add: Some(Self::change::<false, true>),
        adderr: Some(Self::change::<true, true>),
        set: Some(Self::change::<false, false>),
        seterr: Some(Self::change::<true, false>),
        wait: Some(Self::wait),
        ..fi_ops_cntr::ENOSYS
    };

    fn count<'a>(&self, state: &'a mut State<P>, of_errors: bool) -> &'a mut u64 {
        let Counter { successes, errors, .. } = &mut state.sinks.counters[self.counter.key];
        if of_errors { errors } else { successes }
    }

    /// Tells whether it has changed since the last look.
    fn look(&self, state: &State<P>) -> bool {
        let Counter { successes, errors, .. } = state.sinks.counters[self.counter.key];
        let sum = successes.wrapping_add(errors);
        self.seen.replace(sum) != sum
    }

    pub(super) fn trywait(&self) -> Result<()> {
        let domain = &self.domain.state;
        self.wait.fd(Errno::INVAL)?.trywait(&[domain], |_| domain.enter_quietly(|it| self.look(it)))
    }

    unsafe extern "C" fn read<const ERRORS: bool>(cntr: *mut fid_cntr) -> u64 {
        let mut count = 0;
        status("fi_cntr_read", || {
            // SAFETY: by the caller's contract.
            let cntr = unsafe { Object::<Self>::of(cntr) };
            let idle = cntr.domain.state.enter(|state| {
                let worked = state.progress();
                count = *cntr.count(state, ERRORS);
                // A look at the errors must not hide a success that the program has yet to read.
                let changed = !ERRORS && cntr.look(state);
                state.backoff.polled(!worked && !changed)
            });
            if idle {
                crate::backoff::hand_over();
            }
            Ok(())
        });
        count
    }

    unsafe extern "C" fn change<const ERRORS: bool, const ADD: bool>(
        cntr: *mut fid_cntr,
        value: u64,
    ) -> c_int {
        status(if ADD { "fi_cntr_add" } else { "fi_cntr_set" }, || {
            // SAFETY: by the caller's contract.
            let cntr = unsafe { Object::<Self>::of(cntr) };
            cntr.domain.state.enter(|state| {
                let count = cntr.count(state, ERRORS);
                *count = if ADD { count.wrapping_add(value) } else { value };
                state.fire();
            });
            Ok(())
        })
    }

    unsafe extern "C" fn wait(cntr: *mut fid_cntr, threshold: u64, milliseconds: c_int) -> c_int {
        status("fi_cntr_wait", || {
            // SAFETY: by the caller's contract.
            let cntr = unsafe { Object::<Self>::of(cntr) };
            let errors = cntr.domain.state.enter_quietly(|state| *cntr.count(state, true));
            let reached = |state: &mut State<P>| match state.sinks.counters[cntr.counter.key] {
                now if now.successes >= threshold => Ok(0),
                now if now.errors != errors => Err(Errno::AVAIL),
                _ => Err(Errno::AGAIN),
            };
            match wait(&cntr.domain.state, &Signal::default(), timeout(milliseconds), &reached) {
                Err(error) if error.errno() == Errno::AGAIN => Err(Errno::TIMEDOUT.into()),
                result => result.map(drop),
            }
        })
    }
}
