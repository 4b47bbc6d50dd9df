//! What a domain's endpoints share and mostly read: address vectors and memory regions.
//!
//! A lock around them would be the one thing that all workers write. So each endpoint caches the
//! entries that it uses, and takes the table's lock only on a miss. A removal goes to the
//! [subscribers](subscriber) that may have the entry, and returns once all have dropped it.

pub(crate) mod av;
pub(crate) mod mr;
pub(crate) mod subscriber;
