//! A deterministic simulator: the real [`Engine`](crate::engine::Engine) over links that exist
//! only in memory, under a seeded scheduler and a virtual clock.
//!
//! A [`schedule`] picks [`Action`](world::Action)s, the [`world`] performs them on endpoints that
//! are joined by the [`net`], and the [`oracle`] and the [`audit`] hold what follows to the promises.
//!
//! A new kind of operation takes a [`Kind`](oracle::Kind), its call in `Endpoint::post`, and a
//! weight in the schedule. The rules for ending exactly once then apply to it.

mod all_to_all;
mod audit;
mod direct;
mod history;
mod idle;
mod inspection;
mod link;
mod memory;
#[cfg(loom)]
mod model;
mod net;
mod oracle;
mod races;
mod rdma;
mod rdma_cases;
mod region;
mod schedule;
mod ucm;
mod world;
