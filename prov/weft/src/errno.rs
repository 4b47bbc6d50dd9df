//! The error codes that programs see.

use weft_core::Errno;
use weft_transport::Error;

use crate::mpi;

pub(crate) fn code(error: Error) -> Errno {
    match error {
        Error::Busy => Errno::AGAIN,
        Error::Canceled => Errno::CANCELED,
        Error::TooLong => Errno::MSGSIZE,
        // Open MPI's BTL aborts the survivors on the usual codes, and takes this one for a death.
        Error::Refused | Error::TimedOut if mpi::under_ulfm() => {
            Errno::from_raw(libc::EHOSTUNREACH)
        }
        Error::Refused | Error::NoLink => Errno::CONNREFUSED,
        Error::Reset => Errno::CONNRESET,
        Error::OtherUser | Error::OtherKey | Error::Denied => Errno::ACCES,
        Error::TimedOut => Errno::TIMEDOUT,
        Error::Version | Error::Protocol => Errno::CONNABORTED,
        Error::NoRequest => Errno::INVAL,
        Error::Device => Errno::IO,
        Error::Os(errno) => Errno::from_raw(errno),
        _ => Errno::OTHER,
    }
}

/// The code with its cause, unless the error is routine.
#[cold]
pub(crate) fn explain(error: Error) -> weft_core::Error {
    match error {
        Error::Busy | Error::Canceled => code(error).into(),
        Error::Os(libc::ENOMEM) => {
            tracing::error!("refusing a call: {error}");
            code(error).into()
        }
        _ => code(error).because(error),
    }
}
