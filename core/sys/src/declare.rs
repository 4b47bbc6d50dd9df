//! Macros that declare an item and, in tests, record it for comparison with the C headers.
//!
//! `[major, minor]` after a name gives the libfabric release that introduced it.

use core::ffi::{c_char, c_int};

use crate::FI_ENOSYS;

/// What a call that is not implemented returns.
pub(crate) trait Unimplemented {
    const RESULT: Self;
}

impl Unimplemented for c_int {
    const RESULT: Self = -FI_ENOSYS;
}

impl Unimplemented for isize {
    const RESULT: Self = -FI_ENOSYS as isize;
}

impl Unimplemented for u64 {
    const RESULT: Self = 0;
}

impl Unimplemented for *const c_char {
    const RESULT: Self = core::ptr::null();
}

macro_rules! constants {
    ($($ty:ty { $($name:ident $([$major:literal, $minor:literal])? = $value:expr,)* })*) => {
        $($(pub const $name: $ty = $value;)*)*

        #[cfg(test)]
        pub(crate) const CONSTANTS: &[crate::abi::Constant] = &[$($(crate::abi::Constant {
            name: stringify!($name),
            value: $name as u64,
            since: 0 $(+ crate::FI_VERSION($major, $minor))?,
        },)*)*];
    };
}

macro_rules! structs {
    ($($name:ident { $($field:ident $([$major:literal, $minor:literal])?: $ty:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Debug, Default)]
            pub struct $name {
                $(
                    $(#[doc = concat!("Since libfabric ", $major, ".", $minor, ".")])?
                    pub $field: $ty,
                )*
            }
        )*

        #[cfg(test)]
        pub(crate) const STRUCTS: &[crate::abi::Struct] = &[$(crate::abi::Struct {
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$(crate::abi::Field {
                name: stringify!($field),
                offset: core::mem::offset_of!($name, $field),
                ty: crate::abi::Type::Data(stringify!($ty), size_of::<$ty>()),
                since: 0 $(+ crate::FI_VERSION($major, $minor))?,
            },)*],
        },)*];
    };
}

/// Declares `fi_ops_*` tables: a size, then function slots.
macro_rules! tables {
    ($($name:ident {
        $($slot:ident $([$major:literal, $minor:literal])? ($($arg:ty),*) -> $ret:ty;)*
    })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Debug)]
            pub struct $name {
                pub size: usize,
                $(
                    $(#[doc = concat!("Since libfabric ", $major, ".", $minor, ".")])?
                    pub $slot: Option<unsafe extern "C" fn($($arg),*) -> $ret>,
                )*
            }

            impl $name {
                /// A table whose every call fails with `-FI_ENOSYS`. libfabric calls most slots
                /// without checking them, so a provider starts from this one.
                pub const ENOSYS: Self = Self {
                    size: size_of::<Self>(),
                    $($slot: {
                        extern "C" fn $slot($(_: $arg),*) -> $ret {
                            crate::declare::Unimplemented::RESULT
                        }
                        Some($slot)
                    },)*
                };
            }
        )*

        #[cfg(test)]
        pub(crate) const TABLES: &[crate::abi::Struct] = &[$(crate::abi::Struct {
            name: stringify!($name),
            size: size_of::<$name>(),
            fields: &[$(crate::abi::Field {
                name: stringify!($slot),
                offset: core::mem::offset_of!($name, $slot),
                ty: crate::abi::Type::Function(&[$(stringify!($arg)),*], stringify!($ret)),
                since: 0 $(+ crate::FI_VERSION($major, $minor))?,
            },)*],
        },)*];
    };
}

/// Declares structures that appear only behind pointers.
macro_rules! opaque {
    ($($name:ident),*) => {$(
        #[repr(C)]
        #[derive(Debug)]
        pub struct $name([u8; 0]);
    )*};
}
