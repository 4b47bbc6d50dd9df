//! A domain, opened with the hints that MPI libraries give.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use weft_client::sys::*;
use weft_client::{Av, Error, Fabric, Info};

use crate::protocol::Setup;
use crate::provider::Missing;

/// The fields are in the order in which they close.
pub(super) struct Domain {
    pub(super) av: Av,
    pub(super) raw: weft_client::Domain,
    pub(super) fabric: Fabric,
    pub(super) info: Info,
    pub(super) setup: Setup,
}

impl Domain {
    pub(super) fn open(provider: &str, setup: Setup) -> Result<Arc<Self>> {
        let info = negotiate(provider, setup)?;
        let fabric = Fabric::open(&info).context("fi_fabric")?;
        #[allow(unsafe_code, reason = "MPI libraries run at a lower level than FI_THREAD_SAFE")]
        // SAFETY: a benchmark that shares a domain between threads sets the level that allows it.
        let raw =
            unsafe { weft_client::Domain::open_at_level(&fabric, &info) }.context("fi_domain")?;
        let av = fi_av_attr { r#type: info.domain().av_type, ..Default::default() };
        let av = Av::open(&raw, av).context("fi_av_open")?;
        Ok(Arc::new(Self { av, raw, fabric, info, setup }))
    }
}

/// MPI libraries direct each receive at its sender, and so do we if the provider can.
fn negotiate(provider: &str, setup: Setup) -> Result<Info> {
    let mut hints = Info::hints(provider);
    hints.ep_mut().r#type = FI_EP_RDM;
    hints.tx_mut().msg_order = FI_ORDER_SAS;
    hints.rx_mut().msg_order = FI_ORDER_SAS;
    hints.domain_mut().threading = setup.threading;
    if setup.caps & FI_HMEM != 0 {
        hints.domain_mut().mr_mode = FI_MR_HMEM;
    }
    for directed in [FI_DIRECTED_RECV, 0] {
        hints.caps = FI_TAGGED | directed | setup.caps;
        match hints.query().get() {
            Err(Error(FI_ENODATA)) => {}
            result => return result.context("fi_getinfo"),
        }
    }
    bail!(Missing(format!("libfabric has no {provider} for this; FI_LOG_LEVEL=info tells why")))
}
