//! `fid_mr`. Local access needs no registration, so only a region that peers may reach has its key recorded.

use std::ffi::{c_int, c_void};
use std::num::NonZeroU64;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use weft_sys::*;

use super::cntr::Cntr;
use super::domain::Domain;
use super::endpoint::Ep;
use super::object::{Class, Object, unknown_command};
use super::{Out, array, give, required, status};
use crate::domain::mr::region::{REMOTE, Region};
use crate::error::{ensure, ensure_flags, error};
use crate::hmem::table::DEVICE;
use crate::{Errno, MAX_IOV, Provider, Result};

/// Programs pass capability bits along with access rights, so these are accepted and ignored.
const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_COLLECTIVE;

pub(super) struct Mr<P: Provider> {
    domain: &'static Object<Domain<P>>,
    key: u64,
    /// What `fi_mr_desc` gives, and operations then carry as their `Registration`.
    desc: NonZeroU64,
    /// Whether it allows remote access. Only then is its key unique.
    remote: bool,
    /// Its addresses, which those of a sub-region must lie in.
    segments: [Range<usize>; MAX_IOV],
}

impl<P: Provider> Class for Mr<P> {
    type Fid = fid_mr;
    const CLASS: usize = FI_CLASS_MR;
    const NAME: &'static str = "memory region";

    fn header(&self, fid: fid) -> fid_mr {
        fid_mr {
            fid,
            mem_desc: ptr::without_provenance_mut(self.desc.get() as usize),
            key: self.key,
        }
    }

    fn close(this: &Object<Self>) {
        this.domain.workers.regions.leases.remove(this.desc);
        if this.remote {
            this.domain.workers.regions.remove(this.key);
        }
        if let desc @ DEVICE.. = this.desc.get() as usize {
            this.domain.workers.regions.remove_device(desc);
        }
    }

    unsafe fn bind(this: &'static Object<Self>, other: *mut fid, flags: u64) -> Result<()> {
        // SAFETY: a domain opens counters and endpoints of no other types.
        let (cntr, ep) =
            unsafe { (this.domain.child::<Cntr<P>>(other), this.domain.child::<Ep<P>>(other)) };
        let Some(cntr) = cntr else {
            // Every endpoint of the domain serves the region already.
            ensure!(
                ep.is_some(),
                INVAL,
                "the object is no counter or endpoint of the region's domain"
            );
            return Ok(());
        };
        ensure!(flags == FI_REMOTE_WRITE, BADFLAGS, "a region counts FI_REMOTE_WRITE alone");
        let workers = &this.domain.workers;
        if let Some(region) = workers.regions.get(this.key).filter(|_| this.remote) {
            cntr.handle.bind_region(workers, &region)?;
            workers.regions.leases.refresh(this.desc);
        }
        this.uses(cntr);
        Ok(())
    }

    unsafe fn control(
        this: &'static Object<Self>,
        command: c_int,
        argument: *mut c_void,
    ) -> Result<()> {
        match command {
            // A region is enabled from the start.
            FI_ENABLE => Ok(()),
            FI_REFRESH => {
                this.domain.workers.regions.leases.refresh(this.desc);
                Ok(())
            }
            // SAFETY: the argument is an `fi_mr_raw_attr`, whose key is null or has its size.
            FI_GET_RAW_MR => unsafe {
                let &fi_mr_raw_attr { flags, base_addr, raw_key, key_size } =
                    required(argument.cast(), "the argument")?;
                ensure_flags(flags, 0)?;
                let by_address = has_mode(this.domain, FI_MR_VIRT_ADDR);
                let origin = if by_address { this.segments[0].start as u64 } else { 0 };
                Out::new(base_addr, "base_addr")?.set(origin);
                // Programs pass a short buffer to learn the size, so this error is not logged.
                let whole = give(&this.key.to_le_bytes(), raw_key, key_size)?;
                whole.then_some(()).ok_or(Errno::TOOSMALL.into())
            },
            _ => Err(unknown_command::<Self>(command)),
        }
    }
}

/// `fi_mr_map_raw`. A raw key is the bytes of the key itself.
///
/// # Safety
///
/// `raw_key` is null or has `key_size` bytes, and `key` is null or writable.
pub(super) unsafe fn map_raw(map: &fi_mr_map_raw) -> Result<()> {
    let &fi_mr_map_raw { flags, raw_key, key_size, key, .. } = map;
    ensure_flags(flags, 0)?;
    // SAFETY: `raw_key` is null or has `key_size` bytes, and `key` is null or writable.
    let (raw, out) = unsafe { (array(raw_key, key_size, "raw_key")?, Out::new(key, "key")?) };
    let raw = raw.try_into().map_err(|_| error!(INVAL, "a raw key has 8 bytes, not {key_size}"))?;
    out.set(u64::from_le_bytes(raw));
    Ok(())
}

fn has_mode<P: Provider>(domain: &Domain<P>, bit: c_int) -> bool {
    domain.attr.mr_mode & !FI_MR_LOCAL == FI_MR_BASIC || domain.attr.mr_mode & bit != 0
}

fn addresses(iov: &iovec) -> Range<usize> {
    iov.iov_base.addr()..iov.iov_base.addr().saturating_add(iov.iov_len)
}

impl<P: Provider> Mr<P> {
    pub(super) const OPS: fi_ops_mr = fi_ops_mr {
        reg: Some(Self::reg),
        regv: Some(Self::regv),
        regattr: Some(Self::regattr),
        ..fi_ops_mr::ENOSYS
    };

    unsafe extern "C" fn reg(
        domain: *mut fid,
        base: *const c_void,
        len: usize,
        access: u64,
        offset: u64,
        key: u64,
        flags: u64,
        out: *mut *mut fid_mr,
        context: *mut c_void,
    ) -> c_int {
        let iov = iovec { iov_base: base.cast_mut(), iov_len: len };
        // SAFETY: `domain` is open, `out` is null or writable, and the buffer outlives the region.
        unsafe { Self::regv(domain, &iov, 1, access, offset, key, flags, out, context) }
    }

    unsafe extern "C" fn regv(
        domain: *mut fid,
        mr_iov: *const iovec,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        flags: u64,
        out: *mut *mut fid_mr,
        context: *mut c_void,
    ) -> c_int {
        let attr = fi_mr_attr {
            mr_iov,
            iov_count,
            access,
            offset,
            requested_key,
            context,
            ..Default::default()
        };
        // SAFETY: `domain` is open, `mr_iov` is null or has `iov_count` buffers that outlive the
        // region, and `out` is null or writable.
        unsafe { Self::regattr(domain, &attr, flags, out) }
    }

    /// The authorization key of a new region: its own, or else its domain's.
    ///
    /// # Safety
    ///
    /// `attr` has the size of the program's API version, and its key is null or has its size.
    unsafe fn auth_key(domain: &Domain<P>, attr: *const fi_mr_attr) -> Result<Option<Vec<u8>>> {
        let (known, limit) =
            (domain.fabric.api_version() >= FI_VERSION(1, 5), P::CAPABILITIES.auth_key_size);
        // SAFETY: the fields are read only if the program's version has them.
        unsafe {
            let size = if known { (*attr).auth_key_size } else { 0 };
            ensure!(size <= limit, INVAL, "auth_key_size is {size}; supported: at most {limit}");
            match size {
                0 => Ok(domain.auth_key.clone()),
                _ => Ok(Some(array((*attr).auth_key, size, "auth_key")?.to_vec())),
            }
        }
    }

    /// The region that `iov` is to be a sub-region of, if any.
    ///
    /// # Safety
    ///
    /// `attr` has the size of the program's API version.
    unsafe fn base(
        domain: &Object<Domain<P>>,
        attr: *const fi_mr_attr,
        iov: &[iovec],
    ) -> Result<Option<&'static Object<Self>>> {
        // SAFETY: the field is read only if the program's version has it.
        let base =
            (domain.fabric.api_version() >= FI_VERSION(2, 0)).then(|| unsafe { (*attr).base_mr });
        let Some(base) = base.filter(|base| !base.is_null()) else { return Ok(None) };
        // SAFETY: a domain opens regions of no other type.
        let base = unsafe { domain.child::<Self>(base.cast_mut().cast()) };
        let base = base.ok_or_else(|| error!(INVAL, "base_mr is no region of this domain"))?;
        let within = |part: Range<usize>| {
            base.segments.iter().any(|whole| whole.start <= part.start && part.end <= whole.end)
        };
        ensure!(iov.iter().map(addresses).all(within), INVAL, "the region is not within base_mr");
        Ok(Some(base))
    }

    unsafe extern "C" fn regattr(
        domain: *mut fid,
        attr: *const fi_mr_attr,
        flags: u64,
        out: *mut *mut fid_mr,
    ) -> c_int {
        status("fi_mr_reg", || {
            ensure!(!attr.is_null(), INVAL, "attr is null");
            // SAFETY: `domain` is open, `mr_iov` is null or has `iov_count` elements, and `out` is
            // null or writable. Only fields of `attr` that every API version has are read.
            let (domain, out, iov, access, requested, context) = unsafe {
                let (count, limit) = ((*attr).iov_count, P::CAPABILITIES.iov_limit);
                ensure!(count <= limit, INVAL, "{count} buffers exceed mr_iov_limit, {limit}");
                ensure!((*attr).offset == 0, INVAL, "offset is reserved, and must be 0");
                let iov = array((*attr).mr_iov, count, "iov")?;
                let (domain, out) = (Object::<Domain<P>>::of(domain), Out::for_object(out, "mr")?);
                (domain, out, iov, (*attr).access, (*attr).requested_key, (*attr).context)
            };
            // The driver is asked what the memory is, whatever these say.
            let hints = domain.devices().map_or(0, |_| FI_HMEM_DEVICE_ONLY | FI_HMEM_HOST_ALLOC);
            ensure_flags(flags, FI_RMA_EVENT | hints)?;
            let unknown = access & !(FI_SEND | FI_RECV | FI_READ | FI_WRITE | REMOTE | KINDS);
            ensure!(unknown == 0, INVAL, "{unknown:#x} is no kind of access");

            // SAFETY: `attr` is the program's, and its key is null or has its size.
            let (auth_key, base) =
                unsafe { (Self::auth_key(domain, attr)?, Self::base(domain, attr, iov)?) };

            let on_device = match domain.devices() {
                Some(it) => {
                    // SAFETY: an API version that has `FI_HMEM` has this field.
                    it.examine(unsafe { (*attr).iface }, iov.iter().map(addresses).collect())?
                }
                None => None,
            };

            domain.reserve_user()?;
            let number = domain.registered.fetch_add(1, Relaxed) as u64;
            let kind = if on_device.is_some() { DEVICE as u64 } else { 0 };
            let desc = NonZeroU64::MIN.saturating_add(number) | kind;
            let (remote, mut key) = (access & REMOTE != 0, requested);
            if remote {
                let mode = |bit| has_mode(domain, bit);
                // SAFETY: registered memory stays valid until the region closes, and
                // `Regions::remove` then waits until no endpoint uses it.
                let mut region = unsafe { Region::new(iov, access, mode(FI_MR_VIRT_ADDR)) }?;
                (region.id, region.auth_key) = (Some(desc), auth_key);
                on_device.iter().for_each(|it| region.set_device(it.device.clone()));
                let chosen = (!mode(FI_MR_PROV_KEY)).then_some(requested);
                key = domain.workers.regions.insert(region, chosen)?;
                domain.standby.on_region(&domain.workers);
            }
            match domain.devices().zip(on_device) {
                Some((devices, region)) => devices.insert(desc.get() as usize, region),
                // The program may map other pages there, which a device would not follow.
                None if !has_mode(domain, FI_MR_ALLOCATED) => {}
                // SAFETY: it is the host's, and stays the program's until the region closes.
                None => unsafe { domain.workers.regions.leases.insert(desc, iov) },
            }
            let segments = std::array::from_fn(|n| iov.get(n).map_or(0..0, addresses));
            let mr = Object::open(Self { domain, key, desc, remote, segments }, context, out);
            mr.uses(domain);
            base.into_iter().for_each(|base| mr.uses(base));
            Ok(())
        })
    }
}
