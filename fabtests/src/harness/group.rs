//! Many processes that run the same code.

use weft_client::sys::fi_addr_t;

use super::{Child, Node, Pipe, pattern, sandbox};

/// One process's place in a group.
pub(crate) struct Rank {
    pub(crate) index: usize,
    pub(crate) count: usize,
    coordinator: Pipe,
}

impl Rank {
    /// Gives `part` to all ranks, and returns all their parts in order. It makes no progress.
    pub(crate) fn gather(&self, part: &[u8]) -> Vec<Vec<u8>> {
        self.coordinator.send(part);
        self.parts()
    }

    /// Inserts the nodes of all ranks, in order.
    pub(crate) fn meet(&self, node: &Node) -> Vec<fi_addr_t> {
        self.gather(&node.name()).iter().map(|name| node.insert(name)).collect()
    }

    /// Calls `progress` until all ranks have called this.
    #[track_caller]
    pub(crate) fn barrier(&self, mut progress: impl FnMut()) {
        self.coordinator.send(&[]);
        super::until("the other ranks", || {
            progress();
            self.coordinator.is_ready()
        });
        self.parts();
    }

    /// The other ranks, beginning with the next.
    pub(crate) fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let Self { index, count, .. } = *self;
        (1..count).map(move |step| (index + step) % count)
    }

    fn parts(&self) -> Vec<Vec<u8>> {
        (0..self.count).map(|_| self.coordinator.recv()).collect()
    }
}

/// Runs `body` in `count` processes, and waits for all to succeed.
pub(crate) fn group(count: usize, body: impl Fn(&Rank)) {
    sandbox::load_providers();
    let start = |index| Child::spawn(|coordinator| body(&Rank { index, count, coordinator }));
    let ranks: Vec<_> = (0..count).map(start).collect();
    while let Some(parts) = ranks.iter().map(|rank| rank.next()).collect::<Option<Vec<_>>>() {
        for rank in &ranks {
            parts.iter().for_each(|part| rank.send(part));
        }
    }
    ranks.into_iter().for_each(Child::join);
}

/// Sends a message of each of `lens` to every other rank, and checks theirs and their order.
pub(crate) fn all_to_all(node: &Node, rank: &Rank, lens: &[usize]) {
    let addresses = rank.meet(node);
    let messages = || {
        lens.iter()
            .enumerate()
            .flat_map(|(n, &len)| rank.others().map(move |other| (other, n, len)))
    };
    let seed = |from: usize, to: usize, n: usize| (n * rank.count + from) * rank.count + to;
    let send = |(other, n, len)| {
        let payload = pattern(seed(rank.index, other, n), len);
        node.send(addresses[other], &payload).tag(rank.index as u64).post()
    };
    let sends: Vec<_> = messages().map(send).collect();
    let receive = |(other, _, len)| node.recv(len).tag(other as u64).post();
    let receives: Vec<_> = messages().map(receive).collect();
    for ((other, n, len), receive) in messages().zip(&receives) {
        node.wait(receive).assert_pattern(seed(other, rank.index, n), len);
    }
    node.wait_all(&sends);
}
