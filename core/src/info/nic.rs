//! What Linux tells of a network device, for `fi_info`'s `nic`.

use std::fs;
use std::path::Path;

use weft_sys::*;

/// A text that the device does not have is `None`, and a number is 0.
#[derive(Clone, Debug)]
pub(crate) struct Nic {
    pub(crate) name: String,
    pub(crate) device_id: Option<String>,
    pub(crate) vendor_id: Option<String>,
    pub(crate) driver: Option<String>,
    pub(crate) pci: Option<fi_pci_attr>,
    pub(crate) address: Option<String>,
    pub(crate) mtu: usize,
    /// In bits a second.
    pub(crate) speed: usize,
    /// Whether its link is up, if that is known.
    pub(crate) up: Option<bool>,
    pub(crate) network_type: Option<&'static str>,
}

impl Nic {
    /// The network device of that name, if there is one.
    pub(crate) fn find(name: &str) -> Option<Self> {
        let folder = Path::new("/sys/class/net").join(name);
        let read = |path: &Path| Some(fs::read_to_string(path).ok()?.trim().to_owned());
        let text = |file| read(&folder.join(file));
        let number = |file| text(file)?.parse::<usize>().ok();
        let network_type = match u16::try_from(number("type")?) {
            Ok(libc::ARPHRD_ETHER) => Some("Ethernet"),
            Ok(libc::ARPHRD_INFINIBAND) => Some("InfiniBand"),
            Ok(libc::ARPHRD_LOOPBACK) => Some("Loopback"),
            _ => None,
        };
        // The device may be a child of its PCI function, as a virtio one is.
        let device = folder.join("device").canonicalize().unwrap_or_default();
        let function = device.ancestors().find_map(|path| Some((path, pci_address(last(path)?)?)));
        let id = |file| read(&function?.0.join(file));
        let driver = fs::read_link(folder.join("device/driver")).unwrap_or_default();
        Some(Self {
            name: name.to_owned(),
            device_id: id("device"),
            vendor_id: id("vendor"),
            driver: last(&driver).map(str::to_owned),
            pci: function.map(|(_, address)| address),
            address: text("address").filter(|address| !address.is_empty()),
            mtu: number("mtu").unwrap_or(0),
            speed: number("speed").unwrap_or(0).saturating_mul(1_000_000),
            up: number("carrier").map(|carrier| carrier != 0),
            network_type,
        })
    }
}

fn last(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}

/// Reads an address such as `0000:3b:00.1`.
fn pci_address(text: &str) -> Option<fi_pci_attr> {
    let mut parts = text.split([':', '.']);
    let domain_id = u16::from_str_radix(parts.next()?, 16).ok()?;
    let mut byte = || u8::from_str_radix(parts.next()?, 16).ok();
    Some(fi_pci_attr { domain_id, bus_id: byte()?, device_id: byte()?, function_id: byte()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_function_has_a_pci_address() {
        let fi_pci_attr { domain_id, bus_id, device_id, function_id } =
            pci_address("001a:3b:1f.7").unwrap();
        assert_eq!((domain_id, bus_id, device_id, function_id), (0x1a, 0x3b, 0x1f, 7));
        assert!(["pci0000:00", "virtio2", "0000:3b"].iter().all(|it| pci_address(it).is_none()));
    }
}
