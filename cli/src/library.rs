//! Finds the provider's library, and libfabric's.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

/// The variable that replaces libfabric's own folder of providers.
pub(crate) const PATH: &str = "FI_PROVIDER_PATH";

/// The library's name when it is installed, and when it is built.
const NAMES: [&str; 2] = ["libweft-fi.so", "libweft_fi.so"];

/// The library that answers to the name `tcp`. It has a folder to itself.
const STAND_IN: &str = "libweft-as-tcp-fi.so";

/// A value of [`PATH`] by which any libfabric finds weft, or `None` if the user's own does.
///
/// An MPI often brings its own libfabric, which does not look where the system's does.
pub(crate) fn search_path() -> Result<Option<String>> {
    let own = env::var(PATH).unwrap_or_default();
    if own.trim_start_matches('@').split(':').any(leads_to_weft) {
        return Ok(None);
    }
    let mut folders = folders()?;
    // Loading libfabric is slow, so its own folder is the last resort.
    if !folders.iter().any(|folder| holds_weft(folder)) && weft_client::load().is_ok() {
        let beside = loaded_libfabric().map(|file| file.with_file_name("libfabric"));
        folders.extend(beside.filter(|folder| !folders.contains(folder)));
    }
    let found = folders.iter().find(|folder| holds_weft(folder));
    let found = found.with_context(|| missing(NAMES[0], &folders))?;
    let separator = if own.is_empty() { "" } else { ":" };
    Ok(Some(format!("{own}{separator}{}", found.display())))
}

/// The same, but that libfabric also finds the stand-in for its `tcp` provider.
pub(crate) fn search_path_as_tcp() -> Result<Option<String>> {
    let extended = search_path()?;
    let path = extended.clone().or_else(|| env::var(PATH).ok()).unwrap_or_default();
    let mut entries = path.trim_start_matches('@').split(':').map(Path::new);
    if entries.clone().any(|folder| folder.join(STAND_IN).is_file()) {
        return Ok(extended);
    }
    // It was built or installed either with this program, or with the library.
    let (program, library) = (program()?, entries.find(|folder| holds_weft(folder)));
    let built = program.parent().into_iter().chain(library).map(|folder| folder.join("as-tcp"));
    let installed = program.ancestors().nth(2).map(|prefix| prefix.join("lib/weft/as-tcp"));
    let folders: Vec<_> = installed.into_iter().chain(built).collect();
    let found = folders.iter().find(|folder| folder.join(STAND_IN).is_file());
    let found = found.with_context(|| missing(STAND_IN, &folders))?;
    Ok(Some(format!("{path}:{}", found.display())))
}

fn missing(name: &str, folders: &[PathBuf]) -> String {
    let folders: Vec<_> = folders.iter().map(|folder| folder.to_string_lossy()).collect();
    let folders = folders.join(", ");
    format!("{name} is in none of {folders}; run `make install`, or set {PATH} to its folder")
}

fn program() -> Result<PathBuf> {
    env::current_exe().context("cannot tell where this program is")
}

/// An entry is a folder, or a plus sign and a file.
fn leads_to_weft(entry: &str) -> bool {
    match entry.strip_prefix('+').map(Path::new) {
        Some(file) => is_weft(file) && file.is_file(),
        None => !entry.is_empty() && holds_weft(Path::new(entry)),
    }
}

fn holds_weft(folder: &Path) -> bool {
    NAMES.iter().any(|name| folder.join(name).is_file())
}

fn is_weft(file: &Path) -> bool {
    NAMES.iter().any(|name| file.ends_with(name))
}

/// Where the library may be. The one that was built or installed with this program comes first.
fn folders() -> Result<Vec<PathBuf>> {
    let program = program()?;
    let mut folders: Vec<_> = program.parent().map(Path::to_owned).into_iter().collect();
    folders.extend(program.ancestors().nth(2).map(|prefix| prefix.join("lib/libfabric")));
    folders.push(format!("/usr/lib/{ARCH}-linux-gnu/libfabric").into());
    folders.push("/usr/lib64/libfabric".into());
    Ok(folders)
}

/// The libfabric that this process runs on.
pub(crate) fn loaded_libfabric() -> Option<PathBuf> {
    loaded(|file| {
        file.file_name().is_some_and(|name| name.to_string_lossy().starts_with("libfabric.so"))
    })
}

/// The provider's library, if libfabric has loaded it into this process.
pub(crate) fn loaded_weft() -> Option<PathBuf> {
    loaded(is_weft)
}

fn loaded(wanted: impl Fn(&Path) -> bool) -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let mut files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    files.find(|file| wanted(file)).map(Path::to_owned)
}
