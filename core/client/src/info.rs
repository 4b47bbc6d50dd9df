//! Hints, and `fi_getinfo`.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use weft_sys::*;

use crate::library::{fi_dupinfo, fi_freeinfo, fi_getinfo};
use crate::{Error, Result};

/// One `fi_info`, with all its attributes: hints, or a result.
///
/// It dereferences to the C structure. Pointers and their lengths are set only through the methods.
/// If one is changed in another way, calls that would pass it on give `FI_EINVAL`, and other
/// methods panic.
#[derive(Debug)]
pub struct Info {
    raw: NonNull<fi_info>,
    /// libfabric's own `domain_attr`. An older release allocates a shorter structure than ours, to
    /// which no reference may be made, so `raw` points at a full-sized copy.
    host_domain: *mut fi_domain_attr,
    /// Each pointer and each length in the structures, and its right value.
    guarded: Vec<(*mut Word, Word)>,
}

/// A field that is a pointer or a length.
type Word = *mut c_void;

// SAFETY: an `Info` owns plain memory.
unsafe impl Send for Info {}
// SAFETY: nothing changes it through a shared reference.
unsafe impl Sync for Info {}

macro_rules! attributes {
    ($($get:ident $get_mut:ident $field:ident $ty:ty;)*) => {$(
        #[doc = concat!("The `", stringify!($field), "`.")]
        pub fn $get(&self) -> &$ty {
            self.assert_intact();
            // SAFETY: `copy` saw that the attribute exists, and `self` owns it.
            unsafe { &*self.$field }
        }

        #[doc = concat!("The `", stringify!($field), "`, to change.")]
        pub fn $get_mut(&mut self) -> &mut $ty {
            self.assert_intact();
            // SAFETY: `copy` saw that the attribute exists, and `self` owns it.
            unsafe { &mut *self.$field }
        }
    )*};
}

impl Info {
    /// Hints that ask for a provider, and for nothing else.
    pub fn hints(provider: &str) -> Self {
        // SAFETY: null asks for an empty structure.
        let mut hints = unsafe { Self::copy(ptr::null()) };
        replace_text(&mut hints.fabric_mut().prov_name, provider);
        hints.guard();
        hints
    }

    /// # Safety
    /// `source` is null or a valid `fi_info`.
    unsafe fn copy(source: *const fi_info) -> Self {
        // SAFETY: `source` is null or a valid `fi_info`, and `fi_dupinfo` takes either.
        let mut raw = NonNull::new(unsafe { fi_dupinfo(source) }).expect("out of memory");
        // SAFETY: the copy is ours alone.
        let info = unsafe { raw.as_mut() };
        let lacking = info.tx_attr.is_null()
            || info.rx_attr.is_null()
            || info.ep_attr.is_null()
            || info.domain_attr.is_null()
            || info.fabric_attr.is_null();
        assert!(!lacking, "the provider left an attribute out of its fi_info");

        let host_domain = std::mem::replace(&mut info.domain_attr, Box::into_raw(Box::default()));
        // SAFETY: both structures have the common part.
        unsafe { copy_common(host_domain, info.domain_attr) };
        let mut copy = Self { raw, host_domain, guarded: Vec::new() };
        copy.guard();
        copy
    }

    /// Takes the pointers and lengths for right as they are now.
    fn guard(&mut self) {
        macro_rules! words {
            ($($of:expr => $($field:ident)*;)*) => {
                [$($((&raw mut (*$of).$field).cast::<Word>(),)*)*]
            };
        }
        let info = self.as_raw();
        // SAFETY: the structure and its attributes are valid, and each of these fields is one word.
        self.guarded = unsafe {
            let places = words! {
                info => next src_addr src_addrlen dest_addr dest_addrlen handle nic;
                info => tx_attr rx_attr ep_attr domain_attr fabric_attr;
                (*info).ep_attr => auth_key auth_key_size;
                (*info).domain_attr => domain name auth_key auth_key_size;
                (*info).fabric_attr => fabric name prov_name;
            };
            places.map(|place| (place, *place)).into()
        };
    }

    /// The C structure, for libfabric to follow its pointers.
    pub(crate) fn checked(&self) -> Result<*mut fi_info> {
        // SAFETY: the places are in structures that `self` owns.
        let intact = self.guarded.iter().all(|&(place, value)| unsafe { *place == value });
        intact.then(|| self.as_raw()).ok_or(Error(FI_EINVAL))
    }

    fn assert_intact(&self) {
        assert!(self.checked().is_ok(), "a pointer or a length was set without `Info::edit`");
    }

    /// Lets `change` set pointers and lengths that have no method, such as `handle`.
    ///
    /// # Safety
    /// It leaves a valid `fi_info` with the same attributes, which `fi_freeinfo` can free.
    pub unsafe fn edit(&mut self, change: impl FnOnce(&mut Self)) {
        self.assert_intact();
        change(self);
        self.guard();
    }

    /// Takes the first of a list that was made in another way.
    ///
    /// # Safety
    /// `owned` is a valid `fi_info`, which nothing else uses or frees.
    pub unsafe fn take(owned: *mut fi_info) -> Self {
        assert!(!owned.is_null(), "the provider gave no fi_info");
        // SAFETY: `owned` is valid until it is freed here, and nobody else frees it.
        unsafe {
            let info = Self::copy(owned);
            fi_freeinfo(owned);
            info
        }
    }

    /// Starts an `fi_getinfo` call with these hints.
    pub fn query(&self) -> Query<'_> {
        Query { hints: Some(self), ..Query::default() }
    }

    /// The C structure, which stays owned by `self`.
    pub fn as_raw(&self) -> *mut fi_info {
        self.raw.as_ptr()
    }

    attributes! {
        tx tx_mut tx_attr fi_tx_attr;
        rx rx_mut rx_attr fi_rx_attr;
        ep ep_mut ep_attr fi_ep_attr;
        domain domain_mut domain_attr fi_domain_attr;
        fabric fabric_mut fabric_attr fi_fabric_attr;
    }

    /// The provider's name, such as `tcp;ofi_rxm`.
    pub fn provider(&self) -> &str {
        text(&self.fabric().prov_name)
    }

    /// The fabric's name.
    pub fn fabric_name(&self) -> &str {
        text(&self.fabric().name)
    }

    /// The domain's name.
    pub fn domain_name(&self) -> &str {
        text(&self.domain().name)
    }

    /// The source address, which may be empty.
    pub fn source(&self) -> &[u8] {
        self.assert_intact();
        bytes(&self.src_addr, self.src_addrlen)
    }

    /// The destination address, which may be empty.
    pub fn destination(&self) -> &[u8] {
        self.assert_intact();
        bytes(&self.dest_addr, self.dest_addrlen)
    }

    /// Sets the fabric's name.
    pub fn set_fabric_name(&mut self, name: &str) {
        replace_text(&mut self.fabric_mut().name, name);
        self.guard();
    }

    /// Sets the domain's name.
    pub fn set_domain_name(&mut self, name: &str) {
        replace_text(&mut self.domain_mut().name, name);
        self.guard();
    }

    /// Sets the source address.
    pub fn set_source(&mut self, address: &[u8]) {
        self.assert_intact();
        self.src_addrlen = replace(&mut self.src_addr, address);
        self.guard();
    }

    /// Sets the endpoint's authorization key.
    pub fn set_auth_key(&mut self, key: &[u8]) {
        let ep = self.ep_mut();
        ep.auth_key_size = replace(&mut ep.auth_key, key);
        self.guard();
    }
}

impl Clone for Info {
    fn clone(&self) -> Self {
        self.assert_intact();
        // SAFETY: `self` is valid.
        unsafe { Self::copy(self.as_raw()) }
    }
}

impl Deref for Info {
    type Target = fi_info;

    fn deref(&self) -> &fi_info {
        // SAFETY: `self` owns the structure.
        unsafe { self.raw.as_ref() }
    }
}

impl DerefMut for Info {
    fn deref_mut(&mut self) -> &mut fi_info {
        // SAFETY: `self` owns the structure.
        unsafe { self.raw.as_mut() }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the places are in structures that `self` owns, and get their right values back.
        self.guarded.iter().for_each(|&(place, value)| unsafe { *place = value });
        let host_domain = self.host_domain;
        let ours = std::mem::replace(&mut self.domain_attr, host_domain);
        // SAFETY: `ours` is the box that `copy` made. Its pointers go back into libfabric's
        // structure, so `fi_freeinfo` frees each of them once.
        unsafe {
            copy_common(ours, host_domain);
            drop(Box::from_raw(ours));
            fi_freeinfo(self.as_raw());
        }
    }
}

/// The arguments of `fi_getinfo`. The default has no hints, and the host's version.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "fi_getinfo(3) documents these names")]
pub struct Query<'a> {
    pub version: u32,
    pub node: Option<&'a str>,
    pub service: Option<&'a str>,
    pub flags: u64,
    pub hints: Option<&'a Info>,
}

impl Default for Query<'_> {
    fn default() -> Self {
        Self { version: crate::version(), node: None, service: None, flags: 0, hints: None }
    }
}

impl Query<'_> {
    /// The best result.
    pub fn get(self) -> Result<Info> {
        self.all()?.into_iter().next().ok_or(Error(FI_ENODATA))
    }

    /// All results, best first.
    pub fn all(self) -> Result<Vec<Info>> {
        let hints = self.hints.map_or(Ok(ptr::null_mut()), Info::checked)?;
        // SAFETY: the hints are null, or were just checked.
        unsafe { self.all_for(hints) }
    }

    /// The same for hints that no [`Info`] can hold, such as those that lack an attribute.
    ///
    /// # Safety
    /// `hints` is null or valid.
    pub unsafe fn all_for(self, hints: *const fi_info) -> Result<Vec<Info>> {
        let (node, service) = (self.node.map(c_string), self.service.map(c_string));
        let pointer = |text: &Option<CString>| text.as_deref().map_or(ptr::null(), CStr::as_ptr);
        let mut list = ptr::null_mut();
        // SAFETY: each pointer is null or valid, and the list is freed only once it is copied.
        unsafe {
            let (node, service) = (pointer(&node), pointer(&service));
            let code = fi_getinfo(self.version, node, service, self.flags, hints, &raw mut list);
            Error::check(code as isize)?;
            let results = std::iter::successors(list.as_ref(), |info| info.next.as_ref());
            let results = results.map(|info| Info::copy(info)).collect();
            fi_freeinfo(list);
            Ok(results)
        }
    }
}

/// Copies the fields that every host has.
///
/// # Safety
/// Both pointers are valid for those fields.
unsafe fn copy_common(from: *const fi_domain_attr, to: *mut fi_domain_attr) {
    let len = std::mem::offset_of!(fi_domain_attr, max_ep_auth_key);
    // SAFETY: both structures are valid for `len` bytes, and are separate allocations.
    unsafe { ptr::copy_nonoverlapping(from.cast::<u8>(), to.cast(), len) }
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text).expect("a name has no NUL")
}

fn text(field: &*mut c_char) -> &str {
    if field.is_null() {
        return "";
    }
    // SAFETY: a name in an `fi_info` is a C string that lives as long as its field.
    unsafe { CStr::from_ptr(*field) }.to_str().expect("a name is UTF-8")
}

fn bytes(field: &*mut c_void, len: usize) -> &[u8] {
    if field.is_null() {
        return &[];
    }
    // SAFETY: an address in an `fi_info` has its stated length, and lives as long as its field.
    unsafe { std::slice::from_raw_parts(field.cast(), len) }
}

fn replace_text(field: &mut *mut c_char, text: &str) {
    replace(field, c_string(text).as_bytes_with_nul());
}

/// Puts a copy of `value` in a field that libfabric will free, and returns its length.
fn replace<T>(field: &mut *mut T, value: &[u8]) -> usize {
    unsafe extern "C" {
        fn realloc(old: *mut c_void, len: usize) -> *mut u8;
    }
    // SAFETY: the field is null or from `malloc`, and the new block has room for the value.
    unsafe {
        let block = realloc(field.cast(), value.len().max(1));
        assert!(!block.is_null(), "out of memory");
        block.copy_from_nonoverlapping(value.as_ptr(), value.len());
        *field = block.cast();
    }
    value.len()
}
