//! Running out of memory without an abort.
//!
//! Rust aborts when an allocation fails, and most of its allocations cannot be made fallible. So the
//! [`Allocator`] serves a small one that fails from a fixed reserve, and the call that is under way
//! runs to its end. What must not happen then is more work being taken on. So a call that would keep
//! memory asks [`ensure`] first, and a collection that grows with the job [grows](grow) fallibly.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, hint, ptr};

use rustix::io::Errno;

use crate::reserve::{MAX_BLOCK, Reserve};

static RESERVE: Reserve = Reserve::new();

/// Whether the heap has failed since it was last found to have room.
static SHORT: AtomicBool = AtomicBool::new(false);

/// The heap has no room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfMemory;

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&crate::describe(Errno::NOMEM.raw_os_error()))
    }
}

impl std::error::Error for OutOfMemory {}

/// A quick check: false only if [`ensure`] would succeed.
#[inline(always)]
pub fn is_short() -> bool {
    SHORT.load(Relaxed)
}

/// Fails from when the heap has run out, until it has room again.
#[inline]
pub fn ensure() -> Result<(), OutOfMemory> {
    if is_short() { ensure_room(0) } else { Ok(()) }
}

/// Checks that `len` bytes can be had, for a collection that cannot grow fallibly.
#[cold]
pub fn ensure_room(len: usize) -> Result<(), OutOfMemory> {
    if len <= MAX_BLOCK && !is_short() {
        return Ok(());
    }
    // With room for the reserve's largest block, the next allocation will not need the reserve.
    let layout = Layout::array::<u8>(len.max(MAX_BLOCK)).map_err(|_| OutOfMemory)?;
    // SAFETY: the size is not 0. The compiler must not see that the block is unused, or it would
    // take success for granted.
    let block = hint::black_box(unsafe { System.alloc(layout) });
    if block.is_null() {
        return Err(OutOfMemory);
    }
    // SAFETY: `System` has just allocated it, with this layout.
    unsafe { System.dealloc(block, layout) };
    SHORT.store(false, Relaxed);
    Ok(())
}

/// Runs a collection's `try_reserve`, unless that would only use up the reserve.
pub fn grow<E>(try_reserve: impl FnOnce() -> Result<(), E>) -> Result<(), OutOfMemory> {
    ensure()?;
    try_reserve().map_err(|_| OutOfMemory)
}

/// The system's allocator, with a reserve for when that fails. Make it the `#[global_allocator]`.
#[derive(Clone, Copy, Debug)]
pub struct Allocator;

#[cold]
fn from_reserve(layout: Layout) -> *mut u8 {
    SHORT.store(true, Relaxed);
    RESERVE.take(layout).unwrap_or(ptr::null_mut())
}

// SAFETY: a block is `System`'s or the reserve's, each of which honours its layout and hands it out
// once, and its address tells to which it goes back.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the size is not 0, by this function's contract.
        let block = unsafe { System.alloc(layout) };
        if block.is_null() { from_reserve(layout) } else { block }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the size is not 0, by this function's contract.
        let mut block = unsafe { System.alloc_zeroed(layout) };
        if block.is_null() {
            block = from_reserve(layout);
            if !block.is_null() {
                // SAFETY: the block is new, and that long.
                unsafe { block.write_bytes(0, layout.size()) };
            }
        }
        block
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if RESERVE.contains(block) {
            return RESERVE.put(block, layout);
        }
        // SAFETY: it was allocated with `layout`, and not from the reserve.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, len: usize) -> *mut u8 {
        if !RESERVE.contains(old) {
            // SAFETY: `old` is `System`'s, and the two functions have one contract.
            let block = unsafe { System.realloc(old, layout, len) };
            if !block.is_null() {
                return block;
            }
        }
        // SAFETY: by the contract, `len` is not 0 and makes a valid layout. The copy is within both
        // blocks, which are distinct, and `old` is freed only once it is done.
        unsafe {
            let block = self.alloc(Layout::from_size_align_unchecked(len, layout.align()));
            if !block.is_null() {
                block.copy_from_nonoverlapping(old, len.min(layout.size()));
                self.dealloc(old, layout);
            }
            block
        }
    }
}
