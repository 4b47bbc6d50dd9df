//! Where operations end: completion queues, event queues, and the provider's way to them.

pub(crate) mod bindings;
pub(crate) mod completions;
pub(crate) mod cq;
pub(crate) mod eq;
mod imports;
pub(crate) mod joins;
pub(crate) mod multi_recv;
pub(crate) mod target;
