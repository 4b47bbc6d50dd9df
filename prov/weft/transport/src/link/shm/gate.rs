//! A gate: the way by which a peer's cross-memory calls reach this process, and which this process
//! can shut whatever the peer is doing.
//!
//! A peer may be stopped between any check and its system call, so the check has to be the kernel's.
//! The call's remote `iovec` array lies in the shared segment, where the kernel reads it on entry. Its
//! first entry is one byte of the [guard page](guard_page), and only the owner of the memory sets that.
//! To shut the gate, the owner makes the entry invalid: every later call then faults before it moves
//! a byte of the buffer, which is the second entry. So does a call that reaches another process with
//! the owner's pid, since that has no page at the guard's address.

#![allow(unsafe_code)]

use std::process;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use rustix::io::{self, Errno};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::rand::{GetRandomFlags, getrandom};
use tracing::error;

use super::process::Process;
use super::segment::Ring;
use crate::link::api::Local;
use crate::link::sys;
use crate::sync::fence;

/// The guard's address in a gate that is shut. No process can map the top of the address space.
const SHUT: u64 = !0xffff;

/// How often a call that is under way is looked at.
const CHECK_INTERVAL: Duration = Duration::from_micros(20);

/// How long a caller whose state is unknown is waited for: a thousand times what a call takes.
const LONGEST_CALL: Duration = Duration::from_secs(1);

const _: () = assert!(size_of::<libc::iovec>() == 16, "a gate is four words");

/// Two `iovec`s at `offset` in the ring that the memory's owner writes.
#[derive(Clone, Copy)]
pub(super) struct Gate<'a> {
    pub(super) ring: Ring<'a>,
    pub(super) offset: usize,
}

impl Gate<'_> {
    /// Lets calls through, unless there is no memory for the guard page.
    pub(super) fn open(self) -> bool {
        let store = |guard| {
            self.ring.word(self.offset + 8).store(1, Relaxed);
            self.ring.word(self.offset).store(guard, Release);
        };
        guard_page().map(store).is_ok()
    }

    /// Fails all later calls, and waits for the one that `caller` may have under way. A thread that
    /// is stopped, asleep or dead is outside that call, so this never waits for the peer's program.
    pub(super) fn shut(self, peer: Option<Process>, caller: impl Fn() -> Option<u32>) {
        self.ring.word(self.offset).store(SHUT, Relaxed);
        fence(SeqCst);
        let mut doubt = None;
        while let Some((thread, peer)) = caller().zip(peer) {
            match peer.is_running(thread) {
                Ok(false) => break,
                Ok(true) => {}
                Err(_) if doubt.get_or_insert_with(Instant::now).elapsed() < LONGEST_CALL => {}
                Err(error) => {
                    let pid = peer.0;
                    return error!(
                        "taking process {pid} for stopped, since its state cannot be read: {error}"
                    );
                }
            }
            thread::sleep(CHECK_INTERVAL);
        }
    }

    /// Whether the owner has shut it. What was read from the owner before a `false` is valid.
    pub(super) fn is_shut(self) -> bool {
        fence(Acquire);
        self.ring.word(self.offset).load(Relaxed) == SHUT
    }

    /// Copies between `local` and `address` in the memory of `owner`.
    pub(super) fn copy(self, owner: Process, mut local: Local<'_>, address: u64) -> io::Result<()> {
        let (mut guard_byte, len) = (0u8, local.len());
        self.ring.word(self.offset + 16).store(address, Relaxed);
        self.ring.word(self.offset + 24).store(len as u64, Relaxed);
        let iovec = |iov_base, iov_len| libc::iovec { iov_base, iov_len };
        let buffer = ptr::with_exposed_provenance_mut(local.address() as usize);
        let ours = [iovec((&raw mut guard_byte).cast(), 1), iovec(buffer, len)];
        let theirs = self.ring.span(self.offset, size_of_val(&ours)).cast();
        let call = match local {
            Local::Into(_) | Local::IntoShared(_) => libc::process_vm_readv,
            Local::From(_) => libc::process_vm_writev,
        };
        // SAFETY: `ours` is `guard_byte` and `local`, and the kernel writes them only in a read, for
        // which `local` is exclusive or atomic. `theirs` is two `iovec`s within the ring. Whatever
        // the peer has put there names only its own memory, which the kernel checks.
        match unsafe { call(owner.0.as_raw_pid(), ours.as_ptr(), 2, theirs, 2, 0) } {
            -1 => Err(sys::last_errno()),
            copied if copied as usize == 1 + len => Ok(()),
            _ => Err(Errno::FAULT),
        }
    }
}

/// The address of a page that no other process has: it is random, and a forked child does not
/// inherit it. There is one for the life of the process.
fn guard_page() -> io::Result<u64> {
    static ADDRESS: AtomicU64 = AtomicU64::new(0);
    static OWNER: AtomicU32 = AtomicU32::new(0);
    if OWNER.load(Acquire) != process::id() {
        let mut random = [0; size_of::<usize>()];
        getrandom(&mut random, GetRandomFlags::empty())?;
        // The stack shows the size of the address space, whose second quarter is mostly unused.
        let quarter = (&raw const random).addr() / 4;
        let hint = ptr::without_provenance_mut(
            (quarter + usize::from_ne_bytes(random) % quarter) & !0xffff,
        );
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: without `MAP_FIXED` no mapping is replaced, and the advice is for the new page.
        let page = unsafe {
            let page = mm::mmap_anonymous(hint, 1, access, MapFlags::PRIVATE)?;
            mm::madvise(page, 1, Advice::LinuxDontFork).map(|()| page)?
        };
        ADDRESS.store(page as u64, Relaxed);
        OWNER.store(process::id(), Release);
    }
    Ok(ADDRESS.load(Relaxed))
}

#[cfg(all(test, not(loom)))]
mod tests {
    use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

    use super::super::layout::HELPER_GATE;
    use super::super::segment::{Arena, create};
    use super::*;

    /// A forked child is the likeliest stranger: it has the same buffer at the same address.
    #[test]
    fn a_gate_leads_to_its_owner_alone_and_only_while_it_is_open() {
        let segment = Arena::default().map(create().unwrap()).unwrap();
        let gate = Gate { ring: segment.outbound(), offset: HELPER_GATE };
        let mut buffer = [0u8; 8];
        let address = buffer.as_mut_ptr() as u64;
        let write = |pid, bytes| gate.copy(Process(pid), Local::From(bytes), address);
        assert!(gate.open());
        // SAFETY: the child only sleeps, which is safe after a fork among threads.
        let child = Pid::from_raw(unsafe { libc::fork() }).unwrap_or_else(|| unsafe {
            libc::sleep(60);
            libc::_exit(0)
        });
        let to_stranger = write(child, b"stranger");
        kill_process(child, Signal::KILL).unwrap();
        waitpid(Some(child), WaitOptions::empty()).unwrap();
        assert_eq!((to_stranger, write(getpid(), b"accepted")), (Err(Errno::FAULT), Ok(())));
        gate.shut(None, || None);
        assert_eq!(write(getpid(), b"too late"), Err(Errno::FAULT));
        assert_eq!(std::hint::black_box(&mut buffer), b"accepted");
    }
}
