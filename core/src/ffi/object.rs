//! Ownership at the C boundary: how an object is handed to a program, kept busy and closed.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int, c_void};
use std::mem::{self, ManuallyDrop};
use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{process, ptr};

use hashbrown::HashSet;
use weft_sys::*;

use super::host::host;
use super::{Out, append_text, status, table};
use crate::Result;
use crate::error::{ensure, error};
use crate::sync::lock;

/// A class of libfabric object.
pub(super) trait Class: Sized + 'static {
    /// Its C structure, which starts with a `fid`.
    type Fid;
    const CLASS: usize;
    const NAME: &'static str;
    /// The commands of `fi_control` that succeed with nothing to do.
    const NO_OPS: &'static [c_int] = &[];

    /// Whether an object of this type can have that class.
    fn has_class(class: usize) -> bool {
        class == Self::CLASS
    }

    /// Its C structure, around `fid`.
    fn header(&self, fid: fid) -> Self::Fid;

    /// Runs in `fi_close`, while its parent and the objects bound to it are still open.
    fn close(_this: &Object<Self>) {}

    /// Runs after [`close`](Self::close), and fails if the program may not yet free its buffers. The
    /// object is then good for nothing but another `fi_close`, which runs only this.
    fn finish_close(_this: &Object<Self>) -> Result<()> {
        Ok(())
    }

    /// `fi_*_bind`.
    ///
    /// # Safety
    ///
    /// `other` is null or an open object, of any provider.
    unsafe fn bind(_this: &'static Object<Self>, _other: *mut fid, _flags: u64) -> Result<()> {
        Err(error!(NOSYS, "nothing can be bound to the {}", Self::NAME))
    }

    /// `fi_control`.
    ///
    /// # Safety
    ///
    /// `argument` is null or what the manual gives for `command`.
    unsafe fn control(
        _this: &'static Object<Self>,
        command: c_int,
        _argument: *mut c_void,
    ) -> Result<()> {
        if Self::NO_OPS.contains(&command) { Ok(()) } else { Err(unknown_command::<Self>(command)) }
    }
}

pub(super) fn unknown_command<T: Class>(command: c_int) -> crate::Error {
    error!(NOSYS, "the {} has no command {command}", T::NAME)
}

/// The addresses of the objects that make an object's `fi_close` fail with `-FI_EBUSY`: its children,
/// and those that are bound to it.
type Users = Mutex<HashSet<usize>>;

/// An object on the heap, which the program owns from [`Object::open`] to `fi_close`.
///
/// References to it are `'static`, though it is freed when it closes. Only an object that
/// [`uses`](Self::uses) it may keep one, since it cannot close before that object has.
#[repr(C)]
pub(super) struct Object<T: Class> {
    header: UnsafeCell<T::Fid>,
    inner: T,
    users: Users,
    uses: Mutex<Vec<&'static Users>>,
    /// The process that opened it.
    owner: u32,
    closing: AtomicBool,
}

impl<T: Class> Deref for Object<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: Class> Object<T> {
    const OPS: fi_ops = fi_ops {
        close: Some(Self::close),
        bind: Some(Self::bind),
        control: Some(Self::control),
        tostr: Some(Self::tostr),
        ..fi_ops::ENOSYS
    };

    /// Hands a new object to the program.
    pub(super) fn open(inner: T, context: *mut c_void, out: Out<*mut T::Fid>) -> &'static Self {
        let header = inner.header(fid { fclass: T::CLASS, context, ops: table(&Self::OPS) }).into();
        let (users, uses, closing) = Default::default();
        let object = Box::into_raw(Box::new(Self {
            header,
            inner,
            users,
            uses,
            owner: process::id(),
            closing,
        }));
        object.expose_provenance();
        // SAFETY: the box lives until the object is closed.
        let object = unsafe { &*object };
        out.set(object.header());
        object
    }

    /// # Safety
    ///
    /// `fid` is an open object of this type, or the `fid` that starts one.
    #[inline(always)]
    pub(super) unsafe fn of<F>(fid: *mut F) -> &'static Self {
        // SAFETY: the header is the first field of the object, which lives until it is closed.
        unsafe { &*fid.cast() }
    }

    /// Makes room for one more user. A domain may have millions, in its regions.
    pub(super) fn reserve_user(&self) -> Result<()> {
        Ok(weft_limits::memory::grow(|| lock(&self.users).try_reserve(1))?)
    }

    /// Keeps `other` open until this object closes.
    pub(super) fn uses<U: Class>(&self, other: &'static Object<U>) {
        if lock(&other.users).insert(ptr::from_ref(self).addr()) {
            lock(&self.uses).push(&other.users);
        }
    }

    /// The object `fid`, if it is one of this object's children and of `U`'s class.
    ///
    /// # Safety
    ///
    /// This object's users of that class must have the type `U`.
    pub(super) unsafe fn child<U: Class>(&self, fid: *mut fid) -> Option<&'static Object<U>> {
        let users = lock(&self.users);
        // SAFETY: a user is open, and its class gives its type.
        unsafe {
            (users.contains(&fid.addr()) && U::has_class((*fid).fclass)).then(|| Object::of(fid))
        }
    }

    /// The address of its `fid`.
    pub(super) fn address(&self) -> usize {
        self.header().addr()
    }

    /// The C structure, which the host and the program may write between calls.
    pub(super) fn header(&self) -> *mut T::Fid {
        // `fi_close` frees the box through this pointer, so it needs the provenance of the whole box.
        ptr::with_exposed_provenance_mut(self.header.get().addr())
    }

    unsafe extern "C" fn close(fid: *mut fid) -> c_int {
        status("fi_close", || {
            // SAFETY: `fid` is open, and only objects of this type have this table.
            let this = unsafe { Self::of(fid) };
            // In a forked child its locks may be held for ever, and its descriptors are shared with
            // the parent, so closing does nothing.
            if this.owner != process::id() {
                return Ok(());
            }
            let users = lock(&this.users).len();
            ensure!(users == 0, BUSY, "the {} is in use by {users} open objects", T::NAME);
            // Even after a panic the object is gone, and must not keep its parent busy.
            let free = Free(fid.cast::<Self>());
            if !this.closing.swap(true, Relaxed) {
                T::close(this);
            }
            T::finish_close(this).inspect_err(|_| mem::forget(free))
        })
    }

    fn unless_closing(&self) -> Result<&Self> {
        ensure!(!self.closing.load(Relaxed), OPBADSTATE, "the {} is closing", T::NAME);
        Ok(self)
    }

    unsafe extern "C" fn bind(fid: *mut fid, other: *mut fid, flags: u64) -> c_int {
        // SAFETY: `fid` is open and of this type, and `other` is null or open.
        status("fi_bind", || unsafe { T::bind(Self::of(fid).unless_closing()?, other, flags) })
    }

    unsafe extern "C" fn control(fid: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
        // SAFETY: `fid` is open and of this type, and `argument` is null or of the type that
        // `command` takes.
        status("fi_control", || unsafe {
            T::control(Self::of(fid).unless_closing()?, command, argument)
        })
    }

    unsafe extern "C" fn tostr(fid: *const fid, buffer: *mut c_char, room: usize) -> c_int {
        status("fi_tostr", || {
            let text = format!("fid: {} {} at {fid:p}\n", host().name, T::NAME);
            // SAFETY: libfabric passes its text so far, and the room that is left behind that.
            unsafe { append_text(&text, buffer, room) };
            Ok(())
        })
    }
}

/// Frees an object once it has closed. It must not move before that, since other threads may still
/// reach it by its address, as through an unread event.
struct Free<T: Class>(*mut Object<T>);

impl<T: Class> Drop for Free<T> {
    fn drop(&mut self) {
        // SAFETY: `open` made the box, the program has given it up, and no object refers to it.
        let mut place = unsafe { Box::from_raw(self.0.cast::<ManuallyDrop<Object<T>>>()) };
        // SAFETY: it is not used again. Its memory goes last, so that no new object has its address
        // while its parents still list that.
        let Object { inner, uses, .. } = unsafe { ManuallyDrop::take(&mut place) };
        let _release = Release(self.0.addr(), uses);
        drop(inner);
    }
}

/// Removes a closed object's address from the users of every object that it kept open.
struct Release(usize, Mutex<Vec<&'static Users>>);

impl Drop for Release {
    fn drop(&mut self) {
        for users in lock(&self.1).drain(..) {
            lock(users).remove(&self.0);
        }
    }
}
