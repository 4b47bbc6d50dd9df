//! Memory that peers read and write with no part played by the program.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use hashbrown::HashMap;
use rustix::rand::{GetRandomFlags, getrandom};

use super::buffer::Buffer;
use super::endpoint::Endpoint;
use super::error::{Error, Failed};
use crate::{Access, Address, Memory, RmaRequest, Target};

/// What peers may do with a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// Read it.
    Read,
    /// Read and write it.
    ReadWrite,
}

/// All that a peer needs to reach a region. It prints and parses as `ADDRESS/NUMBER`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RegionKey {
    owner: Address,
    /// Random, so that no key can be guessed, or fits a region of a later process.
    number: u64,
}

impl RegionKey {
    /// The endpoint that has the region.
    pub fn owner(&self) -> Address {
        self.owner
    }

    fn at(&self, offset: usize) -> Target {
        Target { key: self.number, offset: offset as u64 }
    }
}

impl fmt::Display for RegionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{:016x}", self.owner, self.number)
    }
}

/// Text that is no [`RegionKey`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a region's key is an address, a slash and 16 hexadecimal digits")]
#[non_exhaustive]
pub struct ParseKeyError;

impl FromStr for RegionKey {
    type Err = ParseKeyError;

    fn from_str(text: &str) -> Result<Self, ParseKeyError> {
        let parse = |(owner, number): (&str, &str)| {
            Some(Self { owner: owner.parse().ok()?, number: u64::from_str_radix(number, 16).ok()? })
        };
        text.split_once('/').filter(|it| it.1.len() == 16).and_then(parse).ok_or(ParseKeyError)
    }
}

/// Bytes that peers can reach until this is dropped. A remote access that is under way then fails.
#[derive(Debug)]
pub struct Region {
    endpoint: Endpoint,
    number: u64,
}

impl Endpoint {
    /// Lets the peers that are given the region's [key](Region::key) reach `bytes`.
    pub fn expose(&self, bytes: Vec<u8>, rights: Rights) -> Region {
        let mut number = [0; 8];
        let filled = rustix::io::retry_on_intr(|| getrandom(&mut number, GetRandomFlags::empty()));
        filled.expect("the endpoint has used getrandom before");
        let number = u64::from_ne_bytes(number);
        self.0.lock().transfers.regions.0.insert(number, (bytes, rights));
        Region { endpoint: self.clone(), number }
    }

    /// Fills `buffer` from a peer's region. An empty one is first filled to its capacity.
    pub async fn read(
        &self,
        from: RegionKey,
        offset: usize,
        mut buffer: Vec<u8>,
    ) -> Result<Vec<u8>, Failed<Vec<u8>>> {
        buffer.resize(crate::RecvBuffer::capacity(&buffer), 0);
        let started = self.0.lock().read(from.owner, from.at(offset), &mut buffer);
        let (result, buffer) = match started {
            Ok(key) => self.transfer(key).await,
            Err(error) => (Err(error), buffer),
        };
        Failed::unless(result, buffer).map(|((), buffer)| buffer)
    }

    /// Copies `buffer` into a peer's region, and ends once the bytes are there. It takes effect in
    /// order with all else that is sent to that peer.
    pub async fn write<B: Buffer>(
        &self,
        to: RegionKey,
        offset: usize,
        buffer: B,
    ) -> Result<B, Failed<B>> {
        let buffer = Arc::new(buffer);
        let started = self.0.lock().write(to.owner, to.at(offset), buffer.clone());
        self.outgoing(started, buffer).await
    }
}

impl Region {
    /// What a peer reaches it by.
    pub fn key(&self) -> RegionKey {
        RegionKey { owner: self.endpoint.address(), number: self.number }
    }

    /// Copies out of it. A long remote write may be only partly there.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        self.with(offset, into.len(), |bytes| into.copy_from_slice(bytes))
    }

    /// Copies into it, whatever rights peers have.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<(), Error> {
        self.with(offset, from.len(), |bytes| bytes.copy_from_slice(from))
    }

    fn with(&self, offset: usize, len: usize, copy: impl FnOnce(&mut [u8])) -> Result<(), Error> {
        let mut state = self.endpoint.0.lock();
        state
            .transfers
            .regions
            .writable(self.number, offset as u64, len)
            .map(copy)
            .ok_or(Error::Denied)
    }

    /// Ends the peers' access, and gives the bytes back.
    pub fn into_bytes(self) -> Vec<u8> {
        self.withdraw().unwrap_or_default()
    }

    fn withdraw(&self) -> Option<Vec<u8>> {
        Some(self.endpoint.0.lock().transfers.regions.0.remove(&self.number)?.0)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.withdraw();
    }
}

/// An endpoint's regions, by number.
#[derive(Default)]
pub(super) struct Regions(HashMap<u64, (Vec<u8>, Rights)>);

fn range(offset: u64, len: usize) -> Option<Range<usize>> {
    let start = usize::try_from(offset).ok()?;
    Some(start..start.checked_add(len)?)
}

impl Memory for Regions {
    fn permit(&mut self, request: &RmaRequest, access: Access, len: usize) -> Option<u64> {
        let Target { key, offset } = request.target;
        let allowed = access == Access::Read || self.0.get(&key)?.1 == Rights::ReadWrite;
        self.readable(key, offset, len).filter(|_| allowed).map(|_| key)
    }

    fn readable(&mut self, region: u64, offset: u64, len: usize) -> Option<&[u8]> {
        self.0.get(&region)?.0.get(range(offset, len)?)
    }

    fn writable(&mut self, region: u64, offset: u64, len: usize) -> Option<&mut [u8]> {
        self.0.get_mut(&region)?.0.get_mut(range(offset, len)?)
    }

    fn copied(&mut self, _: u64, _: &RmaRequest, _: Access, _: usize) {}

    fn atomic(&mut self, _: &RmaRequest, _: u32, _: &[u8], _: &mut [u8]) -> bool {
        false
    }
}
