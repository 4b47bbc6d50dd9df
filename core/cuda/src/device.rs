//! The framework's driver and device. A *device* is one context, with one stream of our own.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use weft_core::{Device, Driver, Errno, Error, Extent, MemoryKind, Result};

use crate::api::*;
use crate::context::Context;
use crate::ipc;
use crate::pointer::Pointer;

/// The driver lives in a static, which the `&self` of [`Driver`] does not show.
fn context_of(pointer: &Pointer) -> Result<Context> {
    Context::new(load()?, pointer.context, pointer.ordinal)
}

// SAFETY: only what the driver reports as the host's, and as not managed, is called that.
unsafe impl Driver for Api {
    fn kind(&self) -> MemoryKind {
        MemoryKind::Cuda
    }

    /// The program's own word on the device is of no use: Open MPI gives the current one.
    fn identify(&self, range: Range<usize>) -> Result<Option<u64>> {
        let (first, last) = (Pointer::at(self, range.start)?, Pointer::at(self, range.end - 1)?);
        if first.memory_type == 0 {
            return Err(Errno::INVAL.because(format_args!(
                "the memory at {:#x} is not CUDA's: register the host's as FI_HMEM_SYSTEM",
                range.start
            )));
        }
        if (last.memory_type, last.context) != (first.memory_type, first.context) {
            let cause =
                format!("the {} bytes at {:#x} run past CUDA's memory", range.len(), range.start);
            return Err(Errno::INVAL.because(cause));
        }
        if first.memory_type == MEMORYTYPE_HOST && !first.is_managed {
            return Ok(None);
        }
        // `cudaMemcpy` and `cudaMemset` may return before the bytes are there, and our stream would
        // not wait for them. Memory from `cuMemCreate` does not take this.
        // SAFETY: the attribute is a boolean, of at most this width.
        unsafe {
            let on = (&raw const ON).cast();
            (self.cuPointerSetAttribute)(on, POINTER_SYNC_MEMOPS, range.start as Address);
        }
        context_of(&first).map(|context| Some(context.id))
    }

    fn open(&self, address: usize) -> Result<Box<dyn Device>> {
        Ok(Box::new(Stream::new(context_of(&Pointer::at(self, address)?)?)?))
    }
}

static ON: u32 = 1;

pub(crate) struct Stream {
    pub(crate) context: Arc<Context>,
    handle: Handle,
    failure: OnceLock<Error>,
}

impl Stream {
    /// It does not wait for the program's kernels, which may be waiting for a message.
    pub(crate) fn new(context: Context) -> Result<Self> {
        let mut handle = Handle::default();
        // SAFETY: the call writes one handle.
        unsafe { call_in!(context, cuStreamCreate(&mut handle, STREAM_NON_BLOCKING)) }?;
        Ok(Self { context: context.into(), handle, failure: OnceLock::new() })
    }
}

// SAFETY: a stream runs its copies in order, and `cuStreamSynchronize` returns once they have ended,
// or their context has failed.
unsafe impl Device for Stream {
    unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        let (to, from) = (to as Address, from as Address);
        // SAFETY: the caller keeps both ranges valid.
        unsafe { call_in!(self.context, cuMemcpyAsync(to, from, len, self.handle)) }
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the stream is of this context.
        let waited = unsafe { call_in!(self.context, cuStreamSynchronize(self.handle)) };
        if let Err(error) = waited {
            _ = self.failure.set(error);
        }
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// The pages stay ordinary ones, which the kernel can copy to and from for a socket or a peer.
    unsafe fn pin(&self, memory: Range<usize>) -> Result<()> {
        let (start, flags) = (memory.start as *mut c_void, MEMHOSTREGISTER_PORTABLE);
        // SAFETY: the caller keeps the pages until they are unpinned.
        unsafe { call_in!(self.context, cuMemHostRegister_v2(start, memory.len(), flags)) }
    }

    fn unpin(&self, address: usize) {
        // SAFETY: the driver refuses an address that is not registered.
        _ = unsafe { call_in!(self.context, cuMemHostUnregister(address as *mut c_void)) };
    }

    /// For memory from `cuMemCreate` the pointer's own range is the whole reservation, so this asks
    /// for the one mapping.
    fn extent(&self, address: usize) -> Option<Extent> {
        let pointer = Pointer::at(self.context.api, address).ok()?;
        pointer.sharing?;
        let range = self.context.enter(|api| ipc::mapping_at(api, address as Address)).ok()?;
        Some(Extent { range, id: pointer.buffer_id })
    }

    fn export(&self, extent: &Extent) -> Result<(Vec<u8>, Box<dyn Any + Send>)> {
        self.context.enter(|api| ipc::export(api, extent.range.start))
    }

    fn map(&self, handle: &[u8], len: usize, process: u32) -> Result<(usize, Box<dyn Any + Send>)> {
        ipc::map(&self.context, handle, len, process)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is of this context, and is not used again.
        _ = unsafe { call_in!(self.context, cuStreamDestroy_v2(self.handle)) };
    }
}
