//! Scalable endpoints. The transmit and the receive context of an index are the two sides of one
//! of the provider's endpoints.

use std::ffi::{c_int, c_void};
use std::mem;
use std::net::SocketAddr;

use weft_sys::*;

use super::av::Av;
use super::domain::Domain;
use super::endpoint::{Ep, Role};
use super::info::{Info, invalid};
use super::object::{Class, Object, unknown_command};
use super::options::{Configurable, Options, bare_header, clear_tables};
use super::shared::{Srx, Stx};
use super::sockaddr::Format;
use super::{Out, status};
use crate::endpoint::state::EndpointState;
use crate::error::{ensure, error};
use crate::info::negotiate::{Attrs, settle};
use crate::worker::endpoint::EndpointHandle;
use crate::{Domain as _, EndpointConfig, Provider, Purpose, Result};

pub(super) struct Sep<P: Provider> {
    domain: &'static Object<Domain<P>>,
    /// The endpoint of each index. Each is a worker of its own until it is bound.
    handles: Vec<EndpointHandle<P>>,
    /// How many transmit contexts there are, and how many receive contexts.
    counts: [usize; 2],
    /// What a context inherits.
    attrs: Attrs,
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

    fn finish_close(this: &Object<Self>) -> Result<()> {
        clear_tables(this);
        this.handles.iter().try_for_each(|handle| handle.ensure_returned(FI_TRANSMIT | FI_RECV))
    }

    unsafe fn bind(this: &'static Object<Self>, other: *mut fid, _flags: u64) -> Result<()> {
        let (domain, ep) = (this.domain, &this.attrs.ep);
        let [shared_tx, shared_rx] =
            [ep.tx_ctx_cnt, ep.rx_ctx_cnt].map(|it| it == FI_SHARED_CONTEXT);
        // SAFETY: a domain opens children of these classes with no other types.
        unsafe {
            if let Some(av) = domain.child::<Av<P>>(other) {
                this.each(|endpoint| endpoint.bind_av(&av.vector)).map(|()| this.uses(av))
            } else if let Some(stx) = domain.child::<Stx>(other).filter(|_| shared_tx) {
                this.uses(stx);
                Ok(())
            } else if let Some(srx) = domain.child::<Srx<P>>(other).filter(|_| shared_rx) {
                this.handles[0].bind_srx(&srx.handle).map(|()| this.uses(srx))
            } else {
                let unknown = || error!(INVAL, "a scalable endpoint cannot be bound to the object");
                domain.event_queue(other).ok_or_else(unknown).map(|eq| this.uses(eq))
            }
        }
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

    fn format(&self) -> Format {
        self.domain.format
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
            (domain, Info::accept(info, domain.fabric)?, Out::for_object(out, "sep")?)
        };
        let ((address, auth_key), attrs) = (domain.place(&info)?, info.attrs);
        ensure!(attrs.domain.max_ep_tx_ctx > 1, NOSYS, "no endpoint of that type is scalable");
        // The side that is shared has one context, which the queues of that side are bound to.
        let counts = [attrs.ep.tx_ctx_cnt, attrs.ep.rx_ctx_cnt];
        let counts = counts.map(|count| if count == FI_SHARED_CONTEXT { 1 } else { count });
        let count = counts[0].max(counts[1]);
        let config = EndpointConfig {
            address,
            auth_key: auth_key.as_deref(),
            purpose: Purpose::Unconnected,
        };
        let contexts =
            domain.workers.with_provider(|provider| provider.contexts(&config, count))?;
        let open = |provider| {
            let handle = EndpointHandle::new(&domain.workers, provider, attrs.caps);
            domain.configure(&handle, &info);
            handle
        };
        let handles = contexts.into_iter().map(open).collect();
        Object::open(Sep { domain, handles, counts, attrs }, context, out).uses(domain);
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
        // SAFETY: `sep` is open, and `attr` and `out` are each null or writable.
        status("fi_tx_context", || unsafe {
            let (sep, out, attr) =
                (Object::<Self>::of(sep), Out::for_object(out, "tx_ep")?, attr.as_mut());
            let wanted =
                Attrs { tx: attr.as_deref().copied().unwrap_or(sep.attrs.tx), ..sep.attrs };
            let given = sep.context(FI_TRANSMIT, index, wanted, out, context)?;
            attr.into_iter().for_each(|attr| *attr = given.tx);
            Ok(())
        })
    }

    unsafe extern "C" fn rx_ctx(
        sep: *mut fid_ep,
        index: c_int,
        attr: *mut fi_rx_attr,
        out: *mut *mut fid_ep,
        context: *mut c_void,
    ) -> c_int {
        // SAFETY: `sep` is open, and `attr` and `out` are each null or writable.
        status("fi_rx_context", || unsafe {
            let (sep, out, attr) =
                (Object::<Self>::of(sep), Out::for_object(out, "rx_ep")?, attr.as_mut());
            let wanted =
                Attrs { rx: attr.as_deref().copied().unwrap_or(sep.attrs.rx), ..sep.attrs };
            let given = sep.context(FI_RECV, index, wanted, out, context)?;
            attr.into_iter().for_each(|attr| *attr = given.rx);
            Ok(())
        })
    }
}

impl<P: Provider> Object<Sep<P>> {
    /// Opens a context, and gives the attributes that it has.
    fn context(
        &'static self,
        side: u64,
        index: c_int,
        wanted: Attrs,
        out: Out<*mut fid_ep>,
        context: *mut c_void,
    ) -> Result<Attrs> {
        let count = self.counts[usize::from(side == FI_RECV)];
        let known = usize::try_from(index).ok().filter(|&index| index < count);
        let known = known.ok_or_else(|| error!(INVAL, "index is {index}, of {count} contexts"))?;
        let given = self.negotiate(wanted)?;
        let defaults = [given.tx.op_flags, given.rx.op_flags];
        let ep = Ep::new(self.domain, self.handles[known].clone(), Role::Context(side), defaults);
        ep.set_defaults(defaults[usize::from(side == FI_RECV)] | side)?;
        ep.handle.with(|endpoint| {
            ensure!(endpoint.open_context(side), BUSY, "context {index} is already open");
            endpoint.configure(side, &given);
            Ok(())
        })?;
        let ep = Object::open(ep, context, out);
        ep.uses(self);
        ep.uses(self.domain);
        Ok(given)
    }

    /// What a context asks for, or where it asks for nothing, what it inherits. Its default flags
    /// are left to be checked as an alias's are.
    fn negotiate(&self, mut wanted: Attrs) -> Result<Attrs> {
        let (Attrs { tx, rx, .. }, inherited) = (&mut wanted, &self.attrs);
        let flags = (mem::take(&mut tx.op_flags), mem::take(&mut rx.op_flags));
        let or = |own: u64, inherited| if own == 0 { inherited } else { own };
        (tx.caps, rx.caps) = (or(tx.caps, inherited.tx.caps), or(rx.caps, inherited.rx.caps));
        tx.msg_order = or(tx.msg_order, inherited.tx.msg_order);
        let classes = [tx.tclass, inherited.tx.tclass, self.domain.attr.tclass];
        tx.tclass = classes.into_iter().find(|&it| it != FI_TC_UNSPEC).unwrap_or(FI_TC_UNSPEC);
        wanted.domain.mr_mode |= inherited.domain.mr_mode & FI_MR_HMEM;
        let version = self.domain.fabric.api_version();
        let mut given = settle(&P::CAPABILITIES, &wanted, version).map_err(invalid)?;
        (given.tx.op_flags, given.rx.op_flags) = flags;
        Ok(given)
    }
}
