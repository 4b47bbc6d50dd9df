//! The one descriptor behind which all links' descriptors stand.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io;

use crate::LinkKind;
use crate::table::Key;

/// Whose a descriptor is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Channel(Key),
    /// A link's own, such as its listener or a caller that has yet to greet.
    Link(LinkKind, RawFd),
}

/// No table grows to this index, so it and those above can stand for the links.
const LINKS: u32 = u32::MAX - LinkKind::ALL.len() as u32;

impl Owner {
    fn data(self) -> EventData {
        EventData::new_u64(match self {
            Self::Channel(key) => key.to_bits(),
            Self::Link(kind, fd) => (fd as u64) << 32 | u64::from(LINKS + kind as u32),
        })
    }

    fn of(event: &Event) -> Self {
        let bits = event.data.u64();
        let key = Key::from_bits(bits);
        match key.index.checked_sub(LINKS) {
            None => Self::Channel(key),
            Some(kind) => Self::Link(LinkKind::ALL[kind as usize], (bits >> 32) as RawFd),
        }
    }
}

pub(super) struct Poller {
    epoll: OwnedFd,
}

impl Poller {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { epoll: epoll::create(CreateFlags::CLOEXEC)? })
    }

    /// Reports `fd` for as long as it is readable or hung up.
    pub(super) fn watch(&self, fd: impl AsFd, owner: Owner) -> io::Result<()> {
        self.watch_for(fd, owner, EventFlags::IN)
    }

    pub(super) fn watch_for(&self, fd: impl AsFd, owner: Owner, on: EventFlags) -> io::Result<()> {
        epoll::add(&self.epoll, fd, owner.data(), on)
    }

    /// Changes what a watched descriptor is reported for.
    pub(super) fn rewatch(&self, fd: impl AsFd, owner: Owner, on: EventFlags) -> io::Result<()> {
        epoll::modify(&self.epoll, fd, owner.data(), on)
    }

    /// Closing a descriptor would not do this, if a forked child has a copy.
    pub(super) fn unwatch(&self, fd: impl AsFd) {
        // It fails only if the descriptor was not watched.
        _ = epoll::delete(&self.epoll, fd);
    }

    /// Shows `each` the owners of all descriptors that have news, some perhaps twice.
    pub(super) fn poll(&self, mut each: impl FnMut(Owner)) {
        let (mut few, mut many) = ([MaybeUninit::uninit(); 64], Vec::new());
        let mut room = &mut few[..];
        loop {
            let len = room.len();
            // An interrupted wait is one that found nothing.
            let Ok((events, _)) = epoll::wait(&self.epoll, room, Some(&Timespec::default())) else {
                return;
            };
            events.iter().map(Owner::of).for_each(&mut each);
            if events.len() < len {
                return;
            }
            many.resize(4 * len, MaybeUninit::uninit());
            room = &mut many;
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
