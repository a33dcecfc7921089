//! Inner loops in 16-bit integers, for 4-bit rows that are whole groups of 64.
//!
//! The table is scaled to integers once. Each group of activations is scaled so that its absolute
//! values sum to at most 2^31 over the table's largest entry: then no sum of its products can
//! overflow, whatever the weights are. Both scales are applied to each group's sum in `f32`.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bnb_core::format::NESTED_BLOCK;
use bnb_core::reference::{Host4bit, HostScales};
use bnb_core::{Floats, QuantType};

use super::Batch;
use super::scratch::{PANEL_DEPTH, PANEL_ROWS, Panel};
use super::streaming::{Lookahead, ROWS, StreamingKernel};
use super::tiled::{PanelSums, RegisterTile, Step, TiledKernel};
use crate::backend::Kernels;
use crate::dequantize::decode_few;
use crate::simd::{LANES, Lane, Line, Pairs, Simd, with_floats};
use crate::source::scale_address;

const GROUP: usize = 64;
const PANEL_GROUPS: usize = 2 * PANEL_DEPTH / GROUP;

/// Activations that are not 0 and fall outside this range go to the `f32` kernels, as do NaNs.
const SCALABLE: Range<f32> = 1e-18..1e18;

/// 64 integers, in the order of [`Simd::decode_i16`].
type Group = [Pairs; 2];

pub struct Weight<'a, S: Simd> {
    tensor: Host4bit<'a>,
    groups_per_row: usize,
    table: S::TableI16,
    /// The integer that stands for 1.
    unit: f32,
}

impl<'a, S: Simd> Weight<'a, S> {
    /// `None` unless every group lies in one row and one block.
    pub fn new(s: S, tensor: Host4bit<'a>, in_features: usize) -> Option<Self> {
        let unit = match tensor.quant_type {
            // The best trade between the table's rounding and the activations', found by search.
            QuantType::Nf4 => 7854.0,
            // Every entry is a multiple of 1/192.
            QuantType::Fp4 => 7680.0,
            _ => return None,
        };
        let fits = in_features > 0
            && in_features.is_multiple_of(GROUP)
            && tensor.block_size.get() >= GROUP;
        let integers =
            tensor.quant_type.table().map(|value| (value * unit + 0.5f32.copysign(value)) as i16);
        fits.then(|| Self {
            tensor,
            groups_per_row: in_features / GROUP,
            table: s.table_i16(&integers),
            unit,
        })
    }

    #[inline(always)]
    fn row(&self, row: usize) -> &[[u8; GROUP / 2]] {
        &self.tensor.packed.as_chunks().0[row * self.groups_per_row..][..self.groups_per_row]
    }

    /// One scale for each group of `rows`.
    #[inline(always)]
    fn scales<'b>(&'b self, s: S, rows: Range<usize>, spare: &'b mut Vec<f32>) -> &'b [f32] {
        let groups = rows.start * self.groups_per_row..rows.end * self.groups_per_row;
        let shift = self.tensor.block_size.shift() - GROUP.ilog2();
        if let (HostScales::Plain(scales), 0) = (self.tensor.scales, shift) {
            return &scales[groups];
        }
        spare.resize(groups.len().max(spare.len()), 0.0);
        let scales = &mut spare[..groups.len()];
        if let (HostScales::Nested { codes, absmax, map, offset }, 0) = (self.tensor.scales, shift)
        {
            let mut start = groups.start;
            while start < groups.end {
                let end = groups.end.min((start + 1).next_multiple_of(NESTED_BLOCK));
                let part = &mut scales[start - groups.start..end - groups.start];
                decode_few(s, map, &codes[start..end], absmax[start / NESTED_BLOCK], part);
                start = end;
            }
            for scale in scales.iter_mut() {
                *scale += offset;
            }
        } else {
            for (scale, group) in scales.iter_mut().zip(groups) {
                *scale = self.tensor.scales.get(group >> shift);
            }
        }
        scales
    }

    /// A group of activations as integers, and the scale that undoes theirs and the table's.
    #[inline(always)]
    fn to_integers<T: Lane>(&self, s: S, values: &[T; GROUP]) -> Option<([S::I32; 2], f32)> {
        let (mut vectors, mut max, mut sum) = ([s.splat(0.0); 4], s.splat_int(0), s.splat(0.0));
        for (vector, line) in vectors.iter_mut().zip(values.as_chunks().0) {
            *vector = T::load(s, line);
            max = s.max_int(max, s.magnitude(*vector));
            sum = s.add(sum, s.abs(*vector));
        }
        let max = f32::from_bits(s.largest_int(max).cast_unsigned());
        if !SCALABLE.contains(&max) {
            return (max == 0.0).then_some(([s.splat_int(0); 2], 0.0));
        }
        // Rounding adds at most half a step for each value; the other half is slack for `f32`.
        let budget = i32::MAX as f32 / self.unit - GROUP as f32;
        let step = (max * (1.0 / f32::from(i16::MAX))).max(s.sum(sum) * (1.0 / budget));
        let mut integers = [s.splat_int(0); 4];
        for (integers, vector) in integers.iter_mut().zip(vectors) {
            *integers = s.round(s.mul(vector, s.splat(1.0 / step)));
        }
        Some((s.arrange_i16(integers), step * (1.0 / self.unit)))
    }
}

#[inline(always)]
fn load_group<S: Simd>(s: S, group: &Group) -> [S::I32; 2] {
    [s.load_int(&group[0]), s.load_int(&group[1])]
}

#[inline(always)]
fn store_group<S: Simd>(s: S, group: &mut Group, vectors: [S::I32; 2]) {
    s.store_int(&mut group[0], vectors[0]);
    s.store_int(&mut group[1], vectors[1]);
}

pub struct Streaming<'a, S: Simd> {
    weight: &'a Weight<'a, S>,
    input: &'a [Group],
    input_scales: &'a [f32],
}

impl<'a, S: Simd> Streaming<'a, S> {
    /// `None` if the activations cannot be scaled.
    pub fn prepare(
        s: S,
        weight: &'a Weight<'a, S>,
        batch: &Batch<'_>,
        workspace: &'a mut [f32],
    ) -> Option<Self> {
        let (input, input_scales) =
            workspace.split_at_mut(batch.shape.rows * weight.groups_per_row * GROUP / 2);
        let input: &mut [Group] = bytemuck::cast_slice_mut(input);
        with_floats!(Floats, batch.input, |values| s.enter(
            #[inline(always)]
            || {
                for ((values, group), scale) in
                    values.as_chunks().0.iter().zip(&mut *input).zip(&mut *input_scales)
                {
                    let integers;
                    (integers, *scale) = weight.to_integers(s, values)?;
                    store_group(s, group, integers);
                }
                Some(())
            }
        ))?;
        Some(Self { weight, input, input_scales })
    }
}

impl<S: Simd> StreamingKernel<S> for Streaming<'_, S> {
    const PAIRS: bool = true;

    #[inline(always)]
    fn scales<'a>(
        &'a self,
        s: S,
        first: usize,
        count: usize,
        spare: &'a mut Vec<f32>,
    ) -> &'a [f32] {
        self.weight.scales(s, first..first + count, spare)
    }

    #[inline(always)]
    fn dots<const M: usize>(
        &self,
        s: S,
        input: usize,
        first: usize,
        offsets: [usize; ROWS],
        scales: &[f32],
    ) -> [[f32; ROWS]; M] {
        let (groups, table) = (self.weight.groups_per_row, self.weight.table);
        let (mut rows, mut inputs) = ([(&[][..], &[][..]); ROWS], [(&[][..], &[][..]); M]);
        for (row, offset) in rows.iter_mut().zip(offsets) {
            *row = (self.weight.row(first + offset), &scales[offset * groups..][..groups]);
        }
        for (m, row) in inputs.iter_mut().enumerate() {
            let start = (input + m) * groups;
            *row = (&self.input[start..][..groups], &self.input_scales[start..][..groups]);
        }
        let row_bytes = groups * GROUP / 2;
        // Twice the usual distance measured faster here, though not for wider formats.
        let mut ahead = Lookahead::<ROWS>::new(rows[0].0.as_ptr().cast(), 2 * row_bytes);
        // Scales may be decoded 16 rows at a time, so they are fetched further ahead.
        let scale_at = |group: usize| scale_address(&self.weight.tensor, group * GROUP);
        let next_scales = scale_at((first + offsets[0] + LANES) * groups);
        let scale_bytes = scale_at(ROWS).addr().wrapping_sub(scale_at(0).addr());
        let mut sums = [[s.zero_partial(); ROWS]; M];
        for g in 0..groups {
            ahead.advance(s, GROUP / 2);
            s.prefetch(next_scales.wrapping_add(g * scale_bytes));
            for (r, (packed, scales)) in rows.into_iter().enumerate() {
                let w = s.decode_i16(table, &packed[g]);
                for (sums, (input, input_scales)) in sums.iter_mut().zip(inputs) {
                    sums[r] = s.accumulate(
                        sums[r],
                        w,
                        load_group(s, &input[g]),
                        [input_scales[g], scales[g]],
                    );
                }
            }
        }
        let mut dots = [[0.0; ROWS]; M];
        for (dots, &sums) in dots.iter_mut().zip(&sums) {
            *dots = s.totals(sums);
        }
        dots
    }
}

/// One group of 16 rows of activations, a row to a lane.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct StripGroup {
    pairs: [Pairs; GROUP / 2],
    scales: Line,
}

pub struct Tiled<'a, S: Simd> {
    weight: &'a Weight<'a, S>,
    strips: &'a [StripGroup],
}

impl<'a, S: Simd> Tiled<'a, S> {
    /// `None` if the activations cannot be scaled.
    pub fn prepare(
        kernels: &Kernels<'_, S>,
        weight: &'a Weight<'a, S>,
        batch: &Batch<'_>,
        workspace: &'a mut [f32],
    ) -> Option<Self> {
        let (s, groups) = (kernels.simd, weight.groups_per_row);
        let len =
            batch.shape.rows.div_ceil(LANES) * groups * size_of::<StripGroup>() / size_of::<f32>();
        let strips: &mut [StripGroup] = bytemuck::cast_slice_mut(&mut workspace[..len]);
        let scalable = AtomicBool::new(true);
        kernels.executor.for_each(strips.chunks_mut(groups).enumerate(), |(index, strip)| {
            let packed = with_floats!(Floats, batch.input, |input| {
                let rows = &input.as_chunks().0[index * LANES * groups..];
                s.enter(
                    #[inline(always)]
                    || pack_strip(s, weight, rows, strip),
                )
            });
            scalable.fetch_and(packed.is_some(), Relaxed);
        });
        scalable.into_inner().then_some(Self { weight, strips })
    }
}

impl<S: Simd> Tiled<'_, S> {
    /// One strip uses each weight so briefly that decoding must hide behind the products. So this
    /// walks whole rows, decoding the next group and fetching the next panel as it goes.
    #[inline(always)]
    fn one_strip(&self, s: S, step: &Step<'_>, panel: &mut Panel, sums: &mut PanelSums) {
        let Weight { tensor, groups_per_row: groups, table, .. } = *self.weight;
        let panel: &mut [[Group; PANEL_ROWS]; PANEL_GROUPS] = bytemuck::cast_mut(panel);
        let (mut packed, mut scales) = ([&[][..]; PANEL_ROWS], [&[][..]; PANEL_ROWS]);
        for r in 0..PANEL_ROWS {
            // Past the end, the last row is computed again and dropped.
            let row = r.min(step.rows.len() - 1);
            packed[r] = self.weight.row(step.rows.start + row);
            scales[r] = &step.scales[row * groups..][..groups];
            store_group(s, &mut panel[0][r], s.decode_i16(table, &packed[r][0]));
        }
        let mut ahead = Lookahead::<PANEL_ROWS>::new(packed[0].as_ptr().cast(), groups * GROUP / 2);
        for (g, input) in self.strips[..groups].iter().enumerate() {
            ahead.advance(s, GROUP / 2);
            s.prefetch(scale_address(&tensor, (step.rows.end * groups + g * PANEL_ROWS) * GROUP));
            if g + 1 < groups {
                for (group, packed) in panel[(g + 1) % 2].iter_mut().zip(&packed) {
                    store_group(s, group, s.decode_i16(table, &packed[g + 1]));
                }
            }
            add_group(s, &panel[g % 2], |r| scales[r][g], [input], 0, sums);
        }
    }
}

/// Adds the products of one group of `R` weight rows and `V` strips to `sums`, from `strip` on.
#[inline(always)]
fn add_group<S: Simd, const R: usize, const V: usize, const N: usize>(
    s: S,
    weights: &[Group],
    scale: impl Fn(usize) -> f32,
    inputs: [&StripGroup; V],
    strip: usize,
    sums: &mut [[Line; N]; R],
) {
    let (weights, strips) = (bytemuck::cast_slice(weights), inputs.map(|input| &input.pairs[..]));
    let tile = s.multiply_pairs::<R, V, { GROUP / 2 }>(weights, strips, GROUP / 2);
    for (r, (sums, tile)) in sums.iter_mut().zip(tile).enumerate() {
        for ((line, sum), input) in sums[strip..][..V].iter_mut().zip(tile).zip(inputs) {
            let scaled = s.mul(s.float(sum), s.load(&input.scales));
            s.store(line, s.mul_add(scaled, s.splat(scale(r)), s.load(line)));
        }
    }
}

#[inline(always)]
fn pack_strip<S: Simd, T: Lane>(
    s: S,
    weight: &Weight<'_, S>,
    rows: &[[T; GROUP]],
    strip: &mut [StripGroup],
) -> Option<()> {
    let rows = rows.chunks_exact(strip.len());
    for (g, group) in strip.iter_mut().enumerate() {
        let mut squares = [[s.splat(0.0); LANES]; 2];
        group.scales = [0.0; LANES];
        for (lane, row) in rows.clone().take(LANES).enumerate() {
            let integers;
            (integers, group.scales[lane]) = weight.to_integers(s, &row[g])?;
            (squares[0][lane], squares[1][lane]) =
                (s.with_bits(integers[0]), s.with_bits(integers[1]));
        }
        for (lines, &square) in group.pairs.as_chunks_mut::<LANES>().0.iter_mut().zip(&squares) {
            for (line, &vector) in lines.iter_mut().zip(&s.transpose(square)) {
                s.store_int(line, s.bits(vector));
            }
        }
    }
    Some(())
}

impl<S: Simd> TiledKernel<S> for Tiled<'_, S> {
    fn depth(&self, strips: usize) -> usize {
        GROUP * if S::WIDE && strips == 1 { self.weight.groups_per_row } else { PANEL_GROUPS }
    }

    #[inline(always)]
    fn scales<'a>(&'a self, s: S, rows: Range<usize>, spare: &'a mut Vec<f32>) -> &'a [f32] {
        self.weight.scales(s, rows, spare)
    }

    #[inline(always)]
    fn step(&self, s: S, step: Step<'_>, panel: &mut Panel, sums: &mut PanelSums) {
        if S::WIDE && step.strips == 1 {
            return s.enter(
                #[inline(always)]
                || self.one_strip(s, &step, panel, sums),
            );
        }
        let Weight { tensor, groups_per_row: stride, table, .. } = *self.weight;
        let (left, len) =
            (step.columns.start / GROUP, PANEL_GROUPS.min(step.columns.len() / GROUP));
        let panel: &mut [[Group; PANEL_ROWS]; PANEL_GROUPS] = bytemuck::cast_mut(panel);
        let mut scales = [[0.0; PANEL_GROUPS]; PANEL_ROWS];
        for (r, row) in step.rows.enumerate().take(PANEL_ROWS) {
            let next = step.next + r * stride * GROUP;
            s.prefetch(scale_address(&tensor, next));
            let next = tensor.packed.as_ptr().wrapping_add(next / 2);
            let (packed, row_scales) =
                (&self.weight.row(row)[left..][..len], &step.scales[r * stride + left..][..len]);
            for g in 0..len {
                s.prefetch(next.wrapping_add(g * GROUP / 2));
                store_group(s, &mut panel[g][r], s.decode_i16(table, &packed[g]));
                scales[r][g] = row_scales[g];
            }
        }
        IntegerTile { panel: &panel[..len], scales: &scales, strips: &self.strips[left..], stride }
            .sweep(s, step.strips, sums);
    }
}

struct IntegerTile<'a> {
    panel: &'a [[Group; PANEL_ROWS]],
    scales: &'a [[f32; PANEL_GROUPS]; PANEL_ROWS],
    strips: &'a [StripGroup],
    stride: usize,
}

impl<S: Simd> RegisterTile<S> for IntegerTile<'_> {
    #[inline(always)]
    fn multiply<const R: usize, const V: usize, const N: usize>(
        &self,
        s: S,
        row: usize,
        strip: usize,
        sums: &mut [[Line; N]; R],
    ) {
        for (g, panel) in self.panel.iter().enumerate().take(PANEL_GROUPS) {
            let inputs: [_; V] =
                std::array::from_fn(|v| &self.strips[(strip + v) * self.stride + g]);
            add_group(s, &panel[row..], |r| self.scales[row + r][g], inputs, strip, sums);
        }
    }
}
