//! What a library needs to live within the limits of a process that is not its own.

pub mod descriptors;
pub mod memory;
mod reserve;

use rustix::io::{self, Errno};
use rustix::process::{Resource, getrlimit};

/// Gives `EFBIG` if a file of `len` bytes is past `RLIMIT_FSIZE`, which holds for a memfd too. The
/// kernel's own refusal comes with SIGXFSZ, which is fatal.
pub fn ensure_file_size(len: usize) -> io::Result<()> {
    let fits = getrlimit(Resource::Fsize).current.is_none_or(|limit| len as u64 <= limit);
    if fits { Ok(()) } else { Err(Errno::FBIG) }
}

/// The system's words for `errno`, and the limit to raise if there is one.
pub fn describe(errno: i32) -> String {
    let words = std::io::Error::from_raw_os_error(errno);
    let (resource, name) = match Errno::from_io_error(&words) {
        Some(Errno::MFILE) => (Resource::Nofile, "RLIMIT_NOFILE (ulimit -n)"),
        Some(Errno::FBIG) => (Resource::Fsize, "RLIMIT_FSIZE (ulimit -f)"),
        Some(Errno::NOMEM) if getrlimit(Resource::Data).current.is_some() => {
            (Resource::Data, "RLIMIT_DATA (ulimit -d)")
        }
        Some(Errno::NOMEM) => (Resource::As, "RLIMIT_AS (ulimit -v)"),
        _ => return words.to_string(),
    };
    match getrlimit(resource).current {
        Some(limit) => format!("{words}: raise {name}, which is {limit}"),
        None => words.to_string(),
    }
}
