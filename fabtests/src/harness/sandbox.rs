//! Changes to the surroundings of this process and its future children.

#![allow(unsafe_code)]

use std::ffi::CString;

use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{self, DumpableBehavior, Gid, Resource, Rlimit, Signal, Uid};
use rustix::thread::{self, CpuSet, UnshareFlags};

use super::{patience, target, usage};

const NOBODY: u32 = 65534;

/// Sets a variable.
pub(crate) fn set_variable(name: &str, value: &str) {
    assert_eq!(usage::threads(), 1);
    // SAFETY: there is no other thread to read the environment.
    unsafe { std::env::set_var(name, value) }
}

/// Removes a variable.
pub(crate) fn unset_variable(name: &str) {
    assert_eq!(usage::threads(), 1);
    // SAFETY: there is no other thread to read the environment.
    unsafe { std::env::remove_var(name) }
}

/// Puts weft's deadline for a close beyond the suite's, so that a close which waits for it fails.
pub(crate) fn forbid_close_timeout() {
    set_variable("FI_WEFT_TIMEOUT", &(2 * patience().as_secs()).to_string());
}

/// Has libfabric load its providers now, once for all children, and while their files are in reach.
pub(crate) fn load_providers() {
    target().hints(0).query().get().expect("fi_getinfo");
}

/// Removes the handlers that libfabric's dependencies install as they load. They write files.
pub(super) fn restore_default_signals() {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    for signal in [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM] {
        set_default_action(signal);
    }
}

pub(crate) fn set_default_action(signal: libc::c_int) {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

pub(crate) fn die_with_parent(die: bool) {
    process::set_parent_process_death_signal(die.then_some(Signal::KILL)).expect("prctl");
}

/// Ends this process as a crash would.
pub(crate) fn crash() -> ! {
    process::kill_process(process::getpid(), Signal::KILL).expect("kill");
    unreachable!("SIGKILL returned")
}

/// Sets the limit on descriptors, or lifts it as far as is allowed.
pub(crate) fn limit_descriptors(limit: Option<u64>) {
    self::limit(Resource::Nofile, limit.map(|it| it as usize));
}

/// Sets a soft limit, or lifts it as far as is allowed.
pub(crate) fn limit(resource: Resource, limit: Option<usize>) {
    let maximum = process::getrlimit(resource).maximum;
    let limit = Rlimit { current: limit.map(|it| it as u64).or(maximum), maximum };
    process::setrlimit(resource, limit).expect("setrlimit");
}

/// Lets the address space grow by `spare` more bytes.
pub(crate) fn limit_growth(spare: usize) {
    limit(Resource::As, Some(usage::address_space() + spare));
}

/// Has this process's next child start a PID namespace, in which all earlier processes are hidden.
pub(crate) fn hide_processes_from_child() {
    // SAFETY: the table of descriptors stays as it is.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWPID) }.expect("making a PID namespace");
}

/// Becomes `nobody`, if this process is root's.
pub(crate) fn drop_root() {
    if !process::geteuid().is_root() {
        return;
    }
    load_providers();
    thread::set_thread_groups(&[]).expect("setgroups");
    thread::set_thread_gid(Gid::from_raw(NOBODY)).expect("setgid");
    thread::set_thread_uid(Uid::from_raw(NOBODY)).expect("setuid");
    // A change of user clears both.
    process::set_dumpable_behavior(DumpableBehavior::Dumpable).expect("prctl");
    die_with_parent(true);
}

/// Keeps to one of the cores that are allowed now.
pub(crate) fn use_one_core() {
    let mut cores = CpuSet::new();
    cores.set(thread::sched_getcpu());
    thread::sched_setaffinity(None, &cores).expect("sched_setaffinity");
}

/// Enters namespaces whose mounts and System V segments no other process sees.
pub(super) fn private_mounts() -> rustix::io::Result<()> {
    // SAFETY: the table of descriptors stays as it is.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWIPC) }?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
}

/// Covers `folder` with an empty file system, for this process and its children alone.
pub(crate) fn cover(folder: &str, options: &str) {
    private_mounts().expect("making a mount namespace");
    let options = CString::new(options).expect("no NUL");
    mount::mount("tmpfs", folder, "tmpfs", MountFlags::empty(), &*options).expect("mount");
}

pub(crate) const CROSS_MEMORY: [libc::c_long; 2] =
    [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev];

/// Makes `process_vm_readv` and `process_vm_writev` fail, as a container's filter does.
pub(crate) fn deny_cross_memory_attach() {
    let everywhere = libc::SECCOMP_FILTER_FLAG_TSYNC;
    filter(&CROSS_MEMORY, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, everywhere);
}

/// Has seccomp answer these system calls with `action`. Returns what `flags` make it return.
pub(crate) fn filter(calls: &[libc::c_long], action: u32, flags: libc::c_ulong) -> libc::c_int {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k: u32, jt| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let number = std::mem::offset_of!(libc::seccomp_data, nr) as u32;
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, number, 0)];
    let tests = calls.iter().zip((1..=calls.len() as u8).rev());
    filter.extend(tests.map(|(&call, skip)| step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, skip)));
    filter.extend([libc::SECCOMP_RET_ALLOW, action].map(|action| step(BPF_RET | BPF_K, action, 0)));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    thread::set_no_new_privs(true).expect("prctl");
    // SAFETY: the program is valid, and the kernel copies it.
    let set =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    assert!(set >= 0, "seccomp: {}", std::io::Error::last_os_error());
    set as libc::c_int
}

/// Runs `action` while this thread catches a signal every few milliseconds.
pub(crate) fn amid_signals(action: impl FnOnce()) {
    extern "C" fn caught(_: libc::c_int) {}
    // SAFETY: the handler does nothing, and the other call has no preconditions.
    let thread = unsafe {
        libc::signal(libc::SIGUSR1, caught as *const () as libc::sighandler_t);
        libc::pthread_self()
    };
    let (running, ended) = std::sync::mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let timeout = Err(std::sync::mpsc::RecvTimeoutError::Timeout);
            while ended.recv_timeout(std::time::Duration::from_millis(5)) == timeout {
                // SAFETY: the thread lives until the scope ends.
                unsafe { libc::pthread_kill(thread, libc::SIGUSR1) };
            }
        });
        let _running = running;
        action();
    });
}
