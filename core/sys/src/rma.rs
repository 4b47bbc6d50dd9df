//! `fi_rma.h`, `fi_atomic.h` and `fi_collective.h`: the tables of the other transfers.

use core::ffi::{c_int, c_uint, c_void};

use crate::*;

constants! {
    c_uint {
        FI_INT8 = 0,
        FI_UINT8 = 1,
        FI_INT16 = 2,
        FI_UINT16 = 3,
        FI_INT32 = 4,
        FI_UINT32 = 5,
        FI_INT64 = 6,
        FI_UINT64 = 7,
        FI_FLOAT = 8,
        FI_DOUBLE = 9,
        FI_FLOAT_COMPLEX = 10,
        FI_DOUBLE_COMPLEX = 11,
        FI_LONG_DOUBLE = 12,
        FI_LONG_DOUBLE_COMPLEX = 13,
        FI_INT128 = 14,
        FI_UINT128 = 15,
        FI_FLOAT16[2, 6] = 16,
        FI_BFLOAT16[2, 6] = 17,
        FI_FLOAT8_E4M3[2, 6] = 18,
        FI_FLOAT8_E5M2[2, 6] = 19,
    }
    c_uint {
        FI_MIN = 0,
        FI_MAX = 1,
        FI_SUM = 2,
        FI_PROD = 3,
        FI_LOR = 4,
        FI_LAND = 5,
        FI_BOR = 6,
        FI_BAND = 7,
        FI_LXOR = 8,
        FI_BXOR = 9,
        FI_ATOMIC_READ = 10,
        FI_ATOMIC_WRITE = 11,
        FI_CSWAP = 12,
        FI_CSWAP_NE = 13,
        FI_CSWAP_LE = 14,
        FI_CSWAP_LT = 15,
        FI_CSWAP_GE = 16,
        FI_CSWAP_GT = 17,
        FI_MSWAP = 18,
        FI_DIFF[2, 6] = 19,
    }
    u64 {
        FI_FETCH_ATOMIC = 1 << 58,
        FI_COMPARE_ATOMIC = 1 << 59,
    }
}

structs! {
    fi_rma_iov {
        addr: u64,
        len: usize,
        key: u64,
    }
    fi_rma_ioc {
        addr: u64,
        count: usize,
        key: u64,
    }
    fi_ioc {
        addr: *mut c_void,
        count: usize,
    }
    fi_msg_rma {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        rma_iov: *const fi_rma_iov,
        rma_iov_count: usize,
        context: *mut c_void,
        data: u64,
    }
    fi_msg_atomic {
        msg_iov: *const fi_ioc,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        rma_iov: *const fi_rma_ioc,
        rma_iov_count: usize,
        datatype: c_uint,
        op: c_uint,
        context: *mut c_void,
        data: u64,
    }
    fi_msg_fetch {
        msg_iov: *mut fi_ioc,
        desc: *mut *mut c_void,
        iov_count: usize,
    }
    fi_msg_compare {
        msg_iov: *const fi_ioc,
        desc: *mut *mut c_void,
        iov_count: usize,
    }
    fi_atomic_attr {
        count: usize,
        size: usize,
    }
}

opaque!(fi_msg_collective);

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
