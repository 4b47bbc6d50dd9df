//! The TCP socket options and queries that rustix lacks.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET, socklen_t};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::link::sys::socket_option;

/// Caps the back-off of retransmissions and window probes, since Linux 6.15.
pub(super) const TCP_RTO_MAX_MS: c_int = 44;

/// The kernel's `tcp_info`, as of Linux 5.4. The `last_` times are in milliseconds before now.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct TcpInfo {
    _state: [u8; 2],
    retransmits: u8,
    probes: u8,
    _timers: [u32; 3],
    snd_mss: u32,
    _packets: [u32; 6],
    last_data_sent: u32,
    _last_ack_sent: u32,
    last_data_recv: u32,
    last_ack_recv: u32,
    _path: [u32; 2],
    /// In microseconds.
    rtt: u32,
    _congestion: [u32; 12],
    bytes_acked: u64,
    _received: [u32; 4],
    notsent_bytes: u32,
    _statistics: [u32; 20],
    snd_wnd: u32,
}

impl TcpInfo {
    /// The call cannot fail on a TCP socket.
    fn of(socket: impl AsFd) -> Self {
        socket_option(socket, IPPROTO_TCP, libc::TCP_INFO).unwrap_or_else(|_| Self::new_zeroed())
    }
}

/// The state of a socket's sending side, in bytes.
pub(super) struct Sending {
    /// Since the start of the stream.
    pub(super) acknowledged: u64,
    /// The room that the peer has advertised beyond those.
    pub(super) window: u64,
    pub(super) untransmitted: u64,
    pub(super) segment: u64,
}

/// The longest that a live host takes to acknowledge a retransmission.
const MAX_RTT_MS: u32 = 100;

/// Sets a TCP option. Failure is ignored, since these options affect only timing.
pub(super) fn set_option(socket: impl AsFd, name: c_int, value: c_int) {
    set_option_at(socket, IPPROTO_TCP, name, value);
}

/// Has `bind` leave the choice of a port to `connect`, which can share one among destinations.
pub(super) fn bind_no_port(socket: impl AsFd) {
    set_option_at(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1);
}

fn set_option_at(socket: impl AsFd, level: c_int, name: c_int, value: c_int) {
    let (from, len) = (ptr::from_ref(&value).cast(), size_of::<c_int>() as socklen_t);
    // SAFETY: `from` points to `value`, which outlives the call and has the `len` bytes that the
    // kernel reads.
    unsafe { libc::setsockopt(socket.as_fd().as_raw_fd(), level, name, from, len) };
}

pub(super) fn sending(socket: impl AsFd) -> Sending {
    let info = TcpInfo::of(socket);
    Sending {
        // On the connecting side the SYN counts as one. On the other, this errs on the safe side.
        acknowledged: info.bytes_acked.saturating_sub(1),
        window: info.snd_wnd.into(),
        untransmitted: info.notsent_bytes.into(),
        segment: info.snd_mss.into(),
    }
}

pub(super) fn round_trip(socket: impl AsFd) -> Duration {
    Duration::from_micros(TcpInfo::of(socket).rtt.into())
}

/// How long the peer's host has been silent, if it has also left a retransmission or two probes
/// unanswered.
pub(super) fn unanswered_for(socket: impl AsFd) -> Option<Duration> {
    let info = TcpInfo::of(socket);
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
