//! Forwards `tracing` events to `fi_log`, so that `FI_LOG_LEVEL` governs them. An error that the
//! log does not take is [reported](crate::report) on stderr.

use std::ffi::{c_int, c_uint};
use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::{Mutex, Once};

use libc::{SIGPIPE, SIGXFSZ};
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
    let line = format!("{}: {line}\n", host().name);
    without_signals(|| std::io::stderr().write_all(line.as_bytes()));
}

/// A write to a pipe that has no reader, or past `RLIMIT_FSIZE`, raises a fatal signal. A line that
/// the program never asked for must not kill it, so the signal is held back and discarded.
fn without_signals(write: impl FnOnce() -> std::io::Result<()>) {
    let set_of = |signals: &[c_int]| {
        // SAFETY: an all-zero `sigset_t` is the empty set, and the numbers are valid signals.
        unsafe {
            let mut set = std::mem::zeroed();
            signals.iter().for_each(|&signal| _ = libc::sigaddset(&mut set, signal));
            set
        }
    };
    let mut before = set_of(&[]);
    // SAFETY: both sets are valid. Only this thread's mask changes, and it is restored below.
    unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &set_of(&[SIGPIPE, SIGXFSZ]), &mut before) };
    let raised = match write().map_err(|error| error.raw_os_error()) {
        Err(Some(libc::EPIPE)) => set_of(&[SIGPIPE]),
        Err(Some(libc::EFBIG)) => set_of(&[SIGXFSZ]),
        _ => set_of(&[]),
    };
    // SAFETY: the sets are valid, and an all-zero `timespec` means no wait.
    unsafe {
        libc::sigtimedwait(&raised, std::ptr::null_mut(), &std::mem::zeroed());
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
    }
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
