//! The parser of the byte stream, against a model that has all of the stream at once.

use std::convert::Infallible;

use arbitrary::{Result, Unstructured};
use zerocopy::{FromBytes, IntoBytes};

use super::frame::{MAX_UNSTREAMED, cursor, parse_cursor};
use super::parser::{FrameParser, Item};
use crate::link::api::{Header, LinkFlags};
use crate::link::handshake::Handshake;

fn length(input: &mut Unstructured<'_>) -> Result<usize> {
    let limit = *input.choose(&[0, 30, 600, 600, 5000, MAX_UNSTREAMED + 100])?;
    input.int_in_range(0..=limit)
}

/// Mostly frames, with some cursors and junk.
fn compose(input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for _ in 0..input.int_in_range(0..=12)? {
        match input.int_in_range(0..=15)? {
            0 => bytes.extend(input.arbitrary::<[u8; Header::SIZE]>()?),
            1 | 2 => bytes.extend(cursor(input.arbitrary()?).as_bytes()),
            _ => {
                let (flags, len) =
                    (*input.choose(&[LinkFlags::NONE, LinkFlags::STREAM])?, length(input)?);
                bytes.extend(Header::from_parts(1, 0, [0; 2], len).with(flags).as_bytes());
                bytes.extend((bytes.len()..).take(len).map(|at| (at % 251) as u8));
            }
        }
    }
    Ok(bytes)
}

/// Hands out a stream in pieces of any size.
struct FakeSocket<'a, 'b> {
    unread: &'a [u8],
    input: Unstructured<'b>,
}

impl FakeSocket<'_, '_> {
    fn recv(&mut self, into: &mut [u8]) -> usize {
        assert!(!into.is_empty(), "a read into no room would look like the end of the stream");
        let piece = length(&mut self.input).ok().filter(|&len| len > 0).unwrap_or(usize::MAX);
        let len = piece.min(into.len()).min(self.unread.len());
        into[..len].copy_from_slice(self.unread.split_off(..len).unwrap());
        len
    }

    fn sometimes(&mut self) -> bool {
        self.input.int_in_range(0..=3) == Ok(3)
    }

    /// The next item, unless the stream ends first or is refused.
    fn next(&mut self, parser: &mut FrameParser) -> Option<Item> {
        loop {
            match parser.peek().ok()? {
                None if !self.unread.is_empty() => parser.expects_stream |= self.sometimes(),
                item => return item,
            }
            let Ok(_) = parser.fill(|room| Ok::<_, Infallible>(self.recv(room)));
        }
    }
}

/// Checks that the same frames come out, however the stream is cut and however much is read of each.
pub fn stream(input: &[u8]) {
    _ = Handshake::parse(input);
    let mut input = Unstructured::new(input);
    let Ok(bytes) = compose(&mut input) else { return };
    let (mut parser, mut socket) = (FrameParser::default(), FakeSocket { unread: &bytes, input });
    let mut model = &bytes[..];
    while let Ok((header, rest)) = Header::read_from_prefix(model) {
        let item = socket.next(&mut parser);
        if let Some(offset) = parse_cursor(&header) {
            assert!(matches!(item, Some(Item::Cursor(at)) if at == offset), "{item:?}");
            model = rest;
            continue;
        }
        let whole = header.len() <= MAX_UNSTREAMED.min(rest.len());
        if !whole && !header.has(LinkFlags::STREAM) {
            return assert!(item.is_none(), "{item:?} is not a frame");
        }
        assert!(matches!(item, Some(Item::Frame(shown)) if shown.as_bytes() == header.as_bytes()));

        let (payload, rest) = rest.split_at(header.len().min(rest.len()));
        let mut read = vec![0; if socket.sometimes() { payload.len() / 2 } else { payload.len() }];
        let mut done = parser.read(&mut read, |room| socket.recv(room));
        while done < read.len() {
            assert!(header.has(LinkFlags::STREAM), "only a streamed frame may fall short");
            let item = socket.next(&mut parser);
            assert!(matches!(item, Some(Item::Frame(left)) if left.len() == header.len() - done));
            done += parser.read(&mut read[done..], |room| socket.recv(room));
        }
        assert!(read == payload[..done], "a payload is corrupt");
        if payload.len() < header.len() {
            return;
        }
        parser.consume();
        model = rest;
        assert_eq!(parser.offset as usize, bytes.len() - model.len());
    }
    assert!(socket.next(&mut parser).is_none(), "there is a frame too many");
}
