//! `fi_getinfo`, and `fi_info` in both directions.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::net::SocketAddr;
use std::ptr;

use weft_sys::*;

use super::fabric::Fabric;
use super::host::{c_string, host};
use super::object::Object;
use super::opened::{Candidates, Terms};
use super::provider::version_of;
use super::sockaddr::Format;
use super::{Out, log, nic, required, sockaddr, status, string};
use crate::error::ensure;
use crate::info::negotiate::{Attrs, negotiate, settle};
use crate::info::nic::Nic;
use crate::info::select::{Choice, Request, select};
use crate::{Capabilities, Caps, Errno, Error, Provider, Result};

/// The host's flag for a query from a utility provider, which looks for one to layer itself on.
const FROM_UTILITY: u64 = 1 << 59;

/// The bytes of an `fi_domain_attr` that exist in release `version`, as far as they are known.
const fn domain_attr_size(version: u32) -> usize {
    if version < FI_VERSION(1, 20) {
        offset_of!(fi_domain_attr, max_ep_auth_key)
    } else if version < FI_VERSION(2, 0) {
        offset_of!(fi_domain_attr, max_group_id)
    } else if version < FI_VERSION(2, 5) {
        offset_of!(fi_domain_attr, max_cntr_value)
    } else {
        size_of::<fi_domain_attr>()
    }
}

/// A program's `fi_info`, copied out.
#[derive(Default)]
pub(super) struct Info {
    pub(super) attrs: Attrs,
    pub(super) request: Request,
    pub(super) handle: *mut fid,
    fabric: *mut fid_fabric,
    /// `mr_mode` as the program gave it, before negotiation.
    pub(super) mr_mode: c_int,
    pub(super) ep_key: Option<Vec<u8>>,
    pub(super) domain_key: Option<Vec<u8>>,
}

impl Info {
    /// # Safety
    ///
    /// `info` is as a program of API `version` may make it. Any of its pointers may be null.
    unsafe fn read<P: Provider>(info: &fi_info, version: u32) -> Result<Self> {
        let format = info.addr_format;
        let known = format != FI_ADDR_STR || P::CAPABILITIES.string_addresses;
        ensure!(known, INVAL, "addr_format is FI_ADDR_STR; supported: FI_SOCKADDR and its kin");
        // SAFETY: each pointer in `info` is null or valid, for the length beside it if it has one.
        // Only the part of `domain_attr` that both the program and the host know is read.
        unsafe {
            let mut domain = fi_domain_attr::default();
            if !info.domain_attr.is_null() {
                let size = domain_attr_size(version.min(host().version));
                ptr::copy_nonoverlapping(
                    info.domain_attr.cast::<u8>(),
                    (&raw mut domain).cast(),
                    size,
                );
            }
            let attrs = Attrs {
                caps: info.caps,
                tx: info.tx_attr.as_ref().copied().unwrap_or_default(),
                rx: info.rx_attr.as_ref().copied().unwrap_or_default(),
                ep: info.ep_attr.as_ref().copied().unwrap_or_default(),
                domain,
            };
            let name = |name| string(name).map(|name| name.to_string_lossy().into_owned());
            let address = |address: *mut c_void, len| match address.is_null() {
                true => Ok(vec![]),
                false => Format::new(format, true).read(address.cast(), len).map(|it| vec![it]),
            };
            // A key that is too long is not read, and negotiation then refuses it.
            let key = |key: *mut u8, len| {
                let given = !key.is_null() && (1..=P::CAPABILITIES.auth_key_size).contains(&len);
                given.then(|| std::slice::from_raw_parts(key, len).to_vec())
            };
            let request = Request {
                fabric: info.fabric_attr.as_ref().and_then(|fabric| name(fabric.name)),
                domain: name(domain.name),
                format,
                source: address(info.src_addr, info.src_addrlen)?,
                dest: address(info.dest_addr, info.dest_addrlen)?,
            };
            let ep_key = key(attrs.ep.auth_key, attrs.ep.auth_key_size);
            Ok(Self {
                attrs,
                request,
                handle: info.handle,
                fabric: info.fabric_attr.as_ref().map_or(ptr::null_mut(), |attr| attr.fabric),
                mr_mode: domain.mr_mode,
                ep_key,
                domain_key: key(domain.auth_key, domain.auth_key_size),
            })
        }
    }

    /// The `fi_info` that an object is opened with, its attributes negotiated.
    ///
    /// # Safety
    ///
    /// `info` is null, or as the program that opened `fabric` may make it.
    pub(super) unsafe fn accept<P: Provider>(
        info: *const fi_info,
        fabric: &Object<Fabric<P>>,
    ) -> Result<Self> {
        let version = fabric.api_version();
        // SAFETY: `info` is null or a valid `fi_info` of the API version that opened `fabric`.
        let mut info = unsafe { Self::read::<P>(required(info, "info")?, version) }?;
        info.attrs =
            settle(&capabilities::<P>(&info.attrs), &info.attrs, version).map_err(invalid)?;
        Ok(info)
    }
}

/// What the provider has now. Its drivers are looked for only if `FI_HMEM` is `wanted`.
fn capabilities<P: Provider>(wanted: &Attrs) -> Capabilities {
    let mut provider = P::CAPABILITIES;
    let asked = (wanted.caps | wanted.tx.caps | wanted.rx.caps) & FI_HMEM != 0;
    if !asked || P::drivers(&host().params::<P>()).is_empty() {
        provider.caps.remove(Caps::HMEM);
    }
    provider
}

/// A mismatch is `-FI_ENODATA` in `fi_getinfo`, but `-FI_EINVAL` in any other call.
pub(super) fn invalid(error: Error) -> Error {
    Errno::INVAL.because(error)
}

pub(super) unsafe extern "C" fn getinfo<P: Provider>(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    status("fi_getinfo", || {
        if flags & FROM_UTILITY != 0 && !P::CAPABILITIES.layered {
            return Err(Errno::NODATA.into());
        }
        // SAFETY: `hints` is null or a valid `fi_info` of `version`, the names are null or C strings,
        // and `out` is null or writable.
        let (out, node, service, hints) = unsafe {
            let named = !node.is_null() || !service.is_null();
            // An address that the names replace is ignored, and need not be valid.
            let hints = hints.as_ref().map(|&hints| match (named, flags & FI_SOURCE != 0) {
                (true, true) => fi_info { src_addr: ptr::null_mut(), ..hints },
                (true, false) => fi_info { dest_addr: ptr::null_mut(), ..hints },
                (false, _) => hints,
            });
            let hints = hints.map(|hints| Info::read::<P>(&hints, version)).transpose();
            (Out::new(out, "info")?, string(node), string(service), hints)
        };
        let mut info = hints.map_err(|error| Errno::NODATA.because(error))?.unwrap_or_default();
        log::tell_of_misspellings::<P>();
        let interfaces = P::interfaces(&host().params::<P>()).inspect_err(log::tell_user)?;
        let offers = offers::<P>(info.attrs, version)?;
        if node.is_some() || service.is_some() {
            let Request { source, dest, .. } = &mut info.request;
            let named = if flags & FI_SOURCE != 0 { source } else { dest };
            *named = sockaddr::resolve(node, service, flags)?;
        }
        let choices = select(&interfaces, &info.request)?;
        out.set(results(info, &offers, choices)?);
        Ok(())
    })
}

/// A result for each offer on each choice, but for those that an open object in the hints rules out.
fn results(mut info: Info, offers: &[Attrs], choices: Vec<Choice>) -> Result<*mut fi_info> {
    let open = Candidates::new(info.fabric, info.attrs.domain.domain);
    info.attrs = offers[0];
    let served = choices.iter().map(|choice| {
        let terms = Terms::of(&info, choice.format, info.attrs.domain.mr_mode);
        open.serving(&choice.interface, &terms).map(|objects| (choice, objects))
    });
    let served: Vec<_> = served.collect();
    let (best, _) = served.iter().find(|it| it.is_ok()).unwrap_or(&served[0]).clone()?;

    // MPICH and OpenSHMEM spread a host's ranks over all the NICs that they are shown, which works
    // only within one network.
    let nic = |interface: &crate::Interface| {
        (interface.fabric == best.interface.fabric).then(|| Nic::find(&interface.domain))?
    };
    let served: Vec<_> =
        served.into_iter().flatten().map(|it| (it, nic(&it.0.interface))).collect();

    let mut list = List(ptr::null_mut());
    for &attrs in offers.iter().rev() {
        info.attrs = attrs;
        for &((choice, (fabric, domain)), ref nic) in served.iter().rev() {
            list.push_front(&info, choice)?;
            // SAFETY: the host has just allocated it, with all its attributes.
            unsafe {
                let result = &mut *list.0;
                ((*result.fabric_attr).fabric, (*result.domain_attr).domain) = (fabric, domain);
                result.handle = info.handle;
                result.nic = nic.clone().map_or(ptr::null_mut(), nic::open);
            }
        }
    }
    Ok(std::mem::take(&mut list.0))
}

/// The answer for each type of endpoint that meets `hints`, or why the first does not.
fn offers<P: Provider>(hints: Attrs, version: u32) -> Result<Vec<Attrs>> {
    let provider = capabilities::<P>(&hints);
    let ask = |r#type| {
        negotiate(&provider, &Attrs { ep: fi_ep_attr { r#type, ..hints.ep }, ..hints }, version)
    };
    let wanted = |&kind: &u32| [FI_EP_UNSPEC, kind].contains(&hints.ep.r#type);
    let mut met: Vec<_> = P::CAPABILITIES.types().filter(wanted).flat_map(ask).collect();
    if met.is_empty() {
        ask(hints.ep.r#type)?;
    }
    let offered = hints.domain.mr_mode;
    if offered & FI_MR_ALLOCATED != 0 && P::pins_regions(&host().params::<P>()) {
        // GASNet takes these three together, or not at all.
        let modes = offered & (FI_MR_ALLOCATED | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY);
        let modern = met.iter_mut().filter(|it| it.domain.mr_mode != FI_MR_SCALABLE);
        modern.for_each(|it| it.domain.mr_mode |= modes);
    }
    Ok(met)
}

/// The `fi_info` of a connection request. libfabric never sees it, so the provider's name and version
/// are filled in here.
pub(super) fn of_request<P: Provider>(
    given: &Info,
    choice: &Choice,
    handle: *mut fid,
    api_version: u32,
) -> Result<*mut fi_info> {
    let mut list = List(ptr::null_mut());
    list.push_front(given, choice)?;
    // SAFETY: the host has just allocated it, with all its attributes.
    unsafe {
        let fabric = &mut *(*list.0).fabric_attr;
        fabric.prov_name = copy(c_string(P::NAME).as_bytes_with_nul())?.0.cast();
        fabric.prov_version = version_of::<P>();
        fabric.api_version = api_version;
        (*list.0).handle = handle;
    }
    Ok(std::mem::take(&mut list.0))
}

/// Results that have not yet been handed over.
struct List(*mut fi_info);

impl List {
    /// `prov_name` stays null, or libfabric would treat this as a layered provider's result.
    fn push_front(&mut self, given: &Info, choice: &Choice) -> Result<()> {
        // SAFETY: the host has just allocated it, if it is not null.
        let info = unsafe { host().allocate_info().as_mut() }.ok_or(Errno::NOMEM)?;
        info.next = std::mem::replace(&mut self.0, info);

        let name = |name: &str| Ok::<_, Error>(copy(c_string(name).as_bytes_with_nul())?.0.cast());
        let format = Format::new(choice.format, choice.source.is_ipv4());
        let address = |at: Option<SocketAddr>| copy(&at.map_or(vec![], |at| format.encode(at)));
        let Attrs { caps, tx, rx, ep, domain } = given.attrs;
        (info.caps, info.addr_format) = (caps, choice.format);
        (info.src_addr, info.src_addrlen) = address(Some(choice.source))?;
        (info.dest_addr, info.dest_addrlen) = address(choice.dest)?;
        let key = |key: &Option<Vec<u8>>| copy(key.as_deref().unwrap_or_default());
        // SAFETY: the host has allocated each attribute, and `domain_attr` with at least this size.
        // Memory is attached as soon as it is allocated, so that the list frees it.
        unsafe {
            (*info.tx_attr, *info.rx_attr, *info.ep_attr) = (tx, rx, ep);
            let size = domain_attr_size(host().version);
            ptr::copy_nonoverlapping(
                (&raw const domain).cast::<u8>(),
                info.domain_attr.cast(),
                size,
            );
            (*info.ep_attr).auth_key = key(&given.ep_key)?.0.cast();
            (*info.domain_attr).auth_key = key(&given.domain_key)?.0.cast();
            (*info.domain_attr).name = name(&choice.interface.domain)?;
            (*info.fabric_attr).name = name(&choice.interface.fabric)?;
        }
        Ok(())
    }
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the list is null, or the host's allocation and still ours.
        unsafe { host().free_info(self.0) }
    }
}

/// A copy that the host can `free`, and its length. No bytes give null.
fn copy(bytes: &[u8]) -> Result<(*mut c_void, usize)> {
    if bytes.is_empty() {
        return Ok((ptr::null_mut(), 0));
    }
    // SAFETY: the copy goes to a new block of its own length.
    unsafe {
        let block = ptr::NonNull::new(libc::malloc(bytes.len())).ok_or(Errno::NOMEM)?.as_ptr();
        ptr::copy_nonoverlapping(bytes.as_ptr(), block.cast(), bytes.len());
        Ok((block, bytes.len()))
    }
}
