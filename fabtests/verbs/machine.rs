//! The guest's devices, and what its kernel says of them.

use std::process::Command;
use std::{env, fs};

use crate::harness::*;

/// The tag of the messages by which two nodes meet.
const MEET: u64 = 0x6d65_6574;

pub(crate) fn is_guest() -> bool {
    fs::read_to_string("/proc/sys/kernel/hostname").is_ok_and(|name| name == "weft-guest\n")
}

/// Runs a command of iproute2's, and returns what it printed.
#[track_caller]
pub(crate) fn iproute(command: &str) -> String {
    let mut words = command.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output().expect("starting it");
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The sum over all devices of the number that follows `name` in what `command` prints.
fn total(command: &str, name: &str) -> usize {
    let printed = iproute(command);
    let words: Vec<_> = printed.split_whitespace().collect();
    let counts: Vec<_> = words.windows(2).filter(|pair| pair[0] == name).collect();
    assert!(!counts.is_empty(), "{command} knows no {name}");
    counts.iter().map(|pair| pair[1].parse::<usize>().unwrap()).sum()
}

/// The objects of a kind, such as `qp` or `mr`, that exist.
pub(crate) fn resources(kind: &str) -> usize {
    total("rdma resource", kind)
}

pub(crate) fn connected_qps() -> usize {
    iproute("rdma resource show qp type RC").lines().count()
}

pub(crate) fn counter(name: &str) -> usize {
    total("rdma statistic show", name)
}

/// The bytes that TCP has carried. Soft-RoCE's packets to its own device pass no interface.
pub(crate) fn socket_bytes() -> usize {
    fs::read_to_string("/sys/class/net/lo/statistics/tx_bytes").unwrap().trim().parse().unwrap()
}

/// The ends of TCP connections that some process holds. One that is not accepted has no inode.
pub(crate) fn sockets() -> usize {
    const LISTENING: &str = "0A";
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().skip(1).map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[3] != LISTENING && row[9] != "0").count()
}

/// A counter of the statistics in `log`. Those of devices are left out while they are 0.
pub(crate) fn count(log: &Log, name: &str) -> usize {
    log.stats().expect("a line of statistics").get(name).copied().unwrap_or(0)
}

/// Has the devices behave as these words of `shim.c` say, for this process and its later children.
pub(crate) fn pretend(words: &str) {
    sandbox::set_variable("FABTESTS_DEVICE", words);
}

/// Until this is dropped, `dummy1` is up and on the subnet of `dummy0`, and with it `rxe2`.
pub(crate) struct SecondPort(());

impl SecondPort {
    pub(crate) fn add() -> Self {
        iproute("ip link set dummy1 up");
        iproute("ip address replace 192.0.2.3/24 dev dummy1");
        let gid = || fs::read_to_string("/sys/class/infiniband/rxe2/ports/1/gids/1");
        until("its GID", || gid().is_ok_and(|gid| gid.ends_with("c000:0203\n")));
        Self(())
    }
}

impl Drop for SecondPort {
    fn drop(&mut self) {
        iproute("ip address delete 192.0.2.3/24 dev dummy1");
        iproute("ip link set dummy1 down");
    }
}

/// A second address of `dummy0`, which is GID 2 of `rxe0` until this is dropped.
pub(crate) struct SpareAddress(());

impl SpareAddress {
    pub(crate) fn add() -> Self {
        iproute("ip address replace 192.0.2.2/32 dev dummy0");
        let gid = || fs::read_to_string("/sys/class/infiniband/rxe0/ports/1/gids/2");
        until("its GID", || gid().is_ok_and(|gid| gid.ends_with("c000:0202\n")));
        Self(())
    }
}

impl Drop for SpareAddress {
    fn drop(&mut self) {
        iproute("ip address delete 192.0.2.2/32 dev dummy0");
    }
}

/// Runs `action`, such as the start of a child, with other values of some variables.
pub(crate) fn with_variables<T>(variables: &[(&str, &str)], action: impl FnOnce() -> T) -> T {
    let before: Vec<_> = variables.iter().map(|&(name, _)| (name, env::var(name))).collect();
    variables.iter().for_each(|(name, value)| sandbox::set_variable(name, value));
    let result = action();
    // To weft, an empty variable is not set.
    for (name, value) in before {
        sandbox::set_variable(name, &value.unwrap_or_default());
    }
    result
}

/// Starts a child, which runs `body` once both have closed the socket between them.
pub(crate) fn spawn_met(node: &Node, body: impl FnOnce(Node, Peer)) -> Peer<Child> {
    let before = sockets();
    let peer = node.spawn(|node, parent| {
        node.recv(0).tag(MEET).done();
        node.barrier(&parent);
        body(node, parent);
    });
    node.send(peer.addr, &[]).tag(MEET).flags(FI_DELIVERY_COMPLETE).done();
    node.until("the sockets to go", || sockets() <= before);
    node.barrier(&peer);
    peer
}

/// As [`spawn_met`], for [`Node::assert_echoes`].
pub(crate) fn spawn_met_echo(node: &Node) -> Peer<Child> {
    spawn_met(node, |node, parent| node.echo(&parent))
}

/// Nodes of one process, each with its address of the node that they have met.
pub(crate) type Members = Vec<(Node, fi_addr_t)>;

/// Many peers in one child, since processes are dear in an emulator.
pub(crate) struct Crowd {
    pub(crate) process: Child,
    pub(crate) addresses: Vec<fi_addr_t>,
}

impl Crowd {
    /// Starts a child with `count` nodes. Each side has inserted the other, and sent nothing.
    pub(crate) fn spawn(node: &Node, count: usize, body: impl FnOnce(&mut Members, Pipe)) -> Self {
        let name = node.name();
        let process = Child::spawn(|pipe| {
            let member = |_| {
                let node = Node::open();
                pipe.send(&node.name());
                let parent = node.insert(&name);
                (node, parent)
            };
            body(&mut (0..count).map(member).collect(), pipe);
        });
        Self { addresses: (0..count).map(|_| node.insert(&process.recv())).collect(), process }
    }

    /// The same, but `body` runs once they have met `node`, and no socket is left between them.
    pub(crate) fn meet(node: &Node, count: usize, body: impl FnOnce(&mut Members, Pipe)) -> Self {
        let before = sockets();
        let crowd = Self::spawn(node, count, |members, pipe| {
            listen_all(members, &pipe);
            pipe.send(&[]);
            body(members, pipe);
        });
        let meet = |&dest| node.send(dest, &[]).tag(MEET).flags(FI_DELIVERY_COMPLETE).post();
        node.wait_all(&crowd.addresses.iter().map(meet).collect::<Vec<_>>());
        node.until("the sockets to go", || sockets() <= before);
        crowd.process.barrier();
        crowd
    }
}

/// As [`Node::listen`], with all of `members` making progress.
pub(crate) fn listen_all(members: &Members, pipe: &Pipe) {
    until("the other process", || {
        members.iter().for_each(|(node, _)| node.progress());
        pipe.is_ready()
    });
    pipe.recv();
}
