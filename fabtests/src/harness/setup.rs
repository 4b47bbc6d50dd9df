//! The hints and the objects with which a node is opened.

use std::ffi::{c_int, c_uint};
use std::net::SocketAddr;

use weft_client::sys::*;
use weft_client::{Av, Counter, Cq, Domain, Endpoint, Error, EventQueue, Fabric};
use weft_client::{Info, Object, Query, Stack};

use super::target::order_for;
use super::{Node, target};

/// How to open a [`Node`].
#[derive(Clone, Copy)]
pub(crate) struct Setup {
    pub(crate) caps: u64,
    pub(crate) ep_type: c_uint,
    pub(crate) order: u64,
    pub(crate) tclass: u32,
    pub(crate) threading: c_uint,
    pub(crate) progress: c_uint,
    pub(crate) mr_mode: c_int,
    /// Whether its buffers are in the memory that `FABTESTS_MEMORY` names.
    pub(crate) memory: bool,
    pub(crate) av_type: c_uint,
    /// The vector's attributes, but for its type.
    pub(crate) av: fi_av_attr,
    /// The events of each of the node's counters.
    pub(crate) counters: &'static [u64],
    /// The default flags of sends and receives.
    pub(crate) op_flags: u64,
    /// Flags for binding the queue, besides both directions.
    pub(crate) bind_flags: u64,
    pub(crate) cq_size: usize,
    pub(crate) wait_obj: c_uint,
    pub(crate) auth_key: Option<&'static [u8]>,
    pub(crate) listen: Option<SocketAddr>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            caps: target().caps,
            ep_type: FI_EP_RDM,
            order: FI_ORDER_SAS,
            tclass: FI_TC_UNSPEC,
            threading: FI_THREAD_DOMAIN,
            progress: FI_PROGRESS_UNSPEC,
            // Only such regions are reached by RDMA.
            mr_mode: if target().link == "verbs" { FI_MR_ALLOCATED } else { 0 },
            memory: !target().memory.is_empty(),
            av_type: FI_AV_TABLE,
            av: fi_av_attr::default(),
            counters: &[],
            op_flags: 0,
            bind_flags: 0,
            cq_size: 0,
            wait_obj: FI_WAIT_NONE,
            auth_key: None,
            listen: None,
        }
    }
}

impl Setup {
    /// The usual capabilities, and these.
    pub(crate) fn with(caps: u64) -> Self {
        Self { caps: target().caps | caps, order: order_for(caps), ..Self::default() }
    }

    /// With a queue that can block.
    pub(crate) fn blocking() -> Self {
        Self { wait_obj: FI_WAIT_UNSPEC, ..Self::default() }
    }

    #[track_caller]
    pub(crate) fn info(self) -> Info {
        let mut hints = target().hints(self.caps | if self.memory { FI_HMEM } else { 0 });
        hints.domain_mut().threading = self.threading;
        hints.ep_mut().r#type = self.ep_type;
        hints.domain_mut().data_progress = self.progress;
        hints.domain_mut().mr_mode =
            self.mr_mode | if hints.caps & FI_HMEM != 0 { FI_MR_HMEM } else { 0 };
        hints.domain_mut().av_type = self.av_type;
        hints.tx_mut().msg_order = self.order;
        hints.rx_mut().msg_order = self.order;
        hints.tx_mut().tclass = self.tclass;
        hints.tx_mut().op_flags = self.op_flags;
        hints.rx_mut().op_flags = self.op_flags & FI_COMPLETION;
        self.auth_key.inspect(|key| hints.set_auth_key(key));
        let Some(address) = self.listen else { return hints.query().get().expect("fi_getinfo") };
        let (node, service) = (address.ip().to_string(), address.port().to_string());
        let (node, service) = (Some(&*node), Some(&*service));
        Query { node, service, flags: FI_SOURCE, ..hints.query() }.get().expect("fi_getinfo")
    }

    pub(crate) fn try_open(self) -> Result<Node, Error> {
        self.try_open_with(self.info())
    }

    /// The same, with a result of [`info`](Self::info).
    pub(crate) fn try_open_with(self, mut info: Info) -> Result<Node, Error> {
        let cq = fi_cq_attr { size: self.cq_size, wait_obj: self.wait_obj, ..Default::default() };
        // A result has only the modes that the provider needs, and a program may add others.
        info.domain_mut().mr_mode |= self.mr_mode;
        let fabric = Fabric::open(&info)?;
        #[allow(unsafe_code)]
        // SAFETY: a case that shares objects between threads sets the level that allows it.
        let domain = unsafe { Domain::open_at_level(&fabric, &info) }?;
        let av = Av::open(&domain, fi_av_attr { r#type: info.domain().av_type, ..self.av })?;
        let (cq, endpoint) = (Cq::open(&domain, cq)?, Endpoint::open(&domain, &info)?);
        let mut node = Node::new(Stack { endpoint, cq, av, domain, fabric, info }, self);

        let wait_obj = self.wait_obj.max(FI_WAIT_UNSPEC);
        if self.ep_type == FI_EP_MSG {
            node.eq = Some(EventQueue::open(&node.fabric, wait_obj, 0)?);
        }
        for &events in self.counters {
            let counter = Counter::open(&node.domain, wait_obj)?;
            node.endpoint.bind(&counter, events)?;
            node.counters.push(counter);
        }
        node.adopt(&node.endpoint)?;
        Ok(node)
    }

    #[track_caller]
    pub(crate) fn open(self) -> Node {
        self.try_open().expect("opening an endpoint")
    }
}
