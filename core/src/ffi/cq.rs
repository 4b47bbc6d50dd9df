//! `fid_cq`.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use weft_sys::*;

use super::domain::Domain;
use super::host::host;
use super::object::{Class, Object};
use super::waitable::WaitObject;
use super::{Out, counted, give_text, required, sockaddr, status, string, table, timeout};
use crate::cq::{Entry, Failure};
use crate::error::{ensure, ensure_flags};
use crate::negotiate::MAX_ERR_DATA;
use crate::wait::{Signal, wait};
use crate::{Errno, Provider, Result};

pub(super) struct Cq<P: Provider> {
    domain: &'static Object<Domain<P>>,
    pub(super) key: usize,
    ops: &'static fi_ops_cq,
    wait: WaitObject,
    signal: Signal,
    /// The cause of the last error, for a program that brings no buffer. The domain's lock guards it.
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
        this.domain.state.enter(|state| state.sinks.cqs.remove(this.key));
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
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    status("fi_cq_open", || {
        // SAFETY: by the caller's contract.
        let (domain, wanted, out) = unsafe {
            (Object::<Domain<P>>::of(domain), *required(attr, "attr")?, Out::new(out, "cq")?)
        };
        let fi_cq_attr { format, wait_obj, wait_cond, .. } = wanted;
        ensure_flags(wanted.flags, FI_AFFINITY)?;
        // A threshold is a hint, which the manual lets a provider ignore.
        ensure!(wait_cond <= FI_CQ_COND_THRESHOLD, INVAL, "{wait_cond} is no wait condition");
        let wait = WaitObject::new(wait_obj, &domain.state)?;
        let ops = match format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => &const { Cq::<P>::ops::<fi_cq_entry>() },
            FI_CQ_FORMAT_MSG => &const { Cq::<P>::ops::<fi_cq_msg_entry>() },
            FI_CQ_FORMAT_DATA => &const { Cq::<P>::ops::<fi_cq_data_entry>() },
            FI_CQ_FORMAT_TAGGED => &const { Cq::<P>::ops::<fi_cq_tagged_entry>() },
            _ => return Err(Errno::INVAL.because(format_args!("{format} is no format of entries"))),
        };
        if format == FI_CQ_FORMAT_UNSPEC {
            // SAFETY: it was read above, and is the program's to have written.
            unsafe { (*attr).format = FI_CQ_FORMAT_CONTEXT };
        }
        let key = domain.state.enter(|state| state.sinks.cqs.insert(Default::default()));
        let (signal, cause) = (Signal::default(), [0; MAX_ERR_DATA].into());
        Object::open(Cq { domain, key, ops, wait, signal, cause }, context, out).uses(domain);
        Ok(())
    })
}

/// A writer of entries in the format `F`, and of their sources unless `sources` is null.
///
/// # Safety
///
/// `F` is one of the formats. Each array that is not null has room for `count` elements, and the
/// writer is given no higher number.
#[inline(always)]
unsafe fn writer<F>(
    buffer: *mut c_void,
    sources: *mut fi_addr_t,
    count: usize,
) -> Result<impl Fn(usize, &Entry) + Copy> {
    ensure!(!buffer.is_null() || count == 0, INVAL, "buf is null");
    // SAFETY: as promised, and every format is a prefix of `Entry`.
    Ok(move |n, entry: &Entry| unsafe {
        buffer.cast::<F>().add(n).write_unaligned(ptr::from_ref(entry).cast::<F>().read());
        if !sources.is_null() {
            sources.add(n).write(entry.source);
        }
    })
}

impl<P: Provider> Cq<P> {
    pub(super) fn trywait(&self) -> Result<()> {
        let domain = &self.domain.state;
        self.wait.fd(Errno::INVAL)?.trywait(&[domain], |_| {
            self.signal.take_unseen()
                || domain.enter_quietly(|it| !it.sinks.cqs[self.key].is_empty())
        })
    }

    /// What has come meanwhile is read at once: a program that is told of nothing may yield again.
    #[cold]
    #[inline(never)]
    fn read_after_yield(
        &self,
        count: usize,
        write: impl Fn(usize, &Entry),
    ) -> Result<usize, Errno> {
        crate::backoff::hand_over();
        self.domain.state.enter(|state| state.read(self.key, count, write))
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
        // SAFETY: by the caller's contract.
        unsafe { Self::readfrom::<F, false>(cq, buffer, count, ptr::null_mut()) }
    }

    /// `SOURCES` gives `fi_cq_read` a copy of its own, which never looks at `sources`.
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
                // SAFETY: by the caller's contract.
                let (cq, write) =
                    unsafe { (Object::<Self>::of(cq), writer::<F>(buffer, sources, count)?) };
                let key = cq.key;
                let (read, idle) = cq.domain.state.enter(
                    #[inline(always)]
                    move |state| {
                        let read = state.read(key, count, write);
                        (read, state.backoff.polled(read == Err(Errno::AGAIN)))
                    },
                );
                let read = if idle { cq.read_after_yield(count, write) } else { read };
                // An empty queue is the common case, and takes no detour through the log.
                Ok(read.unwrap_or_else(|errno| -errno.raw() as usize))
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
        // SAFETY: by the caller's contract.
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
            // SAFETY: by the caller's contract.
            let (cq, write) =
                unsafe { (Object::<Self>::of(cq), writer::<F>(buffer, sources, count)?) };
            cq.wait.ensure_blocks()?;
            let limit = timeout(milliseconds);
            wait(&cq.domain.state, &cq.signal, limit, &|state| {
                state.sinks.cqs[cq.key].read(count, write)
            })
        })
    }

    unsafe extern "C" fn signal(cq: *mut fid_cq) -> c_int {
        status("fi_cq_signal", || {
            // SAFETY: by the caller's contract.
            let cq = unsafe { Object::<Self>::of(cq) };
            cq.signal.raise(&cq.domain.state);
            Ok(())
        })
    }

    unsafe extern "C" fn readerr(cq: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
        counted("fi_cq_readerr", || {
            ensure!(!out.is_null(), INVAL, "buf is null");
            // SAFETY: by the caller's contract.
            let cq = unsafe { Object::<Self>::of(cq) };
            cq.domain.state.enter(|state| {
                let failure = state.sinks.cqs[cq.key].read_failure().ok_or(Errno::AGAIN)?;
                // SAFETY: by the caller's contract, and the domain is entered.
                unsafe { cq.report(&failure, out) };
                Ok(1)
            })
        })
    }

    /// # Safety
    ///
    /// `out` is the program's entry, of the size that its API version gives. The domain is entered.
    unsafe fn report(
        &self,
        Failure { entry, overflow, error, stranger }: &Failure,
        out: *mut fi_cq_err_entry,
    ) {
        let (api, errno) = (self.domain.fabric.api_version(), error.errno().raw());
        // SAFETY: as promised. An error entry starts as a tagged one does, and so does `Entry`.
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
            let size = match (stranger.map(sockaddr::encode), error.cause()) {
                (Some(address), _) => {
                    ptr::copy_nonoverlapping(
                        address.as_ptr(),
                        data.cast(),
                        room.min(address.len()),
                    );
                    room.min(address.len())
                }
                // With our own buffer the size stays 0, so that a program that reuses its entry does
                // not lend that to another queue, perhaps after this one has closed.
                (_, Some(cause)) => {
                    give_text(cause.as_bytes(), data.cast(), room) * usize::from(lent)
                }
                // Programs read a peek's miss into an entry that they have not initialised.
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
        // SAFETY: by the caller's contract.
        if unsafe { give_text(string(text).unwrap_or_default().to_bytes(), buffer, room) } > 0 {
            text = buffer;
        }
        Ok(())
    });
    text
}
