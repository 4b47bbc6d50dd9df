//! The cases, by subject. Those in `heavy` take seconds each.

macro_rules! modules {
    ($($name:ident),*) => {
        pub(crate) const ALL: &[&[crate::harness::Case]] = &[$($name::CASES),*];
    };
}

mod addressing;
mod av;
mod bad_arguments;
mod bad_states;
mod close;
mod completion;
mod containers;
mod cost;
mod cq;
mod death;
mod disconnect;
mod flow;
mod guest;
mod heavy;
mod lifetimes;
mod matching;
mod mr;
mod multi_recv;
mod negotiation;
mod peek;
mod strangers;
mod threads;
mod transfer;
mod variables;
mod waiting;

modules!(
    negotiation,
    variables,
    lifetimes,
    av,
    cq,
    mr,
    addressing,
    transfer,
    matching,
    peek,
    multi_recv,
    completion,
    flow,
    waiting,
    threads,
    cost,
    bad_arguments,
    bad_states,
    strangers,
    containers,
    guest,
    disconnect,
    close,
    death,
    heavy
);
