//! Wait objects, as queues and counters offer them, and `fi_trywait`.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

use weft_sys::*;

use super::cntr::Cntr;
use super::cq::Cq;
use super::eq::EventQueue;
use super::object::{Class, Object, unknown_command};
use super::{Out, array, required, status};
use crate::error::{ensure, error};
use crate::worker::domain::Workers;
use crate::worker::wait_fd::WaitFd;
use crate::{Errno, Provider, Result};

pub(super) struct WaitObject {
    kind: c_uint,
    /// With `FI_WAIT_UNSPEC` it is made when it is first asked for, since few programs do.
    fd: OnceLock<WaitFd>,
}

impl WaitObject {
    pub(super) fn new(kind: c_uint) -> Result<Self> {
        ensure!(kind <= FI_WAIT_POLLFD, INVAL, "{kind} is no wait object");
        ensure!(
            matches!(kind, FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_YIELD),
            NOSYS,
            "wait_obj is {kind}; supported: FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_FD and FI_WAIT_YIELD"
        );
        let fd = if kind == FI_WAIT_FD { WaitFd::new()?.into() } else { OnceLock::new() };
        Ok(Self { kind, fd })
    }

    /// Reserves the descriptors that a wait needs, so that it cannot fail for lack of one.
    pub(super) fn reserve<P: Provider>(self, domain: &Workers<P>) -> Result<Self> {
        if self.kind != FI_WAIT_NONE {
            domain.reserve_descriptors(self.kind == FI_WAIT_FD)?;
        }
        Ok(self)
    }

    pub(super) fn ensure_blocks(&self) -> Result<()> {
        ensure!(self.kind != FI_WAIT_NONE, INVAL, "the queue was opened with FI_WAIT_NONE");
        Ok(())
    }

    pub(super) fn fd(&self, otherwise: Errno) -> Result<&WaitFd> {
        if self.kind == FI_WAIT_UNSPEC && self.fd.get().is_none() {
            // If another thread has made one meanwhile, that stays.
            _ = self.fd.set(WaitFd::new()?);
        }
        let none = || otherwise.because("only FI_WAIT_FD and FI_WAIT_UNSPEC have a descriptor");
        self.existing_fd().ok_or_else(none)
    }

    pub(super) fn existing_fd(&self) -> Option<&WaitFd> {
        self.fd.get()
    }

    /// `fi_control` of the queue or counter, of class `T`, that owns this wait object.
    ///
    /// # Safety
    ///
    /// `argument` is null or what the manual gives for `command`.
    pub(super) unsafe fn control<T: Class>(
        &self,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<()> {
        // SAFETY: the argument of both commands is a place for a C `int` or `enum`.
        let out = unsafe { Out::new(argument.cast::<c_int>(), "the argument") };
        match command {
            FI_GETWAITOBJ if self.kind == FI_WAIT_UNSPEC => out?.set(FI_WAIT_FD as c_int),
            FI_GETWAITOBJ => out?.set(self.kind as c_int),
            FI_GETWAIT => out?.set(self.fd(Errno::NODATA)?.raw()),
            _ => return Err(unknown_command::<T>(command)),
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
        // SAFETY: `fids` is null or has `count` elements. Each is null or an open object of this
        // fabric, so its class gives its type.
        unsafe {
            array(fids, count, "fids")?.iter().try_for_each(|&fid| {
                match required(fid, "a fid")?.fclass {
                    FI_CLASS_CQ => Object::<Cq<P>>::of(fid).trywait(),
                    FI_CLASS_CNTR => Object::<Cntr<P>>::of(fid).trywait(),
                    FI_CLASS_EQ => Object::<EventQueue<P>>::of(fid).trywait(),
                    _ => Err(error!(INVAL, "only a queue or a counter has a wait descriptor")),
                }
            })
        }
    })
}
