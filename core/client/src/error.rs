//! libfabric's error codes.

use std::ffi::{CStr, c_int};
use std::fmt;

use crate::library::fi_strerror;

/// The result of a libfabric call.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// A positive `FI_E*` code. Match on it as `Err(Error(FI_EAGAIN))`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Error(pub c_int);

impl Error {
    /// Splits what a call returned into a count and an error.
    #[inline]
    pub fn check(returned: isize) -> Result<usize> {
        usize::try_from(returned).map_err(|_| Self(-returned as c_int))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: `fi_strerror` returns a C string for any code.
        let text = unsafe { CStr::from_ptr(fi_strerror(self.0)) };
        write!(f, "{} ({})", text.to_string_lossy(), self.0)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
