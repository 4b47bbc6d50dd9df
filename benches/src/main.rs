//! The `weft-bench` command.

use clap::Parser;

fn main() -> anyhow::Result<()> {
    weft_bench::run(&weft_bench::Options::parse())
}
