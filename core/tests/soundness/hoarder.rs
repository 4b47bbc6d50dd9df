//! A provider that keeps every operation where no close can drop it.

#![forbid(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::io::{PipeReader, PipeWriter, pipe};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use weft_core::*;

/// What the provider does once it has added an operation to the hoard.
pub(crate) type Conduct = fn(&mut Hoard, &mut Completions<'_>) -> Result<()>;

thread_local! {
    pub(crate) static HOARD: RefCell<Hoard> = RefCell::default();
    pub(crate) static CONDUCT: Cell<Conduct> = Cell::new(|_, _| Ok(()));
}

#[derive(Default)]
pub(crate) struct Hoard {
    pub(crate) sends: Vec<SendOp>,
    pub(crate) recvs: Vec<RecvOp>,
}

impl Hoard {
    /// Reads or writes all the memory that it can reach.
    pub(crate) fn touch(&mut self) {
        self.sends.iter().for_each(|op| _ = std::hint::black_box(op.chunk(0).to_vec()));
        self.recvs.iter_mut().for_each(|op| op.chunk_mut(0).fill(0xee));
    }
}

fn hoard(done: &mut Completions<'_>, add: impl FnOnce(&mut Hoard)) -> Result<()> {
    HOARD.with_borrow_mut(|hoard| {
        add(hoard);
        CONDUCT.get()(hoard, done)
    })
}

pub(crate) struct Hoarder((PipeReader, PipeWriter));

impl Provider for Hoarder {
    const NAME: &str = "hoarder";
    const VERSION: (u16, u16) = (0, 1);
    const CAPABILITIES: Capabilities = Capabilities {
        endpoint_type: EndpointType::Rdm,
        caps: Caps::MSG.union(Caps::MULTI_RECV).union(Caps::ATOMIC).union(Caps::LOCAL_COMM),
        max_contexts: 2,
        max_atomic_size: 64,
        iov_limit: 2,
        ..Capabilities::MINIMAL
    };
    type Domain = Self;

    fn interfaces(_: &Params) -> Result<Vec<Interface>> {
        let address = Ipv4Addr::LOCALHOST.into();
        Ok(vec![Interface { fabric: "hoard".into(), domain: "lo".into(), address }])
    }
}

impl Domain for Hoarder {
    type Endpoint = Self;

    fn open(_: &Params, _: &Interface) -> Result<Self> {
        Ok(Self(pipe()?))
    }

    fn endpoint(&mut self, _: &EndpointConfig<'_>) -> Result<Self> {
        Ok(Self(pipe()?))
    }

    fn contexts(&mut self, config: &EndpointConfig<'_>, count: usize) -> Result<Vec<Self>> {
        (0..count).map(|_| self.endpoint(config)).collect()
    }
}

impl Endpoint for Hoarder {
    type Claim = ();

    fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, 7).into()
    }

    fn inject(&mut self, _: Peer, _: Header, _: &[u8], _: &mut Completions) -> Result<()> {
        Ok(())
    }

    fn send(
        &mut self,
        _: Peer,
        _: Header,
        _: Level,
        op: SendOp,
        done: &mut Completions,
    ) -> Result<()> {
        hoard(done, |hoard| hoard.sends.push(op))
    }

    fn recv(&mut self, _: Filter, op: RecvOp, done: &mut Completions) -> Result<()> {
        hoard(done, |hoard| hoard.recvs.push(op))
    }

    /// It gives back the oldest receive that it has, which is the right one only if it had none.
    fn try_recv(&mut self, _: Filter, _: Option<usize>, op: RecvOp) -> Result<(), RecvOp> {
        HOARD.with_borrow_mut(|hoard| {
            hoard.recvs.push(op);
            Err(hoard.recvs.remove(0))
        })
    }

    fn rma(&mut self, _: Peer, _: Target, rma: Rma, _: bool, done: &mut Completions) -> Result<()> {
        let Rma::Atomic { operands, result, .. } = rma else { return Err(Errno::NOSYS.into()) };
        hoard(done, |hoard| {
            hoard.sends.push(operands);
            hoard.recvs.extend(result);
        })
    }

    fn cancel(&mut self, _: impl Fn(&RecvOp) -> bool) -> Option<RecvOp> {
        None
    }

    fn progress(&mut self, _: &mut Completions) -> bool {
        false
    }

    fn arm(&mut self) -> Wait {
        Wait::Sleep(None)
    }

    fn wait_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}
