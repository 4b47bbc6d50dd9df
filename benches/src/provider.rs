//! A provider with its settings.

use std::fmt;
use std::str::FromStr;

/// Written `PROVIDER[:NAME=VALUE]...`, such as `weft:FI_WEFT_LINKS=tcp`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Provider {
    pub(crate) name: String,
    settings: Vec<(String, String)>,
}

impl Provider {
    pub(crate) fn new(name: &str) -> Self {
        Self { name: name.to_owned(), settings: Vec::new() }
    }

    pub(crate) fn with(mut self, name: &str, value: &str) -> Self {
        self.settings.push((name.to_owned(), value.to_owned()));
        self
    }

    /// The names of the settings that are meant for libfabric.
    pub(crate) fn variables(&self) -> Vec<String> {
        let names = self.settings.iter().map(|(name, _)| name.clone());
        names.filter(|name| name.starts_with("FI_")).collect()
    }

    /// This provider's variables. Unless a setting says otherwise, `local` traffic stays on
    /// loopback.
    pub(crate) fn environment(&self, local: bool) -> impl Iterator<Item = (String, String)> {
        let core = self.name.split(';').next().unwrap_or_default();
        let loopback =
            [("FI_WEFT_IFACE", "lo"), ("FI_TCP_IFACE", "lo")].into_iter().filter(move |_| local);
        let fixed = loopback.chain([("FI_PROVIDER", core)]);
        fixed.map(|(name, value)| (name.to_owned(), value.to_owned())).chain(self.settings.clone())
    }
}

impl FromStr for Provider {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(':');
        let name = parts.next().filter(|name| !name.is_empty() && !name.contains('='));
        let name = name.ok_or("expected a provider's name first")?;
        parts.try_fold(Self::new(name), |provider, setting| match setting.split_once('=') {
            Some((name, value)) if !name.is_empty() => Ok(provider.with(name, value)),
            _ => Err(format!("expected NAME=VALUE, not '{setting}'")),
        })
    }
}

/// The name and the settings' values, such as `weft tcp force`. A number is shown with its variable.
impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.settings.iter().try_for_each(|(name, value)| match value.chars().next() {
            Some('0'..='9') | None => write!(f, " {name}={value}"),
            Some(_) => write!(f, " {value}"),
        })
    }
}

/// The error when this machine lacks a provider, a feature or a tool. It says which.
#[derive(Debug)]
pub(crate) struct Missing(pub(crate) String);

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Missing {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_follow_the_provider() {
        let parsed: Provider = "weft:FI_WEFT_LINKS=shm,tcp:FI_WEFT_STATS=1".parse().unwrap();
        let built = Provider::new("weft").with("FI_WEFT_LINKS", "shm,tcp");
        assert_eq!(parsed, built.with("FI_WEFT_STATS", "1"));
        assert_eq!(parsed.to_string(), "weft shm,tcp FI_WEFT_STATS=1");
    }

    #[test]
    fn malformed_providers_are_refused() {
        for text in ["", ":A=1", "A=1", "weft:", "weft:tcp", "weft:=1"] {
            assert!(text.parse::<Provider>().is_err(), "{text}");
        }
    }
}
