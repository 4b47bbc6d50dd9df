//! `fid_cntr`.

use std::ffi::{c_int, c_void};

use weft_sys::*;

use super::domain::Domain;
use super::object::{Class, Object};
use super::waitable::WaitObject;
use super::{Out, required, status, table, timeout};
use crate::counter::Change;
use crate::error::{ensure, ensure_flags};
use crate::worker::counter::CounterHandle;
use crate::{Errno, Provider, Result};

pub(super) struct Cntr<P: Provider> {
    pub(super) handle: CounterHandle<P>,
    wait: WaitObject,
}

impl<P: Provider> Class for Cntr<P> {
    type Fid = fid_cntr;
    const CLASS: usize = FI_CLASS_CNTR;
    const NAME: &'static str = "counter";

    fn header(&self, fid: fid) -> fid_cntr {
        fid_cntr { fid, ops: table(&Self::OPS) }
    }

    fn close(this: &Object<Self>) {
        this.handle.close(this.wait.existing_fd());
    }

    unsafe fn control(
        this: &'static Object<Self>,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<()> {
        // SAFETY: `argument` is null, or a word of flags for the first two commands, or a writable
        // `int` for the wait commands.
        unsafe {
            // A counter has default flags, though the manual defines none.
            match command {
                FI_GETOPSFLAG => Out::new(argument.cast(), "the argument").map(|it| it.set(0u64)),
                FI_SETOPSFLAG => ensure_flags(*required(argument.cast(), "the argument")?, 0),
                _ => this.wait.control::<Self>(command, argument),
            }
        }
    }
}

pub(super) unsafe extern "C" fn open<P: Provider>(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    status("fi_cntr_open", || {
        // SAFETY: `domain` is open, `attr` is null or readable, and `out` is null or writable.
        let (domain, &fi_cntr_attr { events, wait_obj, flags, .. }, out) = unsafe {
            (
                Object::<Domain<P>>::of(domain),
                required(attr, "attr")?,
                Out::for_object(out, "cntr")?,
            )
        };
        ensure_flags(flags, 0)?;
        ensure!(
            events == FI_CNTR_EVENTS_COMP,
            INVAL,
            "events is {events}; supported: FI_CNTR_EVENTS_COMP"
        );
        // Programs wait even on a counter that has no wait object.
        let wait = WaitObject::new(wait_obj)?.reserve(&domain.workers)?;
        let handle = CounterHandle::new(&domain.workers);
        Object::open(Cntr { handle, wait }, context, out).uses(domain);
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

    pub(super) fn trywait(&self) -> Result<()> {
        self.handle.trywait(self.wait.fd(Errno::INVAL)?)
    }

    unsafe extern "C" fn read<const ERRORS: bool>(cntr: *mut fid_cntr) -> u64 {
        let mut count = 0;
        status("fi_cntr_read", || {
            // SAFETY: `cntr` is an open counter.
            count = unsafe { Object::<Self>::of(cntr) }.handle.read(ERRORS);
            Ok(())
        });
        count
    }

    unsafe extern "C" fn change<const ERRORS: bool, const ADD: bool>(
        cntr: *mut fid_cntr,
        value: u64,
    ) -> c_int {
        status(if ADD { "fi_cntr_add" } else { "fi_cntr_set" }, || {
            let change = if ADD { Change::Add(value) } else { Change::Set(value) };
            // SAFETY: `cntr` is an open counter.
            unsafe { Object::<Self>::of(cntr) }.handle.change(ERRORS, change);
            Ok(())
        })
    }

    unsafe extern "C" fn wait(cntr: *mut fid_cntr, threshold: u64, milliseconds: c_int) -> c_int {
        status("fi_cntr_wait", || {
            // SAFETY: `cntr` is an open counter.
            unsafe { Object::<Self>::of(cntr) }.handle.wait(threshold, timeout(milliseconds))
        })
    }
}
