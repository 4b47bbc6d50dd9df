//! The arithmetic of integers, floats and complex numbers, as C has it.

use std::cmp::Ordering;

pub(super) trait Number: Copy + PartialOrd {
    const SIZE: usize = size_of::<Self>();
    /// Whether it can be computed on this machine.
    const AVAILABLE: bool = true;

    fn load(bytes: &[u8]) -> Self;
    fn store(self, bytes: &mut [u8]);
    fn from_bool(value: bool) -> Self;
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
}

macro_rules! primitives {
    ($($ty:ty),*: $add:expr, $sub:expr, $mul:expr) => {$(
        impl Number for $ty {
            fn load(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().expect("an element is whole"))
            }
            fn store(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
            fn from_bool(value: bool) -> Self {
                value.into()
            }
            fn add(self, other: Self) -> Self {
                $add(self, other)
            }
            fn sub(self, other: Self) -> Self {
                $sub(self, other)
            }
            fn mul(self, other: Self) -> Self {
                $mul(self, other)
            }
        }
    )*};
}

primitives!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128:
    Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul);
primitives!(f32, f64: std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul);

/// The real and the imaginary part.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Complex<T>(pub(super) T, pub(super) T);

impl<T: PartialEq> PartialOrd for Complex<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl<T: Number> Number for Complex<T> {
    const SIZE: usize = 2 * T::SIZE;
    const AVAILABLE: bool = T::AVAILABLE;

    fn load(bytes: &[u8]) -> Self {
        Self(T::load(&bytes[..T::SIZE]), T::load(&bytes[T::SIZE..]))
    }

    fn store(self, bytes: &mut [u8]) {
        self.0.store(&mut bytes[..T::SIZE]);
        self.1.store(&mut bytes[T::SIZE..]);
    }

    fn from_bool(value: bool) -> Self {
        Self(T::from_bool(value), T::from_bool(false))
    }

    fn add(self, other: Self) -> Self {
        Self(self.0.add(other.0), self.1.add(other.1))
    }

    fn sub(self, other: Self) -> Self {
        Self(self.0.sub(other.0), self.1.sub(other.1))
    }

    fn mul(self, Self(c, d): Self) -> Self {
        let Self(a, b) = self;
        Self(a.mul(c).sub(b.mul(d)), a.mul(d).add(b.mul(c)))
    }
}
