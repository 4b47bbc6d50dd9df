//! `fid_mr`. Local access needs no registration, so only a region that peers may reach is recorded.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use weft_sys::*;

use super::cntr::Cntr;
use super::domain::Domain;
use super::endpoint::Ep;
use super::object::{Class, Object};
use super::{Out, array, status};
use crate::domain::mr::region::{REMOTE, Region};
use crate::error::{ensure, ensure_flags};
use crate::{Provider, Result};

/// Programs pass capability bits along with access rights, so these are accepted and ignored.
const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_COLLECTIVE;

pub(super) struct Mr<P: Provider> {
    domain: &'static Object<Domain<P>>,
    key: u64,
    /// What `fi_mr_desc` gives, and operations then carry as their `Registration`. It is not 0.
    desc: usize,
    /// Whether it allows remote access. Only then is its key unique.
    remote: bool,
}

impl<P: Provider> Class for Mr<P> {
    type Fid = fid_mr;
    const CLASS: usize = FI_CLASS_MR;
    const NAME: &'static str = "memory region";
    /// A region is enabled from the start, and pins no pages.
    const NO_OPS: &'static [c_int] = &[FI_ENABLE, FI_REFRESH];

    fn header(&self, fid: fid) -> fid_mr {
        fid_mr { fid, mem_desc: ptr::without_provenance_mut(self.desc), key: self.key }
    }

    fn close(this: &Object<Self>) {
        if this.remote {
            this.domain.workers.regions.remove(this.key);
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
        }
        this.uses(cntr);
        Ok(())
    }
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
                let (domain, out) = (Object::<Domain<P>>::of(domain), Out::new(out, "mr")?);
                (domain, out, iov, (*attr).access, (*attr).requested_key, (*attr).context)
            };
            ensure_flags(flags, FI_RMA_EVENT)?;
            let unknown = access & !(FI_SEND | FI_RECV | FI_READ | FI_WRITE | REMOTE | KINDS);
            ensure!(unknown == 0, INVAL, "{unknown:#x} is no kind of access");

            let (remote, mut key) = (access & REMOTE != 0, requested);
            if remote {
                let mode = |bit| {
                    domain.attr.mr_mode & !FI_MR_LOCAL == FI_MR_BASIC
                        || domain.attr.mr_mode & bit != 0
                };
                // SAFETY: registered memory stays valid until the region closes, and
                // `Regions::remove` then waits until no endpoint uses it.
                let region = unsafe { Region::new(iov, access, mode(FI_MR_VIRT_ADDR)) }?;
                let chosen = (!mode(FI_MR_PROV_KEY)).then_some(requested);
                key = domain.workers.regions.insert(region, chosen)?;
            }
            let desc = domain.registered.fetch_add(1, Relaxed) + 1;
            Object::open(Self { domain, key, desc, remote }, context, out).uses(domain);
            Ok(())
        })
    }
}
