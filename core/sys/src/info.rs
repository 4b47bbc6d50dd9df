//! `fabric.h`: `fi_info` and its attributes.

use core::ffi::{c_char, c_int, c_uint, c_void};

use crate::*;

constants! {
    // Address formats.
    u32 {
        FI_FORMAT_UNSPEC = 0,
        FI_SOCKADDR = 1,
        FI_SOCKADDR_IN = 2,
        FI_SOCKADDR_IN6 = 3,
        FI_ADDR_STR = 9,
        FI_SOCKADDR_IP[2, 6] = 17,
    }

    c_uint {
        FI_AV_UNSPEC = 0,
        FI_AV_MAP = 1,
        FI_AV_TABLE = 2,
    }

    // `mr_mode`
    c_int {
        FI_MR_UNSPEC = 0,
        FI_MR_BASIC = 1 << 0,
        FI_MR_SCALABLE = 1 << 1,
        FI_MR_LOCAL = 1 << 2,
        FI_MR_VIRT_ADDR = 1 << 4,
        FI_MR_ALLOCATED = 1 << 5,
        FI_MR_PROV_KEY = 1 << 6,
        FI_MR_HMEM = 1 << 10,
    }

    c_uint {
        FI_PROGRESS_UNSPEC = 0,
        FI_PROGRESS_AUTO = 1,
        FI_PROGRESS_MANUAL = 2,
        FI_PROGRESS_CONTROL_UNIFIED[2, 0] = 3,
    }

    c_uint {
        FI_THREAD_UNSPEC = 0,
        FI_THREAD_SAFE = 1,
        FI_THREAD_FID = 2,
        FI_THREAD_DOMAIN = 3,
        FI_THREAD_COMPLETION = 4,
        FI_THREAD_ENDPOINT = 5,
    }

    c_uint {
        FI_RM_UNSPEC = 0,
        FI_RM_DISABLED = 1,
        FI_RM_ENABLED = 2,
    }

    u64 {
        FI_ORDER_NONE = 0,
        FI_ORDER_RAR = 1 << 0,
        FI_ORDER_RAW = 1 << 1,
        FI_ORDER_RAS = 1 << 2,
        FI_ORDER_WAR = 1 << 3,
        FI_ORDER_WAW = 1 << 4,
        FI_ORDER_WAS = 1 << 5,
        FI_ORDER_SAR = 1 << 6,
        FI_ORDER_SAW = 1 << 7,
        FI_ORDER_SAS = 1 << 8,
        FI_ORDER_DATA = 1 << 16,
        FI_ORDER_RMA_RAR = 1 << 32,
        FI_ORDER_RMA_RAW = 1 << 33,
        FI_ORDER_RMA_WAR = 1 << 34,
        FI_ORDER_RMA_WAW = 1 << 35,
        FI_ORDER_ATOMIC_RAR = 1 << 36,
        FI_ORDER_ATOMIC_RAW = 1 << 37,
        FI_ORDER_ATOMIC_WAR = 1 << 38,
        FI_ORDER_ATOMIC_WAW = 1 << 39,
        FI_ORDER_STRICT = 0x1ff,
    }

    c_uint {
        FI_EP_UNSPEC = 0,
        FI_EP_MSG = 1,
        FI_EP_DGRAM = 2,
        FI_EP_RDM = 3,
    }

    u32 {
        FI_PROTO_UNSPEC = 0,
        FI_PROTO_SOCK_TCP = 6,
        FI_PROTO_XNET = 25,
    }

    // `mem_tag_format` values below the last name a layout and are no mask.
    u64 {
        FI_TAG_MPI[2, 0] = 1,
        FI_TAG_CCL[2, 0] = 2,
        FI_TAG_MAX_FORMAT[2, 0] = 1 << 16,
    }

    // Traffic classes.
    u32 {
        FI_TC_UNSPEC = 0,
        FI_TC_DSCP = 0x100,
        FI_TC_BEST_EFFORT = 0x200,
        FI_TC_LOW_LATENCY = 0x201,
        FI_TC_DEDICATED_ACCESS = 0x202,
        FI_TC_BULK_DATA = 0x203,
        FI_TC_SCAVENGER = 0x204,
        FI_TC_NETWORK_CTRL = 0x205,
    }

    c_uint {
        FI_BUS_UNKNOWN = 0,
        FI_BUS_PCI = 1,
    }

    c_uint {
        FI_LINK_UNKNOWN = 0,
        FI_LINK_DOWN = 1,
        FI_LINK_UP = 2,
    }

    // Mode bits.
    u64 {
        FI_CONTEXT2 = 1 << 52,
        FI_RX_CQ_DATA = 1 << 56,
        FI_MSG_PREFIX = 1 << 58,
        FI_CONTEXT = 1 << 59,
    }
}

structs! {
    fi_info {
        next: *mut fi_info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: *mut c_void,
        dest_addr: *mut c_void,
        handle: *mut fid,
        tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr,
        nic: *mut fid_nic,
    }

    fi_tx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        inject_size: usize,
        size: usize,
        iov_limit: usize,
        rma_iov_limit: usize,
        tclass: u32,
    }

    fi_rx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        total_buffered_recv: usize,
        size: usize,
        iov_limit: usize,
    }

    fi_ep_attr {
        r#type: c_uint,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
        mem_tag_format: u64,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        auth_key_size: usize,
        auth_key: *mut u8,
    }

    fi_domain_attr {
        domain: *mut fid_domain,
        name: *mut c_char,
        threading: c_uint,
        control_progress: c_uint,
        data_progress: c_uint,
        resource_mgmt: c_uint,
        av_type: c_uint,
        mr_mode: c_int,
        mr_key_size: usize,
        cq_data_size: usize,
        cq_cnt: usize,
        ep_cnt: usize,
        tx_ctx_cnt: usize,
        rx_ctx_cnt: usize,
        max_ep_tx_ctx: usize,
        max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize,
        max_ep_srx_ctx: usize,
        cntr_cnt: usize,
        mr_iov_limit: usize,
        caps: u64,
        mode: u64,
        auth_key: *mut u8,
        auth_key_size: usize,
        max_err_data: usize,
        mr_cnt: usize,
        tclass: u32,
        max_ep_auth_key[1, 20]: usize,
        max_group_id[2, 0]: u32,
        max_cntr_value[2, 5]: u64,
        max_err_cntr_value[2, 5]: u64,
    }

    fi_fabric_attr {
        fabric: *mut fid_fabric,
        name: *mut c_char,
        prov_name: *mut c_char,
        prov_version: u32,
        api_version: u32,
    }

    fid_nic {
        fid: fid,
        device_attr: *mut fi_device_attr,
        bus_attr: *mut fi_bus_attr,
        link_attr: *mut fi_link_attr,
        prov_attr: *mut c_void,
    }

    fi_device_attr {
        name: *mut c_char,
        device_id: *mut c_char,
        device_version: *mut c_char,
        vendor_id: *mut c_char,
        driver: *mut c_char,
        firmware: *mut c_char,
    }

    fi_bus_attr {
        bus_type: c_uint,
        attr: fi_pci_attr,
    }

    fi_pci_attr {
        domain_id: u16,
        bus_id: u8,
        device_id: u8,
        function_id: u8,
    }

    fi_link_attr {
        address: *mut c_char,
        mtu: usize,
        speed: usize,
        state: c_uint,
        network_type: *mut c_char,
    }
}
