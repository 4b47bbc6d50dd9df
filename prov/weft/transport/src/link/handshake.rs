//! The handshake: the first bytes on a channel, the proof of the job key in them, and the reasons
//! to refuse them.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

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

    pub(super) fn secret(&self) -> &[u8] {
        &self.0
    }

    fn mac(&self, handshake: &Handshake) -> Hmac<Sha256> {
        let mac = Hmac::new_from_slice(self.secret()).expect("HMAC takes a key of any length");
        mac.chain_update(&handshake.as_bytes()[..std::mem::offset_of!(Handshake, proof)])
    }
}

impl fmt::Debug for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobKey").finish_non_exhaustive()
    }
}

/// The direction of a handshake. The proof covers it, so a request cannot be replayed as a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Opens a channel.
    Request = 1,
    /// Accepts one, over TCP.
    Reply,
    /// Asks for the context's state, over the abstract socket.
    Inspect,
    /// Asks a passive context for a connection.
    Connect,
    /// The two answers to that.
    Accept,
    Reject,
}

/// A context's use of the verbs link, whose channels begin as TCP connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum VerbsMode {
    Off,
    Preferred,
    /// There is no fallback to TCP.
    Required,
}

/// Every wire version starts with the same two fields, so that a mismatch can be reported.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Handshake {
    magic: [u8; 4],
    version: U16,
    role: u8,
    verbs: u8,
    incarnation: U64,
    pub(super) from: Address,
    to: Address,
    proof: [u8; 32],
}

impl Handshake {
    /// Parses the start of `bytes`, or returns `None` if more must arrive. A wrong magic number or
    /// version is refused as soon as it shows.
    pub(super) fn parse(bytes: &[u8]) -> Result<Option<Self>, Error> {
        let (magic, rest) = bytes.split_at(bytes.len().min(MAGIC.len()));
        if !MAGIC.starts_with(magic) {
            return Err(Error::Protocol);
        }
        if rest.first_chunk().is_some_and(|&version| u16::from_le_bytes(version) != WIRE_VERSION) {
            return Err(Error::Version);
        }
        Ok(Self::read_from_prefix(bytes).ok().map(|(handshake, _)| handshake))
    }

    pub(super) fn inspect() -> Self {
        let (version, role) = (U16::new(WIRE_VERSION), Role::Inspect as u8);
        Self { magic: MAGIC, version, role, ..Self::new_zeroed() }
    }

    pub(super) fn is_inspection(&self) -> bool {
        self.role == Role::Inspect as u8
    }

    pub(super) fn incarnation(&self) -> Incarnation {
        self.incarnation.get()
    }

    pub(super) fn verbs(&self) -> VerbsMode {
        match self.verbs {
            0 => VerbsMode::Off,
            1 => VerbsMode::Preferred,
            _ => VerbsMode::Required,
        }
    }
}

/// What a context states about itself in a handshake, and checks its peers against.
#[derive(Clone, Debug)]
pub(super) struct Identity {
    pub(super) address: Address,
    /// The listener's address, which may be a wildcard.
    pub(super) bound: Address,
    pub(super) incarnation: Incarnation,
    pub(super) key: JobKey,
    pub(super) verbs: VerbsMode,
}

impl Identity {
    pub(super) fn handshake(&self, to: Address, role: Role) -> Handshake {
        let mut handshake = Handshake {
            magic: MAGIC,
            version: U16::new(WIRE_VERSION),
            role: role as u8,
            verbs: self.verbs as u8,
            incarnation: U64::new(self.incarnation),
            from: self.address,
            to,
            proof: [0; 32],
        };
        handshake.proof = self.key.mac(&handshake).finalize().into_bytes().into();
        handshake
    }

    pub(super) fn check(&self, handshake: &Handshake, role: Role) -> Result<(), Error> {
        if handshake.role != role as u8 {
            return Err(Error::Protocol);
        }
        // Any listener that we connect to learns a valid proof. It must not be able to replay that
        // to a third context, so a proof holds only for the address that it names.
        let for_us = self.key.0.is_empty() || self.answers_to(handshake.to);
        let proven = self.key.mac(handshake).verify_slice(&handshake.proof).is_ok();
        match (self.verbs, handshake.verbs()) {
            _ if !for_us || !proven => Err(Error::OtherKey),
            (VerbsMode::Off, VerbsMode::Required) | (VerbsMode::Required, VerbsMode::Off) => {
                Err(Error::NoLink)
            }
            _ => Ok(()),
        }
    }

    fn answers_to(&self, address: Address) -> bool {
        let [asked, bound] = [address, self.bound].map(std::net::SocketAddr::from);
        asked.port() == bound.port() && (bound.ip().is_unspecified() || asked.ip() == bound.ip())
    }
}

/// The reasons to refuse a handshake. The refusal byte on the wire is the index plus one.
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

/// The error that a refusal byte stands for. Zero is no refusal.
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
            verbs: VerbsMode::Off,
        }
    }

    #[test]
    fn a_proof_holds_for_one_key_one_listener_and_one_role() {
        let listener = identity(2, b"secret");
        let request = identity(1, b"secret").handshake(listener.address, Role::Request);
        assert_eq!(listener.check(&request, Role::Request), Ok(()));
        assert_eq!(listener.check(&request, Role::Reply), Err(Error::Protocol));
        for other in [identity(2, b"Secret"), identity(2, b""), identity(3, b"secret")] {
            assert_eq!(other.check(&request, Role::Request), Err(Error::OtherKey));
        }
    }

    #[test]
    fn no_bit_of_a_handshake_can_change() {
        let listener = identity(2, b"secret");
        let request = identity(1, b"secret").handshake(listener.address, Role::Request);
        for bit in 0..8 * size_of::<Handshake>() {
            let mut forged = request;
            forged.as_mut_bytes()[bit / 8] ^= 1 << (bit % 8);
            assert!(listener.check(&forged, Role::Request).is_err(), "bit {bit}");
        }
    }
}
