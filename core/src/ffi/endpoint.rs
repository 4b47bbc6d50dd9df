//! `fid_ep`: all but its transfers.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use weft_sys::*;

use super::av::Av;
use super::cntr::Cntr;
use super::cq::Cq;
use super::domain::Domain;
use super::info::Info;
use super::object::{Class, Object, unknown_command};
use super::transfer::Messages;
use super::{Out, counted, give, required, sockaddr, status, table};
use crate::error::{ensure, error};
use crate::port::{BOTH, Port, ensure_flags};
use crate::{Caps, Domain as _, EndpointConfig, Errno, Provider, Result};

pub(super) struct Ep<P: Provider> {
    pub(super) domain: &'static Object<Domain<P>>,
    pub(super) key: usize,
    /// The flags of the calls that take none.
    pub(super) tx_flags: AtomicU64,
    pub(super) rx_flags: AtomicU64,
    role: Role,
    auth_key: Option<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// It owns its port.
    Whole,
    /// Another handle of an endpoint, with other default flags.
    Alias,
}

impl<P: Provider> Class for Ep<P> {
    type Fid = fid_ep;
    const CLASS: usize = FI_CLASS_EP;
    const NAME: &'static str = "endpoint";

    fn header(&self, fid: fid) -> fid_ep {
        let has = |kind| P::CAPABILITIES.caps.contains(kind);
        fid_ep {
            fid,
            ops: table(&Self::OPS),
            cm: table(&Self::CM),
            msg: table(if has(Caps::MSG) { &Messages::<Self>::MSG } else { &fi_ops_msg::ENOSYS }),
            tagged: table(if has(Caps::TAGGED) {
                &Messages::<Self>::TAGGED
            } else {
                &fi_ops_tagged::ENOSYS
            }),
            rma: table(if has(Caps::RMA) { &Self::RMA } else { &fi_ops_rma::ENOSYS }),
            atomic: table(if has(Caps::ATOMIC) { &Self::ATOMIC } else { &fi_ops_atomic::ENOSYS }),
            collective: table(&fi_ops_collective::ENOSYS),
        }
    }

    fn close(&self) {
        if self.role == Role::Whole {
            self.domain.state.enter(|state| state.close_port(self.key));
        }
    }

    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result<()> {
        ensure!(
            this.role != Role::Alias,
            INVAL,
            "objects are bound to an endpoint, not to its alias"
        );
        // SAFETY: a domain opens queues, counters and address vectors of no other types.
        let (cq, cntr, av) = unsafe {
            (
                this.domain.child::<Cq<P>>(other),
                this.domain.child::<Cntr<P>>(other),
                this.domain.child::<Av<P>>(other),
            )
        };
        if let Some(cq) = cq {
            this.port(|port| port.bind_cq(cq.key, flags)).map(|()| this.uses(cq))
        } else if let Some(cntr) = cntr {
            this.port(|port| port.ensure_disabled(BOTH))?;
            this.port(|port| port.outlet.counters.bind(cntr.counter.key, flags))
                .map(|()| this.uses(cntr))
        } else if let Some(av) = av {
            // The manual defines no flags here, and programs pass directions.
            ensure_flags(flags, FI_TRANSMIT | FI_RECV)?;
            this.port(|port| port.bind_av(av.key)).map(|()| this.uses(av))
        } else if let Some(eq) = this.domain.event_queue(other) {
            this.port(|port| port.ensure_disabled(BOTH)).map(|()| this.uses(eq))
        } else {
            Err(error!(
                INVAL,
                "the object is no queue, counter or address vector of the endpoint's domain"
            ))
        }
    }

    unsafe fn control(
        this: &'static Object<Self>,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<()> {
        match command {
            FI_ENABLE => this.port(|port| port.enable(BOTH)),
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
                let [tx_flags, rx_flags] =
                    [&this.tx_flags, &this.rx_flags].map(|it| it.load(Relaxed).into());
                let auth_key = this.auth_key.clone();
                let alias = Self { tx_flags, rx_flags, role: Role::Alias, auth_key, ..**this };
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

pub(super) unsafe extern "C" fn open<P: Provider>(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the caller's contract.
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
        // SAFETY: by the caller's contract.
        let (domain, Info { attrs, request, ep_key, .. }, out) = unsafe {
            let domain = Object::<Domain<P>>::of(domain);
            (domain, Info::accept::<P>(info, domain.fabric.api_version())?, Out::new(out, "ep")?)
        };
        let address = request.source.first().copied().unwrap_or(SocketAddr::new(domain.address, 0));
        let auth_key = ep_key.or_else(|| domain.auth_key.clone());
        let config = EndpointConfig {
            address: domain.format.check(address)?,
            auth_key: auth_key.as_deref(),
        };
        let key = domain.state.enter(|state| -> Result<_> {
            let endpoint = state.domain.endpoint(&config)?;
            Ok(state.ports.insert(Port::new(endpoint, attrs.caps)))
        })?;
        let (tx_flags, rx_flags) = (attrs.tx.op_flags.into(), attrs.rx.op_flags.into());
        let ep = Ep { domain, key, tx_flags, rx_flags, role: Role::Whole, auth_key };
        Object::open(ep, context, out).uses(domain);
        Ok(())
    })
}

impl<P: Provider> Ep<P> {
    const OPS: fi_ops_ep = fi_ops_ep {
        cancel: Some(Self::cancel),
        getopt: Some(Self::getopt),
        setopt: Some(Self::setopt),
        ..fi_ops_ep::ENOSYS
    };

    const CM: fi_ops_cm = fi_ops_cm {
        getname: Some(Self::getname),
        setname: Some(Self::setname),
        ..fi_ops_cm::ENOSYS
    };

    fn port<R>(&self, work: impl FnOnce(&mut Port<P>) -> R) -> R {
        self.domain.state.enter(|state| work(&mut state.ports[self.key]))
    }

    /// The default flags of the direction that `flags` names, and those that it can have.
    fn defaults(&self, flags: u64) -> Result<(&AtomicU64, u64)> {
        match flags & BOTH {
            FI_TRANSMIT => Ok((&self.tx_flags, P::CAPABILITIES.tx_flags())),
            FI_RECV => Ok((&self.rx_flags, P::CAPABILITIES.rx_op_flags() | FI_TRIGGER)),
            _ => Err(error!(INVAL, "the flags must name one of FI_TRANSMIT and FI_RECV")),
        }
    }

    fn set_defaults(&self, flags: u64) -> Result<()> {
        let (defaults, supported) = self.defaults(flags)?;
        ensure_flags(flags & !BOTH, supported).map(|()| defaults.store(flags & !BOTH, Relaxed))
    }

    /// The value of an option. Programs try options that few providers have, so a miss is no warning.
    fn option(&self, level: c_int, name: c_int) -> Result<usize> {
        let value = self.port(|port| port.size_option(name)).filter(|_| level == FI_OPT_ENDPOINT);
        value.ok_or_else(|| {
            tracing::info!("the endpoint has no option {name} at level {level}");
            Errno::NOPROTOOPT.into()
        })
    }

    unsafe extern "C" fn cancel(ep: *mut fid, context: *mut c_void) -> isize {
        counted("fi_cancel", || {
            // SAFETY: by the caller's contract.
            let ep = unsafe { Object::<Self>::of(ep) };
            ep.domain.state.enter(|state| state.cancel(ep.key, context.expose_provenance()));
            Ok(0)
        })
    }

    unsafe extern "C" fn getopt(
        ep: *mut fid,
        level: c_int,
        name: c_int,
        value: *mut c_void,
        len: *mut usize,
    ) -> c_int {
        // SAFETY: by the caller's contract.
        status("fi_getopt", || unsafe {
            let size = Object::<Self>::of(ep).option(level, name)?;
            ensure!(!value.is_null(), INVAL, "optval is null");
            ensure!(
                give(&size.to_ne_bytes(), value.cast(), len)?,
                TOOSMALL,
                "option {name} is a size_t"
            );
            Ok(())
        })
    }

    unsafe extern "C" fn setopt(
        ep: *mut fid,
        level: c_int,
        name: c_int,
        value: *const c_void,
        len: usize,
    ) -> c_int {
        // SAFETY: by the caller's contract.
        status("fi_setopt", || unsafe {
            let ep = Object::<Self>::of(ep);
            ep.option(level, name)?;
            ensure!(len == size_of::<usize>(), INVAL, "option {name} is a size_t, not {len} bytes");
            let value = *required(value.cast(), "optval")?;
            ep.port(|port| port.set_size_option(name, value))
        })
    }

    unsafe extern "C" fn getname(ep: *mut fid, buffer: *mut c_void, len: *mut usize) -> c_int {
        // SAFETY: by the caller's contract.
        status("fi_getname", || unsafe {
            let ep = Object::<Self>::of(ep);
            let address = sockaddr::encode(ep.domain.state.enter(|state| state.address(ep.key)));
            // A short buffer is how a program asks for the length.
            give(&address, buffer.cast(), len)?.then_some(()).ok_or(Errno::TOOSMALL.into())
        })
    }

    unsafe extern "C" fn setname(ep: *mut fid, address: *mut c_void, len: usize) -> c_int {
        status("fi_setname", || {
            // SAFETY: by the caller's contract.
            let (ep, address) =
                unsafe { (Object::<Self>::of(ep), sockaddr::decode(address.cast(), len)?) };
            let address = ep.domain.format.check(address)?;
            let config = EndpointConfig { address, auth_key: ep.auth_key.as_deref() };
            ep.domain.state.enter(|state| state.rename(ep.key, &config))
        })
    }
}
