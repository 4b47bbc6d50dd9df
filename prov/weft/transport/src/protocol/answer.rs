//! Answers to a peer. They need no credit, go ahead of messages, and keep their order.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::connection::{Connection, Output};
use super::rma::target::Serving;
use super::wire::{Header, Opcode};
use crate::link::api::{Channel, Full};
use crate::table::Key;
use crate::{Completions, Envelope, RecvBuffer, SendBuffer};

pub(super) enum Answer<R> {
    Cts {
        offer: u64,
        key: Key,
        wanted: usize,
        expected: bool,
    },
    /// The receive completes only once this is written, since its program may then close at once.
    Done {
        offer: u64,
        expected: bool,
        receive: Option<(R, Envelope)>,
    },
    Ack {
        count: u64,
        denied: bool,
    },
    /// The bytes of a long read.
    Read(Serving),
    Frame {
        header: Header,
        payload: Vec<u8>,
    },
}

impl<R> Answer<R> {
    pub(super) fn complete<S>(self, cq: &mut impl Completions<S, R>) {
        if let Self::Done { receive: Some((buffer, envelope)), .. } = self {
            cq.received(buffer, Ok(&envelope));
        }
    }
}

impl<C: Channel, S: SendBuffer, R: RecvBuffer> Connection<C, S, R> {
    pub(super) fn answer(&mut self, answer: Answer<R>, cq: &mut impl Completions<S, R>) {
        self.answers.push_back(answer);
        if self.write_answers(cq).is_err() {
            self.output = Output::Ready;
        }
    }

    /// Answers with any frame, which is copied only if it has to wait.
    pub(super) fn reply(
        &mut self,
        header: Header,
        payload: &[u8],
        cq: &mut impl Completions<S, R>,
    ) {
        if self.write_answers(cq).and_then(|()| self.write_frame(header, payload)).is_err() {
            self.answers.push_back(Answer::Frame { header, payload: payload.to_vec() });
            self.output = Output::Ready;
        }
    }

    /// It is written by the flush that ends this poll, so that one frame serves a whole batch.
    pub(super) fn acknowledge(&mut self, denied: bool) {
        match self.answers.back_mut() {
            Some(Answer::Ack { count, denied: same }) if *same == denied => *count += 1,
            _ => self.answers.push_back(Answer::Ack { count: 1, denied }),
        }
        self.output = Output::Ready;
    }

    pub(super) fn write_answers(&mut self, cq: &mut impl Completions<S, R>) -> Result<(), Full> {
        while let Some(mut answer) = self.answers.pop_front() {
            if let Err(full) = self.write_answer(&mut answer, cq) {
                self.answers.push_front(answer);
                return Err(full);
            }
            answer.complete(cq);
        }
        Ok(())
    }

    fn write_answer(
        &mut self,
        answer: &mut Answer<R>,
        cq: &mut impl Completions<S, R>,
    ) -> Result<(), Full> {
        let mut write = |opcode, flag: bool, args, payload: &[u8]| {
            self.write_frame(Header::new(opcode, flag.into(), args, payload.len()), payload)
        };
        match answer {
            Answer::Cts { offer, key, wanted, expected } => {
                let wanted = U64::new(*wanted as u64);
                write(Opcode::Cts, *expected, [*offer, key.to_bits()], wanted.as_bytes())
            }
            Answer::Done { offer, expected, .. } => {
                write(Opcode::Done, *expected, [*offer, 0], &[])
            }
            Answer::Ack { count, denied } => {
                write(Opcode::Ack, false, [*count, u64::from(*denied)], &[])
            }
            Answer::Read(read) => {
                if !self.stream_read(read, cq.memory())? {
                    return Ok(());
                }
                *answer = Answer::Ack { count: 1, denied: true };
                self.write_answer(answer, cq)
            }
            Answer::Frame { header, payload } => self.write_frame(*header, payload),
        }
    }
}
