//! The `weft-bench` command.

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    match weft_bench::run(&weft_bench::Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("weft-bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}
