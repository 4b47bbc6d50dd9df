//! `fid_ep`: all but its transfers and its connection.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::slice;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use weft_sys::*;

use super::av::Av;
use super::cntr::Cntr;
use super::cq::Cq;
use super::domain::Domain;
use super::eq::EventQueue;
use super::info::Info;
use super::mr::Mr;
use super::object::{Class, Object, unknown_command};
use super::options::{Configurable, Options, bare_header, clear_tables};
use super::passive::{Pep, Request};
use super::shared::{Srx, Stx};
use super::sockaddr::Format;
use super::{Out, counted, required, status, table};
use crate::completion::bindings::Connection;
use crate::counter::{EVENTS, events_of};
use crate::endpoint::state::BOTH;
use crate::error::{ensure, ensure_flags, error};
use crate::worker::endpoint::EndpointHandle;
use crate::{Caps, Domain as _, EndpointConfig, Provider, Purpose, Result};

/// Every transfer reads this, so it is aligned to share no cache line with another thread's writes.
#[repr(align(64))]
pub(super) struct Ep<P: Provider> {
    pub(super) domain: &'static Object<Domain<P>>,
    pub(super) handle: EndpointHandle<P>,
    /// The default `op_flags`, for calls that have no `flags` argument.
    pub(super) tx_flags: AtomicU64,
    pub(super) rx_flags: AtomicU64,
    pub(super) role: Role,
    auth_key: Option<Vec<u8>>,
    /// Where the events of its connection go.
    eq: OnceLock<&'static Object<EventQueue<P>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// An ordinary endpoint, which owns the provider's.
    Whole(Purpose),
    /// The transmit or the receive context at one index of a scalable endpoint.
    Context(u64),
    /// From `fi_ep_alias`: another handle of an endpoint, with its own default flags.
    Alias,
}

impl<P: Provider> Class for Ep<P> {
    type Fid = fid_ep;
    const CLASS: usize = FI_CLASS_EP;
    const NAME: &'static str = "endpoint";

    fn has_class(class: usize) -> bool {
        matches!(class, FI_CLASS_EP | FI_CLASS_TX_CTX | FI_CLASS_RX_CTX)
    }

    fn header(&self, fid: fid) -> fid_ep {
        let fclass = match self.role {
            Role::Context(FI_TRANSMIT) => FI_CLASS_TX_CTX,
            Role::Context(_) => FI_CLASS_RX_CTX,
            _ => FI_CLASS_EP,
        };
        let bare = bare_header(fid { fclass, ..fid }, &Self::OPS, &Self::CM);
        let has = |kind| P::CAPABILITIES.caps.contains(kind);
        let (msg, tagged) = Self::message_tables(self.sides().unwrap_or(BOTH));
        let transmits = fclass != FI_CLASS_RX_CTX;
        fid_ep {
            msg: if has(Caps::MSG) { msg } else { bare.msg },
            tagged: if has(Caps::TAGGED) { tagged } else { bare.tagged },
            rma: if has(Caps::RMA) && transmits { table(&Self::RMA) } else { bare.rma },
            atomic: if has(Caps::ATOMIC) && transmits { table(&Self::ATOMIC) } else { bare.atomic },
            ..bare
        }
    }

    fn close(this: &Object<Self>) {
        match this.role {
            // SAFETY: this is the object's last call, and its aliases have closed.
            Role::Whole(_) => unsafe {
                EndpointHandle::close(&this.domain.workers, slice::from_ref(&this.handle));
            },
            Role::Context(side) => this.handle.close_side(side),
            Role::Alias => {}
        }
        if let Some(eq) = this.eq.get() {
            eq.detach(&this.domain.workers, this.address());
        }
    }

    fn finish_close(this: &Object<Self>) -> Result<()> {
        clear_tables(this);
        match this.role {
            Role::Whole(_) => this.handle.ensure_returned(BOTH),
            Role::Context(side) => this.handle.ensure_returned(side),
            Role::Alias => Ok(()),
        }
    }

    unsafe fn bind(this: &'static Object<Self>, other: *mut fid, flags: u64) -> Result<()> {
        let (domain, sides) = (this.domain, this.sides()?);
        // Programs bind a context with flags for both directions, so keep only those of its own.
        let own = flags & !(EVENTS & !events_of(sides));
        // SAFETY: a domain opens children of these classes with no other types.
        unsafe {
            if let Some(cq) = domain.child::<Cq<P>>(other) {
                this.handle.bind_cq(&cq.handle, own).map(|()| this.uses(cq))
            } else if let Some(cntr) = domain.child::<Cntr<P>>(other) {
                this.handle.bind_counter(&cntr.handle, own).map(|()| this.uses(cntr))
            } else if let Some(av) = domain.child::<Av<P>>(other) {
                // The manual defines no flags here, but programs pass directions, so allow those.
                ensure_flags(flags, BOTH)?;
                // A context has its scalable endpoint's address vector, which may be bound again.
                if sides != BOTH {
                    let bound = this.handle.with(|endpoint| endpoint.bindings.av.clone());
                    let same = bound.is_some_and(|bound| Arc::ptr_eq(&bound, &av.vector));
                    ensure!(same, INVAL, "an address vector is bound to the scalable endpoint");
                    return Ok(());
                }
                this.handle.with(|endpoint| endpoint.bind_av(&av.vector)).map(|()| this.uses(av))
            } else if let Some(eq) = domain.event_queue(other) {
                this.bind_eq(eq)
            } else if let Some(stx) = domain.child::<Stx>(other).filter(|_| sides == BOTH) {
                // An enabled endpoint has its own transmit queue, and never comes to need the
                // context. OpenSHMEM binds one so, and closes it first.
                if this.handle.with(|endpoint| endpoint.ensure_disabled(BOTH).is_ok()) {
                    this.uses(stx);
                }
                Ok(())
            } else if let Some(srx) = domain.child::<Srx<P>>(other).filter(|_| sides == BOTH) {
                this.handle.bind_srx(&srx.handle).map(|()| this.uses(srx))
            } else if domain.child::<Mr<P>>(other).is_some() {
                // Every endpoint of the domain serves the region already.
                Ok(())
            } else {
                Err(error!(
                    INVAL,
                    "the object is nothing of the endpoint's domain that it can be bound to"
                ))
            }
        }
    }

    unsafe fn control(
        this: &'static Object<Self>,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<()> {
        match command {
            FI_ENABLE => this.enable(),
            // SAFETY: the argument of both commands is a word of flags.
            FI_GETOPSFLAG | FI_SETOPSFLAG => unsafe {
                let flags = *required(argument.cast(), "the argument")?;
                if command == FI_SETOPSFLAG {
                    return this.set_defaults(flags);
                }
                this.defaults(flags).map(|it| argument.cast::<u64>().write(it.0.load(Relaxed)))
            },
            FI_ALIAS => {
                // SAFETY: the argument is an `fi_alias`, and the header is the endpoint's own.
                let (flags, out, context) = unsafe {
                    let &fi_alias { fid, flags } = required(argument.cast(), "the argument")?;
                    (flags, Out::new(fid.cast(), "fid")?, (*this.header()).fid.context)
                };
                let defaults = [&this.tx_flags, &this.rx_flags].map(|it| it.load(Relaxed));
                let alias = Self::new(this.domain, this.handle.clone(), Role::Alias, defaults);
                alias.set_defaults(flags)?;
                let alias = Object::open(alias, context, out);
                alias.uses(this);
                alias.uses(this.domain);
                Ok(())
            }
            _ => Err(unknown_command::<Self>(command)),
        }
    }
}

impl<P: Provider> Configurable for Ep<P> {
    fn option(&self, name: c_int) -> Option<usize> {
        self.handle.with(|endpoint| endpoint.size_option(name))
    }

    fn set_option(&self, name: c_int, value: usize) -> Result<()> {
        self.handle.with(|endpoint| endpoint.set_size_option(name, value))
    }

    fn format(&self) -> Format {
        self.domain.format
    }

    fn name(&self) -> Result<SocketAddr> {
        Ok(self.handle.address())
    }

    fn rename(&self, address: SocketAddr) -> Result<()> {
        let Role::Whole(purpose @ (Purpose::Unconnected | Purpose::Connecting)) = self.role else {
            return Err(error!(OPBADSTATE, "the endpoint's address is already known to others"));
        };
        let address = self.domain.format.check(address)?;
        let config = EndpointConfig { address, auth_key: self.auth_key.as_deref(), purpose };
        self.handle.rename(&self.domain.workers, &config)
    }
}

pub(super) unsafe extern "C" fn open<P: Provider>(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `domain` is open, `info` is null or valid, and `out` is null or writable.
    unsafe { open2::<P>(domain, info, out, 0, context) }
}

pub(super) unsafe extern "C" fn open2<P: Provider>(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    status("fi_endpoint", || {
        ensure_flags(flags, 0)?;
        // SAFETY: `domain` is open, `info` is null or valid, and `out` is null or writable.
        let (domain, info, out) = unsafe {
            let domain = Object::<Domain<P>>::of(domain);
            (domain, Info::accept(info, domain.fabric)?, Out::for_object(out, "ep")?)
        };
        let ((mut address, auth_key), attrs) = (domain.place(&info)?, info.attrs);
        let connected = attrs.ep.r#type == FI_EP_MSG;
        // SAFETY: a fabric opens passive endpoints of no other type.
        let pep = unsafe { domain.fabric.child::<Pep<P>>(info.handle) };
        if let Some(pep) = pep {
            domain.format.check(pep.name()?)?;
            address = pep.vacate()?;
        }
        let request = (connected && pep.is_none() && !info.handle.is_null())
            .then(|| Request::find(domain.fabric, info.handle));
        let request = request.transpose()?;
        let purpose = match &request {
            Some(request) => {
                // The request's source address has the passive endpoint's port, so take a free one.
                address.set_port(0);
                Purpose::Accepting(request.request)
            }
            None if connected => Purpose::Connecting,
            None => Purpose::Unconnected,
        };
        let config = EndpointConfig { address, auth_key: auth_key.as_deref(), purpose };
        let provider = domain.workers.with_provider(|provider| provider.endpoint(&config))?;
        let handle = EndpointHandle::new(&domain.workers, provider, attrs.caps);
        domain.configure(&handle, &info);
        handle.with(|endpoint| endpoint.bindings.connection = connected.then(Connection::default));
        if let Some(Err(error)) = request.map(|request| request.refer(handle.address())) {
            // SAFETY: the handle has no clones, and is dropped at once.
            unsafe { EndpointHandle::close(&domain.workers, slice::from_ref(&handle)) };
            return Err(error);
        }
        let ep =
            Ep::new(domain, handle, Role::Whole(purpose), [attrs.tx.op_flags, attrs.rx.op_flags]);
        Object::open(Ep { auth_key, ..ep }, context, out).uses(domain);
        Ok(())
    })
}

impl<P: Provider> Object<Ep<P>> {
    fn is_connected(&self) -> bool {
        matches!(self.role, Role::Whole(Purpose::Connecting | Purpose::Accepting(_)))
    }

    fn bind_eq(&self, eq: &'static Object<EventQueue<P>>) -> Result<()> {
        if self.is_connected() {
            ensure!(self.eq.set(eq).is_ok(), INVAL, "the endpoint already has an event queue");
            eq.handle.attach(&self.domain.workers, &self.handle, self.address());
        }
        self.uses(eq);
        Ok(())
    }

    pub(super) fn enable(&self) -> Result<()> {
        let sides = self.sides()?;
        if self.is_connected() && self.eq.get().is_none() {
            self.bind_eq(
                self.domain.eq.get().ok_or_else(|| error!(NOEQ, "no event queue is bound"))?,
            )?;
        }
        self.handle.start(|endpoint| endpoint.enable(sides))
    }
}

impl<P: Provider> Ep<P> {
    const OPS: fi_ops_ep = fi_ops_ep { cancel: Some(Self::cancel), ..Options::<Self>::OPS };

    /// `defaults` holds the `op_flags` of the transmit side, then those of the receive side.
    pub(super) fn new(
        domain: &'static Object<Domain<P>>,
        handle: EndpointHandle<P>,
        role: Role,
        defaults: [u64; 2],
    ) -> Self {
        let [tx_flags, rx_flags] = defaults.map(AtomicU64::new);
        Self { domain, handle, tx_flags, rx_flags, role, auth_key: None, eq: OnceLock::new() }
    }

    /// The sides that binding and enabling this handle apply to.
    fn sides(&self) -> Result<u64> {
        match self.role {
            Role::Whole(_) => Ok(BOTH),
            Role::Context(side) => Ok(side),
            Role::Alias => Err(error!(INVAL, "an endpoint is set up by itself, not by its alias")),
        }
    }

    /// The default flags of the direction that `flags` names, and the mask of those it supports.
    fn defaults(&self, flags: u64) -> Result<(&AtomicU64, u64)> {
        match flags & BOTH {
            FI_TRANSMIT => Ok((&self.tx_flags, P::CAPABILITIES.tx_flags())),
            FI_RECV => Ok((&self.rx_flags, P::CAPABILITIES.rx_op_flags() | FI_TRIGGER)),
            _ => Err(error!(INVAL, "the flags must name one of FI_TRANSMIT and FI_RECV")),
        }
    }

    pub(super) fn set_defaults(&self, flags: u64) -> Result<()> {
        let (defaults, supported) = self.defaults(flags)?;
        ensure_flags(flags & !BOTH, supported).map(|()| defaults.store(flags & !BOTH, Relaxed))
    }

    unsafe extern "C" fn cancel(ep: *mut fid, context: *mut c_void) -> isize {
        counted("fi_cancel", || {
            // SAFETY: `ep` is an open endpoint.
            let ep = unsafe { Object::<Self>::of(ep) };
            ep.handle.cancel(context.expose_provenance());
            Ok(0)
        })
    }
}
