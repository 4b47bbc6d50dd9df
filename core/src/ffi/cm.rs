//! `fi_ops_cm` of an active endpoint.

use std::ffi::{c_int, c_void};

use weft_sys::*;

use super::endpoint::{Ep, Role};
use super::object::Object;
use super::options::{Options, give_address};
use super::passive::Request;
use super::{array, status};
use crate::error::{ensure, ensure_flags, error};
use crate::{CmStep, Provider, Purpose, Result};

/// The data that goes with a request or an answer.
///
/// # Safety
///
/// `data` is null, or has `len` bytes if that is within the limit.
pub(super) unsafe fn cm_data<'a, P: Provider>(data: *const c_void, len: usize) -> Result<&'a [u8]> {
    let limit = P::CAPABILITIES.cm_data_size;
    ensure!(len <= limit, INVAL, "{len} bytes exceed FI_OPT_CM_DATA_SIZE, {limit}");
    // SAFETY: `len` is within the limit, so `data` is null or has that many bytes.
    unsafe { array(data.cast(), len, "param") }
}

impl<P: Provider> Ep<P> {
    pub(super) const CM: fi_ops_cm = fi_ops_cm {
        connect: Some(Self::connect),
        accept: Some(Self::accept),
        shutdown: Some(Self::shutdown),
        getpeer: Some(Self::getpeer),
        ..Options::<Self>::CM
    };

    fn purpose(&self) -> Result<Purpose> {
        match self.role {
            Role::Whole(purpose) if purpose != Purpose::Unconnected => Ok(purpose),
            _ => Err(error!(NOSYS, "only an endpoint of FI_EP_MSG has a connection")),
        }
    }

    unsafe extern "C" fn connect(
        ep: *mut fid_ep,
        address: *const c_void,
        data: *const c_void,
        len: usize,
    ) -> c_int {
        // SAFETY: `ep` is open, `address` is null or in its format, and `data` is null or `len` long.
        status("fi_connect", || unsafe {
            let ep = Object::<Self>::of(ep);
            ensure!(
                ep.purpose()? == Purpose::Connecting,
                OPBADSTATE,
                "the endpoint was opened to accept"
            );
            let step = CmStep::Connect(
                ep.domain.format.decode(address.cast()).0?,
                cm_data::<P>(data, len)?,
            );
            ep.enable().and_then(|()| ep.handle.manage(step))
        })
    }

    unsafe extern "C" fn accept(ep: *mut fid_ep, data: *const c_void, len: usize) -> c_int {
        status("fi_accept", || {
            // SAFETY: `ep` is open, and `data` is null or has `len` bytes.
            let (ep, data) = unsafe { (Object::<Self>::of(ep), cm_data::<P>(data, len)?) };
            let Purpose::Accepting(request) = ep.purpose()? else {
                return Err(error!(OPBADSTATE, "the endpoint was not opened for a request"));
            };
            ep.enable()?;
            ep.handle.manage(CmStep::Accept(data))?;
            Request::retire(ep.domain.fabric, request);
            Ok(())
        })
    }

    unsafe extern "C" fn shutdown(ep: *mut fid_ep, flags: u64) -> c_int {
        status("fi_shutdown", || {
            ensure_flags(flags, 0)?;
            // SAFETY: `ep` is an open endpoint.
            let ep = unsafe { Object::<Self>::of(ep) };
            ep.purpose().and_then(|_| ep.handle.manage(CmStep::Shutdown))
        })
    }

    unsafe extern "C" fn getpeer(ep: *mut fid_ep, buffer: *mut c_void, len: *mut usize) -> c_int {
        // SAFETY: `ep` is open, `len` is null or valid, and `buffer` is null or has `*len` bytes.
        status("fi_getpeer", || unsafe {
            let ep = Object::<Self>::of(ep);
            let peer = match ep.purpose()? {
                Purpose::Accepting(request) => Some(request.peer),
                _ => ep.handle.with(|endpoint| endpoint.bindings.connection.as_ref()?.peer),
            };
            let peer = peer.ok_or_else(|| error!(NOTCONN, "the endpoint is not connected"))?;
            give_address(&ep.domain.format.encode(peer), buffer, len)
        })
    }
}
