//! A safe wrapper of libibverbs.
//!
//! Every object keeps alive those that it was created from, and a queue owns the memory of its work
//! requests. So nothing can be destroyed out of order, or reused while the device can reach it.

#![allow(unsafe_code)]

mod cq;
mod datagram;
mod device;
mod library;
mod memory;
mod qp;
mod queues;
mod receive;

use std::any::Any;
use std::ffi::c_int;
use std::process;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::io::Errno;
use tracing::error;

pub(super) use self::cq::{CompletionChannel, Failure, WorkCompletion};
pub(super) use self::datagram::{DatagramQp, MAX_DATAGRAM};
pub(super) use self::device::{AsyncEvent, Destination, Device, Fabric, Partition, Port};
pub(in crate::link) use self::library::has_devices;
pub(super) use self::memory::{
    BUFFER_SIZE, MemoryRegion, ProtectionDomain, RegisteredBuffer, Rights,
};
pub(super) use self::qp::{Path, QueuePair};
pub(super) use self::queues::SharedQueues;
use super::VerbsError;
use crate::link::sys::last_errno;

type Parent = Arc<dyn Any + Send + Sync>;

/// Owns a libibverbs object, and keeps its parents alive until it is destroyed.
struct Handle<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    /// The process that created it. A forked child shares the kernel's objects, and must not
    /// destroy them.
    owner: u32,
    _parents: Vec<Parent>,
}

// SAFETY: no verbs object is tied to the thread that created it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: a shared handle gives only the pointer, and libibverbs locks an object in each call on
// it.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes ownership of what `call` returned, which is null, with `errno` set, if it failed.
    ///
    /// # Safety
    /// Nothing else owns `object`, it depends on no objects but `parents`, and `destroy` frees it.
    unsafe fn new(
        call: &'static str,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        parents: &[&dyn AsParent],
    ) -> Result<Self, VerbsError> {
        let object = NonNull::new(object).ok_or_else(|| VerbsError::Call(call, last_errno()))?;
        let _parents = parents.iter().map(|parent| parent.as_parent()).collect();
        Ok(Self { object, destroy, owner: process::id(), _parents })
    }

    fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if self.owner != process::id() {
            return;
        }
        // SAFETY: this handle is the only owner, and `destroy` matches the object, which it leaves
        // whole if it fails. Every child holds the handle alive, so none is left, and the parents are
        // dropped only after this.
        let destroy = || check("its destruction", unsafe { (self.destroy)(self.as_ptr()) });
        // The kernel allocates even for this, so it can fail for a moment. A queue pair or a
        // registration that stayed would still let peers reach the program's memory.
        if let Err(why) = destroy().or_else(|_| destroy()).or_else(|_| destroy()) {
            error!("an {} is left: {why}", std::any::type_name::<T>());
        }
    }
}

trait AsParent {
    fn as_parent(&self) -> Parent;
}

impl<T: Any + Send + Sync> AsParent for Arc<T> {
    fn as_parent(&self) -> Parent {
        self.clone()
    }
}

/// Checks a status. Most calls return an `errno`, some its negative, and some -1 with `errno` set.
fn check(call: &'static str, status: c_int) -> Result<(), VerbsError> {
    match status {
        0 => Ok(()),
        -1 => Err(VerbsError::Call(call, last_errno())),
        _ => Err(VerbsError::Call(call, Errno::from_raw_os_error(status.abs()))),
    }
}
