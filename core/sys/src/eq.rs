//! `fi_eq.h`: event queues, completion queues and counters.

use core::ffi::{c_char, c_int, c_uint, c_void};

use crate::*;

constants! {
    c_uint {
        FI_WAIT_NONE = 0,
        FI_WAIT_UNSPEC = 1,
        FI_WAIT_SET = 2,
        FI_WAIT_FD = 3,
        FI_WAIT_MUTEX_COND = 4,
        FI_WAIT_YIELD = 5,
        FI_WAIT_POLLFD = 6,
    }

    // Events.
    u32 {
        FI_NOTIFY = 0,
        FI_CONNREQ = 1,
        FI_CONNECTED = 2,
        FI_SHUTDOWN = 3,
    }

    c_uint {
        FI_CQ_FORMAT_UNSPEC = 0,
        FI_CQ_FORMAT_CONTEXT = 1,
        FI_CQ_FORMAT_MSG = 2,
        FI_CQ_FORMAT_DATA = 3,
        FI_CQ_FORMAT_TAGGED = 4,
    }

    c_uint {
        FI_CQ_COND_NONE = 0,
        FI_CQ_COND_THRESHOLD = 1,
    }

    c_uint {
        FI_CNTR_EVENTS_COMP = 0,
    }
}

structs! {
    fid_eq {
        fid: fid,
        ops: *mut fi_ops_eq,
    }

    fi_eq_attr {
        size: usize,
        flags: u64,
        wait_obj: c_uint,
        signaling_vector: c_int,
        wait_set: *mut fid_wait,
    }

    fi_eq_entry {
        fid: *mut fid,
        context: *mut c_void,
        data: u64,
    }

    fi_eq_cm_entry {
        fid: *mut fid,
        info: *mut fi_info,
    }
    fi_eq_err_entry {
        fid: *mut fid,
        context: *mut c_void,
        data: u64,
        err: c_int,
        prov_errno: c_int,
        err_data: *mut c_void,
        err_data_size: usize,
    }

    fid_cq {
        fid: fid,
        ops: *mut fi_ops_cq,
    }

    fi_cq_attr {
        size: usize,
        flags: u64,
        format: c_uint,
        wait_obj: c_uint,
        signaling_vector: c_int,
        wait_cond: c_uint,
        wait_set: *mut fid_wait,
    }

    fi_cq_entry {
        op_context: *mut c_void,
    }

    fi_cq_msg_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
    }

    fi_cq_data_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
    }

    fi_cq_tagged_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
        tag: u64,
    }

    fi_cq_err_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
        prov_errno: c_int,
        err_data: *mut c_void,
        err_data_size: usize,
        src_addr[1, 20]: fi_addr_t,
    }

    fid_cntr {
        fid: fid,
        ops: *mut fi_ops_cntr,
    }

    fi_cntr_attr {
        events: c_uint,
        wait_obj: c_uint,
        wait_set: *mut fid_wait,
        flags: u64,
    }
}

tables! {
    fi_ops_eq {
        read(*mut fid_eq, *mut u32, *mut c_void, usize, u64) -> isize;
        readerr(*mut fid_eq, *mut fi_eq_err_entry, u64) -> isize;
        write(*mut fid_eq, u32, *const c_void, usize, u64) -> isize;
        sread(*mut fid_eq, *mut u32, *mut c_void, usize, c_int, u64) -> isize;
        strerror(*mut fid_eq, c_int, *const c_void, *mut c_char, usize) -> *const c_char;
    }

    fi_ops_cq {
        read(*mut fid_cq, *mut c_void, usize) -> isize;
        readfrom(*mut fid_cq, *mut c_void, usize, *mut fi_addr_t) -> isize;
        readerr(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize;
        sread(*mut fid_cq, *mut c_void, usize, *const c_void, c_int) -> isize;
        sreadfrom(*mut fid_cq, *mut c_void, usize, *mut fi_addr_t, *const c_void, c_int) -> isize;
        signal(*mut fid_cq) -> c_int;
        strerror(*mut fid_cq, c_int, *const c_void, *mut c_char, usize) -> *const c_char;
    }

    fi_ops_cntr {
        read(*mut fid_cntr) -> u64;
        readerr(*mut fid_cntr) -> u64;
        add(*mut fid_cntr, u64) -> c_int;
        set(*mut fid_cntr, u64) -> c_int;
        wait(*mut fid_cntr, u64, c_int) -> c_int;
        adderr(*mut fid_cntr, u64) -> c_int;
        seterr(*mut fid_cntr, u64) -> c_int;
    }
}
