//! loom models of the ring, and of sleep and wake-up in the channel.

mod claims;

use std::net::SocketAddr;
use std::sync::Arc;

use loom::sync::Mutex;
use loom::thread;

use super::channel::ShmChannel;
use super::doorbell::Doorbell;
use super::ring::{Reader, Writer};
use super::segment::Segment;
use crate::Level;
use crate::link::api::{Channel, Header, LinkFlags, Parked};
use crate::table::Key;

fn header(number: usize, len: usize) -> Header {
    Header::from_parts(1, 0, [number as u64, 0], len).with(LinkFlags::MESSAGE)
}

/// Each length is a frame. The ring has two slots and room for two long payloads, so both wrap.
fn pass_through_the_ring(lengths: &'static [usize]) {
    loom::model(move || {
        let ours = Segment::default();
        let theirs = ours.clone();
        let writing = thread::spawn(move || {
            let mut writer = Writer::default();
            for (number, &len) in lengths.iter().enumerate() {
                let (header, payload) = (header(number, len), vec![number as u8 + 1; len]);
                while writer.write(theirs.outbound(), &header, &payload, 0).is_err() {
                    thread::yield_now();
                }
            }
            assert!(!writer.corrupt);
        });
        let (mut reader, ring) = (Reader::default(), ours.outbound());
        for (number, &len) in lengths.iter().enumerate() {
            let header = loop {
                match reader.peek(ring).unwrap() {
                    Some(header) => break header,
                    None => thread::yield_now(),
                }
            };
            assert_eq!((header.args()[0], header.len()), (number as u64, len));
            let mut payload = vec![0; len];
            reader.read(ring, &mut payload);
            assert_eq!(payload, vec![number as u8 + 1; len]);
            reader.consume();
            reader.release(ring);
        }
        writing.join().unwrap();
    });
}

#[test]
fn short_frames_arrive_whole_and_in_order() {
    pass_through_the_ring(&[8, 0, 32]);
}

/// The first frame opens the writer's fast path, and the third wraps the ring.
#[test]
fn so_they_do_by_the_inline_path() {
    loom::model(|| {
        let ours = Segment::default();
        let theirs = ours.clone();
        let writing = thread::spawn(move || {
            let (mut writer, ring) = (Writer::default(), theirs.outbound());
            for number in 0..4 {
                let (header, payload) = (header(number, 8), [number as u8 + 1; 8]);
                if writer.has_inline_room(payload.len()) {
                    writer.write_inline(ring, &header, &payload);
                    continue;
                }
                while writer.write(ring, &header, &payload[..], 0).is_err() {
                    thread::yield_now();
                }
            }
        });
        let (mut reader, ring) = (Reader::default(), ours.outbound());
        for number in 0..4 {
            let header = loop {
                match reader.peek_inline(ring) {
                    Some(header) => break header,
                    None => thread::yield_now(),
                }
            };
            let mut payload = [0; 8];
            reader.take_inline(ring, &mut payload);
            assert_eq!((header.args()[0], payload), (number, [number as u8 + 1; 8]));
            reader.release(ring);
        }
        writing.join().unwrap();
    });
}

#[test]
fn long_payloads_are_not_overwritten_before_they_are_read() {
    pass_through_the_ring(&[64, 128, 128, 64]);
}

/// The two ends of a channel, and the doorbell of the first, which is the real socket.
fn channel() -> (ShmChannel, ShmChannel, Arc<Doorbell>) {
    let [near, far] = [(); 2].map(|()| Arc::new(Doorbell::bind(fastrand::u64(1..)).unwrap()));
    let (segment, key) = (Segment::default(), Key::from_bits(0));
    let peer = SocketAddr::from(([127, 0, 0, 1], 1)).into();
    let connecting = ShmChannel::new(segment.clone(), peer, near.clone(), key);
    (connecting, ShmChannel::new(segment.reversed(), peer, far, key), near)
}

fn has_rung(doorbell: &Doorbell) -> bool {
    let mut rung = Vec::new();
    doorbell.drain(&mut rung);
    !rung.is_empty()
}

/// What a side is about to sleep for.
#[derive(Clone, Copy)]
enum Awaiting {
    Frame,
    Room,
    Completion,
    HangUp,
}

/// Parks one side while the other publishes what it waits for.
///
/// The memory model has no clock, so the grace period rests on one assumption: a store reaches all
/// processors within it. The model states that with a lock, which the peer holds while it
/// publishes, and which the sleeper takes before its second check. The first check races with the
/// peer unprotected.
fn park_beside(awaiting: Awaiting, busy_polls: bool, checks_again: bool) {
    loom::model(move || {
        let (mut sleeper, mut peer, doorbell) = channel();
        if busy_polls {
            (0..64).for_each(|_| sleeper.release());
        }
        let send = |channel: &mut ShmChannel| channel.write(header(0, 0), &[][..], Level::Delivery);
        match awaiting {
            Awaiting::Frame | Awaiting::HangUp => {}
            Awaiting::Room => while send(&mut sleeper).is_ok() {},
            Awaiting::Completion => {
                let token = send(&mut sleeper).unwrap().unwrap();
                assert!(!sleeper.is_complete(token));
            }
        }
        let instant = Arc::new(Mutex::new(()));
        let same = Arc::clone(&instant);
        let acting = thread::spawn(move || {
            let _instant = same.lock().unwrap();
            if let Awaiting::Frame = awaiting {
                send(&mut peer).unwrap();
            } else if let Awaiting::HangUp = awaiting {
                peer.hang_up();
            } else {
                peer.peek().unwrap().unwrap();
                peer.consume();
                peer.release();
            }
            peer
        });
        let mut parked = sleeper.park();
        if matches!(parked, Parked::For(_)) && checks_again {
            drop(instant.lock().unwrap());
            parked = sleeper.park();
        }
        let _peer = acting.join().unwrap();
        assert!(parked == Parked::No || has_rung(&doorbell), "the wake-up is lost");
    });
}

const ALL: [Awaiting; 4] =
    [Awaiting::Frame, Awaiting::Room, Awaiting::Completion, Awaiting::HangUp];

#[test]
fn a_sleeper_sees_the_event_or_is_rung() {
    ALL.into_iter().for_each(|awaiting| park_beside(awaiting, false, false));
}

#[test]
fn a_sleeper_that_waived_the_fence_sees_the_event_at_its_second_check_or_is_rung() {
    ALL.into_iter().for_each(|awaiting| park_beside(awaiting, true, true));
}

/// Shows that the model can find the race that the second check prevents.
#[test]
#[should_panic(expected = "the wake-up is lost")]
fn without_the_second_check_a_wake_up_is_lost() {
    park_beside(Awaiting::Frame, true, false);
}
