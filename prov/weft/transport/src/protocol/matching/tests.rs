//! Both queues against the model of a plain list.

use std::net::SocketAddr;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Address, Queue};

#[derive(Clone, Debug)]
enum Step {
    Post(Selector),
    Arrive(Envelope),
    Peek(Selector),
    Cancel(usize),
    Lose(Address),
}

fn source() -> impl Strategy<Value = Address> + Clone {
    (1..4u16).prop_map(|port| SocketAddr::from(([127, 0, 0, 1], port)).into())
}

/// Mostly exact, so that both queues grow long, and with more masks than there are indexes.
fn selector() -> impl Strategy<Value = Selector> {
    let ignore = prop_oneof![12 => Just(0), 3 => 0..16u64, 1 => Just(u64::MAX)];
    (0..64u64, ignore, proptest::option::weighted(0.8, source()))
        .prop_map(|(tag, ignore, source)| Selector { queue: Queue::Tagged, tag, ignore, source })
}

fn step() -> impl Strategy<Value = Step> {
    let envelope =
        (0..64u64, source()).prop_map(|(tag, source)| Envelope { source, tag, data: None, len: 0 });
    prop_oneof![
        100 => selector().prop_map(Step::Post),
        100 => envelope.prop_map(Step::Arrive),
        20 => selector().prop_map(Step::Peek),
        10 => (0..1500usize).prop_map(Step::Cancel),
        1 => source().prop_map(Step::Lose),
    ]
}

fn take_first<T>(
    list: &mut Vec<(T, usize)>,
    wanted: impl Fn(&(T, usize)) -> bool,
) -> Option<usize> {
    Some(list.remove(list.iter().position(wanted)?).1)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_oldest_match_wins(steps in proptest::collection::vec(step(), 0..1500)) {
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        let mut receives = Vec::<(Selector, usize)>::new();
        let mut messages = Vec::<(Envelope, usize)>::new();
        for (id, step) in steps.into_iter().enumerate() {
            match step {
                Step::Post(selector) => {
                    let expected = take_first(&mut messages, |(message, _)| selector.matches(message));
                    prop_assert_eq!(unexpected.take(&selector).map(|(_, id)| id), expected);
                    if expected.is_none() {
                        posted.push(selector, id);
                        receives.push((selector, id));
                    }
                }
                Step::Arrive(envelope) => {
                    let expected = take_first(&mut receives, |(receive, _)| receive.matches(&envelope));
                    prop_assert_eq!(posted.take(envelope.tag, &envelope.source, |_| None), expected);
                    if expected.is_none() {
                        unexpected.push(envelope, id);
                        messages.push((envelope, id));
                    }
                }
                Step::Peek(selector) => {
                    let expected = messages.iter().map(|entry| entry.0).find(|e| selector.matches(e));
                    prop_assert_eq!(unexpected.peek(&selector), expected);
                }
                Step::Cancel(id) => {
                    let expected = take_first(&mut receives, |entry| entry.1 == id);
                    prop_assert_eq!(posted.remove_first(|&other| other == id), expected);
                }
                Step::Lose(peer) => {
                    let directed = |selector: &Selector| selector.source == Some(peer);
                    let expected = receives.extract_if(.., |entry| directed(&entry.0));
                    let expected: Vec<_> = expected.map(|entry| entry.1).collect();
                    prop_assert_eq!(posted.remove_all(directed), expected);
                }
            }
        }
    }
}
