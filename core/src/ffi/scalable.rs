//! Scalable endpoints. The transmit and the receive context of an index are the sides of one port.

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
use crate::completions::UNBOUND;
use crate::error::{ensure, error};
use crate::port::Port;
use crate::region::REMOTE;
use crate::{Domain as _, EndpointConfig, Provider, Purpose, Result};

pub(super) struct Sep<P: Provider> {
    domain: &'static Object<Domain<P>>,
    /// The key of each index's port.
    keys: Vec<usize>,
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
        this.domain.state.enter(|state| state.close_ports(&this.keys));
    }

    unsafe fn bind(this: &'static Object<Self>, other: *mut fid, _flags: u64) -> Result<()> {
        // SAFETY: a domain opens address vectors of no other type.
        if let Some(av) = unsafe { this.domain.child::<Av<P>>(other) } {
            return this.each(|port| port.bind_av(av.key)).map(|()| this.uses(av));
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
        this.domain.state.enter(|state| {
            let first = &mut state.ports[this.keys[0]];
            ensure!(first.outlet.av != UNBOUND, NOAV, "no address vector is bound");
            // Peers find the other contexts through it, even if the program has no use for it.
            first.enabled = true;
            Ok(())
        })
    }
}

impl<P: Provider> Configurable for Sep<P> {
    fn option(&self, name: c_int) -> Option<usize> {
        self.domain.state.enter(|state| state.ports[self.keys[0]].size_option(name))
    }

    fn set_option(&self, name: c_int, value: usize) -> Result<()> {
        self.each(|port| port.set_size_option(name, value))
    }

    fn name(&self) -> Result<SocketAddr> {
        Ok(self.domain.state.enter(|state| state.address(self.keys[0])))
    }
}

pub(super) unsafe extern "C" fn open<P: Provider>(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    status("fi_scalable_ep", || {
        // SAFETY: by the caller's contract.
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
        let keys = domain.state.enter(|state| -> Result<_> {
            let port =
                |it| Port { max_msg_size: attrs.ep.max_msg_size, ..Port::new(it, attrs.caps) };
            let endpoints = state.domain.contexts(&config, count)?.into_iter();
            Ok(endpoints.map(|endpoint| state.ports.insert(port(endpoint))).collect())
        })?;
        let defaults = [attrs.tx.op_flags, attrs.rx.op_flags];
        Object::open(Sep { domain, keys, counts, defaults }, context, out).uses(domain);
        Ok(())
    })
}

impl<P: Provider> Sep<P> {
    const OPS: fi_ops_ep = fi_ops_ep {
        tx_ctx: Some(Self::tx_ctx),
        rx_ctx: Some(Self::rx_ctx),
        ..Options::<Self>::OPS
    };

    fn each(&self, work: impl Fn(&mut Port<P>) -> Result<()>) -> Result<()> {
        self.domain
            .state
            .enter(|state| self.keys.iter().try_for_each(|&key| work(&mut state.ports[key])))
    }

    unsafe extern "C" fn tx_ctx(
        sep: *mut fid_ep,
        index: c_int,
        attr: *mut fi_tx_attr,
        out: *mut *mut fid_ep,
        context: *mut c_void,
    ) -> c_int {
        // SAFETY: by the caller's contract.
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
        // SAFETY: by the caller's contract.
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
        let key = self.keys[known];
        let ep = Ep::new(self.domain, key, Role::Context(side), self.defaults);
        flags.map_or(Ok(()), |flags| ep.set_defaults(flags | side))?;
        self.domain.state.enter(|state| {
            let port = &mut state.ports[key];
            ensure!(port.contexts & side == 0, BUSY, "context {index} is already open");
            port.contexts |= side;
            if side == FI_RECV {
                port.outlet.rights = port.caps & REMOTE;
            }
            Ok(())
        })?;
        let ep = Object::open(ep, context, out);
        ep.uses(self);
        ep.uses(self.domain);
        Ok(())
    }
}
