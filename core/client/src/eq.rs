//! Event queues.

use std::ffi::{c_int, c_uint};
use std::ptr::null_mut;

use weft_sys::*;

use crate::object::{Handle, object};
use crate::{Fabric, Info, Object, Result, Waitable, call};

/// Room for any provider's event, or its error data.
const EVENT_MAX: usize = 4096;

object! {
    /// An event queue. A read of an empty one gives `FI_EAGAIN`, and `FI_EAVAIL` if an error waits.
    EventQueue(fid_eq)
}

impl Waitable for EventQueue {}

/// An entry of an event queue.
#[derive(Debug)]
pub struct Event {
    /// Such as `FI_CONNREQ`.
    pub kind: u32,
    /// The object that it concerns.
    pub fid: *mut fid,
    /// For `FI_CONNREQ`, what the accepting endpoint is opened with.
    pub info: Option<Info>,
    /// What follows a `fi_eq_cm_entry`: a peer's connection data, or a `fi_eq_entry`'s `data`.
    pub data: Vec<u8>,
}

impl EventQueue {
    /// `fi_eq_open`.
    pub fn open(fabric: &Fabric, wait_obj: c_uint, flags: u64) -> Result<Self> {
        let mut attr = fi_eq_attr { wait_obj, flags, ..Default::default() };
        // SAFETY: the fabric is open.
        Handle::open(|out| unsafe {
            call!(fabric.as_raw() => ops.eq_open(&raw mut attr, out, null_mut()))
        })
        .map(Self)
    }

    /// `fi_eq_read`.
    pub fn read(&self, flags: u64) -> Result<Event> {
        // SAFETY: the queue is open, and the buffer has this length.
        Event::of(flags, |kind, buffer| unsafe {
            call!(self.as_raw() => ops.read(kind, buffer.cast(), EVENT_MAX, flags))
        })
    }

    /// `fi_eq_sread`. A negative timeout never ends.
    pub fn sread(&self, timeout_ms: c_int) -> Result<Event> {
        // SAFETY: the queue is open, and the buffer has this length.
        Event::of(0, |kind, buffer| unsafe {
            call!(self.as_raw() => ops.sread(kind, buffer.cast(), EVENT_MAX, timeout_ms, 0))
        })
    }

    /// `fi_eq_readerr`, with the error data.
    pub fn read_error(&self) -> Result<(fi_eq_err_entry, Vec<u8>)> {
        let mut data = vec![0; EVENT_MAX];
        let (err_data, err_data_size) = (data.as_mut_ptr().cast(), data.len());
        let mut entry = fi_eq_err_entry { err_data, err_data_size, ..Default::default() };
        // SAFETY: the entry offers a buffer of the stated size.
        unsafe { call!(self.as_raw() => ops.readerr(&raw mut entry, 0)) }?;
        data.truncate(entry.err_data_size);
        Ok((entry, data))
    }

    /// `fi_eq_write` of an `FI_NOTIFY` event.
    pub fn notify(&self, entry: &fi_eq_entry) -> Result {
        let (start, len) = (std::ptr::from_ref(entry).cast(), size_of_val(entry));
        // SAFETY: the entry has this length.
        unsafe { call!(self.as_raw() => ops.write(FI_NOTIFY, start, len, 0)) }.map(drop)
    }
}

impl Event {
    fn of(flags: u64, read: impl FnOnce(*mut u32, *mut Buffer) -> Result<usize>) -> Result<Self> {
        let (mut kind, mut buffer) = (0, Buffer { head: Default::default(), rest: [0; REST] });
        let len = read(&raw mut kind, &raw mut buffer)?;
        let fi_eq_cm_entry { fid, info } = buffer.head;
        // SAFETY: a request that has left the queue comes with an info, which is the reader's.
        let info =
            (kind == FI_CONNREQ && flags & FI_PEEK == 0).then(|| unsafe { Info::take(info) });
        let data = buffer.rest[..len.saturating_sub(size_of::<fi_eq_cm_entry>())].to_vec();
        Ok(Self { kind, fid, info, data })
    }
}

const REST: usize = EVENT_MAX - size_of::<fi_eq_cm_entry>();

#[repr(C)]
struct Buffer {
    head: fi_eq_cm_entry,
    rest: [u8; REST],
}
