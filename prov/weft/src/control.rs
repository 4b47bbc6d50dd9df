//! An endpoint's control plane: connection management, and the lookup of peers' receive contexts.

use std::sync::mpsc::{self, Receiver, Sender};

use weft_core::Completions;

use crate::cm::Cm;
use crate::convert::{Context, Done};
use crate::directory::{self, Directory};
use crate::event::{Event, Handler};

/// An endpoint has one only if it is `FI_EP_MSG`, or has named a peer's receive context.
pub(crate) struct Control {
    pub(crate) directory: Directory,
    pub(crate) cm: Option<Cm>,
    sender: Sender<Event>,
    events: Receiver<Event>,
}

impl Control {
    pub(crate) fn new(context: &mut Context, cm: Option<Cm>) -> Box<Self> {
        let (sender, events) = mpsc::channel();
        // A send fails only once the endpoint is closing.
        let queue = sender.clone();
        context.register(Handler::Contexts as u8, move |token, reply| {
            let source = token.source();
            _ = queue.send(Event::Contexts(source, directory::decode(source, reply.payload)));
        });
        Box::new(Self { directory: Directory::default(), cm, sender, events })
    }

    /// Makes progress on the context, acts on the events that brings, and sends what waits. Returns
    /// whether anything happened.
    #[inline(never)]
    pub(crate) fn progress(&mut self, context: &mut Context, done: &mut Completions<'_>) -> bool {
        let mut moved = context.progress(&mut Done(done, Some(&self.sender)));
        for event in self.events.try_iter() {
            moved = true;
            match event {
                Event::Contexts(peer, addresses) => {
                    self.directory.learn(peer, &addresses, context, done)
                }
                Event::Departed(peer, loss) => {
                    self.directory.departed(peer, loss, done);
                    self.cm.iter_mut().for_each(|cm| cm.departed(loss));
                }
            }
        }
        // An event wakes its own readers. It does not count as work, which would keep each new
        // connection polled for a while.
        self.cm.iter_mut().for_each(|cm| cm.report(context, done));
        moved | self.directory.send_queries(context, done)
    }
}
