//! Long transfers that go straight between the buffers of two local processes.

use crate::harness::*;

cases! {
    vectors_move_while_their_sender_does_not_poll [Shm],
    accesses_move_while_their_initiator_does_not_poll [Shm],
    a_stopped_writer_does_not_hold_up_close_or_write_after_it [Shm],
    close_outlasts_a_write_that_is_under_way [Shm],
    a_stopped_helper_does_not_hold_up_a_receive_or_write_after_it [Shm],
    accesses_need_no_cross_memory_attach [Shm],
    a_late_denial_costs_one_access [Shm],
    a_variable_forbids_the_calls [Shm],
}

const LONG: usize = 8 * MIB;

/// Without a standby thread, a side that does not poll does nothing.
fn open() -> Node {
    sandbox::set_variable("FI_WEFT_STANDBY", "no");
    Setup::with(FI_RMA).open()
}

fn vectors_move_while_their_sender_does_not_poll() {
    let node = Node::open();
    let sender = node.spawn(|node, parent| {
        let send = node.send(parent.addr, &pattern(0, LONG)).form(Form::Vector).post();
        parent.recv();
        node.wait(&send);
    });
    node.recv(LONG).form(Form::Vector).done().assert_pattern(0, LONG);
    sender.send(&[]);
    sender.join();
}

fn accesses_move_while_their_initiator_does_not_poll() {
    let node = open();
    let region = node.register_as(&vec![0; LONG], KEY, FI_REMOTE_READ | FI_REMOTE_WRITE, 3);
    let initiator = node.spawn(|node, parent| {
        node.write(parent.at(0), &pattern(0, LONG)).done();
        let write = node.write(parent.at(0), &pattern(1, LONG)).form(Form::Vector).post();
        let read = node.read(parent.at(0), LONG).form(Form::Vector).post();
        node.send(parent.addr, b"behind").form(Form::Inject).post();
        parent.recv();
        assert!(read.has_begun());
        node.wait(&write);
        node.wait(&read).assert_pattern(1, LONG);
    });
    node.recv(6).done();
    assert!(region.contents() == pattern(1, LONG));
    initiator.send(&[]);
    initiator.join();
}

fn a_stopped_writer_does_not_hold_up_close_or_write_after_it() {
    for mode in Disconnect::BOTH {
        let node = open();
        node.set_disconnect(mode);
        let target = node.spawn(|node, parent| {
            let _region = node.register(&vec![1; LONG]);
            holding_first_write(&parent, |released| node.until("the write", released));
        });
        let read = node.read(target.at(0), LONG).post();
        target.recv();
        let (stack, _buffers) = node.into_parts();
        stack.endpoint.close().unwrap();
        let at_close = read.snapshot();
        target.send(&[]);
        target.join();
        assert!(read.snapshot() == at_close, "it was written after close");
    }
}

fn close_outlasts_a_write_that_is_under_way() {
    for mode in Disconnect::BOTH.repeat(5) {
        let node = open();
        node.set_disconnect(mode);
        let target = node.spawn_host(&vec![1; LONG]);
        let read = node.read(target.at(0), LONG).post();
        until("the first bytes", || read.has_begun());
        let (stack, _buffers) = node.into_parts();
        stack.endpoint.close().unwrap();
        let at_close = read.snapshot_from_the_end();
        target.kill();
        assert!(read.snapshot() == at_close, "it was written after close");
    }
}

fn a_stopped_helper_does_not_hold_up_a_receive_or_write_after_it() {
    let node = Node::open();
    let sender = node.spawn(|node, parent| {
        holding_first_write(&parent, |_| {
            while node.recv(1).done().bytes == [1] {
                node.send(parent.addr, &pattern(0, LONG)).done();
            }
        });
    });
    let ask = || {
        let receive = node.recv(LONG).post();
        node.send(sender.addr, &[1]).done();
        receive
    };
    let finish = |receive: Ticket| {
        node.wait(&receive).assert_pattern(0, LONG);
        receive
    };
    // The sender helps only if it has a core at the right moment, and may be late to say that it
    // is held. From then on it answers nothing.
    let (deadline, mut last) = (Deadline::start(), finish(ask()));
    let unanswered = loop {
        deadline.check("the sender to help");
        let next = ask();
        node.until("the message or the sender", || next.is_done() || sender.is_ready());
        if sender.is_ready() {
            node.settle();
        }
        if !next.is_done() {
            break next;
        }
        last = finish(next);
    };
    last.reuse();
    let reused = last.snapshot();
    sender.barrier();
    finish(unanswered);
    assert!(last.snapshot() == reused, "it was written after its completion");
    node.send(sender.addr, &[0]).done();
    sender.join();
}

fn accesses_need_no_cross_memory_attach() {
    sandbox::deny_cross_memory_attach();
    let node = open();
    for reads_first in [false, true] {
        let host = node.spawn_host(&pattern(0, LONG));
        let before = reads_first.then(|| node.read(host.at(0), LONG).post());
        let write = node.write(host.at(0), &pattern(1, LONG)).post();
        node.read(host.at(0), LONG).done().assert_pattern(1, LONG);
        node.wait(&write);
        before.inspect(|read| node.wait(read).assert_pattern(0, LONG));
    }
}

fn a_late_denial_costs_one_access() {
    let node = open();
    let target = node.spawn(|node, parent| {
        let _region = node.register(&[0; LARGE]);
        node.await_mark();
        sandbox::deny_cross_memory_attach();
        parent.send(&[]);
        node.await_mark();
    });
    node.write(target.at(0), &[1; LARGE]).done();
    node.mark(target.addr);
    target.recv();
    assert_eq!(node.write(target.at(0), &[2; LARGE]).error(), libc::EPERM);
    node.write(target.at(0), &pattern(0, LARGE)).done();
    node.read(target.at(0), LARGE).done().assert_pattern(0, LARGE);
    node.mark(target.addr);
    target.join();
}

fn a_variable_forbids_the_calls() {
    let node = open();
    let peer = node.spawn(|node, parent| {
        node.close();
        sandbox::set_variable("FI_WEFT_CMA", "no");
        sandbox::filter(&sandbox::CROSS_MEMORY, libc::SECCOMP_RET_KILL_PROCESS, 0);
        let node = open();
        let _region = node.register(&vec![0; LONG]);
        parent.send(&node.name());
        node.send(node.insert(&parent.name), &node.recv(LONG).done().bytes).done();
        node.await_mark();
    });
    let addr = node.insert(&peer.recv());
    node.send(addr, &pattern(0, LONG)).done();
    node.recv(LONG).done().assert_pattern(0, LONG);
    let at = Remote { peer: addr, ..peer.at(0) };
    node.write(at, &pattern(1, LONG)).done();
    node.read(at, LONG).done().assert_pattern(1, LONG);
    node.mark(addr);
    peer.join();
}
