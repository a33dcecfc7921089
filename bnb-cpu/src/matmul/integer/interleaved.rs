//! The integer kernels for a repacked weight, whose rows already lie across the lanes.

use std::ops::Range;

use super::across::{Across, BlockGroup, StripGroup, Weights};
use super::direct::{add_scaled, add_words};
use super::inputs::Outlier;
use super::table::{GroupCodes, IntegerTable};
use crate::interleaved::{Interleaved, Strip};
use crate::matmul::across::{AcrossKernel, RowSums, STRIPS, sweep};
use crate::matmul::scratch::{Space, Square};
use crate::matmul::tiled::RegisterTile;
use crate::simd::{Arithmetic, LANES, Line, Pairs, Simd, Sums, WORDS};

/// How far ahead of its reads the direct kernel prefetches.
const PREFETCH_GROUPS: usize = 8;
/// It decodes the scales of this many groups at a time, while the memory is busy with later codes.
const SCALED_GROUPS: usize = 16;

/// Room for those scales.
#[repr(align(64))]
struct DecodedScales([Line; 2 * SCALED_GROUPS]);

/// A repacked matrix, with its table as integers. Every block of rows must start a strip.
pub struct Strips<'a, S: Simd, A: Arithmetic<S, L>, const L: usize> {
    matrix: &'a Interleaved<'a>,
    table: IntegerTable<S, A, L>,
}

/// One strip's codes and decoded scales.
struct ScaledStrip<'a> {
    codes: Strip<'a>,
    scales: &'a [Line],
    scales_per_group: usize,
}

impl ScaledStrip<'_> {
    /// The scale of the first or the second `half` of a group.
    #[inline(always)]
    fn scale<S: Simd>(&self, s: S, group: usize, half: usize) -> S::F32 {
        s.load(&self.scales[group * self.scales_per_group + half * (self.scales_per_group - 1)])
    }

    #[inline(always)]
    fn group<S: Simd>(&self, s: S, group: usize) -> GroupCodes<S> {
        let scales = [self.scale(s, group, 0), self.scale(s, group, 1)];
        GroupCodes { words: self.codes.words(s, group), scales }
    }
}

impl<'a, S: Simd, A: Arithmetic<S, L>, const L: usize> Strips<'a, S, A, L> {
    pub fn new(s: S, arithmetic: A, matrix: &'a Interleaved<'a>) -> Option<Self> {
        Some(Self { matrix, table: IntegerTable::new(s, arithmetic, matrix.quant_type)? })
    }

    /// Strip `v` of the block `rows`, which has these `scales`.
    #[inline(always)]
    fn strip<'b>(&'b self, rows: &Range<usize>, scales: &'b [f32], v: usize) -> ScaledStrip<'b> {
        let geometry = self.matrix.geometry;
        let per_row = geometry.scales_per_row();
        ScaledStrip {
            codes: self.matrix.strip(rows.start / LANES + v),
            scales: &scales.as_chunks().0[v * per_row..][..per_row],
            scales_per_group: geometry.scales_per_group,
        }
    }

    /// Adds the products of a group's outliers to the sums of strip `v`.
    #[inline(always)]
    fn add_strip_outliers<const N: usize>(
        &self,
        s: S,
        words: [&Pairs; WORDS],
        scales: [S::F32; 2],
        outliers: &[Outlier],
        v: usize,
        sums: &mut [[Line; N]],
    ) {
        for outlier in outliers {
            let sums = &mut sums[usize::from(outlier.row)][v];
            self.table.add_outlier(s, outlier, words[outlier.word()], scales[outlier.half()], sums);
        }
    }

    /// Prefetches the scales of `group`, which counts through all strips.
    #[inline(always)]
    fn prefetch_scales(&self, s: S, group: usize) {
        let per_group = self.matrix.geometry.scales_per_group;
        s.prefetch(self.matrix.scales.address(group * per_group));
        if per_group == 2 {
            s.prefetch(self.matrix.scales.address(group * per_group + 1));
        }
    }
}

impl<S: Simd, A: Arithmetic<S, L>, const L: usize> Weights<S, L> for Strips<'_, S, A, L> {
    type Arithmetic = A;

    fn arithmetic(&self) -> A {
        self.table.arithmetic
    }

    fn unit(&self) -> f32 {
        self.table.unit
    }

    #[inline(always)]
    fn block_scales<'b>(&'b self, s: S, rows: Range<usize>, spare: &'b mut Vec<f32>) -> &'b [f32] {
        self.matrix.scales.decode(s, rows.start / LANES..rows.end.div_ceil(LANES), spare)
    }

    #[inline(always)]
    fn fill(
        &self,
        s: S,
        rows: &Range<usize>,
        scales: &[f32],
        left: usize,
        panel: &mut [[StripGroup<L>; STRIPS]],
        _: &mut [Square],
    ) {
        let fine = (self.matrix.geometry.scales_per_group == 2).then(|| self.table.fine(s));
        for v in 0..rows.len().div_ceil(LANES) {
            let strip = self.strip(rows, scales, v);
            for (group, decoded) in (left..).zip(&mut *panel) {
                let codes = strip.group(s, group);
                match fine {
                    Some(fine) => self.table.decode_halves(s, fine, &codes, &mut decoded[v]),
                    None => self.table.decode(s, &codes.words, codes.scales[0], &mut decoded[v]),
                }
            }
        }
    }

    #[inline(always)]
    fn add_outliers(
        &self,
        s: S,
        block: BlockGroup<'_>,
        outliers: &[Outlier],
        sums: &mut [RowSums],
        _: &mut Square,
    ) {
        for v in 0..block.rows.len().div_ceil(LANES) {
            let strip = self.strip(block.rows, block.scales, v);
            let scales = [strip.scale(s, block.group, 0), strip.scale(s, block.group, 1)];
            self.add_strip_outliers(s, strip.codes.group(block.group), scales, outliers, v, sums);
        }
    }

    /// The next block follows in each plane.
    #[inline(always)]
    fn prefetch(&self, s: S, rows: &Range<usize>, group: usize, sixteenths: Range<usize>) {
        let ahead = rows.end / LANES * self.matrix.geometry.groups_per_row + group * STRIPS;
        for line in sixteenths {
            s.prefetch_far(self.matrix.word_address(ahead + line / WORDS, line % WORDS));
            if line % WORDS == 0 {
                self.prefetch_scales(s, ahead + line / WORDS);
            }
        }
    }
}

/// The kernel for as few rows of activations as one register tile holds. Each word goes from
/// memory straight into its products.
pub struct DirectStrips<'a, S: Simd, A: Arithmetic<S, L>, const L: usize>(
    pub Across<'a, S, Strips<'a, S, A, L>, L>,
);

impl<S: Simd, A: Arithmetic<S, L>, const L: usize> DirectStrips<'_, S, A, L> {
    pub const MAX_ROWS: usize = if S::WIDE { 8 } else { 4 };
}

impl<S: Simd, A: Arithmetic<S, L>, const L: usize> AcrossKernel<S> for DirectStrips<'_, S, A, L> {
    #[inline(always)]
    fn block(&self, s: S, rows: Range<usize>, _: &mut Space<'_>, sums: &mut [RowSums]) {
        const { assert!(!A::HAS_EXCESS) };
        sweep(s, &DirectBlock { across: &self.0, rows }, sums);
    }
}

struct DirectBlock<'a, 'b, S: Simd, A: Arithmetic<S, L>, const L: usize> {
    across: &'b Across<'a, S, Strips<'a, S, A, L>, L>,
    rows: Range<usize>,
}

impl<S: Simd, A: Arithmetic<S, L>, const L: usize> RegisterTile<S>
    for DirectBlock<'_, '_, S, A, L>
{
    const ROWS: usize = DirectStrips::<S, A, L>::MAX_ROWS;

    #[inline(always)]
    fn multiply<const R: usize, const V: usize, const N: usize>(
        &self,
        s: S,
        _: usize,
        first: usize,
        sums: &mut [[Line; N]; R],
    ) {
        let mut scales = DecodedScales([[0.0; LANES]; _]);
        for v in first..(first + V).min(self.rows.len().div_ceil(LANES)) {
            self.multiply_strip(s, v, &mut scales, sums);
        }
    }
}

impl<S: Simd, A: Arithmetic<S, L>, const L: usize> DirectBlock<'_, '_, S, A, L> {
    /// Adds the products of strip `v` with each row of activations to its sums.
    #[inline(always)]
    fn multiply_strip<const R: usize, const N: usize>(
        &self,
        s: S,
        v: usize,
        DecodedScales(scales): &mut DecodedScales,
        sums: &mut [[Line; N]; R],
    ) {
        let Across { weights, inputs } = self.across;
        let table = &weights.table;
        let arithmetic = table.arithmetic;
        let groups = weights.matrix.geometry.groups_per_row;
        let has_two_blocks = weights.matrix.geometry.scales_per_group == 2;
        let per_group = 1 + usize::from(has_two_blocks);
        let index = self.rows.start / LANES + v;
        let strip = weights.matrix.strip(index);
        let mut scale_reader = weights.matrix.scales.reader(s, index);
        let first_group = index * groups;
        let integers = &inputs.integers.as_chunks::<R>().0[..groups];
        let input_scales = &inputs.scales.as_chunks::<R>().0[..groups];

        let mut totals = [s.splat(0.0); R];
        for group in 0..groups {
            weights.matrix.prefetch(
                first_group + group + PREFETCH_GROUPS,
                #[inline(always)]
                |address| s.prefetch(address),
            );
            weights.prefetch_scales(s, first_group + group + SCALED_GROUPS + PREFETCH_GROUPS);
            let place = group % SCALED_GROUPS;
            if place == 0 {
                let count = SCALED_GROUPS.min(groups - group);
                scale_reader.read(s, &mut scales[..count * per_group]);
            }
            let first_scale = s.load(&scales[place * per_group]);
            let second_scale = s.load(&scales[place * per_group + per_group - 1]);
            if inputs.has_outliers()
                && let outliers @ [_, ..] = inputs.outliers(group)
            {
                let scales = [first_scale, second_scale];
                weights.add_strip_outliers(s, strip.group(group), scales, outliers, v, sums);
            }
            let words = strip.words(s, group);
            let integers = &integers[group];
            let input_scales = &input_scales[group];

            let mut tile = start_half(s, arithmetic, integers, 0);
            tile = add_words::<S, A, L, R, 0>(s, table, tile, &words, integers);
            let mut next = start_half(s, arithmetic, integers, 1);
            if has_two_blocks {
                let products = arithmetic.finish(s, tile);
                add_scaled(s, &mut totals, &products, input_scales, first_scale);
            } else {
                for (next, tile) in next.iter_mut().zip(&tile) {
                    next[0] = s.add_int(next[0], tile[0]);
                }
            }
            tile = add_words::<S, A, L, R, 1>(s, table, next, &words, integers);
            let products = arithmetic.finish(s, tile);
            add_scaled(s, &mut totals, &products, input_scales, second_scale);
        }
        for (sums, &total) in sums.iter_mut().zip(&totals) {
            let sum = s.add(s.load(&sums[v]), total);
            s.store(&mut sums[v], sum);
        }
    }
}

/// What the sums of one half of a group start from.
#[inline(always)]
fn start_half<S: Simd, A: Arithmetic<S, L>, const L: usize, const R: usize>(
    s: S,
    arithmetic: A,
    inputs: &[A::Input; R],
    half: usize,
) -> Sums<S, R, 1> {
    let mut tile = [[s.splat_int(0)]; R];
    for (sum, input) in tile.iter_mut().zip(inputs) {
        *sum = [arithmetic.start_half(s, input, half)];
    }
    tile
}
