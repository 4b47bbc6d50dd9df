//! Tests of a libfabric provider, in real processes, through libfabric's public API.
//!
//! `README.md` tells how to run them, and how to write one.

mod cases;
mod harness;

fn main() -> std::process::ExitCode {
    harness::run(cases::ALL)
}
