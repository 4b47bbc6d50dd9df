//! Tagged messages.

use super::buffer::Buffer;
use super::endpoint::{Endpoint, Held};
use super::error::{Error, Failed};
use crate::{Address, Envelope, Label, Queue, Selector};

/// The messages that a receive takes. A bare tag converts to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter(Selector);

impl Filter {
    /// Every tag, from anyone.
    pub const ANY: Self = Self::tag(0).ignoring(u64::MAX);

    /// This tag, from anyone.
    pub const fn tag(tag: u64) -> Self {
        Self(Selector { queue: Queue::Tagged, tag, ignore: 0, source: None })
    }

    /// The same, whatever these bits of the tag are.
    pub const fn ignoring(self, ignore: u64) -> Self {
        Self(Selector { ignore, ..self.0 })
    }

    /// The same, from this peer alone. The receive connects to it, and fails once it is lost and has
    /// no such message left.
    pub const fn source(self, peer: Address) -> Self {
        Self(Selector { source: Some(peer), ..self.0 })
    }
}

impl From<u64> for Filter {
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// A message that was received.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The sender.
    pub source: Address,
    /// The sender's tag.
    pub tag: u64,
    /// All its bytes.
    pub bytes: Vec<u8>,
}

impl Endpoint {
    /// Sends a message, and gives the buffer back once the message will arrive without it.
    ///
    /// That waits while the peer has too much that it has not received, and a long message may wait until
    /// a receive takes it. Messages to a peer are matched in the order in which their sends started.
    pub async fn send<B: Buffer>(&self, to: Address, tag: u64, buffer: B) -> Result<B, Failed<B>> {
        let label = Label { queue: Queue::Tagged, tag, data: None };
        self.send_labelled(to, label, buffer, |_| Ok(())).await
    }

    /// Receives the oldest message that matches, whatever its length.
    pub async fn recv(&self, filter: impl Into<Filter>) -> Result<Message, Error> {
        Ok(self.recv_into(filter, Vec::new()).await?)
    }

    /// The same into `buffer`, which is resized to the message. If an earlier receive was dropped amid
    /// this message, the result has that one's buffer instead.
    pub async fn recv_into(
        &self,
        filter: impl Into<Filter>,
        mut buffer: Vec<u8>,
    ) -> Result<Message, Failed<Vec<u8>>> {
        let Filter(selector) = filter.into();
        loop {
            let arrival = match self.next_match(selector).await {
                Ok(arrival) => arrival,
                Err(error) => return Err(Failed { error, buffer }),
            };
            let Envelope { source, tag, .. } = arrival.envelope;
            let held = Held::new(self, arrival, |state, it| state.give_back(Queue::Tagged, it));
            match held.receive(&mut buffer).await {
                Ok(()) => return Ok(Message { source, tag, bytes: buffer }),
                // The sender left amid a message, which is no loss to one who did not await that peer.
                Err(Error::PeerLost { .. }) if selector.source.is_none() => {}
                Err(error) => return Err(Failed { error, buffer }),
            }
        }
    }
}
