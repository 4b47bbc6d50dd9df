//! What the two ends tell each other of their queue pairs.

use std::net::Ipv6Addr;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Obstacle;
use super::credit::MIN_WINDOW;
use super::ibv::{Fabric, Path, Port};
use crate::link::api::Violation;

/// Queue pair numbers and packet sequence numbers have 24 bits.
const MAX_NUMBER: u32 = (1 << 24) - 1;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Card {
    gid: [u8; 16],
    pair: U32,
    psn: U32,
    lid: U16,
    mtu: U16,
    /// The segments that may be sent to this end before it returns credit.
    window: U16,
    fabric: u8,
    global: u8,
    reads: u8,
}

impl Card {
    /// A random `psn` keeps the late packets of an earlier queue pair out.
    pub(super) fn new(port: &Port, pair: u32, psn: u32, window: u16, reads: u8) -> Self {
        Self {
            gid: port.gid.octets(),
            pair: pair.into(),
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
            && self.pair.get().max(self.psn.get()) <= MAX_NUMBER
            && (MIN_WINDOW..1 << 15).contains(&self.window());
        if sound { Ok(self) } else { Err(Violation("it described an impossible queue pair")) }
    }

    pub(super) fn window(&self) -> u16 {
        self.window.get()
    }

    /// The way from this end to `peer`. The peer comes to the same terms.
    pub(super) fn path_to(&self, peer: &Self) -> Result<Path, Obstacle> {
        // To leave an InfiniBand subnet would take a path record from its manager.
        let routed = self.fabric == Fabric::InfiniBand as u8 && self.gid[..8] != peer.gid[..8];
        let is_ipv4 = |card: &Self| Ipv6Addr::from(card.gid).to_ipv4_mapped().is_some();
        if self.fabric != peer.fabric || routed || is_ipv4(self) != is_ipv4(peer) {
            return Err(Obstacle::OtherFabric);
        }
        Ok(Path {
            lid: peer.lid.get(),
            gid: peer.gid.into(),
            global: self.global | peer.global != 0,
            mtu: self.mtu.get().min(peer.mtu.get()),
            pair: peer.pair.get(),
            send_psn: self.psn.get(),
            receive_psn: peer.psn.get(),
            reads: self.reads.min(peer.reads),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(fabric: Fabric, gid: &str, mtu: u16, number: u8) -> Card {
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
        Card::new(&port, number.into(), u32::MAX - u32::from(number), MIN_WINDOW, number)
    }

    #[test]
    fn both_ends_come_to_the_lesser_terms() {
        let a = card(Fabric::InfiniBand, "fe80::a", 4096, 4).validate().unwrap();
        let b = card(Fabric::InfiniBand, "fe80::b", 2048, 16).validate().unwrap();
        let (there, back) = (a.path_to(&b).unwrap(), b.path_to(&a).unwrap());
        assert_eq!((there.mtu, there.reads, there.global), (2048, 4, false));
        assert_eq!((back.mtu, back.reads, back.global), (2048, 4, false));
        assert_eq!((there.lid, there.pair, there.send_psn), (16, 16, back.receive_psn));
    }

    #[test]
    fn there_is_no_path_between_fabrics_subnets_or_ip_versions() {
        let cards = [
            card(Fabric::InfiniBand, "fe80::a", 1024, 1),
            card(Fabric::InfiniBand, "fec0::a", 1024, 1),
            card(Fabric::RoceV1, "fe80::a", 1024, 1),
            card(Fabric::RoceV2, "2001:db8::a", 1024, 1),
            card(Fabric::RoceV2, "::ffff:192.0.2.1", 1024, 1),
        ];
        for (i, from) in cards.iter().enumerate() {
            for (j, to) in cards.iter().enumerate() {
                assert_eq!(from.path_to(to).is_ok(), i == j, "{from:?} to {to:?}");
            }
        }
    }

    #[test]
    fn an_impossible_card_is_a_violation() {
        let good = card(Fabric::RoceV2, "::1", 1024, 1);
        assert!(Card { mtu: 0.into(), ..good }.validate().is_err());
        assert!(Card { window: 1.into(), ..good }.validate().is_err());
        assert!(Card { pair: u32::MAX.into(), ..good }.validate().is_err());
    }
}
