//! Open MPI on a provider or on its own transports, timed by `mpi/bench.c`.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::contest::Trial;
use crate::contestant::{Contestant, Missing};
use crate::crew::{Crew, PATIENCE};
use crate::protocol::window;
use crate::report::{Metric, Scale, Unit};
use crate::{Options, cpu};

const SOURCE: &str = include_str!("../../mpi/bench.c");

pub(crate) fn operations(options: &Options) -> Vec<Trial<'_>> {
    let mpi = Rc::new(OpenMpi { options, built: OnceCell::new() });
    let trial = |name, unit, operation, ranks, size, figure: fn(usize, f64) -> f64| {
        let mpi = Rc::clone(&mpi);
        Trial::new(Scale::Bytes(size), [Metric::new(name, unit)], move |contestant| {
            Ok(vec![figure(size, mpi.run(contestant, operation, ranks, size)?)])
        })
    };
    let collective = |name, operation, size| {
        trial(name, Unit::Microseconds, operation, 8, size, |_, seconds| seconds)
    };
    vec![
        trial("one way", Unit::Microseconds, "pingpong", 2, 8, |_, seconds| seconds / 2.0),
        trial("rate", Unit::MillionsPerSecond, "stream", 2, 8, |size, seconds| {
            window(size) as f64 / seconds
        }),
        trial("bandwidth", Unit::GigabytesPerSecond, "stream", 2, 1 << 20, |size, seconds| {
            (size * window(size)) as f64 / seconds
        }),
        collective("all-to-all, 8 ranks", "alltoall", 8),
        collective("all-to-all, 8 ranks", "alltoall", 64 << 10),
        collective("allreduce, 8 ranks", "allreduce", 8),
        collective("allreduce, 8 ranks", "allreduce", 64 << 10),
    ]
}

pub(crate) fn finalize(options: &Options) -> Vec<Trial<'_>> {
    let mpi = OpenMpi { options, built: OnceCell::new() };
    let metric = Metric::new("MPI_Finalize, 8 ranks", Unit::Milliseconds).with_worst();
    vec![Trial::new(None, [metric], move |contestant| {
        Ok(vec![mpi.run(contestant, "finalize", 8, 8)?])
    })]
}

struct OpenMpi<'a> {
    options: &'a Options,
    /// Holds the program, once a turn has needed it.
    built: OnceCell<TempDir>,
}

impl OpenMpi<'_> {
    /// Debian installs each MPI's commands under a suffix, and lets either own the plain names.
    fn tool(&self, name: &str) -> Result<PathBuf> {
        let paths = [".openmpi", ""].map(|end| self.options.mpi.join(format!("bin/{name}{end}")));
        let found = paths.into_iter().find(|path| path.exists());
        let prefix = self.options.mpi.display();
        found.context(Missing(format!(
            "{prefix}/bin has no {name}; give Open MPI's prefix with --mpi"
        )))
    }

    fn directory(&self) -> Result<&TempDir> {
        if let Some(directory) = self.built.get() {
            return Ok(directory);
        }
        let directory = TempDir::new()?;
        fs::write(directory.path().join("bench.c"), SOURCE)?;
        let mut command = Command::new(self.tool("mpicc")?);
        command.env("OMPI_CC", env::var_os("CC").unwrap_or("cc".into())).arg("-O2");
        command.arg(directory.path().join("bench.c")).arg("-o").arg(directory.path().join("bench"));
        output(&mut command).context("mpicc")?;
        Ok(self.built.get_or_init(|| directory))
    }

    /// The MCA parameters that leave Open MPI only this contestant.
    fn transport<'c>(&self, contestant: &'c Contestant) -> Result<Vec<(&'static str, &'c str)>> {
        Ok(match contestant.provider.as_str() {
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
            provider => {
                // Open MPI would tell of a missing provider only by a failed job.
                Crew::new(self.options, contestant).start(0)?.finish()?;
                let names = ["mtl_ofi_provider_include", "opal_common_ofi_provider_include"];
                let ofi = [("pml", "cm"), ("mtl", "ofi"), ("btl", "self")];
                ofi.into_iter().chain(names.map(|name| (name, provider))).collect()
            }
        })
    }

    /// Seconds for one iteration of an operation.
    fn run(&self, contestant: &Contestant, name: &str, ranks: usize, size: usize) -> Result<f64> {
        let directory = self.directory()?.path();
        let crowded = ranks > cpu::allowed()?.len();
        let mut command = Command::new(self.tool("mpiexec")?);
        command.env("UCX_TLS", "self,sm").env("TMPDIR", directory);
        command.env("OMPI_MCA_oob_tcp_if_include", "lo").env("PRTE_MCA_prte_if_include", "lo");
        command.env("OMPI_MCA_mpi_yield_when_idle", if crowded { "1" } else { "0" });
        for (parameter, value) in self.transport(contestant)? {
            command.env(format!("OMPI_MCA_{parameter}"), value);
        }
        command.envs(contestant.environment(true));

        let limit = PATIENCE + 4 * self.options.time;
        command.args(["--allow-run-as-root", "--oversubscribe"]);
        command.args(["--timeout", &limit.as_secs().to_string()]);
        command.args(["--bind-to", if crowded { "none" } else { "core" }]);
        command.args(["-n", &ranks.to_string()]).arg(directory.join("bench")).arg(name);
        command.args([size, window(size)].map(|number| number.to_string()));
        command.arg(self.options.time.as_secs_f64().to_string());

        let printed = output(&mut command).context("mpiexec")?;
        let figure = printed.lines().find_map(|line| line.strip_prefix("seconds ")?.parse().ok());
        figure.context("the MPI program printed no figure")
    }
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let cause = errors.lines().find(|line| line.contains(char::is_alphabetic)).unwrap_or_default();
    ensure!(output.status.success(), "{}: {cause}", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
