//! The cases, by subject. Those in `heavy` take seconds each.

macro_rules! modules {
    ($($name:ident),*) => {
        pub(crate) const ALL: &[&[crate::harness::Case]] = &[$($name::CASES),*];
    };
}

// The macro could declare these too, but rustfmt would not find them there.
mod addressing;
mod atomics;
mod attributes;
mod av;
mod bad_arguments;
mod bad_states;
mod bindings;
mod cancel;
mod close;
mod completion;
mod connected;
mod connected_endings;
mod connected_servers;
mod containers;
mod control;
mod cost;
mod counters;
mod cq;
mod cross_memory;
mod crowds;
mod datagrams;
mod death;
mod device;
mod device_faults;
mod device_mappings;
mod disconnect;
mod domain_progress;
mod events;
mod failures;
mod flow;
mod guest;
mod heavy;
mod lifetimes;
mod limits;
mod matching;
mod mr;
mod multi_recv;
mod negotiation;
mod order;
mod peek;
mod progress;
mod regions;
mod reports;
mod rma;
mod rma_denied;
mod rma_endings;
mod scalable;
mod segments;
mod shared_contexts;
mod sources;
mod strangers;
mod threads;
mod transfer;
mod triggers;
mod variables;
mod waiting;

modules!(
    negotiation,
    attributes,
    variables,
    lifetimes,
    bindings,
    av,
    cq,
    mr,
    addressing,
    transfer,
    matching,
    peek,
    multi_recv,
    completion,
    cancel,
    flow,
    waiting,
    threads,
    control,
    domain_progress,
    cost,
    bad_arguments,
    bad_states,
    strangers,
    containers,
    limits,
    failures,
    crowds,
    guest,
    disconnect,
    close,
    death,
    reports,
    regions,
    rma,
    rma_denied,
    rma_endings,
    cross_memory,
    order,
    atomics,
    segments,
    counters,
    triggers,
    sources,
    datagrams,
    progress,
    events,
    connected,
    connected_endings,
    connected_servers,
    scalable,
    shared_contexts,
    device,
    device_mappings,
    device_faults,
    heavy
);
