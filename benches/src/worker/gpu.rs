//! Round trips between buffers in a GPU's memory.

#![allow(unsafe_code, reason = "libfabric borrows buffers past the end of a call")]

use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use weft_client::Mr;
use weft_client::sys::*;
use weft_cuda::tool::{Allocator, Gpu, Memory};

use super::endpoint::Endpoint;
use crate::provider::Missing;

const TAG: u64 = 1;
const PAYLOAD: u8 = 0x5a;

/// A buffer to send, and one to receive into. They are never freed, so a provider may use them at any time.
pub(super) struct DeviceBuffers([(Mr, ManuallyDrop<Memory>); 2]);

impl DeviceBuffers {
    pub(super) fn new(endpoint: &Endpoint, size: usize) -> Result<Self> {
        let gpu = Gpu::open().map_err(|cause| Missing(format!("there is no GPU: {cause}")))?;
        let make = |byte| -> Result<_> {
            let memory = ManuallyDrop::new(gpu.allocate(size.max(1), Allocator::Plain)?);
            memory.write(0, &vec![byte; size])?;
            let iov = iovec { iov_base: memory.raw().cast(), iov_len: size };
            let (access, iface) = (FI_SEND | FI_RECV, FI_HMEM_CUDA);
            let attr =
                fi_mr_attr { mr_iov: &iov, iov_count: 1, access, iface, ..Default::default() };
            // SAFETY: the memory is never freed.
            let mr = unsafe { Mr::register_attr(&endpoint.domain.raw, &attr, 0) };
            Ok((mr.context("fi_mr_regattr")?, memory))
        };
        Ok(Self([make(PAYLOAD)?, make(0)?]))
    }

    /// The time for that many round trips. The side that `begins` sends first.
    pub(super) fn ping_pong(
        &self,
        endpoint: &mut Endpoint,
        size: usize,
        iterations: u64,
        begins: bool,
    ) -> Result<Duration> {
        let [(out, from), (room, to)] = self.0.each_ref().map(|(mr, memory)| {
            (std::ptr::slice_from_raw_parts_mut(memory.raw().cast(), size), mr.descriptor())
        });
        let (peer, start) = (endpoint.peers[0], Instant::now());
        for sends in (0..iterations).flat_map(|_| [begins, !begins]) {
            endpoint.pending += 1;
            // SAFETY: the memory is never freed.
            endpoint.retry(|raw| unsafe {
                match sends {
                    true => raw.described(from).tsend(out, peer, TAG, 1),
                    false => raw.described(to).trecv(room, peer, TAG, 0, 1),
                }
            })?;
            endpoint.wait(0)?;
        }
        let time = start.elapsed();
        let received = self.0[1].1.read(0..size)?;
        ensure!(received.iter().all(|&byte| byte == PAYLOAD), "a message arrived damaged");
        Ok(time)
    }
}
