//! The wait for channels that are detached, but whose last bytes have yet to leave.

use std::time::Instant;

use rustix::event::{PollFd, Timespec, poll};

use super::{Links, VerbsLink};

/// Moves all such channels on, and nothing else, for as long as any of `all` is `awaited`.
pub(super) fn wait(all: &mut [&mut Links], awaited: impl Fn(&Links) -> bool) {
    let pending = |all: &[&mut Links]| all.iter().any(|links| awaited(links));
    while pending(all) {
        all.iter_mut().for_each(|links| links.part());
        let next = all.iter().filter_map(|links| links.parting_deadline()).min();
        let Some(next) = next.filter(|_| pending(all)) else { return };
        let mut watched: Vec<_> =
            all.iter().flat_map(|links| links.parting_descriptors()).collect();
        // An interruption is as good as news.
        _ = poll(&mut watched, Timespec::try_from(next - Instant::now()).ok().as_ref());
    }
}

impl Links {
    /// Acts on the news. Any that comes later shows on the descriptors.
    fn part(&mut self) {
        if let Some(verbs) = &mut self.verbs {
            verbs.part(&mut self.tcp);
        }
        self.tcp.closing.poll();
    }

    /// When the clock gives them something to do. It is `None` once all are closed.
    pub(super) fn parting_deadline(&self) -> Option<Instant> {
        let verbs = self.verbs.as_ref().and_then(VerbsLink::deadline);
        verbs.into_iter().chain(self.tcp.closing.deadline()).min()
    }

    fn parting_descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.verbs.iter().flat_map(VerbsLink::descriptors).chain(self.tcp.closing.descriptor())
    }
}
