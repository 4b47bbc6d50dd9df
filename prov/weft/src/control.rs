//! What an endpoint does by active messages. Handlers only post news: the endpoint acts on it.

use std::sync::mpsc::{self, Receiver, Sender};

use weft_core::Completions;
use weft_transport::cm::Message;
use weft_transport::{Address, Error};

use crate::connection::Connection;
use crate::convert::Context;
use crate::directory::{self, Directory};

/// The indices of the handlers.
#[repr(u8)]
pub(crate) enum Handler {
    Query,
    Contexts,
    Connection,
}

enum News {
    Contexts(Address, Vec<Address>),
    Connection(Address, Message),
    Departed(Address, Option<Error>),
}

/// An endpoint has one only if it is connected, or has named a peer's receive context.
pub(crate) struct Control {
    pub(crate) directory: Directory,
    pub(crate) connection: Option<Connection>,
    post: Sender<News>,
    inbox: Receiver<News>,
}

impl Control {
    pub(crate) fn new(context: &mut Context, connection: Option<Connection>) -> Box<Self> {
        let (post, inbox) = mpsc::channel();
        // A send fails only once the endpoint is closing.
        let sender = post.clone();
        context.register(Handler::Contexts as u8, move |token, answer| {
            let source = token.source();
            _ = sender.send(News::Contexts(source, directory::decode(source, answer.payload)));
        });
        if connection.is_some() {
            let sender = post.clone();
            context.register(Handler::Connection as u8, move |token, message| {
                if let Some(message) = Message::decode(message) {
                    _ = sender.send(News::Connection(token.source(), message));
                }
            });
        }
        Box::new(Self { directory: Directory::default(), connection, post, inbox })
    }

    pub(crate) fn departed(&self, peer: Address, loss: Option<Error>) {
        _ = self.post.send(News::Departed(peer, loss));
    }

    /// Acts on the news, and sends what waits. Tells whether there was any news.
    #[inline(never)]
    pub(crate) fn attend(&mut self, context: &mut Context, done: &mut Completions<'_>) -> bool {
        let mut any = false;
        for news in self.inbox.try_iter() {
            any = true;
            let manager = self.connection.as_mut().map(|it| &mut it.manager);
            match news {
                News::Contexts(peer, addresses) => {
                    self.directory.learn(peer, &addresses, context, done)
                }
                News::Connection(from, message) => {
                    if let Some(manager) = manager {
                        manager.received(from, message);
                    }
                }
                News::Departed(peer, loss) => {
                    self.directory.forget(peer, loss.unwrap_or(Error::Reset), done);
                    if let Some(manager) = manager {
                        manager.departed(peer, loss);
                    }
                }
            }
        }
        any |= self.directory.ask(context, done);
        any | self.connection.as_mut().is_some_and(|it| it.attend(context, done))
    }
}
