//! Benchmarks of libfabric providers.
