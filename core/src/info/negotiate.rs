//! Meets a program's hints from a provider's capabilities, or names the first that cannot be met.

use std::fmt;

use weft_sys::*;

use super::capabilities::Capabilities;
use super::service::dscp;
use crate::error::{Result, ensure, error};
use crate::op::buffers::MAX_IOV;

const MESSAGES: u64 = FI_MSG | FI_TAGGED;
pub(crate) const MEMORY: u64 = FI_RMA | FI_ATOMIC;
const DIRECTIONS: u64 = FI_SEND | FI_RECV;
const ACCESSES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const PRIMARY: u64 = MESSAGES | MEMORY | FI_DIRECTED_RECV | FI_NAMED_RX_CTX | FI_AV_USER_ID;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const DOMAIN_ONLY: u64 = REACH | FI_SHARED_AV | FI_AV_USER_ID;
const TX_ONLY: u64 = FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_NAMED_RX_CTX;
const RX_ONLY: u64 = FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_DIRECTED_RECV
    | FI_MULTI_RECV
    | FI_RMA_EVENT
    | SOURCES;
const SOURCES: u64 = FI_SOURCE | FI_SOURCE_ERR;
/// What means nothing without an address vector.
const ADDRESSED: u64 = SOURCES | FI_DIRECTED_RECV | FI_NAMED_RX_CTX | FI_SHARED_AV | FI_AV_USER_ID;

/// Every order between messages, reads and writes, and those of RMA and atomics apart.
const ALL_ORDERS: u64 = FI_ORDER_STRICT | (FI_ORDER_RMA_RAR * 0xff);

/// Queues, endpoints and regions are bounded only by memory and descriptors, but a count is needed.
const MANY: usize = 1 << 20;

/// The contexts that a domain recommends. Programs divide them among a host's ranks, and open them all.
const CONTEXTS: usize = 1024;

/// The room for an error's cause, with its NUL.
pub(crate) const MAX_ERR_DATA: usize = 256;

/// The numbers of an `fi_info`. In hints, 0 asks for nothing. No pointer in it is used.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attrs {
    pub(crate) caps: u64,
    pub(crate) tx: fi_tx_attr,
    pub(crate) rx: fi_rx_attr,
    pub(crate) ep: fi_ep_attr,
    pub(crate) domain: fi_domain_attr,
}

/// What a provider gives a program of API `version` that asks for `hints`.
pub(crate) fn negotiate(provider: &Capabilities, hints: &Attrs, version: u32) -> Result<Attrs> {
    let wanted = hints.ep.r#type;
    let Some(kind) = provider.types().find(|&kind| wanted == FI_EP_UNSPEC || kind == wanted) else {
        let offered = provider.types().map(type_name).collect::<Vec<_>>().join(", ");
        return Err(error!(
            NODATA,
            "ep_attr.type is {} ({wanted}); supported: {offered}",
            type_name(wanted)
        ));
    };
    let all = offer(provider, kind);
    check(provider, &all, hints)?;

    let mut given = all;
    given.caps = grant(all.caps, hints.caps) | hints.tx.caps | hints.rx.caps;
    given.tx.caps = narrow(given.caps, hints.tx.caps & !RX_ONLY) & !RX_ONLY & !DOMAIN_ONLY;
    given.rx.caps = narrow(given.caps, hints.rx.caps & !TX_ONLY) & !TX_ONLY & !DOMAIN_ONLY;
    (given.ep.auth_key_size, given.domain.auth_key_size) =
        (hints.ep.auth_key_size, hints.domain.auth_key_size);
    given.tx.op_flags = hints.tx.op_flags;
    given.rx.op_flags = hints.rx.op_flags;
    given.rx.total_buffered_recv = hints.rx.total_buffered_recv;
    given.domain.av_type = hints.domain.av_type;
    given.domain.mr_mode = mr_mode(hints.domain.mr_mode, version);
    if given.caps & FI_HMEM != 0 {
        let accepted = hints.domain.mr_mode & FI_MR_HMEM != 0;
        ensure!(accepted, NODATA, "domain_attr.mr_mode lacks FI_MR_HMEM, which FI_HMEM needs");
        // MPICH registers all its device buffers for remote access under one key, unless we choose.
        given.domain.mr_mode |= hints.domain.mr_mode & (FI_MR_HMEM | FI_MR_PROV_KEY);
    }

    /// Takes the hint where there is one, since every value of these can be served.
    macro_rules! echo {
        ($($attr:ident.$field:ident),*) => {$(
            if hints.$attr.$field != 0 {
                given.$attr.$field = hints.$attr.$field;
            }
        )*};
    }
    echo!(domain.threading, domain.control_progress, domain.resource_mgmt, ep.mem_tag_format);
    echo!(domain.data_progress, ep.tx_ctx_cnt, ep.rx_ctx_cnt, tx.tclass, domain.tclass);

    /// Takes the hint where it is above the default.
    macro_rules! raise {
        ($($attr:ident.$field:ident),*) => {$(
            given.$attr.$field = given.$attr.$field.max(hints.$attr.$field);
        )*};
    }
    (given.domain.tx_ctx_cnt, given.domain.rx_ctx_cnt) = (CONTEXTS, CONTEXTS);
    raise!(domain.tx_ctx_cnt, domain.rx_ctx_cnt, domain.max_err_data);
    raise!(ep.max_order_raw_size, ep.max_order_war_size, ep.max_order_waw_size);
    Ok(given)
}

/// The same for the `fi_info` that an object is opened with. A program may have narrowed its `caps`
/// and left those of the two sides as they were, so here the sides can add nothing.
pub(crate) fn settle(provider: &Capabilities, info: &Attrs, version: u32) -> Result<Attrs> {
    let (mut info, all) = (*info, provider.all_caps());
    if info.caps != 0 {
        let dropped = all & !grant(all, info.caps);
        info.tx.caps &= !dropped;
        info.rx.caps &= !dropped;
    }
    negotiate(provider, &info, version)
}

/// All that a provider has, and its defaults.
fn offer(provider: &Capabilities, kind: u32) -> Attrs {
    let &Capabilities { queue_size: size, iov_limit, inject_size, auth_key_size, .. } = provider;
    let (caps, contexts) = match kind {
        FI_EP_MSG => (provider.all_caps() & !ADDRESSED, 1),
        _ => (provider.all_caps(), provider.max_contexts),
    };
    let longest = if kind == FI_EP_DGRAM { provider.max_dgram_size } else { usize::MAX };
    let max_msg_size = provider.max_msg_size.min(longest);
    let rma_iov_limit = if caps & MEMORY != 0 { MAX_IOV } else { 0 };
    let (msg_order, ordered_size) = match provider.ordered {
        true if caps & MEMORY != 0 => (ALL_ORDERS, max_msg_size),
        true => (FI_ORDER_SAS, 0),
        false => (FI_ORDER_NONE, 0),
    };
    Attrs {
        caps,
        tx: fi_tx_attr {
            msg_order,
            inject_size,
            size,
            iov_limit,
            rma_iov_limit,
            ..Default::default()
        },
        rx: fi_rx_attr { msg_order, size, iov_limit, ..Default::default() },
        ep: fi_ep_attr {
            r#type: kind,
            protocol: provider.protocol,
            protocol_version: provider.protocol_version,
            max_msg_size,
            max_order_raw_size: ordered_size,
            max_order_war_size: ordered_size,
            max_order_waw_size: ordered_size,
            // 64 fields of one bit, so any mask may be used.
            mem_tag_format: if caps & FI_TAGGED != 0 { 0xaaaa_aaaa_aaaa_aaaa } else { 0 },
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            auth_key_size,
            ..Default::default()
        },
        domain: fi_domain_attr {
            threading: FI_THREAD_SAFE,
            control_progress: FI_PROGRESS_AUTO,
            data_progress: FI_PROGRESS_MANUAL,
            resource_mgmt: FI_RM_ENABLED,
            mr_key_size: size_of::<u64>(),
            cq_data_size: provider.cq_data_size,
            cq_cnt: MANY,
            cntr_cnt: MANY,
            ep_cnt: MANY,
            tx_ctx_cnt: MANY,
            rx_ctx_cnt: MANY,
            max_ep_tx_ctx: contexts,
            max_ep_rx_ctx: contexts,
            max_ep_stx_ctx: MANY,
            // A shared receive context works by claiming messages.
            max_ep_srx_ctx: if caps & FI_TAGGED != 0 { MANY } else { 0 },
            mr_iov_limit: iov_limit,
            caps: caps & DOMAIN_ONLY,
            auth_key_size,
            max_err_data: MAX_ERR_DATA,
            mr_cnt: MANY,
            max_cntr_value: u64::MAX,
            max_err_cntr_value: u64::MAX,
            ..Default::default()
        },
    }
}

fn check(provider: &Capabilities, all: &Attrs, hints: &Attrs) -> Result<()> {
    let (wanted, offered) = (hints.ep.protocol, all.ep.protocol);
    let same = wanted == FI_PROTO_UNSPEC || wanted == offered;
    ensure!(same, NODATA, "ep_attr.protocol is {wanted:#x}; supported: {offered:#x}");

    for (field, wanted, offered, names) in [
        ("caps", hints.caps, all.caps, FLAGS),
        ("tx_attr.caps", hints.tx.caps, all.caps, FLAGS),
        ("rx_attr.caps", hints.rx.caps, all.caps, FLAGS),
        ("domain_attr.caps", hints.domain.caps, all.caps, FLAGS),
        ("tx_attr.op_flags", hints.tx.op_flags, provider.tx_op_flags(), FLAGS),
        ("rx_attr.op_flags", hints.rx.op_flags, provider.rx_op_flags(), FLAGS),
        ("tx_attr.msg_order", hints.tx.msg_order, all.tx.msg_order, ORDERS),
        ("rx_attr.msg_order", hints.rx.msg_order, all.rx.msg_order, ORDERS),
        ("tx_attr.comp_order", hints.tx.comp_order, all.tx.comp_order, ORDERS),
        ("rx_attr.comp_order", hints.rx.comp_order, all.rx.comp_order, ORDERS),
    ] {
        let (missing, offered) = (Bits(wanted & !offered, names), Bits(offered, names));
        ensure!(missing.0 == 0, NODATA, "{field} asks for {missing}; supported: {offered}");
    }

    macro_rules! at_most {
        ($($attr:ident: $($field:ident),*;)*) => {$($(
            let field = concat!(stringify!($attr), "_attr.", stringify!($field));
            at_most(field, hints.$attr.$field as u64, all.$attr.$field as u64)?;
        )*)*};
    }
    at_most! {
        tx: inject_size, size, iov_limit, rma_iov_limit;
        rx: size, iov_limit;
        ep: protocol_version, max_msg_size, auth_key_size;
        domain: mr_key_size, cq_data_size, cq_cnt, ep_cnt, tx_ctx_cnt, rx_ctx_cnt, max_ep_tx_ctx,
            max_ep_rx_ctx, max_ep_stx_ctx, max_ep_srx_ctx, cntr_cnt, mr_iov_limit, auth_key_size,
            mr_cnt, max_ep_auth_key, max_group_id;
    }
    // A provider that orders its longest transfer orders any size.
    if all.ep.max_order_raw_size == 0 {
        at_most!(ep: max_order_raw_size, max_order_war_size, max_order_waw_size;);
    }
    for (field, class) in [("tx_attr", hints.tx.tclass), ("domain_attr", hints.domain.tclass)] {
        let known = dscp(class).is_some();
        ensure!(known, NODATA, "{field}.tclass is {class:#x}; supported: a label or a DSCP");
    }
    for (field, wanted, shared) in [
        ("ep_attr.tx_ctx_cnt", hints.ep.tx_ctx_cnt, all.domain.max_ep_stx_ctx),
        ("ep_attr.rx_ctx_cnt", hints.ep.rx_ctx_cnt, all.domain.max_ep_srx_ctx),
    ] {
        if wanted != FI_SHARED_CONTEXT || shared == 0 {
            at_most(field, wanted as u64, all.domain.max_ep_tx_ctx as u64)?;
        }
    }
    let domain = &hints.domain;
    for (field, wanted, last) in [
        ("domain_attr.threading", domain.threading, FI_THREAD_ENDPOINT),
        ("domain_attr.control_progress", domain.control_progress, FI_PROGRESS_CONTROL_UNIFIED),
        ("domain_attr.data_progress", domain.data_progress, FI_PROGRESS_CONTROL_UNIFIED),
        ("domain_attr.resource_mgmt", domain.resource_mgmt, FI_RM_ENABLED),
        ("domain_attr.av_type", domain.av_type, FI_AV_TABLE),
    ] {
        at_most(field, wanted.into(), last.into())?;
    }
    Ok(())
}

fn at_most(field: &str, wanted: u64, limit: u64) -> Result<()> {
    ensure!(wanted <= limit, NODATA, "{field} is {wanted}; supported: at most {limit}");
    Ok(())
}

fn type_name(kind: u32) -> &'static str {
    match kind {
        FI_EP_MSG => "FI_EP_MSG",
        FI_EP_DGRAM => "FI_EP_DGRAM",
        FI_EP_RDM => "FI_EP_RDM",
        _ => "unknown",
    }
}

/// The capabilities to turn on: the primary ones that were asked for, and the secondary ones that are
/// free. `FI_SOURCE` is not, and MPICH asks for whatever it is shown.
fn grant(all: u64, wanted: u64) -> u64 {
    if wanted == 0 {
        return all & !SOURCES & !FI_AV_USER_ID & !FI_HMEM;
    }
    let unless_named = |group: u64| if wanted & group == 0 { all & group } else { 0 };
    let mut caps = wanted | unless_named(PRIMARY) & (MESSAGES | MEMORY) | all & REACH;
    for (kinds, directions) in [(MESSAGES, DIRECTIONS), (MEMORY, ACCESSES)] {
        caps |= if caps & kinds != 0 { unless_named(directions) } else { 0 };
    }
    if caps & FI_RECV != 0 && caps & FI_MSG != 0 { caps | all & FI_MULTI_RECV } else { caps }
}

/// What is left of an endpoint's `caps` for a side that asks for `wanted`. Of the kinds of transfer,
/// and of each kind's directions, it has those that it names, or all if it names none.
fn narrow(caps: u64, wanted: u64) -> u64 {
    let named = |group: u64| if wanted & group == 0 { group } else { wanted & group };
    let mut kept = wanted | named(MESSAGES | MEMORY) | !(MESSAGES | MEMORY | DIRECTIONS | ACCESSES);
    for (kinds, directions) in [(MESSAGES, DIRECTIONS), (MEMORY, ACCESSES)] {
        kept |= if kept & kinds != 0 { named(directions) } else { 0 };
    }
    caps & kept
}

/// Host memory needs no mode bit, but the two modes from before API 1.5 are choices, and must be echoed.
fn mr_mode(wanted: i32, version: u32) -> i32 {
    match wanted & !FI_MR_LOCAL {
        legacy @ (FI_MR_BASIC | FI_MR_SCALABLE) => legacy,
        _ if (FI_VERSION(1, 0)..FI_VERSION(1, 5)).contains(&version) => FI_MR_SCALABLE,
        _ => 0,
    }
}

/// Bits, shown by their names.
#[derive(Clone, Copy)]
struct Bits(u64, &'static [(u64, &'static str)]);

macro_rules! names {
    ($($bit:ident)*) => { &[$(($bit, stringify!($bit))),*] };
}

const FLAGS: &[(u64, &str)] = names! {
    FI_MSG FI_RMA FI_TAGGED FI_ATOMIC FI_MULTICAST FI_COLLECTIVE FI_READ FI_WRITE FI_RECV FI_SEND
    FI_REMOTE_READ FI_REMOTE_WRITE FI_MULTI_RECV FI_REMOTE_CQ_DATA FI_TRIGGER FI_FENCE FI_COMPLETION
    FI_INJECT FI_INJECT_COMPLETE FI_TRANSMIT_COMPLETE FI_DELIVERY_COMPLETE FI_COMMIT_COMPLETE
    FI_MATCH_COMPLETE FI_AV_USER_ID FI_PEER FI_HMEM FI_RMA_PMEM FI_SOURCE_ERR FI_LOCAL_COMM
    FI_REMOTE_COMM FI_SHARED_AV FI_RMA_EVENT FI_SOURCE FI_NAMED_RX_CTX FI_DIRECTED_RECV
};

const ORDERS: &[(u64, &str)] = names! {
    FI_ORDER_RAR FI_ORDER_RAW FI_ORDER_RAS FI_ORDER_WAR FI_ORDER_WAW FI_ORDER_WAS FI_ORDER_SAR
    FI_ORDER_SAW FI_ORDER_SAS FI_ORDER_DATA FI_ORDER_RMA_RAR FI_ORDER_RMA_RAW FI_ORDER_RMA_WAR
    FI_ORDER_RMA_WAW FI_ORDER_ATOMIC_RAR FI_ORDER_ATOMIC_RAW FI_ORDER_ATOMIC_WAR FI_ORDER_ATOMIC_WAW
};

impl fmt::Display for Bits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |bit: u64| match self.1.iter().find(|&&(named, _)| named == bit) {
            Some(&(_, name)) => name.to_owned(),
            None => format!("{bit:#x}"),
        };
        let names: Vec<_> =
            (0..64).map(|n| 1 << n).filter(|bit| self.0 & bit != 0).map(name).collect();
        f.write_str(&if names.is_empty() { "none".to_owned() } else { names.join(" | ") })
    }
}

#[cfg(test)]
mod tests;
