//! A small libfabric client for the tests and benchmarks.
