//! What the provider does differently in an MPI process.

use std::sync::LazyLock;
use std::{env, fs};

use weft_core::{Params, Process};
use weft_transport::Error;

/// Where Open MPI 4's launcher puts the key that it draws for each job.
const LAUNCHER_KEY: &str = "OMPI_MCA_orte_precondition_transports";

/// The job key of a process whose user has named none. The one from `weft run` goes before the
/// launcher's, with which two jobs could not connect.
pub(crate) fn key(params: &Params) -> Option<String> {
    let ours = params.get("mpi_key").filter(|_| is_rank());
    ours.map(str::to_owned).or_else(|| env::var(LAUNCHER_KEY).ok())
}

/// A program that was started without a launcher is a rank too, if it has loaded an MPI.
fn is_rank() -> bool {
    Process::current().rank.is_some() || is_loaded()
}

/// Whether this process has an MPI library.
pub(crate) fn is_loaded() -> bool {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mut files = maps.lines().filter_map(|line| line.rsplit('/').next());
    files.any(|file| ["libmpi.", "libmpi_", "libmpich"].iter().any(|it| file.starts_with(it)))
}

/// Whether a send that met `error` is to succeed. Under ULFM the launcher tells the survivors of a
/// death, and Open MPI crashes, or reports another class of error, if a send to the dead rank fails.
#[cold]
pub(crate) fn drops_sends_after(error: Error) -> bool {
    matches!(error, Error::Refused | Error::Reset) && under_ulfm()
}

/// Whether Open MPI's fault tolerance is on.
pub(crate) fn under_ulfm() -> bool {
    static ON: LazyLock<bool> = LazyLock::new(|| {
        let value = env::var("OMPI_MCA_mpi_ft_enable").unwrap_or_default();
        crate::settings::boolean(&value.to_lowercase()) == Some(true)
    });
    *ON
}
