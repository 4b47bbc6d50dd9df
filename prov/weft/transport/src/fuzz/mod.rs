//! Harnesses that turn any bytes into a peer's misbehaviour, and panic if it does harm. The fuzzer
//! feeds them, and so do seeded tests.

mod receive;
mod tape;

pub use self::receive::receive;
pub use crate::link::stream;

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn seeded() -> ProptestConfig {
        let (cases, rng_seed) = (3000, RngSeed::Fixed(1));
        ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn arbitrary_frames_cost_their_connection_at_most(input in vec(any::<u8>(), 0..1500)) {
            super::receive(&input);
        }

        #[test]
        fn a_stream_parses_alike_however_it_is_cut(input in vec(any::<u8>(), 0..400)) {
            super::stream(&input);
        }
    }
}
