//! `fid_domain`.

use std::ffi::{c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;

use weft_sys::*;

use super::eq::EventQueue;
use super::fabric::Fabric;
use super::host::host;
use super::info::{Info, invalid};
use super::object::{Class, Object, unknown_command};
use super::opened::{self, OpenDomain, Terms};
use super::sockaddr::Format;
use super::standby::StandbyThread;
use super::{Out, atomic, av, cntr, cq, endpoint, mr, required, scalable, shared, status, table};
use crate::endpoint::state::BOTH;
use crate::error::{ensure, ensure_flags, error};
use crate::hmem::table::Devices;
use crate::info::select::{Choice, select};
use crate::worker::domain::Workers;
use crate::worker::endpoint::EndpointHandle;
use crate::{Domain as _, Provider, Result};

pub(super) struct Domain<P: Provider> {
    pub(super) workers: Workers<P>,
    pub(super) fabric: &'static Object<Fabric<P>>,
    pub(super) attr: fi_domain_attr,
    pub(super) address: IpAddr,
    pub(super) format: Format,
    pub(super) auth_key: Option<Vec<u8>>,
    /// The default event queue of its connected endpoints.
    pub(super) eq: OnceLock<&'static Object<EventQueue<P>>>,
    /// How many regions it has opened.
    pub(super) registered: AtomicUsize,
    pub(super) standby: StandbyThread<P>,
}

impl<P: Provider> Domain<P> {
    /// Whether the list of descriptors in a call is of use, and safe to read. Only regions that may be
    /// pinned are of use, and before libfabric 1.22 a program could leave the list uninitialised.
    #[inline(always)]
    pub(super) fn reads_descriptors(&self) -> bool {
        self.attr.mr_mode & FI_MR_ALLOCATED != 0 && self.fabric.api_version() >= FI_VERSION(1, 22)
    }
}

impl<P: Provider> Class for Domain<P> {
    type Fid = fid_domain;
    const CLASS: usize = FI_CLASS_DOMAIN;
    const NAME: &'static str = "domain";

    fn header(&self, fid: fid) -> fid_domain {
        fid_domain { fid, ops: table(&Self::OPS), mr: table(&mr::Mr::<P>::OPS) }
    }

    fn close(this: &Object<Self>) {
        opened::remove(this.address());
        this.standby.join();
    }

    unsafe fn bind(this: &'static Object<Self>, other: *mut fid, flags: u64) -> Result<()> {
        // The only flag, `FI_REG_MR`, asks for asynchronous registration, which is not supported.
        ensure_flags(flags, 0)?;
        let unknown =
            || error!(INVAL, "only an event queue of its fabric can be bound to a domain");
        let eq = this.event_queue(other).ok_or_else(unknown)?;
        ensure!(this.eq.set(eq).is_ok(), INVAL, "the domain already has an event queue");
        this.uses(eq);
        Ok(())
    }

    unsafe fn control(
        this: &'static Object<Self>,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<()> {
        if matches!(command, FI_QUEUE_WORK | FI_CANCEL_WORK | FI_FLUSH_WORK) {
            // SAFETY: these commands take an `fi_deferred_work`.
            return unsafe { this.work(command, argument.cast()) };
        }
        if command == FI_MAP_RAW_MR {
            // SAFETY: this command takes an `fi_mr_map_raw`.
            return unsafe { mr::map_raw(required(argument.cast(), "the argument")?) };
        }
        if command == FI_UNMAP_KEY {
            // A mapped key holds nothing.
            return Ok(());
        }
        if !matches!(command, FI_GET_VAL | FI_SET_VAL) {
            return Err(unknown_command::<Self>(command));
        }
        // SAFETY: both commands take an `fi_fid_var`, and a provider's values are `int`s.
        unsafe {
            let &fi_fid_var { name, val } = required(argument.cast(), "the argument")?;
            if command == FI_GET_VAL {
                let out = Out::new(val.cast(), "val")?;
                this.workers
                    .with_provider(|domain| domain.get_val(name))
                    .map(|value| out.set(value))
            } else {
                let value = *required(val.cast(), "val")?;
                this.workers.with_provider(|domain| domain.set_val(name, value))
            }
        }
    }
}

impl<P: Provider> Domain<P> {
    const OPS: fi_ops_domain = fi_ops_domain {
        av_open: Some(av::open::<P>),
        cntr_open: Some(cntr::open::<P>),
        cq_open: Some(cq::open::<P>),
        endpoint: Some(endpoint::open::<P>),
        endpoint2: Some(endpoint::open2::<P>),
        scalable_ep: Some(scalable::open::<P>),
        stx_ctx: Some(shared::open_tx::<P>),
        srx_ctx: Some(shared::open_rx::<P>),
        query_atomic: Some(atomic::query::<P>),
        ..fi_ops_domain::ENOSYS
    };

    /// Its devices, if it has `FI_HMEM`.
    pub(super) fn devices(&self) -> Option<&Devices> {
        self.workers.regions.devices.get().map(|devices| &**devices)
    }

    /// Where an endpoint that is opened with `info` is to listen, and its authorization key.
    pub(super) fn place(&self, info: &Info) -> Result<(SocketAddr, Option<Vec<u8>>)> {
        let served = info.attrs.caps & FI_HMEM == 0 || self.devices().is_some();
        ensure!(served, INVAL, "the endpoint asks for FI_HMEM, but its domain did not");
        let address =
            info.request.source.first().copied().unwrap_or(SocketAddr::new(self.address, 0));
        Ok((self.format.check(address)?, info.ep_key.clone().or_else(|| self.auth_key.clone())))
    }

    /// Gives a new endpoint what `info` asks, and where that is silent, the domain's defaults.
    pub(super) fn configure(&self, endpoint: &EndpointHandle<P>, info: &Info) {
        let mut attrs = info.attrs;
        if attrs.tx.tclass == FI_TC_UNSPEC {
            attrs.tx.tclass = self.attr.tclass;
        }
        let auth_key = info.ep_key.clone().or_else(|| self.auth_key.clone());
        endpoint.with(|endpoint| {
            endpoint.configure(BOTH, &attrs);
            endpoint.bindings.regions.auth_key = auth_key;
        });
    }

    /// The object `fid`, if it is an event queue of this domain's fabric.
    pub(super) fn event_queue(&self, fid: *mut fid) -> Option<&'static Object<EventQueue<P>>> {
        // SAFETY: a fabric opens event queues of no other type.
        unsafe { self.fabric.child(fid) }
    }
}

pub(super) unsafe extern "C" fn open<P: Provider>(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: `fabric` is open, `info` is null or valid, and `out` is null or writable.
    unsafe { open2::<P>(fabric, info, out, 0, context) }
}

pub(super) unsafe extern "C" fn open2<P: Provider>(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    status("fi_domain", || {
        ensure_flags(flags, 0)?;
        // SAFETY: `fabric` is open, `info` is null or valid, and `out` is null or writable.
        let (fabric, info, out) = unsafe {
            let fabric = Object::<Fabric<P>>::of(fabric);
            (fabric, Info::accept(info, fabric)?, Out::for_object(out, "domain")?)
        };
        let (workers, choice) = open_workers::<P>(&info)?;
        if info.attrs.caps & FI_HMEM != 0 {
            let drivers = P::drivers(&host().params::<P>());
            workers.regions.devices.get_or_init(|| Devices::new(drivers).into());
        }
        let address = choice.interface.address;
        let format = Format::new(choice.format, address.is_ipv4());
        // Negotiation drops the `mr_mode` bits, since none is required. A program that opens the
        // domain with some anyway expects them to apply.
        let attr = fi_domain_attr { mr_mode: info.mr_mode, ..info.attrs.domain };
        let terms = Terms::of(&info, choice.format, attr.mr_mode);
        let auth_key = info.domain_key;
        let standby = StandbyThread::new(&workers, attr.data_progress == FI_PROGRESS_AUTO)?;
        let (eq, registered) = (OnceLock::new(), AtomicUsize::new(0));
        let domain =
            Domain { workers, fabric, attr, address, format, auth_key, eq, registered, standby };
        let domain = Object::open(domain, context, out);
        domain.uses(fabric);
        let open = OpenDomain { fid: domain.address(), name: choice.interface.domain, terms };
        opened::add(fabric.address(), choice.interface.fabric, Some(open));
        Ok(())
    })
}

/// Opens the provider's domain on the interface that `info` selects.
pub(super) fn open_workers<P: Provider>(info: &Info) -> Result<(Workers<P>, Choice)> {
    let params = host().params::<P>();
    let choice = select(&P::interfaces(&params)?, &info.request).map_err(invalid)?.remove(0);
    Ok((Workers::new(P::Domain::open(&params, &choice.interface)?), choice))
}
