//! The TCP socket options and queries that rustix lacks.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET, socklen_t};
use zerocopy::{FromBytes, IntoBytes};

use crate::link::sys::socket_option;

/// Caps the back-off of retransmissions and window probes, since Linux 6.15.
pub(super) const TCP_RTO_MAX_MS: c_int = 44;

/// The start of the kernel's `tcp_info`. Times are in milliseconds before now.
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

/// The longest that a live host takes to acknowledge a retransmission.
const MAX_RTT_MS: u32 = 100;

/// Sets a TCP option. Failure is ignored, since these options affect only timing.
pub(super) fn set_option(socket: impl AsFd, name: c_int, value: c_int) {
    let (from, len) = (ptr::from_ref(&value).cast(), size_of::<c_int>() as socklen_t);
    // SAFETY: `from` points to `value`, which outlives the call and has the `len` bytes that the
    // kernel reads.
    unsafe { libc::setsockopt(socket.as_fd().as_raw_fd(), IPPROTO_TCP, name, from, len) };
}

/// How long the peer's host has been silent, if it has also left a retransmission or two probes
/// unanswered.
pub(super) fn unanswered_for(socket: impl AsFd) -> Option<Duration> {
    let info: TcpInfo = socket_option(socket, IPPROTO_TCP, libc::TCP_INFO).ok()?;
    let silence = info.last_ack_recv.min(info.last_data_recv);
    // A full window alone is no loss: the host of a stopped process answers each probe.
    let resent = info.retransmits > 0 && (MAX_RTT_MS..=silence).contains(&info.last_data_sent);
    (resent || info.probes > 1).then(|| Duration::from_millis(silence.into()))
}

/// The free bytes of the send buffer. The kernel takes its own overhead from them too.
pub(super) fn room(socket: impl AsFd) -> usize {
    let memory: [u32; 6] = socket_option(socket, SOL_SOCKET, libc::SO_MEMINFO).unwrap_or_default();
    let [size, used] = [libc::SK_MEMINFO_SNDBUF, libc::SK_MEMINFO_WMEM_QUEUED];
    memory[size as usize].saturating_sub(memory[used as usize]) as usize
}

/// The bytes of the send buffer that are not yet acknowledged or, without `until_acknowledged`, not
/// yet transmitted. A FIN counts as one.
pub(super) fn outstanding(socket: impl AsFd, until_acknowledged: bool) -> u64 {
    let request = if until_acknowledged { libc::TIOCOUTQ } else { libc::SIOCOUTQNSD as _ };
    let mut bytes: c_int = 0;
    // SAFETY: each of the two requests writes one `int`, and `bytes` is one.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), request, &mut bytes) };
    bytes.unsigned_abs().into()
}
