//! `fi_rma.h`, `fi_atomic.h` and `fi_collective.h`: the tables of the other transfers.

use core::ffi::{c_int, c_uint, c_void};

use crate::*;

opaque!(fi_ioc, fi_msg_rma, fi_msg_atomic, fi_msg_collective, fi_atomic_attr);

tables! {
    fi_ops_rma {
        read(
            *mut fid_ep, *mut c_void, usize, *mut c_void, fi_addr_t, u64, u64, *mut c_void
        ) -> isize;
        readv(
            *mut fid_ep, *const iovec, *mut *mut c_void, usize, fi_addr_t, u64, u64, *mut c_void
        ) -> isize;
        readmsg(*mut fid_ep, *const fi_msg_rma, u64) -> isize;
        write(
            *mut fid_ep, *const c_void, usize, *mut c_void, fi_addr_t, u64, u64, *mut c_void
        ) -> isize;
        writev(
            *mut fid_ep, *const iovec, *mut *mut c_void, usize, fi_addr_t, u64, u64, *mut c_void
        ) -> isize;
        writemsg(*mut fid_ep, *const fi_msg_rma, u64) -> isize;
        inject(*mut fid_ep, *const c_void, usize, fi_addr_t, u64, u64) -> isize;
        writedata(
            *mut fid_ep, *const c_void, usize, *mut c_void, u64, fi_addr_t, u64, u64, *mut c_void
        ) -> isize;
        injectdata(*mut fid_ep, *const c_void, usize, u64, fi_addr_t, u64, u64) -> isize;
    }

    fi_ops_atomic {
        write(
            *mut fid_ep, *const c_void, usize, *mut c_void, fi_addr_t, u64, u64, c_uint, c_uint,
            *mut c_void
        ) -> isize;
        writev(
            *mut fid_ep, *const fi_ioc, *mut *mut c_void, usize, fi_addr_t, u64, u64, c_uint,
            c_uint, *mut c_void
        ) -> isize;
        writemsg(*mut fid_ep, *const fi_msg_atomic, u64) -> isize;
        inject(*mut fid_ep, *const c_void, usize, fi_addr_t, u64, u64, c_uint, c_uint) -> isize;
        readwrite(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t,
            u64, u64, c_uint, c_uint, *mut c_void
        ) -> isize;
        readwritev(
            *mut fid_ep, *const fi_ioc, *mut *mut c_void, usize, *mut fi_ioc, *mut *mut c_void,
            usize, fi_addr_t, u64, u64, c_uint, c_uint, *mut c_void
        ) -> isize;
        readwritemsg(
            *mut fid_ep, *const fi_msg_atomic, *mut fi_ioc, *mut *mut c_void, usize, u64
        ) -> isize;
        compwrite(
            *mut fid_ep, *const c_void, usize, *mut c_void, *const c_void, *mut c_void, *mut c_void,
            *mut c_void, fi_addr_t, u64, u64, c_uint, c_uint, *mut c_void
        ) -> isize;
        compwritev(
            *mut fid_ep, *const fi_ioc, *mut *mut c_void, usize, *const fi_ioc, *mut *mut c_void,
            usize, *mut fi_ioc, *mut *mut c_void, usize, fi_addr_t, u64, u64, c_uint, c_uint,
            *mut c_void
        ) -> isize;
        compwritemsg(
            *mut fid_ep, *const fi_msg_atomic, *const fi_ioc, *mut *mut c_void, usize, *mut fi_ioc,
            *mut *mut c_void, usize, u64
        ) -> isize;
        writevalid(*mut fid_ep, c_uint, c_uint, *mut usize) -> c_int;
        readwritevalid(*mut fid_ep, c_uint, c_uint, *mut usize) -> c_int;
        compwritevalid(*mut fid_ep, c_uint, c_uint, *mut usize) -> c_int;
    }

    fi_ops_collective {
        barrier(*mut fid_ep, fi_addr_t, *mut c_void) -> isize;
        broadcast(
            *mut fid_ep, *mut c_void, usize, *mut c_void, fi_addr_t, fi_addr_t, c_uint, u64,
            *mut c_void
        ) -> isize;
        alltoall(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t,
            c_uint, u64, *mut c_void
        ) -> isize;
        allreduce(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t,
            c_uint, c_uint, u64, *mut c_void
        ) -> isize;
        allgather(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t,
            c_uint, u64, *mut c_void
        ) -> isize;
        reduce_scatter(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t,
            c_uint, c_uint, u64, *mut c_void
        ) -> isize;
        reduce(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t,
            fi_addr_t, c_uint, c_uint, u64, *mut c_void
        ) -> isize;
        scatter(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t,
            fi_addr_t, c_uint, u64, *mut c_void
        ) -> isize;
        gather(
            *mut fid_ep, *const c_void, usize, *mut c_void, *mut c_void, *mut c_void, fi_addr_t,
            fi_addr_t, c_uint, u64, *mut c_void
        ) -> isize;
        msg(
            *mut fid_ep, *const fi_msg_collective, *mut fi_ioc, *mut *mut c_void, usize, u64
        ) -> isize;
        barrier2(*mut fid_ep, fi_addr_t, u64, *mut c_void) -> isize;
    }
}
