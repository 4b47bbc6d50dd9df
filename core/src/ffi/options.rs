//! Names and options, which every kind of endpoint has.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::net::SocketAddr;

use weft_sys::*;

use super::object::{Class, Object};
use super::sockaddr::Format;
use super::{give, required, status, table};
use crate::error::{ensure, error};
use crate::{Errno, Result};

pub(super) trait Configurable: Class {
    /// The value of an option, as a size.
    fn option(&self, name: c_int) -> Option<usize>;

    /// Sets an option that it has.
    fn set_option(&self, name: c_int, value: usize) -> Result<()>;

    /// The form of its address.
    fn format(&self) -> Format {
        Format::new(FI_SOCKADDR, true)
    }

    fn name(&self) -> Result<SocketAddr> {
        Err(error!(NOSYS, "the {} has no address", Self::NAME))
    }

    fn rename(&self, _address: SocketAddr) -> Result<()> {
        Err(error!(NOSYS, "the {} keeps the address that it was opened with", Self::NAME))
    }
}

/// The size and the name of an option's C type.
fn type_of(name: c_int) -> (usize, &'static str) {
    match name {
        FI_OPT_CUDA_API_PERMITTED => (size_of::<bool>(), "a bool"),
        FI_OPT_FI_HMEM_P2P => (size_of::<c_int>(), "an int"),
        _ => (size_of::<usize>(), "a size_t"),
    }
}

/// The entry points that every [`Configurable`] shares.
pub(super) struct Options<T>(PhantomData<T>);

impl<T: Configurable> Options<T> {
    pub(super) const OPS: fi_ops_ep =
        fi_ops_ep { getopt: Some(Self::getopt), setopt: Some(Self::setopt), ..fi_ops_ep::ENOSYS };

    pub(super) const CM: fi_ops_cm = fi_ops_cm {
        getname: Some(Self::getname),
        setname: Some(Self::setname),
        ..fi_ops_cm::ENOSYS
    };

    /// Programs probe for options that few providers have, so an unknown one is logged as info only.
    fn option(ep: &Object<T>, level: c_int, name: c_int) -> Result<usize> {
        ep.option(name).filter(|_| level == FI_OPT_ENDPOINT).ok_or_else(|| {
            tracing::info!("the {} has no option {name} at level {level}", T::NAME);
            Errno::NOPROTOOPT.into()
        })
    }

    unsafe extern "C" fn getopt(
        ep: *mut fid,
        level: c_int,
        name: c_int,
        value: *mut c_void,
        len: *mut usize,
    ) -> c_int {
        // SAFETY: `ep` is open, `len` is null or valid, and `value` is null or `*len` long.
        status("fi_getopt", || unsafe {
            let size = Self::option(Object::of(ep), level, name)?;
            ensure!(!value.is_null(), INVAL, "optval is null");
            let (width, kind) = type_of(name);
            let mut bytes = size.to_le_bytes();
            let bytes = &mut bytes[..width];
            if cfg!(target_endian = "big") {
                bytes.reverse();
            }
            ensure!(give(bytes, value.cast(), len)?, TOOSMALL, "option {name} is {kind}");
            Ok(())
        })
    }

    unsafe extern "C" fn setopt(
        ep: *mut fid,
        level: c_int,
        name: c_int,
        value: *const c_void,
        len: usize,
    ) -> c_int {
        // SAFETY: `ep` is an open `T`, and `value` is null or has `len` bytes, which are one of the
        // option's type by the time it is read.
        status("fi_setopt", || unsafe {
            let ep = Object::<T>::of(ep);
            Self::option(ep, level, name)?;
            let (width, kind) = type_of(name);
            ensure!(len == width, INVAL, "option {name} is {kind}, not {len} bytes");
            let value = match name {
                FI_OPT_CUDA_API_PERMITTED => usize::from(*required::<u8>(value.cast(), "optval")?),
                FI_OPT_FI_HMEM_P2P => *required::<c_int>(value.cast(), "optval")? as usize,
                _ => *required(value.cast(), "optval")?,
            };
            ep.set_option(name, value)
        })
    }

    unsafe extern "C" fn getname(ep: *mut fid, buffer: *mut c_void, len: *mut usize) -> c_int {
        // SAFETY: `ep` is open, `len` is null or valid, and `buffer` is null or `*len` long.
        status("fi_getname", || unsafe {
            let ep = Object::<T>::of(ep);
            give_address(&ep.format().encode(ep.name()?), buffer, len)
        })
    }

    unsafe extern "C" fn setname(ep: *mut fid, address: *mut c_void, len: usize) -> c_int {
        // SAFETY: `ep` is an open `T`, and `address` is null or has `len` bytes.
        status("fi_setname", || unsafe {
            let ep = Object::<T>::of(ep);
            ep.rename(ep.format().read(address.cast(), len)?)
        })
    }
}

/// # Safety
///
/// `len` is null or valid, and `buffer` is null or has room for `*len` bytes.
pub(super) unsafe fn give_address(
    address: &[u8],
    buffer: *mut c_void,
    len: *mut usize,
) -> Result<()> {
    // SAFETY: `len` is null or valid, and `buffer` is null or has `*len` bytes.
    let whole = unsafe { give(address, buffer.cast(), len) }?;
    // Programs pass a short buffer to learn the length, so this error is not logged.
    whole.then_some(()).ok_or(Errno::TOOSMALL.into())
}

/// The `fid_ep` of an endpoint with these tables, whose data transfers all return `-FI_ENOSYS`.
pub(super) fn bare_header(fid: fid, ops: &'static fi_ops_ep, cm: &'static fi_ops_cm) -> fid_ep {
    fid_ep {
        fid,
        ops: table(ops),
        cm: table(cm),
        msg: table(&fi_ops_msg::ENOSYS),
        tagged: table(&fi_ops_tagged::ENOSYS),
        rma: table(&fi_ops_rma::ENOSYS),
        atomic: table(&fi_ops_atomic::ENOSYS),
        collective: table(&fi_ops_collective::ENOSYS),
    }
}

/// Has every call through an endpoint's own tables fail from now on.
pub(super) fn clear_tables(this: &Object<impl Class<Fid = fid_ep>>) {
    let header = this.header();
    // SAFETY: this is in `fi_close`, so the program makes no other call on the endpoint meanwhile.
    unsafe { header.write(bare_header((*header).fid, &fi_ops_ep::ENOSYS, &fi_ops_cm::ENOSYS)) }
}
