//! Mapping another process's memory.
//!
//! A handle is the driver's 64 bytes for memory from `cuMemAlloc`. For memory from `cuMemCreate` it is
//! the number of a descriptor, which the importer takes from the exporter by `pidfd_getfd`.

use std::any::Any;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use weft_core::{Errno, Result};

use crate::api::*;
use crate::context::Context;
use crate::pointer::{Pointer, Sharing};

const BY_DESCRIPTOR: c_int = MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// The allocation, or the mapping of `cuMemMap`, that has `address`. A context must be current.
pub(crate) fn mapping_at(api: &Api, address: Address) -> Result<Range<usize>> {
    let (mut start, mut len) = (0, 0);
    // SAFETY: the call writes one value of each type.
    unsafe { call!(api, cuMemGetAddressRange_v2(&mut start, &mut len, address)) }?;
    Ok(start as usize..start as usize + len)
}

/// The handle of the allocation that starts at `address`, and what that depends on.
pub(crate) fn export(api: &Api, address: usize) -> Result<(Vec<u8>, Box<dyn Any + Send>)> {
    match Pointer::at(api, address)?.sharing {
        Some(Sharing::IpcHandle) => {
            let mut handle = IpcHandle([0; 64]);
            // SAFETY: the call writes one handle.
            unsafe { call!(api, cuIpcGetMemHandle(&mut handle, address as Address)) }?;
            Ok((handle.0.into(), Box::new(())))
        }
        Some(Sharing::Descriptor) => {
            let (mut physical, mut fd): (_, c_int) = (0, -1);
            // SAFETY: each call writes one value of its type, and the last gives a new descriptor.
            let fd = unsafe {
                call!(api, cuMemRetainAllocationHandle(&mut physical, address as *mut c_void))?;
                let out = (&raw mut fd).cast();
                let exported =
                    call!(api, cuMemExportToShareableHandle(out, physical, BY_DESCRIPTOR, 0));
                (api.cuMemRelease)(physical);
                exported.map(|()| OwnedFd::from_raw_fd(fd))?
            };
            Ok((fd.as_raw_fd().to_ne_bytes().into(), Box::new(fd)))
        }
        None => Err(Errno::INVAL.because("the memory cannot be exported")),
    }
}

/// Maps `len` bytes. Gives their address, and what unmaps them.
pub(crate) fn map(
    context: &Arc<Context>,
    handle: &[u8],
    len: usize,
    process: u32,
) -> Result<(usize, Box<dyn Any + Send>)> {
    if let Ok(handle) = handle.try_into() {
        let opened = Opened::new(context, IpcHandle(handle))?;
        let range = context.enter(|api| mapping_at(api, opened.address))?;
        if len <= range.end - opened.address as usize {
            return Ok((opened.address as usize, Box::new(opened)));
        }
    } else if let Ok(number) = handle.try_into() {
        let fd = take_descriptor(process, c_int::from_ne_bytes(number))?;
        let mut mapped = Reservation::new(context, len)?;
        mapped.extend(len, MEM_ACCESS_FLAGS_PROT_READ, |api, physical| {
            let fd = fd.as_raw_fd() as usize as *mut c_void;
            // SAFETY: the descriptor is open, and the call writes one handle.
            unsafe { call!(api, cuMemImportFromShareableHandle(physical, fd, BY_DESCRIPTOR)) }
        })?;
        return Ok((mapped.address as usize, Box::new(mapped)));
    }
    Err(Errno::INVAL.because("a peer's handle is not of CUDA memory of the length that it gave"))
}

fn take_descriptor(process: u32, fd: c_int) -> Result<OwnedFd> {
    let pid = i32::try_from(process).ok().and_then(Pid::from_raw).ok_or(Errno::INVAL)?;
    let taken = pidfd_open(pid, PidfdFlags::empty())
        .and_then(|pidfd| pidfd_getfd(pidfd, fd, PidfdGetfdFlags::empty()));
    taken.map_err(|cause| {
        Errno::ACCES.because(format_args!(
            "pidfd_getfd on process {process}, which needs the right to trace it: {cause}"
        ))
    })
}

/// An IPC handle that is open.
struct Opened {
    context: Arc<Context>,
    address: Address,
}

impl Opened {
    fn new(context: &Arc<Context>, handle: IpcHandle) -> Result<Self> {
        let (mut address, flags) = (0, IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        // SAFETY: the driver checks the handle, and writes one address.
        unsafe { call_in!(context, cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
        Ok(Self { context: context.clone(), address })
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // SAFETY: it is open, and no copy is under way.
        _ = unsafe { call_in!(self.context, cuIpcCloseMemHandle(self.address)) };
    }
}

/// A range of addresses, and the physical memory that is mapped from its start on.
pub(crate) struct Reservation {
    context: Arc<Context>,
    pub(crate) address: Address,
    len: usize,
    mapped: Vec<usize>,
}

impl Reservation {
    pub(crate) fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the call writes one address.
        unsafe { call_in!(context, cuMemAddressReserve(&mut address, len, 0, 0, 0)) }?;
        Ok(Self { context: context.clone(), address, len, mapped: Vec::new() })
    }

    /// Maps the `len` bytes that `make` gives a handle of. The mapping alone then keeps them.
    pub(crate) fn extend(
        &mut self,
        len: usize,
        flags: c_int,
        make: impl FnOnce(&Api, &mut PhysicalHandle) -> Result<()>,
    ) -> Result<()> {
        let address = self.address + self.mapped.iter().sum::<usize>() as Address;
        let access = Access { location: Location::device(self.context.ordinal), flags };
        self.context.enter(|api| {
            let mut physical = 0;
            make(api, &mut physical)?;
            // SAFETY: the handle is ours, and the driver checks that the addresses are reserved and free.
            unsafe {
                let mapped = call!(api, cuMemMap(address, len, 0, physical, 0));
                (api.cuMemRelease)(physical);
                mapped.map(|()| self.mapped.push(len))?;
                call!(api, cuMemSetAccess(address, len, &access, 1))
            }
        })
    }
}

/// These mappings belong to no context, and outlive a reset.
impl Drop for Reservation {
    fn drop(&mut self) {
        let (api, mut address) = (self.context.api, self.address);
        // SAFETY: the mappings and the addresses are ours, and no copy is under way.
        unsafe {
            for &len in &self.mapped {
                (api.cuMemUnmap)(address, len);
                address += len as Address;
            }
            (api.cuMemAddressFree)(self.address, self.len);
        }
    }
}
