//! A GPU and its memory, for tests, benchmarks and diagnosis. Unlike the rest, this makes a context.

use std::ffi::{CStr, c_int};
use std::ops::Range;
use std::sync::Arc;

use weft_core::{Device, Errno, Result};

use crate::api::*;
use crate::context::Context;
use crate::device::Stream;
use crate::ipc::Reservation;

/// The first GPU that the process sees, in its primary context. A forked child cannot use CUDA.
#[derive(Clone)]
pub struct Gpu(Arc<Stream>);

/// The call that allocates memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocator {
    /// `cuMemAlloc`, as behind `cudaMalloc`.
    Plain,
    /// `cuMemCreate`, in parts of at least this many bytes, as in PyTorch's expandable segments.
    Virtual(usize),
    /// `cuMemAllocManaged`.
    Managed,
}

/// Memory of a GPU. It is freed when it is dropped.
pub struct Memory {
    gpu: Gpu,
    range: Range<usize>,
    reservation: Option<Reservation>,
}

/// The newest CUDA that the driver supports, as its major and minor version.
pub fn version() -> Result<(i32, i32)> {
    let (api, mut version) = (load()?, 0);
    // SAFETY: the call writes one number.
    unsafe { call!(api, cuDriverGetVersion(&mut version)) }?;
    Ok((version / 1000, version % 1000 / 10))
}

/// The names of the GPUs that the process sees. This initialises CUDA, but makes no context.
pub fn names() -> Result<Vec<String>> {
    let (api, mut count) = (load()?, 0);
    // SAFETY: the calls write one number.
    unsafe { call!(api, cuInit(0)).and_then(|()| call!(api, cuDeviceGetCount(&mut count))) }?;
    let name = |ordinal| {
        let (mut device, mut name) = (0, [0u8; 256]);
        // SAFETY: the calls write one number, and a string that leaves the last byte 0.
        unsafe {
            call!(api, cuDeviceGet(&mut device, ordinal))?;
            call!(api, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
        }
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    };
    (0..count).map(name).collect()
}

impl Gpu {
    /// Initialises CUDA.
    pub fn open() -> Result<Self> {
        let api = load()?;
        // SAFETY: it takes no pointer.
        unsafe { call!(api, cuInit(0)) }?;
        Ok(Self(Stream::new(Context::new(api, Handle::default(), 0)?)?.into()))
    }

    /// The bytes that are free, for all processes together.
    pub fn free_bytes(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call writes two numbers.
        unsafe { call_in!(self.0.context, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }

    /// Allocates `len` bytes, which must not be none.
    pub fn allocate(&self, len: usize, allocator: Allocator) -> Result<Memory> {
        let (context, mut address, mut reservation) = (&self.0.context, 0, None);
        match allocator {
            // SAFETY: the call writes one address.
            Allocator::Plain => unsafe { call_in!(context, cuMemAlloc_v2(&mut address, len)) }?,
            // SAFETY: the call writes one address.
            Allocator::Managed => unsafe {
                call_in!(context, cuMemAllocManaged(&mut address, len, MEM_ATTACH_GLOBAL))
            }?,
            Allocator::Virtual(part) => {
                address = reservation.insert(self.reserve(len, part)?).address
            }
        }
        Ok(Memory {
            gpu: self.clone(),
            range: address as usize..address as usize + len,
            reservation,
        })
    }

    fn reserve(&self, len: usize, part: usize) -> Result<Reservation> {
        let (context, mut unit) = (&self.0.context, 0);
        let properties = Properties {
            kind: MEM_ALLOCATION_TYPE_PINNED,
            handle_types: MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            location: Location::device(context.ordinal),
            unused: [0; 2],
        };
        // SAFETY: the call reads the properties, and writes one number.
        unsafe { call!(context.api, cuMemGetAllocationGranularity(&mut unit, &properties, 0)) }?;
        let part = part.min(len).max(1).next_multiple_of(unit);
        let mut reservation = Reservation::new(context, len.next_multiple_of(part))?;
        for _ in 0..len.div_ceil(part) {
            // SAFETY: the call reads the properties, and writes one handle.
            reservation.extend(part, MEM_ACCESS_FLAGS_PROT_READWRITE, |api, physical| unsafe {
                call!(api, cuMemCreate(physical, part, &properties, 0))
            })?;
        }
        Ok(reservation)
    }
}

impl Memory {
    /// Its addresses, which the processor cannot touch.
    pub fn raw(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.range.start as *mut u8, self.range.len())
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.address(offset, bytes.len())?;
        // SAFETY: both ranges are valid.
        unsafe { self.copy(to, bytes.as_ptr().expose_provenance(), bytes.len()) }
    }

    /// A copy of the bytes in `range`.
    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let (from, mut bytes) = (self.address(range.start, range.len())?, vec![0; range.len()]);
        // SAFETY: both ranges are valid.
        unsafe { self.copy(bytes.as_mut_ptr().expose_provenance(), from, range.len()) }?;
        Ok(bytes)
    }

    fn address(&self, offset: usize, len: usize) -> Result<usize> {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.range.len());
        fits.then(|| self.range.start + offset).ok_or(Errno::INVAL.into())
    }

    /// # Safety
    ///
    /// Both ranges are valid.
    unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: they stay so until the wait has returned.
        unsafe { self.gpu.0.copy(to, from, len) }.and_then(|()| self.gpu.0.wait())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.reservation.is_none() {
            // SAFETY: the memory is ours, and no copy of ours is under way.
            _ = unsafe { call_in!(self.gpu.0.context, cuMemFree_v2(self.range.start as Address)) };
        }
    }
}
