//! What a biased lock needs of the machine: thread IDs, and an asymmetric memory barrier.
//!
//! A [`light`] barrier and a [`heavy`] one together order memory as two full fences do. The light
//! one costs no instruction, because the heavy one has the kernel run a fence on every core that
//! is running a thread of this process.

#![allow(unsafe_code)]

#[cfg(loom)]
pub(super) use self::modelled::*;
#[cfg(not(loom))]
pub(super) use self::real::*;

#[cfg(not(loom))]
mod real {
    use std::sync::LazyLock;
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::atomic::compiler_fence;
    use std::time::Duration;

    use rustix::thread::MembarrierCommand::{PrivateExpedited, RegisterPrivateExpedited};
    use rustix::thread::{membarrier, membarrier_query};

    /// The address of the thread's control block, which is larger than 64 bytes. It is read from
    /// its register, since a thread-local variable in a shared library costs a function call.
    ///
    /// A new thread may get the ID of one that has exited, and with it that thread's locks. The
    /// reuse of the block orders the two.
    #[inline(always)]
    pub(in crate::sync) fn thread_id() -> usize {
        let id: usize;
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the ABI has `fs` point to the control block, whose first word is its own address.
        unsafe {
            std::arch::asm!("mov {}, fs:0", out(reg) id, options(nostack, pure, readonly, preserves_flags));
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: reading the thread pointer register has no other effect.
        unsafe {
            std::arch::asm!("mrs {}, tpidr_el0", out(reg) id, options(nostack, pure, nomem, preserves_flags));
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        // SAFETY: `pthread_self` has no preconditions.
        unsafe {
            id = libc::pthread_self() as usize;
        }
        id
    }

    /// Whether the kernel has [`heavy`].
    pub(in crate::sync) fn is_available() -> bool {
        static AVAILABLE: LazyLock<bool> =
            LazyLock::new(|| membarrier_query().contains_command(PrivateExpedited));
        *AVAILABLE
    }

    #[inline(always)]
    pub(in crate::sync) fn light() {
        compiler_fence(SeqCst);
    }

    /// Returns false if the kernel refused, as under a seccomp filter that was installed late. The
    /// caller has then waited far longer than a store takes to reach all cores, and must not rely
    /// on [`light`] again.
    pub(in crate::sync) fn heavy() -> bool {
        // Registering waits milliseconds for an RCU grace period, so only a process that needs a
        // barrier does it.
        let register = |_| membarrier(RegisterPrivateExpedited);
        let done = membarrier(PrivateExpedited)
            .or_else(|refusal| register(refusal).and_then(|()| membarrier(PrivateExpedited)));
        done.inspect_err(|_| std::thread::sleep(Duration::from_millis(10))).is_ok()
    }

    /// Gives way to a thread that holds a lock. It may have been preempted, or have a lower priority.
    pub(in crate::sync) fn relax(attempt: u32) {
        match attempt {
            ..100 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(50)),
        }
    }
}

#[cfg(loom)]
mod modelled {
    use std::cell::Cell;
    use std::sync::atomic::AtomicUsize;

    use loom::sync::atomic::Ordering::SeqCst;
    use loom::sync::atomic::fence;

    static NEXT_ID: AtomicUsize = AtomicUsize::new(128);

    loom::thread_local!(static ID: usize = NEXT_ID.fetch_add(128, SeqCst));

    thread_local! {
        /// Lets a model show that the lock is wrong without the barrier.
        pub(in crate::sync) static SKIP_HEAVY: Cell<bool> = const { Cell::new(false) };
    }

    pub(in crate::sync) fn thread_id() -> usize {
        ID.with(|&id| id)
    }

    pub(in crate::sync) fn is_available() -> bool {
        true
    }

    pub(in crate::sync) fn light() {
        fence(SeqCst);
    }

    pub(in crate::sync) fn heavy() -> bool {
        if !SKIP_HEAVY.get() {
            fence(SeqCst);
        }
        true
    }

    pub(in crate::sync) fn relax(_attempt: u32) {
        loom::thread::yield_now();
    }
}
