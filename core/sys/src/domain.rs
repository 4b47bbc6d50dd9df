//! `fi_domain.h`: domains, address vectors and memory regions.

use core::ffi::{c_char, c_int, c_uint, c_void};

use crate::*;

constants! {
    // Flags of address vectors.
    u64 {
        FI_SYNC_ERR = 1 << 58,
        FI_SYMMETRIC = 1 << 59,
    }
    // Kinds of memory.
    c_uint {
        FI_HMEM_SYSTEM = 0,
        FI_HMEM_CUDA = 1,
        FI_HMEM_ROCR = 2,
    }
}

structs! {
    fid_domain {
        fid: fid,
        ops: *mut fi_ops_domain,
        mr: *mut fi_ops_mr,
    }

    fid_av {
        fid: fid,
        ops: *mut fi_ops_av,
    }

    fi_av_attr {
        r#type: c_uint,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: *const c_char,
        map_addr: *mut c_void,
        flags: u64,
    }

    fid_mr {
        fid: fid,
        mem_desc: *mut c_void,
        key: u64,
    }

    fi_mr_attr {
        mr_iov: *const iovec,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        context: *mut c_void,
        auth_key_size: usize,
        auth_key: *mut u8,
        iface: c_uint,
        device: u64,
        hmem_data[1, 19]: *mut c_void,
        page_size[1, 22]: usize,
        base_mr[2, 0]: *const fid_mr,
        sub_mr_cnt[2, 0]: usize,
    }
}

tables! {
    fi_ops_domain {
        av_open(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, *mut c_void) -> c_int;
        cq_open(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, *mut c_void) -> c_int;
        endpoint(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, *mut c_void) -> c_int;
        scalable_ep(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, *mut c_void) -> c_int;
        cntr_open(*mut fid_domain, *mut fi_cntr_attr, *mut *mut fid_cntr, *mut c_void) -> c_int;
        poll_open(*mut fid_domain, *mut fi_poll_attr, *mut *mut fid_poll) -> c_int;
        stx_ctx(*mut fid_domain, *mut fi_tx_attr, *mut *mut fid_stx, *mut c_void) -> c_int;
        srx_ctx(*mut fid_domain, *mut fi_rx_attr, *mut *mut fid_ep, *mut c_void) -> c_int;
        query_atomic(*mut fid_domain, c_uint, c_uint, *mut fi_atomic_attr, u64) -> c_int;
        query_collective(*mut fid_domain, c_uint, *mut fi_collective_attr, u64) -> c_int;
        endpoint2(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, u64, *mut c_void) -> c_int;
    }

    fi_ops_av {
        insert(*mut fid_av, *const c_void, usize, *mut fi_addr_t, u64, *mut c_void) -> c_int;
        insertsvc(
            *mut fid_av, *const c_char, *const c_char, *mut fi_addr_t, u64, *mut c_void
        ) -> c_int;
        insertsym(
            *mut fid_av, *const c_char, usize, *const c_char, usize, *mut fi_addr_t, u64,
            *mut c_void
        ) -> c_int;
        remove(*mut fid_av, *mut fi_addr_t, usize, u64) -> c_int;
        lookup(*mut fid_av, fi_addr_t, *mut c_void, *mut usize) -> c_int;
        straddr(*mut fid_av, *const c_void, *mut c_char, *mut usize) -> *const c_char;
        av_set(*mut fid_av, *mut fi_av_set_attr, *mut *mut fid_av_set, *mut c_void) -> c_int;
        insert_auth_key[1, 20](*mut fid_av, *const c_void, usize, *mut fi_addr_t, u64) -> c_int;
        lookup_auth_key[1, 20](*mut fid_av, fi_addr_t, *mut c_void, *mut usize) -> c_int;
        set_user_id[1, 20](*mut fid_av, fi_addr_t, fi_addr_t, u64) -> c_int;
    }

    fi_ops_mr {
        reg(
            *mut fid, *const c_void, usize, u64, u64, u64, u64, *mut *mut fid_mr, *mut c_void
        ) -> c_int;
        regv(
            *mut fid, *const iovec, usize, u64, u64, u64, u64, *mut *mut fid_mr, *mut c_void
        ) -> c_int;
        regattr(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr) -> c_int;
    }
}
