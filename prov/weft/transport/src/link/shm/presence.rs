//! How each side of a channel learns that the other has left, with no descriptor for it.
//!
//! A side that closes or refuses says so in the segment. One that is killed cannot, and is found by
//! a probe of its [doorbell](super::doorbell). Probes take a timer, so a context keeps the sockets of
//! its first few channels as *lifelines*, whose hang-up tells of a death at once.

use std::mem;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::doorbell::Doorbell;
use super::layout::{CLOSED, DOORBELL_KEY, INCARNATION, NO_LIFELINE};
use super::segment::{self, Arena, Segment};
use super::socket::UnixSocket;
use crate::link::api::{End, Incarnation};
use crate::link::handshake;
use crate::link::poller::Poller;
use crate::sync::fence;
use crate::table::Key;
use crate::{Address, Error};

/// The most lifelines of a context.
const LIFELINES: usize = 4;

/// In [`CLOSED`], any other value but 0 is the refusal byte of a handshake.
const HUNG_UP: u64 = 0xff;

/// Counts a context's lifelines. A clone is the right to one.
#[derive(Default)]
pub(super) struct Permits(Arc<()>);

impl Permits {
    pub(super) fn take(&self) -> Option<Self> {
        (Arc::strong_count(&self.0) <= LIFELINES).then(|| Self(self.0.clone()))
    }
}

pub(super) struct Presence {
    /// Without one, both sides keep the socket for good, and ring by that.
    doorbell: Option<Arc<Doorbell>>,
    /// The socket of the handshake, while this side holds it.
    pub(super) socket: Option<UnixSocket>,
    permit: Option<Permits>,
    /// The name at which we called the peer, if we did.
    pub(super) called: Option<Address>,
    /// Whether the latest probe found no listener there.
    listener_is_gone: bool,
}

/// The peer's incarnation, once it has mapped the segment.
pub(super) fn incarnation(segment: &Segment) -> Option<Incarnation> {
    Some(segment.outbound().word(INCARNATION).load(Relaxed)).filter(|&theirs| theirs != 0)
}

/// Tells the peer that this side has left: by a hang-up for [`Error::Reset`], and else by a refusal.
pub(super) fn close(segment: &Segment, why: Error) {
    segment.inbound().word(CLOSED).store(closed_word(why), Release);
}

/// The same for a caller whose segment we have not mapped. The refusal may be because we cannot, and
/// then the word is written to the file. Only one of its bytes changes, so it cannot tear.
pub(super) fn refuse(file: BorrowedFd<'_>, why: Error) {
    match Arena::default().map(file) {
        Ok(segment) => close(&segment.reversed(), why),
        Err(_) => _ = segment::write_unmapped(file, CLOSED, closed_word(why)),
    }
}

fn closed_word(why: Error) -> u64 {
    if why == Error::Reset { HUNG_UP } else { handshake::refusal_byte(why).into() }
}

/// Whether the peer has left. If so, all its frames are visible.
#[inline(always)]
pub(super) fn is_closed(segment: &Segment) -> bool {
    segment.outbound().word(CLOSED).load(Acquire) != 0
}

/// How the peer has left, if it has said.
pub(super) fn end(segment: &Segment) -> Option<End> {
    match segment.outbound().word(CLOSED).load(Acquire) {
        0 => None,
        refusal @ ..HUNG_UP => handshake::refusal(refusal as u8).map(End::Unreached),
        _ => Some(End::Lost(Error::Reset)),
    }
}

fn has_no_lifeline(segment: &Segment) -> bool {
    [segment.inbound(), segment.outbound()].iter().any(|it| it.word(NO_LIFELINE).load(Acquire) != 0)
}

impl Presence {
    /// Tells the peer how to ring us.
    pub(super) fn new(segment: &Segment, doorbell: Option<Arc<Doorbell>>, key: Key) -> Self {
        segment.inbound().word(DOORBELL_KEY).store(key.to_bits(), Relaxed);
        // A connected context has no successor to be told from.
        let incarnation = doorbell.as_ref().map_or(1, |it| it.incarnation);
        segment.inbound().word(INCARNATION).store(incarnation, Relaxed);
        // With the fence in `ring`: a peer that sees us parked sees these too.
        fence(Release);
        Self { doorbell, socket: None, permit: None, called: None, listener_is_gone: false }
    }

    #[cold]
    pub(super) fn ring(&self, segment: &Segment) {
        let Some(doorbell) = &self.doorbell else {
            return self.socket.iter().for_each(UnixSocket::ring);
        };
        fence(Acquire);
        if let Some(peer) = incarnation(segment) {
            doorbell.ring(peer, segment.outbound().word(DOORBELL_KEY).load(Relaxed));
        }
    }

    /// Settles whether the socket is to be a lifeline. That takes a permit on both sides.
    pub(super) fn keep_lifeline(&mut self, segment: &Segment, permit: Option<Permits>) -> bool {
        self.permit = permit.filter(|_| !has_no_lifeline(segment));
        segment.inbound().word(NO_LIFELINE).store(self.permit.is_none().into(), Release);
        self.permit.is_some()
    }

    pub(super) fn has_permit(&self) -> bool {
        self.permit.is_some()
    }

    /// Reads the socket, and returns the end that it shows. A peer that has only declined the
    /// lifeline hangs up too, and then we let go of it.
    pub(super) fn read_socket(&mut self, segment: &Segment, poller: &Poller) -> Option<End> {
        match self.socket.as_ref()?.drain().err()? {
            Error::Reset if has_no_lifeline(segment) && incarnation(segment).is_some() => {
                self.drop_socket(poller);
                None
            }
            Error::Reset => Some(End::Lost(Error::Reset)),
            refusal => Some(End::Unreached(refusal)),
        }
    }

    pub(super) fn drop_socket(&mut self, poller: &Poller) {
        self.permit = None;
        self.socket.take().inspect(|socket| poller.unwatch(socket));
    }

    /// Whether a peer whose socket we do not hold has gone. `listener` is our own.
    pub(super) fn is_gone(&mut self, segment: &Segment, listener: &UnixSocket) -> bool {
        match (&self.socket, incarnation(segment), self.called) {
            (None, Some(peer), _) => self.doorbell.as_ref().is_some_and(|it| !it.exists(peer)),
            // A closing peer stops listening just before it accepts us, so it gets one more turn.
            (None, None, Some(name)) => {
                let is_gone = !listener.finds_listener(name);
                mem::replace(&mut self.listener_is_gone, is_gone) && is_gone
            }
            _ => false,
        }
    }
}
