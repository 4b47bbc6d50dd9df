//! The weft libfabric provider.
