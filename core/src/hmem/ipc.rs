//! Device memory that the processes of one host map from each other.

#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::driver::Extent;
use super::handle::Handle;
use super::piece::OpenDevice;
use super::staging::{Staging, runs};
use super::table::{DeviceRegion, Devices};
use crate::error::Result;

/// An allocation that a send's bytes lie in. It may outlive the send.
pub struct Allocation {
    extent: Extent,
    handle: Arc<Handle>,
    region: Arc<DeviceRegion>,
    devices: Arc<Devices>,
}

impl Allocation {
    /// The driver is asked each time, since a program may free memory and leave its region open.
    pub(crate) fn at(staging: &mut Staging, address: usize) -> Option<Self> {
        let (region, devices) = (staging.region.clone(), staging.shared.clone()?);
        let extent =
            region.device.device.extent(address).filter(|it| it.range.contains(&address))?;
        let handle = region.device.handles.of(&extent);
        staging.hold(&handle);
        Some(Self { extent, handle, region, devices })
    }

    /// Its addresses and its number.
    pub fn extent(&self) -> &Extent {
        &self.extent
    }

    /// What a local peer can [import](crate::Completions::import), for as long as `self` lives,
    /// or any send that has been asked for this allocation.
    ///
    /// From now on, the close of its region calls [`review_exports`](crate::Endpoint::review_exports).
    pub fn export(&mut self) -> Option<Vec<u8>> {
        // Either a close sees this store, or this sees that the region has closed.
        self.region.exported.store(true, SeqCst);
        if self.region.closed.load(SeqCst) {
            return None;
        }
        let exported = self.handle.get_or_export(|| self.region.device.device.export(&self.extent));
        exported.inspect_err(|error| self.devices.fall_back(error)).ok()
    }

    /// Whether its region is open, and it has not been freed. If not, peers should drop their imports,
    /// which keep the memory from being reused.
    pub fn is_live(&self) -> bool {
        let now = || self.region.device.device.extent(self.extent.range.start);
        !self.region.closed.load(SeqCst) && now().as_ref() == Some(&self.extent)
    }
}

/// A peer's allocation. It is mapped from its first use until it is dropped.
pub struct Import {
    handle: Vec<u8>,
    len: usize,
    process: u32,
    mapping: Option<Mapping>,
    /// Whether it could not be mapped, which is not tried again.
    failed: bool,
}

struct Mapping {
    address: usize,
    /// It is dropped before the device.
    _unmaps: Box<dyn Any + Send>,
    device: Arc<OpenDevice>,
}

impl Import {
    pub(crate) fn new(handle: &[u8], len: usize, process: u32) -> Self {
        Self { handle: handle.to_vec(), len, process, mapping: None, failed: false }
    }

    /// The addresses at which `device` reaches those bytes of it.
    fn map(
        &mut self,
        devices: &Devices,
        device: &Arc<OpenDevice>,
        part: Range<usize>,
    ) -> Option<Range<usize>> {
        if self.failed || part.start > part.end || part.end > self.len {
            return None;
        }
        self.mapping.take_if(|mapping| !Arc::ptr_eq(&mapping.device, device));
        if self.mapping.is_none() {
            let mapped = device.device.map(&self.handle, self.len, self.process);
            self.failed = mapped.is_err();
            let (address, _unmaps) = mapped.inspect_err(|error| devices.fall_back(error)).ok()?;
            self.mapping = Some(Mapping { address, _unmaps, device: device.clone() });
        }
        self.mapping.as_ref().map(|it| it.address + part.start..it.address + part.end)
    }
}

/// Copies `parts` into `segments`, by `device` or else by any that is open.
///
/// # Safety
///
/// The segments are a receive's.
pub(crate) unsafe fn pull<'a>(
    devices: &Devices,
    device: Option<Arc<OpenDevice>>,
    segments: &[Range<usize>],
    parts: impl Iterator<Item = (&'a mut Import, Range<usize>)>,
) -> Option<()> {
    let device = device.or_else(|| devices.latest())?;
    let sources = parts.map(|(import, part)| import.map(devices, &device, part));
    let sources: Vec<_> = sources.collect::<Option<_>>()?;
    let start = || -> Result<()> {
        let mut offset = 0;
        for source in &sources {
            let mut from = source.start;
            for run in runs(segments, offset..offset + source.len()) {
                // SAFETY: the run is the receive's, the source is mapped, and both outlast the wait.
                unsafe { device.device.copy(run.start, from, run.len()) }?;
                from += run.len();
            }
            offset += source.len();
        }
        Ok(())
    };
    start().and(device.device.wait()).inspect_err(|error| devices.fall_back(error)).ok()
}
