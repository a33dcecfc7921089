//! Integer, logic and bit-field instructions.

use super::{Decoded, Decoder, unknown};
use crate::registers::{Compute, Slots, Value, binary, quaternary, ternary, unary};
use crate::syntax::{Kind, Operand, Type};

/// Evaluates the body with `T` as the Rust type of a PTX type, and `Wide` as one twice its size.
macro_rules! typed {
    ($ty:expr, $body:expr) => {
        match ($ty.kind == Kind::Signed, $ty.bits) {
            (false, 16) => typed!(u16, u32, $body),
            (true, 16) => typed!(i16, i32, $body),
            (false, 32) => typed!(u32, u64, $body),
            (true, 32) => typed!(i32, i64, $body),
            (false, _) => typed!(u64, u128, $body),
            (true, _) => typed!(i64, i128, $body),
        }
    };
    ($narrow:ty, $wide:ty, $body:expr) => {{
        type T = $narrow;
        #[allow(dead_code)]
        type Wide = $wide;
        $body
    }};
}

/// As `typed`, where the low bits of a result depend neither on the sign nor on higher bits.
macro_rules! modular {
    ($ty:expr, $body:expr) => {
        if $ty.bits == 64 { typed!(u64, u128, $body) } else { typed!(u32, u64, $body) }
    };
}

/// A comparison that holds when the operands are less, equal, greater or unordered.
pub(super) fn compare<T: Value + PartialOrd>(slots: Slots, holds: [bool; 4]) -> Compute {
    let [less, equal, greater, unordered] = holds;
    binary(slots, move |a: T, b: T| {
        let ordered = (a < b) | (a == b) | (a > b);
        less & (a < b) | equal & (a == b) | greater & (a > b) | unordered & !ordered
    })
}

pub(super) fn ordered_relation(name: &str) -> Decoded<[bool; 4]> {
    Ok(match name {
        "lt" => [true, false, false, false],
        "le" => [true, true, false, false],
        "eq" => [false, true, false, false],
        "ne" => [true, false, true, false],
        "ge" => [false, true, true, false],
        "gt" => [false, false, true, false],
        _ => return unknown(),
    })
}

/// The lowest `count` bits, for any count.
#[inline(always)]
fn low_bits(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

impl Decoder<'_> {
    /// Instructions on `.u` and `.s` types.
    pub(super) fn integer(&mut self, name: &[&str], ty: Type) -> Decoded<Compute> {
        let (n, signed) = (ty.bits, ty.kind == Kind::Signed);
        let slots = match *name {
            ["neg" | "abs"] if signed => self.slots(&[n, n]),
            ["add" | "sub" | "div" | "rem" | "min" | "max"] | ["mul", "lo" | "hi"] => {
                self.slots(&[n; 3])
            }
            ["mul", "wide"] if n < 64 => self.slots(&[2 * n, n, n]),
            ["mad", "wide"] if n < 64 => self.slots(&[2 * n, n, n, 2 * n]),
            ["mad", "lo"] => self.slots(&[n; 4]),
            ["shr"] => self.slots(&[n, n, 32]),
            ["bfe"] if n >= 32 => self.slots(&[n, n, 32, 32]),
            ["setp", _] => self.slots(&[1, n, n]),
            _ => unknown(),
        }?;
        Ok(match *name {
            ["neg"] => modular!(ty, unary(slots, T::wrapping_neg)),
            ["abs"] if n == 16 => unary(slots, i16::wrapping_abs),
            ["abs"] if n == 32 => unary(slots, i32::wrapping_abs),
            ["abs"] => unary(slots, i64::wrapping_abs),
            ["add"] => modular!(ty, binary(slots, T::wrapping_add)),
            ["sub"] => modular!(ty, binary(slots, T::wrapping_sub)),
            ["mul", "lo"] => modular!(ty, binary(slots, T::wrapping_mul)),
            ["mul", "hi"] => typed!(
                ty,
                binary(slots, |a: T, b: T| ((Wide::from(a) * Wide::from(b)) >> T::BITS) as T)
            ),
            ["mad", "lo"] => {
                modular!(ty, ternary(slots, |a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c)))
            }
            ["mul", "wide"] => {
                let zero = self.slots.immediate(0);
                multiply_wide([slots[0], slots[1], slots[2], zero, zero], ty)
            }
            ["mad", "wide"] => multiply_wide(slots, ty),
            // Division by zero gives an unspecified value and no fault, so it gives poison.
            ["div"] => {
                typed!(ty, binary(slots, |a: T, b: T| if b == 0 { !0 } else { a.wrapping_div(b) }))
            }
            ["rem"] => {
                typed!(ty, binary(slots, |a: T, b: T| if b == 0 { !0 } else { a.wrapping_rem(b) }))
            }
            ["min"] => typed!(ty, binary(slots, T::min)),
            ["max"] => typed!(ty, binary(slots, T::max)),
            ["shr"] => typed!(ty, binary(slots, T::unbounded_shr)),
            ["bfe"] if n == 32 && !signed => ternary(slots, |a: u32, start: u32, len: u32| {
                a.unbounded_shr(start & 0xFF) & !u32::MAX.unbounded_shl(len & 0xFF)
            }),
            ["bfe"] => typed!(
                ty,
                ternary(slots, move |a: T, start: u32, len: u32| {
                    let field = low_bits(len & 0xFF) as T;
                    let shifted = a.unbounded_shr(start & 0xFF);
                    let top = shifted.unbounded_shr((len & 0xFF).wrapping_sub(1)) & field & 1;
                    if signed && top != 0 { shifted | !field } else { shifted & field }
                })
            ),
            ["setp", relation] => {
                let holds = ordered_relation(relation)?;
                typed!(ty, compare::<T>(slots, holds))
            }
            _ => return unknown(),
        })
    }

    /// Instructions on `.b` types and predicates.
    pub(super) fn bitwise(&mut self, name: &[&str], ty: Type) -> Decoded<Compute> {
        let n = ty.bits;
        Ok(match (name, n) {
            (["and" | "or" | "xor"], _) => {
                let slots = self.slots(&[n; 3])?;
                match name {
                    ["and"] => modular!(ty, binary(slots, |a: T, b: T| a & b)),
                    ["or"] => modular!(ty, binary(slots, |a: T, b: T| a | b)),
                    _ => modular!(ty, binary(slots, |a: T, b: T| a ^ b)),
                }
            }
            (["not"], _) => modular!(ty, unary(self.slots(&[n, n])?, |a: T| !a)),
            (["shl"], 16..) => modular!(ty, binary(self.slots(&[n, n, 32])?, T::unbounded_shl)),
            (["shr"] | ["setp", "eq" | "ne"], 16..) => self.integer(name, ty)?,
            (["popc"], 32..) => modular!(ty, unary(self.slots(&[32, n])?, T::count_ones)),
            (["clz"], 32..) => modular!(ty, unary(self.slots(&[32, n])?, T::leading_zeros)),
            (["brev"], 32..) => modular!(ty, unary(self.slots(&[n, n])?, T::reverse_bits)),
            (["bfi"], 32..) => {
                let slots = self.slots(&[n, n, n, 32, 32])?;
                modular!(
                    ty,
                    quaternary(slots, |a: T, b: T, start: u32, len: u32| {
                        let field = (low_bits(len & 0xFF) as T).unbounded_shl(start & 0xFF);
                        b & !field | a.unbounded_shl(start & 0xFF) & field
                    })
                )
            }
            (["shf", direction @ ("l" | "r"), mode @ ("wrap" | "clamp")], 32) => {
                let (left, wraps) = (*direction == "l", *mode == "wrap");
                ternary(self.slots(&[32; 4])?, move |low: u32, high: u32, count: u32| {
                    let count = if wraps { count & 31 } else { count.min(32) };
                    let right = if left { 32 - count } else { count };
                    low.unbounded_shr(right) | high.unbounded_shl(32 - right)
                })
            }
            (["lop3"], 32) => {
                self.require(50, (4, 3))?;
                let [.., Operand::Integer(0..256)] = self.operands::<5>()? else {
                    return Err("expected a truth table of 8 bits".to_owned());
                };
                quaternary(self.slots(&[32; 5])?, look_up)
            }
            _ => return unknown(),
        })
    }

    pub(super) fn permute(&mut self) -> Decoded<Compute> {
        Ok(ternary(self.slots(&[32; 4])?, permute))
    }

    pub(super) fn dot_product(&mut self, a: &str, b: &str) -> Decoded<Compute> {
        self.require(61, (5, 0))?;
        let sign_bit = |name| match name {
            "s32" => Ok(0x80),
            "u32" => Ok(0),
            _ => unknown(),
        };
        let (a_sign, b_sign) = (sign_bit(a)?, sign_bit(b)?);
        Ok(ternary(self.slots(&[32; 4])?, move |a: i32, b: i32, sum: i32| {
            let byte = |word: i32, shift: u32, sign: i32| (word >> shift & 0xFF ^ sign) - sign;
            let product = |shift| byte(a, shift, a_sign) * byte(b, shift, b_sign);
            sum.wrapping_add(product(0) + product(8) + product(16) + product(24))
        }))
    }
}

fn multiply_wide(slots: Slots, ty: Type) -> Compute {
    fn with<T: Value + Into<i64>, Wide: Value>(slots: Slots) -> Compute {
        ternary(slots, |a: T, b: T, c: Wide| {
            Wide::decode((a.into().wrapping_mul(b.into()) as u64).wrapping_add(c.encode()))
        })
    }
    match (ty.kind, ty.bits) {
        (Kind::Signed, 16) => with::<i16, u32>(slots),
        (Kind::Signed, _) => with::<i32, u64>(slots),
        (_, 16) => with::<u16, u32>(slots),
        (_, _) => with::<u32, u64>(slots),
    }
}

/// Each nibble of the selector picks one of eight bytes, or with its top bit that byte's sign.
#[inline(always)]
fn permute(low: u32, high: u32, selector: u32) -> u32 {
    let byte = |index: u32| {
        let nibble = selector >> (4 * index);
        let picked = (if nibble & 4 == 0 { low } else { high }) >> (8 * (nibble & 3));
        let picked = if nibble & 8 == 0 { picked } else { (picked >> 7 & 1).wrapping_neg() };
        (picked & 0xFF) << (8 * index)
    };
    byte(0) | byte(1) | byte(2) | byte(3)
}

fn look_up(a: u32, b: u32, c: u32, table: u32) -> u32 {
    let literal = |value: u32, set: u32| if set != 0 { value } else { !value };
    let term = |row: u32| literal(a, row & 4) & literal(b, row & 2) & literal(c, row & 1);
    (0..8).filter(|row| table >> row & 1 != 0).fold(0, |result, row| result | term(row))
}
