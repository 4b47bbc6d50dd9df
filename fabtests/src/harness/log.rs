//! What a process writes to stderr: log lines, and weft's statistics.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::stdio::{dup2_stderr, stderr};

use super::target;

/// A file in memory, to which many processes can append.
pub(super) struct Capture(File);

impl Capture {
    pub(super) fn new() -> Self {
        let file = memfd_create("capture", MemfdFlags::empty()).expect("making a memfd");
        fcntl_setfl(&file, OFlags::APPEND).expect("setting O_APPEND");
        Self(file.into())
    }

    pub(super) fn text(&self) -> String {
        let mut bytes = vec![0; self.0.metadata().expect("fstat").len() as usize];
        self.0.read_exact_at(&mut bytes, 0).expect("reading a memfd");
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl AsFd for Capture {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Where stderr goes now, and where it went before.
static DIVERSION: Mutex<Option<(Capture, OwnedFd)>> = Mutex::new(None);

/// The text that this process wrote to stderr.
#[derive(Debug)]
pub(crate) struct Log(String);

impl Log {
    /// Runs `action`, and returns its result with its log. It must start no child.
    pub(crate) fn of<T>(action: impl FnOnce() -> T) -> (T, Self) {
        let (capture, original) = (Capture::new(), rustix::io::dup(stderr()).expect("dup"));
        dup2_stderr(&capture).expect("diverting stderr");
        let outer = DIVERSION.lock().unwrap().replace((capture, original));
        assert!(outer.is_none(), "captures do not nest");
        let result = action();
        let log = Self::so_far();
        Self::abandon();
        (result, log)
    }

    /// From within [`Log::of`]: what has been written.
    pub(crate) fn so_far() -> Self {
        let text = DIVERSION.lock().unwrap().as_ref().map(|(capture, _)| capture.text());
        Self(text.expect("stderr is being captured"))
    }

    /// Ends any capture, and passes its text on to the case's log.
    pub(super) fn abandon() {
        if let Some((capture, original)) = DIVERSION.try_lock().ok().and_then(|mut d| d.take()) {
            dup2_stderr(original).expect("restoring stderr");
            eprint!("{}", capture.text());
        }
    }

    pub(crate) fn lines(&self) -> Vec<&str> {
        self.0.lines().collect()
    }

    /// The provider's log lines, without their prefixes.
    pub(crate) fn messages(&self) -> impl Iterator<Item = &str> {
        let mark = format!(":{}:", target().provider);
        let lines = self.0.lines().filter(move |line| line.contains(&mark));
        lines.filter_map(|line| Some(line.split_once("> ")?.1))
    }

    /// Whether one message has all of `words`.
    pub(crate) fn mentions(&self, words: &[&str]) -> bool {
        self.messages().any(|message| words.iter().all(|word| message.contains(word)))
    }

    #[track_caller]
    pub(crate) fn assert_mentions(&self, words: &[&str]) {
        assert!(self.mentions(words), "no log line has {words:?}");
    }

    /// The counters that `FI_WEFT_STATS` printed for the link under test, summed over its lines.
    pub(crate) fn stats(&self) -> Option<HashMap<&str, usize>> {
        let (prefix, mut sums) = (format!("weft {} ", target().link), HashMap::new());
        let lines = self.0.lines().filter_map(|line| line.strip_prefix(&prefix));
        let counters = lines.map(|line| line.split_once(" rank=").expect("who printed it").0);
        for pair in counters.flat_map(|line| line.split(' ')) {
            let (name, value) = pair.split_once('=').expect("name=value");
            *sums.entry(name).or_default() += value.parse::<usize>().expect("a count");
        }
        (!sums.is_empty()).then_some(sums)
    }

    #[track_caller]
    pub(crate) fn assert_stats(&self, expected: &[(&str, usize)]) {
        let stats = self.stats().expect("a line of statistics");
        for (name, value) in expected {
            assert_eq!(stats.get(name), Some(value), "{name}");
        }
    }
}
