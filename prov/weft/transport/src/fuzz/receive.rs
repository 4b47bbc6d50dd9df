//! The receive path: a peer sends any frames, while the program goes about its business.

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use arbitrary::{Result, Unstructured};
use zerocopy::IntoBytes;

use super::tape::{Deck, Tape};
use crate::engine::Engine;
use crate::wire::{Header, MAX_EAGER, Opcode};
use crate::{
    Access, ActiveMessage, Address, Completions, Config, Disconnect, Envelope, EpAddr, Error,
    Label, Level, Memory, Queue, RecvBuffer, Rma, RmaRequest, Selector, Target, Token,
};

const REGION: usize = 2 * MAX_EAGER;
const LABEL: Label = Label { queue: Queue::Untagged, tag: 0, data: None };

fn address(port: u16) -> Address {
    SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into()
}

fn any_message(queue: Queue) -> Selector {
    Selector { queue, tag: 0, ignore: u64::MAX, source: None }
}

/// A receive buffer, which gives the first few messages pieces of their own.
struct Room {
    bytes: Vec<u8>,
    pieces: usize,
    lent: Rc<Cell<usize>>,
}

impl Room {
    fn lend(lent: &Rc<Cell<usize>>, len: usize, pieces: usize) -> Self {
        lent.update(|count| count + 1);
        Self { bytes: vec![0; len], pieces, lent: Rc::clone(lent) }
    }
}

impl RecvBuffer for Room {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn run_mut(&mut self, offset: usize) -> &mut [u8] {
        &mut self.bytes[offset..]
    }

    fn carve(&mut self, len: usize) -> Option<Self> {
        self.pieces = self.pieces.checked_sub(1)?;
        Some(Self::lend(&self.lent, len.min(self.bytes.len()), 0))
    }
}

/// Counts the buffers that the engine has, and lends it one region.
struct Program {
    lent: Rc<Cell<usize>>,
    last: Option<(Envelope, Vec<u8>)>,
    region: Vec<u8>,
}

impl Completions<Vec<u8>, Room> for Program {
    fn sent(&mut self, _: Vec<u8>, _: Result<(), Error>) {
        self.lent.update(|count| count - 1);
    }

    fn received(&mut self, buffer: Room, result: Result<&Envelope, Error>) {
        self.lent.update(|count| count - 1);
        self.last = result.ok().map(|&envelope| (envelope, buffer.bytes));
    }

    fn fetched(&mut self, _: Room, _: Result<(), Error>) {
        self.lent.update(|count| count - 1);
    }

    fn memory(&mut self) -> &mut dyn Memory {
        self
    }
}

/// It panics if the engine reaches beyond what was permitted.
impl Memory for Program {
    fn permit(&mut self, request: &RmaRequest, _: Access, len: usize) -> Option<u64> {
        (request.target.offset.checked_add(len as u64)? <= REGION as u64).then_some(0)
    }

    fn readable(&mut self, _: u64, offset: u64, len: usize) -> Option<&[u8]> {
        Some(&self.region[offset as usize..][..len])
    }

    fn writable(&mut self, _: u64, offset: u64, len: usize) -> Option<&mut [u8]> {
        Some(&mut self.region[offset as usize..][..len])
    }

    fn copied(&mut self, _: u64, _: &RmaRequest, _: Access, _: usize) {}

    fn atomic(&mut self, _: &RmaRequest, code: u32, _: &[u8], _: &mut [u8]) -> bool {
        code == 0
    }
}

/// Mostly the lengths of the frames' fixed payloads, and those around the limits.
fn length(input: &mut Unstructured<'_>) -> Result<usize> {
    Ok(match input.int_in_range(0..=3)? {
        0 => input.int_in_range(0..=REGION)?,
        1 => *input.choose(&[18, 4097, MAX_EAGER, MAX_EAGER + 1, REGION])?,
        _ => 8 * input.int_in_range(0..=4)?,
    })
}

/// Mostly a key that may be in use, or a likely length.
fn word(input: &mut Unstructured<'_>) -> Result<u64> {
    Ok(match input.int_in_range(0..=7)? {
        0 => input.arbitrary()?,
        1 => u64::MAX >> input.int_in_range(0..=1)?,
        2 | 3 => length(input)? as u64,
        4 => input.int_in_range(0..=2)? << 32 | input.int_in_range(0..=2)?,
        _ => 0,
    })
}

fn frame(input: &mut Unstructured<'_>) -> Result<(Header, Vec<u8>)> {
    let (flags, args) = (input.int_in_range(0..=7)?, [word(input)?, word(input)?]);
    let mut header = Header::new(*input.choose(&Opcode::ALL)?, flags, args, length(input)?);
    if input.int_in_range(0..=15)? == 15 {
        header.as_mut_bytes()[0] = input.arbitrary()?;
    }
    let payload = [word(input)?, word(input)?, word(input)?, word(input)?].map(u64::to_le_bytes);
    Ok((header, payload.concat()))
}

struct Scene {
    engine: Engine<Deck, Vec<u8>, Room>,
    program: Program,
    rogue: Tape,
    now: Instant,
}

impl Scene {
    fn progress(&mut self) {
        self.now += Duration::from_micros(20);
        self.engine.housekeep(self.now, &mut self.program);
        self.engine.poll(&|| self.now, &mut self.program);
    }

    fn recv(&mut self, queue: Queue, len: usize, pieces: usize) {
        let room = Room::lend(&self.program.lent, len, pieces);
        self.engine.recv(any_message(queue), room, &mut self.program);
    }

    fn step(&mut self, input: &mut Unstructured<'_>) -> Result<()> {
        // The rogue calls again whenever it is dropped.
        if self.rogue.0.borrow().detached {
            self.rogue = Tape::default();
            self.rogue.0.borrow_mut().can_pull = input.arbitrary()?;
            self.engine.link().0.borrow_mut().push((self.rogue.clone(), address(1)));
        }
        let (to, program) = (&mut EpAddr::new(address(1)), &mut self.program);
        match input.int_in_range(0..=9)? {
            0 => {
                let queue = *input.choose(&[Queue::Untagged, Queue::Tagged])?;
                self.recv(queue, length(input)?, input.int_in_range(0..=2)?);
            }
            1 => {
                let level = *input.choose(&[Level::Inject, Level::Delivery, Level::Match])?;
                let buffer = vec![0; length(input)?];
                program.lent.update(|count| count + 1);
                self.engine.send(to, LABEL, buffer, level, program).unwrap();
            }
            2 => {
                let (read, target) = (input.arbitrary()?, Target { key: 0, offset: 0 });
                let buffer = Room::lend(&program.lent, length(input)?, 0);
                let rma = match read {
                    true => Rma::Read { buffer },
                    false => Rma::Write { buffer: buffer.bytes, data: None },
                };
                self.engine.rma(to, target, rma, program).unwrap();
            }
            3 => self.rogue.0.borrow_mut().full = input.ratio(1, 3)?,
            4..=6 => self.rogue.0.borrow_mut().frames.push_back(frame(input)?),
            _ => self.progress(),
        }
        Ok(())
    }
}

/// Checks that every operation ends once, and that another peer is served as before.
pub fn receive(input: &[u8]) {
    let (now, mut config) = (Instant::now(), Config::new(Ipv4Addr::LOCALHOST.into()));
    config.unexpected_budget = MAX_EAGER;
    let (rogue, sound) = <(Tape, Tape)>::default();
    let deck = Deck(vec![(rogue.clone(), address(1)), (sound.clone(), address(2))].into());
    let program = Program { lent: Rc::default(), last: None, region: vec![0; REGION] };
    let mut scene = Scene { engine: Engine::new(deck, &config, now), program, rogue, now };
    let echo = |token: &mut Token, message: ActiveMessage<'_>| _ = token.reply(message);
    scene.engine.register(0, Box::new(echo));

    let mut input = Unstructured::new(input);
    while !input.is_empty() && scene.step(&mut input).is_ok() {}
    scene.rogue.0.borrow_mut().hung_up = true;
    while !scene.rogue.0.borrow().detached {
        scene.progress();
    }
    assert_eq!(scene.engine.peers().addresses(), [address(2)]);

    for queue in [Queue::Untagged, Queue::Tagged] {
        while scene.engine.peek(&any_message(queue)).is_some() {
            scene.recv(queue, 8, 0);
        }
    }
    let unmatched = std::iter::from_fn(|| scene.engine.cancel(|_| true)).count();
    assert_eq!(scene.program.lent.get(), unmatched, "an operation has not ended");

    let header = Header::labelled(Opcode::Eager, &LABEL, 5);
    sound.0.borrow_mut().frames.push_back((header, b"sound".into()));
    scene.recv(LABEL.queue, 5, 0);
    scene.progress();
    assert_eq!(scene.program.last, Some((header.envelope(address(2), 5), b"sound".into())));
    scene.engine.close(Disconnect::Notify);
}
