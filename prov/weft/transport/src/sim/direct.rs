//! The ways by which bytes go straight from one process's buffer to another's: CMA on a local pipe,
//! and RDMA reads on a remote one. A process must keep every buffer that it has named to its peer,
//! until it has revoked CMA, or for RDMA closed its end of the pipe.

use std::collections::{BTreeSet, VecDeque};

use super::net::{Net, Pid, Socket};
use crate::link::api::{CmaError, Local, Piece, RemoteBuffer};

#[derive(Debug, Default)]
pub(super) struct Direct {
    /// The piece of the peer's latest copy that this end may help with, and its address here.
    pub(super) offered: Option<(Piece, u64)>,
    pub(super) revoked: bool,
    pub(super) registered: BTreeSet<u64>,
    /// The addresses of the RDMA reads that this end has under way.
    reads: VecDeque<u64>,
    pub(super) reads_done: u32,
}

impl Net {
    /// A step is atomic, so the leader copies everything. The helper still has to find its piece.
    pub(super) fn cma_copy(
        &mut self,
        socket: Socket,
        local: Local<'_>,
        address: u64,
        whole: Option<Piece>,
    ) -> Result<(), CmaError> {
        // The list of a buffer's runs has no loan, and safe code cannot read it at its address.
        let is_list = whole.is_none();
        if is_list || self[socket.far()].direct.revoked || self.one_in(12) {
            if let Local::Into(room) = local {
                room.fill(0);
            }
            return Err(if self.one_in(4) { CmaError::Forbidden } else { CmaError::Fault });
        }
        match local {
            Local::Into(_) | Local::IntoShared(_) => self.memory.cma_reads += 1,
            Local::From(_) => self.memory.cma_writes += 1,
        }
        assert!(self.memory.copy(local, address), "CMA reached a buffer that was given back");
        self[socket.far()].direct.offered = whole.map(|whole| {
            let skip = self.rng.usize(..whole.len);
            let piece = Piece { offset: whole.offset + skip, len: whole.len - skip, ..whole };
            (piece, address + skip as u64)
        });
        Ok(())
    }

    /// A process's memory goes with it.
    pub(super) fn unmap(&mut self, pid: Pid) {
        self.processes[pid]
            .sockets
            .clone()
            .into_iter()
            .for_each(|it| self[it].direct.revoked = true);
    }

    pub(super) fn cma_help(&mut self, socket: Socket, local: Option<Local<'_>>) {
        let (piece, address) = self[socket].direct.offered.take().expect("a piece was claimed");
        let found = local.map(|mut local| (local.address(), local.len()));
        assert_eq!(found, Some((address, piece.len)), "a helper took other bytes for {piece:?}");
        self.memory.helped += 1;
    }

    pub(super) fn register(&mut self, socket: Socket, bytes: &[u8]) -> Option<RemoteBuffer> {
        let address = bytes.as_ptr() as u64;
        let registered = self.one_in(2) && self[socket].direct.registered.insert(address);
        registered.then_some(RemoteBuffer { address, rkey: 1 })
    }

    /// Returns the read's number. Its bytes are there at once, but it ends only when it is carried.
    pub(super) fn start_read(
        &mut self,
        socket: Socket,
        address: u64,
        into: &mut [u8],
    ) -> Option<u32> {
        if self.one_in(8) {
            return None;
        }
        // A read from a peer that has left never ends.
        let left = self[socket.far()].exit.is_some();
        assert!(
            left || self.memory.copy(Local::Into(into), address),
            "RDMA read a buffer that was given back"
        );
        self.schedule(socket);
        let direct = &mut self[socket].direct;
        direct.reads.push_back(address);
        Some(direct.reads_done + direct.reads.len() as u32)
    }

    /// Ends the oldest read of `socket`, if it has one. Its peer must still be there.
    pub(super) fn finish_read(&mut self, socket: Socket) -> bool {
        let Some(address) = self[socket].direct.reads.pop_front() else { return false };
        let registered = self[socket.far()].direct.registered.contains(&address);
        assert!(registered, "a buffer was deregistered during an RDMA read");
        self[socket].direct.reads_done += 1;
        self.memory.rdma_reads += 1;
        self.report_room(socket);
        true
    }
}
