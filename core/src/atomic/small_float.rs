//! Floats of 8 and 16 bits. They are computed as `f64`, and rounded to the nearest even when stored.

use super::number::Number;

pub(super) type Float16 = SmallFloat<5, 10>;
pub(super) type BFloat16 = SmallFloat<8, 7>;
pub(super) type E5M2 = SmallFloat<5, 2>;
/// Its highest exponent holds finite values, so it has no infinity, and overflows to NaN past 448.
pub(super) type E4M3 = SmallFloat<4, 3>;

/// A float with `E` bits of exponent and `M` of mantissa.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct SmallFloat<const E: u32, const M: u32>(f64);

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl<const E: u32, const M: u32> SmallFloat<E, M> {
    const SIGN: u16 = 1 << (E + M);
    const NAN: u16 = Self::SIGN - 1;
    /// The lowest bit pattern that is not finite.
    const OVERFLOW: u16 = if E == 4 { Self::NAN } else { Self::SIGN - (1 << M) };
    /// The exponent of the smallest normal number, and of the subnormal ones.
    const LEAST: i32 = 2 - (1 << (E - 1));

    fn decode(bits: u16) -> f64 {
        let magnitude = bits & !Self::SIGN;
        let value = if magnitude < Self::OVERFLOW {
            let binade = (magnitude >> M).saturating_sub(1);
            let units = f64::from(magnitude - (binade << M));
            units * power_of_two(Self::LEAST + i32::from(binade) - M as i32)
        } else if magnitude == Self::OVERFLOW && magnitude != Self::NAN {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if bits == magnitude { value } else { -value }
    }

    fn encode(value: f64) -> u16 {
        if value.is_nan() {
            return Self::NAN;
        }
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(Self::LEAST);
        let units = (value.abs() / power_of_two(exponent - M as i32)).round_ties_even();
        // The leading bit of the units carries into the exponent.
        let magnitude = f64::from((exponent - Self::LEAST) << M) + units;
        let sign = if value.is_sign_negative() { Self::SIGN } else { 0 };
        sign | magnitude.min(Self::OVERFLOW.into()) as u16
    }
}

impl<const E: u32, const M: u32> Number for SmallFloat<E, M> {
    const SIZE: usize = (1 + E + M) as usize / 8;

    fn load(bytes: &[u8]) -> Self {
        Self(Self::decode(if Self::SIZE == 1 { bytes[0].into() } else { u16::load(bytes) }))
    }

    fn store(self, bytes: &mut [u8]) {
        let bits = Self::encode(self.0);
        if Self::SIZE == 1 { bytes[0] = bits as u8 } else { bits.store(bytes) }
    }

    fn from_bool(value: bool) -> Self {
        Self(value.into())
    }

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }

    fn mul(self, other: Self) -> Self {
        Self(self.0 * other.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bfloat_is_the_top_half_of_a_float() {
        for bits in 0..=u16::MAX {
            let float = f64::from(f32::from_bits(u32::from(bits) << 16));
            if float.is_nan() {
                assert!(BFloat16::decode(bits).is_nan());
            } else {
                assert_eq!((BFloat16::decode(bits), BFloat16::encode(float)), (float, bits));
            }
        }
    }

    #[test]
    fn ties_go_to_even_and_overflow_leaves_the_numbers() {
        let halves = [2049.0, 2051.0, 65519.0, 65520.0].map(Float16::encode);
        assert_eq!(halves.map(Float16::decode), [2048.0, 2052.0, 65504.0, f64::INFINITY]);
        assert_eq!([448.0, 500.0, -1.0].map(E4M3::encode), [0x7e, 0x7f, 0xb8]);
        assert_eq!([0x7b, 0x01].map(E5M2::decode), [57344.0, 1.0 / 65536.0]);
    }
}
