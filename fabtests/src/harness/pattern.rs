//! Reproducible bytes and choices.

/// A seeded generator.
pub(crate) struct Random(fastrand::Rng);

impl Random {
    pub(crate) fn new(seed: usize) -> Self {
        Self(fastrand::Rng::with_seed(seed as u64))
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0.usize(..bound)
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// Bytes that depend on the seed and on their place. A shorter pattern begins a longer one.
pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(size_of::<u64>())];
    Random::new(seed).0.fill(&mut bytes);
    bytes.truncate(len);
    bytes
}
