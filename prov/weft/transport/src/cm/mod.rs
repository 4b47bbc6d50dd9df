//! Contexts with one peer, to which they connect through a passive context.
//!
//! A [passive](Context::passive) context gives a [`Request`] for each [caller](Context::caller) that
//! [dials](Context::dial) it. An [acceptor](Context::acceptor) takes that over, and the two then
//! have each other in their peer lists. Either ends the connection as any context leaves a peer.
//!
//! Only the passive context has to be reachable. The other two hold one descriptor each, which is
//! what they are [watched](Context::watched) by.

mod manager;

use std::os::fd::BorrowedFd;

#[allow(deprecated)]
pub use self::manager::{Call, Event, Manager, Message, WrongState};
use crate::link::Links;
pub use crate::link::cm::{MAX_DATA, Notice, Request};
use crate::{Address, Config, Context, Error, RecvBuffer, SendBuffer};

impl<S: SendBuffer + 'static, R: RecvBuffer + 'static> Context<S, R> {
    /// Listens for requests, and carries no messages.
    pub fn passive(config: &Config) -> Result<Self, Error> {
        Ok(Self::on(Links::passive(config)?, config))
    }

    /// Reserves an address to [`dial`](Self::dial) from. It does not listen there.
    pub fn caller(config: &Config) -> Result<Self, Error> {
        Ok(Self::on(Links::caller(config)?, config))
    }

    /// Opens a context that can [`accept`](Self::accept) `request`. It has the passive context's
    /// address, and must have its key.
    pub fn acceptor(config: &Config, request: &Request) -> Result<Self, Error> {
        Ok(Self::on(Links::acceptor(config, request)?, config))
    }
}

impl<S: SendBuffer, R: RecvBuffer> Context<S, R> {
    /// Asks the passive context at `to` for a connection, once. A [`Notice`] tells what comes of it,
    /// even if that is only that `data` exceeds [`MAX_DATA`].
    pub fn dial(&mut self, to: Address, data: &[u8]) -> Result<(), WrongState> {
        self.links_mut().call(to, data).then_some(()).ok_or(WrongState)
    }

    /// Agrees to `request`. The answer leaves at the next [`progress`](Self::progress).
    pub fn accept(&mut self, request: Request, data: &[u8]) -> Result<(), Error> {
        self.hurry();
        self.links_mut().answer(request, data)
    }

    /// Gives up a connection that does not stand yet.
    pub fn abandon(&mut self) {
        self.links_mut().abandon_call();
    }

    /// The oldest notice that has not been taken. [`progress`](Self::progress) brings them.
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.links_mut().next_notice()
    }

    /// The descriptor to sleep on once the context is [armed](Self::arm), if it has one, and whether
    /// to wait for it to be writable too. The next sleep may be on another.
    ///
    /// [`AsFd`](std::os::fd::AsFd) works for these contexts too, but costs a second descriptor.
    pub fn watched(&self) -> Option<(BorrowedFd<'_>, bool)> {
        self.links().watched()
    }
}
