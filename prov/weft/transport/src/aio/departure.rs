//! News of the peers that leave.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, Waker};

use super::endpoint::Endpoint;
use crate::Address;

/// A peer that has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Departure {
    /// The peer.
    pub peer: Address,
    /// `None` if it left in good order. Otherwise, why it was lost or never reached.
    pub cause: Option<crate::Error>,
}

/// A stream of the departures since it was made. It ends when the endpoint closes.
#[derive(Debug)]
pub struct Departures(Arc<Mutex<Watcher>>);

#[derive(Debug, Default)]
struct Watcher {
    unread: VecDeque<Departure>,
    closed: bool,
    waker: Option<Waker>,
}

fn lock(watcher: &Mutex<Watcher>) -> MutexGuard<'_, Watcher> {
    watcher.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Endpoint {
    /// Starts to watch for peers that leave. Each stream gets every departure.
    pub fn departures(&self) -> Departures {
        let mut state = self.0.lock();
        let watcher =
            Arc::new(Mutex::new(Watcher { closed: !state.is_open(), ..Watcher::default() }));
        state.watchers.0.retain(|it| it.strong_count() > 0);
        state.watchers.0.push(Arc::downgrade(&watcher));
        Departures(watcher)
    }
}

impl Departures {
    /// The next departure. Dropping the future loses none.
    pub async fn next(&mut self) -> Option<Departure> {
        poll_fn(|cx| futures_core::Stream::poll_next(Pin::new(&mut *self), cx)).await
    }
}

impl futures_core::Stream for Departures {
    type Item = Departure;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Departure>> {
        let mut watcher = lock(&self.0);
        if watcher.unread.is_empty() && !watcher.closed {
            watcher.waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(watcher.unread.pop_front())
    }
}

/// An endpoint's streams.
#[derive(Default)]
pub(super) struct Watchers(Vec<Weak<Mutex<Watcher>>>);

impl Watchers {
    pub(super) fn tell(&self, departures: &[Departure], wakers: &mut Vec<Waker>) {
        self.each(wakers, |watcher| watcher.unread.extend(departures));
    }

    pub(super) fn close(&self, wakers: &mut Vec<Waker>) {
        self.each(wakers, |watcher| watcher.closed = true);
    }

    fn each(&self, wakers: &mut Vec<Waker>, change: impl Fn(&mut Watcher)) {
        for watcher in self.0.iter().filter_map(Weak::upgrade) {
            let mut watcher = lock(&watcher);
            change(&mut watcher);
            wakers.extend(watcher.waker.take());
        }
    }
}
