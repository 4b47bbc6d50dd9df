//! A posted operation: its buffers, and how it ends.

use std::any::Any;
use std::cell::{RefCell, UnsafeCell};
use std::collections::VecDeque;
use std::ffi::c_int;
use std::rc::Rc;

use weft_client::sys::*;

use super::buffer::Buffer;
use super::pattern;

/// What an operation's context points at. Deferred work is the longest, and begins like the others.
pub(super) type Context = Rc<UnsafeCell<fi_deferred_work>>;

/// An entry of the completion queue.
#[derive(Clone, Debug, Default)]
pub(crate) struct Done {
    /// A positive code, or 0 for success.
    pub(crate) error: c_int,
    pub(crate) flags: u64,
    pub(crate) len: usize,
    pub(crate) overflow: usize,
    pub(crate) tag: u64,
    pub(crate) data: u64,
    pub(crate) source: fi_addr_t,
    /// What the buffer of a receive, a read or a fetch held when the entry was read.
    pub(crate) bytes: Vec<u8>,
    pub(crate) error_data: Vec<u8>,
}

impl Done {
    pub(crate) fn of(entry: &fi_cq_tagged_entry) -> Self {
        let fi_cq_tagged_entry { flags, len, tag, data, .. } = *entry;
        Self { flags, len, tag, data, source: FI_ADDR_NOTAVAIL, ..Self::default() }
    }

    /// Checks that the message was `pattern(seed, len)`.
    #[track_caller]
    pub(crate) fn assert_pattern(&self, seed: usize, len: usize) {
        assert_eq!(self.len, len, "the length of message {seed}");
        assert!(self.bytes == pattern(seed, len), "message {seed}, of {len} bytes, is wrong");
    }
}

/// A posted operation.
#[derive(Clone)]
pub(crate) struct Ticket(pub(super) Rc<Operation>);

pub(super) struct Operation {
    pub(super) context: Context,
    /// What the provider reads: a payload, or operands and the values to compare.
    pub(super) inputs: Vec<Buffer>,
    /// What the provider writes.
    pub(super) output: Option<Buffer>,
    /// How many bytes a read or a fetch gives. Only a receive's entry has a length.
    pub(super) fetched: Option<usize>,
    pub(super) flags: u64,
    pub(super) entries: RefCell<VecDeque<Done>>,
    /// The description of deferred work, which must last as long as the work.
    pub(super) description: RefCell<Vec<Box<dyn Any>>>,
}

impl Ticket {
    pub(crate) fn context(&self) -> usize {
        self.0.context.get() as usize
    }

    /// Whether an entry has been read, and not yet taken.
    pub(crate) fn is_done(&self) -> bool {
        !self.0.entries.borrow().is_empty()
    }

    /// Whether the first bytes have arrived.
    pub(crate) fn has_begun(&self) -> bool {
        self.buffer().has_begun()
    }

    /// The first `len` bytes of the buffer.
    pub(crate) fn received(&self, len: usize) -> Vec<u8> {
        self.buffer().received(len)
    }

    /// Everything that the buffer holds now.
    pub(crate) fn snapshot(&self) -> Vec<u8> {
        self.buffer().snapshot()
    }

    /// The same, read backwards, so that it meets a writer that is still going forwards.
    pub(crate) fn snapshot_from_the_end(&self) -> Vec<u8> {
        self.buffer().snapshot_from_the_end()
    }

    /// Overwrites the buffer that the provider has written.
    pub(crate) fn reuse(&self) {
        self.buffer().scribble();
    }

    /// Overwrites the buffers that the provider reads.
    pub(crate) fn scribble(&self) {
        self.0.inputs.iter().for_each(Buffer::scribble);
    }

    /// The buffer that is written, or else the one that is read.
    pub(super) fn buffer(&self) -> &Buffer {
        self.0.output.as_ref().unwrap_or_else(|| &self.0.inputs[0])
    }

    pub(super) fn take(&self) -> Done {
        self.0.entries.borrow_mut().pop_front().expect("an entry")
    }

    /// Keeps an entry, and returns whether it is the operation's last.
    #[track_caller]
    pub(super) fn record(&self, entry: &fi_cq_tagged_entry, mut done: Done) -> bool {
        let Operation { output, fetched, flags, entries, .. } = &*self.0;
        let (buffer, multi) = (self.buffer(), flags & FI_MULTI_RECV != 0);
        self.scribble();
        if output.is_none() {
            // Nothing comes back.
        } else if let Some(len) = *fetched {
            done.bytes = buffer.received(len);
            done.len = len;
        } else if flags & (FI_PEEK | FI_DISCARD) != 0 {
            buffer.received(0);
        } else if multi && done.error == 0 && done.len > 0 {
            done.bytes = buffer.at(entry.buf as usize, done.len);
        } else if !multi && matches!(done.error, 0 | FI_ETRUNC | FI_EADDRNOTAVAIL) {
            done.bytes = buffer.received(done.len);
        }
        let last = !multi || done.flags & FI_MULTI_RECV != 0;
        entries.borrow_mut().push_back(done);
        last
    }
}
