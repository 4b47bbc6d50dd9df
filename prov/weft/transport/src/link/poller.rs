//! The one descriptor behind which all links' descriptors stand.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io;

use crate::LinkKind;
use crate::protocol::table::Key;

/// Whose a descriptor is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Channel(Key),
    /// A link's listener, or a caller that has yet to greet.
    Door(LinkKind),
}

/// No table grows to this index.
const DOOR: u32 = u32::MAX;

impl Owner {
    fn data(self) -> EventData {
        EventData::new_u64(match self {
            Self::Channel(key) => key.to_bits(),
            Self::Door(kind) => (kind as u64) << 32 | u64::from(DOOR),
        })
    }

    fn of(event: &Event) -> Self {
        let bits = event.data.u64();
        match Key::from_bits(bits) {
            key if key.index != DOOR => Self::Channel(key),
            _ => Self::Door(LinkKind::ALL[(bits >> 32) as usize]),
        }
    }
}

pub(super) struct Poller {
    epoll: OwnedFd,
    events: Vec<Event>,
}

impl Poller {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { epoll: epoll::create(CreateFlags::CLOEXEC)?, events: Vec::with_capacity(16) })
    }

    /// Reports `fd` for as long as it is readable or hung up.
    pub(super) fn watch(&self, fd: impl AsFd, owner: Owner) -> io::Result<()> {
        epoll::add(&self.epoll, fd, owner.data(), EventFlags::IN)
    }

    /// Closing a descriptor would not do this, if a forked child has a copy.
    pub(super) fn unwatch(&self, fd: impl AsFd) {
        // It fails only if the descriptor was not watched.
        _ = epoll::delete(&self.epoll, fd);
    }

    /// The owners of all descriptors that have news.
    pub(super) fn poll(&mut self) -> impl Iterator<Item = Owner> {
        loop {
            self.events.clear();
            // It does not wait, so it cannot be interrupted.
            _ = epoll::wait(
                &self.epoll,
                spare_capacity(&mut self.events),
                Some(&Timespec::default()),
            );
            if self.events.len() < self.events.capacity() {
                return self.events.iter().map(Owner::of);
            }
            self.events.reserve(self.events.len());
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
