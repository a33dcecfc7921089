//! The nearest entry of a table, for a vector of normalized values.

use std::sync::LazyLock;

use bnb_core::QuantType;
use bnb_core::format::{CodeMap, midpoint, nearest_code, signed_map, unsigned_map};

use crate::simd::{Line, Simd};

/// The thresholds that one step of a binary search may meet, by [`Search::path`].
fn level<const N: usize>(threshold: impl Fn(usize) -> f32, entries: usize, step: u32) -> [f32; N] {
    let span = entries >> step;
    std::array::from_fn(|path| threshold(reverse(path, step) * span + span / 2 - 1))
}

/// The lowest `bits` bits of `path`, backwards.
fn reverse(path: usize, bits: u32) -> usize {
    usize::from((path as u8).reverse_bits()) >> (8 - bits)
}

/// Binary searches for `V` vectors in step, since one alone would wait on its own latency.
struct Search<S: Simd, const V: usize> {
    y: [S::F32; V],
    /// Bit `i` says whether step `i` went up.
    path: [S::I32; V],
    /// The same bits from the top of a byte down.
    position: [S::I32; V],
}

impl<S: Simd, const V: usize> Search<S, V> {
    #[inline(always)]
    fn through(s: S, levels: &[Line], y: [S::F32; V]) -> Self {
        let mut search = Self { y, path: [s.splat_int(0); V], position: [s.splat_int(0); V] };
        for (step, level) in levels.iter().enumerate() {
            search.descend(s, step, level);
        }
        search
    }

    #[inline(always)]
    fn descend<const N: usize>(&mut self, s: S, step: usize, level: &[f32; N]) {
        for ((path, position), y) in self.path.iter_mut().zip(&mut self.position).zip(self.y) {
            let up = s.less(if step == 0 { s.splat(level[0]) } else { s.lookup(level, *path) }, y);
            *path = s.select(up, s.add_int(*path, s.splat_int(1 << step)), *path);
            *position = s.select(up, s.add_int(*position, s.splat_int(128 >> step)), *position);
        }
    }
}

#[repr(C, align(64))]
pub struct Encoder4bit {
    levels: [Line; 4],
    codes: Line,
}

impl Encoder4bit {
    pub fn new(quant_type: QuantType) -> Self {
        let code = |path| f32::from_bits(quant_type.ascending_codes()[reverse(path, 4)].into());
        Self {
            levels: [0, 1, 2, 3].map(|step| level(|i| quant_type.thresholds()[i], 16, step)),
            codes: std::array::from_fn(code),
        }
    }

    #[inline(always)]
    pub fn encode<S: Simd, const V: usize>(&self, s: S, y: [S::F32; V]) -> [S::I32; V] {
        let mut codes = Search::through(s, &self.levels, y).path;
        for code in &mut codes {
            *code = s.bits(s.lookup(&self.codes, *code));
        }
        codes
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
    pub fn encode<S: Simd, const V: usize>(&self, s: S, y: [S::F32; V]) -> [S::I32; V] {
        if !S::WIDE
            && let Some(buckets) = self.buckets
        {
            let mut codes = [s.splat_int(0); V];
            for (code, y) in codes.iter_mut().zip(y) {
                *code = buckets.encode(s, y);
            }
            return codes;
        }
        let mut search = Search::through(s, &self.levels.0, y);
        search.descend(s, 5, &self.levels.1);
        search.descend(s, 6, &self.levels.2);
        search.descend(s, 7, &self.levels.3);
        search.position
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
