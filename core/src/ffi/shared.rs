//! Shared transmit and receive contexts.

use std::ffi::{c_int, c_void};

use weft_sys::*;

use super::domain::Domain;
use super::object::{Class, Object};
use super::options::{Configurable, Options, bare_header};
use super::transfer::{Receiver, Receives};
use super::{Out, counted, status, table};
use crate::endpoint::call::Call;
use crate::error::{ensure, ensure_flags};
use crate::worker::srx::SrxHandle;
use crate::{Caps, Filter, Provider, Result};

/// A shared transmit context. It holds nothing, because each endpoint has its own transmit queue.
pub(super) struct Stx;

impl Class for Stx {
    type Fid = fid_stx;
    const CLASS: usize = FI_CLASS_STX_CTX;
    const NAME: &'static str = "shared transmit context";

    fn header(&self, fid: fid) -> fid_stx {
        fid_stx { fid, ops: table(&fi_ops_ep::ENOSYS) }
    }
}

pub(super) unsafe extern "C" fn open_tx<P: Provider>(
    domain: *mut fid_domain,
    _attr: *mut fi_tx_attr,
    out: *mut *mut fid_stx,
    context: *mut c_void,
) -> c_int {
    status("fi_stx_context", || {
        // SAFETY: `domain` is open, and `out` is null or writable.
        let (domain, out) =
            unsafe { (Object::<Domain<P>>::of(domain), Out::for_object(out, "stx")?) };
        Object::open(Stx, context, out).uses(domain);
        Ok(())
    })
}

pub(super) struct Srx<P: Provider> {
    domain: &'static Object<Domain<P>>,
    pub(super) handle: SrxHandle<P>,
    flags: u64,
}

impl<P: Provider> Class for Srx<P> {
    type Fid = fid_ep;
    const CLASS: usize = FI_CLASS_SRX_CTX;
    const NAME: &'static str = "shared receive context";
    const NO_OPS: &'static [c_int] = &[FI_ENABLE];

    fn header(&self, fid: fid) -> fid_ep {
        let (msg, tagged) = (table(&Receives::<Self>::MSG), table(&Receives::<Self>::TAGGED));
        fid_ep { msg, tagged, ..bare_header(fid, &Self::OPS, &Options::<Self>::CM) }
    }
}

impl<P: Provider> Configurable for Srx<P> {
    fn option(&self, name: c_int) -> Option<usize> {
        (name == FI_OPT_MIN_MULTI_RECV).then(|| self.handle.min_multi_recv())
    }

    fn set_option(&self, _: c_int, value: usize) -> Result<()> {
        self.handle.set_min_multi_recv(value);
        Ok(())
    }
}

impl<P: Provider> Receiver for Srx<P> {
    type Provider = P;

    #[inline(always)]
    fn domain(&self) -> &Domain<P> {
        self.domain
    }

    fn recv_flags(&self) -> u64 {
        self.flags
    }

    #[inline(never)]
    unsafe fn recv(&self, call: Call<'_>, filter: Filter<'static>) -> Result<()> {
        self.handle.recv(call, filter)
    }
}

pub(super) unsafe extern "C" fn open_rx<P: Provider>(
    domain: *mut fid_domain,
    attr: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    status("fi_srx_context", || {
        ensure!(
            P::CAPABILITIES.caps.contains(Caps::TAGGED),
            NOSYS,
            "the provider cannot claim messages"
        );
        // SAFETY: `domain` is open, `attr` is null or readable, and `out` is null or writable.
        let (domain, flags, out) = unsafe {
            let flags = attr.as_ref().map_or(0, |attr| attr.op_flags);
            (Object::<Domain<P>>::of(domain), flags, Out::for_object(out, "rx_ep")?)
        };
        ensure_flags(flags, P::CAPABILITIES.rx_op_flags())?;
        Object::open(Srx { domain, handle: SrxHandle::new(&domain.workers), flags }, context, out)
            .uses(domain);
        Ok(())
    })
}

impl<P: Provider> Srx<P> {
    const OPS: fi_ops_ep = fi_ops_ep { cancel: Some(Self::cancel), ..Options::<Self>::OPS };

    unsafe extern "C" fn cancel(srx: *mut fid, context: *mut c_void) -> isize {
        counted("fi_cancel", || {
            // SAFETY: `srx` is an open shared receive context.
            let srx = unsafe { Object::<Self>::of(srx) };
            srx.handle.cancel(context.addr());
            Ok(0)
        })
    }
}
