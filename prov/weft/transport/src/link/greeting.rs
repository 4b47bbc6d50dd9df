//! The first bytes on a channel, the proof of the job key in them, and the ways to refuse them.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::link::api::{Incarnation, WIRE_VERSION};
use crate::{Address, Error};

const MAGIC: [u8; 4] = *b"weft";

/// The secret that the contexts of a job share. The default is none, which is the empty key.
#[derive(Clone, Default)]
pub struct JobKey(Box<[u8]>);

impl JobKey {
    /// A key of any length.
    pub fn new(secret: &[u8]) -> Self {
        Self(secret.into())
    }

    fn mac(&self, greeting: &Greeting) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        mac.chain_update(&greeting.as_bytes()[..std::mem::offset_of!(Greeting, proof)])
    }
}

impl fmt::Debug for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobKey").finish_non_exhaustive()
    }
}

/// What a greeting is for. The proof covers it, so that none can be replayed as another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Opens a channel.
    Call = 1,
    /// Accepts one, over TCP.
    Answer,
}

/// What a context does with the verbs link, whose channels begin as TCP's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verbs {
    Off,
    Preferred,
    /// It does not allow the TCP link.
    Required,
}

/// Every version starts with the same two fields.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Greeting {
    magic: [u8; 4],
    version: U16,
    role: u8,
    verbs: u8,
    incarnation: U64,
    pub(super) from: Address,
    to: Address,
    proof: [u8; 32],
}

impl Greeting {
    /// The greeting at the start of `bytes`, if it is all there. Junk is refused as soon as it shows.
    pub(super) fn parse(bytes: &[u8]) -> Result<Option<Self>, Error> {
        let (magic, rest) = bytes.split_at(bytes.len().min(MAGIC.len()));
        if !MAGIC.starts_with(magic) {
            return Err(Error::Protocol);
        }
        if rest.first_chunk().is_some_and(|&version| u16::from_le_bytes(version) != WIRE_VERSION) {
            return Err(Error::Version);
        }
        Ok(Self::read_from_prefix(bytes).ok().map(|(greeting, _)| greeting))
    }

    pub(super) fn incarnation(&self) -> Incarnation {
        self.incarnation.get()
    }

    pub(super) fn verbs(&self) -> Verbs {
        match self.verbs {
            0 => Verbs::Off,
            1 => Verbs::Preferred,
            _ => Verbs::Required,
        }
    }
}

/// Who a context is to its peers.
#[derive(Clone, Debug)]
pub(super) struct Identity {
    pub(super) address: Address,
    /// Where it listens, which may be the wildcard.
    pub(super) bound: Address,
    pub(super) incarnation: Incarnation,
    pub(super) key: JobKey,
    pub(super) verbs: Verbs,
}

impl Identity {
    pub(super) fn greet(&self, to: Address, role: Role) -> Greeting {
        let mut greeting = Greeting {
            magic: MAGIC,
            version: U16::new(WIRE_VERSION),
            role: role as u8,
            verbs: self.verbs as u8,
            incarnation: U64::new(self.incarnation),
            from: self.address,
            to,
            proof: [0; 32],
        };
        greeting.proof = self.key.mac(&greeting).finalize().into_bytes().into();
        greeting
    }

    pub(super) fn check(&self, greeting: &Greeting, role: Role) -> Result<(), Error> {
        if greeting.role != role as u8 {
            return Err(Error::Protocol);
        }
        // Whoever is called learns a proof, which must open no other door.
        let for_us = self.key.0.is_empty() || self.answers_to(greeting.to);
        let proven = self.key.mac(greeting).verify_slice(&greeting.proof).is_ok();
        match (self.verbs, greeting.verbs()) {
            _ if !for_us || !proven => Err(Error::OtherKey),
            (Verbs::Off, Verbs::Required) | (Verbs::Required, Verbs::Off) => Err(Error::NoLink),
            _ => Ok(()),
        }
    }

    fn answers_to(&self, address: Address) -> bool {
        let [asked, bound] = [address, self.bound].map(std::net::SocketAddr::from);
        asked.port() == bound.port() && (bound.ip().is_unspecified() || asked.ip() == bound.ip())
    }
}

/// The reasons for which a greeting is refused. The byte that says so is the position plus one.
const REFUSALS: [Error; 6] = [
    Error::Refused,
    Error::Version,
    Error::Protocol,
    Error::OtherUser,
    Error::OtherKey,
    Error::NoLink,
];

pub(super) fn refusal_byte(error: Error) -> u8 {
    REFUSALS.iter().position(|&refusal| refusal == error).unwrap_or(0) as u8 + 1
}

pub(super) fn refusal(byte: u8) -> Option<Error> {
    Some(REFUSALS.get(usize::from(byte).checked_sub(1)?).copied().unwrap_or(Error::Refused))
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use super::*;

    fn identity(port: u16, key: &[u8]) -> Identity {
        let address = SocketAddr::from(([127, 0, 0, 1], port)).into();
        Identity {
            address,
            bound: address,
            incarnation: port.into(),
            key: JobKey::new(key),
            verbs: Verbs::Off,
        }
    }

    #[test]
    fn a_proof_holds_for_one_key_one_callee_and_one_role() {
        let callee = identity(2, b"secret");
        let call = identity(1, b"secret").greet(callee.address, Role::Call);
        assert_eq!(callee.check(&call, Role::Call), Ok(()));
        assert_eq!(callee.check(&call, Role::Answer), Err(Error::Protocol));
        for other in [identity(2, b"Secret"), identity(2, b""), identity(3, b"secret")] {
            assert_eq!(other.check(&call, Role::Call), Err(Error::OtherKey));
        }
    }

    #[test]
    fn no_bit_of_a_greeting_can_change() {
        let callee = identity(2, b"secret");
        let call = identity(1, b"secret").greet(callee.address, Role::Call);
        for bit in 0..8 * size_of::<Greeting>() {
            let mut forged = call;
            forged.as_mut_bytes()[bit / 8] ^= 1 << (bit % 8);
            assert!(callee.check(&forged, Role::Call).is_err(), "bit {bit}");
        }
    }
}
