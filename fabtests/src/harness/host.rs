//! A process that only lends its memory.

use weft_client::Remote;

use super::{Child, Node, Peer, Region};

/// A child that makes progress for its region, and answers [`Node::inspect`], until it is killed.
pub(crate) type Host = Peer<Child>;

impl Node {
    /// Starts a host with a copy of `contents`.
    pub(crate) fn spawn_host(&self, contents: &[u8]) -> Host {
        self.spawn_host_of(|node| node.register(contents)).0
    }

    /// Starts a host of the region that `register` makes. Returns its key and virtual address too.
    pub(crate) fn spawn_host_of(&self, register: impl FnOnce(&Node) -> Region) -> (Host, Remote) {
        let host = self.spawn(|node, parent| {
            let region = register(&node);
            parent.send_number(region.mr().key());
            parent.send_number(region.address());
            loop {
                node.listen(&parent);
                node.await_mark();
                parent.send(&region.contents());
            }
        });
        let start = Remote { peer: host.addr, key: host.recv_number(), addr: host.recv_number() };
        (host, start)
    }

    /// The host's memory, behind all writes that were posted to it.
    #[track_caller]
    pub(crate) fn inspect(&self, host: &Host) -> Vec<u8> {
        host.send(&[]);
        self.mark(host.addr);
        self.listen(host)
    }
}
