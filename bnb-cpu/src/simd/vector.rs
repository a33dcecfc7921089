//! A vector with operators, for rules that are written once for scalars and vectors.

use std::ops::{Add, Div, Mul, Sub};

use bnb_core::optimizer::Real;

use super::Simd;

#[derive(Clone, Copy)]
pub struct Vector<S: Simd>(pub S, pub S::F32);

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<S: Simd> $operator for Vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, Simd::$method(self.0, self.1, other.1))
            }
        }

        impl<S: Simd> $operator<f32> for Vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                self.$method(Self(self.0, self.0.splat(other)))
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl<S: Simd> Real for Vector<S> {
    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(self.0, self.0.sqrt(self.1))
    }

    #[inline(always)]
    fn sign(self) -> Self {
        let Self(s, x) = self;
        let one = s.xor(s.xor(s.bits(x), s.magnitude(x)), s.bits(s.splat(1.0)));
        Self(s, s.with_bits(s.select(s.less(s.splat(0.0), s.abs(x)), one, s.bits(x))))
    }
}
