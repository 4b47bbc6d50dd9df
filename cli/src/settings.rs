//! The environment that puts a job on weft, and the user's settings that would take it off.

use std::env;
use std::path::PathBuf;

use anyhow::Result;

use crate::key::{self, Key};
use crate::launcher::Launcher;
use crate::library;

type Setting = (&'static str, &'static str);

/// Each leaves one layer no choice but weft, so that a job which cannot use it fails.
const SELECTORS: &[Setting] = &[
    ("FI_PROVIDER", "weft"),
    ("OMPI_MCA_mtl", "ofi"),
    // Open MPI 4, then 5.
    ("OMPI_MCA_mtl_ofi_provider_include", "weft"),
    ("OMPI_MCA_opal_common_ofi_provider_include", "weft"),
    // One-sided operations take this way.
    ("OMPI_MCA_btl", "self,ofi"),
    ("MPIR_CVAR_CH4_NETMOD", "ofi"),
    // Intel MPI then sends local messages by libfabric too, and still knows its nodes.
    ("I_MPI_FABRICS", "ofi"),
    ("I_MPI_OFI_PROVIDER", "weft"),
];

/// In place of the first of those, with `--as-tcp`. Both names then lead to weft.
const AS_TCP: Setting = ("FI_PROVIDER", "weft,tcp");

const ONE_SIDED: &[Setting] = &[
    // UCX would bid for one-sided operations. Any other choice leads to weft, or stays on one host.
    ("OMPI_MCA_osc", "^ucx"),
];

/// Open MPI's fastest way to weft. It cannot recover from the death of a rank.
const PML: Setting = ("OMPI_MCA_pml", "cm");

/// In place of [`PML`], where a job may ask for ULFM. That selects ob1 from a file, which our
/// variable would overrule. With these, cm wins by priority, and ob1 reaches weft by the ofi BTL.
const EITHER_PML: &[Setting] =
    &[("OMPI_MCA_pml_ucx_priority", "0"), ("OMPI_MCA_btl_ofi_mode", "2")];

const NOLOCAL: Setting = ("MPIR_CVAR_NOLOCAL", "1");

pub(crate) const HMEM: &str = "FI_WEFT_HMEM";

/// For a job with `FI_HMEM`. MPICH would inject short device buffers, which then have no descriptor,
/// so it is to copy those itself.
const MPICH_HMEM: &[Setting] =
    &[("MPIR_CVAR_CH4_OFI_ENABLE_HMEM", "1"), ("MPIR_CVAR_CH4_OFI_GPU_RDMA_THRESHOLD", "4097")];

/// Some packages of Open MPI have this off. One that was built without CUDA aborts if it is on.
const OPEN_MPI_CUDA: Setting = ("OMPI_MCA_opal_cuda_support", "1");

/// Open MPI 4 passes these names to remote ranks. Unlike `mca_base_env_list`, it may go with `-x`.
const FORWARD_4: &str = "OMPI_MCA_mca_base_env_list_internal";

/// Open MPI 5 passes on what matches these patterns. MPICH passes on everything.
const FORWARD_5: &str = "PMIX_MCA_pmdl_ompi_include_envars";

/// The flags that shape a job's environment.
#[derive(Debug, Default, clap::Args)]
pub(crate) struct Flags {
    /// Sends MPICH's traffic within a host through weft too. The cost: MPICH takes each rank for a
    /// node of its own, so shared windows abort, and MPI_Dist_graph_create can return a wrong graph
    #[arg(long)]
    mpich_nolocal: bool,

    /// Does not give MPI ranks your key, so anyone who reaches a rank's port may join the job
    #[arg(long)]
    no_key: bool,

    /// Has weft answer to the name tcp too, in place of libfabric's own provider. This is for
    /// programs that take only the providers that they know, such as Mercury
    #[arg(long)]
    as_tcp: bool,
}

impl Flags {
    fn selectors(&self) -> Vec<Setting> {
        let choose = |&it: &Setting| if self.as_tcp && it.0 == AS_TCP.0 { AS_TCP } else { it };
        SELECTORS.iter().map(choose).collect()
    }
}

/// The variables to set. The user's own are left alone, but for lists, which are extended.
pub(crate) struct Additions {
    pub(crate) variables: Vec<(&'static str, String)>,
    /// The file that holds the value of [`key::VARIABLE`].
    pub(crate) key_file: Option<PathBuf>,
}

impl Additions {
    pub(crate) fn new(flags: &Flags, launcher: &Launcher, extra: &[Setting]) -> Result<Self> {
        let plain = launcher.is_open_mpi() && !launcher.asks_for_ulfm();
        let cm = plain && theirs(launcher, PML.0).is_none_or(|pml| pml == PML.1);
        let mut wanted =
            [&flags.selectors()[..], ONE_SIDED, if cm { &[PML] } else { EITHER_PML }].concat();
        wanted.extend(flags.mpich_nolocal.then_some(NOLOCAL));
        // MPICH fails if it asks for `FI_HMEM`, and is not offered it.
        if is_on(HMEM) && weft_cuda::driver().is_ok() {
            wanted.extend(MPICH_HMEM);
            wanted.extend(launcher.is_open_mpi_with_cuda().then_some(OPEN_MPI_CUDA));
        }
        wanted.retain(|(name, _)| own(name).is_none());
        wanted.extend(extra);

        let variables = wanted.into_iter().map(|(name, value)| (name, value.to_owned())).collect();
        let mut additions = Self { variables, key_file: None };
        let path =
            if flags.as_tcp { library::search_path_as_tcp()? } else { library::search_path()? };
        additions.variables.extend(path.map(|path| (library::PATH, path)));
        additions.add_key(flags)?;
        additions.forward();
        Ok(additions)
    }

    fn add_key(&mut self, flags: &Flags) -> Result<()> {
        let inherited = own(key::VARIABLE).is_some();
        if flags.no_key {
            self.variables.extend(inherited.then(|| (key::VARIABLE, String::new())));
        } else if !inherited && own("FI_WEFT_UUID").is_none() {
            let Key { secret, file } = Key::obtain()?;
            self.variables.push((key::VARIABLE, secret));
            self.key_file = file;
        }
        Ok(())
    }

    /// Has Open MPI pass every `FI_` variable to remote ranks. These lists hold only names: Open
    /// MPI puts the values of its own variables on the command line of `ssh`.
    fn forward(&mut self) {
        let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let added = self.variables.iter().map(|(name, _)| name.to_string());
        let mut names: Vec<_> = added.chain(inherited).filter(|it| it.starts_with("FI_")).collect();
        names.sort();
        self.variables.push((FORWARD_4, extended(own(FORWARD_4).as_deref(), ";", &names)));
        let patterns = own(FORWARD_5).unwrap_or_else(|| "OMPI_*,OPAL_*".into());
        self.variables.push((FORWARD_5, extended(Some(&patterns), ",", &["FI_*".into()])));
    }
}

/// A variable of the user's, unless it is blank.
pub(crate) fn own(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// Whether one of weft's variables says yes.
pub(crate) fn is_on(name: &str) -> bool {
    own(name).is_some_and(|it| ["1", "yes", "on", "true"].contains(&&*it.trim().to_lowercase()))
}

fn theirs(launcher: &Launcher, name: &str) -> Option<String> {
    launcher.setting(name).or_else(|| own(name))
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

/// The settings, in the environment or among the launcher's arguments, that overrule ours.
pub(crate) fn conflicts(flags: &Flags, launcher: &Launcher) -> Vec<String> {
    let conflict = |(name, ours): Setting| {
        let theirs = theirs(launcher, name)?;
        let allowed = |item: &str| ours.split(',').any(|ours| ours.eq_ignore_ascii_case(item));
        (!theirs.split(',').all(allowed)).then(|| format!("{name}={theirs}"))
    };
    let pml = if launcher.asks_for_ulfm() { (PML.0, "cm,ob1") } else { PML };
    let ours =
        flags.selectors().into_iter().chain([pml]).chain(flags.mpich_nolocal.then_some(NOLOCAL));
    ours.filter_map(conflict).collect()
}
