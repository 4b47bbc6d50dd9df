//! Stands in for the verbs link in a build without it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFd;
use rustix::io::Errno;
use tracing::{error, info};

use super::handshake::VerbsMode;
use super::poller::Poller;
use super::tcp::{TcpChannel, TcpLink};
use crate::table::Key;
use crate::{Address, Config, Counters, Disconnect, Error, Registration};

const CAUSE: &str = "this library was built without it";

pub(super) type VerbsChannel = TcpChannel;

pub(super) fn has_devices() -> bool {
    false
}

/// It has no values, so its methods are never called.
pub(super) enum VerbsLink {}

impl VerbsLink {
    pub(super) fn open(
        wanted: VerbsMode,
        _: &Config,
        _: &Arc<Poller>,
    ) -> Result<Option<Self>, Error> {
        if wanted == VerbsMode::Required {
            error!("cannot use verbs: {CAUSE}");
            return Err(Errno::NODEV.into());
        }
        info!("not using verbs: {CAUSE}");
        Ok(None)
    }

    pub(super) fn adopt(
        &mut self,
        _: Box<TcpChannel>,
        _: (Address, bool),
        _: Key,
        _: &TcpLink,
    ) -> Box<VerbsChannel> {
        match *self {}
    }

    pub(super) fn forget_region(&mut self, _: Registration) {}

    pub(super) fn defer(&mut self, _: Address, _: Key) -> Option<Box<VerbsChannel>> {
        match *self {}
    }

    pub(super) fn on_readable(&mut self) {}

    pub(super) fn tick(&mut self, _: &mut Vec<Key>, _: &mut TcpLink) {}

    pub(super) fn arm(&self) -> Option<Duration> {
        match *self {}
    }

    pub(super) fn detach(&mut self, _: VerbsChannel, _: &mut TcpLink) -> bool {
        match *self {}
    }

    pub(super) fn detach_all(
        &mut self,
        _: Vec<VerbsChannel>,
        _: (Disconnect, Instant),
        _: &mut TcpLink,
    ) {
    }

    pub(super) fn needs_port(&self) -> bool {
        match *self {}
    }

    pub(super) fn close(&mut self, _: &mut TcpLink) {}

    pub(super) fn counters(&self) -> Option<Counters> {
        match *self {}
    }

    pub(super) fn holds_user_buffers(&self) -> bool {
        match *self {}
    }

    pub(super) fn reap(&mut self, _: &mut TcpLink) {}

    pub(super) fn deadline(&self) -> Option<Instant> {
        match *self {}
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        std::iter::empty()
    }
}
