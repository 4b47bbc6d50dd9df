//! The memory that peers reach: a region for each operation, whose key is that operation's index.
//! It is withdrawn at random, also in the middle of a copy.

use super::ledger::{Kind, Ledger};
use super::memory::content;
use crate::{Access, Envelope, Memory, Target, Visit};

/// The offset too is the index, since that is where the link looks for it.
pub(super) fn target(id: usize) -> Target {
    Target { key: id as u64, offset: id as u64 }
}

impl Ledger {
    fn is_lent(&mut self, id: usize) -> bool {
        let mut net = self.net.borrow_mut();
        let (port, _) = net.routes[id].expect("a request was written");
        assert!(!self.ended[net[port.far()].life().unwrap()], "memory was reached after close");
        self.messages[id].denied |= net.one_in(24);
        !self.messages[id].denied
    }

    fn take_effect(&mut self, visit: &Visit, len: usize, bytes: &[u8]) {
        let id = visit.target.key;
        let (port, _) = self.net.borrow().routes[id as usize].expect("a request was written");
        let life = self.net.borrow()[port.far()].life().unwrap();
        self.deliver(life, &Envelope { source: visit.source, tag: 0, data: Some(id), len }, bytes);
    }
}

impl Memory for Ledger {
    fn permit(&mut self, visit: &Visit, access: Access, len: usize) -> Option<u64> {
        let id = visit.target.key as usize;
        if access == Access::Write {
            self.regions.insert(id, vec![0; len]);
        }
        self.is_lent(id).then_some(visit.target.key)
    }

    fn readable(&mut self, region: u64, offset: u64, len: usize) -> Option<&[u8]> {
        let (id, start) = (region as usize, (offset - region) as usize);
        self.is_lent(id).then(|| &content(id, self.messages[id].len)[start..][..len])
    }

    fn writable(&mut self, region: u64, offset: u64, len: usize) -> Option<&mut [u8]> {
        let (id, start) = (region as usize, (offset - region) as usize);
        self.is_lent(id).then(|| &mut self.regions.get_mut(&id).unwrap()[start..][..len])
    }

    fn copied(&mut self, region: u64, visit: &Visit, _: Access, len: usize) {
        let written = self.regions.remove(&(region as usize)).unwrap_or_default();
        self.take_effect(visit, len, &written);
    }

    /// The one operation answers with its operands.
    fn atomic(&mut self, visit: &Visit, _: u32, operands: &[u8], result: &mut [u8]) -> bool {
        let id = visit.target.key as usize;
        assert_eq!(self.messages[id].kind, Kind::Atomic);
        let lent = self.is_lent(id);
        if lent {
            self.take_effect(visit, operands.len(), operands);
            result.copy_from_slice(operands);
        }
        lent
    }
}
