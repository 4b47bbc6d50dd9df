//! Both queues against the model of a plain list, and the cost of their searches.

use std::cell::Cell;
use std::hash::{Hash, Hasher};
use std::iter;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{Pattern, Posted, Unexpected};

/// Receives share this many ids, so that a cancel has to pick the oldest.
const IDS: u64 = 200;

#[derive(Clone, Debug)]
enum Step {
    Post(Pattern<u8>),
    Arrive(u64, u8),
    Peek(Pattern<u8>),
    Cancel(u64),
    RemoveFirst(u64),
    Lose(u8),
    Purge(u64),
    TakeWhere(Pattern<u8>, u64),
}

/// Mostly exact, so that both queues grow long, and with more masks than there are indexes.
fn pattern() -> impl Strategy<Value = Pattern<u8>> {
    let ignore = prop_oneof![12 => Just(0), 3 => 0..16u64, 1 => Just(u64::MAX)];
    (0..64u64, ignore, proptest::option::weighted(0.8, 0..3u8))
        .prop_map(|(tag, ignore, source)| Pattern { tag, ignore, source })
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        100 => pattern().prop_map(Step::Post),
        100 => (0..64u64, 0..3u8).prop_map(|(tag, source)| Step::Arrive(tag, source)),
        20 => pattern().prop_map(Step::Peek),
        10 => (0..IDS).prop_map(Step::Cancel),
        3 => (0..IDS).prop_map(Step::RemoveFirst),
        1 => (0..3u8).prop_map(Step::Lose),
        1 => (0..IDS).prop_map(Step::Purge),
        1 => (pattern(), 0..2u64).prop_map(|(pattern, parity)| Step::TakeWhere(pattern, parity)),
    ]
}

fn take_first<T>(list: &mut Vec<T>, wanted: impl FnMut(&T) -> bool) -> Option<T> {
    Some(list.remove(list.iter().position(wanted)?))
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
        let mut receives = Vec::<(Pattern<u8>, u64)>::new();
        let mut messages = Vec::<(u64, u8, u64)>::new();
        for (number, step) in (0..).zip(steps) {
            match step {
                Step::Post(pattern) => {
                    let expected = take_first(&mut messages, |it| pattern.matches(it.0, &it.1));
                    let fast = unexpected.pop_front_if(&pattern, |_| number % 2 == 0);
                    prop_assert_eq!(fast.or_else(|| unexpected.take(&pattern)), expected);
                    if expected.is_none() {
                        posted.push(pattern, number);
                        receives.push((pattern, number));
                    }
                }
                Step::Arrive(tag, source) => {
                    let expected = take_first(&mut receives, |it| it.0.matches(tag, &source));
                    let (mut message, mut fast) = ((number % 2 == 0).then_some(()), None);
                    posted.take_in_order::<false, _, _>(
                        &mut message,
                        |message, pattern, _| message.take().filter(|()| pattern.matches(tag, &source)),
                        |_, receive, ()| fast = Some(receive),
                    );
                    let taken = fast.or_else(|| posted.take(tag, &source, |_| None));
                    prop_assert_eq!(taken, expected.map(|it| it.1));
                    if expected.is_none() {
                        unexpected.push(tag, source, number);
                        messages.push((tag, source, number));
                    }
                }
                Step::Peek(pattern) => {
                    let expected = messages.iter().find(|it| pattern.matches(it.0, &it.1));
                    prop_assert_eq!(unexpected.peek(&pattern), expected);
                }
                Step::Cancel(id) => {
                    let expected = take_first(&mut receives, |it| it.1 % IDS == id);
                    prop_assert_eq!(posted.cancel(id, |it| it % IDS), expected.map(|it| it.1));
                }
                Step::RemoveFirst(id) => {
                    let expected = take_first(&mut receives, |it| it.1 % IDS == id).map(|it| it.1);
                    prop_assert_eq!(posted.remove_first(|it| it % IDS == id), expected);
                }
                Step::Lose(peer) => {
                    let expected = receives.extract_if(.., |it| it.0.source == Some(peer));
                    let removed = iter::from_fn(|| posted.remove_directed(peer));
                    prop_assert!(removed.eq(expected.map(|it| it.1)));
                }
                Step::Purge(id) => {
                    let expected = messages.extract_if(.., |it| it.2 % IDS == id);
                    prop_assert!(iter::from_fn(|| unexpected.take_by_id(id, |it| it % IDS)).eq(expected));
                }
                Step::TakeWhere(pattern, parity) => {
                    let accept = |message: &u64| message % 2 == parity;
                    let expected = take_first(&mut messages, |it| pattern.matches(it.0, &it.1) && accept(&it.2));
                    prop_assert_eq!(unexpected.peek_where(&pattern, accept), expected.as_ref());
                    prop_assert_eq!(unexpected.take_where(&pattern, accept), expected);
                }
            }
            prop_assert_eq!(posted.is_empty(), receives.is_empty());
            prop_assert_eq!((unexpected.len(), unexpected.is_empty()), (messages.len(), messages.is_empty()));
        }
    }
}

thread_local!(static VISITS: Cell<u64> = const { Cell::new(0) });

fn visit(value: u64) -> u64 {
    VISITS.set(VISITS.get() + 1);
    value
}

/// A source that counts how often it is compared or hashed.
#[derive(Clone, Copy, Eq)]
struct Counted(u64);

impl PartialEq for Counted {
    fn eq(&self, other: &Self) -> bool {
        visit(self.0) == other.0
    }
}

impl Hash for Counted {
    fn hash<H: Hasher>(&self, state: &mut H) {
        visit(self.0).hash(state);
    }
}

#[test]
fn removal_from_a_long_queue_visits_a_few_receives_in_any_order() {
    const COUNT: u64 = 10_000;
    type Removal = fn(&mut Posted<Counted, u64>, u64) -> Option<u64>;
    let removals: [Removal; 3] = [
        |posted, n| posted.cancel(n, |&id| visit(id)),
        |posted, n| posted.remove_directed(Counted(n)),
        |posted, n| posted.take(0, &Counted(n), |_| None),
    ];
    for (remove, stride) in removals.into_iter().flat_map(|it| [(it, COUNT - 1), (it, 7919)]) {
        let mut posted = Posted::default();
        for n in 0..COUNT {
            posted.push(Pattern { tag: 0, ignore: 0, source: Some(Counted(n)) }, n);
        }
        VISITS.set(0);
        for n in (1..=COUNT).map(|n| n * stride % COUNT) {
            assert_eq!(remove(&mut posted, n), Some(n));
        }
        assert!(VISITS.get() < 10 * COUNT, "{} visits", VISITS.get());
    }
}
