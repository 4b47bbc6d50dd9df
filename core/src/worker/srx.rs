//! A shared receive context, as the program's threads reach it.

use std::sync::{Arc, Mutex};

use weft_sys::*;

use super::domain::Workers;
use super::progress;
use super::state::WorkerLock;
use crate::endpoint::call::Call;
use crate::endpoint::recv::PROBE;
use crate::endpoint::srx::SharedRx;
use crate::error::Result;
use crate::op::message::Filter;
use crate::provider::Provider;
use crate::sync::lock;

pub(crate) struct SrxHandle<P: Provider> {
    pub(super) lock: WorkerLock<P>,
    pub(super) srx: Arc<Mutex<SharedRx<P>>>,
}

impl<P: Provider> SrxHandle<P> {
    pub(crate) fn new(domain: &Workers<P>) -> Self {
        Self {
            lock: domain.new_worker(),
            srx: Mutex::new(SharedRx::new(domain.regions.hmem())).into(),
        }
    }

    pub(crate) fn recv(&self, call: Call<'_>, filter: Filter<'static>) -> Result<()> {
        self.lock.with(|worker| {
            if !filter.tagged || call.flags & PROBE == 0 {
                return lock(&self.srx).recv(worker, call, filter);
            }
            if call.flags & FI_PEEK != 0 {
                progress::poll(worker);
            }
            lock(&self.srx).probe(worker, call, filter)
        })
    }

    pub(crate) fn cancel(&self, context: usize) {
        self.lock.with(|worker| lock(&self.srx).cancel(worker, context));
    }

    pub(crate) fn min_multi_recv(&self) -> usize {
        lock(&self.srx).min_multi_recv
    }

    pub(crate) fn set_min_multi_recv(&self, bytes: usize) {
        lock(&self.srx).min_multi_recv = bytes;
    }
}
