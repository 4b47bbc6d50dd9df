//! The two shapes of a data transfer call.

/// Calls that lend their buffers to the provider.
macro_rules! posts {
    ($($name:ident($($param:ident: $ty:ty),*) => $table:ident.$slot:ident($($arg:expr),*);)*) => {$(
        #[doc = concat!("`fi_", stringify!($name), "`.")]
        ///
        /// # Safety
        /// The buffers are valid, and left alone, until the operation ends or the endpoint closes.
        #[inline]
        pub unsafe fn $name(&self, $($param: $ty),*) -> Result {
            // SAFETY: the endpoint is open, and the buffers outlive the operation.
            unsafe { call!(self.as_raw() => $table.$slot($($arg),*)) }.map(drop)
        }
    )*};
}
pub(crate) use posts;

/// The same for calls that may name the region of their buffers: each is also one of [`Described`](crate::Described).
/// `$desc` and `$descs` stand for one descriptor, and for a list of them.
macro_rules! described_posts {
    (|$desc:ident, $descs:ident| $($name:ident($($param:ident: $ty:ty),*) => $table:ident.$slot:ident($($arg:expr),*);)*) => {
        impl Endpoint {$(
            #[doc = concat!("`fi_", stringify!($name), "`.")]
            ///
            /// # Safety
            /// The buffers are valid, and left alone, until the operation ends or the endpoint closes.
            #[inline]
            pub unsafe fn $name(&self, $($param: $ty),*) -> Result {
                // SAFETY: the contract is the same.
                unsafe { self.described(std::ptr::null_mut()).$name($($param),*) }
            }
        )*}

        impl crate::Described<'_> {$(
            #[doc = concat!("`fi_", stringify!($name), "`.")]
            ///
            /// # Safety
            /// The buffers are valid, and left alone, until the operation ends or the endpoint closes.
            #[inline]
            #[allow(unused_variables, reason = "a call takes one of the two")]
            pub unsafe fn $name(&self, $($param: $ty),*) -> Result {
                let ($desc, $descs) = (self.descs[0], self.list());
                // SAFETY: the endpoint is open, and the buffers outlive the operation.
                unsafe { call!(self.endpoint.as_raw() => $table.$slot($($arg),*)) }.map(drop)
            }
        )*}
    };
}
pub(crate) use described_posts;

/// Calls that are done with their buffer when they return.
macro_rules! injects {
    ($($name:ident($($param:ident: $ty:ty),*) => $table:ident.$slot:ident($($arg:expr),*);)*) => {$(
        #[doc = concat!("`fi_", stringify!($name), "`.")]
        #[inline]
        pub fn $name(&self, buf: &[u8], $($param: $ty),*) -> Result {
            let (start, len) = (buf.as_ptr().cast(), buf.len());
            // SAFETY: the endpoint is open, and the buffer outlives the call.
            unsafe { call!(self.as_raw() => $table.$slot(start, len, $($arg),*)) }.map(drop)
        }
    )*};
}
pub(crate) use injects;
