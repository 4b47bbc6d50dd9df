//! Device memory: which drivers are offered, and the framework's allocations in the transport's terms.

use std::ops::Range;

use weft_core::{Driver, Params};
use weft_transport as transport;

use crate::settings::Settings;

/// Open MPI asks for `FI_HMEM` in every job, so a host without the driver is no error.
pub(crate) fn drivers(params: &Params) -> Vec<&'static dyn Driver> {
    if !Settings::read(params).is_ok_and(|settings| settings.hmem) {
        return Vec::new();
    }
    let missing = |cause: &_| tracing::warn!("FI_HMEM is not offered: {cause}");
    weft_cuda::driver().inspect_err(missing).into_iter().collect()
}

/// The transport's error has no room for the driver's words, so those go to the log.
#[cold]
pub(crate) fn failed(cause: weft_core::Error) -> transport::Error {
    tracing::error!("cannot read device memory: {cause}");
    transport::Error::Device
}

pub(crate) struct Allocation(pub(crate) weft_core::Allocation);

impl transport::Allocation for Allocation {
    fn range(&self) -> Range<u64> {
        let range = &self.0.extent().range;
        range.start as u64..range.end as u64
    }

    fn id(&self) -> u64 {
        self.0.extent().id
    }

    fn export(&mut self) -> Option<Vec<u8>> {
        self.0.export()
    }

    fn is_live(&self) -> bool {
        self.0.is_live()
    }
}
