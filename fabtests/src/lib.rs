//! Tests of a libfabric provider, in real processes.
