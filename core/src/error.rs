//! Failures: a code for the program, and a cause for the person who reads the log.

use std::ffi::c_int;
use std::num::NonZeroI32;
use std::{fmt, io};

use weft_limits::memory::OutOfMemory;
use weft_sys::*;

/// The result of a call into a provider.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// One of libfabric's error codes, which include the system's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(NonZeroI32);

macro_rules! codes {
    ($($name:ident = $code:ident, $meaning:literal;)*) => {
        impl Errno {$(
            #[doc = concat!("`", stringify!($code), "`: ", $meaning, ".")]
            pub const $name: Self = Self(NonZeroI32::new($code).unwrap());
        )*}

        impl fmt::Display for Errno {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match *self {
                    $(Self::$name => f.write_str($meaning),)*
                    _ => io::Error::from_raw_os_error(self.raw()).fmt(f),
                }
            }
        }
    };
}

codes! {
    ACCES = FI_EACCES, "permission denied";
    ADDRNOTAVAIL = FI_EADDRNOTAVAIL, "the address is not available";
    AGAIN = FI_EAGAIN, "make progress and try again";
    AVAIL = FI_EAVAIL, "an error entry is waiting";
    BADFLAGS = FI_EBADFLAGS, "a flag is not supported";
    BUSY = FI_EBUSY, "the object is in use";
    CANCELED = FI_ECANCELED, "the operation was cancelled";
    CONNABORTED = FI_ECONNABORTED, "the connection was given up";
    CONNREFUSED = FI_ECONNREFUSED, "the connection was refused";
    CONNRESET = FI_ECONNRESET, "the peer reset the connection";
    FIREWALLADDR = FI_EFIREWALLADDR, "the peer is behind a firewall";
    INVAL = FI_EINVAL, "an argument is not valid";
    IO = FI_EIO, "input or output failed";
    MSGSIZE = FI_EMSGSIZE, "the message is too long";
    NOAV = FI_ENOAV, "no address vector is bound";
    NOCQ = FI_ENOCQ, "no completion queue is bound";
    NODATA = FI_ENODATA, "nothing matches the request";
    NOENT = FI_ENOENT, "there is no such thing";
    NOEQ = FI_ENOEQ, "no event queue is bound";
    NOKEY = FI_ENOKEY, "the key is not available";
    NOMEM = FI_ENOMEM, "out of memory";
    NOMSG = FI_ENOMSG, "no message matches";
    NOPROTOOPT = FI_ENOPROTOOPT, "no such option";
    NOSYS = FI_ENOSYS, "not implemented";
    NOTCONN = FI_ENOTCONN, "the endpoint is not connected";
    OPBADSTATE = FI_EOPBADSTATE, "the object is in the wrong state";
    OPNOTSUPP = FI_EOPNOTSUPP, "the operation is not supported";
    OTHER = FI_EOTHER, "an unspecified failure";
    TIMEDOUT = FI_ETIMEDOUT, "the time ran out";
    TOOSMALL = FI_ETOOSMALL, "the buffer is too small";
    TRUNC = FI_ETRUNC, "the message was truncated";
}

impl Errno {
    /// The code for a positive `errno`, and [`Errno::OTHER`] for any other number.
    pub const fn from_raw(errno: c_int) -> Self {
        match NonZeroI32::new(errno) {
            Some(code) if errno > 0 => Self(code),
            _ => Self::OTHER,
        }
    }

    /// The positive number, as an error entry holds it.
    pub const fn raw(self) -> c_int {
        self.0.get()
    }

    /// An error with this code, which explains itself in the log.
    #[cold]
    pub fn because(self, cause: impl fmt::Display) -> Error {
        Error { errno: self, cause: Some(Box::new(cause.to_string())) }
    }
}

/// An error code and, unless it is routine, its cause.
///
/// The framework logs every error that has a cause. One made from a bare [`Errno`] costs nothing and
/// is not logged, which suits [`Errno::AGAIN`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    errno: Errno,
    #[allow(clippy::box_collection, reason = "a result then fits in two registers")]
    cause: Option<Box<String>>,
}

impl Error {
    /// The code that the program sees.
    pub fn errno(&self) -> Errno {
        self.errno
    }

    pub(crate) fn cause(&self) -> Option<&str> {
        self.cause.as_deref().map(String::as_str)
    }
}

impl From<Errno> for Error {
    #[inline]
    fn from(errno: Errno) -> Self {
        Self { errno, cause: None }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(FI_EAGAIN) => Errno::AGAIN.into(),
            Some(code) => Errno::from_raw(code).because(weft_limits::describe(code)),
            None => Errno::IO.because(error),
        }
    }
}

impl From<OutOfMemory> for Error {
    #[cold]
    fn from(error: OutOfMemory) -> Self {
        // Few programs report this code well, so the user is told too.
        tracing::error!("refusing a call: {error}");
        Errno::NOMEM.into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cause() {
            Some(cause) => f.write_str(cause),
            None => self.errno.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

/// Returns an error with a formatted cause unless the condition holds. The formatting is out of line
/// and takes its arguments by value, so the path that passes keeps them in registers.
macro_rules! ensure {
    ($condition:expr, $errno:ident, $($cause:tt)*) => {
        if !$condition {
            return Err($crate::error::error!($errno, $($cause)*));
        }
    };
}

/// An error with a formatted cause.
macro_rules! error {
    ($errno:ident, $($cause:tt)*) => {
        $crate::error::cold(move || $crate::Errno::$errno.because(format_args!($($cause)*)))
    };
}

pub(crate) use {ensure, error};

#[inline(always)]
pub(crate) fn ensure_flags(flags: u64, supported: u64) -> Result<()> {
    let others = flags & !supported;
    ensure!(others == 0, BADFLAGS, "the flags {others:#x} are not supported here");
    Ok(())
}

#[cold]
#[inline(never)]
pub(crate) fn cold<T>(rare: impl FnOnce() -> T) -> T {
    rare()
}

/// Marks a branch as cold. The compiler then keeps it a branch, and does not compute both conditions.
#[cold]
#[inline(always)]
pub(crate) fn unlikely() {}
