//! Tells a dead peer from a slow fabric, with no lasting socket.
//!
//! A peer's device acknowledges every work request, however long its program computes. If the peer
//! has died, our device retries for seconds before it says so. So once acknowledgements stall, we
//! *knock*: we connect to the peer's TCP port, and hang up. Its kernel refuses that at once if the
//! endpoint is gone. Any other outcome proves nothing, and leaves the verdict to the device.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags};
use weft_limits::descriptors;

use crate::link::poller::{Owner, Poller};
use crate::link::tcp::{SocketState, TcpSocket};
use crate::table::Key;
use crate::{Address, Error};

/// The stall before the first knock. Each wakes a peer that lives, so the pauses double.
const FIRST_PAUSE: Duration = Duration::from_millis(10);

struct Stall {
    /// The work requests that had been acknowledged.
    at: u64,
    since: Instant,
    next_knock: Instant,
}

pub(super) struct Knocker {
    from: Option<IpAddr>,
    to: Address,
    /// The channel that the poller reports for an answer.
    key: Key,
    poller: Arc<Poller>,
    stall: Option<Stall>,
    socket: Option<TcpSocket>,
    refused: bool,
}

impl Knocker {
    pub(super) fn new(from: Option<IpAddr>, to: Address, key: Key, poller: &Arc<Poller>) -> Self {
        Self { from, to, key, poller: poller.clone(), stall: None, socket: None, refused: false }
    }

    /// Notes how many work requests are `acknowledged`, if more are awaited, and knocks if that
    /// number has stood still.
    pub(super) fn watch(&mut self, acknowledged: Option<u64>, now: Instant) {
        match &mut self.stall {
            Some(stall) if Some(stall.at) == acknowledged => {
                if now >= stall.next_knock {
                    stall.next_knock = now + (now - stall.since);
                    self.hang_up();
                    self.refused |= self.knock() == Err(Error::Refused);
                }
            }
            _ => {
                self.hang_up();
                let next_knock = now + FIRST_PAUSE;
                self.stall = acknowledged.map(|at| Stall { at, since: now, next_knock });
            }
        }
    }

    fn knock(&mut self) -> Result<(), Error> {
        descriptors::ensure_spare(&self.poller)?;
        let socket = TcpSocket::connect(self.from, self.to.into())?;
        self.poller.watch_for(&socket, Owner::Channel(self.key), EventFlags::OUT)?;
        self.socket = Some(socket);
        Ok(())
    }

    /// Whether a knock has been refused.
    pub(super) fn is_refused(&mut self) -> bool {
        match self.socket.as_ref().map(TcpSocket::state) {
            None | Some(Ok(SocketState::Pending)) => {}
            Some(answer) => {
                self.refused |= answer == Err(Error::Refused);
                self.hang_up();
            }
        }
        self.refused
    }

    pub(super) fn hang_up(&mut self) {
        self.socket.take().into_iter().for_each(|socket| self.poller.unwatch(&socket));
    }

    /// When [`watch`](Self::watch) next has work.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.stall.as_ref().map(|stall| stall.next_knock)
    }

    /// The descriptor that signals an answer.
    pub(super) fn descriptor(&self) -> Option<PollFd<'_>> {
        self.socket.as_ref().map(|socket| PollFd::new(socket, PollFlags::OUT))
    }
}
