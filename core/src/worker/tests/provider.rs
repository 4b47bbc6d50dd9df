//! A provider that holds its operations.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use crate::sync::wake::WakeFd;
use crate::{
    Capabilities, Caps, Completions, Domain, Endpoint, EndpointConfig, Envelope, Errno, Filter,
    Header, Interface, Level, Params, Peer, Provider, RecvOp, Result, SendOp, Wait,
};

pub(super) struct Holder {
    pub(super) sends: Vec<(SendOp, Level)>,
    pub(super) recvs: Vec<RecvOp>,
    /// The lengths of its unexpected messages.
    pub(super) unexpected: Vec<usize>,
    /// The indices that it was told to forget.
    pub(super) forgotten: Vec<usize>,
    /// How many receives came with a claim.
    pub(super) claimed: usize,
    pub(super) polls: usize,
    /// What `arm` gives as the longest sleep.
    pub(super) timeout: Option<Duration>,
    /// Readable while it has work, which the next poll does.
    pub(super) event: WakeFd,
}

impl Holder {
    pub(super) fn new() -> Self {
        let (sends, recvs, unexpected, forgotten, claimed, polls, timeout) = Default::default();
        Self {
            sends,
            recvs,
            unexpected,
            forgotten,
            claimed,
            polls,
            timeout,
            event: WakeFd::new().unwrap(),
        }
    }
}

impl Provider for Holder {
    const NAME: &'static str = "holder";
    const VERSION: (u16, u16) = (0, 0);
    const INDEPENDENT_ENDPOINTS: bool = true;
    const CAPABILITIES: Capabilities = Capabilities {
        caps: Caps::all(),
        level: Level::Delivery,
        inject_size: 8,
        ..Capabilities::MINIMAL
    };
    type Domain = Self;

    fn interfaces(_: &Params) -> Result<Vec<Interface>> {
        Ok(vec![])
    }
}

impl Domain for Holder {
    type Endpoint = Self;

    fn open(_: &Params, _: &Interface) -> Result<Self> {
        Ok(Self::new())
    }

    fn endpoint(&mut self, _: &EndpointConfig<'_>) -> Result<Self> {
        Ok(Self::new())
    }
}

impl Endpoint for Holder {
    type Claim = ();

    fn address(&self) -> SocketAddr {
        ([127, 0, 0, 1], 7).into()
    }

    fn inject(&mut self, _: Peer, _: Header, _: &[u8], _: &mut Completions) -> Result<()> {
        Err(Errno::AGAIN.into())
    }

    fn send(
        &mut self,
        _: Peer,
        _: Header,
        level: Level,
        op: SendOp,
        _: &mut Completions,
    ) -> Result<()> {
        self.sends.push((op, level));
        Ok(())
    }

    fn recv(&mut self, _: Filter, op: RecvOp, _: &mut Completions) -> Result<()> {
        self.recvs.push(op);
        Ok(())
    }

    fn cancel(&mut self, wanted: impl Fn(&RecvOp) -> bool) -> Option<RecvOp> {
        self.recvs.iter().position(wanted).map(|index| self.recvs.remove(index))
    }

    fn peek(&mut self, _: Filter) -> Option<Envelope> {
        let &len = self.unexpected.last()?;
        Some(Envelope { source: self.address(), tag: 0, data: None, len })
    }

    fn claim(&mut self, filter: Filter) -> Option<((), Envelope)> {
        let envelope = self.peek(filter)?;
        self.unexpected.pop().map(|_| ((), envelope))
    }

    fn recv_claimed(&mut self, (): (), op: RecvOp, _: &mut Completions) {
        self.claimed += 1;
        self.recvs.push(op);
    }

    fn abort(&mut self, done: &mut Completions) {
        self.recvs.drain(..).for_each(|op| done.recv_failed(op, Errno::CONNRESET.into()));
    }

    fn forget(&mut self, index: usize) {
        self.forgotten.push(index);
    }

    fn progress(&mut self, _: &mut Completions) -> bool {
        self.polls += 1;
        rustix::io::read(&self.event, &mut [0; 8]).is_ok()
    }

    fn arm(&mut self) -> Wait {
        Wait::Sleep(self.timeout)
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
