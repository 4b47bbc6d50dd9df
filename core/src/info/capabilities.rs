//! What a provider can do, as data.

use weft_sys::*;

use crate::op::message::Level;

bitflags::bitflags! {
    /// libfabric's capability bits. The directions are implied, and the framework adds the
    /// capabilities that need nothing of a provider, such as `FI_TRIGGER`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Caps: u64 {
        /// Untagged messages.
        const MSG = FI_MSG;
        /// Tagged messages, with peek, claim and discard.
        const TAGGED = FI_TAGGED;
        /// Reads and writes of remote memory, by [`Endpoint::rma`](crate::Endpoint::rma).
        const RMA = FI_RMA;
        /// Atomic operations, by the same.
        const ATOMIC = FI_ATOMIC;
        /// [`Endpoint::fence`](crate::Endpoint::fence).
        const FENCE = FI_FENCE;
        /// Receives heed [`Filter::source`](crate::Filter::source).
        const DIRECTED_RECV = FI_DIRECTED_RECV;
        /// Receives are offered to [`RecvOp::carve`](crate::RecvOp::carve).
        const MULTI_RECV = FI_MULTI_RECV;
        /// [`Envelope::source`](crate::Envelope::source) is the sender's own address.
        const SOURCE = FI_SOURCE;
        /// Buffers may be in device memory: see [`SendOp::stage`](crate::SendOp::stage) and
        /// [`Completions::place`](crate::Completions::place). It is offered while the provider has
        /// [drivers](crate::Provider::drivers), to programs that accept `FI_MR_HMEM`.
        const HMEM = FI_HMEM;
        /// Peers on this host can be reached.
        const LOCAL_COMM = FI_LOCAL_COMM;
        /// Peers on other hosts can be reached.
        const REMOTE_COMM = FI_REMOTE_COMM;
    }
}

/// The service that an endpoint gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)]
pub enum EndpointType {
    /// `FI_EP_MSG`: reliable and connected. See [`Purpose`](crate::Purpose).
    Msg = FI_EP_MSG,
    /// `FI_EP_DGRAM`: unreliable and unconnected.
    Dgram = FI_EP_DGRAM,
    /// `FI_EP_RDM`: reliable and unconnected.
    Rdm = FI_EP_RDM,
}

/// A provider's features and limits. The framework answers `fi_getinfo` from them, and refuses every
/// call that exceeds them before the provider sees it.
///
/// Name what you have, and end with `..Capabilities::MINIMAL`.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The type of its endpoints.
    pub endpoint_type: EndpointType,
    /// Further types, which `fi_getinfo` lists after the first.
    pub other_types: &'static [EndpointType],
    /// The most contexts of a scalable endpoint, or 1 if it has none. See
    /// [`Domain::contexts`](crate::Domain::contexts).
    pub max_contexts: usize,
    /// The most bytes that go with a connection's request, and with the answer.
    pub cm_data_size: usize,
    /// Its capability bits.
    pub caps: Caps,
    /// Its wire protocol: an `FI_PROTO_*` value, or one of its own with the top bit set.
    pub protocol: u32,
    /// The version of that protocol.
    pub protocol_version: u32,
    /// Whether messages to a peer are matched in the order of their sends (`FI_ORDER_SAS`), and
    /// its memory is accessed in that one order too.
    pub ordered: bool,
    /// The strongest completion level that it honours.
    pub level: Level,
    /// The longest message.
    pub max_msg_size: usize,
    /// The longest message of an `FI_EP_DGRAM` endpoint, if that is shorter.
    pub max_dgram_size: usize,
    /// The longest message that can be injected.
    pub inject_size: usize,
    /// The most bytes of operands, and of results, in an atomic operation.
    pub max_atomic_size: usize,
    /// The most buffers in one operation, up to [`MAX_IOV`](crate::MAX_IOV).
    pub iov_limit: usize,
    /// The number of sends, and of receives, that an endpoint is sure to queue.
    pub queue_size: usize,
    /// The bytes of remote CQ data that a message carries, up to 8.
    pub cq_data_size: usize,
    /// The longest authorization key, or 0 if it takes none.
    pub auth_key_size: usize,
    /// Whether programs may have their addresses as text: `FI_ADDR_STR`.
    pub string_addresses: bool,
    /// Whether utility providers, such as `ofi_rxd`, may be layered on it.
    pub layered: bool,
}

impl Capabilities {
    /// Small untagged datagrams, and nothing else.
    pub const MINIMAL: Self = Self {
        endpoint_type: EndpointType::Dgram,
        other_types: &[],
        max_contexts: 1,
        cm_data_size: 0,
        caps: Caps::MSG,
        protocol: FI_PROTO_UNSPEC,
        protocol_version: 1,
        ordered: false,
        level: Level::Inject,
        max_msg_size: 1024,
        max_dgram_size: usize::MAX,
        inject_size: 0,
        max_atomic_size: 0,
        iov_limit: 1,
        queue_size: 1024,
        cq_data_size: 0,
        auth_key_size: 0,
        string_addresses: false,
        layered: false,
    };

    /// The types of its endpoints, best first.
    pub(crate) fn types(&self) -> impl Iterator<Item = u32> {
        [&self.endpoint_type].into_iter().chain(self.other_types).map(|&it| it as u32)
    }

    /// All its capability bits, with those that are implied and those that the framework adds.
    pub(crate) const fn all_caps(&self) -> u64 {
        let mut caps = self.caps.bits() | FI_SEND | FI_RECV | FI_TRIGGER | FI_SHARED_AV;
        if caps & (FI_RMA | FI_ATOMIC) != 0 {
            caps |= FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_RMA_EVENT;
        }
        if caps & FI_SOURCE != 0 {
            caps |= FI_SOURCE_ERR | FI_AV_USER_ID;
        }
        if self.max_contexts > 1 {
            caps |= FI_NAMED_RX_CTX;
        }
        caps
    }

    /// The flags that any send may have, and that an alias may make a default.
    pub(crate) const fn tx_flags(&self) -> u64 {
        self.tx_op_flags() | FI_TRIGGER | (self.caps.bits() & FI_FENCE)
    }

    /// The flags that may be a default of sends.
    pub(crate) const fn tx_op_flags(&self) -> u64 {
        const INJECT: u64 = FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE;
        match self.level {
            Level::Inject => INJECT,
            Level::Transmit => INJECT | FI_TRANSMIT_COMPLETE,
            Level::Delivery => INJECT | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE,
            Level::Match => {
                INJECT | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE
            }
        }
    }

    /// The flags that may be a default of receives.
    pub(crate) const fn rx_op_flags(&self) -> u64 {
        FI_COMPLETION | (self.caps.bits() & FI_MULTI_RECV)
    }
}
