//! A context with its completions.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use weft_transport::*;

/// Only a hang takes this long.
pub(crate) const HANG: Duration = Duration::from_secs(30);

pub(crate) const LABEL: Label = Label { queue: Queue::Untagged, tag: 0, data: None };

#[derive(Default)]
pub(crate) struct Done {
    pub(crate) sent: Vec<Result<(), Error>>,
    pub(crate) received: Vec<Result<Vec<u8>, Error>>,
}

impl Completions<Vec<u8>, Vec<u8>> for Done {
    fn sent(&mut self, _: Vec<u8>, result: Result<(), Error>) {
        self.sent.push(result);
    }

    fn received(&mut self, mut buffer: Vec<u8>, result: Result<&Envelope, Error>) {
        self.received.push(result.map(|envelope| {
            buffer.truncate(envelope.len);
            buffer
        }));
    }
}

pub(crate) struct Node {
    pub(crate) context: Context<Vec<u8>, Vec<u8>>,
    pub(crate) address: Address,
    pub(crate) done: Done,
}

/// Differs from that of any other length, and from itself when shifted.
pub(crate) fn payload(len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + len) % 251 + (at >> 12)) as u8).collect()
}

impl Node {
    pub(crate) fn new() -> Self {
        Self::with(|_| {})
    }

    pub(crate) fn with(change: impl FnOnce(&mut Config)) -> Self {
        Self::try_with(change).unwrap()
    }

    pub(crate) fn try_with(change: impl FnOnce(&mut Config)) -> Result<Self, Error> {
        crate::log::start();
        let mut config = Config::new(Ipv4Addr::LOCALHOST.into());
        config.links = vec![LinkKind::Tcp];
        change(&mut config);
        let context = Context::open(&config)?;
        Ok(Self { address: context.address(), context, done: Done::default() })
    }

    pub(crate) fn inject(&mut self, to: Address, payload: &[u8]) -> Result<(), Error> {
        self.context.inject(&mut EpAddr::new(to), LABEL, payload)
    }

    pub(crate) fn send(&mut self, to: Address, payload: Vec<u8>, level: Level) {
        self.context.send(&mut EpAddr::new(to), LABEL, payload, level, &mut self.done).unwrap();
    }

    pub(crate) fn recv(&mut self, source: Option<Address>, len: usize) {
        let selector = Selector { queue: LABEL.queue, tag: 0, ignore: 0, source };
        self.context.recv(selector, vec![0; len], &mut self.done);
    }

    pub(crate) fn progress(&mut self) -> bool {
        self.context.progress(&mut self.done)
    }

    /// Sleeps whenever it may, and for as long as it takes, so a lost wake-up is a hang.
    #[track_caller]
    pub(crate) fn sleep_until(&mut self, done: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            assert!(start.elapsed() < HANG, "hung");
            if !self.progress() && !done(self) && self.context.arm() != Wait::Busy {
                let mut polled = [PollFd::new(&self.context, PollFlags::IN)];
                poll(&mut polled, Timespec::try_from(HANG).ok().as_ref()).unwrap();
            }
        }
    }

    /// Checks that a message gets to `other`, and says by which links.
    #[track_caller]
    pub(crate) fn reach(mut self, other: &mut Self) -> Vec<LinkKind> {
        other.recv(Some(self.address), 8);
        self.send(other.address, payload(8), Level::Delivery);
        until([&mut self, other], |[from, _]| !from.done.sent.is_empty());
        assert_eq!(self.done.sent, [Ok(())]);
        assert_eq!(other.done.received.pop(), Some(Ok(payload(8))));
        self.context.close(Disconnect::Notify).into_keys().collect()
    }
}

#[track_caller]
pub(crate) fn until<const N: usize>(
    mut nodes: [&mut Node; N],
    mut done: impl FnMut(&mut [&mut Node; N]) -> bool,
) {
    let start = Instant::now();
    while !done(&mut nodes) {
        assert!(start.elapsed() < HANG, "hung");
        if !nodes.iter_mut().fold(false, |moved, node| moved | node.progress()) {
            std::thread::yield_now();
        }
    }
}
