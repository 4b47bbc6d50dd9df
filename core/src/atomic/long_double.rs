//! C's `long double`, which Rust has no type for. It is computed on x86-64 alone, by the x87.

#![allow(unsafe_code)]

use std::cmp::Ordering;

use super::number::Number;

/// An 80-bit x87 float, padded with zeros.
#[derive(Clone, Copy)]
pub(super) struct LongDouble(u128);

const SIGN: u128 = 1 << 79;
const ONE: u128 = 0x3fff_8000_0000_0000_0000;
const INFINITY: u128 = 0x7fff_8000_0000_0000_0000;

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let rank = |&Self(bits): &Self| {
            let magnitude = Some(bits & !SIGN).filter(|&it| it <= INFINITY)? as i128;
            Some(if bits & SIGN == 0 { magnitude } else { -magnitude })
        };
        Some(rank(self)?.cmp(&rank(other)?))
    }
}

macro_rules! arithmetic {
    ($($name:ident $instruction:literal),*) => {$(
        #[cfg(target_arch = "x86_64")]
        fn $name(mut self, other: Self) -> Self {
            // SAFETY: it touches 10 bytes of each 16-byte value, and leaves the x87 stack empty.
            unsafe {
                std::arch::asm!(
                    "fld tbyte ptr [{0}]",
                    "fld tbyte ptr [{1}]",
                    concat!($instruction, " st(1), st"),
                    "fstp tbyte ptr [{0}]",
                    in(reg) &raw mut self.0,
                    in(reg) &raw const other.0,
                    out("st(0)") _, out("st(1)") _, out("st(2)") _, out("st(3)") _,
                    out("st(4)") _, out("st(5)") _, out("st(6)") _, out("st(7)") _,
                    options(nostack),
                );
            }
            self
        }

        #[cfg(not(target_arch = "x86_64"))]
        fn $name(self, _: Self) -> Self {
            unreachable!("the datatype is not available")
        }
    )*};
}

impl Number for LongDouble {
    const AVAILABLE: bool = cfg!(target_arch = "x86_64");

    fn load(bytes: &[u8]) -> Self {
        Self(u128::load(bytes) & (2 * SIGN - 1))
    }

    fn store(self, bytes: &mut [u8]) {
        self.0.store(bytes);
    }

    fn from_bool(value: bool) -> Self {
        Self(if value { ONE } else { 0 })
    }

    arithmetic!(add "faddp", sub "fsubp", mul "fmulp");
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn it_has_64_bits_of_precision_and_a_sign() {
        let (zero, one) = (LongDouble(0), LongDouble(ONE));
        let large = LongDouble(ONE + (63 << 64));
        assert!(large.add(one).sub(large) == one);
        let minus_one = zero.sub(one);
        assert!(minus_one < zero && minus_one.mul(large) < minus_one);
        assert!(minus_one.mul(zero) == zero);
        assert_eq!(LongDouble(INFINITY).mul(zero).partial_cmp(&one), None);
    }
}
