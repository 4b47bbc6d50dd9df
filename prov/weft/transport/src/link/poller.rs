//! An epoll set. A context sleeps on the one that holds the descriptors of all its links.
//!
//! A connected context has only one descriptor to watch, and a set would double what it costs. So a
//! [lazy](Poller::lazy) poller remembers one descriptor, and makes the set only for a second.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::OnceLock;

use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::event::{PollFlags, Timespec};
use rustix::io;
use spin::mutex::SpinMutex;
use weft_limits::descriptors::above_stdio;

use super::sys::poll_now;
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

#[derive(Default)]
pub(super) struct Poller {
    epoll: OnceLock<OwnedFd>,
    /// What is watched while there is no set. Only the context's owner takes the lock.
    sole: SpinMutex<Option<(RawFd, Owner, EventFlags)>>,
}

impl Poller {
    pub(super) fn new() -> io::Result<Self> {
        let poller = Self::lazy();
        poller.epoll()?;
        Ok(poller)
    }

    /// Its users must [unwatch](Self::unwatch) a descriptor before they close it, or else
    /// [forget](Self::forget_sole) it.
    pub(super) fn lazy() -> Self {
        Self::default()
    }

    fn epoll(&self) -> io::Result<&OwnedFd> {
        if let Some(epoll) = self.epoll.get() {
            return Ok(epoll);
        }
        let epoll = above_stdio(epoll::create(CreateFlags::CLOEXEC)?);
        if let Some((fd, owner, on)) = self.sole() {
            epoll::add(&epoll, fd, owner.data(), on)?;
        }
        *self.sole.lock() = None;
        Ok(self.epoll.get_or_init(|| epoll))
    }

    fn sole(&self) -> Option<(BorrowedFd<'_>, Owner, EventFlags)> {
        let (fd, owner, on) = (*self.sole.lock())?;
        // SAFETY: a descriptor is unwatched before it is closed, and either takes exclusive access to
        // the context, which cannot be had while the poller is borrowed through it.
        Some((unsafe { BorrowedFd::borrow_raw(fd) }, owner, on))
    }

    /// What to sleep on, and whether to wait for it to be writable too.
    pub(super) fn watched(&self) -> Option<(BorrowedFd<'_>, bool)> {
        let set = self.epoll.get().map(|epoll| (epoll.as_fd(), false));
        set.or_else(|| self.sole().map(|(fd, _, on)| (fd, on.contains(EventFlags::OUT))))
    }

    /// Reports `fd` for as long as it is readable or hung up.
    pub(super) fn watch(&self, fd: impl AsFd, owner: Owner) -> io::Result<()> {
        self.watch_for(fd, owner, EventFlags::IN)
    }

    pub(super) fn watch_for(&self, fd: impl AsFd, owner: Owner, on: EventFlags) -> io::Result<()> {
        if self.epoll.get().is_none() && self.sole().is_none() {
            return self.rewatch(fd, owner, on);
        }
        epoll::add(self.epoll()?, fd, owner.data(), on)
    }

    /// Changes the events for which `fd` is reported.
    pub(super) fn rewatch(&self, fd: impl AsFd, owner: Owner, on: EventFlags) -> io::Result<()> {
        let Some(epoll) = self.epoll.get() else {
            *self.sole.lock() = Some((fd.as_fd().as_raw_fd(), owner, on));
            return Ok(());
        };
        epoll::modify(epoll, fd, owner.data(), on)
    }

    /// Closing `fd` is not enough: epoll keeps reporting it while a forked child has a copy.
    pub(super) fn unwatch(&self, fd: impl AsFd) {
        match self.epoll.get() {
            // It fails only if the descriptor was not watched.
            Some(epoll) => _ = epoll::delete(epoll, fd),
            None => _ = self.sole.lock().take_if(|(sole, ..)| *sole == fd.as_fd().as_raw_fd()),
        }
    }

    /// For a close, which drops channels without unwatching each.
    pub(super) fn forget_sole(&self) {
        *self.sole.lock() = None;
    }

    /// Reports the owner of every descriptor that has an event, without blocking. Some may be
    /// reported twice.
    pub(super) fn poll(&self, mut report: impl FnMut(Owner)) {
        let Some(epoll) = self.epoll.get() else {
            let Some((fd, owner, on)) = self.sole() else { return };
            let room =
                if on.contains(EventFlags::OUT) { PollFlags::OUT } else { PollFlags::empty() };
            if poll_now(fd, PollFlags::IN | room).is_ok_and(|events| !events.is_empty()) {
                report(owner);
            }
            return;
        };
        let (mut few, mut many) = ([MaybeUninit::uninit(); 64], Vec::new());
        let mut buffer = &mut few[..];
        loop {
            let len = buffer.len();
            // The only possible error is an interruption, which counts as no event.
            let Ok((events, _)) = epoll::wait(epoll, buffer, Some(&Timespec::default())) else {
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
        self.epoll().expect("there is a descriptor left for an epoll set").as_fd()
    }
}
