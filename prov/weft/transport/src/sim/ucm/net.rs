//! The datagram network, and the receive queues of its nodes.

use std::collections::VecDeque;
use std::mem;

use fastrand::Rng;
use zerocopy::little_endian::U32;

use crate::ucm::Datagram;

pub(super) type Node = usize;

pub(super) const LEN: usize = size_of::<Datagram<U32, U32>>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Request = 1,
    Reply,
    Ready,
    Disconnect,
    DisconnectReply,
}

/// A datagram, which is read here by its documented offsets, not by the machine's own code.
#[derive(Clone, Copy)]
pub(super) struct Packet(pub(super) [u8; LEN]);

impl Packet {
    pub(super) fn kind(&self) -> Kind {
        use Kind::*;
        [Request, Reply, Ready, Disconnect, DisconnectReply][usize::from(self.0[6]) - 1]
    }

    /// The incarnation and the id of the end that it is for.
    pub(super) fn to(&self) -> [usize; 2] {
        [8, 16].map(|at| self.number(at))
    }

    pub(super) fn from(&self) -> [usize; 2] {
        [24, 32].map(|at| self.number(at))
    }

    fn number(&self, at: usize) -> usize {
        u64::from_le_bytes(*self.0[at..].first_chunk().unwrap()) as usize
    }
}

/// What the network does to datagrams. The first three are in percent.
#[derive(Clone, Copy, Debug)]
pub(super) struct Faults {
    pub(super) loss: u8,
    /// A copy stays on the wire.
    pub(super) duplication: u8,
    /// It stays on the wire while the others are carried.
    pub(super) delay: u8,
    /// The datagrams that a receive queue holds. Any more are lost.
    pub(super) room: usize,
}

impl Faults {
    pub(super) const NONE: Self = Self { loss: 0, duplication: 0, delay: 0, room: usize::MAX };
    pub(super) const LOSSY: Self = Self { loss: 20, duplication: 5, delay: 10, ..Self::NONE };
}

pub(super) struct Net {
    pub(super) faults: Faults,
    pub(super) wire: Vec<(Node, Packet)>,
    pub(super) queues: Vec<VecDeque<Packet>>,
    /// The nodes that no datagram reaches.
    pub(super) cut: Vec<bool>,
    pub(super) sent: u64,
    pub(super) rng: Rng,
}

impl Net {
    pub(super) fn new(nodes: usize, faults: Faults, seed: u64) -> Self {
        let (queues, cut) = (vec![VecDeque::new(); nodes], vec![false; nodes]);
        Self { faults, wire: Vec::new(), queues, cut, sent: 0, rng: Rng::with_seed(seed) }
    }

    pub(super) fn send(&mut self, to: Node, packet: Packet) {
        self.sent += 1;
        self.wire.push((to, packet));
    }

    /// Carries up to `count` datagrams, in any order.
    pub(super) fn carry(&mut self, count: usize) {
        let mut wire = mem::take(&mut self.wire);
        self.rng.shuffle(&mut wire);
        self.wire = wire.split_off(count.min(wire.len()));
        let Faults { loss, duplication, delay, room } = self.faults;
        for (to, packet) in wire {
            let [lost, repeated, delayed] =
                [loss, duplication, delay].map(|it| self.rng.u8(..100) < it);
            if repeated || delayed {
                self.wire.push((to, packet));
            }
            if !lost && !delayed && !self.cut[to] && self.queues[to].len() < room {
                self.queues[to].push_back(packet);
            }
        }
    }
}
