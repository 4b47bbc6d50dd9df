//! A PSM2-like message transport.
