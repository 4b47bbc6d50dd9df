//! Device memory that local peers can map. The transport carries handles, and never opens one.

use std::any::Any;
use std::ops::Range;

/// An allocation of device memory, as the process that made it sees it.
pub trait Allocation: Send {
    /// Its addresses.
    fn range(&self) -> Range<u64>;

    /// A number that no other allocation at those addresses has had, or will have.
    fn id(&self) -> u64;

    /// What a peer maps it by, for as long as `self` lives: at most [`MAX_HANDLE`] bytes.
    fn export(&mut self) -> Option<Vec<u8>>;

    /// Whether peers may keep it mapped. A mapping keeps memory that has been freed from being reused.
    fn is_live(&self) -> bool;
}

/// The longest handle of an [`Allocation`].
pub const MAX_HANDLE: usize = 128;

/// What [`Completions::import`](crate::Completions::import) has made of a peer's [`Allocation`]. It is
/// dropped when the peer revokes that, or leaves.
pub type Import = Box<dyn Any + Send>;
