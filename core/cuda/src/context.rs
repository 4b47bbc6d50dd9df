//! A CUDA context, which is current only during our own calls: the thread is the program's.

use std::ffi::c_int;

use weft_core::{Errno, Result};

use crate::api::*;

pub(crate) struct Context {
    pub(crate) api: &'static Api,
    handle: Handle,
    /// It is never reused, as a handle is after `cudaDeviceReset`.
    pub(crate) id: u64,
    pub(crate) ordinal: c_int,
    /// The device whose primary context it is, if that was retained.
    retained: Option<c_int>,
}

impl Context {
    /// The context `handle` on the device `ordinal`, or if that is null, the device's primary one.
    pub(crate) fn new(api: &'static Api, handle: Handle, ordinal: c_int) -> Result<Self> {
        let mut context = Self { api, handle, id: 0, ordinal, retained: None };
        let mut device = 0;
        // SAFETY: each call writes one value of its type.
        unsafe {
            if handle == Handle::default() {
                call!(api, cuDeviceGet(&mut device, ordinal))?;
                call!(api, cuDevicePrimaryCtxRetain(&mut context.handle, device))?;
                context.retained = Some(device);
            }
            call!(api, cuCtxGetId(context.handle, &mut context.id))?;
        }
        Ok(context)
    }

    /// Runs `work` in the context. That fails if the program has destroyed it, and with it all that was
    /// made there.
    pub(crate) fn enter<T>(&self, work: impl FnOnce(&'static Api) -> Result<T>) -> Result<T> {
        let mut id = 0;
        // SAFETY: the driver checks the handle, and writes one number.
        unsafe { call!(self.api, cuCtxGetId(self.handle, &mut id)) }?;
        if id != self.id {
            return Err(Errno::IO.because("the program has reset the CUDA context"));
        }
        // SAFETY: the context exists.
        unsafe { call!(self.api, cuCtxPushCurrent_v2(self.handle)) }?;
        let result = work(self.api);
        // SAFETY: it was pushed, and the call writes one handle.
        unsafe { (self.api.cuCtxPopCurrent_v2)(&mut Handle::default()) };
        result
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(device) = self.retained {
            // SAFETY: this undoes our own retain.
            unsafe { (self.api.cuDevicePrimaryCtxRelease_v2)(device) };
        }
    }
}
