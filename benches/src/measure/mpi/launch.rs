//! Builds the C programs of `mpi/` in a temporary folder, and runs a job on a provider.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::{NamedTempFile, TempDir};

use super::Case;
use crate::provider::{Missing, Provider};
use crate::tools::{c_compiler, compile, compile_library, output};
use crate::workers::{PATIENCE, Workers};
use crate::{Options, cpu};

const BENCH_SOURCE: &str = include_str!("../../../mpi/bench.c");
const FLOOR_SOURCE: &str = include_str!("../../../mpi/floor.c");

/// The provider of `mpi/floor.c`.
pub(crate) const FLOOR: &str = "floor";

pub(super) struct OpenMpi<'a> {
    options: &'a Options,
    ranks: usize,
    /// Holds the program, once a run has needed it.
    built: OnceCell<TempDir>,
}

impl<'a> OpenMpi<'a> {
    pub(super) fn new(options: &'a Options, ranks: usize) -> Self {
        Self { options, ranks, built: OnceCell::new() }
    }

    /// Debian installs each MPI's commands under a suffix, and lets either own the plain names.
    fn tool(&self, name: &str) -> Result<PathBuf> {
        let paths = [".openmpi", ""].map(|end| self.options.mpi.join(format!("bin/{name}{end}")));
        let found = paths.into_iter().find(|path| path.exists());
        let prefix = self.options.mpi.display();
        found.context(Missing(format!(
            "{prefix}/bin has no {name}; give Open MPI's prefix with --mpi"
        )))
    }

    fn directory(&self) -> Result<&Path> {
        if let Some(directory) = self.built.get() {
            return Ok(directory.path());
        }
        let directory = TempDir::new()?;
        let mut mpicc = Command::new(self.tool("mpicc")?);
        mpicc.env("OMPI_CC", c_compiler());
        compile(&mut mpicc, BENCH_SOURCE, &directory.path().join("bench")).context("mpicc")?;
        Ok(self.built.get_or_init(|| directory).path())
    }

    /// Builds the floor for this many ranks, and points `job` at it. Returns the ranks' shared memory.
    fn use_floor(&self, job: &mut Command) -> Result<NamedTempFile> {
        let directory = self.directory()?;
        let library = directory.join("libfloor_fi.so");
        if !library.exists() {
            compile_library(FLOOR_SOURCE, &[format!("-DRANKS={}", self.ranks)], &library)
                .context("building the floor, which needs libfabric's headers")?;
        }
        let rings = NamedTempFile::new_in("/dev/shm")?;
        job.env("FI_PROVIDER_PATH", directory).env("FLOOR_RINGS", rings.path());
        Ok(rings)
    }

    /// The MCA parameters that leave Open MPI only this provider.
    fn transport<'c>(&self, provider: &'c Provider) -> Result<Vec<(&'static str, &'c str)>> {
        Ok(match provider.name.as_str() {
            // Open MPI 4 calls it vader, which 5 still accepts.
            "sm" => vec![("pml", "ob1"), ("btl", "self,vader")],
            "ucx" => {
                let components = output(&mut Command::new(self.tool("ompi_info")?))?;
                ensure!(
                    components.contains("pml: ucx"),
                    Missing("this Open MPI has no UCX".into())
                );
                let any = [("pml_ucx_tls", "any"), ("pml_ucx_devices", "any")];
                [("pml", "ucx"), ("btl", "self")].into_iter().chain(any).collect()
            }
            name => {
                // Open MPI would report a missing provider only as a failed job.
                if name != FLOOR {
                    Workers::new(self.options, provider).start(0)?.finish()?;
                }
                let names = ["mtl_ofi_provider_include", "opal_common_ofi_provider_include"];
                let ofi = [("pml", "cm"), ("mtl", "ofi"), ("btl", "self")];
                ofi.into_iter().chain(names.map(|parameter| (parameter, name))).collect()
            }
        })
    }

    /// Runs one job, and gives the seconds for an iteration of each case.
    pub(super) fn run(&self, provider: &Provider, cases: &[Case]) -> Result<Vec<f64>> {
        let directory = self.directory()?;
        let oversubscribed = self.ranks > cpu::allowed()?.len();
        let mut command = Command::new(self.tool("mpiexec")?);
        command.env("UCX_TLS", "self,sm").env("TMPDIR", directory);
        command.env("OMPI_MCA_oob_tcp_if_include", "lo");
        command.env("OMPI_MCA_mpi_yield_when_idle", if oversubscribed { "1" } else { "0" });
        for (parameter, value) in self.transport(provider)? {
            command.env(format!("OMPI_MCA_{parameter}"), value);
        }
        command.envs(provider.environment(true));
        let _rings = (provider.name == FLOOR).then(|| self.use_floor(&mut command)).transpose()?;

        let limit = PATIENCE + 4 * self.options.time * cases.len() as u32;
        command.args(["--allow-run-as-root", "--oversubscribe", "--use-hwthread-cpus"]);
        command.args(["--timeout", &limit.as_secs().to_string()]);
        command.args(["--bind-to", if oversubscribed { "none" } else { "hwthread" }]);
        command.args(["-n", &self.ranks.to_string()]).arg(directory.join("bench"));
        command.arg(self.options.time.as_secs_f64().to_string());
        command.args(cases.iter().flat_map(|&(name, size)| [name.to_owned(), size.to_string()]));

        let printed = output(&mut command).context("mpiexec")?;
        let figure = |line: &str| line.strip_prefix("seconds ")?.parse().ok();
        let figures: Vec<_> = printed.lines().filter_map(figure).collect();
        ensure!(figures.len() == cases.len(), "the MPI program left out a figure");
        Ok(figures)
    }
}
