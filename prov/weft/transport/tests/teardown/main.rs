//! Peers, active messages and flow control through the transport's own API, on real links.

mod active;
mod buffers;
mod churn;
mod flow;
mod peers;
mod short;

#[allow(dead_code, reason = "the TCP tests use the rest")]
#[path = "../tcp/log.rs"]
mod log;
#[allow(dead_code, reason = "the TCP tests use the rest")]
#[path = "../tcp/node.rs"]
mod node;

use weft_transport::{Address, Counters, Disconnect, LinkKind};

use self::node::Node;

const LINKS: [LinkKind; 2] = [LinkKind::Shm, LinkKind::Tcp];
const MODES: [Disconnect; 2] = [Disconnect::Notify, Disconnect::Force];

fn nodes<const N: usize>(link: LinkKind) -> [Node; N] {
    std::array::from_fn(|_| Node::with(|config| config.links = vec![link]))
}

/// A node on a loopback address of its own, so that no other test can take its port once it closes.
fn restartable(link: LinkKind, host: u8) -> Node {
    Node::with(|config| {
        config.links = vec![link];
        config.listen.set_ip([127, 0, 1, host].into());
    })
}

impl Node {
    fn peers(&self) -> Vec<Address> {
        self.context.peers().addresses()
    }

    /// The counters of the one link that it used.
    fn close(self, how: Disconnect) -> Counters {
        let stats = self.context.close(how);
        assert!(stats.len() <= 1, "{stats:?}");
        stats.into_values().next().unwrap_or_default()
    }
}
