//! Atomic operations: which exist, and what each does to one element.

mod long_double;
mod number;
mod small_float;

use weft_sys::*;

use self::long_double::LongDouble;
use self::number::{Complex, Number};
use self::small_float::{BFloat16, E4M3, E5M2, Float16};

/// The size of the largest datatype.
pub(crate) const MAX_ELEMENT: usize = 32;

/// The families of calls: `fi_atomic`, `fi_fetch_atomic` and `fi_compare_atomic`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Base,
    Fetch,
    Compare,
}

/// An operation on a datatype, in a form that allows it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Atomic {
    pub(crate) form: Form,
    op: u8,
    datatype: u8,
}

/// Decides which operations a datatype supports. Each kind has all those of the kinds before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Kind {
    Absent,
    Complex,
    Real,
    Integer,
}

struct Datatype {
    size: usize,
    kind: Kind,
    step: fn(u32, &mut [u8], &[u8], &[u8]),
}

const fn datatype<T: Number>(kind: Kind) -> Datatype {
    Datatype {
        size: T::SIZE,
        kind: if T::AVAILABLE { kind } else { Kind::Absent },
        step: step::<T>,
    }
}

/// In the order of `enum fi_datatype`.
static DATATYPES: [Datatype; 20] = [
    datatype::<i8>(Kind::Integer),
    datatype::<u8>(Kind::Integer),
    datatype::<i16>(Kind::Integer),
    datatype::<u16>(Kind::Integer),
    datatype::<i32>(Kind::Integer),
    datatype::<u32>(Kind::Integer),
    datatype::<i64>(Kind::Integer),
    datatype::<u64>(Kind::Integer),
    datatype::<f32>(Kind::Real),
    datatype::<f64>(Kind::Real),
    datatype::<Complex<f32>>(Kind::Complex),
    datatype::<Complex<f64>>(Kind::Complex),
    datatype::<LongDouble>(Kind::Real),
    datatype::<Complex<LongDouble>>(Kind::Complex),
    datatype::<i128>(Kind::Integer),
    datatype::<u128>(Kind::Integer),
    datatype::<Float16>(Kind::Real),
    datatype::<BFloat16>(Kind::Real),
    datatype::<E4M3>(Kind::Real),
    datatype::<E5M2>(Kind::Real),
];

impl Atomic {
    pub(crate) fn new(form: Form, datatype: u32, op: u32) -> Option<Self> {
        let in_form = match op {
            FI_CSWAP..=FI_MSWAP => form == Form::Compare,
            FI_ATOMIC_READ => form == Form::Fetch,
            _ => form != Form::Compare && op <= FI_DIFF,
        };
        let needs = match op {
            FI_BOR | FI_BAND | FI_BXOR | FI_MSWAP => Kind::Integer,
            FI_MIN | FI_MAX | FI_CSWAP_LE..=FI_CSWAP_GT => Kind::Real,
            _ => Kind::Complex,
        };
        let valid = in_form && DATATYPES.get(datatype as usize)?.kind >= needs;
        valid.then_some(Self { form, op: op as u8, datatype: datatype as u8 })
    }

    /// The encoding that a provider sends to the target.
    pub(crate) fn code(self) -> u32 {
        u32::from_le_bytes([self.op, self.datatype, self.form as u8, 0])
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        let form = [Form::Base, Form::Fetch, Form::Compare].get(code as usize >> 16)?;
        Self::new(*form, code >> 8 & 0xff, code & 0xff)
    }

    /// The bytes of an element.
    pub(crate) fn size(self) -> usize {
        DATATYPES[usize::from(self.datatype)].size
    }

    /// How many arrays go to the target: the operands, if any, and then the compare values, if any.
    pub(crate) fn inputs(self) -> usize {
        match self.form {
            Form::Compare => 2,
            _ => usize::from(u32::from(self.op) != FI_ATOMIC_READ),
        }
    }

    /// The largest element count, for a provider that carries at most `bytes` each way.
    pub(crate) fn max_count(self, bytes: usize) -> usize {
        bytes / self.size() / self.inputs().max(1)
    }

    /// Changes one element. An input that the operation does not have may be empty.
    pub(crate) fn apply(self, target: &mut [u8], operand: &[u8], compare: &[u8]) {
        let bytes = target.iter_mut().zip(operand);
        match self.op.into() {
            FI_ATOMIC_READ => {}
            FI_ATOMIC_WRITE => target.copy_from_slice(operand),
            FI_BOR => bytes.for_each(|(old, new)| *old |= new),
            FI_BAND => bytes.for_each(|(old, new)| *old &= new),
            FI_BXOR => bytes.for_each(|(old, new)| *old ^= new),
            FI_MSWAP => {
                bytes.zip(compare).for_each(|((old, new), mask)| *old = new & mask | *old & !mask);
            }
            op => (DATATYPES[usize::from(self.datatype)].step)(op, target, operand, compare),
        }
    }
}

/// Applies an operation that depends on the datatype: arithmetic, logic or a comparison.
fn step<T: Number>(op: u32, target: &mut [u8], operand: &[u8], compare: &[u8]) {
    let (old, new) = (T::load(target), T::load(operand));
    let truth = |value: T| value != T::from_bool(false);
    let swap = match op {
        FI_SUM => return old.add(new).store(target),
        FI_DIFF => return old.sub(new).store(target),
        FI_PROD => return old.mul(new).store(target),
        FI_LOR => return T::from_bool(truth(old) || truth(new)).store(target),
        FI_LAND => return T::from_bool(truth(old) && truth(new)).store(target),
        FI_LXOR => return T::from_bool(truth(old) != truth(new)).store(target),
        FI_MIN => new < old,
        FI_MAX => new > old,
        FI_CSWAP => T::load(compare) == old,
        FI_CSWAP_NE => T::load(compare) != old,
        FI_CSWAP_LE => T::load(compare) <= old,
        FI_CSWAP_LT => T::load(compare) < old,
        FI_CSWAP_GE => T::load(compare) >= old,
        FI_CSWAP_GT => T::load(compare) > old,
        _ => unreachable!("operation {op} works on bytes"),
    };
    if swap {
        target.copy_from_slice(operand);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run<T: Number>(datatype: u32, op: u32, [old, new, compare]: [T; 3]) -> T {
        let bytes = |value: T| {
            let mut bytes = vec![0; T::SIZE];
            value.store(&mut bytes);
            bytes
        };
        let form = if (FI_CSWAP..=FI_MSWAP).contains(&op) { Form::Compare } else { Form::Fetch };
        let atomic = Atomic::from_code(Atomic::new(form, datatype, op).unwrap().code()).unwrap();
        let mut target = bytes(old);
        atomic.apply(&mut target, &bytes(new), &bytes(compare));
        T::load(&target)
    }

    #[test]
    fn integers_wrap_and_keep_their_sign() {
        assert_eq!(run(FI_INT8, FI_SUM, [127i8, 1, 0]), -128);
        assert_eq!(run(FI_INT32, FI_MIN, [1i32, -1, 0]), -1);
        assert_eq!(run(FI_UINT32, FI_MIN, [1, u32::MAX, 0]), 1);
        assert_eq!(run(FI_UINT128, FI_DIFF, [0u128, 1, 0]), u128::MAX);
        assert_eq!(run(FI_UINT16, FI_MSWAP, [0x1234u16, 0xabcd, 0x0ff0]), 0x1bc4);
        assert_eq!([4, 5, 6].map(|it| run(FI_INT64, FI_CSWAP_LT, [5i64, 9, it])), [9, 5, 5]);
    }

    #[test]
    fn floats_compare_by_value() {
        assert_eq!(run(FI_DOUBLE, FI_CSWAP, [0.0, 7.0, -0.0]), 7.0f64);
        assert_eq!(run(FI_FLOAT, FI_MAX, [1.0, f32::NAN, 0.0]), 1.0);
        let numbers = [Complex(1.0, 2.0), Complex(3.0, 4.0), Complex(0.0, 0.0)];
        assert!(run(FI_DOUBLE_COMPLEX, FI_PROD, numbers) == Complex(-5.0f64, 10.0));
    }

    #[test]
    fn what_has_no_meaning_is_refused() {
        for (form, datatype, op) in [
            (Form::Base, FI_FLOAT, FI_BOR),
            (Form::Base, FI_FLOAT_COMPLEX, FI_MIN),
            (Form::Base, FI_INT8, FI_ATOMIC_READ),
            (Form::Fetch, FI_INT8, FI_CSWAP),
            (Form::Compare, FI_INT8, FI_SUM),
            (Form::Base, FI_INT8, FI_DIFF + 1),
            (Form::Base, FI_FLOAT8_E5M2 + 1, FI_SUM),
        ] {
            assert!(Atomic::new(form, datatype, op).is_none(), "{form:?} {datatype} {op}");
        }
    }
}
