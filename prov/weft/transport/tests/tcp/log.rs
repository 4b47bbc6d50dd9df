//! The warnings of the calling thread.

use std::cell::RefCell;
use std::fmt::Debug;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

thread_local!(static LINES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) });

struct Capture;

impl Subscriber for Capture {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, line: &dyn Debug| {
            LINES.with_borrow_mut(|lines| lines.push(format!("{line:?}")));
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

pub(crate) fn start() {
    static STARTED: std::sync::Once = std::sync::Once::new();
    STARTED.call_once(|| tracing::subscriber::set_global_default(Capture).unwrap());
}

pub(crate) fn take() -> Vec<String> {
    LINES.take()
}

/// Takes the one line that there must be, which must have all these words.
#[track_caller]
pub(crate) fn expect(words: &[&str]) {
    let lines = take();
    assert!(lines.len() == 1 && words.iter().all(|word| lines[0].contains(word)), "{lines:?}");
}
