//! What `fi_getinfo` answers from: capabilities, interfaces and variables.

pub(crate) mod capabilities;
pub(crate) mod negotiate;
pub(crate) mod nic;
pub(crate) mod params;
pub(crate) mod select;
pub(crate) mod service;
