//! A rank that uses the launcher's own MPI, which it loads at run time, so that no compiler is needed.

#![allow(unsafe_code, reason = "it calls an MPI library")]

use std::ffi::{c_char, c_int, c_void};
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::{env, fs, ptr};

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

/// The bytes that each rank sends to the next: more than any MPI sends as it starts.
pub(super) const LEN: usize = 1 << 20;

const OPEN_MPI: &str = "libmpi.so.40";

/// MPICH, which Intel MPI is compatible with, as Debian and as others name it.
const MPICH: [&str; 2] = ["libmpich.so.12", "libmpi.so.12"];

/// `MPI_COMM_WORLD` and `MPI_BYTE` in MPICH's ABI.
const MPICH_HANDLES: [c_int; 2] = [0x4400_0000, 0x4c00_010d];

/// Passes a message round the ranks. It gives `false` if no MPI library can be loaded.
pub(super) fn exercise() -> Result<bool> {
    let names = match env::var_os("OMPI_COMM_WORLD_RANK") {
        Some(_) => vec![OPEN_MPI],
        None => [MPICH.as_slice(), &[OPEN_MPI]].concat(),
    };
    let mut files = beside_launcher(&names).into_iter().chain(names.iter().map(PathBuf::from));
    // SAFETY: an MPI library's initialisers ask nothing of the program that loads it.
    let library =
        files.find_map(|it| unsafe { Library::open(Some(it), RTLD_NOW | RTLD_GLOBAL) }.ok());
    // It may leave threads and exit handlers behind, so it is never unloaded.
    let Some(library) = library.map(|it| &*Box::leak(Box::new(it))) else { return Ok(false) };

    // SAFETY: only the address of the symbol is taken, which is what Open MPI's handles are.
    let object = |name: &[u8]| unsafe { library.get::<*mut c_void>(name) }.ok().map(|it| *it);
    // SAFETY: a library with these objects is Open MPI, and by its name any other has MPICH's ABI.
    unsafe {
        match (object(b"ompi_mpi_comm_world"), object(b"ompi_mpi_byte")) {
            (Some(world), Some(byte)) => ring(library, [world, byte]),
            _ => ring(library, MPICH_HANDLES),
        }
    }?;
    Ok(true)
}

/// The library in the installation of the daemon that started this rank.
fn beside_launcher(names: &[&str]) -> Option<PathBuf> {
    let daemon = fs::read_link(format!("/proc/{}/exe", parent_id())).ok()?;
    let prefix = daemon.ancestors().nth(2)?;
    let files = ["lib", "lib64"].map(|lib| names.iter().map(move |it| prefix.join(lib).join(it)));
    files.into_iter().flatten().find(|file| file.is_file())
}

type Init = unsafe extern "C" fn(*mut c_int, *mut *mut *mut c_char) -> c_int;
type Query<H> = unsafe extern "C" fn(H, *mut c_int) -> c_int;
type Replace<H> =
    unsafe extern "C" fn(*mut u8, c_int, H, c_int, c_int, c_int, c_int, H, *mut u64) -> c_int;
type Finalize = unsafe extern "C" fn() -> c_int;

/// # Safety
/// `world` and `byte` are `library`'s handles, and `H` is the type that its functions take them as.
unsafe fn ring<H: Copy>(library: &Library, [world, byte]: [H; 2]) -> Result<()> {
    let (mut rank, mut size, mut status) = (0, 1, [0_u64; 8]);
    // SAFETY: the signatures are the standard's, the message has `LEN` bytes, and `status` is longer
    // than either ABI's `MPI_Status`. The default error handler aborts, so no code needs checking.
    let (message, previous) = unsafe {
        library.get::<Init>(b"MPI_Init").context("MPI_Init")?(ptr::null_mut(), ptr::null_mut());
        library.get::<Query<H>>(b"MPI_Comm_rank")?(world, &raw mut rank);
        library.get::<Query<H>>(b"MPI_Comm_size")?(world, &raw mut size);
        let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
        let mut message = vec![rank as u8; LEN];
        let (start, len, status) = (message.as_mut_ptr(), LEN as c_int, status.as_mut_ptr());
        let replace = library.get::<Replace<H>>(b"MPI_Sendrecv_replace")?;
        replace(start, len, byte, next, 0, previous, 0, world, status);
        library.get::<Finalize>(b"MPI_Finalize")?();
        (message, previous)
    };
    ensure!(message.iter().all(|&it| it == previous as u8), "a message arrived damaged");
    Ok(())
}
