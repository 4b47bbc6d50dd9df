//! No buffer is given back while the provider can reach it.

use std::{panic, ptr, thread};

use weft_client::sys::*;
use weft_client::{Atomic, Av, Cq, Domain, Endpoint, Error, Fabric, Info, Message, Object, Remote};
use weft_core::Errno;

use crate::hoarder::{CONDUCT, Conduct, HOARD, Hoard};

/// All that an endpoint needs, in the order of closing.
struct Parents {
    cq: Cq,
    av: Av,
    domain: Domain,
    _fabric: Fabric,
    info: Info,
}

impl Parents {
    fn new() -> Self {
        let (info, fabric) = crate::discover();
        let domain = Domain::open(&fabric, &info).unwrap();
        let av = Av::open(&domain, Default::default()).unwrap();
        assert_eq!(av.insert_service("127.0.0.1", "7"), Ok(0));
        Self {
            cq: Cq::open(&domain, Default::default()).unwrap(),
            av,
            domain,
            _fabric: fabric,
            info,
        }
    }

    fn endpoint(&self) -> Endpoint {
        let endpoint = Endpoint::open(&self.domain, &self.info).unwrap();
        endpoint.bind(&self.av, 0).unwrap();
        endpoint.bind(&self.cq, FI_TRANSMIT | FI_RECV).unwrap();
        endpoint.enable().unwrap();
        endpoint
    }

    fn completions(&self) -> usize {
        self.cq.read(&mut [Default::default(); 4]).unwrap_or(0)
    }
}

/// The buffers that the program has lent.
#[derive(Default)]
struct Program(Vec<Vec<u8>>);

impl Program {
    fn buffer(&mut self) -> *mut [u8] {
        self.0.push(vec![0; 256]);
        ptr::slice_from_raw_parts_mut(self.0.last_mut().unwrap().as_mut_ptr(), 256)
    }

    /// Sends or receives with a new buffer, which is freed at once if the call is refused.
    fn post(&mut self, endpoint: &Endpoint, flags: u64) -> weft_client::Result {
        let buffer = self.buffer();
        let iov = [iovec { iov_base: buffer.cast(), iov_len: buffer.len() }];
        // SAFETY: the buffer is freed only after a refusal, a completion or a close.
        let posted = unsafe {
            match flags {
                FI_SEND => endpoint.send(buffer, 0, 1),
                FI_RECV => endpoint.recv(buffer, FI_ADDR_UNSPEC, 1),
                _ => endpoint.recvmsg(&Message { iov: &iov, ..Default::default() }, flags),
            }
        };
        if posted.is_err() {
            self.0.pop();
        }
        HOARD.with_borrow_mut(Hoard::touch);
        posted
    }

    /// Sees the close refused, has another thread drop the hoard, and closes for good.
    #[track_caller]
    fn close_twice(&mut self, endpoint: Endpoint) {
        let Err(refusal) = endpoint.close() else {
            self.0.clear();
            HOARD.with_borrow_mut(Hoard::touch);
            panic!("the endpoint closed while the provider had its operations");
        };
        assert_eq!(refusal.error, Error(FI_EBUSY));
        assert_eq!(self.post(&refusal.object, FI_RECV), Err(Error(FI_ENOSYS)));
        assert_eq!(refusal.object.enable(), Err(Error(FI_EOPBADSTATE)));
        let mut hoard = HOARD.take();
        thread::spawn(move || hoard.touch()).join().unwrap();
        refusal.object.close().unwrap();
        self.0.clear();
    }
}

/// Runs `test` on a thread with a hoard of its own.
fn with_conduct(conduct: Conduct, test: impl FnOnce(&mut Program, &Parents) + Send + 'static) {
    let run = move || {
        CONDUCT.set(conduct);
        test(&mut Program::default(), &Parents::new());
    };
    thread::spawn(run).join().unwrap();
}

#[test]
fn an_operation_that_is_kept_is_neither_refused_nor_closed() {
    // The framework leaks a panic's payload, so this one has no bytes.
    let conducts: [Conduct; 3] =
        [|_, _| Ok(()), |_, _| Err(Errno::AGAIN.into()), |_, _| panic::resume_unwind(Box::new(()))];
    for conduct in conducts {
        for flags in [FI_SEND, FI_RECV, FI_MULTI_RECV] {
            with_conduct(conduct, move |program, parents| {
                let endpoint = parents.endpoint();
                assert_eq!(program.post(&endpoint, flags), Ok(()));
                program.close_twice(endpoint);
            });
        }
    }
}

#[test]
fn an_operation_that_is_dropped_is_refused() {
    let refuse: Conduct = |hoard, _| {
        *hoard = Hoard::default();
        Err(Errno::AGAIN.into())
    };
    with_conduct(refuse, |program, parents| {
        let endpoint = parents.endpoint();
        for flags in [FI_SEND, FI_RECV, FI_MULTI_RECV] {
            assert_eq!(program.post(&endpoint, flags), Err(Error(FI_EAGAIN)));
        }
        endpoint.close().unwrap();
    });
}

#[test]
fn an_older_operation_does_not_pass_for_the_new_one() {
    let drop_older: Conduct = |hoard, _| {
        hoard.sends.drain(..hoard.sends.len().saturating_sub(1));
        Err(Errno::AGAIN.into())
    };
    with_conduct(drop_older, |program, parents| {
        let endpoint = parents.endpoint();
        // Enough for the lock to become biased, and the fast paths to be tried.
        for flags in [FI_SEND, FI_RECV].repeat(40) {
            assert_eq!(program.post(&endpoint, flags), Ok(()));
        }
        assert!(HOARD.with_borrow(|hoard| hoard.recvs.len()) < 40, "`try_recv` was never called");
        program.close_twice(endpoint);
    });
}

#[test]
fn a_piece_keeps_its_multi_receive_buffer() {
    let keep_piece: Conduct = |hoard, _| {
        let piece = hoard.recvs.pop().and_then(|mut rest| rest.carve(8));
        hoard.recvs.extend(piece);
        Err(Errno::AGAIN.into())
    };
    with_conduct(keep_piece, |program, parents| {
        let endpoint = parents.endpoint();
        assert_eq!(program.post(&endpoint, FI_MULTI_RECV), Ok(()));
        program.close_twice(endpoint);
    });
}

#[test]
fn another_endpoints_operation_does_not_settle_the_count() {
    let end_older: Conduct = |hoard, done| {
        if hoard.sends.len() == 2 {
            done.sent(hoard.sends.remove(0));
        }
        Ok(())
    };
    with_conduct(end_older, |program, parents| {
        let [first, second] = [parents.endpoint(), parents.endpoint()];
        [&first, &second].into_iter().for_each(|it| program.post(it, FI_SEND).unwrap());
        assert_eq!(parents.completions(), 0);
        first.close().unwrap();
        program.close_twice(second);
    });
}

#[test]
fn the_operands_of_a_fetch_are_free_at_its_completion() {
    let fetch: Conduct = |hoard, done| {
        done.fetched(hoard.recvs.remove(0), Ok(()));
        Ok(())
    };
    with_conduct(fetch, |program, parents| {
        let endpoint = parents.endpoint();
        let [operand, result] = [program.buffer(), program.buffer()].map(<*mut [u8]>::cast::<u8>);
        let (to, sum) =
            (Remote { peer: 0, addr: 0, key: 0 }, Atomic { datatype: FI_UINT8, op: FI_SUM });
        // SAFETY: both buffers are ours until the completion.
        unsafe {
            endpoint
                .fetch_atomic(fi_ioc { addr: operand.cast(), count: 1 }, result.cast(), to, sum, 1)
                .unwrap();
            assert_eq!(parents.completions(), 1);
            operand.write(1);
        }
        program.0.clear();
        assert_eq!(HOARD.with_borrow(|hoard| hoard.sends[0].chunk(0).to_vec()), [0]);
        endpoint.close().unwrap();
    });
}

#[test]
fn a_context_of_a_scalable_endpoint_stays_open_for_its_operations() {
    with_conduct(
        |_, _| Ok(()),
        |program, parents| {
            let scalable = Endpoint::open_scalable(&parents.domain, &parents.info).unwrap();
            scalable.bind(&parents.av, 0).unwrap();
            let context = scalable.rx_context(0, None).unwrap();
            context.bind(&parents.cq, FI_RECV).unwrap();
            context.enable().unwrap();
            program.post(&context, FI_RECV).unwrap();
            program.close_twice(context);
            scalable.close().unwrap();
        },
    );
}
