//! Event queues, apart from connections.

use std::thread;

use weft_client::{EventQueue, Waitable};

use crate::harness::*;

cases! {
    written_events_are_read_in_order,
    sread_times_out,
    sread_sleeps_until_another_thread_writes [Weft],
    the_wait_descriptor_tells_of_an_event [Weft],
    a_bound_queue_stays_open [Weft],
}

fn notify(eq: &EventQueue, data: u64) {
    eq.notify(&fi_eq_entry { fid: eq.fid(), data, ..Default::default() }).unwrap();
}

fn written_events_are_read_in_order() {
    let node = Node::open();
    let eq = EventQueue::open(&node.fabric, FI_WAIT_NONE, FI_WRITE).unwrap();
    (0..100).for_each(|data| notify(&eq, data));
    for data in 0..100_u64 {
        for flags in [FI_PEEK, 0] {
            let event = eq.read(flags).unwrap();
            assert_eq!((event.kind, event.fid), (FI_NOTIFY, eq.fid()));
            assert_eq!(event.data, data.to_ne_bytes());
        }
    }
    assert_eq!([eq.read(0).err(), eq.read_error().err()], [Some(Error(FI_EAGAIN)); 2]);
}

fn sread_times_out() {
    let node = Node::open();
    let eq = EventQueue::open(&node.fabric, FI_WAIT_UNSPEC, 0).unwrap();
    assert_waits_out_its_limit(|ms| assert_eq!(eq.sread(ms).err(), Some(Error(FI_EAGAIN))));
}

fn sread_sleeps_until_another_thread_writes() {
    let node = Node::open();
    let eq = EventQueue::open(&node.fabric, FI_WAIT_UNSPEC, FI_WRITE).unwrap();
    assert_sleeps(|nap| assert!(eq.sread(nap).is_err()));
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| eq.sread(-1).map(|event| event.data));
        let_it_fall_asleep();
        notify(&eq, 7);
        until("the sleeper", || sleeper.is_finished());
        assert_eq!(sleeper.join().unwrap().unwrap(), 7_u64.to_ne_bytes());
    });
}

fn the_wait_descriptor_tells_of_an_event() {
    let node = Node::open();
    let eq = EventQueue::open(&node.fabric, FI_WAIT_FD, FI_WRITE).unwrap();
    let is_signalled = || readable(eq.wait_fd().unwrap(), Default::default());
    for data in 0..2 {
        assert_eq!((node.fabric.trywait(&eq), is_signalled()), (Ok(()), false));
        notify(&eq, data);
        assert_eq!((is_signalled(), node.fabric.trywait(&eq)), (true, Err(Error(FI_EAGAIN))));
        eq.read(0).unwrap();
    }
}

fn a_bound_queue_stays_open() {
    let node = Node::open();
    let eq = EventQueue::open(&node.fabric, FI_WAIT_NONE, 0).unwrap();
    let endpoint = weft_client::Endpoint::open(&node.domain, &node.info).unwrap();
    endpoint.bind(&eq, 0).unwrap();
    let refusal = eq.close().unwrap_err();
    assert_eq!(refusal.error, Error(FI_EBUSY));
    endpoint.close().unwrap();
    refusal.object.close().unwrap();
}
