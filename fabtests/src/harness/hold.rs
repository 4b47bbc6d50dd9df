//! Stops a thread at the worst moment: it has entered `process_vm_writev`, and the kernel has yet to
//! look at the arguments.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::mpsc;
use std::thread;

use super::{Pipe, sandbox};

/// Runs `body`. Its first cross-memory write sends a message on `pipe`, and waits for an answer.
/// `body` can ask whether that has come.
pub(crate) fn holding_first_write(pipe: &Pipe, body: impl FnOnce(&dyn Fn() -> bool)) {
    let (listeners, listener) = mpsc::channel::<OwnedFd>();
    // The thread starts first, so that it is outside the filter. It ends with the process.
    let (pipe, (answered, answer)) = (pipe.duplicate(), mpsc::channel());
    thread::spawn(move || {
        let listener = listener.recv().expect("a listener");
        let first = next_call(&listener);
        pipe.barrier();
        _ = answered.send(());
        resume(&listener, first);
        loop {
            resume(&listener, next_call(&listener));
        }
    });
    let (calls, flags) = ([libc::SYS_process_vm_writev], libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    let fd = sandbox::filter(&calls, libc::SECCOMP_RET_USER_NOTIF, flags);
    // SAFETY: with that flag, the call has returned a new descriptor.
    listeners.send(unsafe { OwnedFd::from_raw_fd(fd) }).expect("the thread waits");
    body(&|| answer.try_recv().is_ok());
}

fn next_call(listener: &OwnedFd) -> u64 {
    // SAFETY: the struct is plain numbers, and the request fills one.
    unsafe {
        let mut call: libc::seccomp_notif = std::mem::zeroed();
        assert_eq!(libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call), 0);
        call.id
    }
}

fn resume(listener: &OwnedFd, id: u64) {
    let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
    let answer = libc::seccomp_notif_resp { id, val: 0, error: 0, flags };
    // SAFETY: the request reads one such struct.
    let sent =
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
    assert_eq!(sent, 0);
}
