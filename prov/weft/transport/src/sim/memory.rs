//! The programs' buffers, as peers and devices reach them. None may do so once a buffer is given back.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::LazyLock;

use crate::link::api::Local;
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

/// A long buffer, which a peer may reach directly.
struct Loan {
    addresses: Range<u64>,
    /// What the peer reads, or has written.
    bytes: RefCell<Box<[u8]>>,
    written: Cell<bool>,
    returned: Cell<bool>,
}

/// A buffer's hold on its loan, which ends when the program has the buffer back.
pub(super) struct Lease(Rc<Loan>);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.returned.set(true);
    }
}

#[derive(Default)]
pub(super) struct Memory {
    loans: Vec<Rc<Loan>>,
    /// How often each direct way was taken.
    pub(super) cma_reads: usize,
    pub(super) cma_writes: usize,
    pub(super) helped: usize,
    pub(super) rdma_reads: usize,
}

impl Memory {
    fn lend(&mut self, bytes: &[u8]) -> Option<Lease> {
        (bytes.len() > MAX_EAGER).then(|| {
            let (start, (written, returned)) = (bytes.as_ptr() as u64, Default::default());
            let (addresses, bytes) =
                (start..start + bytes.len() as u64, RefCell::new(bytes.into()));
            let loan = Rc::new(Loan { addresses, bytes, written, returned });
            self.loans.retain(|loan| !loan.returned.get());
            self.loans.push(Rc::clone(&loan));
            Lease(loan)
        })
    }

    /// A buffer for message `id`, whose first run ends at `split`.
    pub(super) fn outgoing(&mut self, id: usize, len: usize, split: usize) -> Outgoing {
        let own: Option<Box<[u8]>> = (len > MAX_EAGER).then(|| content(id, len).into());
        let _lease = own.as_ref().and_then(|bytes| self.lend(bytes));
        Outgoing { id, len, split, own, _lease }
    }

    /// The same for the result of a read.
    pub(super) fn incoming(&mut self, id: usize, len: usize, split: usize) -> Incoming {
        let bytes = vec![0; len];
        Incoming { id, lease: self.lend(&bytes), bytes, split }
    }

    /// Copies between `local` and the buffer at `address`. Returns false if none that is lent is there.
    #[must_use]
    pub(super) fn copy(&self, local: Local<'_>, address: u64) -> bool {
        let holds = |loan: &&Rc<Loan>| !loan.returned.get() && loan.addresses.contains(&address);
        let Some(loan) = self.loans.iter().find(holds) else { return false };
        let bytes = &mut *loan.bytes.borrow_mut();
        let bytes = &mut bytes[(address - loan.addresses.start) as usize..][..local.len()];
        match local {
            Local::Into(room) => room.copy_from_slice(bytes),
            Local::IntoShared(_) => unreachable!("no simulated region is shared"),
            Local::From(source) => {
                bytes.copy_from_slice(source);
                loan.written.set(true);
            }
        }
        true
    }
}

pub(super) struct Outgoing {
    pub(super) id: usize,
    len: usize,
    split: usize,
    /// The bytes of a long one, at an address of their own.
    own: Option<Box<[u8]>>,
    _lease: Option<Lease>,
}

impl SendBuffer for Outgoing {
    fn size(&self) -> usize {
        self.len
    }

    fn run(&self, offset: usize) -> &[u8] {
        let bytes = self.own.as_deref().unwrap_or(content(self.id, self.len));
        &bytes[offset..if offset < self.split { self.split.min(self.len) } else { self.len }]
    }
}

pub(super) struct Incoming {
    pub(super) id: usize,
    pub(super) bytes: Vec<u8>,
    /// Where the first run ends.
    pub(super) split: usize,
    pub(super) lease: Option<Lease>,
}

impl Incoming {
    /// Whether it has `expected`: from frames, or from a peer's writes.
    pub(super) fn holds(&self, expected: &[u8]) -> bool {
        let written =
            |Lease(loan): &Lease| loan.written.get() && **loan.bytes.borrow() == *expected;
        self.bytes == expected || self.lease.as_ref().is_some_and(written)
    }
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
