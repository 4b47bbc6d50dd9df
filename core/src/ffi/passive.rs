//! `fid_pep`, and the handles of its connection requests. A passive endpoint has no `fid_domain`, so
//! it opens a private domain of the provider.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::{Mutex, OnceLock};
use std::{ptr, slice};

use hashbrown::HashMap;
use weft_sys::*;

use super::cm::cm_data;
use super::domain::open_workers;
use super::eq::EventQueue;
use super::fabric::Fabric;
use super::info::{self, Info};
use super::object::{Class, Object};
use super::options::{Configurable, Options};
use super::sockaddr::Format;
use super::{Out, status, table};
use crate::error::{ensure, error};
use crate::info::select::Choice;
use crate::sync::lock;
use crate::worker::domain::Workers;
use crate::worker::endpoint::{EndpointHandle, WeakEndpoint};
use crate::{CmStep, ConnRequest, Domain as _, EndpointConfig, Error, Provider, Purpose, Result};

pub(super) struct Pep<P: Provider> {
    fabric: &'static Object<Fabric<P>>,
    workers: Workers<P>,
    handle: EndpointHandle<P>,
    weak: WeakEndpoint<P>,
    /// The `fi_info` that it was opened with, which is the template for its requests' own.
    info: Info,
    choice: Mutex<Choice>,
    eq: OnceLock<&'static Object<EventQueue<P>>>,
}

/// A connection request that is yet to be answered.
pub(super) struct Request<P: Provider> {
    pub(super) request: ConnRequest,
    /// Another thread may close the passive endpoint while this one answers.
    pep: WeakEndpoint<P>,
}

/// The open requests of a fabric. The `handle` of a request's `fi_info` lasts until the request is
/// answered, or its passive endpoint closes.
pub(super) struct Requests<P: Provider> {
    /// By the address of the handle. A program may pass a stale one, so it is never dereferenced.
    open: HashMap<usize, (Box<fid>, Request<P>)>,
    handles: HashMap<ConnRequest, usize>,
}

impl<P: Provider> Default for Requests<P> {
    fn default() -> Self {
        Self { open: HashMap::new(), handles: HashMap::new() }
    }
}

impl<P: Provider> Requests<P> {
    /// The handle of `request`, which is made if it has none.
    fn handle(&mut self, request: ConnRequest, pep: WeakEndpoint<P>) -> *mut fid {
        let address = *self.handles.entry(request).or_insert_with(|| {
            let (context, ops) = (ptr::null_mut(), table(&fi_ops::ENOSYS));
            let mut handle = Box::new(fid { fclass: FI_CLASS_CONNREQ, context, ops });
            let address = (&raw mut *handle).expose_provenance();
            self.open.insert(address, (handle, Request { request, pep }));
            address
        });
        ptr::with_exposed_provenance_mut(address)
    }

    fn retire_all(&mut self, pep: &WeakEndpoint<P>) {
        for (_, (_, Request { request, .. })) in self.open.extract_if(|_, it| it.1.pep == *pep) {
            self.handles.remove(&request);
        }
    }
}

impl<P: Provider> Request<P> {
    pub(super) fn find(fabric: &Fabric<P>, handle: *mut fid) -> Result<Self> {
        let requests = lock(&fabric.requests);
        let (_, found) = requests.open.get(&handle.addr()).ok_or_else(no_request)?;
        Ok(Self { request: found.request, pep: found.pep.clone() })
    }

    pub(super) fn refer(&self, to: SocketAddr) -> Result<()> {
        self.pep.manage(CmStep::Refer(self.request, to)).ok_or_else(no_request)?
    }

    fn reject(&self, data: &[u8]) -> Result<()> {
        self.pep.manage(CmStep::Reject(self.request, data)).ok_or_else(no_request)?
    }

    pub(super) fn retire(fabric: &Fabric<P>, request: ConnRequest) {
        let mut requests = lock(&fabric.requests);
        if let Some(handle) = requests.handles.remove(&request) {
            requests.open.remove(&handle);
        }
    }
}

fn no_request() -> Error {
    error!(INVAL, "the handle is no open connection request")
}

impl<P: Provider> Class for Pep<P> {
    type Fid = fid_pep;
    const CLASS: usize = FI_CLASS_PEP;
    const NAME: &'static str = "passive endpoint";
    /// Requests wait in the event queue, which has no limit, so there is no backlog to set.
    const NO_OPS: &'static [c_int] = &[FI_BACKLOG];

    fn header(&self, fid: fid) -> fid_pep {
        fid_pep { fid, ops: table(&Options::<Self>::OPS), cm: table(&Self::CM) }
    }

    fn close(this: &Object<Self>) {
        // SAFETY: this is the object's last call, and its handle has no clones.
        unsafe { EndpointHandle::close(&this.workers, slice::from_ref(&this.handle)) };
        if let Some(eq) = this.eq.get() {
            eq.detach(&this.workers, this.address());
        }
        lock(&this.fabric.requests).retire_all(&this.weak);
    }

    unsafe fn bind(this: &'static Object<Self>, other: *mut fid, _flags: u64) -> Result<()> {
        // SAFETY: a fabric opens event queues of no other type.
        let eq = unsafe { this.fabric.child::<EventQueue<P>>(other) };
        let eq = eq.ok_or_else(|| error!(INVAL, "the object is no event queue of the fabric"))?;
        ensure!(this.eq.set(eq).is_ok(), INVAL, "the endpoint already has an event queue");
        eq.handle.attach(&this.workers, &this.handle, this.address());
        this.uses(eq);
        Ok(())
    }
}

impl<P: Provider> Configurable for Pep<P> {
    fn option(&self, name: c_int) -> Option<usize> {
        self.handle.with(|endpoint| endpoint.size_option(name))
    }

    fn set_option(&self, name: c_int, value: usize) -> Result<()> {
        self.handle.with(|endpoint| endpoint.set_size_option(name, value))
    }

    fn format(&self) -> Format {
        let Choice { format, source, .. } = *lock(&self.choice);
        Format::new(format, source.is_ipv4())
    }

    fn name(&self) -> Result<SocketAddr> {
        Ok(self.handle.address())
    }

    fn rename(&self, address: SocketAddr) -> Result<()> {
        let config = config(&self.info, self.format().check(address)?);
        self.handle.rename(&self.workers, &config)
    }
}

fn config(info: &Info, address: SocketAddr) -> EndpointConfig<'_> {
    let auth_key = info.ep_key.as_deref().or(info.domain_key.as_deref());
    EndpointConfig { address, auth_key, purpose: Purpose::Passive }
}

pub(super) unsafe extern "C" fn open<P: Provider>(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_pep,
    context: *mut c_void,
) -> c_int {
    status("fi_passive_ep", || {
        ensure!(
            P::CAPABILITIES.types().any(|it| it == FI_EP_MSG),
            NOSYS,
            "the provider has no FI_EP_MSG"
        );
        // SAFETY: `fabric` is open, `info` is null or valid, and `out` is null or writable.
        let (fabric, info, out) = unsafe {
            let fabric = Object::<Fabric<P>>::of(fabric);
            (fabric, Info::accept(info, fabric)?, Out::for_object(out, "pep")?)
        };
        ensure!(info.attrs.ep.r#type == FI_EP_MSG, INVAL, "a passive endpoint is of FI_EP_MSG");
        let (workers, choice) = open_workers::<P>(&info)?;
        let provider = workers.with_provider(|it| it.endpoint(&config(&info, choice.source)))?;
        let (handle, choice) = (EndpointHandle::new(&workers, provider, 0), choice.into());
        let (weak, eq) = (handle.downgrade(), OnceLock::new());
        Object::open(Pep { fabric, workers, handle, weak, info, choice, eq }, context, out)
            .uses(fabric);
        Ok(())
    })
}

impl<P: Provider> Pep<P> {
    /// Opens a handle for `request`, and gives the `fi_info` that names it.
    pub(super) fn describe(&self, request: ConnRequest) -> Result<*mut fi_info> {
        let handle = lock(&self.fabric.requests).handle(request, self.weak.clone());
        let mut choice = lock(&self.choice);
        choice.dest = Some(request.peer);
        info::of_request::<P>(&self.info, &choice, handle, self.fabric.api_version())
    }

    /// Gives its address up, for an active endpoint to take. It moves to a port that nobody knows,
    /// where it waits to be closed.
    pub(super) fn vacate(&self) -> Result<SocketAddr> {
        let address = self.name()?;
        self.rename(SocketAddr::new(address.ip(), 0)).map(|()| address)
    }

    const CM: fi_ops_cm =
        fi_ops_cm { listen: Some(Self::listen), reject: Some(Self::reject), ..Options::<Self>::CM };

    unsafe extern "C" fn listen(pep: *mut fid_pep) -> c_int {
        status("fi_listen", || {
            // SAFETY: `pep` is an open passive endpoint.
            let pep = unsafe { Object::<Self>::of(pep) };
            ensure!(pep.eq.get().is_some(), NOEQ, "no event queue is bound");
            lock(&pep.choice).source = pep.name()?;
            pep.handle.start(|endpoint| {
                endpoint.listen();
                Ok(())
            })
        })
    }

    unsafe extern "C" fn reject(
        pep: *mut fid_pep,
        handle: *mut fid,
        data: *const c_void,
        len: usize,
    ) -> c_int {
        status("fi_reject", || {
            // SAFETY: `pep` is open, and `data` is null or has `len` bytes.
            let (fabric, data) =
                unsafe { (Object::<Self>::of(pep).fabric, cm_data::<P>(data, len)?) };
            let found = Request::find(fabric, handle)?;
            found.reject(data)?;
            Request::retire(fabric, found.request);
            Ok(())
        })
    }
}
