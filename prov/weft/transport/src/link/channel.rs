//! A channel of any link, with static dispatch.

use super::shm::ShmChannel;
use super::tcp::TcpChannel;
use super::verbs::VerbsChannel;
use crate::link::api::{
    BufferAttr, Capabilities, Channel, CmaError, CompletionToken, End, Full, Header, Incarnation,
    Inline, Local, Parked, Piece, Rdma, RemoteBuffer, Split,
};
use crate::outline::outlined;
use crate::{Access, Level, LinkKind, SendBuffer};

/// Shared memory is inlined into the protocol's fast path. The other links make system calls or
/// drive a device, so a function call costs them little.
#[allow(clippy::large_enum_variant, reason = "a box would cost shared memory a load")]
pub(crate) enum AnyChannel {
    Shm(ShmChannel),
    Network(Network),
}

/// The network links share one variant, so that one comparison selects shared memory.
pub(crate) enum Network {
    Tcp(Box<TcpChannel>),
    Verbs(Box<VerbsChannel>),
}

macro_rules! forward {
    ($self:ident.$($call:tt)*) => {
        match $self {
            Self::Shm(channel) => channel.$($call)*,
            Self::Network(network) => {
                unlikely();
                outlined(move || match network {
                    Network::Tcp(channel) => channel.$($call)*,
                    Network::Verbs(channel) => channel.$($call)*,
                })
            }
        }
    };
}

/// Marks a branch as cold, so that the compiler moves it out of the fast path.
#[cold]
#[inline(always)]
fn unlikely() {}

impl Channel for AnyChannel {
    #[inline(always)]
    fn kind(&self) -> LinkKind {
        forward!(self.kind())
    }

    #[inline(always)]
    fn capabilities(&self) -> Capabilities {
        forward!(self.capabilities())
    }

    #[inline(always)]
    fn incarnation(&self) -> Option<Incarnation> {
        forward!(self.incarnation())
    }

    fn hosts_merge(&self) -> bool {
        forward!(self.hosts_merge())
    }

    fn holds_descriptor(&self) -> bool {
        forward!(self.holds_descriptor())
    }

    #[inline(always)]
    fn chunk(&mut self) -> usize {
        forward!(self.chunk())
    }

    #[inline(always)]
    fn takes_at_once(&mut self, len: usize) -> bool {
        forward!(self.takes_at_once(len))
    }

    #[inline(always)]
    fn write<B: SendBuffer + ?Sized>(
        &mut self,
        header: Header,
        payload: &B,
        level: Level,
    ) -> Result<Option<CompletionToken>, Full> {
        forward!(self.write(header, payload, level))
    }

    #[inline(always)]
    fn inline(&mut self) -> Option<&mut impl Inline> {
        match self {
            Self::Shm(channel) => channel.inline(),
            Self::Network(_) => {
                unlikely();
                None
            }
        }
    }

    #[inline(always)]
    fn write_last(&mut self, header: Header) -> Result<(), Full> {
        forward!(self.write_last(header))
    }

    #[inline(always)]
    fn is_complete(&mut self, token: CompletionToken) -> bool {
        forward!(self.is_complete(token))
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        forward!(self.is_idle())
    }

    #[inline(always)]
    fn peek(&mut self) -> Result<Option<Header>, End> {
        forward!(self.peek())
    }

    #[inline(always)]
    fn read(&mut self, into: &mut [u8]) -> usize {
        forward!(self.read(into))
    }

    #[inline(always)]
    fn consume(&mut self) {
        forward!(self.consume());
    }

    #[inline(always)]
    fn release(&mut self) {
        forward!(self.release());
    }

    #[inline(always)]
    fn is_drained_loopback(&mut self) -> bool {
        forward!(self.is_drained_loopback())
    }

    #[inline(always)]
    fn cma_expose(&mut self, access: Access) -> bool {
        forward!(self.cma_expose(access))
    }

    #[inline(always)]
    fn cma_copy(
        &mut self,
        local: Local<'_>,
        address: u64,
        split: Option<Split>,
    ) -> Result<(), CmaError> {
        forward!(self.cma_copy(local, address, split))
    }

    fn local_peer(&self) -> Option<u32> {
        forward!(self.local_peer())
    }

    #[inline(always)]
    fn cma_revoke(&mut self) {
        forward!(self.cma_revoke());
    }

    #[inline(always)]
    fn cma_claim(&mut self) -> Option<Piece> {
        forward!(self.cma_claim())
    }

    #[inline(always)]
    fn cma_help(&mut self, local: Option<Local<'_>>) {
        forward!(self.cma_help(local));
    }

    #[inline(always)]
    fn register(&mut self, bytes: &[u8], attr: BufferAttr) -> Option<RemoteBuffer> {
        forward!(self.register(bytes, attr))
    }

    #[inline(always)]
    fn deregister(&mut self, remote: RemoteBuffer) {
        forward!(self.deregister(remote));
    }

    #[inline(always)]
    fn rdma_read(
        &mut self,
        from: RemoteBuffer,
        into: &mut [u8],
        attr: BufferAttr,
    ) -> Option<CompletionToken> {
        forward!(self.rdma_read(from, into, attr))
    }

    #[inline]
    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        match self {
            Self::Network(Network::Verbs(channel)) => channel.rdma(),
            _ => None,
        }
    }

    #[inline(always)]
    fn alert(&mut self) {
        forward!(self.alert());
    }

    #[inline(always)]
    fn park(&mut self) -> Parked {
        forward!(self.park())
    }

    #[inline(always)]
    fn unpark(&mut self) {
        forward!(self.unpark());
    }

    fn was_rung(&self) -> bool {
        forward!(self.was_rung())
    }

    fn needs_probe(&self) -> bool {
        forward!(self.needs_probe())
    }

    fn has_unread(&mut self) -> bool {
        forward!(self.has_unread())
    }
}
