//! What a receive matches, and how that becomes a hash key.

/// The messages that a receive matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern<A> {
    /// The tag to match.
    pub tag: u64,
    /// The bits of the tag that do not count.
    pub ignore: u64,
    /// The only source to match, or any.
    pub source: Option<A>,
}

impl<A: Eq> Pattern<A> {
    /// Whether a message with `tag` from `source` matches.
    #[inline(always)]
    pub fn matches(&self, tag: u64, source: &A) -> bool {
        (self.tag ^ tag) & !self.ignore == 0
            && self.source.as_ref().is_none_or(|only| only == source)
    }
}

/// The parts of a message that a pattern compares. Wildcards cannot be hashed, but patterns with the
/// same mask can: one of them matches a message if both have the same [`key`](Self::key).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mask {
    ignore: u64,
    directed: bool,
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct MatchKey<A> {
    ignore: u64,
    tag: u64,
    source: Option<A>,
}

impl Mask {
    pub(crate) fn of<A>(pattern: &Pattern<A>) -> Self {
        Self { ignore: pattern.ignore, directed: pattern.source.is_some() }
    }

    pub(crate) fn key<A>(self, tag: u64, source: Option<A>) -> MatchKey<A> {
        let source = source.filter(|_| self.directed);
        MatchKey { ignore: self.ignore, tag: tag & !self.ignore, source }
    }
}
