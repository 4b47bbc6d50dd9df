//! Completion queues.

use std::ffi::{CStr, c_int, c_uint};
use std::marker::PhantomData;
use std::ptr::{null, null_mut};

use weft_sys::*;

use crate::object::Handle;
use crate::{Domain, Object, Result, Waitable, call};

/// The entry of a completion queue format.
///
/// # Safety
/// The type is the structure that `FORMAT` names.
pub unsafe trait Entry: Copy + Default {
    /// The `FI_CQ_FORMAT_*` value.
    const FORMAT: c_uint;
}

macro_rules! entries {
    ($($ty:ty = $format:expr,)*) => {$(
        // SAFETY: fi_cq(3) pairs these.
        unsafe impl Entry for $ty {
            const FORMAT: c_uint = $format;
        }
    )*};
}

entries! {
    fi_cq_entry = FI_CQ_FORMAT_CONTEXT,
    fi_cq_msg_entry = FI_CQ_FORMAT_MSG,
    fi_cq_data_entry = FI_CQ_FORMAT_DATA,
    fi_cq_tagged_entry = FI_CQ_FORMAT_TAGGED,
}

/// A completion queue. A read of an empty one gives `FI_EAGAIN`, and `FI_EAVAIL` if an error waits.
#[derive(Debug)]
pub struct Cq<E = fi_cq_tagged_entry>(Handle<fid_cq>, PhantomData<fn() -> E>);

impl<E> Object for Cq<E> {
    type Raw = fid_cq;

    #[inline]
    fn as_raw(&self) -> *mut fid_cq {
        self.0.get()
    }
}

impl<E> Waitable for Cq<E> {}

impl<E: Entry> Cq<E> {
    /// `fi_cq_open`, with the format of `E`.
    pub fn open(domain: &Domain, attr: fi_cq_attr) -> Result<Self> {
        let mut attr = fi_cq_attr { format: E::FORMAT, ..attr };
        // SAFETY: the domain is open.
        let handle = Handle::open(|out| unsafe {
            call!(domain.as_raw() => ops.cq_open(&raw mut attr, out, null_mut()))
        })?;
        Ok(Self(handle, PhantomData))
    }

    /// `fi_cq_read`.
    #[inline]
    pub fn read(&self, entries: &mut [E]) -> Result<usize> {
        // SAFETY: the entries have the queue's format.
        unsafe { call!(self.as_raw() => ops.read(entries.as_mut_ptr().cast(), entries.len())) }
    }

    /// `fi_cq_readfrom`.
    #[inline]
    pub fn read_from(&self, entries: &mut [E], sources: &mut [fi_addr_t]) -> Result<usize> {
        let (out, count) = (entries.as_mut_ptr().cast(), entries.len().min(sources.len()));
        // SAFETY: the entries have the queue's format, and both arrays have room for `count`.
        unsafe { call!(self.as_raw() => ops.readfrom(out, count, sources.as_mut_ptr())) }
    }

    /// `fi_cq_sread`. A negative timeout never ends.
    pub fn sread(&self, entries: &mut [E], timeout_ms: c_int) -> Result<usize> {
        let (out, count) = (entries.as_mut_ptr().cast(), entries.len());
        // SAFETY: the entries have the queue's format.
        unsafe { call!(self.as_raw() => ops.sread(out, count, null(), timeout_ms)) }
    }

    /// `fi_cq_sreadfrom`.
    pub fn sread_from(
        &self,
        entries: &mut [E],
        sources: &mut [fi_addr_t],
        timeout_ms: c_int,
    ) -> Result<usize> {
        let (out, count) = (entries.as_mut_ptr().cast(), entries.len().min(sources.len()));
        let sources = sources.as_mut_ptr();
        // SAFETY: the entries have the queue's format, and both arrays have room for `count`.
        unsafe { call!(self.as_raw() => ops.sreadfrom(out, count, sources, null(), timeout_ms)) }
    }

    /// `fi_cq_readerr`.
    pub fn read_error(&self) -> Result<fi_cq_err_entry> {
        let mut entry = fi_cq_err_entry { src_addr: FI_ADDR_NOTAVAIL, ..Default::default() };
        // SAFETY: the entry is as long as any host's, and offers no buffer for error data.
        unsafe { call!(self.as_raw() => ops.readerr(&raw mut entry, 0)) }?;
        Ok(entry)
    }

    /// `fi_cq_readerr`, with the error data.
    pub fn read_error_data(&self) -> Result<(fi_cq_err_entry, Vec<u8>)> {
        let mut data = vec![0; 256];
        let (err_data, err_data_size) = (data.as_mut_ptr().cast(), data.len());
        let mut entry = fi_cq_err_entry { err_data, err_data_size, ..Default::default() };
        // SAFETY: the entry is as long as any host's, and offers a buffer of the stated size.
        unsafe { call!(self.as_raw() => ops.readerr(&raw mut entry, 0)) }?;
        data.truncate(entry.err_data_size);
        Ok((entry, data))
    }

    /// `fi_cq_strerror`, with no error data: an entry's pointer to that is good only until the next
    /// read. [`read_error_data`](Self::read_error_data) gives a copy.
    pub fn describe(&self, error: &fi_cq_err_entry) -> Option<String> {
        let (cq, mut text) = (self.as_raw(), [0; 256]);
        // SAFETY: `text` has the stated length, and the call returns a C string or null.
        unsafe {
            let strerror = (*(*cq).ops).strerror?;
            let text = strerror(cq, error.prov_errno, null(), text.as_mut_ptr(), text.len());
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }

    /// `fi_cq_signal`.
    pub fn signal(&self) -> Result {
        // SAFETY: the queue is open.
        unsafe { call!(self.as_raw() => ops.signal()) }.map(drop)
    }
}
