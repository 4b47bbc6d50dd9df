//! libfabric's C tables, with a file for each object.
//!
//! Every entry point relies on what libfabric's manual requires of a program: a `fid` is an open
//! object of the class whose table it was called through, and any other pointer is null or valid as
//! the manual describes it. Null is checked. Each safety note names the part that its block needs.

#![allow(unsafe_code)]

mod atomic;
mod av;
mod cm;
mod cntr;
mod cq;
mod domain;
mod endpoint;
mod eq;
mod fabric;
mod fast;
mod host;
mod info;
mod log;
mod mr;
mod nic;
mod object;
mod opened;
mod options;
mod passive;
mod provider;
mod rma;
mod scalable;
mod shared;
mod sockaddr;
mod standby;
mod transfer;
mod trigger;
mod waitable;

use std::any::Any;
use std::ffi::{CStr, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;
use std::{ptr, slice};

pub use provider::initialize;

use crate::error::{ensure, error};
use crate::op::loan::KEPT_IN_PANIC;
use crate::{Errno, Error, Result};

/// Runs the body of an entry point that returns a count. An error is logged, and no panic escapes.
#[inline(always)]
fn counted(call: &'static str, body: impl FnOnce() -> Result<usize>) -> isize {
    let body = AssertUnwindSafe(
        #[inline(always)]
        move || match body() {
            Ok(count) => count as isize,
            Err(error) => failed(call, error),
        },
    );
    catch_unwind(body).unwrap_or_else(|panic| panicked(call, panic))
}

/// Runs the body of an entry point that returns a status.
#[inline(always)]
fn status(call: &'static str, body: impl FnOnce() -> Result<()>) -> c_int {
    counted(call, || body().map(|()| 0)) as c_int
}

#[cold]
#[inline(never)]
fn failed(call: &str, error: Error) -> isize {
    if let Some(cause) = error.cause() {
        tracing::warn!("{call}: {cause}");
    }
    -error.errno().raw() as isize
}

#[cold]
#[inline(never)]
fn panicked(call: &str, panic: Box<dyn Any + Send>) -> isize {
    // Dropping the payload could panic again, so leak it. The panic hook has already printed it.
    std::mem::forget(panic);
    let code = failed(call, Errno::OTHER.because("the provider panicked"));
    if KEPT_IN_PANIC.take() { 0 } else { code }
}

/// The argument `name`, which must not be null.
///
/// # Safety
///
/// `pointer` is null, or valid for `'a`.
#[inline(always)]
unsafe fn required<'a, T>(pointer: *const T, name: &'static str) -> Result<&'a T> {
    // SAFETY: `pointer` is null, or valid for `'a`.
    unsafe { pointer.as_ref() }.ok_or_else(|| error!(INVAL, "{name} is null"))
}

/// The argument `name`, an array that may be null only if it is empty.
///
/// # Safety
///
/// `pointer` is null, or `len` elements are valid there for `'a`.
#[inline(always)]
unsafe fn array<'a, T>(pointer: *const T, len: usize, name: &'static str) -> Result<&'a [T]> {
    if pointer.is_null() {
        ensure!(len == 0, INVAL, "{name} is null, but its length is {len}");
        return Ok(&[]);
    }
    // SAFETY: `pointer` is not null, so `len` elements are valid there for `'a`.
    Ok(unsafe { slice::from_raw_parts(pointer, len) })
}

/// # Safety
///
/// `pointer` is null, or a C string that is valid for `'a`.
unsafe fn string<'a>(pointer: *const c_char) -> Option<&'a CStr> {
    // SAFETY: `pointer` is not null, so it is a C string that is valid for `'a`.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })
}

/// An output argument. It is checked for null before the call has any effect, and is never read,
/// since it may be uninitialised.
struct Out<T>(*mut T);

impl<T> Out<T> {
    /// # Safety
    ///
    /// `pointer` is null, or writable while the result lives.
    unsafe fn new(pointer: *mut T, name: &'static str) -> Result<Self> {
        ensure!(!pointer.is_null(), INVAL, "{name} is null");
        Ok(Self(pointer))
    }

    /// The same for a new object, which is refused while memory is short.
    ///
    /// # Safety
    ///
    /// `pointer` is null, or writable while the result lives.
    unsafe fn for_object(pointer: *mut T, name: &'static str) -> Result<Self> {
        weft_limits::memory::ensure()?;
        // SAFETY: `pointer` is null, or writable while the result lives.
        unsafe { Self::new(pointer, name) }
    }

    fn set(self, value: T) {
        // SAFETY: `new` refused null, and any other pointer is writable while `self` lives.
        unsafe { self.0.write(value) }
    }
}

/// Copies as much of `bytes` as fits in `*len`, and sets `*len` to their full length. Returns whether
/// all fit. A null buffer asks for the length alone.
///
/// # Safety
///
/// `len` is null or valid, and `buffer` is null or has room for `*len` bytes.
unsafe fn give(bytes: &[u8], buffer: *mut u8, len: *mut usize) -> Result<bool> {
    // SAFETY: `len` is checked for null, and at most `*len` bytes go to a non-null `buffer`.
    unsafe {
        let room = *required(len, "the length")?;
        let room = if buffer.is_null() { 0 } else { room.min(bytes.len()) };
        if room > 0 {
            ptr::copy_nonoverlapping(bytes.as_ptr(), buffer, room);
        }
        len.write(bytes.len());
        Ok(room == bytes.len())
    }
}

/// Writes as much of `text` as fits, and a NUL. Returns the number of bytes written.
///
/// # Safety
///
/// `buffer` is null or has room for `room` bytes.
unsafe fn give_text(text: &[u8], buffer: *mut c_char, room: usize) -> usize {
    if buffer.is_null() || room == 0 {
        return 0;
    }
    let len = text.len().min(room - 1);
    // SAFETY: `buffer` has `room` bytes, and `len` is less than that.
    unsafe {
        ptr::copy(text.as_ptr(), buffer.cast(), len);
        buffer.add(len).write(0);
    }
    len + 1
}

/// Adds to the text that `fi_tostr` has gathered.
///
/// # Safety
///
/// `buffer` is a C string, with `room` bytes from its NUL on.
unsafe fn append_text(text: &str, buffer: *mut c_char, room: usize) {
    // SAFETY: the string ends within `buffer`, which has `room` bytes from there.
    unsafe { give_text(text.as_bytes(), buffer.add(libc::strlen(buffer)), room) };
}

/// A timeout in milliseconds. A negative one means no timeout.
fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

/// The C structures hold their tables by mutable pointers, though nothing writes through them.
const fn table<T>(table: &'static T) -> *mut T {
    ptr::from_ref(table).cast_mut()
}
