//! The memory that peers reach: a few regions, in which each operation has a place of its own. A place
//! is withdrawn at random, also in the middle of a copy.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use super::memory::{LONGEST, content};
use super::oracle::{Kind, Oracle};
use crate::{Access, Envelope, Lease, Memory, Registration, Right, RmaRequest, Target, Window};

/// The rights of each region's window, by key. One that grants nothing has no window.
const RIGHTS: [Right; 5] =
    [Right::Granted, Right::Reported, Right::Granted, Right::Reported, Right::Denied];

/// The offset of the first place.
pub(super) const ORIGIN: u64 = 1 << 20;

/// Only gives a window its length. The places of later operations are beyond it.
static BYTES: [AtomicU8; 256 * LONGEST] = [const { AtomicU8::new(0) }; _];

pub(super) fn target(id: usize) -> Target {
    Target { key: (id / 8 % RIGHTS.len()) as u64, offset: ORIGIN + (id * LONGEST) as u64 }
}

/// The operation whose place holds `offset`.
pub(super) fn operation(offset: u64) -> usize {
    (offset - ORIGIN) as usize / LONGEST
}

pub(super) fn right(key: u64) -> Right {
    RIGHTS[key as usize]
}

/// The names of the regions that have windows.
pub(super) fn registrations() -> impl Iterator<Item = Registration> {
    (0..RIGHTS.len() as u64).filter(|&key| right(key) != Right::Denied).map(registration)
}

fn registration(key: u64) -> Registration {
    Registration(NonZeroU64::MIN.saturating_add(key))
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
        let id = operation(request.target.offset) as u64;
        let (socket, _) = self.net.borrow().routes[id as usize].expect("a request was written");
        let pid = self.net.borrow()[socket.far()].pid().unwrap();
        self.deliver(pid, &Envelope { source: request.source, tag: 0, data: Some(id), len }, bytes);
    }
}

impl Memory for Oracle {
    fn permit(&mut self, request: &RmaRequest, access: Access, len: usize) -> Option<u64> {
        let id = operation(request.target.offset);
        if access == Access::Write {
            let placed = self.net.borrow().devices.has_placed(id);
            self.regions.insert(id, if placed { content(id, len).into() } else { vec![0; len] });
        }
        self.is_lent(id).then_some(id as u64)
    }

    fn readable(&mut self, region: u64, offset: u64, len: usize) -> Option<&[u8]> {
        let (id, start) = (region as usize, (offset - target(region as usize).offset) as usize);
        self.is_lent(id).then(|| &content(id, self.messages[id].len)[start..][..len])
    }

    fn writable(&mut self, region: u64, offset: u64, len: usize) -> Option<&mut [u8]> {
        let (id, start) = (region as usize, (offset - target(region as usize).offset) as usize);
        self.is_lent(id).then(|| &mut self.regions.get_mut(&id).unwrap()[start..][..len])
    }

    fn copied(&mut self, region: u64, request: &RmaRequest, _: Access, len: usize) {
        let written = self.regions.remove(&(region as usize)).unwrap_or_default();
        self.take_effect(request, len, &written);
    }

    /// The one operation answers with its operands.
    fn atomic(&mut self, request: &RmaRequest, _: u32, operands: &[u8], result: &mut [u8]) -> bool {
        let id = operation(request.target.offset);
        assert_eq!(self.messages[id].kind, Kind::Atomic);
        let lent = self.is_lent(id);
        if lent {
            self.take_effect(request, operands.len(), operands);
            result.copy_from_slice(operands);
        }
        lent
    }

    fn window(&mut self, key: u64) -> Option<Window> {
        let right = Some(right(key)).filter(|&right| right != Right::Denied)?;
        let lease = Lease { registration: registration(key), bytes: Arc::new(&BYTES) };
        Some(Window { lease, origin: ORIGIN, read: right, write: right })
    }
}
