//! The cases, by subject.

mod endings;
mod fallback;
mod traffic;

pub(crate) const ALL: &[&[crate::harness::Case]] =
    &[traffic::CASES, endings::CASES, fallback::CASES];
