//! What a figure measures, and how it is written.

use std::fmt;

use serde::{Serialize, Serializer};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Metric {
    #[serde(rename = "metric")]
    pub(crate) name: String,
    pub(super) unit: Unit,
    #[serde(skip)]
    pub(super) shows_worst: bool,
}

impl Metric {
    pub(crate) fn new(name: impl Into<String>, unit: Unit) -> Self {
        Self { name: name.into(), unit, shows_worst: false }
    }

    /// The name of its row at a scale, such as `one way: 8 B`.
    pub(crate) fn label(&self, scale: Option<Scale>) -> String {
        scale.map_or_else(|| self.name.clone(), |scale| format!("{}: {scale}", self.name))
    }

    /// Has the table show the longest time beside the median.
    pub(crate) fn with_worst(self) -> Self {
        Self { shows_worst: true, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Microseconds,
    Milliseconds,
    MillionsPerSecond,
    GigabytesPerSecond,
    Bytes,
    Mebibytes,
    Percent,
    /// A ratio of costs.
    Times,
    /// A ratio of rates.
    Speedup,
    Calls,
    Instructions,
}

impl Unit {
    /// The symbol, and how many make a second, a byte or a whole.
    fn definition(self) -> (&'static str, f64) {
        match self {
            Self::Microseconds => ("µs", 1e6),
            Self::Milliseconds => ("ms", 1e3),
            Self::MillionsPerSecond => ("M/s", 1e-6),
            Self::GigabytesPerSecond => ("GB/s", 1e-9),
            Self::Bytes => ("B", 1.0),
            Self::Mebibytes => ("MiB", 1.0 / f64::from(1 << 20)),
            Self::Percent => ("%", 100.0),
            Self::Times | Self::Speedup => ("×", 1.0),
            Self::Calls => ("calls", 1.0),
            Self::Instructions => ("instructions", 1.0),
        }
    }

    pub(super) fn symbol(self) -> &'static str {
        self.definition().0
    }

    pub(super) fn convert(self, value: f64) -> f64 {
        value * self.definition().1
    }

    pub(super) fn more_is_better(self) -> bool {
        matches!(self, Self::MillionsPerSecond | Self::GigabytesPerSecond | Self::Speedup)
    }
}

impl Serialize for Unit {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.symbol())
    }
}

/// What varies along a curve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Scale {
    Bytes(usize),
    Peers(usize),
    Threads(usize),
}

impl fmt::Display for Scale {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Peers(1) => write!(f, "1 peer"),
            Self::Peers(peers) => write!(f, "{peers} peers"),
            Self::Threads(threads) => write!(f, "{threads} threads"),
            Self::Bytes(bytes) => {
                let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(3) };
                write!(
                    f,
                    "{} {}",
                    bytes >> (10 * power),
                    ["B", "KiB", "MiB", "GiB"][power as usize]
                )
            }
        }
    }
}

/// Three significant digits, and all of a longer whole part.
pub(super) fn figure(value: f64) -> String {
    // Rounding first, since it can carry into another digit.
    let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
    let decimals = if rounded > 0.0 { 2.0 - rounded.log10().floor() } else { 0.0 };
    format!("{value:.*}", decimals.max(0.0) as usize)
}
