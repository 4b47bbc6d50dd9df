//! `FI_HMEM`: memory that only a device's driver can reach.
//!
//! A provider never sees its addresses as bytes. It gets *pieces* of pinned host memory in their place,
//! and the framework has the [driver](driver) copy between the two.

pub(crate) mod bounce;
pub(crate) mod driver;
mod handle;
pub(crate) mod ipc;
pub(crate) mod piece;
pub(crate) mod staging;
pub(crate) mod table;
