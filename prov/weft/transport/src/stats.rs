//! What a context has carried.

use std::fmt;
use std::ops::AddAssign;
use std::sync::atomic::{Ordering, compiler_fence};

use crate::MAX_RAILS;

/// A way to reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum LinkKind {
    /// Shared memory.
    Shm,
    /// InfiniBand or RoCE.
    Verbs,
    /// TCP.
    Tcp,
}

impl LinkKind {
    /// All links, best first.
    pub const ALL: &[Self] = &[Self::Shm, Self::Verbs, Self::Tcp];
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Shm => "shm",
            Self::Verbs => "verbs",
            Self::Tcp => "tcp",
        })
    }
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)* ; $($(#[$rare_doc:meta])* $rare:ident,)*) => {
        /// The traffic of one link. It displays as `name=value` pairs, of which those that only
        /// special hardware counts are left out while they are 0.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
            $($(#[$rare_doc])* pub $rare: u64,)*
            /// The bytes of striped transfers that arrived on each rail. The first is the link's own.
            pub rail_bytes: [u64; MAX_RAILS],
        }

        impl AddAssign for Counters {
            fn add_assign(&mut self, other: Self) {
                $(self.$name = self.$name.wrapping_add(other.$name);)*
                $(self.$rare = self.$rare.wrapping_add(other.$rare);)*
                for (own, other) in self.rail_bytes.iter_mut().zip(other.rail_bytes) {
                    *own = own.wrapping_add(other);
                }
            }
        }

        impl fmt::Display for Counters {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&[$(format!("{}={}", stringify!($name), self.$name)),*].join(" "))?;
                let rare = [$((stringify!($rare), self.$rare)),*];
                let mut counted = rare.into_iter().filter(|&(_, count)| count > 0);
                counted.try_for_each(|(name, count)| write!(f, " {name}={count}"))?;
                let mut rails = self.rail_bytes.iter().enumerate().filter(|&(_, &bytes)| bytes > 0);
                rails.try_for_each(|(rail, bytes)| write!(f, " rail{rail}_bytes={bytes}"))
            }
        }
    };
}

counters! {
    /// The peers that were in the peer list at close.
    peers,
    /// Matched messages sent.
    sent,
    /// Their bytes.
    sent_bytes,
    /// Matched messages that arrived.
    received,
    /// Their bytes.
    received_bytes,
    /// The bytes of messages that came straight from the memory of senders: by RDMA or by CMA.
    pulled_bytes,
    /// Disconnect messages sent.
    notices_sent,
    /// Disconnect messages received.
    notices_received,
    /// Operations on peers' memory.
    rma_sent,
    /// Peers' operations on ours.
    rma_received,
    ;
    /// The bytes of our remote reads and writes that went by RDMA.
    rdma_bytes,
    /// Registrations of the program's memory with an RDMA device.
    registrations,
    /// The receive buffers that were registered with it.
    receive_buffers,
    /// Datagrams of connection management that were sent, retries included.
    datagrams_sent,
    /// Those that arrived.
    datagrams_received,
    /// Those that arrived malformed, or without proof of the job key.
    datagrams_dropped,
    /// The bytes of messages that were sent from device memory through the host's.
    staged_bytes,
    /// The bytes of messages that came straight from the device memory of senders.
    mapped_bytes,
}

impl Counters {
    #[inline]
    pub(crate) fn count_sent(&mut self, len: usize) {
        self.sent += 1;
        // Without this the compiler fuses the two additions into six vector instructions.
        compiler_fence(Ordering::SeqCst);
        self.sent_bytes = self.sent_bytes.wrapping_add(len as u64);
    }

    #[inline]
    pub(crate) fn count_received(&mut self, messages: usize, bytes: usize) {
        self.received += messages as u64;
        self.received_bytes = self.received_bytes.wrapping_add(bytes as u64);
    }
}

/// The counters of each link that a context used.
pub type Stats = std::collections::BTreeMap<LinkKind, Counters>;
