use super::*;
use crate::{Caps, EndpointType, Errno, Level};

const PROVIDER: Capabilities = Capabilities {
    endpoint_type: EndpointType::Rdm,
    caps: Caps::all().difference(Caps::HMEM),
    ordered: true,
    level: Level::Delivery,
    inject_size: 64,
    cq_data_size: 8,
    ..Capabilities::MINIMAL
};

fn ask(hint: impl FnOnce(&mut Attrs)) -> Result<Attrs> {
    let mut hints = Attrs::default();
    hint(&mut hints);
    negotiate(&PROVIDER, &hints, FI_VERSION(1, 17))
}

fn refusal(hint: impl FnOnce(&mut Attrs)) -> String {
    let error = ask(hint).unwrap_err();
    assert_eq!(error.errno(), Errno::NODATA);
    error.to_string()
}

#[test]
fn no_hints_give_all_that_is_free() {
    let given = ask(|_| {}).unwrap();
    assert_eq!(PROVIDER.all_caps() & !given.caps & !FI_AV_USER_ID, SOURCES);
    assert_eq!(
        given.tx.caps,
        MESSAGES | MEMORY | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_TRIGGER
    );
    assert_eq!((given.domain.threading, given.domain.av_type), (FI_THREAD_SAFE, FI_AV_UNSPEC));
    assert_eq!(given.ep.mem_tag_format.leading_zeros(), 0);
}

#[test]
fn an_answer_is_accepted_as_hints_and_given_again() {
    for caps in [0, FI_TAGGED, FI_MSG | FI_SEND, FI_MSG | FI_RECV | FI_SOURCE] {
        let first = ask(|hints| hints.caps = caps).unwrap();
        let second = ask(|hints| *hints = first).unwrap();
        assert_eq!(format!("{first:?}"), format!("{second:?}"));
    }
}

#[test]
fn primary_capabilities_are_given_only_on_request() {
    let caps = |caps| ask(|hints| hints.caps = caps).unwrap().caps & !REACH;
    assert_eq!(caps(FI_TAGGED), FI_TAGGED | DIRECTIONS);
    assert_eq!(caps(FI_MSG | FI_SEND), FI_MSG | FI_SEND);
    assert_eq!(caps(FI_RMA), FI_RMA | ACCESSES);
    assert_eq!(caps(FI_DIRECTED_RECV), FI_DIRECTED_RECV);
    assert_eq!(caps(FI_TAGGED | FI_ATOMIC | FI_READ), FI_TAGGED | DIRECTIONS | FI_ATOMIC | FI_READ);
    assert_eq!(
        caps(FI_SOURCE),
        MESSAGES | DIRECTIONS | MEMORY | ACCESSES | FI_SOURCE | FI_MULTI_RECV
    );
}

#[test]
fn a_side_has_what_it_names_of_the_endpoint() {
    let rx = |side| {
        let given = ask(|hints| (hints.caps, hints.rx.caps) = (FI_MSG | FI_RMA, side)).unwrap();
        given.rx.caps & !FI_MULTI_RECV
    };
    assert_eq!(rx(FI_MSG), FI_MSG | FI_RECV);
    assert_eq!(rx(FI_RMA), FI_RMA | FI_REMOTE_READ | FI_REMOTE_WRITE);
    assert_eq!(rx(FI_REMOTE_READ), FI_MSG | FI_RECV | FI_RMA | FI_REMOTE_READ);
}

#[test]
fn choices_are_echoed() {
    for threading in FI_THREAD_SAFE..=FI_THREAD_ENDPOINT {
        let given = ask(|hints| {
            hints.domain.threading = threading;
            hints.domain.av_type = FI_AV_MAP;
            hints.ep.mem_tag_format = 0x00ff_00ff_0000_ffff;
            hints.tx.op_flags = FI_DELIVERY_COMPLETE;
        });
        let Attrs { domain, ep, tx, .. } = given.unwrap();
        assert_eq!((domain.threading, domain.av_type), (threading, FI_AV_MAP));
        assert_eq!((ep.mem_tag_format, tx.op_flags), (0x00ff_00ff_0000_ffff, FI_DELIVERY_COMPLETE));
    }
}

#[test]
fn no_registration_mode_is_needed() {
    assert_eq!(mr_mode(FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY, FI_VERSION(1, 17)), 0);
    assert_eq!(mr_mode(0, 0), 0);
    assert_eq!(mr_mode(0, FI_VERSION(1, 4)), FI_MR_SCALABLE);
    assert_eq!(mr_mode(FI_MR_BASIC, FI_VERSION(1, 17)), FI_MR_BASIC);
}

#[test]
fn a_refusal_names_the_field_and_what_is_supported() {
    let caps = refusal(|hints| hints.caps = FI_MSG | FI_HMEM | 1 << 40);
    assert!(
        caps.starts_with("caps asks for 0x10000000000 | FI_HMEM; supported: FI_MSG |"),
        "{caps}"
    );
    assert_eq!(
        refusal(|hints| hints.ep.r#type = FI_EP_MSG),
        "ep_attr.type is FI_EP_MSG (1); supported: FI_EP_RDM"
    );
    assert_eq!(
        refusal(|hints| hints.tx.inject_size = 65),
        "tx_attr.inject_size is 65; supported: at most 64"
    );
    assert_eq!(
        refusal(|hints| hints.rx.comp_order = FI_ORDER_DATA),
        "rx_attr.comp_order asks for FI_ORDER_DATA; supported: none"
    );
    assert!(refusal(|hints| hints.tx.op_flags = FI_MATCH_COMPLETE).contains("FI_MATCH_COMPLETE;"));
    assert!(refusal(|hints| hints.ep.rx_ctx_cnt = 2).contains("rx_ctx_cnt"));
}

#[test]
fn a_connected_endpoint_has_nothing_that_needs_addresses() {
    let provider = Capabilities { other_types: &[EndpointType::Msg], max_contexts: 4, ..PROVIDER };
    let given = |kind| {
        let hints =
            Attrs { ep: fi_ep_attr { r#type: kind, ..Default::default() }, ..Attrs::default() };
        let Attrs { caps, domain, ep, .. } = negotiate(&provider, &hints, 0).unwrap();
        (ep.r#type, caps & ADDRESSED != 0, domain.max_ep_rx_ctx)
    };
    assert_eq!([FI_EP_UNSPEC, FI_EP_MSG].map(given), [(FI_EP_RDM, true, 4), (FI_EP_MSG, false, 1)]);
}
