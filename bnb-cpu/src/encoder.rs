//! The nearest entry of a table, for a vector of normalized values.

use std::sync::LazyLock;

use bnb_core::QuantType;
use bnb_core::format::{CodeMap, midpoint, nearest_code, signed_map, unsigned_map};

use crate::simd::{Line, Simd};

/// The thresholds that one step of a binary search may meet, by the steps taken before it.
fn level<const N: usize>(threshold: impl Fn(usize) -> f32, entries: usize, step: u32) -> [f32; N] {
    let span = entries >> step;
    std::array::from_fn(|path| threshold(path % (1 << step) * span + span / 2 - 1))
}

/// Takes one step of the search, and appends its outcome to `path` as a bit.
#[inline(always)]
fn descend<S: Simd, const N: usize>(s: S, level: &[f32; N], path: S::I32, y: S::F32) -> S::I32 {
    let left = s.add_int(path, path);
    s.select(s.less(s.lookup(level, path), y), s.add_int(left, s.splat_int(1)), left)
}

#[inline(always)]
fn search<S: Simd>(s: S, levels: &[Line], y: S::F32) -> S::I32 {
    let mut path = s.select(s.less(s.splat(levels[0][0]), y), s.splat_int(1), s.splat_int(0));
    for level in &levels[1..] {
        path = descend(s, level, path, y);
    }
    path
}

pub struct Encoder4bit {
    levels: [Line; 4],
    codes: Line,
}

impl Encoder4bit {
    pub fn new(quant_type: QuantType) -> Self {
        Self {
            levels: [0, 1, 2, 3].map(|step| level(|i| quant_type.thresholds()[i], 16, step)),
            codes: quant_type.ascending_codes().map(|code| f32::from_bits(code.into())),
        }
    }

    #[inline(always)]
    pub fn encode<S: Simd>(&self, s: S, y: S::F32) -> S::I32 {
        s.bits(s.lookup(&self.codes, search(s, &self.levels, y)))
    }
}

#[repr(C, align(64))]
pub struct Encoder8bit {
    levels: ([Line; 5], [f32; 32], [f32; 64], [f32; 128]),
    buckets: Option<&'static Buckets>,
}

impl Encoder8bit {
    pub fn new<S: Simd>(map: &CodeMap) -> Self {
        static SIGNED: LazyLock<Buckets> = LazyLock::new(|| Buckets::new(signed_map()));
        static UNSIGNED: LazyLock<Buckets> = LazyLock::new(|| Buckets::new(unsigned_map()));
        let threshold = |i: usize| midpoint(map[i], map[i + 1]);
        let small = [0, 1, 2, 3, 4].map(|step| level(threshold, 256, step));
        let levels =
            (small, level(threshold, 256, 5), level(threshold, 256, 6), level(threshold, 256, 7));
        let known = [(signed_map(), &SIGNED), (unsigned_map(), &UNSIGNED)];
        let buckets = known.into_iter().find(|(known, _)| !S::WIDE && *known == map);
        Self { levels, buckets: buckets.map(|(_, buckets)| &**buckets) }
    }

    /// `y` must be in [-1, 1].
    #[inline(always)]
    pub fn encode<S: Simd>(&self, s: S, y: S::F32) -> S::I32 {
        if !S::WIDE
            && let Some(buckets) = self.buckets
        {
            return buckets.encode(s, y);
        }
        let path = descend(s, &self.levels.1, search(s, &self.levels.0, y), y);
        descend(s, &self.levels.3, descend(s, &self.levels.2, path, y), y)
    }
}

/// One load in place of a search, for CPUs without wide permutes.
///
/// The top 16 bits of a value pick a bucket, which holds at most one threshold of a dynamic map.
/// Its entry has the bucket's lowest code in the upper half, and in the lower half whatever makes
/// the value's own lower half carry once it is past that threshold.
struct Buckets(Box<[f32; 2 * Buckets::PER_SIGN]>);

impl Buckets {
    const PER_SIGN: usize = 4096;
    /// The top bits of 2^-30, far below any threshold. The last bucket is just under 4.
    const FIRST: i32 = (127 - 30) << 7;

    fn new(map: &CodeMap) -> Self {
        Self(Box::new(std::array::from_fn(|index| {
            let top = ((index % Self::PER_SIGN) as u32 + Self::FIRST.cast_unsigned()) << 16;
            let flip = if index < Self::PER_SIGN { 0 } else { 0x8000_ffff };
            let code = |low: u32| u32::from(nearest_code(map, f32::from_bits((top | low) ^ flip)));
            let (lowest, mut last_below) = (code(0), 0xffff);
            if code(0xffff) != lowest {
                debug_assert_eq!(code(0xffff), lowest + 1);
                let bits = (0..16).rev().map(|bit| 1 << bit);
                last_below = bits
                    .fold(0, |low, bit| if code(low | bit) == lowest { low | bit } else { low });
            }
            f32::from_bits(lowest << 16 | (0xffff - last_below))
        })))
    }

    #[inline(always)]
    fn encode<S: Simd>(&self, s: S, y: S::F32) -> S::I32 {
        let (negative, half) = (s.shift_right(s.bits(y), 31), s.splat_int(0xffff));
        let top = s.add_int(s.shift_right(s.magnitude(y), 16), s.splat_int(-Self::FIRST));
        let side = s.and(negative, s.splat_int(Self::PER_SIGN as i32));
        let entry = s.lookup(&self.0, s.add_int(s.max_int(top, s.splat_int(0)), side));
        s.shift_right(s.add_int(s.bits(entry), s.and(s.xor(s.bits(y), negative), half)), 16)
    }
}
