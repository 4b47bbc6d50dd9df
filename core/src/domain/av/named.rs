//! The table of a named address vector, which the processes of one user on one host share.
//!
//! It is a `memfd`, so nothing is left however they end. Its creator listens on an abstract socket
//! of that name. A later process connects, learns the creator's ID from the kernel, and opens the
//! file through `/proc`, so the creator need not answer.

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use hashbrown::HashMap;
use rustix::fs::{FlockOperation, MemfdFlags, flock, memfd_create};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use rustix::process::geteuid;
use weft_limits::descriptors::above_stdio;
use weft_limits::memory;
use weft_sys::*;

use crate::error::{Errno, Result, ensure, error};
use crate::op::message::{Identity, identity};

/// The file is records of text: the capacity, and then the addresses. A removed one is blank.
const RECORD: usize = 64;
const MIN_CAPACITY: usize = 4096;
const MAX_CAPACITY: usize = 1 << 24;

#[derive(Debug)]
pub(crate) struct NamedTable {
    file: File,
    /// The creator's hold on the name.
    _name: Option<OwnedFd>,
    /// The records that have been read. An index is never reused, so they stay true.
    addresses: Box<[OnceCell<SocketAddr>]>,
    read: Cell<usize>,
    reverse: RefCell<HashMap<Identity, usize>>,
}

fn unix_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(above_stdio(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?))
}

fn read_record<T: std::str::FromStr>(file: &File, n: usize) -> io::Result<Option<T>> {
    let mut record = [0; RECORD];
    file.read_exact_at(&mut record, (n * RECORD) as u64)?;
    Ok(str::from_utf8(&record).ok().and_then(|text| text.trim_end().parse().ok()))
}

fn write_record(file: &File, n: usize, text: &impl ToString) -> io::Result<()> {
    weft_limits::ensure_file_size((n + 1) * RECORD)?;
    file.write_all_at(format!("{:RECORD$}", text.to_string()).as_bytes(), (n * RECORD) as u64)
}

/// The file that the process behind `socket` has made under `label`.
fn open_creators_file(socket: &OwnedFd, label: &str, writable: bool) -> Result<File> {
    let creator = sockopt::socket_peercred(socket).map_err(io::Error::from)?;
    ensure!(creator.uid == geteuid(), ACCES, "another user has an address vector of that name");
    let wanted = format!("/memfd:{label} (deleted)");
    let paths = fs::read_dir(format!("/proc/{}/fd", creator.pid.as_raw_nonzero()))?;
    let mut paths = paths.filter_map(|entry| Some(entry.ok()?.path()));
    let path = paths.find(|path| fs::read_link(path).is_ok_and(|it| it.as_os_str() == &*wanted));
    let path = path.ok_or_else(|| error!(NOENT, "the address vector's creator has closed it"))?;
    Ok(above_stdio(File::options().read(true).write(writable).open(path)?.into()).into())
}

impl NamedTable {
    /// Opens the table of that name. A process that may write makes it if there is none.
    pub(crate) fn open(name: &str, count: usize, writable: bool) -> Result<Self> {
        ensure!(
            count <= MAX_CAPACITY,
            INVAL,
            "count is {count}; supported: at most {MAX_CAPACITY}"
        );
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(name);
        let label = format!("fi_av.{}.{hash:016x}", geteuid().as_raw());
        let place = SocketAddrUnix::new_abstract_name(label.as_bytes()).map_err(io::Error::from)?;
        // A name refuses both calls only between another creator's `bind` and `listen`.
        for _ in 0..10_000 {
            let socket = unix_socket()?;
            match net::connect(&socket, &place) {
                Ok(()) => return Self::new(open_creators_file(&socket, &label, writable)?, None),
                Err(rustix::io::Errno::CONNREFUSED) => {}
                Err(errno) => return Err(Errno::BUSY.because(format_args!("{name}: {errno}"))),
            }
            if !writable {
                return Err(Errno::NOENT.because(format_args!("no address vector is named {name}")));
            }
            if net::bind(&socket, &place).is_ok() {
                let file = memfd_create(&label, MemfdFlags::CLOEXEC)
                    .map(above_stdio)
                    .map_err(io::Error::from)?
                    .into();
                write_record(&file, 0, &count.max(MIN_CAPACITY))?;
                net::listen(&socket, i32::MAX).map_err(io::Error::from)?;
                return Self::new(file, Some(socket));
            }
            std::thread::yield_now();
        }
        Err(Errno::BUSY.because(format_args!("another process holds the name {name}")))
    }

    fn new(file: File, name: Option<OwnedFd>) -> Result<Self> {
        let capacity = read_record(&file, 0)?.filter(|&it| it <= MAX_CAPACITY);
        let capacity = capacity.ok_or_else(|| error!(IO, "the address vector is damaged"))?;
        memory::ensure_room(capacity * size_of::<OnceCell<SocketAddr>>())?;
        let (read, reverse) = Default::default();
        Ok(Self {
            file,
            _name: name,
            addresses: vec![OnceCell::new(); capacity].into(),
            read,
            reverse,
        })
    }

    pub(crate) fn capacity(&self) -> usize {
        self.addresses.len()
    }

    /// Reads what has been added.
    fn refresh(&self) {
        while let Some(cell) = self.addresses.get(self.read.get())
            && let Ok(record) = read_record(&self.file, self.read.get() + 1)
        {
            let index = self.read.replace(self.read.get() + 1);
            if let Some(address) = record {
                self.reverse.borrow_mut().insert(identity(cell.get_or_init(|| address)), index);
            }
        }
    }

    pub(super) fn get(&self, index: usize) -> Option<&SocketAddr> {
        let cell = self.addresses.get(index)?;
        if index >= self.read.get() {
            self.refresh();
        }
        cell.get()
    }

    pub(super) fn find(&self, address: SocketAddr) -> Option<fi_addr_t> {
        let known = || self.reverse.borrow().get(&identity(&address)).map(|&index| index as u64);
        known().or_else(|| {
            self.refresh();
            known()
        })
    }

    /// An address that is there keeps its index, so all who share the table may insert the same list.
    pub(super) fn insert(&self, address: SocketAddr) -> Result<fi_addr_t> {
        let lock =
            |how| rustix::io::retry_on_intr(|| flock(&self.file, how)).map_err(io::Error::from);
        lock(FlockOperation::LockExclusive)?;
        let inserted = self.find(address).map_or_else(|| self.append(address), Ok);
        lock(FlockOperation::Unlock)?;
        inserted
    }

    fn append(&self, address: SocketAddr) -> Result<fi_addr_t> {
        let index = self.read.get();
        ensure!(index < self.capacity(), NOMEM, "the address vector is full at {index} addresses");
        write_record(&self.file, index + 1, &address)?;
        Ok(index as u64)
    }

    /// A process that has already read the address goes on knowing it.
    pub(super) fn remove(&mut self, index: usize) -> Result<()> {
        write_record(&self.file, index + 1, &"")?;
        if let Some(address) = self.addresses[index].take() {
            self.reverse.get_mut().remove(&identity(&address));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_sees_later_insertions_and_the_name_goes_with_its_creator() {
        let name = format!("test {}", std::process::id());
        let open = |writable| NamedTable::open(&name, 0, writable).map_err(|error| error.errno());
        let [first, second] = ["10.0.0.1:7", "[fe80::1%3]:8"].map(|it| it.parse().unwrap());
        let (mut creator, reader, writer) =
            (open(true).unwrap(), open(false).unwrap(), open(true).unwrap());
        assert_eq!(reader.get(0), None);
        assert_eq!([creator.insert(first), writer.insert(second)], [Ok(0), Ok(1)]);
        assert_eq!(creator.insert(second), Ok(1));
        creator.remove(0).unwrap();
        assert_eq!([reader.get(0), reader.get(1)], [None, Some(&second)]);
        assert!(reader.insert(first).is_err());
        drop(creator);
        assert_eq!(open(false).err(), Some(Errno::NOENT));
    }
}
