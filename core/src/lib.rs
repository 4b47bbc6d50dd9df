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

mod atomic;
mod av;
mod backoff;
mod capabilities;
mod cm;
mod completions;
mod counter;
mod cq;
mod error;
mod ffi;
mod message;
mod monitor;
mod multi_recv;
mod negotiate;
mod op;
mod params;
mod port;
mod probe;
mod provider;
mod region;
mod rma;
mod select;
mod shared_rx;
mod state;
mod target;
mod transfer;
mod wait;
mod work;

pub use capabilities::{Capabilities, Caps, EndpointType, MAX_IOV};
pub use cm::{CmEvent, CmStep, ConnRequest, Purpose};
pub use completions::Completions;
pub use error::{Errno, Error, Result};
#[doc(hidden)]
pub use ffi::initialize as __initialize;
pub use message::{Envelope, Filter, Header, Level, Peer};
pub use op::{RecvOp, SendOp};
pub use params::{Param, Params};
pub use provider::{Domain, Endpoint, EndpointConfig, Interface, Provider, Wait};
pub use rma::{Rma, Target};
pub use target::{Access, Visit};
