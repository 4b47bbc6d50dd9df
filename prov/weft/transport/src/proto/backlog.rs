//! The operations that wait for one peer, in the order of their calls.

use std::collections::{VecDeque, vec_deque};

use weft_limits::memory;

use super::rma::Request;
use crate::{Address, Error, Label, Level};

/// The most operations that wait for one peer.
const MAX_LEN: usize = 1 << 16;

pub(crate) enum Operation<S, R> {
    Send {
        label: Label,
        buffer: S,
        level: Level,
    },
    Rma(Request<S, R>),
    /// Holds up the rest until all before it are complete.
    Fence,
    Alias(Address),
    /// Holds up the rest while a striped read or write is under way.
    Striping,
}

pub(crate) struct Backlog<S, R>(VecDeque<Operation<S, R>>);

impl<S, R> Backlog<S, R> {
    pub(crate) fn new() -> Self {
        Self(VecDeque::new())
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> vec_deque::Iter<'_, Operation<S, R>> {
        self.0.iter()
    }

    /// Makes sure that the next [`push`](Self::push) succeeds.
    pub(crate) fn reserve(&mut self) -> Result<(), Error> {
        if self.len() >= MAX_LEN {
            return Err(Error::Busy);
        }
        Ok(memory::grow(|| self.0.try_reserve(1))?)
    }

    pub(crate) fn push(&mut self, operation: Operation<S, R>) -> Result<(), Error> {
        self.reserve().map(|()| self.0.push_back(operation))
    }

    /// Puts an operation ahead of the others. The limit does not apply, since its call has returned.
    pub(super) fn push_front(&mut self, operation: Operation<S, R>) {
        self.0.push_front(operation);
    }

    pub(super) fn append(&mut self, mut later: Self) {
        self.0.append(&mut later.0);
    }

    pub(super) fn front_mut(&mut self) -> Option<&mut Operation<S, R>> {
        self.0.front_mut()
    }

    pub(super) fn pop_front(&mut self) -> Option<Operation<S, R>> {
        self.0.pop_front()
    }

    /// Removes the first send that is `wanted`.
    pub(crate) fn take_send(&mut self, wanted: &impl Fn(&S) -> bool) -> Option<S> {
        let is_it = |it: &_| matches!(it, Operation::Send { buffer, .. } if wanted(buffer));
        match self.0.remove(self.0.iter().position(is_it)?)? {
            Operation::Send { buffer, .. } => Some(buffer),
            _ => None,
        }
    }

    /// Gives back its memory, if it has drained.
    pub(super) fn trim(&mut self) {
        if self.is_empty() {
            self.0.shrink_to_fit();
        }
    }
}

impl<S, R> IntoIterator for Backlog<S, R> {
    type Item = Operation<S, R>;
    type IntoIter = vec_deque::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
