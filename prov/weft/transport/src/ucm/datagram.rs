//! The wire format of connection management, and the proof of the job key in it.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use super::Id;
use crate::link::api::{Incarnation, WIRE_VERSION};

/// Not the handshake's magic number, so that neither's proof can pass for the other's.
const MAGIC: [u8; 4] = *b"wucm";

/// The bytes of the HMAC that a datagram carries.
const PROOF: usize = 16;

/// A value that travels as its bytes.
pub(crate) trait Plain: Copy + FromBytes + IntoBytes + Immutable + Unaligned {}

impl<T: Copy + FromBytes + IntoBytes + Immutable + Unaligned> Plain for T {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Request = 1,
    Reply,
    Ready,
    Disconnect,
    DisconnectReply,
}

impl Kind {
    const ALL: [Self; 5] =
        [Self::Request, Self::Reply, Self::Ready, Self::Disconnect, Self::DisconnectReply];
}

/// Why a datagram was not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dropped {
    /// It has the wrong length, magic number, version or kind.
    Malformed,
    /// It does not prove the job key.
    Unkeyed,
}

/// Names one end of one connection. No other has had that name, or will.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Name {
    incarnation: U64,
    id: U64,
}

impl Name {
    pub(super) fn new(incarnation: Incarnation, id: Id) -> Self {
        Self { incarnation: incarnation.into(), id: id.0.into() }
    }

    /// The connection that it names at the endpoint of that incarnation, if any.
    pub(super) fn id_at(self, incarnation: Incarnation) -> Option<Id> {
        (self.incarnation.get() == incarnation).then_some(Id(self.id.get()))
    }
}

/// All that it takes to send datagrams to one end of a connection.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct Invitation<A> {
    pub(super) name: Name,
    pub(super) address: A,
}

impl<A: Plain> Invitation<A> {
    pub(crate) fn address(&self) -> A {
        self.address
    }
}

/// Every kind has the same layout. Only a request and a reply fill in the terms.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub(crate) struct Datagram<A, T> {
    magic: [u8; 4],
    version: U16,
    kind: U16,
    pub(super) to: Name,
    pub(super) from: Invitation<A>,
    pub(super) terms: T,
    proof: [u8; PROOF],
}

/// Makes and checks datagrams with one job key.
pub(super) struct Codec(Hmac<Sha256>);

impl Codec {
    pub(super) fn new(job_key: &[u8]) -> Self {
        Self(Hmac::new_from_slice(job_key).expect("HMAC takes a key of any length"))
    }

    fn mac(&self, datagram: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update(&datagram[..datagram.len() - PROOF])
    }

    pub(super) fn encode<A: Plain, T: Plain>(
        &self,
        kind: Kind,
        from: Invitation<A>,
        to: Name,
        terms: Option<T>,
    ) -> Datagram<A, T> {
        let mut datagram = Datagram {
            magic: MAGIC,
            version: U16::new(WIRE_VERSION),
            kind: U16::new(kind as u16),
            to,
            from,
            terms: terms.unwrap_or_else(T::new_zeroed),
            proof: [0; PROOF],
        };
        let mac = self.mac(datagram.as_bytes()).finalize().into_bytes();
        datagram.proof.copy_from_slice(&mac[..PROOF]);
        datagram
    }

    pub(super) fn decode<A: Plain, T: Plain>(
        &self,
        bytes: &[u8],
    ) -> Result<(Kind, Datagram<A, T>), Dropped> {
        let datagram = Datagram::read_from_bytes(bytes).map_err(|_| Dropped::Malformed)?;
        let ours = datagram.magic == MAGIC && datagram.version.get() == WIRE_VERSION;
        let kind = Kind::ALL.into_iter().find(|&kind| datagram.kind.get() == kind as u16);
        let kind = kind.filter(|_| ours).ok_or(Dropped::Malformed)?;
        self.mac(bytes).verify_truncated_left(&datagram.proof).map_err(|_| Dropped::Unkeyed)?;
        Ok((kind, datagram))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Short = Datagram<u8, [u8; 2]>;

    fn reply(job_key: &[u8]) -> Short {
        let from = Invitation { name: Name::new(3, Id(4)), address: 5 };
        Codec::new(job_key).encode(Kind::Reply, from, Name::new(1, Id(2)), Some([6, 7]))
    }

    fn decode(job_key: &[u8], bytes: &[u8]) -> Result<Kind, Dropped> {
        Codec::new(job_key).decode(bytes).map(|(kind, _): (_, Short)| kind)
    }

    #[test]
    fn the_layout_is_the_documented_one() {
        let names = [1u64, 2, 3, 4].map(u64::to_le_bytes).concat();
        let fields = [b"wucm", &WIRE_VERSION.to_le_bytes()[..], &[2, 0], &names, &[5, 6, 7]];
        let mac = Codec::new(b"secret").0.chain_update(fields.concat()).finalize().into_bytes();
        assert_eq!(reply(b"secret").as_bytes(), [&fields.concat(), &mac[..16]].concat());
    }

    #[test]
    fn a_proof_holds_for_one_key() {
        assert_eq!(decode(b"secret", reply(b"secret").as_bytes()), Ok(Kind::Reply));
        for other in [&b"Secret"[..], b""] {
            assert_eq!(decode(b"secret", reply(other).as_bytes()), Err(Dropped::Unkeyed));
            assert_eq!(decode(other, reply(b"secret").as_bytes()), Err(Dropped::Unkeyed));
        }
    }

    #[test]
    fn no_bit_of_a_datagram_can_change() {
        for bit in 0..8 * size_of::<Short>() {
            let mut changed = reply(b"");
            changed.as_mut_bytes()[bit / 8] ^= 1 << (bit % 8);
            let well_formed = bit >= 64 || changed.kind.get() == Kind::Ready as u16;
            let expected = if well_formed { Dropped::Unkeyed } else { Dropped::Malformed };
            assert_eq!(decode(b"", changed.as_bytes()), Err(expected), "bit {bit}");
        }
    }

    #[test]
    fn only_one_length_is_read() {
        let padded = [reply(b"").as_bytes(), &[0; 8]].concat();
        for len in (0..=padded.len()).filter(|&len| len != size_of::<Short>()) {
            assert_eq!(decode(b"", &padded[..len]), Err(Dropped::Malformed), "{len} bytes");
        }
    }
}
