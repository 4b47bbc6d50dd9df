//! Failures put into a process's allocations and system calls, the provider's among them.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_long};
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

/// So that the suite's own allocations survive.
#[global_allocator]
static ALLOCATOR: weft_limits::memory::Allocator = weft_limits::memory::Allocator;

pub(crate) static ALLOCATIONS: Fault = Fault::new();

/// It takes effect once [`intercept_calls`] has been called.
pub(crate) static CALLS: Fault = Fault::new();

/// Which of the next events fail.
pub(crate) struct Fault {
    passes: AtomicUsize,
    failures: AtomicUsize,
    struck: AtomicUsize,
}

impl Fault {
    const fn new() -> Self {
        let [passes, failures, struck] = [const { AtomicUsize::new(0) }; 3];
        Self { passes, failures, struck }
    }

    /// Lets `passes` events pass, and has the next `failures` fail.
    pub(crate) fn arm(&self, passes: usize, failures: usize) {
        self.struck.store(0, SeqCst);
        self.passes.store(passes, SeqCst);
        self.failures.store(failures, SeqCst);
    }

    /// Ends the failures, and returns whether there was any.
    pub(crate) fn disarm(&self) -> bool {
        self.failures.store(0, SeqCst);
        self.has_struck()
    }

    pub(crate) fn has_struck(&self) -> bool {
        self.struck.load(SeqCst) > 0
    }

    fn strikes(&self) -> bool {
        let take = |count: &AtomicUsize| count.fetch_update(SeqCst, SeqCst, |it| it.checked_sub(1));
        let strikes = self.failures.load(SeqCst) > 0
            && take(&self.passes).is_err()
            && take(&self.failures).is_ok();
        strikes && (self.struck.fetch_add(1, SeqCst), true).1
    }
}

pub(super) fn allocation_fails() -> bool {
    ALLOCATIONS.strikes()
}

/// The calls that no kernel refuses, and those of the suite's own waits and logs.
const SPARED: &[c_long] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_close,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_geteuid,
    libc::SYS_getpid,
    libc::SYS_getrusage,
    libc::SYS_munmap,
    libc::SYS_prlimit64,
    libc::SYS_sched_yield,
    libc::SYS_uname,
    libc::SYS_write,
];

/// From now on, another thread decides whether each of this thread's system calls runs, or fails
/// with what `errno` gives.
pub(crate) fn intercept_calls(errno: fn() -> c_int) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    static LISTENER: OnceLock<c_int> = OnceLock::new();
    // It starts first, so that it is not subject to the filter.
    std::thread::spawn(move || supervise(*LISTENER.wait(), errno));

    let step = |code: u32, k: u32, jt| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let number = std::mem::offset_of!(libc::seccomp_data, nr) as u32;
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, number, 0)];
    for (index, &call) in SPARED.iter().enumerate() {
        filter.push(step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, (SPARED.len() - index) as u8));
    }
    let verdicts = [libc::SECCOMP_RET_USER_NOTIF, libc::SECCOMP_RET_ALLOW];
    filter.extend(verdicts.map(|verdict| step(BPF_RET | BPF_K, verdict, 0)));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).expect("prctl");
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the program is valid, and the kernel copies it.
    let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) };
    assert!(listener >= 0, "seccomp: {}", std::io::Error::last_os_error());
    LISTENER.set(listener as c_int).expect("calls are intercepted once");
}

/// It must not allocate, since the other thread may be stopped within `malloc`.
fn supervise(listener: c_int, errno: fn() -> c_int) {
    loop {
        // SAFETY: both structures are plain numbers, and each request is given the one that it takes.
        unsafe {
            let mut call: libc::seccomp_notif = std::mem::zeroed();
            if libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) != 0 {
                continue;
            }
            let (error, flags) = match CALLS.strikes() {
                true => (-errno(), 0),
                false => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            };
            let mut answer = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
            libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut answer);
        }
    }
}
