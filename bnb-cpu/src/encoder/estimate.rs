use std::array::from_fn;

use bnb_core::format::{midpoint, signed_map, unsigned_map};

use crate::simd::{ByteTable, Line, Simd};

/// Arithmetic and one comparison in place of a search, for CPUs with wide permutes.
///
/// A dynamic map is evenly spaced within each decade, so the number of thresholds under a value is
/// close to the lowest of seven straight lines. That finds the nearest threshold, and comparing
/// with it gives the exact code.
#[repr(C, align(64))]
pub struct Estimate {
    /// For each two binades from 2^-31 up, the lines of the decades at their ends.
    slopes: [Line; 2],
    intercepts: [Line; 2],
    thresholds: ByteTable,
    zero_code: i32,
}

impl Estimate {
    const SMALLEST: f32 = 1.0 / (1u32 << 31) as f32;

    pub fn new(signed: bool) -> Self {
        let (map, zero_code, first_intervals) =
            if signed { (signed_map(), 127, 1.0) } else { (unsigned_map(), 0, 2.0) };
        let line = |end: usize| {
            let y = f64::from(Self::SMALLEST) * 4f64.powi(end as i32);
            let decade = (y.log10().floor() as i32 + 7).clamp(0, 6);
            let intervals = first_intervals * 2f64.powi(decade);
            let slope = intervals / 0.9 / 10f64.powi(decade - 6);
            (slope as f32, (intervals - first_intervals - intervals / 9.0) as f32)
        };
        Self {
            slopes: [0, 1].map(|end| from_fn(|i| line(i + end).0)),
            intercepts: [0, 1].map(|end| from_fn(|i| line(i + end).1)),
            thresholds: ByteTable::new(&from_fn(|i| {
                map.get(i + 1).map_or(1.0, |&above| midpoint(map[i], above))
            })),
            zero_code,
        }
    }

    #[inline(always)]
    pub fn encode<S: Simd>(&self, s: S, y: [S::F32; 4]) -> [S::I32; 4] {
        let mut codes = [s.splat_int(0); 4];
        for (code, &y) in codes.iter_mut().zip(&y) {
            let magnitude = s.max(s.abs(y), s.splat(Self::SMALLEST));
            let binades = s.shift_right(s.bits(magnitude), 24);
            let [slopes, intercepts] = [&self.slopes, &self.intercepts];
            let low = s.mul_add(
                magnitude,
                s.lookup(&slopes[0], binades),
                s.lookup(&intercepts[0], binades),
            );
            let high = s.mul_add(
                magnitude,
                s.lookup(&slopes[1], binades),
                s.lookup(&intercepts[1], binades),
            );
            let signed = s.xor(s.round(s.min(low, high)), s.shift_right(s.bits(y), 31));
            *code = s.max_int(s.add_int(signed, s.splat_int(self.zero_code)), s.splat_int(0));
        }
        let thresholds = s.lookup_bytes(&self.thresholds, &s.narrow_u8(codes));
        for i in 0..4 {
            codes[i] = s.select(
                s.less(thresholds[i], y[i]),
                s.add_int(codes[i], s.splat_int(1)),
                codes[i],
            );
        }
        codes
    }
}
