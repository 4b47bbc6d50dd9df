//! fi_atomic(3)'s arithmetic, worked out apart from any provider's.

use std::ffi::c_uint;

use crate::harness::*;

/// The family of calls that has an operation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Family {
    Base,
    Fetch,
    Compare,
}

/// An element, as a number.
#[derive(Clone, Copy, Debug)]
pub(super) enum Value {
    /// Its bits, with the sign extended.
    Integer(i128),
    /// The real and the imaginary part.
    Float(f64, f64),
}

#[derive(Clone, Copy)]
pub(super) enum Datatype {
    Integer { size: usize, signed: bool },
    Real(Format),
    Complex(Format),
}

/// A binary floating-point format, by its bits.
#[derive(Clone, Copy)]
pub(super) struct Format {
    exponent: u32,
    fraction: u32,
}

const SINGLE: Format = Format { exponent: 8, fraction: 23 };
const DOUBLE: Format = Format { exponent: 11, fraction: 52 };
const X87: u32 = 63;
const LONG: Format =
    Format { exponent: 15, fraction: if cfg!(target_arch = "x86_64") { X87 } else { 112 } };

impl Format {
    /// The nearest number with so many bits of fraction. `value` is zero or in the normal range.
    fn round(value: f64, fraction: u32) -> f64 {
        if value == 0.0 || fraction >= DOUBLE.fraction {
            return value;
        }
        let step = 2_f64.powi(Self::exponent_of(value) - fraction as i32);
        (value / step).round_ties_even() * step
    }

    fn exponent_of(value: f64) -> i32 {
        (value.abs().to_bits() >> DOUBLE.fraction) as i32 - 1023
    }

    fn encode(self, value: f64) -> Vec<u8> {
        let value = Self::round(value, self.fraction);
        // Only x87 stores the leading one.
        let width = self.fraction + u32::from(self.fraction == X87);
        let mut bits = u128::from(value.is_sign_negative()) << (self.exponent + width);
        if value != 0.0 {
            let exponent = Self::exponent_of(value);
            let significand = (value.abs() * 2_f64.powi(self.fraction as i32 - exponent)) as u128;
            let biased = exponent + (1 << (self.exponent - 1)) - 1;
            bits |= (biased as u128) << width | significand & ((1 << width) - 1);
        }
        bits.to_le_bytes()[..(1 + self.exponent + width).next_power_of_two() as usize / 8].to_vec()
    }
}

impl Datatype {
    pub(super) fn of(datatype: c_uint) -> Self {
        let real = |exponent, fraction| Self::Real(Format { exponent, fraction });
        match datatype {
            FI_FLOAT => Self::Real(SINGLE),
            FI_DOUBLE => Self::Real(DOUBLE),
            FI_LONG_DOUBLE => Self::Real(LONG),
            FI_FLOAT_COMPLEX => Self::Complex(SINGLE),
            FI_DOUBLE_COMPLEX => Self::Complex(DOUBLE),
            FI_LONG_DOUBLE_COMPLEX => Self::Complex(LONG),
            FI_FLOAT16 => real(5, 10),
            FI_BFLOAT16 => real(8, 7),
            FI_FLOAT8_E4M3 => real(4, 3),
            FI_FLOAT8_E5M2 => real(5, 2),
            _ => Self::Integer {
                size: element_size(datatype),
                signed: [FI_INT8, FI_INT16, FI_INT32, FI_INT64, FI_INT128].contains(&datatype),
            },
        }
    }

    /// Whether the manual's C expression for `op` has a meaning, in that family and for this type.
    pub(super) fn allows(self, family: Family, op: c_uint) -> bool {
        let in_family = match op {
            FI_ATOMIC_READ => family == Family::Fetch,
            FI_CSWAP..=FI_MSWAP => family == Family::Compare,
            _ => family != Family::Compare,
        };
        let bitwise = [FI_BOR, FI_BAND, FI_BXOR, FI_MSWAP].contains(&op);
        let ordered = matches!(op, FI_MIN | FI_MAX | FI_CSWAP_LE..=FI_CSWAP_GT);
        in_family
            && match self {
                Self::Integer { .. } => true,
                Self::Real(_) => !bitwise,
                Self::Complex(_) => !bitwise && !ordered,
            }
    }

    /// Values that tell the operations apart: zeros, both signs, and some that wrap or round.
    pub(super) fn samples(self) -> [Value; 6] {
        match self {
            Self::Integer { size, .. } => {
                let (top, mixed) =
                    (i128::MIN >> (128 - 8 * size), 0x5a3c_96e1_0f78_d2b4_c387_1e69_f0a5_4b2d);
                [0, 1, -1, top, !top, mixed >> (128 - 8 * size)].map(Value::Integer)
            }
            // They are short, so that a double holds every result exactly.
            Self::Real(Format { fraction, .. }) => [0.0, -0.0, 1.0, -1.5, 0.3, 7.0]
                .map(|real| Value::Float(Format::round(real, fraction.min(10)), 0.0)),
            Self::Complex(_) => {
                [(0.0, 0.0), (-0.0, 0.0), (0.0, 2.0), (1.0, 0.0), (1.0, -3.0), (-2.5, 0.25)]
                    .map(|(real, imaginary)| Value::Float(real, imaginary))
            }
        }
    }

    pub(super) fn encode(self, value: Value) -> Vec<u8> {
        match (self, value) {
            (Self::Integer { size, .. }, Value::Integer(bits)) => {
                bits.to_le_bytes()[..size].to_vec()
            }
            (Self::Real(format), Value::Float(real, _)) => format.encode(real),
            (Self::Complex(format), Value::Float(real, imaginary)) => {
                [format.encode(real), format.encode(imaginary)].concat()
            }
            _ => panic!("{value:?} is of another type"),
        }
    }

    /// Clears the bytes of elements that are only padding.
    pub(super) fn trim(self, mut elements: Vec<u8>) -> Vec<u8> {
        if let Self::Real(format) | Self::Complex(format) = self
            && format.fraction == X87
        {
            elements.chunks_mut(16).for_each(|element| element[10..].fill(0));
        }
        elements
    }

    /// What the target holds after `op`.
    pub(super) fn apply(self, op: c_uint, [old, new, compared]: [Value; 3]) -> Value {
        use Value::{Float, Integer};
        let order = |one, other| match (self, one, other) {
            (Self::Integer { signed: true, .. }, Integer(a), Integer(b)) => a.cmp(&b),
            (_, Integer(a), Integer(b)) => (a as u128).cmp(&(b as u128)),
            (_, Float(a, i), Float(b, j)) => (a, i).partial_cmp(&(b, j)).expect("no NaN"),
            _ => panic!("mixed types"),
        };
        let number = |truth: bool| match old {
            Integer(_) => Integer(truth.into()),
            Float(..) => Float(truth.into(), 0.0),
        };
        let truth = |value| order(value, number(false)).is_ne();
        let swap_if = |condition| if condition { new } else { old };
        match (op, old, new, compared) {
            (FI_MIN, ..) => swap_if(order(new, old).is_lt()),
            (FI_MAX, ..) => swap_if(order(new, old).is_gt()),
            (FI_LOR, ..) => number(truth(old) || truth(new)),
            (FI_LAND, ..) => number(truth(old) && truth(new)),
            (FI_LXOR, ..) => number(truth(old) != truth(new)),
            (FI_ATOMIC_READ, ..) => old,
            (FI_ATOMIC_WRITE, ..) => new,
            (FI_CSWAP, ..) => swap_if(order(compared, old).is_eq()),
            (FI_CSWAP_NE, ..) => swap_if(order(compared, old).is_ne()),
            (FI_CSWAP_LE, ..) => swap_if(order(compared, old).is_le()),
            (FI_CSWAP_LT, ..) => swap_if(order(compared, old).is_lt()),
            (FI_CSWAP_GE, ..) => swap_if(order(compared, old).is_ge()),
            (FI_CSWAP_GT, ..) => swap_if(order(compared, old).is_gt()),
            (FI_SUM, Integer(a), Integer(b), _) => Integer(a.wrapping_add(b)),
            (FI_DIFF, Integer(a), Integer(b), _) => Integer(a.wrapping_sub(b)),
            (FI_PROD, Integer(a), Integer(b), _) => Integer(a.wrapping_mul(b)),
            (FI_BOR, Integer(a), Integer(b), _) => Integer(a | b),
            (FI_BAND, Integer(a), Integer(b), _) => Integer(a & b),
            (FI_BXOR, Integer(a), Integer(b), _) => Integer(a ^ b),
            (FI_MSWAP, Integer(a), Integer(b), Integer(mask)) => Integer(b & mask | a & !mask),
            (FI_SUM, Float(a, i), Float(b, j), _) => Float(a + b, i + j),
            (FI_DIFF, Float(a, i), Float(b, j), _) => Float(a - b, i - j),
            (FI_PROD, Float(a, _), Float(b, _), _) if matches!(self, Self::Real(_)) => {
                Float(a * b, 0.0)
            }
            (FI_PROD, Float(a, i), Float(b, j), _) => Float(a * b - i * j, a * j + i * b),
            _ => panic!("operation {op} has no meaning for {old:?}"),
        }
    }
}
