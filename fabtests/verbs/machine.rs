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

pub(crate) fn counter(name: &str) -> usize {
    total("rdma statistic show", name)
}

/// The bytes that TCP has carried. Soft-RoCE's packets to its own device pass no interface.
pub(crate) fn socket_bytes() -> usize {
    fs::read_to_string("/sys/class/net/lo/statistics/tx_bytes").unwrap().trim().parse().unwrap()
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

/// Starts a child, which runs `body` once messages go both ways without the socket.
pub(crate) fn spawn_met(node: &Node, body: impl FnOnce(Node, Peer)) -> Peer<Child> {
    let peer = node.spawn(|node, parent| {
        while node.recv(1).tag(MEET).done().len > 0 {
            node.mark(parent.addr);
        }
        node.barrier(&parent);
        body(node, parent);
    });
    until("the switch to verbs", || {
        let before = socket_bytes();
        node.send(peer.addr, b"?").tag(MEET).done();
        node.await_mark();
        socket_bytes() == before
    });
    node.send(peer.addr, &[]).tag(MEET).done();
    node.barrier(&peer);
    peer
}

/// As [`spawn_met`], for [`Node::assert_echoes`].
pub(crate) fn spawn_met_echo(node: &Node) -> Peer<Child> {
    spawn_met(node, |node, parent| node.echo(&parent))
}
