//! A loom model of a split copy. Writing a line of the ring stands for copying a piece, so the model
//! fails if two sides have the same piece, or the leader returns before the helper's write is visible.

use loom::thread;

use super::super::claims::Claims;
use super::super::layout::{DATA, SLOT};
use super::super::segment::{Ring, Segment};

const PIECES: usize = 3;

fn copy(ring: Ring<'_>, piece: usize) {
    let mut times = [0];
    ring.read(DATA + piece * SLOT, &mut times);
    ring.write(DATA + piece * SLOT, &[times[0] + 1]);
}

#[test]
fn each_piece_is_copied_once_whether_or_not_the_helper_fails() {
    for fails_at in [None, Some(1), Some(2)] {
        loom::model(move || {
            let ours = Segment::default();
            let theirs = ours.clone();
            let helper = thread::spawn(move || {
                let claims = Claims(theirs.outbound());
                while let Some(piece) = claims.take_back(1) {
                    let works = Some(piece) != fails_at;
                    works.then(|| copy(claims.0, piece));
                    claims.finish(works);
                }
            });
            let claims = Claims(ours.outbound());
            let copy_unclaimed =
                || std::iter::from_fn(|| claims.take_front()).for_each(|it| copy(claims.0, it));
            claims.open(PIECES as u16);
            copy(claims.0, 0);
            copy_unclaimed();
            while claims.helper().is_some() {
                thread::yield_now();
            }
            copy_unclaimed();
            for piece in 0..PIECES {
                let mut times = [0];
                claims.0.read(DATA + piece * SLOT, &mut times);
                assert_eq!(times, [1], "piece {piece}");
            }
            helper.join().unwrap();
        });
    }
}
