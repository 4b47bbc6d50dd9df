//! Why verbs cannot be used, for one peer or for all.

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::{Error, RdmaDevice};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum VerbsError {
    #[error("this machine has no InfiniBand or RoCE device")]
    NoDevice,
    #[error("libibverbs.so.1 is missing, or older than rdma-core 32")]
    NoLibrary,
    #[error("no RDMA port belongs to the interface of {0}")]
    NoPort(std::net::IpAddr),
    #[error("there is no RDMA device {0}")]
    NoSuchDevice(RdmaDevice),
    #[error("port {1} of {0} is down")]
    PortDown(String, u8),
    #[error("the device's queues are too small for another peer")]
    TooManyPeers,
    #[error("{0}: {cause}", cause = describe(.0, *.1))]
    Call(&'static str, Errno),
    #[error("the device has failed: {0}")]
    Failed(&'static str),
    #[error("the peer's port is on another fabric")]
    OtherFabric,
    #[error("port {1} of {0} is not in the partition that FI_WEFT_PKEY names")]
    NoPartition(String, u8),
    #[error("the partition keys {0:#06x} and {1:#06x} do not admit each other (FI_WEFT_PKEY)")]
    OtherPartition(u16, u16),
    #[error("the peer answers no datagram, though its program polls")]
    Unanswered,
    #[error("datagrams reach the peer, but no packet of the full MTU does: {0}")]
    NoPath(&'static str),
    #[error("{0}")]
    BadTerms(&'static str),
    #[error("the peer does not use verbs")]
    Declined,
}

impl VerbsError {
    /// The error that operations get if no other link may take over.
    pub(super) fn to_error(&self) -> Error {
        Error::from(match self {
            Self::NoDevice | Self::NoLibrary | Self::NoPort(_) => Errno::NODEV,
            Self::NoSuchDevice(_) | Self::NoPartition(..) => Errno::NODEV,
            Self::PortDown(..) => Errno::NETDOWN,
            Self::TooManyPeers => Errno::NOBUFS,
            Self::Call(_, errno) => *errno,
            Self::Failed(_) => Errno::IO,
            Self::OtherFabric | Self::OtherPartition(..) => Errno::HOSTUNREACH,
            Self::Unanswered | Self::NoPath(_) => Errno::HOSTUNREACH,
            Self::BadTerms(_) => return Error::Protocol,
            Self::Declined => return Error::NoLink,
        })
    }
}

/// The system's text for `errno`, and the limit to raise if `call` pins memory.
fn describe(call: &str, errno: Errno) -> String {
    let words = Error::from(errno);
    let short = call.starts_with("ibv_") && matches!(errno, Errno::NOMEM | Errno::PERM);
    match getrlimit(Resource::Memlock).current {
        Some(limit) if short => {
            format!("{words}: raise RLIMIT_MEMLOCK (ulimit -l), which is {} KiB", limit >> 10)
        }
        _ => words.to_string(),
    }
}
