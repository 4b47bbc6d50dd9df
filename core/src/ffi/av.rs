//! `fid_av`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;

use weft_sys::*;

use super::domain::Domain;
use super::host::c_string;
use super::info::invalid;
use super::object::{Class, Object};
use super::{Out, array, counted, give, give_text, required, sockaddr, status, string, table};
use crate::domain::av::named::NamedTable;
use crate::domain::av::table::Table;
use crate::domain::av::vector::AddressVector;
use crate::error::{ensure, ensure_flags, error};
use crate::{Provider, Result};

pub(super) struct Av<P: Provider> {
    domain: &'static Object<Domain<P>>,
    pub(super) vector: Arc<AddressVector>,
    read_only: bool,
    /// The `map_addr` of a named one: the `fi_addr_t` of each address, in the order of insertion.
    _map: Vec<fi_addr_t>,
}

impl<P: Provider> Class for Av<P> {
    type Fid = fid_av;
    const CLASS: usize = FI_CLASS_AV;
    const NAME: &'static str = "address vector";

    fn header(&self, fid: fid) -> fid_av {
        fid_av { fid, ops: table(&Self::OPS) }
    }
}

pub(super) unsafe extern "C" fn open<P: Provider>(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    status("fi_av_open", || {
        // SAFETY: `domain` is open, `attr` is null or readable, and `out` is null or writable.
        let (domain, wanted, out) = unsafe {
            (Object::<Domain<P>>::of(domain), *required(attr, "attr")?, Out::for_object(out, "av")?)
        };
        let kind = wanted.r#type;
        ensure!(kind <= FI_AV_TABLE, INVAL, "{kind} is no type of address vector");
        ensure!(
            wanted.flags & FI_EVENT == 0,
            NOSYS,
            "insertion is synchronous: FI_EVENT is not supported"
        );
        ensure_flags(wanted.flags, FI_SYMMETRIC | FI_READ | FI_AV_USER_ID)?;
        let (bits, read_only) = (wanted.rx_ctx_bits, wanted.flags & FI_READ != 0);
        ensure!((0..=32).contains(&bits), INVAL, "rx_ctx_bits is {bits}; supported: 0 to 32");
        // SAFETY: the name is null or a C string.
        let name = unsafe { string(wanted.name) }.map(|name| format!("{}/{name:?}", P::NAME));
        ensure!(name.is_some() || !read_only, INVAL, "FI_READ is for a named address vector");
        let shared =
            name.map(|name| NamedTable::open(&name, wanted.count, !read_only)).transpose()?;
        let mut map: Vec<_> = (0..shared.as_ref().map_or(0, NamedTable::capacity) as u64).collect();
        if shared.is_some() {
            // SAFETY: `attr` is not null, and fi_av(3) makes `map_addr` an output.
            unsafe { (*attr).map_addr = map.as_mut_ptr().cast() };
        }
        if kind == FI_AV_UNSPEC {
            let chosen = if domain.attr.av_type == FI_AV_MAP { FI_AV_MAP } else { FI_AV_TABLE };
            // SAFETY: `attr` is not null, and fi_av(3) makes an unspecified `type` an output.
            unsafe { (*attr).r#type = chosen };
        }
        let table = Table::new(wanted.flags & FI_AV_USER_ID != 0, shared);
        let vector = AddressVector::new(bits as u32, table).into();
        Object::open(Av { domain, vector, read_only, _map: map }, context, out).uses(domain);
        Ok(())
    })
}

impl<P: Provider> Av<P> {
    const OPS: fi_ops_av = fi_ops_av {
        insert: Some(Self::insert),
        insertsvc: Some(Self::insertsvc),
        insertsym: Some(Self::insertsym),
        set_user_id: Some(Self::set_user_id),
        remove: Some(Self::remove),
        lookup: Some(Self::lookup),
        straddr: Some(Self::straddr),
        ..fi_ops_av::ENOSYS
    };

    fn ensure_writable(&self) -> Result<()> {
        ensure!(!self.read_only, ACCES, "the address vector was opened with FI_READ");
        Ok(())
    }

    /// The address of `node` and `service` that suits the domain best.
    fn resolve(&self, node: &CStr, service: Option<&CStr>) -> Result<SocketAddr> {
        let found = sockaddr::resolve(Some(node), service, 0).map_err(invalid)?;
        let usable = found.into_iter().filter(|address| self.domain.format.admits(address));
        let best = usable.min_by_key(|it| it.is_ipv4() != self.domain.address.is_ipv4());
        best.ok_or_else(|| error!(INVAL, "the node has no address in the domain's format"))
    }

    /// Inserts the valid addresses, and returns how many those were.
    ///
    /// # Safety
    ///
    /// `indices` is null or has room for an index of each address, and so has `context`, for an `int`
    /// of each, if `flags` has `FI_SYNC_ERR`. With `FI_AV_USER_ID`, `indices` holds the IDs.
    unsafe fn insert_all(
        &self,
        addresses: impl Iterator<Item = Result<SocketAddr>>,
        indices: *mut fi_addr_t,
        flags: u64,
        context: *mut c_void,
    ) -> Result<usize> {
        ensure_flags(flags, FI_MORE | FI_SYNC_ERR | FI_AV_USER_ID | FI_FIREWALL_ADDR)?;
        self.ensure_writable()?;
        let with_ids = flags & FI_AV_USER_ID != 0;
        ensure!(!with_ids || !indices.is_null(), INVAL, "FI_AV_USER_ID needs the IDs in fi_addr");
        let report = flags & FI_SYNC_ERR != 0;
        ensure!(!report || !context.is_null(), INVAL, "FI_SYNC_ERR needs an array as the context");
        self.vector.extend(|av| {
            let mut inserted = 0;
            ensure!(
                !with_ids || !av.by_user_id,
                INVAL,
                "this address vector takes its IDs by fi_av_set_user_id"
            );
            for (n, address) in addresses.enumerate() {
                let (index, code) = match address.and_then(|it| av.insert(it)) {
                    Ok(index) => (index, 0),
                    Err(error) => {
                        tracing::warn!("fi_av_insert: address {n}: {error}");
                        (FI_ADDR_NOTAVAIL, error.errno().raw())
                    }
                };
                inserted += usize::from(code == 0);
                if flags & FI_FIREWALL_ADDR != 0 && code == 0 {
                    av.firewalled.insert(index as usize);
                }
                // SAFETY: `indices` and `context` each have an element for address `n`. Neither is
                // used if it is null, by the checks above.
                unsafe {
                    if with_ids && code == 0 {
                        av.set_user_id(index as usize, indices.add(n).read());
                    }
                    if !indices.is_null() {
                        indices.add(n).write(index);
                    }
                    if report {
                        context.cast::<c_int>().add(n).write(code);
                    }
                }
            }
            Ok(inserted)
        })
    }

    unsafe extern "C" fn insert(
        av: *mut fid_av,
        addresses: *const c_void,
        count: usize,
        indices: *mut fi_addr_t,
        flags: u64,
        context: *mut c_void,
    ) -> c_int {
        // SAFETY: `av` is open, `count` addresses lie end to end, and each output array that is in
        // use has `count` elements.
        counted("fi_av_insert", || unsafe {
            ensure!(count == 0 || !addresses.is_null(), INVAL, "addr is null");
            let av = Object::<Self>::of(av);
            let addresses = av.domain.format.decode_all(addresses.cast(), count);
            av.insert_all(addresses, indices, flags, context)
        }) as c_int
    }

    unsafe extern "C" fn insertsvc(
        av: *mut fid_av,
        node: *const c_char,
        service: *const c_char,
        index: *mut fi_addr_t,
        flags: u64,
        context: *mut c_void,
    ) -> c_int {
        // SAFETY: `av` is open, the names are null or C strings, and each output has one element.
        counted("fi_av_insertsvc", || unsafe {
            let av = Object::<Self>::of(av);
            let node = string(node).ok_or_else(|| error!(INVAL, "node is null"))?;
            av.insert_all([av.resolve(node, string(service))].into_iter(), index, flags, context)
        }) as c_int
    }

    unsafe extern "C" fn insertsym(
        av: *mut fid_av,
        node: *const c_char,
        nodes: usize,
        service: *const c_char,
        services: usize,
        indices: *mut fi_addr_t,
        flags: u64,
        context: *mut c_void,
    ) -> c_int {
        // SAFETY: `av` is open, the names are null or C strings, and each output array that is in use
        // has `nodes * services` elements.
        counted("fi_av_insertsym", || unsafe {
            let av = Object::<Self>::of(av);
            let node = string(node).ok_or_else(|| error!(INVAL, "node is null"))?.to_string_lossy();
            let countable =
                nodes.checked_mul(services.max(1)).is_some_and(|it| c_int::try_from(it).is_ok());
            ensure!(countable, INVAL, "{nodes} nodes of {services} services are too many");
            // Names are resolved before the table is locked, since that can take long.
            let first = |n| av.resolve(&c_string(&sockaddr::nth_node(&node, n)?), string(service));
            let mut firsts = Vec::new();
            firsts.try_reserve(nodes).map_err(|_| error!(NOMEM, "{nodes} nodes are too many"))?;
            firsts.extend((0..nodes).map(first));
            let addresses = firsts.iter().flat_map(|first| {
                (0..services).map(move |n| {
                    let mut address = first.clone()?;
                    let port = u16::try_from(usize::from(address.port()) + n);
                    address.set_port(port.map_err(|_| error!(INVAL, "the port is out of range"))?);
                    Ok(address)
                })
            });
            av.insert_all(addresses, indices, flags, context)
        }) as c_int
    }

    unsafe extern "C" fn set_user_id(
        av: *mut fid_av,
        index: fi_addr_t,
        id: fi_addr_t,
        flags: u64,
    ) -> c_int {
        status("fi_av_set_user_id", || {
            ensure_flags(flags, 0)?;
            // SAFETY: `av` is an open address vector.
            let av = unsafe { Object::<Self>::of(av) };
            av.vector.set_user_id(index, id)
        })
    }

    unsafe extern "C" fn remove(
        av: *mut fid_av,
        indices: *mut fi_addr_t,
        count: usize,
        flags: u64,
    ) -> c_int {
        status("fi_av_remove", || {
            ensure_flags(flags, 0)?;
            // SAFETY: `av` is open, and `indices` is null or has `count` elements.
            let (av, indices) =
                unsafe { (Object::<Self>::of(av), array(indices, count, "fi_addr")?) };
            av.ensure_writable()?;
            av.vector.remove(indices)
        })
    }

    unsafe extern "C" fn lookup(
        av: *mut fid_av,
        index: fi_addr_t,
        buffer: *mut c_void,
        len: *mut usize,
    ) -> c_int {
        // SAFETY: `av` is open, `len` is null or valid, and `buffer` is null or has `*len` bytes.
        status("fi_av_lookup", || unsafe {
            let av = Object::<Self>::of(av);
            // A short buffer is not an error here: the program sees it from the returned length.
            give(&av.domain.format.encode(av.vector.lookup(index)?), buffer.cast(), len).map(drop)
        })
    }

    unsafe extern "C" fn straddr(
        av: *mut fid_av,
        address: *const c_void,
        buffer: *mut c_char,
        len: *mut usize,
    ) -> *const c_char {
        // SAFETY: `av` is open, `address` is null or in its format, `len` is null or valid, and
        // `buffer` is null or has `*len` bytes.
        let code = status("fi_av_straddr", || unsafe {
            let text =
                sockaddr::to_string(Object::<Self>::of(av).domain.format.decode(address.cast()).0?);
            give_text(text.as_bytes(), buffer, *required(len, "len")?);
            len.write(text.len() + 1);
            Ok(())
        });
        if code == 0 { buffer } else { ptr::null() }
    }
}
