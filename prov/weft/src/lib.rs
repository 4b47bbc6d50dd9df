//! The weft provider: libfabric's objects, mapped onto the transport's contexts.

mod cm;
mod control;
mod convert;
mod directory;
mod domain;
mod endpoint;
mod errno;
mod event;
mod hmem;
mod lease;
mod mpi;
mod settings;

use weft_core::{
    Capabilities, Caps, Driver, EndpointType, Interface, Level, Param, Params, Provider, Result,
};

use crate::settings::Settings;

#[global_allocator]
static ALLOCATOR: weft_core::Allocator = weft_core::Allocator;

struct Weft;

impl Provider for Weft {
    const NAME: &str = "weft";
    const VERSION: (u16, u16) = (0, 1);
    const PARAMS: &[Param] = settings::PARAMS;
    const INDEPENDENT_ENDPOINTS: bool = true;
    const CAPABILITIES: Capabilities = Capabilities {
        endpoint_type: EndpointType::Rdm,
        other_types: &[EndpointType::Dgram, EndpointType::Msg],
        max_contexts: 256,
        cm_data_size: weft_transport::cm::MAX_DATA,
        caps: Caps::MSG
            .union(Caps::TAGGED)
            .union(Caps::RMA)
            .union(Caps::ATOMIC)
            .union(Caps::FENCE)
            .union(Caps::DIRECTED_RECV)
            .union(Caps::MULTI_RECV)
            .union(Caps::SOURCE)
            .union(Caps::HMEM)
            .union(Caps::LOCAL_COMM)
            .union(Caps::REMOTE_COMM),
        protocol: 1 << 31 | 0x3ef,
        ordered: true,
        level: Level::Match,
        max_msg_size: isize::MAX as usize,
        // A longer message waits for its receive, which a datagram must not.
        max_dgram_size: weft_transport::MAX_EAGER,
        inject_size: weft_transport::MAX_INJECT,
        max_atomic_size: weft_transport::MAX_ATOMIC,
        iov_limit: weft_core::MAX_IOV,
        queue_size: 1 << 16,
        cq_data_size: 8,
        auth_key_size: 256,
        string_addresses: true,
        ..Capabilities::MINIMAL
    };

    type Domain = domain::Domain;

    fn interfaces(params: &Params) -> Result<Vec<Interface>> {
        Settings::read(params)?;
        settings::interfaces(params)
    }

    fn drivers(params: &Params) -> Vec<&'static dyn Driver> {
        hmem::drivers(params)
    }

    fn pins_regions(params: &Params) -> bool {
        Settings::read(params).is_ok_and(|settings| settings.config.may_use_rdma())
    }
}

weft_core::export_provider!(Weft);
