//! A provider's environment variables.

use crate::error::{Errno, Result};

/// The declaration of a variable, which `fi_info -e` lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Param {
    /// Its name in lower case: `timeout` of the provider `spool` is `FI_SPOOL_TIMEOUT`.
    /// The value of one that ends in `_key` is kept out of libfabric's log.
    pub name: &'static str,
    /// What it means, with no full stop.
    pub help: &'static str,
    /// The values that it takes, to follow the words "it accepts".
    pub accepts: &'static str,
    /// What holds when it is not set.
    pub default: &'static str,
}

/// The values of a provider's variables, at the time of a call.
#[derive(Clone, Debug)]
pub struct Params {
    provider: &'static str,
    values: Vec<(Param, String)>,
}

impl Params {
    /// Takes the value of each of `declared` from `lookup`. A provider needs this only in its tests.
    pub fn new(
        provider: &'static str,
        declared: &[Param],
        lookup: impl Fn(&str) -> Option<String>,
    ) -> Self {
        let value = |param: &Param| Some((*param, lookup(param.name)?.trim().to_owned()));
        let values = declared.iter().filter_map(value).filter(|(_, value)| !value.is_empty());
        Self { provider, values: values.collect() }
    }

    /// The value of `name` without surrounding spaces, unless it is unset or empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.find(name).map(|(_, value)| value.as_str())
    }

    /// What `parse` makes of the value of `name`, which it is given in lower case.
    ///
    /// # Errors
    ///
    /// If `parse` gives `None`: an error that names the variable, its value and what it accepts.
    pub fn parse<T>(&self, name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
        let Some((param, value)) = self.find(name) else { return Ok(None) };
        parse(&value.to_lowercase()).map(Some).ok_or_else(|| {
            let variable = format!("FI_{}_{name}", self.provider).to_uppercase();
            let accepts = param.accepts;
            Errno::INVAL.because(format!("{variable}={value} is not valid: it accepts {accepts}"))
        })
    }

    fn find(&self, name: &str) -> Option<&(Param, String)> {
        self.values.iter().find(|(param, _)| param.name == name)
    }
}

/// A warning if `variable` looks like one of `provider`'s but is not, with the nearest that is.
pub(crate) fn misspelling(provider: &str, declared: &[Param], variable: &str) -> Option<String> {
    let prefix = format!("FI_{provider}_").to_uppercase();
    let given = variable.strip_prefix(&prefix)?;
    let names = declared.iter().map(|param| param.name.to_uppercase());
    let nearest = names.min_by_key(|name| strsim::osa_distance(name, &given.to_uppercase()))?;
    (nearest != given)
        .then(|| format!("{variable} is not a variable; did you mean {prefix}{nearest}?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn params(value: &str) -> Params {
        let mode = Param { name: "mode", help: "A mode", accepts: "on or off", default: "off" };
        Params::new("demo", &[mode], |_| Some(value.to_owned()))
    }

    fn on(value: &str) -> Option<bool> {
        (value == "on").then_some(true)
    }

    #[test]
    fn case_and_spaces_are_ignored() {
        assert_eq!(params(" On ").get("mode"), Some("On"));
        assert_eq!(params(" On ").parse("mode", on), Ok(Some(true)));
        assert_eq!(params(" ").parse("mode", on), Ok(None));
    }

    #[test]
    fn a_misspelt_name_gets_the_nearest() {
        let declared =
            ["links", "timeout"].map(|name| Param { name, help: "", accepts: "", default: "" });
        let warn = |variable| misspelling("demo", &declared, variable);
        let expected = "FI_DEMO_TIMOUT is not a variable; did you mean FI_DEMO_TIMEOUT?";
        assert_eq!(warn("FI_DEMO_TIMOUT").as_deref(), Some(expected));
        assert_eq!([warn("FI_DEMO_TIMEOUT"), warn("FI_OTHER_TIMOUT")], [None, None]);
    }

    #[test]
    fn a_bad_value_is_named_with_what_is_accepted() {
        let error = params("Maybe").parse("mode", on).unwrap_err();
        assert_eq!(error.to_string(), "FI_DEMO_MODE=Maybe is not valid: it accepts on or off");
    }
}
