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

// Each module imports only those above it, and `ffi`, which is last, is the only way in from C.
mod atomic;
mod error;
mod sync;

mod counter;
mod report;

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
pub use completion::target::{Access, Visit};
pub use error::{Errno, Error, Result};
#[doc(hidden)]
pub use ffi::initialize as __initialize;
pub use info::capabilities::{Capabilities, Caps, EndpointType};
pub use info::params::{Param, Params};
pub use info::select::Interface;
pub use info::service::Service;
pub use op::buffers::{MAX_IOV, MemoryKind, Registration};
pub use op::cm::{CmEvent, CmStep, ConnRequest, Purpose};
pub use op::message::{Envelope, Filter, Header, Level, Peer};
pub use op::rma::{Rma, Target};
pub use op::transfer::{RecvOp, SendOp};
pub use provider::{Domain, Endpoint, EndpointConfig, Provider, Standby, Wait, WaitOn};
pub use report::{Process, set_quiet};
pub use weft_limits::memory::Allocator;
