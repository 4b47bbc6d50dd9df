//! Connection management for `FI_EP_MSG`: the state of one connection, and the requests that are on
//! their way from a passive endpoint to the endpoint that answers them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use weft_core::{CmEvent, CmStep, Completions, ConnRequest, Errno, Purpose, Result};
use weft_transport::cm::{Notice, Request};
use weft_transport::{Config, Error};

use crate::convert::{Context, RecvBuf};
use crate::errno;

/// The unanswered requests of the process, since the two endpoints are of different domains. An id
/// is its passive endpoint's serial number, and below that the request's own.
static REQUESTS: Mutex<BTreeMap<u64, Waiting>> = Mutex::new(BTreeMap::new());
static PASSIVE_ENDPOINTS: AtomicU64 = AtomicU64::new(0);
const REQUEST_BITS: u32 = 32;

struct Waiting {
    request: Request,
    /// Whether an endpoint was opened to answer it. It then outlives its passive endpoint.
    referred: bool,
}

fn requests() -> MutexGuard<'static, BTreeMap<u64, Waiting>> {
    REQUESTS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn take(id: u64) -> Option<Request> {
    requests().remove(&id).map(|waiting| waiting.request)
}

/// Opens the context of an endpoint.
pub(crate) fn open(purpose: Purpose, config: &Config) -> Result<Context, Error> {
    match purpose {
        Purpose::Unconnected => Context::open(config),
        Purpose::Passive => Context::passive(config),
        Purpose::Connecting => Context::caller(config),
        Purpose::Accepting(ConnRequest { id, .. }) => {
            Context::acceptor(config, &requests().get(&id).ok_or(Error::NoRequest)?.request)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// With its serial number, and that of its next request.
    Passive(u64, u32),
    Idle,
    /// The program has yet to accept the request of this id.
    Requested(u64),
    Connecting,
    Connected,
    Over,
}

pub(crate) struct Cm {
    state: State,
    /// Whether the peer has left, and with what loss.
    departure: Option<Option<Error>>,
}

impl Cm {
    pub(crate) fn new(purpose: Purpose) -> Option<Self> {
        let state = match purpose {
            Purpose::Unconnected => return None,
            Purpose::Passive => {
                State::Passive(PASSIVE_ENDPOINTS.fetch_add(1, Ordering::Relaxed), 0)
            }
            Purpose::Connecting => State::Idle,
            Purpose::Accepting(request) => State::Requested(request.id),
        };
        Some(Self { state, departure: None })
    }

    /// Whether the endpoint has a descriptor of its own to sleep on, and not only a socket.
    pub(crate) fn is_passive(&self) -> bool {
        matches!(self.state, State::Passive(..))
    }

    pub(crate) fn step(
        &mut self,
        step: CmStep<'_>,
        context: &mut Context,
        done: &mut Completions<'_>,
    ) -> Result<()> {
        let out_of_turn =
            |errno: Errno| errno.because("the connection is in no state for that step");
        let answered = || Errno::INVAL.because("the request has been answered");
        match (step, self.state) {
            (CmStep::Refer(request, _), State::Passive(..)) => {
                requests().get_mut(&request.id).ok_or_else(answered)?.referred = true;
            }
            (CmStep::Reject(request, data), State::Passive(..)) => {
                // An endpoint that was opened for it may have closed, which refused it.
                take(request.id).map_or(Ok(()), |it| it.reject(data)).map_err(errno::explain)?;
            }
            (CmStep::Connect(to, data), State::Idle) => {
                context.dial(to.into(), data).map_err(|_| out_of_turn(Errno::OPBADSTATE))?;
                self.state = State::Connecting;
            }
            (CmStep::Accept(data), State::Requested(id)) => {
                context.accept(take(id).ok_or_else(answered)?, data).map_err(errno::explain)?;
                self.state = State::Connecting;
            }
            (CmStep::Shutdown, State::Passive(..) | State::Idle) => {
                return Err(out_of_turn(Errno::NOTCONN));
            }
            (CmStep::Shutdown, State::Over) => {}
            (CmStep::Shutdown, _) => {
                context.abandon();
                self.end(CmEvent::Shutdown, done);
            }
            _ => return Err(out_of_turn(Errno::OPBADSTATE)),
        }
        Ok(())
    }

    /// The peer has left, in good order or with `loss`, and all that it sent has been received.
    pub(crate) fn departed(&mut self, loss: Option<Error>) {
        self.departure = Some(loss);
    }

    /// Reports what has happened.
    pub(crate) fn report(&mut self, context: &mut Context, done: &mut Completions<'_>) {
        while let Some(notice) = context.next_notice() {
            match (notice, &mut self.state) {
                (Notice::Requested(request), State::Passive(own, next)) => {
                    let id = *own << REQUEST_BITS | u64::from(*next);
                    *next = next.wrapping_add(1);
                    let (peer, data) = (request.caller().into(), request.data().to_vec());
                    requests().insert(id, Waiting { request, referred: false });
                    done.connection(CmEvent::Requested(ConnRequest { peer, id }, data));
                }
                (Notice::Connected(peer, data), State::Connecting) => {
                    self.state = State::Connected;
                    done.connection(CmEvent::Connected(peer.into(), data));
                }
                (Notice::Rejected(data), State::Connecting) => {
                    self.end(CmEvent::Failed(Errno::CONNREFUSED.into(), data), done);
                }
                (Notice::Failed(error), State::Connecting) => {
                    self.end(CmEvent::Failed(errno::explain(error), Vec::new()), done);
                }
                _ => {}
            }
        }
        if let Some(loss) = self.departure.take().filter(|_| self.state == State::Connected) {
            // Every receive was for that peer.
            while let Some(loss) = loss
                && let Some(RecvBuf(op)) = context.cancel(|_| true)
            {
                done.recv_failed(op, errno::explain(loss));
            }
            self.end(CmEvent::Shutdown, done);
        }
    }

    fn end(&mut self, event: CmEvent, done: &mut Completions<'_>) {
        self.refuse_requests();
        self.state = State::Over;
        done.connection(event);
    }

    /// Refuses the requests that only this endpoint could still answer.
    fn refuse_requests(&self) {
        match self.state {
            State::Requested(id) => drop(take(id)),
            State::Passive(own, _) => {
                let mut requests = requests();
                let ours = requests.range(own << REQUEST_BITS..(own + 1) << REQUEST_BITS);
                let ids: Vec<_> = ours.filter(|(_, it)| !it.referred).map(|(&id, _)| id).collect();
                ids.iter().for_each(|id| drop(requests.remove(id)));
            }
            _ => {}
        }
    }
}

impl Drop for Cm {
    fn drop(&mut self) {
        self.refuse_requests();
    }
}
