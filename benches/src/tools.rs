//! Other programs that the driver runs to their end, such as the C compiler.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

pub(crate) fn c_compiler() -> OsString {
    env::var_os("CC").unwrap_or("cc".into())
}

/// Builds C source into `product`, beside which the source is left.
pub(crate) fn compile(compiler: &mut Command, source: &str, product: &Path) -> Result<()> {
    let file = product.with_extension("c");
    fs::write(&file, source)?;
    output(compiler.arg("-O2").arg(file).arg("-o").arg(product)).map(drop)
}

pub(crate) fn compile_library(source: &str, options: &[String], product: &Path) -> Result<()> {
    compile(Command::new(c_compiler()).args(["-shared", "-fPIC"]).args(options), source, product)
}

/// What the command prints. If it fails, the error has the first words of its complaint.
pub(crate) fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output =
        output.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let cause = errors.lines().find(|line| line.contains(char::is_alphabetic)).unwrap_or_default();
    ensure!(output.status.success(), "{}: {cause}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
