//! What the two ends exchange in order to connect their QPs.

use std::net::Ipv6Addr;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::VerbsError;
use super::credit::MIN_WINDOW;
use super::ibv::{Fabric, Path, Port};
use crate::link::api::Violation;

/// QP numbers and packet sequence numbers have 24 bits.
const MAX_NUMBER: u32 = (1 << 24) - 1;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct QpInfo {
    gid: [u8; 16],
    qp_num: U32,
    psn: U32,
    lid: U16,
    mtu: U16,
    /// The fragments that may be sent to this end before it returns credit.
    window: U16,
    fabric: u8,
    global: u8,
    reads: u8,
}

impl QpInfo {
    /// `psn` should be random, so that late packets for an earlier QP of this number are dropped.
    pub(super) fn new(port: &Port, qp_num: u32, psn: u32, window: u16, reads: u8) -> Self {
        Self {
            gid: port.gid.octets(),
            qp_num: qp_num.into(),
            psn: (psn & MAX_NUMBER).into(),
            lid: port.lid.into(),
            mtu: port.mtu.into(),
            window: window.into(),
            fabric: port.fabric as u8,
            global: port.global.into(),
            reads,
        }
    }

    pub(super) fn validate(self) -> Result<Self, Violation> {
        let sound = crate::RdmaDevice::MTUS.contains(&self.mtu.get())
            && self.qp_num.get().max(self.psn.get()) <= MAX_NUMBER
            && (MIN_WINDOW..1 << 15).contains(&self.window());
        if sound { Ok(self) } else { Err(Violation("it described an impossible queue pair")) }
    }

    pub(super) fn window(&self) -> u16 {
        self.window.get()
    }

    /// The path from this end to `peer`. The peer computes the same MTU and read depth.
    pub(super) fn path_to(&self, peer: &Self) -> Result<Path, VerbsError> {
        // Leaving an InfiniBand subnet would need a path record from the subnet manager.
        let routed = self.fabric == Fabric::InfiniBand as u8 && self.gid[..8] != peer.gid[..8];
        let is_ipv4 = |qp_info: &Self| Ipv6Addr::from(qp_info.gid).to_ipv4_mapped().is_some();
        if self.fabric != peer.fabric || routed || is_ipv4(self) != is_ipv4(peer) {
            return Err(VerbsError::OtherFabric);
        }
        Ok(Path {
            lid: peer.lid.get(),
            gid: peer.gid.into(),
            global: self.global | peer.global != 0,
            mtu: self.mtu.get().min(peer.mtu.get()),
            qp_num: peer.qp_num.get(),
            send_psn: self.psn.get(),
            receive_psn: peer.psn.get(),
            reads: self.reads.min(peer.reads),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn qp_info(fabric: Fabric, gid: &str, mtu: u16, number: u8) -> QpInfo {
        let port = Port {
            device: "any".into(),
            number: 1,
            active: true,
            fabric,
            lid: number.into(),
            gid: gid.parse().unwrap(),
            gid_index: 0,
            global: fabric != Fabric::InfiniBand,
            mtu,
            max_message: 1 << 30,
        };
        QpInfo::new(&port, number.into(), u32::MAX - u32::from(number), MIN_WINDOW, number)
    }

    #[test]
    fn both_ends_come_to_the_lesser_terms() {
        let a = qp_info(Fabric::InfiniBand, "fe80::a", 4096, 4).validate().unwrap();
        let b = qp_info(Fabric::InfiniBand, "fe80::b", 2048, 16).validate().unwrap();
        let (there, back) = (a.path_to(&b).unwrap(), b.path_to(&a).unwrap());
        assert_eq!((there.mtu, there.reads, there.global), (2048, 4, false));
        assert_eq!((back.mtu, back.reads, back.global), (2048, 4, false));
        assert_eq!((there.lid, there.qp_num, there.send_psn), (16, 16, back.receive_psn));
    }

    #[test]
    fn there_is_no_path_between_fabrics_subnets_or_ip_versions() {
        let infos = [
            qp_info(Fabric::InfiniBand, "fe80::a", 1024, 1),
            qp_info(Fabric::InfiniBand, "fec0::a", 1024, 1),
            qp_info(Fabric::RoceV1, "fe80::a", 1024, 1),
            qp_info(Fabric::RoceV2, "2001:db8::a", 1024, 1),
            qp_info(Fabric::RoceV2, "::ffff:192.0.2.1", 1024, 1),
        ];
        for (i, from) in infos.iter().enumerate() {
            for (j, to) in infos.iter().enumerate() {
                assert_eq!(from.path_to(to).is_ok(), i == j, "{from:?} to {to:?}");
            }
        }
    }

    #[test]
    fn impossible_qp_info_is_a_violation() {
        let good = qp_info(Fabric::RoceV2, "::1", 1024, 1);
        assert!(QpInfo { mtu: 0.into(), ..good }.validate().is_err());
        assert!(QpInfo { window: 1.into(), ..good }.validate().is_err());
        assert!(QpInfo { qp_num: u32::MAX.into(), ..good }.validate().is_err());
    }
}
