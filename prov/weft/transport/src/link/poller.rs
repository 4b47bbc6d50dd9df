//! The one descriptor behind which all links' descriptors stand.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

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
}

impl Poller {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { epoll: epoll::create(CreateFlags::CLOEXEC)? })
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

    /// Shows `each` the owners of all descriptors that have news.
    pub(super) fn poll(&self, each: impl FnMut(Owner)) {
        let (mut few, mut many) = ([MaybeUninit::uninit(); 64], Vec::new());
        let mut room = &mut few[..];
        loop {
            let len = room.len();
            match epoll::wait(&self.epoll, room, Some(&Timespec::default())) {
                Ok((events, _)) if events.len() < len => {
                    return events.iter().map(Owner::of).for_each(each);
                }
                Ok(_) => many.resize(4 * len, MaybeUninit::uninit()),
                // It does not wait, so it is not even interrupted.
                Err(_) => return,
            }
            room = &mut many;
        }
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
