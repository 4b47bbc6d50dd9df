//! `fid_eq`. Unconnected endpoints raise no events, so it holds only what the program writes.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use weft_sys::*;

use super::fabric::Fabric;
use super::object::{Class, Object};
use super::{Out, array, counted, cq, required, status, table, timeout};
use crate::error::ensure;
use crate::monitor::lock;
use crate::port::ensure_flags;
use crate::{Errno, Provider, Result};

pub(super) struct EventQueue {
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    written: Condvar,
    /// Whether it has a wait object.
    blocks: bool,
}

impl Class for EventQueue {
    type Fid = fid_eq;
    const CLASS: usize = FI_CLASS_EQ;
    const NAME: &'static str = "event queue";

    fn header(&self, fid: fid) -> fid_eq {
        fid_eq { fid, ops: table(&OPS) }
    }
}

const OPS: fi_ops_eq = fi_ops_eq {
    read: Some(read),
    readerr: Some(readerr),
    write: Some(write),
    sread: Some(sread),
    strerror: Some(cq::strerror),
    ..fi_ops_eq::ENOSYS
};

pub(super) unsafe extern "C" fn open<P: Provider>(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    status("fi_eq_open", || {
        // SAFETY: by the caller's contract.
        let (fabric, attr, out) = unsafe {
            (Object::<Fabric<P>>::of(fabric), required(attr, "attr")?, Out::new(out, "eq")?)
        };
        ensure_flags(attr.flags, FI_WRITE | FI_AFFINITY)?;
        let (events, written) = Default::default();
        let queue = EventQueue { events, written, blocks: cq::blocks(attr.wait_obj)? };
        Object::open(queue, context, out).uses(fabric);
        Ok(())
    })
}

impl EventQueue {
    /// Reads an event, waiting up to `limit` for one.
    ///
    /// # Safety
    ///
    /// `kind` is null or writable, and `buffer` is null or has `room` bytes.
    unsafe fn take(
        &self,
        kind: *mut u32,
        buffer: *mut c_void,
        room: usize,
        flags: u64,
        limit: Option<Duration>,
    ) -> Result<usize> {
        ensure_flags(flags, FI_PEEK)?;
        let limit = limit.unwrap_or(Duration::MAX);
        let waited = self.written.wait_timeout_while(lock(&self.events), limit, |it| it.is_empty());
        let (mut events, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let (event, bytes) = events.front().ok_or(Errno::AGAIN)?;
        let len = bytes.len();
        ensure!(!buffer.is_null(), INVAL, "buf is null");
        ensure!(len <= room, TOOSMALL, "an event of {len} bytes does not fit in {room}");
        // SAFETY: as promised, and the event fits.
        unsafe {
            Out::new(kind, "event")?.set(*event);
            ptr::copy_nonoverlapping(bytes.as_ptr(), buffer.cast(), len);
        }
        if flags & FI_PEEK == 0 {
            events.pop_front();
        }
        Ok(len)
    }
}

unsafe extern "C" fn read(
    eq: *mut fid_eq,
    kind: *mut u32,
    buffer: *mut c_void,
    room: usize,
    flags: u64,
) -> isize {
    // SAFETY: by the caller's contract.
    counted("fi_eq_read", || unsafe {
        Object::<EventQueue>::of(eq).take(kind, buffer, room, flags, Some(Duration::ZERO))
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
    // SAFETY: by the caller's contract.
    counted("fi_eq_sread", || unsafe {
        let eq = Object::<EventQueue>::of(eq);
        ensure!(eq.blocks, INVAL, "the event queue was opened with FI_WAIT_NONE");
        eq.take(kind, buffer, room, flags, timeout(milliseconds))
    })
}

extern "C" fn readerr(_eq: *mut fid_eq, _entry: *mut fi_eq_err_entry, _flags: u64) -> isize {
    -FI_EAGAIN as isize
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
        // SAFETY: by the caller's contract.
        let (eq, bytes) =
            unsafe { (Object::<EventQueue>::of(eq), array(buffer.cast(), len, "buf")?) };
        lock(&eq.events).push_back((kind, bytes.to_vec()));
        eq.written.notify_all();
        Ok(len)
    })
}
