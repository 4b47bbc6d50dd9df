//! `fid_cq`.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr;

use weft_sys::*;

use super::domain::Domain;
use super::host::host;
use super::object::{Class, Object, unknown_command};
use super::{Out, array, counted, give_text, required, sockaddr, status, string, table, timeout};
use crate::cq::{Entry, Failure};
use crate::error::{ensure, error};
use crate::negotiate::MAX_ERR_DATA;
use crate::port::ensure_flags;
use crate::wait::{Signal, WaitFd, wait};
use crate::{Errno, Provider, Result};

pub(super) struct Cq<P: Provider> {
    domain: &'static Object<Domain<P>>,
    pub(super) key: usize,
    ops: &'static fi_ops_cq,
    wait_obj: c_uint,
    wait_fd: Option<WaitFd>,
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

    fn close(&self) {
        self.domain.state.enter(|state| state.sinks.cqs.remove(self.key));
        if let Some(wait_fd) = &self.wait_fd {
            wait_fd.rest(&self.domain.state);
        }
    }

    unsafe fn control(
        this: &'static Object<Self>,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the argument of both commands is a place for a C `int` or `enum`.
        let out = unsafe { Out::new(argument.cast::<c_int>(), "the argument") };
        match command {
            FI_GETWAITOBJ => out?.set(this.wait_obj as c_int),
            FI_GETWAIT => out?.set(this.wait_fd(Errno::NODATA)?.raw()),
            _ => return Err(unknown_command::<Self>(command)),
        }
        Ok(())
    }
}

pub(super) unsafe extern "C" fn trywait<P: Provider>(
    _fabric: *mut fid_fabric,
    fids: *mut *mut fid,
    count: c_int,
) -> c_int {
    status("fi_trywait", || {
        let count = usize::try_from(count).map_err(|_| error!(INVAL, "count is {count}"))?;
        // SAFETY: by the caller's contract, each is an object of this fabric.
        unsafe {
            array(fids, count, "fids")?.iter().try_for_each(|&fid| {
                let is_cq = required(fid, "a fid")?.fclass == FI_CLASS_CQ;
                ensure!(is_cq, INVAL, "only a completion queue has a wait descriptor");
                let cq = Object::<Cq<P>>::of(fid);
                cq.wait_fd(Errno::INVAL)?.trywait(&cq.domain.state, &cq.signal, cq.key)
            })
        }
    })
}

/// Whether an object can block, given a wait object that is not handed to the program.
pub(super) fn blocks(wait_obj: c_uint) -> Result<bool> {
    ensure!(wait_obj <= FI_WAIT_POLLFD, INVAL, "{wait_obj} is no wait object");
    ensure!(
        matches!(wait_obj, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD),
        NOSYS,
        "wait_obj is {wait_obj}; supported: FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_YIELD, \
         and FI_WAIT_FD for a completion queue"
    );
    Ok(wait_obj != FI_WAIT_NONE)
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
        let wait_fd = match wait_obj {
            FI_WAIT_FD => Some(WaitFd::new()?),
            _ => blocks(wait_obj).map(|_| None)?,
        };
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
        Object::open(Cq { domain, key, ops, wait_obj, wait_fd, signal, cause }, context, out)
            .uses(domain);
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
    fn wait_fd(&self, otherwise: Errno) -> Result<&WaitFd> {
        let cause = "the completion queue was not opened with FI_WAIT_FD";
        self.wait_fd.as_ref().ok_or_else(|| otherwise.because(cause))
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
                        (read, state.should_yield(read == Err(Errno::AGAIN)))
                    },
                );
                if idle {
                    std::thread::yield_now();
                }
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
            ensure!(
                cq.wait_obj != FI_WAIT_NONE,
                INVAL,
                "the completion queue was opened with FI_WAIT_NONE"
            );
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
        let (api, cause) = (self.domain.fabric.api_version(), error.to_string());
        // SAFETY: as promised. An error entry starts as a tagged one does, and so does `Entry`.
        unsafe {
            out.cast::<fi_cq_tagged_entry>()
                .write(ptr::from_ref(entry).cast::<fi_cq_tagged_entry>().read());
            (*out).olen = *overflow;
            (*out).err = error.errno().raw();
            (*out).prov_errno = error.errno().raw();
            let room = if api >= FI_VERSION(1, 5) { (*out).err_data_size } else { 0 };
            let lent = room > 0 && !(*out).err_data.is_null();
            if let Some(address) = stranger.map(sockaddr::encode) {
                if !lent {
                    (*out).err_data = self.cause.get().cast();
                }
                let len = if lent { room.min(address.len()) } else { address.len() };
                ptr::copy_nonoverlapping(address.as_ptr(), (*out).err_data.cast(), len);
                (*out).prov_errno = 0;
                if api >= FI_VERSION(1, 5) {
                    (*out).err_data_size = len;
                }
            } else if lent {
                (*out).err_data_size = give_text(cause.as_bytes(), (*out).err_data.cast(), room);
            } else {
                // The size stays 0, so that a program that reuses its entry does not lend us our own
                // buffer, perhaps after this queue has closed.
                give_text(cause.as_bytes(), self.cause.get().cast(), MAX_ERR_DATA);
                (*out).err_data = self.cause.get().cast();
            }
            if api >= FI_VERSION(1, 20) {
                (*out).src_addr = entry.source;
            }
        }
    }
}

/// `fi_cq_strerror` and `fi_eq_strerror`. An entry's `err_data` is its cause, as a C string,
/// unless its `prov_errno` is 0.
pub(super) unsafe extern "C" fn strerror<Q>(
    _queue: *mut Q,
    code: c_int,
    cause: *const c_void,
    buffer: *mut c_char,
    room: usize,
) -> *const c_char {
    let mut text = cause.cast::<c_char>();
    status("fi_cq_strerror", || {
        if text.is_null() || code == 0 {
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
