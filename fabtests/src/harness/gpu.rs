//! Buffers in a GPU's memory, or in that of the stand-in for its driver.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_long, c_void};
use std::ptr::{null_mut, slice_from_raw_parts_mut};
use std::rc::Rc;
use std::{env, mem, process};

use weft_client::sys::*;
use weft_client::{Domain, Mr, Object, Result};
pub(crate) use weft_cuda::tool::Allocator;
use weft_cuda::tool::{self, Memory};

use super::buffer::piece;
use super::{KIB, Node, Pipe, Random, Setup, sandbox};

thread_local! {
    /// With the process that opened it.
    static GPU: RefCell<Option<(u32, Option<tool::Gpu>)>> = const { RefCell::new(None) };
    /// Choose the memory of the buffers that the provider reads, and of those that it writes.
    static DICE: RefCell<[Random; 2]> = RefCell::new([Random::new(1), Random::new(2)]);
}

/// The GPU, unless this process was forked from one that had used it: CUDA does not allow that.
fn gpu() -> Option<tool::Gpu> {
    GPU.with_borrow_mut(|known| {
        if known.as_ref().is_none_or(|(owner, _)| *owner != process::id()) {
            let (inherited, opened) = (known.take(), tool::Gpu::open());
            assert!(opened.is_ok() || inherited.is_some(), "no GPU: {:?}", opened.err());
            mem::forget(inherited);
            *known = Some((process::id(), opened.ok()));
        }
        known.as_ref()?.1.clone()
    })
}

/// The bytes of the GPU that are free.
pub(crate) fn free_bytes() -> usize {
    gpu().expect("a GPU").free_bytes().expect("cuMemGetInfo")
}

/// The kinds of memory that `FABTESTS_MEMORY` names. `None` is the host's.
pub(super) fn kinds() -> Vec<Option<Allocator>> {
    let kind = |name| match name {
        "host" => None,
        "cuda" => Some(Allocator::Plain),
        "virtual" => Some(Allocator::Virtual(768 * KIB)),
        "managed" => Some(Allocator::Managed),
        _ => panic!("FABTESTS_MEMORY takes host, cuda, virtual and managed, not {name}"),
    };
    let names = env::var("FABTESTS_MEMORY").unwrap_or_default();
    names.split_terminator(',').map(kind).collect()
}

/// The memory of the next buffer, which the provider either reads or writes.
pub(super) fn next_kind(written: bool) -> Option<Allocator> {
    let kinds = &super::target().memory;
    DICE.with_borrow_mut(|dice| {
        (!kinds.is_empty()).then(|| dice[usize::from(written)].pick(kinds))
    })?
}

/// Device memory, and its region. The node closes that, if nothing else has, before its domain.
pub(crate) struct OnGpu {
    region: Rc<RefCell<Option<Mr>>>,
    pub(crate) memory: Memory,
}

impl OnGpu {
    pub(super) fn allocate(len: usize, allocator: Allocator) -> Option<Self> {
        let memory = gpu()?.allocate(len, allocator).expect("allocating device memory");
        Some(Self { region: Rc::default(), memory })
    }

    /// Registers all of it for the node's own operations.
    #[track_caller]
    pub(super) fn register(&self, node: &Node) {
        let mr =
            register(&node.domain, &[piece(self.memory.raw())], FI_HMEM_CUDA, FI_SEND | FI_RECV, 0);
        self.region.replace(Some(mr.expect("fi_mr_regattr")));
        let mut regions = node.device_regions.borrow_mut();
        regions.retain(|region| region.strong_count() > 0);
        regions.push(Rc::downgrade(&self.region));
    }

    pub(crate) fn desc(&self) -> *mut c_void {
        self.region.borrow().as_ref().map_or(null_mut(), Mr::descriptor)
    }

    #[track_caller]
    pub(crate) fn close_region(&self) {
        self.region.take().expect("an open region").close().expect("closing a region");
    }

    /// Frees the memory, and leaves its region open, as a cache of registrations does.
    pub(crate) fn free_under_region(self) -> Mr {
        self.region.take().expect("an open region")
    }

    pub(crate) fn part(&self, offset: usize, len: usize) -> *mut [u8] {
        slice_from_raw_parts_mut(self.memory.raw().cast::<u8>().wrapping_add(offset), len)
    }

    pub(crate) fn contents(&self) -> Vec<u8> {
        self.memory.read(0..self.memory.raw().len()).expect("reading device memory")
    }
}

/// Registers memory that must outlast any use of the region.
pub(crate) fn register(
    domain: &Domain,
    iov: &[iovec],
    iface: u32,
    access: u64,
    key: u64,
) -> Result<Mr> {
    let (mr_iov, iov_count) = (iov.as_ptr(), iov.len());
    let attr =
        fi_mr_attr { mr_iov, iov_count, access, requested_key: key, iface, ..Default::default() };
    // SAFETY: the attributes are valid, and a case keeps the memory while it uses the region.
    unsafe { Mr::register_attr(domain, &attr, 0) }
}

impl Node {
    /// Registered device memory of `len` bytes, which begins with `contents`.
    #[track_caller]
    pub(crate) fn on_gpu(&self, allocator: Allocator, len: usize, contents: &[u8]) -> OnGpu {
        let buffer =
            OnGpu::allocate(len, allocator).expect("a GPU: fork before the first use of one");
        buffer.memory.write(0, contents).expect("writing device memory");
        buffer.register(self);
        buffer
    }
}

impl Setup {
    /// With `FI_HMEM` and these capabilities. The buffers of its nodes stay the host's, but for those
    /// that a case [lends](super::Post::using).
    pub(crate) fn for_gpu(caps: u64) -> Self {
        sandbox::set_variable("FI_WEFT_HMEM", "yes");
        Self { memory: false, ..Self::with(FI_HMEM | caps) }
    }
}

/// The controls of the stand-in for the driver.
pub(crate) mod stand_in {
    use super::*;

    /// # Safety
    ///
    /// `F` is the type of the stand-in's function `name`.
    unsafe fn function<F>(name: &CStr) -> F {
        // SAFETY: both take C strings, and the library stays loaded.
        let found = unsafe {
            libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW), name.as_ptr())
        };
        assert!(!found.is_null(), "libcuda.so.1 is not the stand-in");
        // SAFETY: the caller vouches for the type.
        unsafe { mem::transmute_copy(&found) }
    }

    /// Has one of the driver's functions fail once in this process, after `spared` more calls.
    pub(crate) fn fail(name: &'static CStr, spared: c_int) {
        // SAFETY: that is its type.
        let fail: extern "C" fn(*const c_char, c_int) = unsafe { function(c"stand_in_fail") };
        fail(name.as_ptr(), spared);
    }

    /// Has this process meet the other end of `pipe` twice, amid its next copy.
    pub(crate) fn pause_next_copy(pipe: &'static Pipe) {
        extern "C" fn pause(pipe: &Pipe) {
            pipe.barrier();
            pipe.barrier();
        }
        // SAFETY: that is its type.
        let set: extern "C" fn(extern "C" fn(&Pipe), &Pipe) =
            unsafe { function(c"stand_in_amid_copy") };
        set(pause, pipe);
    }

    /// How many calls this process has made to the driver.
    pub(crate) fn calls() -> c_long {
        // SAFETY: that is its type.
        unsafe { function::<extern "C" fn() -> c_long>(c"stand_in_calls")() }
    }

    /// How often this process has mapped another's memory.
    pub(crate) fn opened() -> c_long {
        // SAFETY: that is its type.
        unsafe { function::<extern "C" fn() -> c_long>(c"stand_in_opened")() }
    }
}
