//! Connection management for `FI_EP_MSG`: an endpoint is a context with one connection's manager.

use std::hash::{BuildHasher, RandomState};

use weft_core::{CmEvent, CmStep, Completions, ConnRequest, Errno, Purpose, Result};
use weft_transport::cm::{Call, Event, Manager, Message};
use weft_transport::{Address, EpAddr};

use crate::convert::{Context, RecvBuf};
use crate::errno;
use crate::event::Handler;

pub(crate) struct Cm {
    pub(crate) manager: Manager,
    /// The listener that was called, which has no further part once there is an answer.
    listener: Option<Address>,
}

fn call(ConnRequest { peer, id }: ConnRequest) -> Call {
    Call { caller: peer.into(), id }
}

/// Has a context reject connection requests, until a manager's handler replaces this one.
pub(crate) fn reject_all(context: &mut Context) {
    context.register(Handler::Cm as u8, |token, message| {
        if let Some(answer) = Message::decode(message).and_then(|message| message.refusal()) {
            _ = token.reply(answer.encode(Handler::Cm as u8));
        }
    });
}

impl Cm {
    pub(crate) fn new(purpose: Purpose) -> Option<Self> {
        let manager = match purpose {
            Purpose::Unconnected => return None,
            Purpose::Passive => Manager::listener(),
            Purpose::Connecting => Manager::caller(RandomState::new().hash_one(std::process::id())),
            Purpose::Accepting(request) => Manager::acceptor(call(request)),
        };
        Some(Self { manager, listener: None })
    }

    pub(crate) fn step(&mut self, step: CmStep<'_>) -> Result<()> {
        let taken = match step {
            CmStep::Connect(to, data) => {
                self.manager.connect(to.into(), data).map(|()| self.listener = Some(to.into()))
            }
            CmStep::Refer(request, to) => self.manager.refer(call(request), to.into()),
            CmStep::Reject(request, data) => self.manager.reject(call(request), data),
            CmStep::Accept(data) => self.manager.accept(data),
            CmStep::Shutdown => self.manager.shutdown(),
        };
        let errno = if step == CmStep::Shutdown { Errno::NOTCONN } else { Errno::OPBADSTATE };
        taken.map_err(|error| errno.because(error))
    }

    /// Sends what waits, and reports what has happened. Returns whether there was any event.
    pub(crate) fn progress(&mut self, context: &mut Context, done: &mut Completions<'_>) -> bool {
        self.manager.flush(|to, message| {
            context.request(&mut EpAddr::new(to), message.encode(Handler::Cm as u8))
        });
        let mut any = false;
        while let Some(event) = self.manager.event() {
            any = true;
            if let Some(listener) = self.listener.take() {
                context.peers().disconnect(listener);
            }
            // Every receive was for that peer.
            while let Event::Ended(Some(loss)) = event
                && let Some(RecvBuf(op)) = context.cancel(|_| true)
            {
                done.recv_failed(op, errno::explain(loss));
            }
            done.connection(match event {
                Event::Requested(Call { caller, id }, data) => {
                    CmEvent::Requested(ConnRequest { peer: caller.into(), id }, data)
                }
                Event::Connected(peer, data) => CmEvent::Connected(peer.into(), data),
                Event::Rejected(data) => CmEvent::Failed(Errno::CONNREFUSED.into(), data),
                Event::Failed(error) => CmEvent::Failed(errno::explain(error), Vec::new()),
                Event::Ended(_) => CmEvent::Shutdown,
            });
        }
        any
    }
}
