//! A framework for writing libfabric providers in safe Rust.
//!
//! A provider implements [`Provider`], [`Domain`] and [`Endpoint`], declares its [`Capabilities`] as
//! data, and calls [`export_provider!`] in a `cdylib` whose file name ends in `fi.so`. The framework
//! does what every provider would otherwise rewrite: it negotiates hints, checks arguments, and keeps
//! the address vectors, queues, counters, memory regions and locks. It computes atomics, and
//! runs triggered work, shared contexts and the progress thread. It forwards `tracing` events to
//! libfabric's log, and stops panics at the C boundary.
//!
//! The library does not link to libfabric, and loads in every release from 1.17 on. Its entry points
//! are generic over the provider, whose code is inlined into them.
//!
//! Operations are on loan to the provider, and counted, so no mistake in safe code reaches memory that
//! the program has freed. This provider is a network that loses every datagram:
//!
//! ```
//! #![forbid(unsafe_code)]
//! use std::net::{SocketAddr, UdpSocket};
//! use std::os::fd::{AsFd, BorrowedFd};
//! use weft_core::*;
//!
//! struct Void;
//!
//! impl Provider for Void {
//!     const NAME: &str = "void";
//!     const VERSION: (u16, u16) = (0, 1);
//!     const CAPABILITIES: Capabilities = Capabilities::MINIMAL;
//!     type Domain = Self;
//!
//!     fn interfaces(_: &Params) -> Result<Vec<Interface>> {
//!         let address = [127, 0, 0, 1].into();
//!         Ok(vec![Interface { fabric: "void".into(), domain: "lo".into(), address }])
//!     }
//! }
//!
//! impl Domain for Void {
//!     type Endpoint = Sink;
//!
//!     fn open(_: &Params, _: &Interface) -> Result<Self> {
//!         Ok(Self)
//!     }
//!
//!     fn endpoint(&mut self, config: &EndpointConfig<'_>) -> Result<Sink> {
//!         let socket = UdpSocket::bind(config.address)?;
//!         socket.set_nonblocking(true)?;
//!         Ok(Sink { address: socket.local_addr()?, socket, posted: Vec::new() })
//!     }
//! }
//!
//! struct Sink {
//!     address: SocketAddr,
//!     socket: UdpSocket,
//!     posted: Vec<RecvOp>,
//! }
//!
//! impl Endpoint for Sink {
//!     type Claim = ();
//!
//!     fn address(&self) -> SocketAddr {
//!         self.address
//!     }
//!
//!     fn inject(&mut self, _: Peer, _: Header, _: &[u8], _: &mut Completions) -> Result<()> {
//!         Ok(())
//!     }
//!
//!     fn send(&mut self, _: Peer, _: Header, _: Level, op: SendOp, done: &mut Completions) -> Result<()> {
//!         done.sent(op);
//!         Ok(())
//!     }
//!
//!     fn recv(&mut self, _: Filter, op: RecvOp, _: &mut Completions) -> Result<()> {
//!         self.posted.push(op);
//!         Ok(())
//!     }
//!
//!     fn cancel(&mut self, wanted: impl Fn(&RecvOp) -> bool) -> Option<RecvOp> {
//!         Some(self.posted.remove(self.posted.iter().position(wanted)?))
//!     }
//!
//!     fn progress(&mut self, _: &mut Completions) -> bool {
//!         self.socket.recv(&mut []).is_ok()
//!     }
//!
//!     fn arm(&mut self) -> Wait {
//!         Wait::Sleep(None)
//!     }
//!
//!     fn wait_fd(&self) -> BorrowedFd<'_> {
//!         self.socket.as_fd()
//!     }
//! }
//!
//! export_provider!(Void);
//! ```

// Each module imports only those above it, and `ffi`, which is last, is the only way in from C.
mod atomic;
mod error;
mod sync;

mod counter;
mod report;

mod hmem;

mod op;

mod domain;
mod info;

mod completion;

mod provider;

mod endpoint;

mod trigger;

mod worker;

mod ffi;

pub use completion::completions::Completions;
pub use completion::target::{Access, Place, Visit};
pub use domain::mr::lease::{Lease, Window};
pub use error::{Errno, Error, Result};
#[doc(hidden)]
pub use ffi::initialize as __initialize;
pub use hmem::driver::{Device, Driver, Extent, MemoryKind};
pub use hmem::ipc::{Allocation, Import};
pub use info::capabilities::{Capabilities, Caps, EndpointType};
pub use info::params::{Param, Params};
pub use info::select::Interface;
pub use info::service::Service;
pub use op::buffers::{MAX_IOV, Registration};
pub use op::cm::{CmEvent, CmStep, ConnRequest, Purpose};
pub use op::message::{Envelope, Filter, Header, Level, Peer};
pub use op::rma::{Rma, Target};
pub use op::transfer::{RecvOp, SendOp};
pub use provider::{Domain, Endpoint, EndpointConfig, Provider, Standby, Wait, WaitOn};
pub use report::{Process, set_quiet};
pub use weft_limits::memory::Allocator;
