//! The programs' buffers. A program overwrites a send's buffer the moment that it has it back.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::LazyLock;

use super::net::Socket;
use crate::wire::MAX_EAGER;
use crate::{RecvBuffer, SendBuffer};

/// The longest message.
pub(super) const LONGEST: usize = 3 * MAX_EAGER;

/// The bytes of message `id`.
pub(super) fn content(id: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut rng = fastrand::Rng::with_seed(0);
        (0..2 * LONGEST).map(|_| rng.u8(1..)).collect()
    });
    &NOISE[id % LONGEST..][..len]
}

/// A buffer that a peer may read directly.
struct Loan {
    bytes: Box<[u8]>,
    returned: Cell<bool>,
    /// The ends that hung up while it was still lent.
    revoked: RefCell<Vec<Socket>>,
}

#[derive(Default)]
pub(super) struct Memory {
    loans: Vec<Rc<Loan>>,
    pub(super) cma_reads: usize,
}

impl Memory {
    /// A buffer for message `id`, whose first run ends at `split`.
    pub(super) fn outgoing(&mut self, id: usize, len: usize, split: usize) -> Outgoing {
        let loan = (len > MAX_EAGER).then(|| {
            let (returned, revoked) = Default::default();
            Rc::new(Loan { bytes: content(id, len).into(), returned, revoked })
        });
        self.loans.extend(loan.clone());
        Outgoing { id, len, split, loan }
    }

    pub(super) fn revoke(&mut self, socket: Socket) {
        let lent = self.loans.iter().filter(|loan| !loan.returned.get());
        lent.for_each(|loan| loan.revoked.borrow_mut().push(socket));
    }

    /// Copies what is at `address` now, or was there just before `owner` hung up.
    pub(super) fn read(&mut self, owner: Socket, address: u64, into: &mut [u8]) {
        self.cma_reads += 1;
        let within = |loan: &Loan| {
            let offset = address.checked_sub(loan.bytes.as_ptr() as u64)? as usize;
            (offset + into.len() <= loan.bytes.len()).then_some(offset)
        };
        let found = self.loans.iter().find_map(|loan| Some((loan, within(loan)?)));
        let (loan, offset) = found.expect("a CMA read stays within a buffer that an RTS named");
        if loan.returned.get() && !loan.revoked.borrow().contains(&owner) {
            into.fill(0);
        } else {
            into.copy_from_slice(&loan.bytes[offset..][..into.len()]);
        }
    }
}

pub(super) struct Outgoing {
    pub(super) id: usize,
    len: usize,
    split: usize,
    loan: Option<Rc<Loan>>,
}

impl SendBuffer for Outgoing {
    fn size(&self) -> usize {
        self.len
    }

    fn run(&self, offset: usize) -> &[u8] {
        let bytes = self.loan.as_ref().map_or(content(self.id, self.len), |loan| &loan.bytes);
        &bytes[offset..if offset < self.split { self.split.min(self.len) } else { self.len }]
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        self.loan.iter().for_each(|loan| loan.returned.set(true));
    }
}

pub(super) struct Incoming {
    pub(super) id: usize,
    pub(super) bytes: Vec<u8>,
    /// Where the first run ends.
    pub(super) split: usize,
}

impl RecvBuffer for Incoming {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn run_mut(&mut self, offset: usize) -> &mut [u8] {
        let len = self.bytes.len();
        &mut self.bytes[offset..if offset < self.split { self.split.min(len) } else { len }]
    }

    fn contiguous_mut(&mut self) -> Option<&mut [u8]> {
        (self.split >= self.bytes.len()).then_some(&mut self.bytes)
    }

    fn id(&self) -> u64 {
        self.id as u64
    }
}
