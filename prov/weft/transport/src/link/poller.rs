//! An epoll set. A context sleeps on the one that holds the descriptors of all its links.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io;
use weft_limits::descriptors::above_stdio;

use crate::LinkKind;
use crate::table::Key;

/// Who handles the events of a descriptor. It is stored in the epoll data word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Channel(Key),
    /// A link's own descriptor, such as its listener or a pending connection.
    Link(LinkKind, RawFd),
}

/// No channel has an index this high, so these indices stand for the links.
const FIRST_LINK_INDEX: u32 = u32::MAX - LinkKind::ALL.len() as u32;

impl Owner {
    pub(super) fn link(kind: LinkKind, fd: impl AsFd) -> Self {
        Self::Link(kind, fd.as_fd().as_raw_fd())
    }

    fn data(self) -> EventData {
        EventData::new_u64(match self {
            Self::Channel(key) => key.to_bits(),
            Self::Link(kind, fd) => (fd as u64) << 32 | u64::from(FIRST_LINK_INDEX + kind as u32),
        })
    }

    fn of(event: &Event) -> Self {
        let bits = event.data.u64();
        let key = Key::from_bits(bits);
        match key.index.checked_sub(FIRST_LINK_INDEX) {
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
        Ok(Self { epoll: above_stdio(epoll::create(CreateFlags::CLOEXEC)?) })
    }

    /// Reports `fd` for as long as it is readable or hung up.
    pub(super) fn watch(&self, fd: impl AsFd, owner: Owner) -> io::Result<()> {
        self.watch_for(fd, owner, EventFlags::IN)
    }

    pub(super) fn watch_for(&self, fd: impl AsFd, owner: Owner, on: EventFlags) -> io::Result<()> {
        epoll::add(&self.epoll, fd, owner.data(), on)
    }

    /// Changes the events for which `fd` is reported.
    pub(super) fn rewatch(&self, fd: impl AsFd, owner: Owner, on: EventFlags) -> io::Result<()> {
        epoll::modify(&self.epoll, fd, owner.data(), on)
    }

    /// Closing `fd` is not enough: epoll keeps reporting it while a forked child has a copy.
    pub(super) fn unwatch(&self, fd: impl AsFd) {
        // It fails only if the descriptor was not watched.
        _ = epoll::delete(&self.epoll, fd);
    }

    /// Reports the owner of every descriptor that has an event, without blocking. Some may be
    /// reported twice.
    pub(super) fn poll(&self, mut report: impl FnMut(Owner)) {
        let (mut few, mut many) = ([MaybeUninit::uninit(); 64], Vec::new());
        let mut buffer = &mut few[..];
        loop {
            let len = buffer.len();
            // The only possible error is an interruption, which counts as no event.
            let Ok((events, _)) = epoll::wait(&self.epoll, buffer, Some(&Timespec::default()))
            else {
                return;
            };
            events.iter().map(Owner::of).for_each(&mut report);
            if events.len() < len {
                return;
            }
            many.resize(4 * len, MaybeUninit::uninit());
            buffer = &mut many;
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
