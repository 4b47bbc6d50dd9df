//! `fabric.h`: flags, and what all objects share.

use core::ffi::{c_char, c_int, c_void};

use crate::*;

pub type fi_addr_t = u64;

constants! {
    // Capabilities, and flags of operations and completions.
    u64 {
        FI_MSG = 1 << 1,
        FI_RMA = 1 << 2,
        FI_TAGGED = 1 << 3,
        FI_ATOMIC = 1 << 4,
        FI_MULTICAST = 1 << 5,
        FI_COLLECTIVE = 1 << 6,
        FI_READ = 1 << 8,
        FI_WRITE = 1 << 9,
        FI_RECV = 1 << 10,
        FI_SEND = 1 << 11,
        FI_TRANSMIT = 1 << 11,
        FI_REMOTE_READ = 1 << 12,
        FI_REMOTE_WRITE = 1 << 13,
        FI_MULTI_RECV = 1 << 16,
        FI_REMOTE_CQ_DATA = 1 << 17,
        FI_MORE = 1 << 18,
        FI_PEEK = 1 << 19,
        FI_TRIGGER = 1 << 20,
        FI_FENCE = 1 << 21,
        FI_COMPLETION = 1 << 24,
        FI_EVENT = 1 << 24,
        FI_INJECT = 1 << 25,
        FI_INJECT_COMPLETE = 1 << 26,
        FI_TRANSMIT_COMPLETE = 1 << 27,
        FI_DELIVERY_COMPLETE = 1 << 28,
        FI_AFFINITY = 1 << 29,
        FI_COMMIT_COMPLETE = 1 << 30,
        FI_MATCH_COMPLETE = 1 << 31,
        FI_AV_USER_ID = 1 << 41,
        FI_PEER = 1 << 43,
        FI_HMEM_HOST_ALLOC = 1 << 45,
        FI_HMEM_DEVICE_ONLY = 1 << 46,
        FI_HMEM = 1 << 47,
        FI_RMA_PMEM = 1 << 49,
        FI_SOURCE_ERR = 1 << 50,
        FI_LOCAL_COMM = 1 << 51,
        FI_REMOTE_COMM = 1 << 52,
        FI_SHARED_AV = 1 << 53,
        FI_NUMERICHOST = 1 << 55,
        FI_RMA_EVENT = 1 << 56,
        FI_SOURCE = 1 << 57,
        FI_NAMED_RX_CTX = 1 << 58,
        FI_DIRECTED_RECV = 1 << 59,
    }

    // Flags of single calls, which reuse the bits above.
    u64 {
        FI_FIREWALL_ADDR[2, 2] = 1 << 42,
        FI_DISCARD = 1 << 58,
        FI_CLAIM = 1 << 59,
        FI_SELECTIVE_COMPLETION = 1 << 59,
    }

    fi_addr_t {
        FI_ADDR_UNSPEC = u64::MAX,
        FI_ADDR_NOTAVAIL = u64::MAX,
    }

    u64 {
        FI_KEY_NOTAVAIL = u64::MAX,
    }

    usize {
        FI_SHARED_CONTEXT = usize::MAX,
    }

    // `fid::fclass`
    usize {
        FI_CLASS_UNSPEC = 0,
        FI_CLASS_FABRIC = 1,
        FI_CLASS_DOMAIN = 2,
        FI_CLASS_EP = 3,
        FI_CLASS_SEP = 4,
        FI_CLASS_RX_CTX = 5,
        FI_CLASS_SRX_CTX = 6,
        FI_CLASS_TX_CTX = 7,
        FI_CLASS_STX_CTX = 8,
        FI_CLASS_PEP = 9,
        FI_CLASS_AV = 11,
        FI_CLASS_MR = 12,
        FI_CLASS_EQ = 13,
        FI_CLASS_CQ = 14,
        FI_CLASS_CNTR = 15,
        FI_CLASS_CONNREQ = 18,
        FI_CLASS_NIC = 20,
    }

    // Commands of `fi_control`.
    c_int {
        FI_GETOPSFLAG = 2,
        FI_SETOPSFLAG = 3,
        FI_ALIAS = 4,
        FI_GETWAIT = 5,
        FI_ENABLE = 6,
        FI_BACKLOG = 7,
        FI_GET_RAW_MR = 8,
        FI_MAP_RAW_MR = 9,
        FI_UNMAP_KEY = 10,
        FI_QUEUE_WORK = 11,
        FI_CANCEL_WORK = 12,
        FI_FLUSH_WORK = 13,
        FI_REFRESH = 14,
        FI_DUP = 15,
        FI_GETWAITOBJ = 16,
        FI_GET_VAL = 17,
        FI_SET_VAL = 18,
    }
}

structs! {
    fid {
        fclass: usize,
        context: *mut c_void,
        ops: *mut fi_ops,
    }

    fid_fabric {
        fid: fid,
        ops: *mut fi_ops_fabric,
        api_version: u32,
    }

    fi_alias {
        fid: *mut *mut fid,
        flags: u64,
    }
    fi_fid_var {
        name: c_int,
        val: *mut c_void,
    }

    fi_mr_raw_attr {
        flags: u64,
        base_addr: *mut u64,
        raw_key: *mut u8,
        key_size: *mut usize,
    }

    fi_mr_map_raw {
        flags: u64,
        base_addr: u64,
        raw_key: *mut u8,
        key_size: usize,
        key: *mut u64,
    }

    fi_context {
        internal: [*mut c_void; 4],
    }

    fi_context2 {
        internal: [*mut c_void; 8],
    }
}

opaque!(fid_wait, fid_poll, fid_mc, fid_av_set);
opaque!(fi_wait_attr, fi_poll_attr, fi_av_set_attr, fi_collective_attr);

tables! {
    fi_ops {
        close(*mut fid) -> c_int;
        bind(*mut fid, *mut fid, u64) -> c_int;
        control(*mut fid, c_int, *mut c_void) -> c_int;
        ops_open(*mut fid, *const c_char, u64, *mut *mut c_void, *mut c_void) -> c_int;
        tostr(*const fid, *mut c_char, usize) -> c_int;
        ops_set(*mut fid, *const c_char, u64, *mut c_void, *mut c_void) -> c_int;
    }

    fi_ops_fabric {
        domain(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, *mut c_void) -> c_int;
        passive_ep(*mut fid_fabric, *mut fi_info, *mut *mut fid_pep, *mut c_void) -> c_int;
        eq_open(*mut fid_fabric, *mut fi_eq_attr, *mut *mut fid_eq, *mut c_void) -> c_int;
        wait_open(*mut fid_fabric, *mut fi_wait_attr, *mut *mut fid_wait) -> c_int;
        trywait(*mut fid_fabric, *mut *mut fid, c_int) -> c_int;
        domain2(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, u64, *mut c_void) -> c_int;
    }
}
