//! `fid_nic`. libfabric copies and frees it through its table, along with the `fi_info` that has it.
//!
//! A utility provider copies it field by field with `malloc` instead, and keeps the table. So the
//! object is nothing but its C fields, each from `malloc`, and the table serves such a copy too.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use weft_sys::*;

use super::host::c_string;
use super::{Out, append_text, status, table};
use crate::error::ensure;
use crate::info::nic::Nic;

const OPS: fi_ops =
    fi_ops { close: Some(close), control: Some(control), tostr: Some(tostr), ..fi_ops::ENOSYS };

pub(super) fn open(nic: Nic) -> *mut fid_nic {
    let mut texts: Vec<CString> = Vec::new();
    let mut text = |text: Option<&str>| {
        texts.extend(text.map(c_string));
        text.and(texts.last()).map_or(ptr::null_mut(), |kept| kept.as_ptr().cast_mut())
    };
    let device = fi_device_attr {
        name: text(Some(&nic.name)),
        device_id: text(nic.device_id.as_deref()),
        vendor_id: text(nic.vendor_id.as_deref()),
        driver: text(nic.driver.as_deref()),
        ..Default::default()
    };
    let bus = fi_bus_attr {
        bus_type: nic.pci.map_or(FI_BUS_UNKNOWN, |_| FI_BUS_PCI),
        attr: nic.pci.unwrap_or_default(),
    };
    let link = fi_link_attr {
        address: text(nic.address.as_deref()),
        mtu: nic.mtu,
        speed: nic.speed,
        state: nic.up.map_or(FI_LINK_UNKNOWN, |up| if up { FI_LINK_UP } else { FI_LINK_DOWN }),
        network_type: text(nic.network_type),
    };
    // SAFETY: each string is null or in `texts`.
    unsafe { copy_of(Some(&device), Some(&bus), Some(&link)) }
}

fn device_strings(it: &mut fi_device_attr) -> [&mut *mut c_char; 6] {
    let fi_device_attr { name, device_id, device_version, vendor_id, driver, firmware } = it;
    [name, device_id, device_version, vendor_id, driver, firmware]
}

fn link_strings(it: &mut fi_link_attr) -> [&mut *mut c_char; 2] {
    [&mut it.address, &mut it.network_type]
}

/// Moves `value` to memory from `malloc`. Out of memory it is null, as any part may be.
fn allocate<T: Copy>(value: T) -> *mut T {
    // SAFETY: `malloc` gives null, or room for a `T` that is aligned for any C type.
    unsafe {
        let room = libc::malloc(size_of::<T>()).cast::<T>();
        ptr::NonNull::new(room).inspect(|room| room.write(value));
        room
    }
}

/// # Safety
///
/// Each string in the attributes is null or a C string.
unsafe fn copy_of(
    device: Option<&fi_device_attr>,
    bus: Option<&fi_bus_attr>,
    link: Option<&fi_link_attr>,
) -> *mut fid_nic {
    let (mut device, mut link) =
        (device.copied().unwrap_or_default(), link.copied().unwrap_or_default());
    for string in device_strings(&mut device).into_iter().chain(link_strings(&mut link)) {
        if !string.is_null() {
            // SAFETY: it is a C string.
            *string = unsafe { libc::strdup(*string) };
        }
    }
    allocate(fid_nic {
        fid: fid { fclass: FI_CLASS_NIC, context: ptr::null_mut(), ops: table(&OPS) },
        device_attr: allocate(device),
        bus_attr: allocate(bus.copied().unwrap_or_default()),
        link_attr: allocate(link),
        ..Default::default()
    })
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    // SAFETY: this is the object's last call. It, its parts and their strings are null or from `malloc`.
    unsafe {
        let fid_nic { device_attr, bus_attr, link_attr, .. } = *fid.cast();
        let device = device_attr.as_mut().into_iter().flat_map(device_strings);
        let link = link_attr.as_mut().into_iter().flat_map(link_strings);
        device.chain(link).for_each(|string| libc::free(string.cast()));
        let parts = [device_attr.cast(), bus_attr.cast(), link_attr.cast(), fid.cast()];
        parts.into_iter().for_each(|part| libc::free(part));
    }
    0
}

unsafe extern "C" fn control(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    status("fi_control", || {
        ensure!(command == FI_DUP, NOSYS, "a NIC has no command {command}");
        // SAFETY: `fid` is a `fid_nic` whose parts and strings are null or valid, and the argument of
        // `FI_DUP` is null or room for a pointer.
        unsafe {
            let (nic, out) = (*fid.cast::<fid_nic>(), Out::new(argument.cast(), "the argument")?);
            out.set(copy_of(
                nic.device_attr.as_ref(),
                nic.bus_attr.as_ref(),
                nic.link_attr.as_ref(),
            ));
        }
        Ok(())
    })
}

/// The text has the layout of the rest of `fi_info -v`.
unsafe extern "C" fn tostr(fid: *const fid, buffer: *mut c_char, room: usize) -> c_int {
    status("fi_tostr", || {
        // SAFETY: `fid` is a `fid_nic` whose parts are null or valid.
        let (device, bus, link) = unsafe {
            let nic = *fid.cast::<fid_nic>();
            let device = nic.device_attr.as_ref().copied().unwrap_or_default();
            (device, nic.bus_attr.as_ref(), nic.link_attr.as_ref().copied().unwrap_or_default())
        };
        let text = |it: *mut c_char| {
            // SAFETY: each string of those parts is null or a C string.
            (!it.is_null()).then(|| unsafe { CStr::from_ptr(it) }.to_string_lossy().into_owned())
        };
        let pci = bus.filter(|bus| bus.bus_type == FI_BUS_PCI).map(|bus| {
            let fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr;
            format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}")
        });
        let state = match link.state {
            FI_LINK_UP => Some("FI_LINK_UP".into()),
            FI_LINK_DOWN => Some("FI_LINK_DOWN".into()),
            _ => None,
        };
        let fields = [
            ("name", text(device.name)),
            ("device_id", text(device.device_id)),
            ("vendor_id", text(device.vendor_id)),
            ("driver", text(device.driver)),
            ("pci", pci),
            ("address", text(link.address)),
            ("mtu", Some(link.mtu.to_string())),
            ("speed", Some(link.speed.to_string())),
            ("state", state),
            ("network_type", text(link.network_type)),
        ];
        let line = |(name, value): (_, Option<_>)| Some(format!("        {name}: {}\n", value?));
        let lines: String = fields.into_iter().filter_map(line).collect();
        // SAFETY: `buffer` is a C string with `room` bytes from its end on.
        unsafe { append_text(&format!("    nic:\n{lines}"), buffer, room) };
        Ok(())
    })
}
