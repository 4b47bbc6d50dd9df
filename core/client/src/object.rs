//! What all objects share: ownership of a `fid`, and calls through its tables.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};

use weft_sys::*;

use crate::{Error, Result};

/// Calls a slot of an object's table, as libfabric's inline functions do, and checks the result.
///
/// `call!(ep => tagged.inject(buf, len, dest, tag))` is `fi_tinject`. The object, a raw pointer, is
/// passed as the first argument. It needs an `unsafe` block, and gives a `Result<usize>`.
#[macro_export]
macro_rules! call {
    ($object:expr => $table:ident.$slot:ident($($arg:expr),* $(,)?)) => {{
        let object = $object;
        match (*(*object).$table).$slot {
            Some(slot) => $crate::Error::check(slot(object.cast(), $($arg),*) as isize),
            None => Err($crate::Error($crate::sys::FI_ENOSYS)),
        }
    }};
}

/// An open libfabric object.
pub trait Object: Sized {
    /// The C structure, which begins with a `fid`.
    type Raw;

    /// The C object, which stays owned by `self`.
    fn as_raw(&self) -> *mut Self::Raw;

    /// The object's `fid`.
    fn fid(&self) -> *mut fid {
        self.as_raw().cast()
    }

    /// `fi_close`. An object that refuses is handed back.
    fn close(self) -> Result<(), StillOpen<Self>> {
        // SAFETY: the object is open, and is forgotten once it is not.
        match unsafe { call!(self.fid() => ops.close()) } {
            Ok(_) => {
                std::mem::forget(self);
                Ok(())
            }
            Err(error) => Err(StillOpen { object: self, error }),
        }
    }

    /// `fi_ep_bind`, `fi_mr_bind` and their kin.
    fn bind(&self, object: &impl Object, flags: u64) -> Result {
        // SAFETY: both objects are open.
        unsafe { call!(self.fid() => ops.bind(object.fid(), flags)) }.map(drop)
    }

    /// `fi_enable`, or `fi_mr_enable`.
    fn enable(&self) -> Result {
        // SAFETY: this command takes no argument.
        unsafe { self.control(FI_ENABLE, null_mut()) }
    }

    /// `fi_control`.
    ///
    /// # Safety
    /// `arg` is what `command` takes.
    unsafe fn control(&self, command: c_int, arg: *mut c_void) -> Result {
        // SAFETY: the object is open, and `arg` has the type that `command` takes.
        unsafe { call!(self.fid() => ops.control(command, arg)) }.map(drop)
    }

    /// `fi_set_val`.
    ///
    /// # Safety
    /// `T` is the type of the value that `name` names.
    unsafe fn set_val<T>(&self, name: c_int, mut value: T) -> Result {
        let mut var = fi_fid_var { name, val: (&raw mut value).cast() };
        // SAFETY: this command takes a `fi_fid_var`.
        unsafe { self.control(FI_SET_VAL, (&raw mut var).cast()) }
    }

    /// `fi_get_val`.
    ///
    /// # Safety
    /// `T` is the type of the value that `name` names.
    unsafe fn get_val<T: Default>(&self, name: c_int) -> Result<T> {
        let mut value = T::default();
        let mut var = fi_fid_var { name, val: (&raw mut value).cast() };
        // SAFETY: this command takes a `fi_fid_var`.
        unsafe { self.control(FI_GET_VAL, (&raw mut var).cast()) }?;
        Ok(value)
    }
}

/// A queue or a counter.
pub trait Waitable: Object {
    /// `FI_GETWAIT`, on an object that was opened with `FI_WAIT_FD`.
    fn wait_fd(&self) -> Result<BorrowedFd<'_>> {
        // Other kinds of wait object store up to two words.
        let mut out: [c_int; 4] = [-1; 4];
        // SAFETY: `out` has room, and the descriptor is open for as long as the object.
        unsafe {
            self.control(FI_GETWAIT, out.as_mut_ptr().cast())?;
            Ok(BorrowedFd::borrow_raw(out[0]))
        }
    }
}

/// An object that refused to close.
pub struct StillOpen<T> {
    /// The object, as usable as before.
    pub object: T,
    /// Why it refused.
    pub error: Error,
}

impl<T> fmt::Debug for StillOpen<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> From<StillOpen<T>> for Error {
    fn from(refusal: StillOpen<T>) -> Self {
        refusal.error
    }
}

/// Owns a C object that begins with a `fid`.
#[derive(Debug)]
pub(crate) struct Handle<T>(pub(crate) NonNull<T>);

// SAFETY: libfabric ties no object to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: a domain is `FI_THREAD_SAFE`, unless whoever opened it has promised to keep to its level.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the object that `open` stores through its argument.
    pub(crate) fn open(open: impl FnOnce(*mut *mut T) -> Result<usize>) -> Result<Self> {
        let mut raw = null_mut();
        open(&raw mut raw)?;
        Ok(Self(NonNull::new(raw).expect("the provider reported success and gave no object")))
    }

    #[inline]
    pub(crate) fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: the object is open. One that refuses is leaked, which keeps its children valid.
        let _ = unsafe { call!(self.get().cast::<fid>() => ops.close()) };
    }
}

/// Declares a type that owns a C object.
macro_rules! object {
    ($(#[$doc:meta])* $name:ident($raw:ty $(, $more:ty)?)) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name(pub(crate) $crate::object::Handle<$raw> $(, pub(crate) $more)?);

        impl $crate::Object for $name {
            type Raw = $raw;

            #[inline]
            fn as_raw(&self) -> *mut $raw {
                self.0.get()
            }
        }
    };
}
pub(crate) use object;
