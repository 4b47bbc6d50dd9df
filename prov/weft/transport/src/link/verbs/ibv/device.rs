//! Devices, their ports, and their asynchronous events.

use std::ffi::CStr;
use std::mem::{self, MaybeUninit};
use std::net::Ipv6Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rdma_sys::*;

use super::library::Library;
use super::{Handle, VerbsError, check};
use crate::link::sys::last_errno;

/// `IBV_LINK_LAYER_ETHERNET` and `IBV_QPF_GRH_REQUIRED`, which `rdma-sys` lacks.
const ETHERNET: u8 = 2;
const GRH_REQUIRED: u8 = 1;

const HOP_LIMIT: u8 = 64;

/// A port's link layer and RoCE version. Only ports with the same can be connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fabric {
    RoceV2,
    RoceV1,
    InfiniBand,
}

/// An entry of a port's table of partition keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Partition {
    pub(crate) index: u16,
    pub(crate) key: u16,
}

impl Partition {
    /// The bit of a key that marks a full member. Two limited members cannot reach each other.
    pub(crate) const FULL_MEMBER: u16 = 1 << 15;

    pub(crate) const DEFAULT: Self = Self { index: 0, key: 0xffff };
}

/// A port, with one entry of its GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    pub(crate) active: bool,
    pub(crate) fabric: Fabric,
    pub(crate) lid: u16,
    pub(crate) gid: Ipv6Addr,
    pub(crate) gid_index: u8,
    /// Whether its packets need a global route header.
    pub(crate) global: bool,
    pub(crate) mtu: u16,
    pub(crate) max_message: u32,
    /// The LID of its subnet manager.
    pub(crate) manager: u16,
    /// These three are chosen, and not found: [`Device::ports`] gives the defaults.
    pub(crate) partition: Partition,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
}

#[cfg(test)]
impl Port {
    pub(crate) fn sample(device: &str, fabric: Fabric, gid: &str) -> Self {
        Self {
            device: device.into(),
            number: 1,
            active: true,
            fabric,
            lid: 0,
            gid: gid.parse().unwrap(),
            gid_index: 0,
            global: fabric != Fabric::InfiniBand,
            mtu: 2048,
            max_message: 1 << 30,
            manager: 1,
            partition: Partition::DEFAULT,
            service_level: 0,
            traffic_class: 0,
        }
    }
}

/// A peer's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Destination {
    pub(crate) lid: u16,
    pub(crate) gid: Ipv6Addr,
    /// Whether either end needs a global route header.
    pub(crate) global: bool,
}

impl Destination {
    pub(super) fn vector_from(self, port: &Port) -> ibv_ah_attr {
        // SAFETY: `ibv_ah_attr` holds only integers, so zeros are valid.
        let mut vector: ibv_ah_attr = unsafe { mem::zeroed() };
        (vector.port_num, vector.dlid, vector.sl) = (port.number, self.lid, port.service_level);
        if self.global {
            let route = &mut vector.grh;
            (route.dgid.raw, route.sgid_index) = (self.gid.octets(), port.gid_index);
            (route.hop_limit, route.traffic_class) = (HOP_LIMIT, port.traffic_class);
            vector.is_global = 1;
        }
        vector
    }
}

/// What a device reports besides completions.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AsyncEvent {
    /// The QP with this number has failed.
    QpFailed(u32, &'static str),
    /// The device, the CQ or the SRQ has failed, and with it every QP.
    Fatal(&'static str),
    /// The state or an address of some port has changed.
    PortChanged,
    Other,
}

pub(crate) struct Device {
    pub(super) library: &'static Library,
    pub(super) context: Arc<Handle<ibv_context>>,
    pub(crate) name: String,
    pub(super) limits: ibv_device_attr,
}

impl Device {
    /// Opens the InfiniBand and RoCE devices. iWARP is left out, since it connects only through the
    /// RDMA CM.
    pub(crate) fn open_all() -> Result<Vec<Self>, VerbsError> {
        let library = Library::get()?;
        let mut count = 0;
        // SAFETY: a non-null list holds `count` valid devices until it is freed, which is after
        // their last use. Devices that were opened stay valid beyond that.
        let opened: Vec<_> = unsafe {
            let list = (library.ibv_get_device_list)(&mut count);
            if list.is_null() {
                return Err(VerbsError::Call("ibv_get_device_list", last_errno()));
            }
            let devices = std::slice::from_raw_parts(list, count as usize).iter();
            let opened = devices
                .filter(|&&device| (*device).transport_type == ibv_transport_type::IBV_TRANSPORT_IB)
                .map(|&device| Self::open(library, device))
                .collect();
            (library.ibv_free_device_list)(list);
            opened
        };
        let error = opened.iter().find_map(|device| device.as_ref().err().cloned());
        let devices: Vec<_> = opened.into_iter().flatten().collect();
        if devices.is_empty() { Err(error.unwrap_or(VerbsError::NoDevice)) } else { Ok(devices) }
    }

    /// # Safety
    /// `device` is from a list that is not yet freed.
    unsafe fn open(library: &'static Library, device: *mut ibv_device) -> Result<Self, VerbsError> {
        // SAFETY: `device` is valid while its list is, and its name ends in NUL. A new context has
        // no other owner and no parents. `ibv_device_attr` holds only integers, so zeros are valid.
        let mut device = unsafe {
            let name = CStr::from_ptr((*device).name.as_ptr()).to_string_lossy().into_owned();
            let context = (library.ibv_open_device)(device);
            let context = Handle::new("ibv_open_device", context, library.ibv_close_device, &[])?;
            Self { library, context: Arc::new(context), name, limits: mem::zeroed() }
        };
        // SAFETY: the context is open, and `limits` is the struct that the call fills.
        let status = unsafe { (library.ibv_query_device)(device.as_ptr(), &mut device.limits) };
        check("ibv_query_device", status)?;
        rustix::io::ioctl_fionbio(&device, true)
            .map_err(|errno| VerbsError::Call("ioctl", errno))?;
        Ok(device)
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_context {
        self.context.as_ptr()
    }

    /// Its ports as they are now, once for each entry of their GID tables.
    pub(crate) fn ports(&self) -> Result<Vec<Port>, VerbsError> {
        let numbers = 1..=self.limits.phys_port_cnt;
        let ports: Vec<_> = numbers.map(|number| self.port(number)).collect::<Result<_, _>>()?;
        let entries = self.gids(ports.iter().map(|port| port.gid_tbl_len as usize).sum())?;
        let describe = |entry: ibv_gid_entry| {
            let port = ports.get((entry.port_num as usize).checked_sub(1)?)?;
            let fabric = match entry.gid_type {
                _ if port.link_layer != ETHERNET => Fabric::InfiniBand,
                IBV_GID_TYPE_ROCE_V2 => Fabric::RoceV2,
                _ => Fabric::RoceV1,
            };
            Some(Port {
                device: self.name.clone(),
                number: entry.port_num as u8,
                active: port.state == ibv_port_state::IBV_PORT_ACTIVE,
                fabric,
                lid: port.lid,
                // SAFETY: both members of the union are 16 bytes of integers.
                gid: unsafe { entry.gid.raw }.into(),
                gid_index: entry.gid_index.try_into().ok()?,
                global: fabric != Fabric::InfiniBand || port.flags & GRH_REQUIRED != 0,
                mtu: 128 << port.active_mtu,
                max_message: port.max_msg_sz,
                manager: port.sm_lid,
                partition: Partition::DEFAULT,
                service_level: 0,
                traffic_class: 0,
            })
        };
        Ok(entries.into_iter().filter_map(describe).collect())
    }

    /// The partitions that a port is in. Each entry costs a system call, so they are read lazily.
    pub(crate) fn partitions(&self, number: u8) -> impl Iterator<Item = Partition> {
        let entry = move |index: u16| {
            let (mut key, query) = (0, self.library.ibv_query_pkey);
            // SAFETY: the context is open, and the call writes one key.
            let status = unsafe { query(self.as_ptr(), number, index.into(), &mut key) };
            let key = u16::from_be(key);
            (status == 0 && key & !Partition::FULL_MEMBER != 0).then_some(Partition { index, key })
        };
        (0..self.port(number).map_or(0, |port| port.pkey_tbl_len)).filter_map(entry)
    }

    fn port(&self, number: u8) -> Result<ibv_port_attr, VerbsError> {
        // SAFETY: the context is open. `ibv_port_attr` holds only integers, so zeros are valid, and
        // the older layout that this symbol fills is a prefix of it.
        unsafe {
            let mut port: ibv_port_attr = mem::zeroed();
            let query = self.library.ibv_query_port;
            check("ibv_query_port", query(self.as_ptr(), number, (&raw mut port).cast()))?;
            Ok(port)
        }
    }

    fn gids(&self, most: usize) -> Result<Vec<ibv_gid_entry>, VerbsError> {
        let mut entries = Vec::with_capacity(most);
        let (query, size) = (self.library.query_gid_table, size_of::<ibv_gid_entry>());
        // SAFETY: the vector has room for `most` entries of `size` bytes. The call initialises as
        // many as it returns, which is at most `most`.
        unsafe {
            let count = query(self.as_ptr(), entries.as_mut_ptr(), most, 0, size);
            check("ibv_query_gid_table", count.min(0) as i32)?;
            entries.set_len(count as usize);
        }
        Ok(entries)
    }

    /// The next asynchronous event. It is acknowledged at once, since destroying its object would
    /// wait for that.
    pub(crate) fn event(&self) -> Option<AsyncEvent> {
        use ibv_event_type::*;
        let mut event = MaybeUninit::<ibv_async_event>::uninit();
        let event = event.as_mut_ptr();
        // SAFETY: a successful call fills `event`. `element.qp` is read only for QP events, and
        // before the acknowledgement, until which the QP cannot be destroyed. A newer library has
        // more event types than the Rust enum, so the type is range-checked as an integer first.
        unsafe {
            if (self.library.ibv_get_async_event)(self.as_ptr(), event) != 0 {
                return None;
            }
            let number = (&raw const (*event).event_type).cast::<u32>().read();
            let kind = (number <= IBV_EVENT_GID_CHANGE as u32).then(|| (*event).event_type);
            let meaning = kind.map_or(AsyncEvent::Other, |kind| match kind {
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    AsyncEvent::QpFailed(
                        (*(*event).element.qp).qp_num,
                        self.library.event_name(kind),
                    )
                }
                IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => {
                    AsyncEvent::Fatal(self.library.event_name(kind))
                }
                IBV_EVENT_PORT_ACTIVE
                | IBV_EVENT_PORT_ERR
                | IBV_EVENT_LID_CHANGE
                | IBV_EVENT_PKEY_CHANGE
                | IBV_EVENT_GID_CHANGE => AsyncEvent::PortChanged,
                _ => AsyncEvent::Other,
            });
            (self.library.ibv_ack_async_event)(event);
            Some(meaning)
        }
    }
}

/// Readable while there is an [`AsyncEvent`].
impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `self` keeps the context open, and `async_fd` is closed only with that.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }
}
