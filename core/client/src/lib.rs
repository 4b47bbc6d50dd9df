//! A thin client of libfabric's public API, for any provider.
//!
//! A method is one libfabric call and adds nothing to it: no retry, no check and no allocation on
//! the data path. Flags, attributes and completion entries are the C ones, from [`sys`].
//!
//! A context is a number, and no memory descriptor is passed, so the provider must need neither
//! `FI_CONTEXT` nor `FI_MR_LOCAL`.
//!
//! Every object closes when dropped, or by [`Object::close`], which reports the result. Children
//! do not keep their parents alive, so drop them first; [`Stack`] does. [`Object::as_raw`] and
//! [`call!`] reach what the methods cannot express, such as a null argument.
//!
//! Objects are `Send` and `Sync`, so [`Domain::open`] asks for `FI_THREAD_SAFE`. A lower level is a
//! promise, which [`Domain::open_at_level`] takes.
//!
//! ```no_run
//! use weft_client::{Info, Stack, sys::*};
//!
//! let mut hints = Info::hints("weft");
//! hints.caps = FI_TAGGED;
//! hints.ep_mut().r#type = FI_EP_RDM;
//! let stack = Stack::open(hints.query().get()?, fi_cq_attr::default())?;
//! let myself = stack.av.insert(&stack.endpoint.name()?)?;
//! stack.endpoint.tinject(b"hello", myself, 7)?;
//! stack.close()?;
//! # Ok::<(), weft_client::Error>(())
//! ```

#![allow(unsafe_code, reason = "every module here calls C")]

mod atomic;
mod av;
mod connection;
mod context;
mod counter;
mod cq;
mod domain;
mod endpoint;
mod eq;
mod error;
mod info;
mod library;
mod message;
mod mr;
mod object;
mod rma;
mod stack;
mod transfer;

pub use atomic::{Atomic, AtomicMessage};
pub use av::Av;
pub use connection::Listener;
pub use context::{SharedTx, rx_addr};
pub use counter::Counter;
pub use cq::{Cq, Entry};
pub use domain::{Domain, Fabric};
pub use endpoint::{Described, Endpoint};
pub use eq::{Event, EventQueue};
pub use error::{Error, Result};
pub use info::{Info, Query};
pub use library::{load, variables, version};
pub use message::Message;
pub use mr::Mr;
pub use object::{Object, StillOpen, Waitable};
pub use rma::{Remote, RmaMessage};
pub use stack::Stack;
pub use weft_sys as sys;
