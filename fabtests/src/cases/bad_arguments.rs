//! A bad argument gets the manual's error code and a log line, and nothing queued is lost.

#![allow(unsafe_code)]

use std::ptr::{null, null_mut};

use weft_client::{Av, Cq, Endpoint, Message, Stack, call};

use crate::harness::*;

cases! {
    null_buffers [Weft],
    null_arguments [Weft],
    short_arguments [Weft],
    too_many_or_too_long_buffers [Weft],
    unknown_indices [Weft],
    malformed_addresses [Weft],
    unsupported_flags [Weft],
    oversized_injects [Weft],
    claims_of_nothing [Weft],
    unknown_attributes [Weft],
    unimplemented_calls [Weft],
}

/// `assert_refused` for a call that needs `unsafe`.
macro_rules! refused {
    ($code:expr, $cause:expr, $call:expr) => {
        // SAFETY: the objects are open, and a refused call keeps no pointer.
        assert_refused($code, $cause, || unsafe { $call })
    };
}

fn null_buffers() {
    amid_traffic(|node, peer| {
        let (ep, raw) = (&node.endpoint, node.endpoint.as_raw());
        let buf = std::ptr::slice_from_raw_parts_mut(null_mut::<u8>(), 8);
        let iov = [piece(&b"fine"[..]), piece(buf)];
        refused!(FI_EINVAL, "null", ep.send(buf, peer, 1));
        refused!(FI_EINVAL, "null", ep.tsenddata(buf, 0, peer, 0, 1));
        refused!(FI_EINVAL, "null", ep.tsendv(&iov, peer, 0, 1));
        refused!(FI_EINVAL, "null", ep.recv(buf, peer, 1));
        refused!(FI_EINVAL, "null", ep.trecv(buf, peer, 1, 0, 1));
        refused!(FI_EINVAL, "null", ep.trecvv(&iov[1..], peer, 1, 0, 1));
        refused!(FI_EINVAL, "null", call!(raw => msg.inject(null(), 8, peer)));
        refused!(FI_EINVAL, "null", call!(raw => tagged.injectdata(null(), 8, 0, peer, 0)));
    });
}

fn null_arguments() {
    amid_traffic(|node, peer| {
        let (ep, av, cq) = (node.endpoint.as_raw(), node.av.as_raw(), node.cq.as_raw());
        let (fabric, domain, info) =
            (node.fabric.as_raw(), node.domain.as_raw(), node.info.as_raw());
        let (none, mut word) = (null_mut(), [0_usize; 8]);
        let some = word.as_mut_ptr();
        macro_rules! each {
            ($($object:expr => $table:ident.$slot:ident $args:tt;)*) => {
                $(refused!(FI_EINVAL, "null", call!($object => $table.$slot $args));)*
            };
        }
        each! {
            ep => msg.sendmsg(null(), 0);
            ep => msg.recvmsg(null(), 0);
            ep => tagged.sendmsg(null(), 0);
            ep => tagged.recvmsg(null(), 0);
            ep => msg.sendv(null(), null_mut(), 1, peer, none);
            ep => tagged.recvv(null(), null_mut(), 1, peer, 1, 0, none);
            ep => cm.getname(some.cast(), null_mut());
            ep => ops.getopt(FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, some.cast(), null_mut());
            ep => ops.setopt(FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, null(), 8);
            av => ops.insert(null(), 1, some.cast(), 0, none);
            av => ops.remove(null_mut(), 1, 0);
            av => ops.lookup(peer, some.cast(), null_mut());
            cq => ops.read(none, 1);
            cq => ops.readerr(null_mut(), 0);
            domain => ops.av_open(null_mut(), some.cast(), none);
            domain => ops.av_open(&mut fi_av_attr::default(), null_mut(), none);
            domain => ops.cq_open(&mut fi_cq_attr::default(), null_mut(), none);
            domain => ops.endpoint(null_mut(), some.cast(), none);
            domain => ops.endpoint(info, null_mut(), none);
            domain => mr.regattr(null(), 0, some.cast());
            fabric => ops.domain(null_mut(), some.cast(), none);
            fabric => ops.domain(info, null_mut(), none);
        }
        refused!(FI_EINVAL, "null", node.domain.control(FI_SET_VAL, none));
    });
}

fn short_arguments() {
    amid_traffic(|node, _| {
        let (ep, mut byte, mut len) = (node.endpoint.as_raw(), 0_u8, 1);
        let (value, level, name) = ((&raw mut byte).cast(), FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV);
        refused!(FI_EINVAL, "size_t", call!(ep => ops.setopt(level, name, value, 1)));
        refused!(FI_ETOOSMALL, "size_t", call!(ep => ops.getopt(level, name, value, &raw mut len)));

        let mut info = node.info.clone();
        info.set_source(&node.name()[..6]);
        assert_refused(FI_EINVAL, "6 bytes", || Endpoint::open(&node.domain, &info));
        assert!(info.query().get().is_err());
    });
}

fn too_many_or_too_long_buffers() {
    amid_traffic(|node, peer| {
        let (ep, mut memory) = (&node.endpoint, [0_u8; 8]);
        let five = [piece(&raw mut memory[..]); 5];
        refused!(FI_EINVAL, "iov_limit", ep.sendv(&five, peer, 1));
        refused!(FI_EINVAL, "iov_limit", ep.trecvv(&five, peer, 1, 0, 1));
        let message = Message { iov: &five, addr: peer, ..Message::default() };
        refused!(FI_EINVAL, "iov_limit", ep.tsendmsg(&message, 0));

        let endless = [iovec { iov_len: usize::MAX, ..five[0] }; 2];
        refused!(FI_EMSGSIZE, "max_msg_size", ep.sendv(&endless[..1], peer, 1));
        refused!(FI_EMSGSIZE, "overflow", ep.sendv(&endless, peer, 1));
    });
}

fn unknown_indices() {
    amid_traffic(|node, _| {
        let removed = node.insert(&node.name());
        node.av.remove(removed).unwrap();
        for index in [removed, 1000, 1 << 32, FI_ADDR_UNSPEC] {
            let cause = format!("{index:#x}");
            for form in [Form::Plain, Form::Vector, Form::Msg, Form::Inject] {
                for tag in [None, Some(0)] {
                    let send = node.send(index, b"astray").tag(tag).form(form);
                    assert_refused(FI_EINVAL, &cause, || send.try_post());
                }
            }
            assert_refused(FI_EINVAL, &cause, || node.av.lookup(index));
            assert_refused(FI_EINVAL, &cause, || node.av.remove(index));
            if index != FI_ADDR_UNSPEC {
                assert_refused(FI_EINVAL, &cause, || node.recv(16).tag(1).from(index).try_post());
            }
        }
    });
}

fn malformed_addresses() {
    amid_traffic(|node, peer| {
        let good = node.name();
        let spoiled = |at: std::ops::Range<usize>, byte| {
            let mut name = good.clone();
            name[at].fill(byte);
            name
        };
        for (bad, cause) in [(spoiled(0..2, 0x7f), "family"), (spoiled(2..4, 0), ":0")] {
            let (packed, mut indices) = ([&good[..], &bad, &good].concat(), [0; 3]);
            let (taken, log) = Log::of(|| node.av.insert_many(&packed, &mut indices));
            assert_eq!((taken, indices), (Ok(2), [peer + 1, FI_ADDR_NOTAVAIL, peer + 2]));
            log.assert_mentions(&[cause]);
            (peer + 1..=peer + 2).for_each(|index| node.av.remove(index).unwrap());
        }
        let (result, log) = Log::of(|| node.av.insert_service("127.0.0.1", "70000"));
        assert!(result.is_err());
        log.assert_mentions(&["70000"]);
    });
}

fn unsupported_flags() {
    amid_traffic(|node, peer| {
        for tag in [None, Some(1)] {
            for flag in [FI_MULTICAST, FI_PEEK, FI_TRIGGER, 1 << 40] {
                let send = node.send(peer, b"astray").tag(tag).flags(flag);
                assert_refused(FI_EBADFLAGS, "flags", || send.try_post());
            }
            let receive = node.recv(16).tag(tag).flags(1 << 40);
            assert_refused(FI_EBADFLAGS, "flags", || receive.try_post());
        }
        assert_refused(FI_EBADFLAGS, "flags", || node.recv(16).flags(FI_PEEK).try_post());
        let discard = node.recv(16).tag(1).flags(FI_DISCARD);
        assert_refused(FI_EBADFLAGS, "FI_DISCARD", || discard.try_post());

        let (av, mut index) = (node.av.as_raw(), peer);
        refused!(FI_EBADFLAGS, "flags", call!(av => ops.remove(&raw mut index, 1, 1 << 40)));
        let attr = fi_cq_attr { flags: 1 << 40, ..Default::default() };
        assert_refused(FI_EBADFLAGS, "flags", || <Cq>::open(&node.domain, attr));
    });
}

fn oversized_injects() {
    amid_traffic(|node, peer| {
        let payload = pattern(0, node.info.tx().inject_size + 1);
        for (tag, data) in [(None, None), (None, Some(1)), (Some(1), None), (Some(1), Some(1))] {
            let send = node.send(peer, &payload).tag(tag).data(data);
            for inject in [send.clone().form(Form::Inject), send.flags(FI_INJECT)] {
                assert_refused(FI_EMSGSIZE, "inject_size", || inject.try_post());
            }
        }
    });
}

fn claims_of_nothing() {
    amid_traffic(|node, _| {
        for flags in [FI_CLAIM, FI_CLAIM | FI_DISCARD] {
            assert_refused(FI_EINVAL, "claimed", || node.recv(16).tag(1).flags(flags).try_post());
        }
        let no_context = Message { tag: 1, ..Message::default() };
        refused!(FI_EINVAL, "context", node.endpoint.trecvmsg(&no_context, FI_PEEK | FI_CLAIM));
    });
}

fn unknown_attributes() {
    amid_traffic(|node, _| {
        let av = fi_av_attr { r#type: 99, ..Default::default() };
        assert_refused(FI_EINVAL, "99", || Av::open(&node.domain, av));
        let cq = fi_cq_attr { wait_obj: 99, ..Default::default() };
        assert_refused(FI_EINVAL, "99", || <Cq>::open(&node.domain, cq));
        refused!(FI_EINVAL, "FI_WEFT_VAL_DISCONNECT", node.domain.set_val(Disconnect::NAME, 7_i32));

        // The NCCL plugin tries options, and takes no other answer.
        assert_eq!(node.endpoint.option(99), Err(Error(FI_ENOPROTOOPT)));
        assert_eq!(node.endpoint.set_option(99, 0), Err(Error(FI_ENOPROTOOPT)));

        let mut info = node.info.clone();
        info.tx_mut().inject_size += 1;
        let (result, log) = Log::of(|| Stack::open(info, fi_cq_attr::default()));
        assert!(result.is_err());
        log.assert_mentions(&["inject_size"]);
    });
}

fn unimplemented_calls() {
    amid_traffic(|node, _| {
        let (ep, domain, none) = (node.endpoint.as_raw(), node.domain.as_raw(), null_mut());
        // SAFETY: the objects are open, and a call that is not implemented reads no argument.
        let results = unsafe {
            [
                call!(ep => cm.join(null(), 0, null_mut(), none)),
                call!(domain => ops.query_collective(0, null_mut(), 0)),
                call!(node.av.as_raw() => ops.av_set(null_mut(), null_mut(), none)),
                call!(domain => ops.poll_open(null_mut(), null_mut())),
                call!(node.fabric.as_raw() => ops.wait_open(null_mut(), null_mut())),
                node.cq.control(FI_REFRESH, none).map(|()| 0),
            ]
        };
        assert_eq!(results, [Err(Error(FI_ENOSYS)); 6]);
    });
}
