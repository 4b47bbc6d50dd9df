//! The cases, by subject.

mod datagrams;
mod devices;
mod endings;
mod fallback;
mod traffic;

pub(crate) const ALL: &[&[crate::harness::Case]] =
    &[traffic::CASES, endings::CASES, datagrams::CASES, devices::CASES, fallback::CASES];
