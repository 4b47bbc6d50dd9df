//! `fid_nic`. libfabric copies and frees it through its table, along with the `fi_info` that has it.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use weft_sys::*;

use super::host::c_string;
use super::{Out, append_text, status, table};
use crate::error::ensure;
use crate::info::nic::Nic;

/// The C object, and all that it points to.
#[repr(C)]
struct Owned {
    header: fid_nic,
    device: fi_device_attr,
    bus: fi_bus_attr,
    link: fi_link_attr,
    texts: Vec<CString>,
    nic: Nic,
}

const OPS: fi_ops =
    fi_ops { close: Some(close), control: Some(control), tostr: Some(tostr), ..fi_ops::ENOSYS };

pub(super) fn open(nic: Nic) -> *mut fid_nic {
    let mut texts = Vec::new();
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
    let fid = fid { fclass: FI_CLASS_NIC, context: ptr::null_mut(), ops: table(&OPS) };
    let header = fid_nic { fid, ..Default::default() };
    let owned = Box::into_raw(Box::new(Owned { header, device, bus, link, texts, nic }));
    // SAFETY: the box was just made, and stays where it is until it is closed.
    unsafe {
        (*owned).header.device_attr = &raw mut (*owned).device;
        (*owned).header.bus_attr = &raw mut (*owned).bus;
        (*owned).header.link_attr = &raw mut (*owned).link;
    }
    owned.cast()
}

unsafe extern "C" fn close(fid: *mut fid) -> c_int {
    // SAFETY: only `open` gives an object this table, and this is the object's last call.
    drop(unsafe { Box::from_raw(fid.cast::<Owned>()) });
    0
}

unsafe extern "C" fn control(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    status("fi_control", || {
        ensure!(command == FI_DUP, NOSYS, "a NIC has no command {command}");
        // SAFETY: `fid` is from `open`, and the argument of `FI_DUP` is null or room for a pointer.
        let (nic, out) =
            unsafe { (&(*fid.cast::<Owned>()).nic, Out::new(argument.cast(), "the argument")?) };
        out.set(open(nic.clone()));
        Ok(())
    })
}

/// The text has the layout of the rest of `fi_info -v`.
unsafe extern "C" fn tostr(fid: *const fid, buffer: *mut c_char, room: usize) -> c_int {
    status("fi_tostr", || {
        // SAFETY: `fid` is from `open`.
        let nic = unsafe { &(*fid.cast::<Owned>()).nic };
        let pci = nic.pci.map(|fi_pci_attr { domain_id, bus_id, device_id, function_id }| {
            format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}")
        });
        let fields = [
            ("name", Some(nic.name.clone())),
            ("device_id", nic.device_id.clone()),
            ("vendor_id", nic.vendor_id.clone()),
            ("driver", nic.driver.clone()),
            ("pci", pci),
            ("address", nic.address.clone()),
            ("mtu", Some(nic.mtu.to_string())),
            ("speed", Some(nic.speed.to_string())),
            ("state", nic.up.map(|up| if up { "FI_LINK_UP" } else { "FI_LINK_DOWN" }.into())),
            ("network_type", nic.network_type.map(Into::into)),
        ];
        let line = |(name, value): (_, Option<_>)| Some(format!("        {name}: {}\n", value?));
        let lines: String = fields.into_iter().filter_map(line).collect();
        // SAFETY: `buffer` is a C string with `room` bytes from its end on.
        unsafe { append_text(&format!("    nic:\n{lines}"), buffer, room) };
        Ok(())
    })
}
