//! Long reads and writes by RDMA, which the target does not serve.
//!
//! The initiator asks once for a region's *window*: the device's name for it, its bounds and its
//! rights. It checks each access against that, and sends one that does not fit as frames, so that
//! the target denies it as on any link. The same two frames join the ends of the link's queue.
//!
//! The device's accesses and the frames take different ways, so each waits for the other. Frames
//! wait until the device is done. An access waits until earlier requests are answered, and until
//! the target has said that it has seen the earlier messages.
//!
//! If the target's program is to hear of an access, by a counter or by immediate data, a report
//! follows the bytes, and is acknowledged as a request is.

mod accesses;
mod grants;
mod windows;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

pub(super) use self::accesses::{Accesses, Ahead, Declined, Ended};
pub(crate) use self::grants::Grantees;
pub(super) use self::grants::Grants;
use super::{Initiator, Responder};
use crate::link::api::{Channel, Violation};
use crate::proto::io::FrameIo;
use crate::wire::{Header, Opcode};
use crate::{Access, Completions, RecvBuffer, Right, SendBuffer};

/// The flags of a `OneSided` frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// Asks for a window. Arguments: the key, and the initiator's end of the queue.
    Ask,
    /// Answers that. Argument: the target's end of the queue. Payload: a [`Grant`].
    Grant,
    /// Answers that the region has no window.
    Refuse,
    /// Says that a window has gone. Argument: the key.
    Revoke,
    /// Argument: the number of the initiator's messages that the target has handled.
    Seen,
    /// These three report an access. Arguments: key, offset. Payload: a [`Report`].
    Read,
    Written,
    WrittenWithData,
}

impl Step {
    fn header(self, args: [u64; 2], len: usize) -> Header {
        Header::new(Opcode::OneSided, self as u8, args, len)
    }

    fn of(header: &Header) -> Option<Self> {
        use Step::*;
        let all = [Ask, Grant, Refuse, Revoke, Seen, Read, Written, WrittenWithData];
        all.get(usize::from(header.flags())).copied()
    }
}

/// A window, as its initiator knows it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Grant {
    /// Tells the region from a later one with the same key.
    region: U64,
    origin: U64,
    len: U64,
    /// The device's address of the first byte.
    address: U64,
    rkey: U32,
    /// Each is a [`Right`].
    read: u8,
    write: u8,
}

impl Grant {
    fn right(&self, access: Access) -> Right {
        let byte = if access == Access::Read { self.read } else { self.write };
        let known = [Right::Granted, Right::Reported].into_iter().find(|&it| it as u8 == byte);
        known.unwrap_or(Right::Denied)
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Report {
    len: U64,
    data: U64,
    /// That of the window's [`Grant`].
    region: U64,
}

/// Handles a `OneSided` frame.
pub(crate) fn on_frame<C: Channel, S: SendBuffer, R: RecvBuffer>(
    io: &mut FrameIo<C, S, R>,
    header: &Header,
    (initiator, responder): (&mut Initiator<S, R>, &mut Responder),
    grantees: &mut Grantees,
    cq: &mut impl Completions<S, R>,
) -> Result<(), Violation> {
    const UNASKED: Violation = Violation("it spoke of a window that was not asked for");
    let step = Step::of(header).ok_or(Violation("it took an unknown step in RDMA"))?;
    let windows = initiator.one_sided.as_mut().map(|it| &mut it.windows).ok_or(UNASKED);
    let [first, second] = header.args();
    match step {
        Step::Ask => {
            responder.grants.get_or_insert_default().on_ask(io, [first, second], grantees, cq)?
        }
        Step::Grant => {
            let grant = io.read_payload(header)?;
            windows?.on_grant(&mut io.channel, first, grant).ok_or(UNASKED)?;
        }
        Step::Refuse => windows?.on_refusal().ok_or(UNASKED)?,
        Step::Revoke => windows?.on_revoke(first),
        Step::Seen => windows?.on_seen(first),
        Step::Read | Step::Written | Step::WrittenWithData => {
            let (report, 0) = responder.read_request(io, header)? else {
                return Err(Violation("a request has the wrong length"));
            };
            grants::on_report(io, step, header.args(), report, cq.memory())?;
        }
    }
    Ok(())
}
