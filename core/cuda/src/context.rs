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
    ///
    /// The driver cannot be asked whether a handle is still valid. So a primary context is retained,
    /// and any other is the program's to keep for as long as its domain.
    pub(crate) fn new(api: &'static Api, handle: Handle, ordinal: c_int) -> Result<Self> {
        let mut context = Self { api, handle, id: 0, ordinal, retained: None };
        let (mut device, mut active, mut primary) = (0, 0, Handle::default());
        // SAFETY: each call writes values of their types, and a retain is undone once.
        unsafe {
            call!(api, cuDeviceGet(&mut device, ordinal))?;
            call!(api, cuDevicePrimaryCtxGetState(device, &mut 0, &mut active))?;
            if handle == Handle::default() || active != 0 {
                call!(api, cuDevicePrimaryCtxRetain(&mut primary, device))?;
                match [Handle::default(), primary].contains(&handle) {
                    true => (context.handle, context.retained) = (primary, Some(device)),
                    false => _ = (api.cuDevicePrimaryCtxRelease_v2)(device),
                }
            }
            call!(api, cuCtxGetId(context.handle, &mut context.id))?;
        }
        Ok(context)
    }

    /// Runs `work` in the context. That fails if the program has reset it, and so destroyed all that
    /// was made there.
    pub(crate) fn enter<T>(&self, work: impl FnOnce(&'static Api) -> Result<T>) -> Result<T> {
        // While any thread captures a graph, the default mode would refuse a wait, and spoil the graph.
        let (api, mut id, mut mode) = (self.api, 0, STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the handle is retained or kept by the program, and the call writes one number.
        unsafe { call!(api, cuCtxGetId(self.handle, &mut id)) }?;
        if id != self.id {
            return Err(Errno::IO.because("the program has reset the CUDA context"));
        }
        // SAFETY: the context exists, and the second call swaps one value.
        let relaxed = unsafe {
            call!(api, cuCtxPushCurrent_v2(self.handle))?;
            (api.cuThreadExchangeStreamCaptureMode)(&mut mode) == 0
        };
        let result = work(api);
        // SAFETY: this undoes those two calls, and each writes one value.
        unsafe {
            if relaxed {
                (api.cuThreadExchangeStreamCaptureMode)(&mut mode);
            }
            (api.cuCtxPopCurrent_v2)(&mut Handle::default());
        }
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
