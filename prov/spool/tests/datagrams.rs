//! What `fi_pingpong` does not reach, with a plain UDP socket for the peer.

#![allow(unsafe_code, reason = "libfabric borrows the buffers")]

use std::env;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::Once;

use weft_client::sys::*;
use weft_client::{Error, Info, Result, Stack};

const PATIENCE_MS: i32 = 30_000;

/// An endpoint that keeps two datagrams, and a socket that sends to it.
fn open() -> (Stack, UdpSocket) {
    static ENVIRONMENT: Once = Once::new();
    // SAFETY: no thread calls C before this has run.
    ENVIRONMENT.call_once(|| unsafe {
        let built = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/release");
        env::set_var("FI_PROVIDER_PATH", env::var_os("FI_PROVIDER_PATH").unwrap_or(built.into()));
        env::set_var("FI_SPOOL_IFACE", "lo");
        env::set_var("FI_SPOOL_BACKLOG", "2");
    });
    let mut hints = Info::hints("spool");
    hints.addr_format = FI_SOCKADDR_IN;
    hints.ep_mut().r#type = FI_EP_DGRAM;
    let info = hints.query().get().expect("run `make`, or set FI_PROVIDER_PATH");
    let cq = fi_cq_attr { wait_obj: FI_WAIT_UNSPEC, ..Default::default() };
    let stack = Stack::open(info, cq).unwrap();

    let name = stack.endpoint.name().unwrap();
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    socket.connect((Ipv4Addr::LOCALHOST, u16::from_be_bytes([name[2], name[3]]))).unwrap();
    (stack, socket)
}

/// The length in the next completion.
fn next(stack: &Stack) -> Result<usize> {
    let mut entries = [fi_cq_tagged_entry::default()];
    stack.cq.sread(&mut entries, PATIENCE_MS).map(|_| entries[0].len)
}

fn pieces<const N: usize>(buffers: [&mut [u8]; N]) -> [iovec; N] {
    buffers.map(|buffer| iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() })
}

#[test]
fn pieces_are_gathered_and_scattered() {
    let (mut head, mut tail, mut first, mut second) = (*b"ab", *b"cde", [0; 3], [0; 3]);
    let (stack, socket) = open();
    let port = socket.local_addr().unwrap().port().to_string();
    let peer = stack.av.insert_service("127.0.0.1", &port).unwrap();

    // SAFETY: the buffers outlive the endpoint.
    unsafe { stack.endpoint.sendv(&pieces([&mut head, &mut tail]), peer, 0) }.unwrap();
    next(&stack).unwrap();
    let mut datagram = [0; 8];
    let len = socket.recv(&mut datagram).unwrap();
    assert_eq!(&datagram[..len], b"abcde");

    // SAFETY: the buffers outlive the endpoint, and are read only after the completion.
    unsafe { stack.endpoint.recvv(&pieces([&mut first, &mut second]), peer, 0) }.unwrap();
    socket.send(b"vwxyz").unwrap();
    assert_eq!(next(&stack), Ok(5));
    assert_eq!([&first, &second], [b"vwx", b"yz\0"]);
}

#[test]
fn a_long_datagram_is_truncated() {
    let mut room = [0; 3];
    let (stack, socket) = open();
    socket.send(b"abcde").unwrap();
    // SAFETY: the buffer outlives the endpoint, and is read only after the completion.
    unsafe { stack.endpoint.recv(&raw mut room, FI_ADDR_UNSPEC, 0) }.unwrap();
    assert_eq!(next(&stack), Err(Error(FI_EAVAIL)));
    let error = stack.cq.read_error().unwrap();
    assert_eq!((error.err, error.len, error.olen, &room), (FI_ETRUNC, 3, 2, b"abc"));
}

#[test]
fn the_backlog_keeps_the_oldest() {
    let mut room = [0; 8];
    let (stack, socket) = open();
    for len in 1..=3 {
        socket.send(&[0; 3][..len]).unwrap();
    }
    assert_eq!(stack.cq.sread(&mut [Default::default()], 100), Err(Error(FI_EAGAIN)));
    socket.send(&[0; 4]).unwrap();
    let lens = [(); 3].map(|()| {
        // SAFETY: the buffer outlives the endpoint, and is never read.
        unsafe { stack.endpoint.recv(&raw mut room, FI_ADDR_UNSPEC, 0) }.unwrap();
        next(&stack).unwrap()
    });
    assert_eq!(lens, [1, 2, 4]);
}

/// Linux's default buffer holds 25 of these datagrams, and its default limit allows 50.
#[test]
fn a_burst_waits_in_the_socket() {
    let mut rooms = vec![[0; 4096]; 40];
    let (stack, socket) = open();
    for room in &mut rooms {
        // SAFETY: the buffers outlive the endpoint, and are never read.
        unsafe { stack.endpoint.recv(&raw mut *room, FI_ADDR_UNSPEC, 0) }.unwrap();
    }
    for _ in 0..rooms.len() {
        socket.send(&[0; 4096]).unwrap();
    }
    for index in 0..rooms.len() {
        assert_eq!(next(&stack), Ok(4096), "datagram {index}");
    }
}
