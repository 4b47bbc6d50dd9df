//! Operations, from the call to the completion.

use weft_sys::*;

use super::rig::Rig;
use crate::atomic::{Atomic, Form};
use crate::completion::bindings::Connection;
use crate::completion::cq::Entry;
use crate::domain::mr::region::{REMOTE, Region};
use crate::sync::lock;
use crate::worker::eq::EqHandle;
use crate::{Access, CmEvent, ConnRequest, Errno, Level, Target, Visit};

#[test]
fn a_vector_is_walked_by_its_pieces() {
    let mut rig = Rig::new();
    rig.post(&[(4, 2), (9, 0), (20, 3)], FI_SEND | FI_DELIVERY_COMPLETE).unwrap();
    let (op, level) = rig.held(|it| it.sends.remove(0));
    assert_eq!((op.len(), level), (5, Level::Delivery));
    let chunks: [&[u8]; 4] = [&[4, 5], &[20, 21, 22], &[22], &[]];
    assert_eq!([0, 2, 4, 5].map(|offset| op.chunk(offset)), chunks);
}

#[test]
fn an_injected_buffer_is_free_on_return() {
    let mut rig = Rig::new();
    rig.post(&[(4, 2), (20, 1)], FI_SEND | FI_INJECT).unwrap();
    rig.memory.fill(0);
    assert_eq!(rig.held(|it| it.sends.remove(0)).0.chunk(0), [4, 5, 20]);
    assert_eq!(rig.post(&[(0, 9)], FI_SEND | FI_INJECT), Err(Errno::MSGSIZE));
}

#[test]
fn what_the_provider_lacks_never_reaches_it() {
    let mut rig = Rig::new();
    assert_eq!(rig.post(&[], FI_SEND | FI_MATCH_COMPLETE), Err(Errno::BADFLAGS));
    assert_eq!(rig.post(&[], FI_RECV | FI_PEEK), Err(Errno::BADFLAGS));
    assert_eq!(rig.post(&[(0, 8), (8, 8)], FI_MULTI_RECV), Err(Errno::INVAL));
    rig.av.remove(&[0]).unwrap();
    assert_eq!(rig.post(&[], FI_SEND), Err(Errno::INVAL));
    assert!(rig.held(|it| it.sends.is_empty() && it.recvs.is_empty()));
}

#[test]
fn selective_completion_hides_success_but_not_failure() {
    let mut rig = Rig::new();
    for flags in [0, FI_COMPLETION, 0] {
        rig.post(&[], FI_SEND | flags).unwrap();
    }
    let [silent, reported, failed] = [(); 3].map(|()| rig.held(|it| it.sends.remove(0)).0);
    rig.done(|it| it.sent(silent));
    rig.done(|it| it.sent(reported));
    rig.done(|it| it.send_failed(failed, Errno::IO.into()));
    let entry = Entry::bare(1, FI_MSG | FI_SEND);
    assert_eq!(rig.entries(), [(entry, None), (entry, Some((Errno::IO, 0)))]);
    assert_eq!(rig.counts(), [2, 1]);
}

#[test]
fn a_truncation_tells_what_fitted_and_what_did_not() {
    let mut rig = Rig::new();
    rig.post(&[(0, 8)], FI_RECV).unwrap();
    let mut op = rig.take_recv();
    assert!(op.carve(1).is_none());
    rig.deliver(op, 11);
    let (entry, failure) = rig.entries().remove(0);
    assert_eq!((entry.len, entry.source, failure), (8, 0, Some((Errno::TRUNC, 3))));
}

#[test]
fn a_multi_receive_buffer_is_freed_by_whichever_piece_ends_last() {
    let mut rig = Rig::new();
    rig.post(&[(0, 64)], FI_MULTI_RECV | FI_COMPLETION).unwrap();
    let mut rest = rig.take_recv();
    let [mut first, empty, second] = [40, 0, 8].map(|len| rest.carve(len).unwrap());
    assert!(rest.carve(1).is_none() && first.carve(1).is_none());
    rig.deliver(rest, 1);
    rig.deliver(second, 8);
    rig.done(|it| it.recv_failed(empty, Errno::IO.into()));
    rig.deliver(first, 40);
    assert_eq!(
        rig.receives(),
        [
            (48, 1, None, false),
            (40, 8, None, false),
            (40, 0, Some(Errno::IO), false),
            (0, 40, None, true)
        ]
    );
    assert_eq!(rig.counts(), [3, 1]);
    assert!(rig.done(|it| it.bindings.multi_recvs.is_empty()));
}

#[test]
fn a_silent_multi_receive_buffer_still_reports_its_release() {
    let mut rig = Rig::new();
    rig.post(&[(0, 64)], FI_MULTI_RECV).unwrap();
    let mut rest = rig.take_recv();
    let piece = rest.carve(40).unwrap();
    rig.deliver(piece, 40);
    rig.deliver(rest, 20);
    assert_eq!(rig.receives(), [(40, 20, None, true)]);
}

#[test]
fn a_cancellation_waits_for_the_pieces_in_flight() {
    let mut rig = Rig::new();
    rig.post(&[(0, 64)], FI_MULTI_RECV | FI_COMPLETION).unwrap();
    let piece = rig.held(|it| it.recvs[0].carve(8)).unwrap();
    rig.endpoint().cancel(1);
    assert_eq!(rig.receives(), []);
    rig.deliver(piece, 8);
    assert_eq!(rig.receives(), [(0, 8, None, false), (8, 0, Some(Errno::CANCELED), true)]);
}

#[test]
fn a_shared_receive_under_way_fails_at_close_though_another_was_cancelled() {
    let mut rig = Rig::sharing();
    rig.post(&[(0, 8)], FI_RECV).unwrap();
    rig.srx.as_ref().unwrap().cancel(1);
    rig.held(|it| it.unexpected.push(8));
    assert_eq!(rig.counts(), [0, 1]);
    rig.post(&[(8, 8)], FI_RECV).unwrap();
    rig.close();
    let failed = |at, errno| (at, 0, Some(errno), false);
    assert_eq!(rig.receives(), [failed(0, Errno::CANCELED), failed(8, Errno::CONNRESET)]);
}

/// If any seemed to be under way, its close would first disconnect every peer.
#[test]
fn an_endpoint_holds_no_shared_piece_that_has_ended() {
    let mut rig = Rig::sharing();
    rig.held(|it| it.unexpected = vec![8; 2]);
    rig.post(&[(0, 64)], FI_MULTI_RECV).unwrap();
    assert_eq!(rig.receives(), []);
    for held in [2, 1] {
        assert_eq!(rig.done(|it| it.bindings.rx.loans.count()), held);
        let piece = rig.take_recv();
        rig.deliver(piece, 8);
    }
    assert_eq!(rig.done(|it| it.bindings.rx.loans.count()), 0);
}

#[test]
fn a_removed_address_is_forgotten_only_where_it_was_used() {
    let mut rig = Rig::new();
    rig.av.extend(|table| table.insert(([127, 0, 0, 1], 8).into())).unwrap();
    (0..100).for_each(|_| rig.post(&[(0, 8)], FI_SEND).unwrap());
    rig.av.remove(&[1, 0]).unwrap();
    assert_eq!(rig.held(|it| it.forgotten.clone()), [0]);
    assert_eq!(rig.post(&[(0, 8)], FI_SEND), Err(Errno::INVAL));
}

/// Registers the first 8 bytes of the memory under key 7, and lets peers reach them.
fn register(rig: &mut Rig, access: u64) {
    let iov = iovec { iov_base: rig.memory.as_mut_ptr().cast(), iov_len: 8 };
    // SAFETY: the memory outlives the endpoint, which alone reaches it.
    let region = unsafe { Region::new(&[iov], access, false) }.unwrap();
    rig.domain.regions.insert(region, Some(7)).unwrap();
    rig.done(|it| it.bindings.remote_access = access);
    rig.done(|it| it.bindings.remote_kinds = FI_RMA | FI_ATOMIC);
}

#[test]
fn a_handle_does_not_reach_the_next_region_of_its_key() {
    let (mut rig, target) = (Rig::new(), Target { key: 7, offset: 0 });
    register(&mut rig, REMOTE);
    let old = rig.done(|it| it.permit(target, Access::Read, 8)).unwrap();
    assert!(rig.done(|it| it.readable(old, 0, 8).is_some()));
    rig.domain.regions.remove(7);
    assert_eq!(rig.done(|it| it.permit(target, Access::Read, 8)), None);
    register(&mut rig, REMOTE);
    let new = rig.done(|it| it.permit(target, Access::Read, 8)).unwrap();
    assert_eq!(
        [old, new].map(|handle| rig.done(|it| it.readable(handle, 0, 8).is_some())),
        [false, true]
    );
}

#[test]
fn an_atomic_that_does_not_fetch_gives_nothing_back() {
    let mut rig = Rig::new();
    register(&mut rig, FI_REMOTE_WRITE);
    let visit = Visit {
        source: rig.endpoint().address(),
        target: Target { key: 7, offset: 5 },
        data: None,
    };
    let (sum, mut result) = (Atomic::new(Form::Base, FI_UINT8, FI_SUM).unwrap().code(), [0]);
    assert!(!rig.done(|it| it.atomic(visit, sum, &[1], &mut result)));
    assert!(rig.done(|it| it.atomic(visit, sum, &[1], &mut [])));
    assert_eq!((result, rig.memory[5]), ([0], 6));
}

/// An event queue takes the owner of a request for a passive endpoint.
#[test]
fn a_connected_endpoint_raises_no_request() {
    let (rig, eq) = (Rig::new(), EqHandle::new());
    rig.done(|it| it.bindings.connection = Some(Connection::default()));
    eq.attach(&rig.domain, rig.endpoint(), 0);
    let peer = rig.endpoint().address();
    rig.done(|it| it.connection(CmEvent::Requested(ConnRequest { peer, id: 0 }, vec![])));
    rig.done(|it| it.connection(CmEvent::Connected(peer, vec![])));
    let mut events = lock(&eq.queue.events);
    assert!(!events.is_empty());
    events.pop_front();
    assert!(events.is_empty());
}

#[test]
fn a_receive_at_a_member_finds_what_its_shared_context_has_claimed() {
    let mut rig = Rig::sharing();
    rig.held(|it| it.unexpected.push(8));
    assert_eq!(rig.receives(), []);
    assert!(rig.held(|it| it.unexpected.is_empty()));
    let srx = rig.srx.take();
    rig.post(&[(0, 8)], FI_RECV).unwrap();
    rig.srx = srx;
    rig.post(&[(8, 8)], FI_RECV).unwrap();
    assert_eq!(rig.held(|it| it.claimed), 1);
    assert_eq!(rig.take_recv().buffers.address(), rig.memory.as_ptr().addr());
}
