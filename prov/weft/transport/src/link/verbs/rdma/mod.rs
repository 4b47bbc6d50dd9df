//! RDMA on the program's own memory: its [`registrations`], the [`transfers`] that the device makes
//! of it, and the QPs for [`one_sided`] access.

mod one_sided;
mod registrations;
mod transfers;

pub(super) use self::one_sided::OneSided;
pub(super) use self::registrations::{Registered, Registrations, Use};
pub(super) use self::transfers::Transfers;
