//! The C declarations of libfabric.
