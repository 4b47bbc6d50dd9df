//! Tells a dead peer from a slow fabric, with no lasting socket.
//!
//! A peer's device acknowledges every work request, however long its program computes. If the peer
//! has died, our device retries for seconds before it says so. So once acknowledgements stall, we
//! *knock*: we connect to the peer's TCP port, and hang up. Its kernel refuses that at once if the
//! endpoint is gone. Any other outcome proves nothing, and leaves the verdict to the device.
//!
//! A forked child keeps its dead parent's QPs alive, though not its port. So a peer whose device
//! answers, but that has long sent nothing, gets a knock too.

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
pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(10);

/// The same for silence. Those knocks fill the listen queue of a peer that computes, so they are rare.
const SILENCE: Duration = Duration::from_secs(1);
const MAX_SILENCE: Duration = Duration::from_secs(64);

/// A count that has stood still.
struct Stall {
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
    /// Of the work requests that are acknowledged, and of the fragments that have arrived.
    stall: Option<Stall>,
    silence: Option<Stall>,
    socket: Option<TcpSocket>,
    refused: bool,
}

impl Knocker {
    pub(super) fn new(from: Option<IpAddr>, to: Address, key: Key, poller: &Arc<Poller>) -> Self {
        let (stall, silence, socket, refused) = Default::default();
        Self { from, to, key, poller: poller.clone(), stall, silence, socket, refused }
    }

    /// Notes how many work requests are `acknowledged`, if more are awaited, and knocks if that
    /// number has stood still.
    pub(super) fn watch(&mut self, acknowledged: Option<u64>, now: Instant) {
        match &mut self.stall {
            Some(stall) if Some(stall.at) == acknowledged => {
                if now >= stall.next_knock {
                    stall.next_knock = now + (now - stall.since);
                    self.knock();
                }
            }
            _ => {
                self.hang_up();
                let next_knock = now + FIRST_PAUSE;
                self.stall = acknowledged.map(|at| Stall { at, since: now, next_knock });
            }
        }
    }

    /// Notes how many fragments have `arrived`, and knocks if that number has stood still. All
    /// peers share one such knock a second, of which the `next` is due then.
    pub(super) fn listen(&mut self, arrived: u64, now: Instant, next: &mut Instant) {
        match &mut self.silence {
            Some(silence) if silence.at == arrived => {
                if now >= silence.next_knock.max(*next) {
                    silence.next_knock = now + MAX_SILENCE.min(now - silence.since);
                    *next = now + SILENCE;
                    self.knock();
                }
            }
            _ => self.silence = Some(Stall { at: arrived, since: now, next_knock: now + SILENCE }),
        }
    }

    fn knock(&mut self) {
        self.hang_up();
        self.refused |= self.connect() == Err(Error::Refused);
    }

    fn connect(&mut self) -> Result<(), Error> {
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
