//! `fi_endpoint.h`, `fi_cm.h` and `fi_tagged.h`: endpoints and messages.

use core::ffi::{c_int, c_void};

use crate::*;

constants! {
    // The level, then the names, of options.
    c_int {
        FI_OPT_ENDPOINT = 0,
        FI_OPT_MIN_MULTI_RECV = 0,
        FI_OPT_CM_DATA_SIZE = 1,
        FI_OPT_TX_SIZE = 6,
        FI_OPT_RX_SIZE = 7,
        FI_OPT_FI_HMEM_P2P = 8,
        FI_OPT_CUDA_API_PERMITTED[1, 18] = 10,
        FI_OPT_SHARED_MEMORY_PERMITTED[1, 20] = 11,
        FI_OPT_MAX_MSG_SIZE[2, 0] = 12,
        FI_OPT_MAX_TAGGED_SIZE[2, 0] = 13,
        FI_OPT_MAX_RMA_SIZE[2, 0] = 14,
        FI_OPT_MAX_ATOMIC_SIZE[2, 0] = 15,
        FI_OPT_INJECT_MSG_SIZE[2, 0] = 16,
        FI_OPT_INJECT_TAGGED_SIZE[2, 0] = 17,
        FI_OPT_INJECT_RMA_SIZE[2, 0] = 18,
        FI_OPT_INJECT_ATOMIC_SIZE[2, 0] = 19,
    }
    // The values of `FI_OPT_FI_HMEM_P2P`.
    c_int {
        FI_HMEM_P2P_ENABLED = 0,
        FI_HMEM_P2P_REQUIRED = 1,
        FI_HMEM_P2P_PREFERRED = 2,
        FI_HMEM_P2P_DISABLED = 3,
    }
}

structs! {
    fid_ep {
        fid: fid,
        ops: *mut fi_ops_ep,
        cm: *mut fi_ops_cm,
        msg: *mut fi_ops_msg,
        rma: *mut fi_ops_rma,
        tagged: *mut fi_ops_tagged,
        atomic: *mut fi_ops_atomic,
        collective: *mut fi_ops_collective,
    }

    fid_pep {
        fid: fid,
        ops: *mut fi_ops_ep,
        cm: *mut fi_ops_cm,
    }
    fid_stx {
        fid: fid,
        ops: *mut fi_ops_ep,
    }
    fi_msg {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        context: *mut c_void,
        data: u64,
    }

    fi_msg_tagged {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: fi_addr_t,
        tag: u64,
        ignore: u64,
        context: *mut c_void,
        data: u64,
    }
}

tables! {
    fi_ops_ep {
        cancel(*mut fid, *mut c_void) -> isize;
        getopt(*mut fid, c_int, c_int, *mut c_void, *mut usize) -> c_int;
        setopt(*mut fid, c_int, c_int, *const c_void, usize) -> c_int;
        tx_ctx(*mut fid_ep, c_int, *mut fi_tx_attr, *mut *mut fid_ep, *mut c_void) -> c_int;
        rx_ctx(*mut fid_ep, c_int, *mut fi_rx_attr, *mut *mut fid_ep, *mut c_void) -> c_int;
        rx_size_left(*mut fid_ep) -> isize;
        tx_size_left(*mut fid_ep) -> isize;
    }

    fi_ops_cm {
        setname(*mut fid, *mut c_void, usize) -> c_int;
        getname(*mut fid, *mut c_void, *mut usize) -> c_int;
        getpeer(*mut fid_ep, *mut c_void, *mut usize) -> c_int;
        connect(*mut fid_ep, *const c_void, *const c_void, usize) -> c_int;
        listen(*mut fid_pep) -> c_int;
        accept(*mut fid_ep, *const c_void, usize) -> c_int;
        reject(*mut fid_pep, *mut fid, *const c_void, usize) -> c_int;
        shutdown(*mut fid_ep, u64) -> c_int;
        join(*mut fid_ep, *const c_void, u64, *mut *mut fid_mc, *mut c_void) -> c_int;
    }

    fi_ops_msg {
        recv(*mut fid_ep, *mut c_void, usize, *mut c_void, fi_addr_t, *mut c_void) -> isize;
        recvv(*mut fid_ep, *const iovec, *mut *mut c_void, usize, fi_addr_t, *mut c_void) -> isize;
        recvmsg(*mut fid_ep, *const fi_msg, u64) -> isize;
        send(*mut fid_ep, *const c_void, usize, *mut c_void, fi_addr_t, *mut c_void) -> isize;
        sendv(*mut fid_ep, *const iovec, *mut *mut c_void, usize, fi_addr_t, *mut c_void) -> isize;
        sendmsg(*mut fid_ep, *const fi_msg, u64) -> isize;
        inject(*mut fid_ep, *const c_void, usize, fi_addr_t) -> isize;
        senddata(
            *mut fid_ep, *const c_void, usize, *mut c_void, u64, fi_addr_t, *mut c_void
        ) -> isize;
        injectdata(*mut fid_ep, *const c_void, usize, u64, fi_addr_t) -> isize;
    }

    fi_ops_tagged {
        recv(
            *mut fid_ep, *mut c_void, usize, *mut c_void, fi_addr_t, u64, u64, *mut c_void
        ) -> isize;
        recvv(
            *mut fid_ep, *const iovec, *mut *mut c_void, usize, fi_addr_t, u64, u64, *mut c_void
        ) -> isize;
        recvmsg(*mut fid_ep, *const fi_msg_tagged, u64) -> isize;
        send(*mut fid_ep, *const c_void, usize, *mut c_void, fi_addr_t, u64, *mut c_void) -> isize;
        sendv(
            *mut fid_ep, *const iovec, *mut *mut c_void, usize, fi_addr_t, u64, *mut c_void
        ) -> isize;
        sendmsg(*mut fid_ep, *const fi_msg_tagged, u64) -> isize;
        inject(*mut fid_ep, *const c_void, usize, fi_addr_t, u64) -> isize;
        senddata(
            *mut fid_ep, *const c_void, usize, *mut c_void, u64, fi_addr_t, u64, *mut c_void
        ) -> isize;
        injectdata(*mut fid_ep, *const c_void, usize, u64, fi_addr_t, u64) -> isize;
    }
}
