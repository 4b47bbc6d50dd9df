//! `fid_cq`.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use weft_sys::*;

use super::domain::Domain;
use super::host::host;
use super::object::{Class, Object};
use super::waitable::WaitObject;
use super::{Out, counted, give_text, required, status, string, table, timeout};
use crate::completion::cq::{Failure, Output};
use crate::error::{ensure, ensure_flags, unlikely};
use crate::info::negotiate::MAX_ERR_DATA;
use crate::worker::cq::CqHandle;
use crate::{Errno, Provider, Result};

/// Every poll reads this, so it is aligned to share no cache line with another thread's writes.
#[repr(align(64))]
pub(super) struct Cq<P: Provider> {
    domain: &'static Object<Domain<P>>,
    pub(super) handle: CqHandle<P>,
    ops: &'static fi_ops_cq,
    wait: WaitObject,
    /// The `err_data` of the last error, for a program that passes no buffer of its own. The worker's
    /// lock guards it.
    cause: UnsafeCell<[c_char; MAX_ERR_DATA]>,
}

impl<P: Provider> Class for Cq<P> {
    type Fid = fid_cq;
    const CLASS: usize = FI_CLASS_CQ;
    const NAME: &'static str = "completion queue";

    fn header(&self, fid: fid) -> fid_cq {
        fid_cq { fid, ops: table(self.ops) }
    }

    fn close(this: &Object<Self>) {
        this.handle.close(this.wait.existing_fd());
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
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    status("fi_cq_open", || {
        // SAFETY: `domain` is open, `attr` is null or readable, and `out` is null or writable.
        let (domain, wanted, out) = unsafe {
            (Object::<Domain<P>>::of(domain), *required(attr, "attr")?, Out::for_object(out, "cq")?)
        };
        let fi_cq_attr { format, wait_obj, wait_cond, .. } = wanted;
        ensure_flags(wanted.flags, FI_AFFINITY)?;
        // `FI_CQ_COND_THRESHOLD` is accepted and ignored, as fi_cq(3) allows.
        ensure!(wait_cond <= FI_CQ_COND_THRESHOLD, INVAL, "{wait_cond} is no wait condition");
        let wait = WaitObject::new(wait_obj)?.reserve(&domain.workers)?;
        let ops = match format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => &const { Cq::<P>::ops::<fi_cq_entry>() },
            FI_CQ_FORMAT_MSG => &const { Cq::<P>::ops::<fi_cq_msg_entry>() },
            FI_CQ_FORMAT_DATA => &const { Cq::<P>::ops::<fi_cq_data_entry>() },
            FI_CQ_FORMAT_TAGGED => &const { Cq::<P>::ops::<fi_cq_tagged_entry>() },
            _ => return Err(Errno::INVAL.because(format_args!("{format} is no format of entries"))),
        };
        if format == FI_CQ_FORMAT_UNSPEC {
            // SAFETY: `attr` is not null, and an unspecified `format` is an output.
            unsafe { (*attr).format = FI_CQ_FORMAT_CONTEXT };
        }
        let (handle, cause) = (CqHandle::new(&domain.workers), [0; MAX_ERR_DATA].into());
        Object::open(Cq { domain, handle, ops, wait, cause }, context, out).uses(domain);
        Ok(())
    })
}

/// The arrays of a read, whose entries have the format `F`.
///
/// # Safety
///
/// `F` is one of the formats, and each array that is not null has room for `count` elements.
#[inline(always)]
unsafe fn output<F>(
    buffer: *mut c_void,
    sources: *mut fi_addr_t,
    count: usize,
) -> Result<Output<F>> {
    if buffer.is_null() {
        unlikely();
        ensure!(count == 0, INVAL, "buf is null");
    }
    // SAFETY: `buffer` has room for `count` entries, or is null and `count` is 0.
    Ok(unsafe { Output::new(buffer.cast(), sources, count) })
}

impl<P: Provider> Cq<P> {
    pub(super) fn trywait(&self) -> Result<()> {
        self.handle.trywait(self.wait.fd(Errno::INVAL)?)
    }

    const fn ops<F>() -> fi_ops_cq {
        fi_ops_cq {
            read: Some(Self::read::<F>),
            readfrom: Some(Self::readfrom::<F, true>),
            readerr: Some(Self::readerr),
            sread: Some(Self::sread::<F>),
            sreadfrom: Some(Self::sreadfrom::<F>),
            signal: Some(Self::signal),
            strerror: Some(strerror),
            ..fi_ops_cq::ENOSYS
        }
    }

    unsafe extern "C" fn read<F>(cq: *mut fid_cq, buffer: *mut c_void, count: usize) -> isize {
        // SAFETY: `cq` is open, and `buffer` is null or has room for `count` entries of format `F`.
        unsafe { Self::readfrom::<F, false>(cq, buffer, count, ptr::null_mut()) }
    }

    /// With `SOURCES` false this is `fi_cq_read`, compiled without the code that writes sources.
    #[inline(always)]
    unsafe extern "C" fn readfrom<F, const SOURCES: bool>(
        cq: *mut fid_cq,
        buffer: *mut c_void,
        count: usize,
        sources: *mut fi_addr_t,
    ) -> isize {
        counted(
            "fi_cq_read",
            #[inline(always)]
            move || {
                let sources = if SOURCES { sources } else { ptr::null_mut() };
                // SAFETY: `cq` is open with format `F`, and each array is null or `count` long.
                let (cq, output) =
                    unsafe { (Object::<Self>::of(cq), output::<F>(buffer, sources, count)?) };
                // `-FI_EAGAIN` is the common case, so it is returned as a count, past the log.
                Ok(cq.handle.read(output) as usize)
            },
        )
    }

    unsafe extern "C" fn sread<F>(
        cq: *mut fid_cq,
        buffer: *mut c_void,
        count: usize,
        condition: *const c_void,
        milliseconds: c_int,
    ) -> isize {
        // SAFETY: `cq` is open, and `buffer` is null or has room for `count` entries of format `F`.
        unsafe { Self::sreadfrom::<F>(cq, buffer, count, ptr::null_mut(), condition, milliseconds) }
    }

    unsafe extern "C" fn sreadfrom<F>(
        cq: *mut fid_cq,
        buffer: *mut c_void,
        count: usize,
        sources: *mut fi_addr_t,
        _condition: *const c_void,
        milliseconds: c_int,
    ) -> isize {
        counted("fi_cq_sread", || {
            // SAFETY: `cq` is open with format `F`, and each array is null or `count` long.
            let (cq, output) =
                unsafe { (Object::<Self>::of(cq), output::<F>(buffer, sources, count)?) };
            cq.wait.ensure_blocks()?;
            cq.handle.wait(output, timeout(milliseconds))
        })
    }

    unsafe extern "C" fn signal(cq: *mut fid_cq) -> c_int {
        status("fi_cq_signal", || {
            // SAFETY: `cq` is an open completion queue.
            let cq = unsafe { Object::<Self>::of(cq) };
            cq.handle.signal();
            Ok(())
        })
    }

    unsafe extern "C" fn readerr(cq: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
        counted("fi_cq_readerr", || {
            ensure!(!out.is_null(), INVAL, "buf is null");
            // SAFETY: `cq` is an open completion queue.
            let cq = unsafe { Object::<Self>::of(cq) };
            // SAFETY: `out` is the program's entry, and `read_failure` holds the worker's lock.
            let reported = cq.handle.read_failure(|failure| unsafe { cq.report(failure, out) });
            Ok(reported.map(|()| 1).ok_or(Errno::AGAIN)?)
        })
    }

    /// # Safety
    ///
    /// `out` is the program's entry, of the size that its API version gives. The worker is locked.
    unsafe fn report(
        &self,
        Failure { entry, overflow, error, unknown_source, .. }: &Failure,
        out: *mut fi_cq_err_entry,
    ) {
        let (api, errno) = (self.domain.fabric.api_version(), error.errno().raw());
        // SAFETY: only fields that `api` has are touched, and at most `room` bytes of `err_data`. The
        // worker's lock guards `cause`. An error entry and `Entry` both start with a tagged entry.
        unsafe {
            out.cast::<fi_cq_tagged_entry>()
                .write(ptr::from_ref(entry).cast::<fi_cq_tagged_entry>().read());
            (*out).olen = *overflow;
            (*out).err = errno;
            (*out).prov_errno = if error.cause().is_some() { errno } else { -errno };
            let sized = api >= FI_VERSION(1, 5);
            let own = self.cause.get().cast();
            let lent = sized
                && (*out).err_data_size > 0
                && ![ptr::null_mut(), own].contains(&(*out).err_data);
            if !lent {
                (*out).err_data = own;
            }
            let (data, room) =
                ((*out).err_data, if lent { (*out).err_data_size } else { MAX_ERR_DATA });
            let size = match (unknown_source.map(|it| self.domain.format.encode(it)), error.cause())
            {
                (Some(address), _) => {
                    ptr::copy_nonoverlapping(
                        address.as_ptr(),
                        data.cast(),
                        room.min(address.len()),
                    );
                    room.min(address.len())
                }
                // A program that reuses its entry would pass our buffer to another queue as its own,
                // perhaps after this one has closed. So with our buffer, the size stays 0.
                (_, Some(cause)) => {
                    give_text(cause.as_bytes(), data.cast(), room) * usize::from(lent)
                }
                // Programs read a peek's `FI_ENOMSG` into an uninitialised entry, so an error with no
                // cause writes nothing through `err_data`.
                _ => 0,
            };
            if sized {
                (*out).err_data_size = size;
            }
            if api >= FI_VERSION(1, 20) {
                (*out).src_addr = entry.source;
            }
        }
    }
}

/// `fi_cq_strerror` and `fi_eq_strerror`. An entry's `err_data` is its cause, as a C string,
/// if its `prov_errno` is positive.
pub(super) unsafe extern "C" fn strerror<Q>(
    _queue: *mut Q,
    code: c_int,
    cause: *const c_void,
    buffer: *mut c_char,
    room: usize,
) -> *const c_char {
    let mut text = cause.cast::<c_char>();
    status("fi_cq_strerror", || {
        if text.is_null() || code <= 0 {
            text = host().strerror(code);
        }
        // SAFETY: `text` is the host's string or an entry's cause, which ends in a NUL, and `buffer`
        // is null or has `room` bytes.
        if unsafe { give_text(string(text).unwrap_or_default().to_bytes(), buffer, room) } > 0 {
            text = buffer;
        }
        Ok(())
    });
    text
}
