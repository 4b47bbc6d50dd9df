//! The memory that peers reach: a region for each operation, whose key is that operation's index.
//! It is withdrawn at random, also in the middle of a copy.

use super::memory::content;
use super::oracle::{Kind, Oracle};
use crate::{Access, Envelope, Memory, RmaRequest, Target};

/// The offset too is the index, since that is where the link link_polls for it.
pub(super) fn target(id: usize) -> Target {
    Target { key: id as u64, offset: id as u64 }
}

impl Oracle {
    fn is_lent(&mut self, id: usize) -> bool {
        let mut net = self.net.borrow_mut();
        let (socket, _) = net.routes[id].expect("a request was written");
        assert!(!self.ended[net[socket.far()].pid().unwrap()], "memory was reached after close");
        self.messages[id].denied |= net.one_in(24);
        !self.messages[id].denied
    }

    fn take_effect(&mut self, request: &RmaRequest, len: usize, bytes: &[u8]) {
        let id = request.target.key;
        let (socket, _) = self.net.borrow().routes[id as usize].expect("a request was written");
        let pid = self.net.borrow()[socket.far()].pid().unwrap();
        self.deliver(pid, &Envelope { source: request.source, tag: 0, data: Some(id), len }, bytes);
    }
}

impl Memory for Oracle {
    fn permit(&mut self, request: &RmaRequest, access: Access, len: usize) -> Option<u64> {
        let id = request.target.key as usize;
        if access == Access::Write {
            self.regions.insert(id, vec![0; len]);
        }
        self.is_lent(id).then_some(request.target.key)
    }

    fn readable(&mut self, region: u64, offset: u64, len: usize) -> Option<&[u8]> {
        let (id, start) = (region as usize, (offset - region) as usize);
        self.is_lent(id).then(|| &content(id, self.messages[id].len)[start..][..len])
    }

    fn writable(&mut self, region: u64, offset: u64, len: usize) -> Option<&mut [u8]> {
        let (id, start) = (region as usize, (offset - region) as usize);
        self.is_lent(id).then(|| &mut self.regions.get_mut(&id).unwrap()[start..][..len])
    }

    fn copied(&mut self, region: u64, request: &RmaRequest, _: Access, len: usize) {
        let written = self.regions.remove(&(region as usize)).unwrap_or_default();
        self.take_effect(request, len, &written);
    }

    /// The one operation answers with its operands.
    fn atomic(&mut self, request: &RmaRequest, _: u32, operands: &[u8], result: &mut [u8]) -> bool {
        let id = request.target.key as usize;
        assert_eq!(self.messages[id].kind, Kind::Atomic);
        let lent = self.is_lent(id);
        if lent {
            self.take_effect(request, operands.len(), operands);
            result.copy_from_slice(operands);
        }
        lent
    }
}
