//! The buffers that the context holds. Each has the key of the transfer that awaits it.

use std::mem;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::slots::Key;
use crate::{RecvBuffer, SendBuffer};

/// Owned bytes to send, such as a `Vec<u8>`, `Bytes`, an array, a `String` or a `&'static [u8]`.
pub trait Buffer: AsRef<[u8]> + Send + Sync + 'static {}

impl<B: AsRef<[u8]> + Send + Sync + 'static> Buffer for B {}

/// It shares the bytes with their future, so that either can be dropped first.
pub(super) struct Outgoing {
    pub(super) key: Key,
    pub(super) bytes: Arc<dyn Buffer>,
}

impl SendBuffer for Outgoing {
    fn size(&self) -> usize {
        self.run(0).len()
    }

    fn run(&self, offset: usize) -> &[u8] {
        &(*self.bytes).as_ref()[offset..]
    }
}

pub(super) type Salvaged = (Key, Vec<u8>);

pub(super) struct Incoming {
    pub(super) key: Key,
    pub(super) bytes: Vec<u8>,
    /// A context that closes drops its buffers. This takes the program's own back to their futures.
    pub(super) salvage: Option<Sender<Salvaged>>,
}

impl Incoming {
    pub(super) fn into_bytes(mut self) -> Vec<u8> {
        self.salvage = None;
        mem::take(&mut self.bytes)
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(salvage) = &self.salvage {
            // It fails only if no future is left to want the buffer.
            _ = salvage.send((self.key, mem::take(&mut self.bytes)));
        }
    }
}

impl RecvBuffer for Incoming {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn run_mut(&mut self, offset: usize) -> &mut [u8] {
        &mut self.bytes[offset..]
    }
}
