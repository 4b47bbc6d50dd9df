//! The memory regions that peers may reach.

pub(crate) mod cache;
pub(crate) mod lease;
pub(crate) mod region;
pub(crate) mod table;
