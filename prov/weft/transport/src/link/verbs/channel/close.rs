//! How a channel learns that its peer has gone, and how it leaves.
//!
//! While there is a socket, its hang-up tells, and the last frame goes by it. After that, a silent
//! peer's device is pinged, and a death confirmed by a [knock](crate::link::verbs::knock). The last
//! frame then follows the others on the QP, and a disconnect datagram follows that. The datagram
//! alone would not do: it can be lost, and a close does not wait for the program that would answer.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use tracing::error;

use super::VerbsChannel;
use crate::Error;
use crate::link::LOST;
use crate::link::api::{Channel, End, Full, Header};
use crate::link::sys::poll_now;
use crate::link::tcp::TcpChannel;
use crate::link::verbs::GRACE;
use crate::link::verbs::knock::Knocker;
use crate::link::verbs::rc::RcEndpoint;

/// Whether the peer is there.
impl VerbsChannel {
    pub(in crate::link) fn service(&mut self) {
        self.socket_is_ready = self.socket.is_some();
        self.socket.iter_mut().for_each(|socket| socket.service());
        self.handle_events();
        // A probe has found a request unanswered.
        if !self.has_ended() && self.next_knock().is_some() {
            self.rc.iter_mut().for_each(RcEndpoint::process_completions);
            self.watch(Instant::now());
            self.has_ended();
        }
    }

    pub(in crate::link) fn probe(&mut self) -> bool {
        if let Some(socket) = &mut self.socket {
            let alive = socket.probe();
            self.socket_is_ready |= !alive;
            return alive;
        }
        let now = Instant::now();
        if let Some(rc) = &mut self.rc {
            rc.rest(now);
            rc.check_on_peer(now);
        }
        self.watch(now);
        if let (Some(knocker), Some(rc)) = (&mut self.knocker, &self.rc) {
            knocker.listen(rc.arrived(), now, &mut rc.context.lock().next_knock);
        }
        !self.has_ended() && self.fault().is_none()
    }

    /// This is asked when another endpoint has the peer's address, so a knock would be answered.
    /// Only the device can tell, and it is waited for.
    pub(in crate::link) fn is_connected(&mut self) -> bool {
        if let Some(socket) = &mut self.socket {
            let connected = socket.is_connected();
            self.socket_is_ready |= !connected;
            return connected;
        }
        if !self.has_ended() && !self.rc.as_mut().is_some_and(|rc| rc.is_answered(GRACE)) {
            self.end = Some(End::Lost(Error::Reset));
        }
        self.end.is_none()
    }

    fn watch(&mut self, now: Instant) {
        if let (Some(knocker), Some(rc)) = (&mut self.knocker, &self.rc) {
            knocker.watch(rc.stalled_at(), now);
        }
    }

    fn has_ended(&mut self) -> bool {
        if self.knocker.as_mut().is_some_and(Knocker::is_refused) {
            self.end.get_or_insert(End::Lost(Error::Reset));
        }
        self.end.is_some()
    }
}

/// Leaving.
impl VerbsChannel {
    pub(super) fn write_last_frame(&mut self, header: Header) -> Result<(), Full> {
        let (by_qp, switched) = (self.has_left_socket(), self.has_switched());
        match &mut self.rc {
            Some(_) if by_qp && self.end.is_some() => return Err(Full),
            Some(rc) if by_qp => rc.write_last(header),
            Some(rc) if self.peer_switched || switched => rc.send_last_update(),
            _ => return self.socket.as_mut().ok_or(Full)?.write_last(header),
        }
        self.last = Some((header, Instant::now()));
        Ok(())
    }

    /// Whether it is leaving, and waits for the peer's device to acknowledge what was sent.
    pub(in crate::link::verbs) fn is_lingering(&mut self) -> bool {
        self.last.is_some() && self.rc.as_mut().is_some_and(|rc| !rc.is_settled())
    }

    pub(in crate::link::verbs) fn lingering_since(&self) -> Option<Instant> {
        self.last.map(|(_, since)| since)
    }

    /// Stops reading the socket. Returns it if its hang-up would still mean that the peer has gone.
    pub(in crate::link::verbs) fn unwatch(&mut self) -> Option<&TcpChannel> {
        self.socket.iter_mut().for_each(|socket| socket.unwatch());
        self.lifeline()
    }

    pub(in crate::link::verbs) fn lifeline(&self) -> Option<&TcpChannel> {
        self.socket.as_deref().filter(|_| !self.has_left_socket())
    }

    /// Whether the peer of a lingering channel has gone, or is leaving too.
    pub(in crate::link::verbs) fn is_deserted(&mut self, now: Instant) -> bool {
        self.handle_events();
        match self.lifeline().map(|socket| poll_now(socket, PollFlags::RDHUP)) {
            Some(events) => events.is_ok_and(|events| !events.is_empty()),
            None => {
                self.watch(now);
                self.has_ended()
            }
        }
    }

    /// The descriptor that signals a change in that.
    pub(in crate::link::verbs) fn descriptor(&self) -> Option<PollFd<'_>> {
        let hang_up = self.lifeline().map(|socket| PollFd::new(socket, PollFlags::RDHUP));
        hang_up.or_else(|| self.knocker.as_ref()?.descriptor())
    }

    /// When that must be asked again, even so.
    pub(in crate::link::verbs) fn next_knock(&self) -> Option<Instant> {
        self.knocker.as_ref()?.deadline()
    }

    /// Tells the peer, and takes the channel apart. A datagram is repeated for as long as `patience`.
    pub(in crate::link::verbs) fn into_parts(
        mut self,
        patience: Duration,
    ) -> (Option<Box<TcpChannel>>, Option<RcEndpoint>) {
        let by_datagram = match (self.has_left_socket(), self.last, &mut self.socket) {
            // The peer may be waiting for an acknowledgement that was lost, and will not come again.
            (true, ..) if self.peer_closed => Some(Duration::ZERO),
            // If frames are lost, the peer must see a crash.
            (true, Some(_), _) => {
                (self.has_delivered_all() && self.end.is_none()).then_some(patience)
            }
            (false, Some((header, _)), Some(socket)) => {
                // This fails only if the peer is gone.
                _ = socket.write_last(header);
                None
            }
            _ => None,
        };
        self.rc.iter().for_each(|rc| rc.manage(|manager, key| manager.end(key, by_datagram)));
        self.knocker.iter_mut().for_each(Knocker::hang_up);
        (self.socket, self.rc)
    }

    /// Logs the messages that the peer has not read.
    pub(in crate::link::verbs) fn report_unread(&self, what: &str) {
        if let Some(count @ 1..) = self.rc.as_ref().map(RcEndpoint::unread) {
            error!("{} {what} with up to {count} messages unread; {LOST}", self.peer);
        }
    }

    pub(in crate::link::verbs) fn holds_user_buffers(&self) -> bool {
        self.rc.as_ref().is_some_and(RcEndpoint::holds_user_buffers)
    }

    pub(in crate::link::verbs) fn has_delivered_all(&self) -> bool {
        self.rc.as_ref().is_none_or(RcEndpoint::has_delivered_all)
    }
}
