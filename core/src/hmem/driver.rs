//! What the framework needs of a device's driver.

#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;

use crate::error::{Errno, Result};

/// Where the bytes of a buffer are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Memory that the processor can read and write.
    Host,
    /// `FI_HMEM_CUDA`.
    Cuda,
}

/// One maker's driver. A provider names it in [`Provider::drivers`](crate::Provider::drivers), and
/// the framework first calls it when the program registers memory of its kind.
///
/// # Safety
///
/// The processor can reach whatever [`identify`](Self::identify) calls host memory.
pub unsafe trait Driver: Sync {
    /// The kind of memory that it serves.
    fn kind(&self) -> MemoryKind;

    /// A number for the device that has all of `range`, or `None` if that is host memory which the
    /// driver has allocated. Any other memory is an error.
    fn identify(&self, range: Range<usize>) -> Result<Option<u64>>;

    /// Opens the device that has `address`. A domain does so once for each number.
    fn open(&self, address: usize) -> Result<Box<dyn Device>>;
}

/// An allocation of device memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Extent {
    /// Its addresses.
    pub range: Range<usize>,
    /// A number that no other allocation of this process has had.
    pub id: u64,
}

/// Copies to and from a device's memory. The last three methods are optional: with them, the processes
/// of one host can map each other's.
///
/// # Safety
///
/// A copy touches only the bytes that it names, and none once a later [`wait`](Self::wait) has returned.
/// What [`map`](Self::map) gives can be copied from, to its whole length, until it is unmapped.
pub unsafe trait Device: Send + Sync {
    /// Starts a copy, behind the earlier ones. Either address may be the host's.
    ///
    /// # Safety
    ///
    /// Both ranges stay valid, and are left to the copy, until a later [`wait`](Self::wait) returns.
    unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()>;

    /// Waits for all copies. Several operations share a device, so once this has failed it always must.
    fn wait(&self) -> Result<()>;

    /// Lets copies reach this host memory directly.
    ///
    /// # Safety
    ///
    /// It is whole pages, which stay allocated until they are [unpinned](Self::unpin).
    unsafe fn pin(&self, memory: Range<usize>) -> Result<()>;

    /// Undoes that, for the memory that starts at `address`.
    fn unpin(&self, address: usize);

    /// The allocation that has `address` now, if it is of a kind that can be exported.
    fn extent(&self, address: usize) -> Option<Extent> {
        let _ = address;
        None
    }

    /// A handle by which another process can map an allocation, and what must be kept meanwhile.
    fn export(&self, extent: &Extent) -> Result<(Vec<u8>, Box<dyn Any + Send>)> {
        let _ = extent;
        Err(Errno::NOSYS.into())
    }

    /// Maps the `len` bytes that `process` has exported. Gives their address, and what unmaps them when
    /// it is dropped, which is before the device is.
    fn map(&self, handle: &[u8], len: usize, process: u32) -> Result<(usize, Box<dyn Any + Send>)> {
        let _ = (handle, len, process);
        Err(Errno::NOSYS.into())
    }
}
