//! The cases, by subject.

mod datagrams;
mod devices;
mod endings;
mod fallback;
mod rails;
mod rdma;
mod traffic;

pub(crate) const ALL: &[&[crate::harness::Case]] = &[
    traffic::CASES,
    rdma::CASES,
    endings::CASES,
    datagrams::CASES,
    devices::CASES,
    rails::CASES,
    fallback::CASES,
];
