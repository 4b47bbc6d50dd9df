//! The first bytes on a channel, from the side that opened it, and the ways to refuse them.

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::protocol::link::Incarnation;
use crate::protocol::wire::VERSION;
use crate::{Address, Error};

const MAGIC: [u8; 4] = *b"weft";

/// Every version starts with the same two fields.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Greeting {
    magic: [u8; 4],
    version: U16,
    pub(super) address: Address,
    incarnation: U64,
}

impl Greeting {
    pub(super) fn new(address: Address, incarnation: Incarnation) -> Self {
        Self {
            magic: MAGIC,
            version: U16::new(VERSION),
            address,
            incarnation: U64::new(incarnation),
        }
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self, Error> {
        match bytes.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk) {
            Some(&version) if u16::from_le_bytes(version) != VERSION => Err(Error::Version),
            Some(_) => Self::read_from_bytes(bytes).map_err(|_| Error::Protocol),
            None => Err(Error::Protocol),
        }
    }

    pub(super) fn incarnation(&self) -> Incarnation {
        self.incarnation.get()
    }
}

/// The reasons for which a greeting is refused. The byte that says so is the position plus one.
const REFUSALS: [Error; 4] = [Error::Refused, Error::Version, Error::Protocol, Error::OtherUser];

pub(super) fn refusal_byte(error: Error) -> u8 {
    REFUSALS.iter().position(|&refusal| refusal == error).unwrap_or(0) as u8 + 1
}

pub(super) fn refusal(byte: u8) -> Option<Error> {
    Some(REFUSALS.get(usize::from(byte).checked_sub(1)?).copied().unwrap_or(Error::Refused))
}
