//! What a job's command line reveals of its MPI. Behind a wrapper script it reveals nothing.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::process::Command;

/// The files that Open MPI's `mpirun` and `mpiexec` lead to.
const OPEN_MPI: [&str; 4] = ["mpirun", "mpirun.openmpi", "orterun", "prterun"];

/// Words that turn on Open MPI's fault tolerance (ULFM).
const ULFM: [&str; 3] = ["-with-ft", "ft-mpi", "mpi_ft_enable"];

#[derive(Default)]
pub(crate) struct Launcher {
    /// The program's file, with links resolved.
    file: Option<PathBuf>,
    arguments: Vec<String>,
}

impl Launcher {
    pub(crate) fn of(command: &[OsString]) -> Self {
        let Some((program, arguments)) = command.split_first() else { return Self::default() };
        let file = if program.as_encoded_bytes().contains(&b'/') {
            Some(PathBuf::from(program))
        } else {
            let path = env::var_os("PATH").unwrap_or_default();
            env::split_paths(&path).map(|folder| folder.join(program)).find(|file| file.is_file())
        };
        Self {
            file: file.and_then(|file| file.canonicalize().ok()),
            arguments: arguments.iter().map(|it| it.to_string_lossy().into()).collect(),
        }
    }

    /// Whether this is Open MPI's launcher itself, and not a script of the same name.
    pub(crate) fn is_open_mpi(&self) -> bool {
        let named = self.file.as_ref().filter(|file| OPEN_MPI.iter().any(|it| file.ends_with(it)));
        let mut magic = [0; 4];
        named.is_some_and(|file| File::open(file).and_then(|mut it| it.read(&mut magic)).is_ok())
            && magic == *b"\x7fELF"
    }

    /// Whether it is that of an Open MPI which was built with CUDA. `ompi_info` takes half a second
    /// to say so, but only such a build has this plugin.
    pub(crate) fn is_open_mpi_with_cuda(&self) -> bool {
        let prefix = self.file.as_ref().and_then(|file| file.ancestors().nth(2));
        self.is_open_mpi()
            && prefix.is_some_and(|it| it.join("lib/openmpi/mca_btl_smcuda.so").exists())
    }

    pub(crate) fn asks_for_ulfm(&self) -> bool {
        let variables = env::vars_os().map(|(name, value)| [name, value].join("=".as_ref()));
        let variables = variables.filter_map(|it| it.into_string().ok());
        let variables = variables.filter(|it| it.starts_with("OMPI_MCA_"));
        let mut words = self.arguments.iter().cloned().chain(variables);
        words.any(|word| ULFM.iter().any(|it| word.contains(it)))
    }

    /// The value of `variable` in `--mca NAME VALUE`, `-genv NAME VALUE` or any `NAME=VALUE`.
    pub(crate) fn setting(&self, variable: &str) -> Option<String> {
        let parameter = variable.strip_prefix("OMPI_MCA_");
        let pairs = self.arguments.windows(3).filter_map(|words| {
            let name = match words[0].strip_prefix('-')?.trim_start_matches('-') {
                "mca" | "gmca" | "omca" => parameter?,
                "env" | "genv" => variable,
                _ => return None,
            };
            (words[1] == name).then_some(words[2].as_str())
        });
        let assigned = self.arguments.iter();
        let assigned = assigned.filter_map(|it| it.strip_prefix(variable)?.strip_prefix('='));
        pairs.chain(assigned).next().map(str::to_owned)
    }

    /// The device, if this launches an MPICH that was built without libfabric, and so ignores all
    /// our settings. The launcher is asked since `mpichversion` takes 0.4 s to load the library.
    pub(crate) fn mpich_device_without_libfabric(&self) -> Option<String> {
        // Intel MPI has a slower launcher of the same name, but no `mpichversion`.
        let is_mpich = |file: &&PathBuf| {
            file.ends_with("mpiexec.hydra") && file.with_file_name("mpichversion").exists()
        };
        let hydra = self.file.as_ref().filter(is_mpich)?;
        let version = Command::new(hydra).arg("--version").output().ok()?.stdout;
        let version = String::from_utf8_lossy(&version);
        let mut words = version.split([' ', '\n', '=', '\'']);
        let device = words.find(|word| word.starts_with("ch3") || word.starts_with("ch4:"))?;
        (!device.contains("ofi")).then(|| device.to_owned())
    }
}
