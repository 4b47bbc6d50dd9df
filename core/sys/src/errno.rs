//! `fi_errno.h`: error codes, which calls return negated.

use core::ffi::c_int;

constants! {
    c_int {
        FI_ENOENT = libc::ENOENT,
        FI_EIO = libc::EIO,
        FI_EAGAIN = libc::EAGAIN,
        FI_ENOMEM = libc::ENOMEM,
        FI_EACCES = libc::EACCES,
        FI_EBUSY = libc::EBUSY,
        FI_ENODEV = libc::ENODEV,
        FI_EINVAL = libc::EINVAL,
        FI_EMFILE = libc::EMFILE,
        FI_ENOSYS = libc::ENOSYS,
        FI_ENOMSG = libc::ENOMSG,
        FI_ENODATA = libc::ENODATA,
        FI_EMSGSIZE = libc::EMSGSIZE,
        FI_ENOPROTOOPT = libc::ENOPROTOOPT,
        FI_EOPNOTSUPP = libc::EOPNOTSUPP,
        FI_EADDRINUSE = libc::EADDRINUSE,
        FI_EADDRNOTAVAIL = libc::EADDRNOTAVAIL,
        FI_ENETDOWN = libc::ENETDOWN,
        FI_ECONNABORTED = libc::ECONNABORTED,
        FI_ECONNRESET = libc::ECONNRESET,
        FI_ENOTCONN = libc::ENOTCONN,
        FI_ETIMEDOUT = libc::ETIMEDOUT,
        FI_ECONNREFUSED = libc::ECONNREFUSED,
        FI_EHOSTUNREACH = libc::EHOSTUNREACH,
        FI_ECANCELED = libc::ECANCELED,
    }

    // Codes that the system does not have.
    c_int {
        FI_EOTHER = 256,
        FI_ETOOSMALL = 257,
        FI_EOPBADSTATE = 258,
        FI_EAVAIL = 259,
        FI_EBADFLAGS = 260,
        FI_ENOEQ = 261,
        FI_ENOCQ = 263,
        FI_ETRUNC = 265,
        FI_ENOKEY = 266,
        FI_ENOAV = 267,
        FI_EFIREWALLADDR[2, 2] = 271,
    }
}
