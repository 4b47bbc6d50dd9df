//! A case, and what it needs in order to apply.

/// A test. It runs in a process of its own, in which libfabric has not yet loaded any provider.
pub(crate) struct Case {
    pub(crate) path: &'static str,
    pub(crate) needs: &'static [Need],
    pub(crate) body: fn(),
}

impl Case {
    /// The name that filters select: the module, then the function.
    pub(crate) fn name(&self) -> &'static str {
        self.path.split_once("::cases::").map_or(self.path, |(_, name)| name)
    }
}

/// A condition under which a case holds.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Need {
    /// The provider has these capabilities.
    Caps(u64),
    /// The provider is weft: the manual does not promise this.
    Weft,
    /// The provider is weft, and reaches local peers by shared memory.
    Shm,
    /// The provider is weft, and reaches local peers by TCP.
    Tcp,
    /// The provider is weft, and `FABTESTS_MEMORY` says that there is a GPU.
    Gpu,
    /// That GPU is the stand-in, which can be made to fail.
    StandIn,
    /// libfabric is of version 2 or later.
    Libfabric2,
    /// The suite may become another user.
    Root,
    /// The suite may make a mount namespace.
    Mounts,
}

/// Declares a module's `CASES`: each function, with its needs in brackets.
macro_rules! cases {
    ($($body:ident $([$($need:expr),*])?,)*) => {
        pub(super) const CASES: &[Case] = &[$(Case {
            path: concat!(module_path!(), "::", stringify!($body)),
            needs: &[$($($need),*)?],
            body: $body,
        }),*];
    };
}
pub(crate) use cases;
