//! The environment that puts a job on weft, and the user's settings that would take it off.

use std::env;

use anyhow::Result;

use crate::library;

/// Each leaves one layer no choice but weft, so that a job which cannot use it fails.
const SELECTORS: &[(&str, &str)] = &[
    ("FI_PROVIDER", "weft"),
    ("OMPI_MCA_pml", "cm"),
    ("OMPI_MCA_mtl", "ofi"),
    // Open MPI 4, then 5.
    ("OMPI_MCA_mtl_ofi_provider_include", "weft"),
    ("OMPI_MCA_opal_common_ofi_provider_include", "weft"),
    // One-sided operations take this way.
    ("OMPI_MCA_btl", "self,ofi"),
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    // Otherwise ranks on one host meet in MPICH's own shared memory.
    ("MPIR_CVAR_NOLOCAL", "1"),
];

/// UCX would bid for one-sided operations. Any other choice leads to weft, or stays on one host.
const ONE_SIDED: (&str, &str) = ("OMPI_MCA_osc", "^ucx");

/// Open MPI 4 passes these names to remote ranks. Unlike `mca_base_env_list`, it may go with `-x`.
const FORWARD_4: &str = "OMPI_MCA_mca_base_env_list_internal";

/// Open MPI 5 passes on what matches these patterns. MPICH passes on everything.
const FORWARD_5: &str = "PMIX_MCA_pmdl_ompi_include_envars";

/// The variables to set. The user's own are left alone, but for lists, which are extended.
pub(crate) fn additions() -> Result<Vec<(&'static str, String)>> {
    let unset = SELECTORS.iter().chain([&ONE_SIDED]).filter(|(name, _)| own(name).is_none());
    let mut additions: Vec<_> = unset.map(|&(name, value)| (name, value.to_owned())).collect();
    additions.extend(library::search_path()?.map(|path| (library::PATH, path)));

    let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let mut names: Vec<_> = additions.iter().map(|(name, _)| name.to_string()).collect();
    names.extend(inherited);
    names.retain(|name| name.starts_with("FI_"));
    names.sort();
    additions.push((FORWARD_4, extended(own(FORWARD_4).as_deref(), ";", &names)));
    let patterns = own(FORWARD_5).unwrap_or_else(|| "OMPI_*,OPAL_*".into());
    additions.push((FORWARD_5, extended(Some(&patterns), ",", &["FI_*".into()])));
    Ok(additions)
}

fn own(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn extended(list: Option<&str>, separator: &str, more: &[String]) -> String {
    let mut items: Vec<_> = list.iter().flat_map(|list| list.split(separator)).collect();
    for item in more {
        if !items.contains(&item.as_str()) {
            items.push(item);
        }
    }
    items.join(separator)
}

/// The settings, in the environment or among a launcher's `arguments`, that overrule ours.
pub(crate) fn conflicts(arguments: &[String]) -> Vec<String> {
    let conflict = |&(name, ours): &(&str, &str)| {
        let theirs = argument(arguments, name).or_else(|| own(name))?;
        let allowed = |item: &str| ours.split(',').any(|ours| ours.eq_ignore_ascii_case(item));
        (!theirs.split(',').all(allowed)).then(|| format!("{name}={theirs}"))
    };
    SELECTORS.iter().filter_map(conflict).collect()
}

/// The value of `variable` in `--mca NAME VALUE`, `-genv NAME VALUE` or any `NAME=VALUE`.
fn argument(arguments: &[String], variable: &str) -> Option<String> {
    let parameter = variable.strip_prefix("OMPI_MCA_");
    let pair = arguments.windows(3).find_map(|words| {
        let name = match words[0].strip_prefix('-')?.trim_start_matches('-') {
            "mca" | "gmca" | "omca" => parameter?,
            "env" | "genv" => variable,
            _ => return None,
        };
        (words[1] == name).then_some(words[2].as_str())
    });
    let assigned = || arguments.iter().find_map(|it| it.strip_prefix(variable)?.strip_prefix('='));
    pair.or_else(assigned).map(str::to_owned)
}
