use std::convert::Infallible;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::IntoBytes;

use super::*;
use crate::link::tcp::frame::cursor;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Seen {
    /// Whether it is streamed, and its payload.
    Frame(bool, Vec<u8>),
    Cursor(u64),
}

impl Seen {
    fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Cursor(offset) => cursor(*offset).as_bytes().to_vec(),
            Self::Frame(streamed, payload) => {
                let flags = if *streamed { LinkFlags::STREAM } else { LinkFlags::NONE };
                [Header::from_parts(1, 0, [0; 2], payload.len()).with(flags).as_bytes(), payload]
                    .concat()
            }
        }
    }
}

fn item() -> impl Strategy<Value = Seen> {
    let frame = |streamed, most: usize| {
        let bytes = |len| (0..len).map(|at| (at % 253) as u8).collect();
        prop_oneof![0..64usize, 0..=most].prop_map(move |len| Seen::Frame(streamed, bytes(len)))
    };
    let cursor = any::<u64>().prop_map(Seen::Cursor);
    prop_oneof![cursor, frame(false, MAX_UNSTREAMED), frame(true, 3 * LARGEST)]
}

/// Parses `stream`, which arrives in pieces of the sizes in `cuts`. It reads no more than `keep`
/// bytes of a payload, as a short receive does.
fn parse(mut stream: &[u8], cuts: &[usize], keep: usize) -> Result<(Vec<Seen>, u64), Violation> {
    let mut cuts = cuts.iter().cycle();
    let mut recv = |into: &mut [u8]| {
        assert!(!into.is_empty(), "a read of nothing looks like the end of the stream");
        let piece = stream.split_off(..into.len().min(stream.len()).min(*cuts.next().unwrap()));
        piece.map_or(0, |piece| (into[..piece.len()].copy_from_slice(piece), piece.len()).1)
    };
    let (mut parser, mut seen, mut payload) = (FrameParser::default(), Vec::new(), Vec::new());
    let mut room = vec![0; keep];
    loop {
        assert!(parser.buffer.capacity() <= LARGEST);
        match parser.peek()? {
            Some(Item::Cursor(offset)) => seen.push(Seen::Cursor(offset)),
            Some(Item::Frame(header)) => {
                let (streamed, wanted) =
                    (header.has(LinkFlags::STREAM), header.len().min(keep - payload.len()));
                let len = parser.read(&mut room[..wanted], &mut recv);
                payload.extend_from_slice(&room[..len]);
                assert!(len == wanted || streamed);
                if len == wanted {
                    parser.consume();
                    seen.push(Seen::Frame(streamed, std::mem::take(&mut payload)));
                }
            }
            None => {
                let Ok((len, _)) = parser.fill(|into| Ok::<_, Infallible>(recv(into)));
                if len == 0 {
                    return Ok((seen, parser.offset));
                }
            }
        }
    }
}

fn cuts() -> impl Strategy<Value = Vec<usize>> {
    vec(prop_oneof![1..50usize, 1..2 * LARGEST], 1..8).prop_map(|cuts| [&cuts[..], &[999]].concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn frames_come_out_as_they_went_in_wherever_the_stream_is_cut(
        mut items in vec(item(), 0..12),
        cuts in cuts(),
        keep in prop_oneof![0..1000usize, Just(3 * LARGEST)],
    ) {
        let stream: Vec<_> = items.iter().flat_map(Seen::bytes).collect();
        for item in &mut items {
            if let Seen::Frame(_, payload) = item {
                payload.truncate(keep);
            }
        }
        prop_assert!(parse(&stream, &cuts, keep) == Ok((items, stream.len() as u64)));
    }

    #[test]
    fn a_damaged_stream_means_the_same_wherever_it_is_cut(
        items in vec(item(), 1..12),
        damage in vec((0..12usize, 0..8usize, any::<u8>()), 1..4),
        cuts in cuts(),
    ) {
        let mut frames: Vec<_> = items.iter().map(Seen::bytes).collect();
        for (frame, at, byte) in damage {
            frames[frame % items.len()][at] = byte;
        }
        let stream = frames.concat();
        prop_assert!(parse(&stream, &cuts, 1000) == parse(&stream, &[usize::MAX], 1000));
    }
}
