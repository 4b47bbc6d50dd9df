//! The kernel's accounts of memory.

use std::fs;

use anyhow::{Context, Result};

/// A field of a file such as `/proc/meminfo`, in bytes.
pub(crate) fn bytes(path: &str, field: &str) -> Result<f64> {
    let text = fs::read_to_string(path).with_context(|| format!("reading {path}"))?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let kib = value.and_then(|value| value.trim_end_matches("kB").trim().parse::<f64>().ok());
    Ok(kib.with_context(|| format!("{path} has no {field}"))? * 1024.0)
}
