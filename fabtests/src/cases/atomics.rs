//! Atomics: what is claimed, what each computes, and that none is torn or lost.

mod model;

use weft_client::Result;

use self::model::{Datatype, Family, Value};
use crate::harness::*;

cases! {
    all_that_has_a_meaning_is_claimed [Weft],
    the_domain_answers_as_the_endpoint_does [Caps(FI_ATOMIC)],
    all_that_is_claimed_computes_rightly [Caps(FI_ATOMIC)],
    all_else_is_refused_at_the_call [Weft],
    long_doubles_keep_their_precision [Weft],
    every_form_works_up_to_the_claimed_count [Caps(FI_ATOMIC)],
    one_element_more_is_refused [Weft],
    unaligned_elements_work [Weft],
    remote_data_comes_with_it [Weft],
    contenders_draw_each_ticket_once [Caps(FI_ATOMIC)],
}

const FAMILIES: [Family; 3] = [Family::Base, Family::Fetch, Family::Compare];

fn open() -> Node {
    Setup::with(FI_RMA | FI_ATOMIC).open()
}

/// Every operation on a datatype, in every family, whether it is valid or not.
fn operations(datatype: u32) -> impl Iterator<Item = (Family, Atomic)> {
    (FI_MIN..=FI_DIFF).flat_map(move |op| FAMILIES.map(|family| (family, Atomic { datatype, op })))
}

fn everything() -> impl Iterator<Item = (Family, Atomic)> {
    (FI_INT8..=FI_FLOAT8_E5M2).flat_map(operations)
}

/// The most elements that the endpoint claims to take.
fn claim(node: &Node, family: Family, what: Atomic) -> Result<usize> {
    match family {
        Family::Base => node.endpoint.atomicvalid(what),
        Family::Fetch => node.endpoint.fetch_atomicvalid(what),
        Family::Compare => node.endpoint.compare_atomicvalid(what),
    }
}

fn describe<'a>(
    node: &'a Node,
    family: Family,
    at: Remote,
    what: Atomic,
    inputs: [&'a [u8]; 2],
) -> Post<'a> {
    match family {
        Family::Base => node.atomic(at, what, inputs[0]),
        Family::Fetch => node.fetch(at, what, inputs[0]),
        Family::Compare => node.compare(at, what, inputs[0], inputs[1]),
    }
}

fn all_that_has_a_meaning_is_claimed() {
    let node = open();
    for (family, what) in everything() {
        let claimed = claim(&node, family, what).map(|count| count > 0);
        let meant = Datatype::of(what.datatype).allows(family, what.op);
        assert_eq!(
            claimed,
            meant.then_some(true).ok_or(Error(FI_EOPNOTSUPP)),
            "{family:?} {what:?}"
        );
    }
}

fn the_domain_answers_as_the_endpoint_does() {
    let node = open();
    for (family, what) in everything() {
        let flags = [0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC][family as usize];
        let answer = node.domain.query_atomic(what, flags).map(|attr| (attr.count, attr.size));
        let claimed = claim(&node, family, what).map(|count| (count, element_size(what.datatype)));
        assert_eq!(answer.ok(), claimed.ok(), "{family:?} {what:?}");
    }
    assert!(node.domain.query_atomic(SUM, FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC).is_err());
}

/// Each operation has an array of its own, with every combination of a target, an operand and a
/// value to compare.
fn all_that_is_claimed_computes_rightly() {
    let node = open();
    let host = node.spawn_host(&[0; 256 * KIB]);
    for datatype in FI_INT8..=FI_FLOAT8_E5M2 {
        let (model, size) = (Datatype::of(datatype), element_size(datatype));
        let samples = model.samples();
        let triples = (0..216).map(|n| [n % 6, n / 6 % 6, n / 36].map(|index| samples[index]));
        let array = |pick: &dyn Fn([Value; 3]) -> Value| -> Vec<u8> {
            triples.clone().flat_map(|triple| model.encode(pick(triple))).collect()
        };
        let [old, new, compared] = [0, 1, 2].map(|role| array(&|triple| triple[role]));
        let claims = operations(datatype).filter_map(|(family, what)| {
            Some((family, what, claim(&node, family, what).ok()? * size))
        });
        let claims: Vec<_> = claims.collect();
        node.write(host.at(0), &old.repeat(claims.len())).flags(FI_DELIVERY_COMPLETE).done();

        let post = |(index, &(family, what, most)): (usize, &(Family, Atomic, usize))| -> Vec<_> {
            let parts = new.chunks(most).zip(compared.chunks(most)).enumerate();
            let at = |part| host.at(index * old.len() + part * most);
            parts
                .map(|(n, inputs)| describe(&node, family, at(n), what, inputs.into()).post())
                .collect()
        };
        let posted: Vec<_> = claims.iter().enumerate().map(post).collect();
        let fetch = |parts: &Vec<_>| parts.iter().flat_map(|part| node.wait(part).bytes).collect();
        let fetched: Vec<Vec<u8>> = posted.iter().map(fetch).collect();
        let memory = node.inspect(&host);

        for ((&(family, what, _), fetched), result) in
            claims.iter().zip(fetched).zip(memory.chunks(old.len()))
        {
            assert!(family == Family::Base || model.trim(fetched) == old, "{family:?} {what:?}");
            for (triple, result) in triples.clone().zip(model.trim(result.to_vec()).chunks(size)) {
                let expected = model.encode(model.apply(what.op, triple));
                assert_eq!(result, expected, "{family:?} {what:?} of {triple:?}");
            }
        }
    }
}

fn all_else_is_refused_at_the_call() {
    let node = open();
    let host = node.spawn_host(&[0; 32]);
    let unknown = [FI_DIFF + 1, 256, u32::MAX].map(|op| Atomic { op, ..SUM }).into_iter();
    let unknown = unknown
        .chain([FI_FLOAT8_E5M2 + 1, 256, u32::MAX].map(|datatype| Atomic { datatype, ..SUM }));
    let unknown = unknown.flat_map(|what| FAMILIES.map(|family| (family, what)));
    let unclaimed = everything().filter(|&(family, what)| claim(&node, family, what).is_err());
    for (family, what) in unclaimed.chain(unknown) {
        assert_eq!(claim(&node, family, what), Err(Error(FI_EOPNOTSUPP)));
        let post = describe(&node, family, host.at(0), what, [&[1; 32]; 2]);
        let refusal = post.try_post().err();
        assert_eq!(refusal, Some(Error(FI_EOPNOTSUPP)), "{family:?} {what:?}");
    }
    assert!(node.domain.query_atomic(SUM, FI_TAGGED).is_err());
    let meaningless = Atomic { datatype: FI_DOUBLE, op: FI_BOR };
    assert_refused(FI_EOPNOTSUPP, "datatype", || {
        node.atomic(host.at(0), meaningless, &[1; 8]).try_post()
    });
    assert_eq!(node.inspect(&host), [0; 32]);
}

/// A provider that computed in doubles would lose the small term.
fn long_doubles_keep_their_precision() {
    let (node, model) = (open(), Datatype::of(FI_LONG_DOUBLE));
    let [one, small] = [1.0, 2_f64.powi(-60)].map(|real| model.encode(Value::Float(real, 0.0)));
    let host = node.spawn_host(&one);
    for (op, operand) in [(FI_SUM, &small), (FI_DIFF, &one)] {
        node.atomic(host.at(0), Atomic { datatype: FI_LONG_DOUBLE, op }, operand).done();
    }
    assert_eq!(model.trim(node.inspect(&host)), small);
}

const SWAP: Atomic = Atomic { op: FI_ATOMIC_WRITE, ..SUM };

/// An operation of each family that stores its operand, if it is compared with the target's value.
const STORES: [(Family, Atomic); 3] = [
    (Family::Base, SWAP),
    (Family::Fetch, SWAP),
    (Family::Compare, Atomic { op: FI_CSWAP, ..SUM }),
];

fn every_form_works_up_to_the_claimed_count() {
    let (node, mut model) = (open(), pattern(0, 64 * KIB));
    let (host, inject_size) = (node.spawn_host(&model), node.info.tx().inject_size);
    let forms = [Form::Plain, Form::Vector, Form::Msg, Form::Inject].map(|form| (form, 0));
    let mut seeds = 1..;
    for (family, what) in STORES {
        let most = (claim(&node, family, what).unwrap() * 8).min(model.len());
        for (form, flags) in forms.into_iter().chain([(Form::Msg, FI_INJECT)]) {
            if form == Form::Inject && family != Family::Base {
                continue;
            }
            let injects = form == Form::Inject || flags != 0;
            for len in [8, 40, if injects { most.min(inject_size / 8 * 8) } else { most }] {
                let new = pattern(seeds.next().unwrap(), len);
                let post = describe(&node, family, host.at(0), what, [&new, &model[..len]]);
                let done = post.flags(flags).form(form).done();
                if family != Family::Base {
                    assert_eq!(done.flags, FI_ATOMIC | FI_READ);
                    assert!(done.bytes == model[..len], "{family:?} {form:?} of {len} bytes");
                } else if form != Form::Inject {
                    assert_eq!(done.flags, FI_ATOMIC | FI_WRITE);
                }
                model[..len].copy_from_slice(&new);
                assert!(node.inspect(&host) == model, "{family:?} {form:?} of {len} bytes");
            }
        }
    }
}

fn one_element_more_is_refused() {
    let node = open();
    let host = node.spawn_host(&[0; 64 * KIB]);
    for (family, what) in STORES {
        let len = (claim(&node, family, what).unwrap() + 1) * 8;
        assert_eq!(len - 8, if family == Family::Compare { 4 * KIB } else { 8 * KIB });
        let (new, old) = (vec![1; len], vec![0; len]);
        for form in [Form::Plain, Form::Vector, Form::Msg] {
            let post = describe(&node, family, host.at(0), what, [&new, &old]).form(form);
            assert_refused(FI_EMSGSIZE, &(len / 8).to_string(), || post.try_post());
        }
    }
    assert!(node.inspect(&host) == [0; 64 * KIB]);
}

fn unaligned_elements_work() {
    let node = open();
    for offset in [1, 4, 7] {
        let host = node.spawn_host(&[0; 16]);
        for before in [0, u64::MAX] {
            let done = node.fetch(host.at(offset), SUM, &u64::MAX.to_ne_bytes()).done();
            assert_eq!(done.bytes, before.to_ne_bytes());
        }
        let expected = [&[0; 8][..offset], &(u64::MAX - 1).to_ne_bytes(), &[0; 8][offset..]];
        assert_eq!(node.inspect(&host), expected.concat());
    }
}

fn remote_data_comes_with_it() {
    let node = open();
    let region = node.register(&[0; 8]);
    let _initiator = node.spawn(|node, parent| {
        node.atomic(parent.at(0), SUM, &5_u64.to_ne_bytes()).data(7).form(Form::Msg).done();
    });
    let done = node.unsolicited();
    assert_eq!(done.flags, FI_ATOMIC | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    assert_eq!((done.data, region.first_word()), (7, 5));
}

fn contenders_draw_each_ticket_once() {
    const DRAWS: usize = 1000;
    group(4, |rank| {
        let node = open();
        let _region = node.register(&[0; 8]);
        let at = Remote { peer: rank.meet(&node)[0], addr: 0, key: KEY };
        let draw = |_| node.fetch(at, SUM, &1_u64.to_ne_bytes()).post();
        let draws: Vec<_> = (0..DRAWS).map(draw).collect();
        let drawn: Vec<_> = draws.iter().flat_map(|draw| node.wait(draw).bytes).collect();
        rank.barrier(|| node.progress());
        let all = rank.gather(&drawn).concat();
        let mut all: Vec<_> = all.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..(rank.count * DRAWS) as u64));
    });
}
