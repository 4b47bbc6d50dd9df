//! An endpoint with everything beneath it.

use weft_sys::*;

use crate::{Av, Cq, Domain, Endpoint, Fabric, Info, Object, Result};

/// An enabled endpoint, with one completion queue for both directions, and their parents.
///
/// The fields are in the order in which they close.
#[derive(Debug)]
#[allow(missing_docs, reason = "the types say it")]
pub struct Stack {
    pub endpoint: Endpoint,
    pub cq: Cq,
    pub av: Av,
    pub domain: Domain,
    pub fabric: Fabric,
    pub info: Info,
}

impl Stack {
    /// Opens the objects that a result of `fi_getinfo` describes.
    pub fn open(info: Info, cq: fi_cq_attr) -> Result<Self> {
        let fabric = Fabric::open(&info)?;
        let domain = Domain::open(&fabric, &info)?;
        let av = fi_av_attr { r#type: info.domain().av_type, ..Default::default() };
        let av = Av::open(&domain, av)?;
        let cq = Cq::open(&domain, cq)?;
        let endpoint = Endpoint::open(&domain, &info)?;
        endpoint.bind(&av, 0)?;
        endpoint.bind(&cq, FI_TRANSMIT | FI_RECV)?;
        endpoint.enable()?;
        Ok(Self { endpoint, cq, av, domain, fabric, info })
    }

    /// Closes every object, and reports the first that refuses.
    pub fn close(self) -> Result {
        self.endpoint.close()?;
        self.cq.close()?;
        self.av.close()?;
        self.domain.close()?;
        Ok(self.fabric.close()?)
    }
}
