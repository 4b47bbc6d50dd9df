//! All that a peer can send: bytes for the stream's parser, or frames for the receive path.

#![no_main]

use weft_transport::fuzz::{receive, stream};

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input {
    [0, bytes @ ..] => stream(bytes),
    [1, bytes @ ..] => receive(bytes),
    _ => {}
});
