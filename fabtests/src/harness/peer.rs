//! Two processes, each with a node, that know each other.

use std::ops::Deref;

use weft_client::sys::fi_addr_t;

use super::{Child, Node, Pipe, Setup, pattern};

/// The other process: its address, and through `Deref` the pipe to it, or the child itself.
pub(crate) struct Peer<P = Pipe> {
    pub(crate) addr: fi_addr_t,
    pub(crate) name: Vec<u8>,
    pub(crate) process: P,
}

impl<P> Deref for Peer<P> {
    type Target = P;

    fn deref(&self) -> &P {
        &self.process
    }
}

impl Peer<Child> {
    #[track_caller]
    pub(crate) fn join(self) {
        self.process.join();
    }

    /// Kills the process, and returns the address that it had.
    #[track_caller]
    pub(crate) fn kill(self) -> fi_addr_t {
        self.process.kill();
        self.addr
    }
}

impl Node {
    /// Starts a child with a node like this one. Each has inserted the other, and sent nothing.
    pub(crate) fn spawn(&self, body: impl FnOnce(Node, Peer)) -> Peer<Child> {
        self.spawn_with(Setup { listen: None, ..self.setup }, body)
    }

    /// As [`Node::spawn`], with a node of another kind.
    pub(crate) fn spawn_with(&self, setup: Setup, body: impl FnOnce(Node, Peer)) -> Peer<Child> {
        let name = self.name();
        let process = Child::spawn(|process| {
            let node = setup.open();
            let parent = Peer { addr: node.insert(&name), name, process };
            parent.send(&node.name());
            // A thread of the parent's provider could else handle our first operation as a stranger's.
            parent.recv();
            body(node, parent);
        });
        let name = process.recv();
        let addr = self.insert(&name);
        process.send(&[]);
        Peer { addr, name, process }
    }

    /// Starts a child that answers [`Node::assert_echoes`], until it is killed.
    pub(crate) fn spawn_echo(&self) -> Peer<Child> {
        self.spawn(|node, parent| node.echo(&parent))
    }

    fn echo_sizes(&self) -> [usize; ECHO_SIZES.len()] {
        ECHO_SIZES.map(|len| len.min(self.info.ep().max_msg_size))
    }

    /// Sleeps until `asker` writes to the pipe, then answers [`Node::assert_echoes`], for ever.
    pub(crate) fn echo(&self, asker: &Peer) {
        while asker.next().is_some() {
            for len in self.echo_sizes() {
                let bytes = self.recv(len).tag(ECHO).done().bytes;
                self.send(asker.addr, &bytes).tag(ECHO).done();
            }
            self.barrier(asker);
        }
    }

    /// Checks that small and large messages travel to an echo and back.
    #[track_caller]
    pub(crate) fn assert_echoes(&self, echo: &Peer<Child>) {
        echo.send(&[]);
        for len in self.echo_sizes() {
            let answer = self.recv(len).tag(ECHO).post();
            self.send(echo.addr, &pattern(len, len)).tag(ECHO).done();
            self.wait(&answer).assert_pattern(len, len);
        }
        self.barrier(echo);
    }
}

const ECHO: u64 = 0x6563_686f;
const ECHO_SIZES: [usize; 2] = [8, super::LARGE];

/// Runs two processes side by side. Both make progress until both have finished.
pub(crate) fn pair(setup: Setup, one: impl FnOnce(&Node, &Peer), other: impl FnOnce(&Node, &Peer)) {
    fn side(setup: Setup, process: Pipe, body: impl FnOnce(&Node, &Peer)) {
        let node = setup.open();
        process.send(&node.name());
        let name = process.recv();
        let peer = Peer { addr: node.insert(&name), name, process };
        peer.barrier();
        body(&node, &peer);
        node.barrier(&peer);
        node.close();
    }
    let (ours, theirs) = Pipe::pair();
    // A plain fork, since nothing is open but the pipe.
    let child = Child::fork(|_| side(setup, theirs, one));
    side(setup, ours, other);
    child.join();
}
