//! Waits for lingering channels: those that are detached, but whose last bytes have yet to leave.

use std::time::Instant;

use rustix::event::PollFd;

use super::{Links, VerbsLink, sys};

/// Progresses the lingering channels of `all`, and nothing else, while any of `all` is `awaited`.
pub(super) fn wait(all: &mut [&mut Links], awaited: impl Fn(&Links) -> bool) {
    let pending = |all: &[&mut Links]| all.iter().any(|links| awaited(links));
    while pending(all) {
        all.iter_mut().for_each(|links| reap(links));
        let next = all.iter().filter_map(|links| deadline(links)).min();
        let Some(next) = next.filter(|_| pending(all)) else { return };
        let mut watched: Vec<_> = all.iter().flat_map(|links| descriptors(links)).collect();
        sys::sleep_until(&mut watched, next);
    }
}

/// When a timer of the lingering channels is next due, or `None` if there is no such channel.
pub(super) fn deadline(links: &Links) -> Option<Instant> {
    let verbs = links.verbs.as_ref().and_then(VerbsLink::deadline);
    verbs.into_iter().chain(links.tcp.lingering.deadline()).min()
}

/// Closes the channels that are done. Any later event shows on the [`descriptors`].
fn reap(links: &mut Links) {
    if let Some(verbs) = &mut links.verbs {
        verbs.reap(&mut links.tcp);
    }
    links.tcp.lingering.reap();
}

fn descriptors(links: &Links) -> impl Iterator<Item = PollFd<'_>> {
    links.verbs.iter().flat_map(VerbsLink::descriptors).chain(links.tcp.lingering.descriptor())
}
