//! CUDA memory for providers on `weft-core`.
//!
//! Only `libcuda.so.1` is loaded, at run time, so the same build runs where there is none. A provider
//! gives [`driver`] to the framework. That never initialises CUDA, and works in the contexts that the
//! program's own memory belongs to. [`tool`] is for programs that need such memory of their own.

#![allow(unsafe_code, reason = "it is all calls into the driver")]

mod api;
mod context;
mod device;
mod ipc;
mod pointer;
pub mod tool;

use weft_core::{Driver, Result};

/// The installed driver, or the reason why none can be used. It must be of CUDA 12 or later.
pub fn driver() -> Result<&'static dyn Driver> {
    api::load().map(|api| api as _)
}
