//! `rdma/fi_trigger.h`. A union is declared as words of its size.

use core::ffi::c_uint;

use crate::*;

constants! {
    c_uint {
        FI_TRIGGER_THRESHOLD = 0,
    }
    c_uint {
        FI_OP_RECV = 0,
        FI_OP_SEND = 1,
        FI_OP_TRECV = 2,
        FI_OP_TSEND = 3,
        FI_OP_READ = 4,
        FI_OP_WRITE = 5,
        FI_OP_ATOMIC = 6,
        FI_OP_FETCH_ATOMIC = 7,
        FI_OP_COMPARE_ATOMIC = 8,
        FI_OP_CNTR_SET = 9,
        FI_OP_CNTR_ADD = 10,
    }
}

structs! {
    fi_trigger_threshold {
        cntr: *mut fid_cntr,
        threshold: usize,
    }
    fi_triggered_context {
        event_type: c_uint,
        trigger: [usize; 3],
    }
    fi_op_msg {
        ep: *mut fid_ep,
        msg: fi_msg,
        flags: u64,
    }
    fi_op_tagged {
        ep: *mut fid_ep,
        msg: fi_msg_tagged,
        flags: u64,
    }
    fi_op_rma {
        ep: *mut fid_ep,
        msg: fi_msg_rma,
        flags: u64,
    }
    fi_op_atomic {
        ep: *mut fid_ep,
        msg: fi_msg_atomic,
        flags: u64,
    }
    fi_op_fetch_atomic {
        ep: *mut fid_ep,
        msg: fi_msg_atomic,
        fetch: fi_msg_fetch,
        flags: u64,
    }
    fi_op_compare_atomic {
        ep: *mut fid_ep,
        msg: fi_msg_atomic,
        fetch: fi_msg_fetch,
        compare: fi_msg_compare,
        flags: u64,
    }
    fi_op_cntr {
        cntr: *mut fid_cntr,
        value: u64,
    }
    fi_deferred_work {
        context: fi_context2,
        threshold: u64,
        triggering_cntr: *mut fid_cntr,
        completion_cntr: *mut fid_cntr,
        op_type: c_uint,
        op: usize,
    }
}
