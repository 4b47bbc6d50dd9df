//! A framework for writing libfabric providers in safe Rust.
