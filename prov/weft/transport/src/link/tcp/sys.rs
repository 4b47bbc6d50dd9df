//! What the kernel knows of a TCP socket, and rustix does not ask.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET, socklen_t};
use zerocopy::{FromBytes, IntoBytes};

/// Caps the back-off of retransmissions and window probes, since Linux 6.15.
pub(super) const TCP_RTO_MAX_MS: c_int = 44;

/// The start of the kernel's `tcp_info`. Times are in milliseconds ago.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct TcpInfo {
    _state: [u8; 2],
    retransmits: u8,
    probes: u8,
    _timers: [u32; 10],
    last_data_sent: u32,
    _last_ack_sent: u32,
    last_data_recv: u32,
    last_ack_recv: u32,
}

/// The longest that a living host takes to answer a retransmission.
const ANSWER_MS: u32 = 100;

/// Sets a TCP option whose absence costs only time.
pub(super) fn set_option(socket: impl AsFd, name: c_int, value: c_int) {
    let (from, len) = (ptr::from_ref(&value).cast(), size_of::<c_int>() as socklen_t);
    // SAFETY: the kernel reads the `len` bytes of `value`.
    unsafe { libc::setsockopt(socket.as_fd().as_raw_fd(), IPPROTO_TCP, name, from, len) };
}

/// It is zero where the kernel has nothing to say.
fn option<T: FromBytes + IntoBytes>(socket: BorrowedFd<'_>, level: c_int, name: c_int) -> T {
    let (mut value, mut len) = (T::new_zeroed(), size_of::<T>() as socklen_t);
    let into = value.as_mut_bytes().as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `len` bytes, and any make a `T`.
    unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, into, &mut len) };
    value
}

/// How long the peer's host has been silent, if it has also left us without an answer.
pub(super) fn silence(socket: impl AsFd) -> Option<Duration> {
    let info: TcpInfo = option(socket.as_fd(), IPPROTO_TCP, libc::TCP_INFO);
    let silence = info.last_ack_recv.min(info.last_data_recv);
    // A full window alone is not it: the host of a stopped process answers each probe.
    let resent = info.retransmits > 0 && (ANSWER_MS..=silence).contains(&info.last_data_sent);
    (resent || info.probes > 1).then(|| Duration::from_millis(silence.into()))
}

/// The free part of the send buffer, from which the kernel takes its overhead too.
pub(super) fn room(socket: impl AsFd) -> usize {
    let memory: [u32; 6] = option(socket.as_fd(), SOL_SOCKET, libc::SO_MEMINFO);
    let [size, used] = [libc::SK_MEMINFO_SNDBUF, libc::SK_MEMINFO_WMEM_QUEUED];
    memory[size as usize].saturating_sub(memory[used as usize]) as usize
}

/// The bytes of the send buffer that are not yet acknowledged, or else not even transmitted.
/// A FIN counts as one.
pub(super) fn outstanding(socket: impl AsFd, until_acknowledged: bool) -> u64 {
    let request = if until_acknowledged { libc::TIOCOUTQ } else { libc::SIOCOUTQNSD as _ };
    let mut bytes: c_int = 0;
    // SAFETY: both requests write one `int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), request, &mut bytes) };
    bytes.unsigned_abs().into()
}
