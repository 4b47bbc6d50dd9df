//! What the driver knows of an address.

use std::ffi::c_int;

use weft_core::Result;

use crate::api::*;

/// All is 0 for memory that is not CUDA's.
pub(crate) struct Pointer {
    pub(crate) memory_type: u64,
    /// Memory from `cuMemCreate` or from a pool has none.
    pub(crate) context: Handle,
    pub(crate) ordinal: c_int,
    pub(crate) buffer_id: u64,
    pub(crate) is_managed: bool,
    pub(crate) sharing: Option<Sharing>,
}

/// How another process can map an allocation.
#[derive(Clone, Copy)]
pub(crate) enum Sharing {
    /// It is from `cuMemAlloc`.
    IpcHandle,
    /// It is from `cuMemCreate`.
    Descriptor,
}

impl Pointer {
    /// This needs no context, and makes none.
    pub(crate) fn at(api: &Api, address: usize) -> Result<Self> {
        const WANTED: [c_int; 8] = [
            POINTER_MEMORY_TYPE,
            POINTER_CONTEXT,
            POINTER_DEVICE_ORDINAL,
            POINTER_BUFFER_ID,
            POINTER_IS_MANAGED,
            POINTER_IS_LEGACY_CUDA_IPC_CAPABLE,
            POINTER_ALLOWED_HANDLE_TYPES,
            POINTER_MEMPOOL_HANDLE,
        ];
        // The header gives few of their widths. CUDA's hosts are little-endian, so a zeroed word suits all.
        let mut values = [0u64; WANTED.len()];
        let places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        let (count, address) = (WANTED.len() as u32, address as Address);
        // SAFETY: there is a place for each attribute, and none is wider than a word.
        match unsafe {
            (api.cuPointerGetAttributes)(count, WANTED.as_ptr(), places.as_ptr(), address)
        } {
            // The program has not used CUDA, so it has none of its memory.
            ERROR_NOT_INITIALIZED => {}
            status => api.check("cuPointerGetAttributes", status)?,
        }
        let [memory_type, context, ordinal, buffer_id, managed, legacy, handle_types, pool] =
            values;
        let by_descriptor = handle_types as c_int & MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR != 0;
        let sharing = match () {
            () if legacy != 0 => Some(Sharing::IpcHandle),
            () if by_descriptor && pool == 0 => Some(Sharing::Descriptor),
            () => None,
        };
        let (context, ordinal) = (Handle(context as usize), ordinal as c_int);
        Ok(Self { memory_type, context, ordinal, buffer_id, is_managed: managed != 0, sharing })
    }
}
