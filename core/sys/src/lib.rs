//! The C declarations of libfabric, under their C names.
//!
//! A module has what is needed of a header, and a test compares every constant, offset and type
//! with the installed headers. The crate links to nothing, so that one binary can serve every
//! libfabric from 1.17 on.
//!
//! A C `enum` is a `c_uint` here, since the other side may pass any value. A field marked *since*
//! is absent from the structures of older hosts and programs: reach such a structure through a raw
//! pointer, field by field, and never through a reference.

#![allow(non_camel_case_types, non_snake_case)]
#![allow(missing_docs, reason = "libfabric's manual documents these names")]

#[macro_use]
mod declare;

#[cfg(test)]
mod abi;
mod domain;
mod endpoint;
mod eq;
mod errno;
mod fabric;
mod info;
mod prov;
mod rma;
mod trigger;

pub use domain::*;
pub use endpoint::*;
pub use eq::*;
pub use errno::*;
pub use fabric::*;
pub use info::*;
pub use libc::iovec;
pub use prov::*;
pub use rma::*;
pub use trigger::*;

/// Packs an API or provider version.
pub const fn FI_VERSION(major: u32, minor: u32) -> u32 {
    (major << 16) | minor
}

/// The major part of a packed version.
pub const fn FI_MAJOR(version: u32) -> u32 {
    version >> 16
}

/// The minor part of a packed version.
pub const fn FI_MINOR(version: u32) -> u32 {
    version & 0xffff
}
