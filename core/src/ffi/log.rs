//! Forwards `tracing` events to `fi_log`, so that `FI_LOG_LEVEL` governs them. An error that the
//! log does not take is [reported](crate::report) on stderr.

use std::ffi::c_uint;
use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::{Mutex, Once};

use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};
use weft_sys::*;

use super::host::{Host, host};
use crate::info::params::misspelling;
use crate::sync::lock;
use crate::{Error, Process, Provider, report};

/// The library has its own copy of `tracing`, so a program's subscriber is not disturbed.
pub(super) fn install(host: &'static Host) {
    // This fails only if the subscriber is already installed.
    let _ = tracing::subscriber::set_global_default(Forwarder(host));
}

/// libfabric logs nothing by default, and turns an error into "no data available". So a bad setting
/// is printed to stderr, and only once, since programs call `fi_getinfo` many times.
pub(super) fn tell_user(error: &Error) {
    static LAST: Mutex<Option<Error>> = Mutex::new(None);
    if !host().logs(FI_LOG_WARN) && lock(&LAST).replace(error.clone()).as_ref() != Some(error) {
        match Process::current() {
            Process { rank: None, .. } => print(error),
            rank => print(format_args!("{rank}: {error}")),
        }
    }
}

/// Tells the user, once, of each variable that is ignored because its name is wrong.
pub(super) fn tell_of_misspellings<P: Provider>() {
    static TOLD: Once = Once::new();
    TOLD.call_once(|| {
        let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        names.filter_map(|name| misspelling(P::NAME, P::PARAMS, &name)).for_each(print);
    });
}

fn print(line: impl std::fmt::Display) {
    // One write, so that the lines of ranks do not mix. A closed stderr is no reason to fail.
    let _ = std::io::stderr().write_all(format!("{}: {line}\n", host().name).as_bytes());
}

fn fi_level(level: Level) -> c_uint {
    match level {
        Level::ERROR | Level::WARN => FI_LOG_WARN,
        Level::INFO => FI_LOG_INFO,
        _ => FI_LOG_DEBUG,
    }
}

struct Forwarder(&'static Host);

impl Subscriber for Forwarder {
    /// With this, an event that is off costs one load and a branch.
    fn max_level_hint(&self) -> Option<LevelFilter> {
        let levels = [Level::TRACE, Level::INFO, Level::WARN];
        let logged = levels.into_iter().find(|&level| self.0.logs(fi_level(level)));
        Some(logged.unwrap_or(Level::ERROR).into())
    }

    /// libfabric applies `FI_LOG_PROV` only after `fi_prov_ini`, so no answer may be cached.
    fn register_callsite(&self, _: &Metadata<'_>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let level = *metadata.level();
        metadata.is_event() && (level == Level::ERROR || self.0.logs(fi_level(level)))
    }

    fn event(&self, event: &Event<'_>) {
        let (metadata, mut line) = (event.metadata(), Line::default());
        event.record(&mut line);
        let (level, message) = (fi_level(*metadata.level()), line.0.trim_start());
        if self.0.logs(level) {
            self.0.log(level, metadata.target(), metadata.line().unwrap_or(0), message);
        } else if let Some(line) = report::line(message) {
            print(line);
        }
    }

    // Spans are never enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// An event's message, then its other fields as `name=value`.
#[derive(Default)]
struct Line(String);

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let _ = match field.name() {
            "message" => write!(self.0, " {value:?}"),
            name => write!(self.0, " {name}={value:?}"),
        };
    }
}
