//! What the two ends exchange: the addresses of their QPs, and the terms of a connection.

use std::net::Ipv6Addr;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::VerbsError;
use super::credit::WINDOWS;
use super::ibv::{Destination, Fabric, Partition, Path, Port};
use crate::link::api::Violation;

/// QP numbers and packet sequence numbers have 24 bits.
const MAX_NUMBER: u32 = (1 << 24) - 1;

/// Where a QP is.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct QpAddress {
    gid: [u8; 16],
    qp_num: U32,
    lid: U16,
    partition_key: U16,
    fabric: u8,
    global: u8,
}

impl QpAddress {
    pub(super) fn new(port: &Port, qp_num: u32) -> Self {
        Self {
            gid: port.gid.octets(),
            qp_num: qp_num.into(),
            lid: port.lid.into(),
            partition_key: port.partition.key.into(),
            fabric: port.fabric as u8,
            global: port.global.into(),
        }
    }

    /// The port and the QP number by which this end reaches `peer`.
    pub(super) fn route_to(&self, peer: &Self) -> Result<(Destination, u32), VerbsError> {
        // Leaving an InfiniBand subnet would need a path record from the subnet manager.
        let routed = self.fabric == Fabric::InfiniBand as u8 && self.gid[..8] != peer.gid[..8];
        let is_ipv4 = |address: &Self| Ipv6Addr::from(address.gid).to_ipv4_mapped().is_some();
        if self.fabric != peer.fabric || routed || is_ipv4(self) != is_ipv4(peer) {
            return Err(VerbsError::OtherFabric);
        }
        let (ours, theirs) = (self.partition_key.get(), peer.partition_key.get());
        if ours | theirs < Partition::FULL_MEMBER || (ours ^ theirs) & !Partition::FULL_MEMBER != 0
        {
            return Err(VerbsError::OtherPartition(ours, theirs));
        }
        let global = self.global | peer.global != 0;
        let lid = if self.fabric == Fabric::InfiniBand as u8 { peer.lid.get() } else { 0 };
        let to = Destination { lid, gid: peer.gid.into(), global };
        Ok((to, peer.qp_num.get() & MAX_NUMBER))
    }
}

/// One end's terms for a connection.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct QpInfo {
    pub(super) address: QpAddress,
    psn: U32,
    mtu: U16,
    /// The fragments that may at first be sent to this end before it returns credit.
    window: U16,
    reads: u8,
}

impl QpInfo {
    /// `psn` should be random, so that late packets for an earlier QP of this number are dropped.
    pub(super) fn new(port: &Port, qp_num: u32, psn: u32, window: u16, reads: u8) -> Self {
        Self {
            address: QpAddress::new(port, qp_num),
            psn: (psn & MAX_NUMBER).into(),
            mtu: port.mtu.into(),
            window: window.into(),
            reads,
        }
    }

    pub(super) fn validate(self) -> Result<Self, Violation> {
        let sound = crate::RdmaDevice::MTUS.contains(&self.mtu.get())
            && self.address.qp_num.get().max(self.psn.get()) <= MAX_NUMBER
            && WINDOWS.contains(&self.window());
        if sound { Ok(self) } else { Err(Violation("it described an impossible queue pair")) }
    }

    pub(super) fn window(&self) -> u16 {
        self.window.get()
    }

    /// The path from this end to `peer`. The peer computes the same MTU and read depth.
    pub(super) fn path_to(&self, peer: &Self) -> Result<Path, VerbsError> {
        let (to, qp_num) = self.address.route_to(&peer.address)?;
        Ok(Path {
            to,
            mtu: self.mtu.get().min(peer.mtu.get()),
            qp_num,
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
        let port = Port { lid: number.into(), mtu, ..Port::sample("any", fabric, gid) };
        QpInfo::new(&port, number.into(), u32::MAX - u32::from(number), WINDOWS[0], number)
    }

    #[test]
    fn both_ends_come_to_the_lesser_terms() {
        let a = qp_info(Fabric::InfiniBand, "fe80::a", 4096, 4).validate().unwrap();
        let b = qp_info(Fabric::InfiniBand, "fe80::b", 2048, 16).validate().unwrap();
        let (there, back) = (a.path_to(&b).unwrap(), b.path_to(&a).unwrap());
        assert_eq!((there.mtu, there.reads, there.to.global), (2048, 4, false));
        assert_eq!((back.mtu, back.reads, back.to.global), (2048, 4, false));
        assert_eq!((there.to.lid, there.qp_num, there.send_psn), (16, 16, back.receive_psn));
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
    fn a_path_needs_one_partition_with_a_full_member() {
        let any = qp_info(Fabric::InfiniBand, "fe80::a", 1024, 1).address;
        let member = |key: u16| QpAddress { partition_key: key.into(), ..any };
        let meet = |ours, theirs| member(ours).route_to(&member(theirs)).is_ok();
        assert!(meet(0x8001, 0x8001) && meet(0x0001, 0x8001) && meet(0x8001, 0x0001));
        assert!(!meet(0x0001, 0x0001) && !meet(0x8001, 0x8002));
    }

    #[test]
    fn impossible_qp_info_is_a_violation() {
        let good = qp_info(Fabric::RoceV2, "::1", 1024, 1);
        assert!(QpInfo { mtu: 0.into(), ..good }.validate().is_err());
        assert!(QpInfo { window: 1.into(), ..good }.validate().is_err());
        assert!(QpInfo { psn: u32::MAX.into(), ..good }.validate().is_err());
    }
}
