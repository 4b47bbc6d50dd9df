//! A domain's regions of device memory, by descriptor.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use weft_limits::memory;
use weft_sys::*;

use super::driver::{Driver, MemoryKind};
use super::piece::OpenDevice;
use crate::error::{Result, ensure, error};
use crate::sync::lock;

/// The descriptors of device memory are those from here up, so one comparison tells them apart.
pub(crate) const DEVICE: usize = 1 << (usize::BITS - 1);

#[derive(Debug)]
pub(crate) struct DeviceRegion {
    pub(crate) device: Arc<OpenDevice>,
    segments: Vec<Range<usize>>,
    pub(super) closed: AtomicBool,
    /// Whether a peer may have mapped any of it.
    pub(super) exported: AtomicBool,
}

/// What a domain with `FI_HMEM` has.
pub(crate) struct Devices {
    drivers: Vec<&'static dyn Driver>,
    open: Mutex<Vec<(u64, Arc<OpenDevice>)>>,
    regions: Mutex<HashMap<usize, Arc<DeviceRegion>>>,
    /// Whether the log has told of a fall to the staged path.
    fell_back: AtomicBool,
}

impl Devices {
    pub(crate) fn new(drivers: Vec<&'static dyn Driver>) -> Self {
        let (open, regions, fell_back) = Default::default();
        Self { drivers, open, regions, fell_back }
    }

    /// The region of these `segments`, which the program says are of `iface`. With `None` they are the host's.
    pub(crate) fn examine(
        &self,
        iface: u32,
        mut segments: Vec<Range<usize>>,
    ) -> Result<Option<Arc<DeviceRegion>>> {
        let kind = match iface {
            FI_HMEM_SYSTEM => return Ok(None),
            FI_HMEM_CUDA => Some(MemoryKind::Cuda),
            _ => None,
        };
        let driver = self.drivers.iter().find(|driver| Some(driver.kind()) == kind);
        let driver = driver.ok_or_else(|| error!(NOSYS, "there is no driver for iface {iface}"))?;
        segments.retain(|segment| !segment.is_empty());
        let Some(first) = segments.first() else { return Ok(None) };
        let number = driver.identify(first.clone())?;
        for segment in &segments[1..] {
            let same = driver.identify(segment.clone())? == number;
            ensure!(same, INVAL, "the buffers of one region lie on different devices");
        }
        let Some(number) = number else { return Ok(None) };
        let mut open = lock(&self.open);
        let known = open.iter().find(|(it, device)| *it == number && device.kind == driver.kind());
        let device = match known {
            Some((_, device)) => device.clone(),
            None => {
                let device = OpenDevice::new(driver.kind(), driver.open(first.start)?);
                open.push((number, device.clone()));
                device
            }
        };
        memory::grow(|| lock(&self.regions).try_reserve(1))?;
        let (closed, exported) = Default::default();
        Ok(Some(Arc::new(DeviceRegion { device, segments, closed, exported })))
    }

    pub(crate) fn insert(&self, desc: usize, region: Arc<DeviceRegion>) {
        lock(&self.regions).insert(desc, region);
    }

    /// Closes a region. Returns whether peers are to be told.
    pub(crate) fn remove(&self, desc: usize) -> bool {
        let Some(region) = lock(&self.regions).remove(&desc) else { return false };
        region.closed.store(true, SeqCst);
        region.exported.load(SeqCst)
    }

    /// The region that `desc` names, which must hold `buffer`.
    pub(crate) fn find(&self, desc: usize, buffer: Range<usize>) -> Result<Arc<DeviceRegion>> {
        let region = lock(&self.regions).get(&desc).cloned();
        let region = region.ok_or_else(|| error!(INVAL, "desc {desc:#x} is no open region's"))?;
        let holds = |it: &Range<usize>| it.start <= buffer.start && buffer.end <= it.end;
        let inside = region.segments.iter().any(holds);
        ensure!(inside, INVAL, "the buffer at {buffer:#x?} is outside the region of its desc");
        Ok(region)
    }

    /// The device that was opened last. Without one, the process may have no context on any.
    pub(super) fn latest(&self) -> Option<Arc<OpenDevice>> {
        lock(&self.open).last().map(|(_, device)| device.clone())
    }

    /// Logs the first failure to export or to map. Each is survived, and many tend to have one cause.
    pub(super) fn fall_back(&self, cause: &dyn std::fmt::Display) {
        if !self.fell_back.swap(true, SeqCst) {
            tracing::error!("staging device memory through the host, which is slower: {cause}");
        }
    }
}

impl std::fmt::Debug for Devices {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Devices")
    }
}

/// An endpoint's way to its domain's devices.
#[derive(Clone, Debug)]
pub(crate) struct Hmem {
    pub(crate) devices: Arc<Devices>,
    /// `FI_OPT_FI_HMEM_P2P`.
    pub(crate) p2p: i32,
}

impl Hmem {
    pub(crate) fn new(devices: Arc<Devices>) -> Self {
        Self { devices, p2p: FI_HMEM_P2P_ENABLED }
    }

    pub(crate) fn set_p2p(&mut self, value: i32) -> Result<()> {
        let known = (FI_HMEM_P2P_ENABLED..=FI_HMEM_P2P_DISABLED).contains(&value);
        ensure!(known, INVAL, "{value} is no value of FI_OPT_FI_HMEM_P2P");
        ensure!(
            value != FI_HMEM_P2P_REQUIRED,
            OPNOTSUPP,
            "some transfers are staged through the host"
        );
        self.p2p = value;
        Ok(())
    }

    /// The devices, unless the program has forbidden mappings between processes.
    pub(crate) fn shared(&self) -> Option<&Arc<Devices>> {
        (self.p2p != FI_HMEM_P2P_DISABLED).then_some(&self.devices)
    }
}
