//! Scalable endpoints. The transmit and the receive context of an index are the two sides of one
//! of the provider's endpoints.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;

use weft_sys::*;

use super::av::Av;
use super::domain::Domain;
use super::endpoint::{Ep, Role};
use super::info::Info;
use super::object::{Class, Object, unknown_command};
use super::options::{Configurable, Options, bare_header};
use super::{Out, status};
use crate::endpoint::state::EndpointState;
use crate::error::{ensure, error};
use crate::worker::endpoint::EndpointHandle;
use crate::{Domain as _, EndpointConfig, Provider, Purpose, Result};

pub(super) struct Sep<P: Provider> {
    domain: &'static Object<Domain<P>>,
    /// The endpoint of each index. Each is a worker of its own until it is bound.
    handles: Vec<EndpointHandle<P>>,
    /// For transmit contexts and for receive contexts: how many there are, and their default flags.
    counts: [usize; 2],
    defaults: [u64; 2],
}

impl<P: Provider> Class for Sep<P> {
    type Fid = fid_ep;
    const CLASS: usize = FI_CLASS_SEP;
    const NAME: &'static str = "scalable endpoint";

    fn header(&self, fid: fid) -> fid_ep {
        bare_header(fid, &Self::OPS, &Options::<Self>::CM)
    }

    fn close(this: &Object<Self>) {
        // SAFETY: this is the object's last call, and its contexts have closed.
        unsafe { EndpointHandle::close(&this.domain.workers, &this.handles) };
    }

    unsafe fn bind(this: &'static Object<Self>, other: *mut fid, _flags: u64) -> Result<()> {
        // SAFETY: a domain opens address vectors of no other type.
        if let Some(av) = unsafe { this.domain.child::<Av<P>>(other) } {
            return this.each(|endpoint| endpoint.bind_av(&av.vector)).map(|()| this.uses(av));
        }
        let unknown = || {
            error!(
                INVAL,
                "only an address vector or an event queue is bound to a scalable endpoint"
            )
        };
        this.domain.event_queue(other).ok_or_else(unknown).map(|eq| this.uses(eq))
    }

    unsafe fn control(
        this: &'static Object<Self>,
        command: c_int,
        _argument: *mut c_void,
    ) -> Result<()> {
        if command != FI_ENABLE {
            return Err(unknown_command::<Self>(command));
        }
        // Peers look up the other contexts through the first, so it must make progress even if the
        // program never opens it.
        this.handles[0].start(|first| {
            ensure!(first.has_peers(), NOAV, "no address vector is bound");
            Ok(())
        })
    }
}

impl<P: Provider> Configurable for Sep<P> {
    fn option(&self, name: c_int) -> Option<usize> {
        self.handles[0].with(|endpoint| endpoint.size_option(name))
    }

    fn set_option(&self, name: c_int, value: usize) -> Result<()> {
        self.each(|endpoint| endpoint.set_size_option(name, value))
    }

    fn name(&self) -> Result<SocketAddr> {
        Ok(self.handles[0].address())
    }
}

pub(super) unsafe extern "C" fn open<P: Provider>(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    status("fi_scalable_ep", || {
        // SAFETY: `domain` is open, `info` is null or valid, and `out` is null or writable.
        let (domain, info, out) = unsafe {
            let domain = Object::<Domain<P>>::of(domain);
            (domain, Info::accept(info, domain.fabric)?, Out::new(out, "sep")?)
        };
        let ((address, auth_key), attrs) = (domain.place(&info)?, info.attrs);
        ensure!(attrs.domain.max_ep_tx_ctx > 1, NOSYS, "no endpoint of that type is scalable");
        let counts = [attrs.ep.tx_ctx_cnt, attrs.ep.rx_ctx_cnt];
        let count = counts[0].max(counts[1]);
        ensure!(count != FI_SHARED_CONTEXT, INVAL, "a scalable endpoint has no shared contexts");
        let config = EndpointConfig {
            address,
            auth_key: auth_key.as_deref(),
            purpose: Purpose::Unconnected,
        };
        let contexts =
            domain.workers.with_provider(|provider| provider.contexts(&config, count))?;
        let open = |provider| {
            let handle = EndpointHandle::new(&domain.workers, provider, attrs.caps);
            handle.with(|endpoint| endpoint.max_msg_size = attrs.ep.max_msg_size);
            handle
        };
        let handles = contexts.into_iter().map(open).collect();
        let defaults = [attrs.tx.op_flags, attrs.rx.op_flags];
        Object::open(Sep { domain, handles, counts, defaults }, context, out).uses(domain);
        Ok(())
    })
}

impl<P: Provider> Sep<P> {
    const OPS: fi_ops_ep = fi_ops_ep {
        tx_ctx: Some(Self::tx_ctx),
        rx_ctx: Some(Self::rx_ctx),
        ..Options::<Self>::OPS
    };

    fn each(&self, work: impl Fn(&mut EndpointState<P>) -> Result<()>) -> Result<()> {
        self.handles.iter().try_for_each(|handle| handle.with(&work))
    }

    unsafe extern "C" fn tx_ctx(
        sep: *mut fid_ep,
        index: c_int,
        attr: *mut fi_tx_attr,
        out: *mut *mut fid_ep,
        context: *mut c_void,
    ) -> c_int {
        // SAFETY: `sep` is open, `attr` is null or readable, and `out` is null or writable.
        status("fi_tx_context", || unsafe {
            let flags = attr.as_ref().map(|attr| attr.op_flags);
            let out = Out::new(out, "tx_ep")?;
            Object::<Self>::of(sep).context(FI_TRANSMIT, index, flags, out, context)
        })
    }

    unsafe extern "C" fn rx_ctx(
        sep: *mut fid_ep,
        index: c_int,
        attr: *mut fi_rx_attr,
        out: *mut *mut fid_ep,
        context: *mut c_void,
    ) -> c_int {
        // SAFETY: `sep` is open, `attr` is null or readable, and `out` is null or writable.
        status("fi_rx_context", || unsafe {
            let flags = attr.as_ref().map(|attr| attr.op_flags);
            let out = Out::new(out, "rx_ep")?;
            Object::<Self>::of(sep).context(FI_RECV, index, flags, out, context)
        })
    }
}

impl<P: Provider> Object<Sep<P>> {
    /// Opens a context. It has the capabilities of the whole endpoint, whatever its attributes ask.
    fn context(
        &'static self,
        side: u64,
        index: c_int,
        flags: Option<u64>,
        out: Out<*mut fid_ep>,
        context: *mut c_void,
    ) -> Result<()> {
        let count = self.counts[usize::from(side == FI_RECV)];
        let known = usize::try_from(index).ok().filter(|&index| index < count);
        let known = known.ok_or_else(|| error!(INVAL, "index is {index}, of {count} contexts"))?;
        let ep =
            Ep::new(self.domain, self.handles[known].clone(), Role::Context(side), self.defaults);
        flags.map_or(Ok(()), |flags| ep.set_defaults(flags | side))?;
        let free = ep.handle.with(|endpoint| endpoint.open_context(side));
        ensure!(free, BUSY, "context {index} is already open");
        let ep = Object::open(ep, context, out);
        ep.uses(self);
        ep.uses(self.domain);
        Ok(())
    }
}
