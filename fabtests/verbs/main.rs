//! Tests of the verbs link, for the guest that `boot` starts. They change its interfaces.
//!
//! The main suite runs over verbs too, but its short cases are over before their channels have left
//! the socket. These begin once the queue pairs carry the frames.

mod cases;
#[allow(dead_code, unused_imports, reason = "the main suite uses the rest")]
#[path = "../src/harness/mod.rs"]
mod harness;
mod machine;

fn main() -> std::process::ExitCode {
    if !machine::is_guest() {
        eprintln!("error: these cases run only in the guest of `make test-verbs`");
        return std::process::ExitCode::FAILURE;
    }
    harness::sandbox::set_variable("FI_WEFT_LINKS", "verbs");
    harness::run(cases::ALL)
}
