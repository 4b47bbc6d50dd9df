//! The buffers of a call and their descriptors, as the program passed them.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::NonNull;
use std::slice;

use weft_sys::*;

use super::buffers::{Buffers, Pool};
use crate::error::{Result, cold};
use crate::hmem::staging::Staging;
use crate::hmem::table::{DEVICE, Hmem};

#[derive(Clone, Copy)]
pub(crate) enum Iov<'a> {
    One {
        base: *const u8,
        len: usize,
        desc: usize,
    },
    /// It has no registration. Without `FI_HMEM`, its descriptors may be uninitialised.
    Many(&'a [iovec], *mut *mut c_void),
}

/// An [`Iov`] whose memory is known to be valid.
#[derive(Clone, Copy)]
pub(crate) struct UserIov<'a>(Iov<'a>);

impl<'a> UserIov<'a> {
    /// # Safety
    ///
    /// Each buffer that is not null must be readable until its operation ends or its endpoint has closed,
    /// or with `FI_INJECT` until it is [copied](Buffers::copied). That of a receive must be writable
    /// too, and left alone by everyone else. With `FI_HMEM`, a buffer in device memory has the descriptor
    /// of its region, and a list of descriptors is null or has one for each buffer.
    #[inline(always)]
    pub(crate) unsafe fn new(iov: Iov<'a>) -> Self {
        Self(iov)
    }

    /// The descriptor of the buffer at `index`, or 0.
    #[inline(always)]
    pub(crate) fn desc(self, index: usize, hmem: &Option<Hmem>) -> usize {
        match self.0 {
            Iov::One { desc, .. } => desc,
            Iov::Many(iov, descs) if hmem.is_none() || descs.is_null() || index >= iov.len() => 0,
            // SAFETY: with `FI_HMEM`, the list has one for each buffer.
            Iov::Many(_, descs) => unsafe { *descs.add(index) }.addr(),
        }
    }

    /// The common case: one buffer, which is not null. It must be known to be the host's.
    #[inline(always)]
    pub(crate) fn contiguous(self) -> Option<Buffers> {
        let (base, len, desc) = match self.0 {
            Iov::One { base, len, desc } => (base.cast_mut(), len, desc),
            Iov::Many([one], _) => (one.iov_base.cast(), one.iov_len, 0),
            Iov::Many(..) => return None,
        };
        Some(Buffers::single(NonNull::new(base)?, len, desc))
    }

    pub(crate) fn check(self, pool: &mut Pool, hmem: &Option<Hmem>) -> Result<Buffers> {
        if hmem.is_some() {
            return cold(move || self.check_with_descs(pool, hmem));
        }
        match self.contiguous() {
            Some(buffers) => Ok(buffers),
            None => self.as_list(|iov| Buffers::scattered(iov, pool)),
        }
    }

    fn as_list<T>(self, with: impl FnOnce(&[iovec]) -> T) -> T {
        match self.0 {
            Iov::One { base, len, .. } => {
                with(slice::from_ref(&iovec { iov_base: base.cast_mut().cast(), iov_len: len }))
            }
            Iov::Many(iov, _) => with(iov),
        }
    }

    /// If any buffer is a device's, that device copies them all.
    fn check_with_descs(self, pool: &mut Pool, hmem: &Option<Hmem>) -> Result<Buffers> {
        let mut buffers = self.check(pool, &None)?;
        let Some(devices) = hmem else { return Ok(buffers) };
        let region = self.as_list(|iov| {
            let descs = iov.iter().enumerate().map(|(n, buffer)| (self.desc(n, hmem), buffer));
            let mut named = descs.filter(|&(desc, buffer)| desc >= DEVICE && buffer.iov_len > 0);
            named.try_fold(None, |_, (desc, &iovec { iov_base, iov_len })| {
                let addresses = iov_base.addr()..iov_base.addr().saturating_add(iov_len);
                devices.devices.find(desc, addresses).map(Some)
            })
        })?;
        if let Some(region) = region {
            // SAFETY: the buffers are the operation's until it ends, which drops this.
            let staging =
                unsafe { Staging::new(region, devices.shared().cloned(), buffers.segments()) };
            buffers.set_staging(staging, pool);
        }
        Ok(buffers)
    }
}
