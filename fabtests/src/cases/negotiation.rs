//! `fi_getinfo`: what is offered, and how a refusal is explained.

#![allow(unsafe_code)]

use weft_client::{Info, Query};

use crate::harness::*;

cases! {
    null_hints_list_the_provider,
    version_zero_lists_the_provider,
    its_own_result_serves_as_hints,
    primary_capabilities_come_only_when_asked,
    absent_attributes_ask_for_nothing,
    older_api_versions_work [Weft],
    unhinted_results_have_every_feature [Weft],
    no_mode_and_no_registration_is_required [Weft],
    threading_and_av_type_are_echoed [Weft],
    the_hints_of_open_mpi_are_met [Weft],
    every_endpoint_type_has_every_kind_of_transfer [Weft],
    each_unsupported_hint_is_named [Weft],
    no_utility_provider_is_layered [Weft],
}

/// The results of `query` that are reliable, unconnected endpoints of the provider.
fn ours(query: Query) -> Vec<Info> {
    let mut all = query.all().expect("fi_getinfo");
    all.retain(|info| info.provider() == target().provider && info.ep().r#type == FI_EP_RDM);
    all
}

fn null_hints_list_the_provider() {
    let infos = ours(Query::default());
    assert!(!infos.is_empty());
    for info in infos {
        assert!(!info.fabric_name().is_empty() && !info.domain_name().is_empty());
        assert!(info.ep().max_msg_size > 0);
    }
}

/// MPICH's first call.
fn version_zero_lists_the_provider() {
    assert!(!ours(Query { version: 0, ..Query::default() }).is_empty());
}

/// MPICH's second call.
fn its_own_result_serves_as_hints() {
    let first = ours(Query::default()).remove(0);
    let second = first.query().get().expect("its whole result as hints");
    assert_eq!(second.domain_name(), first.domain_name());
    assert_eq!(second.caps & first.caps, first.caps);
}

fn primary_capabilities_come_only_when_asked() {
    let primary = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV;
    for asked in [FI_MSG, FI_TAGGED] {
        let info = target().hints(asked).query().get().unwrap();
        assert_eq!(info.caps & primary, asked);
        assert_eq!(info.caps & (FI_SEND | FI_RECV), FI_SEND | FI_RECV);
    }
}

fn absent_attributes_ask_for_nothing() {
    let whole = target().hints(FI_TAGGED);
    let hints = fi_info { caps: whole.caps, fabric_attr: whole.fabric_attr, ..Default::default() };
    // SAFETY: the one pointer in the hints is that of `whole`.
    let results = unsafe { Query::default().all_for(&raw const hints) };
    assert_ne!(results.unwrap()[0].caps & FI_TAGGED, 0);
}

fn older_api_versions_work() {
    for minor in [5, 9, 17] {
        let version = FI_VERSION(1, minor);
        let info = Query { version, ..target().hints(FI_TAGGED).query() }.get().unwrap();
        assert_eq!(info.fabric().api_version, version);
        weft_client::Stack::open(info, fi_cq_attr::default()).unwrap().close().unwrap();
    }
}

/// `FI_SOURCE` has a cost, so the manual lets it wait until it is asked for.
fn unhinted_results_have_every_feature() {
    let features = target().caps & !FI_SOURCE | FI_RMA | FI_ATOMIC;
    for info in ours(Query::default()) {
        assert_eq!(info.caps & features, features);
        assert_eq!((info.tx().inject_size, info.tx().iov_limit), (4096, 4));
        assert_eq!((info.rx().iov_limit, info.domain().cq_data_size), (4, 8));
        assert_eq!(info.ep().mem_tag_format.leading_zeros(), 0);
        assert!(info.ep().max_msg_size > 1 << 32);
        assert_ne!(info.tx().msg_order & info.rx().msg_order & FI_ORDER_SAS, 0);
    }
}

fn no_mode_and_no_registration_is_required() {
    let mut hints = target().hints(target().caps);
    hints.mode = FI_CONTEXT | FI_CONTEXT2 | FI_MSG_PREFIX | FI_RX_CQ_DATA;
    hints.domain_mut().mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    let info = hints.query().get().unwrap();
    assert_eq!((info.mode, info.tx().mode, info.rx().mode), (0, 0, 0));
    // Where a device would pin regions, the modes that allow that are taken up.
    let pinned = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    let has_device = std::path::Path::new("/sys/class/infiniband_verbs/uverbs0").exists();
    assert!([0, if has_device { pinned } else { 0 }].contains(&info.domain().mr_mode));
}

fn threading_and_av_type_are_echoed() {
    for threading in FI_THREAD_SAFE..=FI_THREAD_ENDPOINT {
        for av_type in [FI_AV_UNSPEC, FI_AV_MAP, FI_AV_TABLE] {
            let info = Setup { threading, av_type, ..Setup::default() }.info();
            assert_eq!((info.domain().threading, info.domain().av_type), (threading, av_type));
        }
    }
}

fn the_hints_of_open_mpi_are_met() {
    let mut hints = target().hints(FI_TAGGED | FI_LOCAL_COMM | FI_REMOTE_COMM | FI_DIRECTED_RECV);
    hints.mode = FI_CONTEXT | FI_CONTEXT2;
    (hints.tx_mut().msg_order, hints.rx_mut().msg_order) = (FI_ORDER_SAS, FI_ORDER_SAS);
    (hints.tx_mut().op_flags, hints.rx_mut().op_flags) = (FI_COMPLETION, FI_COMPLETION);
    let domain = hints.domain_mut();
    (domain.threading, domain.av_type) = (FI_THREAD_DOMAIN, FI_AV_MAP);
    (domain.resource_mgmt, domain.cq_data_size) = (FI_RM_ENABLED, 4);
    let info = Query { version: FI_VERSION(1, 5), ..hints.query() }.get().unwrap();
    assert_eq!(info.caps & hints.caps, hints.caps);
    assert_eq!((info.tx().op_flags, info.rx().op_flags), (FI_COMPLETION, FI_COMPLETION));
}

fn every_endpoint_type_has_every_kind_of_transfer() {
    let caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
    for ep_type in [FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM] {
        let info = Setup { caps, ep_type, ..Setup::default() }.info();
        assert_eq!((info.ep().r#type, info.caps & caps), (ep_type, caps));
    }
}

fn each_unsupported_hint_is_named() {
    type Spoil = fn(&mut Info);
    // The field, and where it is fixed, the supported value.
    let spoilers: &[(&[&str], Spoil)] = &[
        (&["caps", "FI_HMEM"], |h| h.caps |= FI_HMEM),
        (&["caps", "FI_RMA_PMEM"], |h| h.caps |= FI_RMA | FI_RMA_PMEM),
        (&["caps", "FI_MULTICAST"], |h| h.caps |= FI_MULTICAST),
        (&["caps", "FI_COLLECTIVE"], |h| h.caps |= FI_COLLECTIVE),
        (&["addr_format", "FI_SOCKADDR"], |h| h.addr_format = 99),
        (&["type", "FI_EP_RDM"], |h| h.ep_mut().r#type = 99),
        (&["protocol"], |h| h.ep_mut().protocol = 1),
        (&["max_msg_size"], |h| h.ep_mut().max_msg_size = usize::MAX),
        (&["tx_ctx_cnt"], |h| h.ep_mut().tx_ctx_cnt = 1 << 40),
        (&["rx_ctx_cnt"], |h| h.ep_mut().rx_ctx_cnt = 1 << 40),
        (&["tx_attr", "inject_size", "4096"], |h| h.tx_mut().inject_size = 4097),
        (&["tx_attr", "iov_limit", "4"], |h| h.tx_mut().iov_limit = 5),
        (&["rx_attr", "iov_limit", "4"], |h| h.rx_mut().iov_limit = 5),
        (&["tx_attr", "caps"], |h| h.tx_mut().caps = FI_HMEM),
        (&["rx_attr", "caps"], |h| h.rx_mut().caps = FI_HMEM),
        (&["tx_attr", "op_flags"], |h| h.tx_mut().op_flags = FI_MULTICAST),
        (&["rx_attr", "op_flags"], |h| h.rx_mut().op_flags = FI_PEEK),
        (&["tx_attr", "comp_order"], |h| h.tx_mut().comp_order = FI_ORDER_STRICT),
        (&["tx_attr", "tclass"], |h| h.tx_mut().tclass = 7),
        // SAFETY: the provider only compares the pointer.
        (&["domain_attr.domain"], |h| unsafe {
            h.edit(|h| h.domain_mut().domain = std::ptr::dangling_mut())
        }),
        (&["cq_data_size", "8"], |h| h.domain_mut().cq_data_size = 9),
        (&["mr_key_size"], |h| h.domain_mut().mr_key_size = 9),
        (&["threading"], |h| h.domain_mut().threading = 99),
        (&["av_type"], |h| h.domain_mut().av_type = 99),
        (&["domain_attr", "name"], |h| h.set_domain_name("nonesuch")),
        (&["fabric_attr", "name"], |h| h.set_fabric_name("nonesuch")),
    ];
    sandbox::set_variable("FI_LOG_LEVEL", "info");
    let unexplained = spoilers.iter().filter(|(words, spoil)| {
        let mut hints = target().hints(FI_TAGGED);
        spoil(&mut hints);
        let (result, log) = Log::of(|| hints.query().get());
        result.err() != Some(Error(FI_ENODATA)) || !log.mentions(words)
    });
    let unexplained: Vec<_> = unexplained.map(|(words, _)| words).collect();
    assert!(unexplained.is_empty(), "not refused, or not named: {unexplained:?}");
}

fn no_utility_provider_is_layered() {
    let all = Query::default().all().unwrap();
    let names: Vec<_> =
        all.iter().map(Info::provider).filter(|name| name.contains("weft")).collect();
    assert!(!names.is_empty() && names.iter().all(|&name| name == "weft"), "{names:?}");
    for layered in ["weft;ofi_rxm", "weft;ofi_rxd"] {
        let all = Info::hints(layered).query().all().unwrap_or_default();
        assert!(all.iter().all(|info| info.provider() != layered), "{layered}");
    }
}
