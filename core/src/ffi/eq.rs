//! `fid_eq`. Reading it makes progress in the domains of the connected endpoints that are bound to it.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::ptr;
use std::sync::Mutex;

use weft_sys::*;

use super::fabric::Fabric;
use super::host::host;
use super::object::{Class, Object};
use super::passive::Pep;
use super::waitable::WaitObject;
use super::{Out, array, counted, cq, required, status, table, timeout};
use crate::completion::eq::Event;
use crate::error::{ensure, ensure_flags};
use crate::sync::lock;
use crate::worker::domain::Workers;
use crate::worker::eq::EqHandle;
use crate::{CmEvent, Errno, Provider, Result};

pub(super) struct EventQueue<P: Provider> {
    fabric: &'static Object<Fabric<P>>,
    pub(super) handle: EqHandle<P>,
    wait: WaitObject,
    /// The `err_data` of the last error, for a program that passes no buffer of its own.
    error_data: Mutex<Vec<u8>>,
}

impl<P: Provider> Class for EventQueue<P> {
    type Fid = fid_eq;
    const CLASS: usize = FI_CLASS_EQ;
    const NAME: &'static str = "event queue";

    fn header(&self, fid: fid) -> fid_eq {
        fid_eq { fid, ops: table(&Self::OPS) }
    }

    unsafe fn control(
        this: &'static Object<Self>,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<()> {
        // SAFETY: for the wait commands, `argument` is null or a writable `int`.
        unsafe { this.wait.control::<Self>(command, argument) }
    }
}

pub(super) unsafe extern "C" fn open<P: Provider>(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    status("fi_eq_open", || {
        // SAFETY: `fabric` is open, `attr` is null or readable, and `out` is null or writable.
        let (fabric, attr, out) = unsafe {
            (Object::<Fabric<P>>::of(fabric), required(attr, "attr")?, Out::for_object(out, "eq")?)
        };
        ensure_flags(attr.flags, FI_WRITE | FI_AFFINITY)?;
        let (handle, wait) = (EqHandle::new(), WaitObject::new(attr.wait_obj)?);
        Object::open(
            EventQueue { fabric, handle, wait, error_data: Mutex::default() },
            context,
            out,
        )
        .uses(fabric);
        Ok(())
    })
}

/// An event's code and CM data. A failure has no code, since only `fi_eq_readerr` returns it.
fn code_and_data(event: &CmEvent) -> (Option<u32>, &[u8]) {
    match event {
        CmEvent::Requested(_, data) => (Some(FI_CONNREQ), data),
        CmEvent::Connected(_, data) => (Some(FI_CONNECTED), data),
        CmEvent::Shutdown => (Some(FI_SHUTDOWN), &[]),
        CmEvent::Failed(_, data) => (None, data),
    }
}

impl<P: Provider> EventQueue<P> {
    const OPS: fi_ops_eq = fi_ops_eq {
        read: Some(Self::read),
        readerr: Some(Self::readerr),
        write: Some(Self::write),
        sread: Some(Self::sread),
        strerror: Some(cq::strerror),
        ..fi_ops_eq::ENOSYS
    };

    /// Unbinds the closed endpoint at `fid`, and drops its unread events.
    pub(super) fn detach(&self, domain: &Workers<P>, fid: usize) {
        self.handle.detach(domain, self.wait.existing_fd());
        let mut events = lock(&self.handle.queue.events);
        while let Some(Event::Cm { info, .. }) = events.pop_of(fid) {
            // SAFETY: `info` is null, or its event is unread, so the program does not own it.
            unsafe { host().free_info(ptr::with_exposed_provenance_mut(info)) };
        }
    }

    pub(super) fn trywait(&self) -> Result<()> {
        self.handle.trywait(self.wait.fd(Errno::INVAL)?)
    }

    /// Reads an event.
    ///
    /// # Safety
    ///
    /// `kind` is null or writable, and `buffer` is null or has `room` bytes.
    unsafe fn take(
        &self,
        kind: *mut u32,
        buffer: *mut u8,
        room: usize,
        flags: u64,
    ) -> Result<usize> {
        ensure_flags(flags, FI_PEEK)?;
        let mut events = lock(&self.handle.queue.events);
        let event = events.front_mut().ok_or(Errno::AGAIN)?;
        let (code, head, data) = match event {
            Event::Written(code, bytes) => (*code, bytes.clone(), &[][..]),
            Event::Cm { fid, event, info } => {
                if let (CmEvent::Requested(request, _), 0) = (&*event, *info) {
                    // SAFETY: `Completions::connection` lets only a passive endpoint raise
                    // requests, and they go when it closes.
                    let pep = unsafe {
                        Object::<Pep<P>>::of(ptr::with_exposed_provenance_mut::<fid>(*fid))
                    };
                    *info = pep.describe(*request)?.expose_provenance();
                }
                let (code, data) = code_and_data(event);
                // An `fi_eq_cm_entry`.
                (code.ok_or(Errno::AVAIL)?, [*fid, *info].map(usize::to_ne_bytes).concat(), data)
            }
        };
        let least = head.len();
        ensure!(!buffer.is_null(), INVAL, "buf is null");
        ensure!(least <= room, TOOSMALL, "an event of {least} bytes does not fit in {room}");
        // CM data that does not fit is truncated.
        let bytes = [&head, &data[..data.len().min(room - least)]].concat();
        // SAFETY: `kind` is null or writable, and `buffer` has `room` bytes, which `bytes` fits in.
        unsafe {
            Out::new(kind, "event")?.set(code);
            ptr::copy_nonoverlapping(bytes.as_ptr(), buffer, bytes.len());
        }
        if flags & FI_PEEK == 0 {
            events.pop_front();
        }
        Ok(bytes.len())
    }

    unsafe extern "C" fn read(
        eq: *mut fid_eq,
        kind: *mut u32,
        buffer: *mut c_void,
        room: usize,
        flags: u64,
    ) -> isize {
        // SAFETY: `eq` is open, `kind` is null or writable, and `buffer` is null or has `room` bytes.
        counted("fi_eq_read", || unsafe {
            let eq = Object::<Self>::of(eq);
            eq.handle.progress();
            eq.take(kind, buffer.cast(), room, flags)
        })
    }

    unsafe extern "C" fn sread(
        eq: *mut fid_eq,
        kind: *mut u32,
        buffer: *mut c_void,
        room: usize,
        milliseconds: c_int,
        flags: u64,
    ) -> isize {
        counted("fi_eq_sread", || {
            // SAFETY: `eq` is an open event queue.
            let eq = unsafe { Object::<Self>::of(eq) };
            eq.wait.ensure_blocks()?;
            // SAFETY: `kind` is null or writable, and `buffer` is null or has `room` bytes.
            eq.handle.wait(timeout(milliseconds), || unsafe {
                eq.take(kind, buffer.cast(), room, flags)
            })
        })
    }

    unsafe extern "C" fn readerr(eq: *mut fid_eq, out: *mut fi_eq_err_entry, flags: u64) -> isize {
        counted("fi_eq_readerr", || {
            // SAFETY: `eq` is an open event queue.
            let eq = unsafe { Object::<Self>::of(eq) };
            let mut events = lock(&eq.handle.queue.events);
            let Some(Event::Cm { fid, event: CmEvent::Failed(error, data), .. }) = events.front()
            else {
                return Err(Errno::AGAIN.into());
            };
            ensure!(!out.is_null(), INVAL, "buf is null");
            // SAFETY: `out` is not null. `fid` is open, since closing it removes its events under the
            // lock that is held here.
            unsafe { eq.report(ptr::with_exposed_provenance_mut(*fid), error.errno(), data, out) };
            if flags & FI_PEEK == 0 {
                events.pop_front();
            }
            Ok(size_of::<fi_eq_err_entry>())
        })
    }

    /// Fills an error entry. `err_data` is the peer's CM data, so `prov_errno` is negative, which
    /// keeps `fi_eq_strerror` from reading it as text.
    ///
    /// # Safety
    ///
    /// `fid` is open, and `out` is the program's entry.
    unsafe fn report(&self, fid: *mut fid, errno: Errno, data: &[u8], out: *mut fi_eq_err_entry) {
        let mut own = lock(&self.error_data);
        // SAFETY: `fid` is open, only fields that the program's API version has are touched, and
        // `err_data` has `room` bytes.
        unsafe {
            let sized = self.fabric.api_version() >= FI_VERSION(1, 5);
            let room = if sized { (*out).err_data_size } else { 0 };
            // A program that reuses its entry passes our buffer back, which is not one of its own.
            let lent = room > 0
                && !(*out).err_data.is_null()
                && (*out).err_data.cast() != own.as_mut_ptr();
            own.resize(P::CAPABILITIES.cm_data_size, 0);
            let (err_data, room) =
                if lent { ((*out).err_data, room) } else { (own.as_mut_ptr().cast(), own.len()) };
            let err_data_size = data.len().min(room);
            ptr::copy_nonoverlapping(data.as_ptr(), err_data.cast(), err_data_size);
            let (context, err) = ((*fid).context, errno.raw());
            let entry = fi_eq_err_entry {
                fid,
                context,
                data: 0,
                err,
                prov_errno: -err,
                err_data,
                err_data_size,
            };
            let len = if sized {
                size_of_val(&entry)
            } else {
                offset_of!(fi_eq_err_entry, err_data_size)
            };
            ptr::copy_nonoverlapping(ptr::from_ref(&entry).cast::<u8>(), out.cast(), len);
        }
    }

    unsafe extern "C" fn write(
        eq: *mut fid_eq,
        kind: u32,
        buffer: *const c_void,
        len: usize,
        flags: u64,
    ) -> isize {
        counted("fi_eq_write", || {
            ensure_flags(flags, 0)?;
            // SAFETY: `eq` is open, and `buffer` is null or has `len` bytes.
            let (eq, bytes) =
                unsafe { (Object::<Self>::of(eq), array(buffer.cast(), len, "buf")?) };
            weft_limits::memory::ensure_room(len)?;
            eq.handle.queue.push(Event::Written(kind, bytes.to_vec()));
            Ok(len)
        })
    }
}
