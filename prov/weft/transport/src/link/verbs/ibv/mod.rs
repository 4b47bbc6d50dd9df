//! A safe wrapper of libibverbs.
//!
//! Every object holds those that it was made from, and a queue holds the memory of its work
//! requests, so nothing can be destroyed out of order or reused while the device has it.

#![allow(unsafe_code)]

mod device;
mod library;
mod memory;
mod pair;
mod queues;

use std::any::Any;
use std::ffi::c_int;
use std::process;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::io::Errno;
use tracing::warn;

pub(super) use self::device::{Device, Event, Fabric, Port};
pub(super) use self::library::has_devices;
pub(super) use self::memory::{BUFFER, Buffer, Domain, Region};
pub(super) use self::pair::{Path, QueuePair};
pub(super) use self::queues::{Completion, CompletionChannel, Queues};
use super::Obstacle;
use crate::link::sys::last_errno;

type Parent = Arc<dyn Any + Send + Sync>;

/// An object of the library's. It is destroyed before its parents.
struct Handle<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    /// A forked child shares the kernel's objects with this process, and must not destroy them.
    owner: u32,
    _parents: Vec<Parent>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes what `call` returned: null, with `errno` set, if it failed.
    ///
    /// # Safety
    /// The object is the caller's alone, needs no more than `parents`, and `destroy` frees it.
    unsafe fn new(
        call: &'static str,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        parents: &[&dyn AsParent],
    ) -> Result<Self, Obstacle> {
        let object = NonNull::new(object).ok_or_else(|| Obstacle::Call(call, last_errno()))?;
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
        // SAFETY: the object is ours, and its children, which hold it, are gone.
        if let Err(why) = check("its destruction", unsafe { (self.destroy)(self.as_ptr()) }) {
            warn!("an {} is left: {why}", std::any::type_name::<T>());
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

/// Most calls return an error number, some its negative, and some -1 with `errno` set.
fn check(call: &'static str, status: c_int) -> Result<(), Obstacle> {
    match status {
        0 => Ok(()),
        -1 => Err(Obstacle::Call(call, last_errno())),
        _ => Err(Obstacle::Call(call, Errno::from_raw_os_error(status.abs()))),
    }
}
