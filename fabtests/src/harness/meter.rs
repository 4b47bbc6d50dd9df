//! Counts of a process's allocations and system calls, the provider's among them.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{c_int, c_long, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Child, fault};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

/// How many times any library in this process has called the allocator.
pub(crate) fn allocations() -> usize {
    ALLOCATIONS.load(Relaxed)
}

/// Defines functions that the dynamic linker prefers to glibc's, and that count and pass on.
macro_rules! counted {
    ($($name:ident($($arg:ident: $ty:ty),*) = $real:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $ty),*) -> *mut c_void {
            unsafe extern "C" {
                fn $real($($arg: $ty),*) -> *mut c_void;
            }
            ALLOCATIONS.fetch_add(1, Relaxed);
            if fault::allocation_fails() {
                return null_mut();
            }
            // SAFETY: the two functions have one contract.
            unsafe { $real($($arg),*) }
        }
    )*};
}

counted! {
    malloc(len: usize) = __libc_malloc;
    calloc(count: usize, len: usize) = __libc_calloc;
    realloc(old: *mut c_void, len: usize) = __libc_realloc;
    memalign(align: usize, len: usize) = __libc_memalign;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(out: *mut *mut c_void, align: usize, len: usize) -> c_int {
    // SAFETY: by `posix_memalign`'s contract, the alignment is valid and the result has a place.
    unsafe {
        *out = memalign(align, len);
        if (*out).is_null() { libc::ENOMEM } else { 0 }
    }
}

/// Runs `prepare` and then `work` in a child. Returns how often `work` made each system call.
pub(crate) fn system_calls<T>(
    prepare: impl FnOnce() -> T,
    work: impl FnOnce(&T),
) -> BTreeMap<c_long, usize> {
    // No library makes this call, so it can mark where the work begins and ends.
    const MARK: c_long = libc::SYS_getpgid;
    let mark = || rustix::process::getpgid(None).expect("getpgid");

    let child = Child::spawn(|parent| {
        let prepared = prepare();
        parent.barrier();
        mark();
        work(&prepared);
        mark();
    });
    child.recv();
    let tracee = Tracee::seize(&child);
    child.send(&[]);

    let mut calls = std::iter::repeat_with(|| tracee.next_call());
    calls.find(|&call| call == MARK);
    let mut counts = BTreeMap::new();
    for call in calls.take_while(|&call| call != MARK) {
        *counts.entry(call).or_default() += 1;
    }
    tracee.request(libc::PTRACE_DETACH, 0, null_mut());
    child.join();
    counts
}

/// A child that this process traces, and that is stopped between calls of the methods.
struct Tracee(libc::pid_t);

impl Tracee {
    fn seize(child: &Child) -> Self {
        let tracee = Self(child.pid().as_raw_pid());
        tracee.request(libc::PTRACE_SEIZE, 0, libc::PTRACE_O_TRACESYSGOOD as _);
        tracee.request(libc::PTRACE_INTERRUPT, 0, null_mut());
        tracee.await_stop();
        tracee
    }

    /// Runs the child until it enters a system call, and returns the call's number.
    fn next_call(&self) -> c_long {
        loop {
            self.request(libc::PTRACE_SYSCALL, 0, null_mut());
            self.await_stop();
            // SAFETY: the structure is plain numbers.
            let mut info: libc::ptrace_syscall_info = unsafe { std::mem::zeroed() };
            self.request(libc::PTRACE_GET_SYSCALL_INFO, size_of_val(&info), (&raw mut info).cast());
            if info.op == libc::PTRACE_SYSCALL_INFO_ENTRY {
                // SAFETY: `op` says that this member is the one in use.
                return unsafe { info.u.entry.nr } as c_long;
            }
        }
    }

    fn await_stop(&self) {
        let mut status = 0;
        // SAFETY: `status` is a place for the result.
        let waited = unsafe { libc::waitpid(self.0, &raw mut status, 0) };
        assert!(waited == self.0 && libc::WIFSTOPPED(status), "the traced process ended");
    }

    fn request(&self, request: libc::c_uint, size: usize, data: *mut c_void) {
        // SAFETY: the one request here that writes is given a buffer with its size.
        let result = unsafe { libc::ptrace(request, self.0, size, data) };
        assert!(result >= 0, "ptrace: {}", std::io::Error::last_os_error());
    }
}
