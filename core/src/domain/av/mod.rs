//! Address vectors. Both kinds are a table, so an `fi_addr_t` is always an index.

pub(crate) mod cache;
pub(crate) mod named;
pub(crate) mod table;
pub(crate) mod vector;
