//! The scales of an interleaved matrix, in the fewest bytes that hold them exactly.
//!
//! They are *lines*, with a lane for each row of a strip: those of the first strip from left to
//! right, then those of the next.

use std::ops::Range;

use bnb_core::format::NESTED_BLOCK;
use bnb_core::reference::{Host4bit, HostScales};
use bnb_core::{Float, Floats};
use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::Geometry;
use super::pack::Part;
use crate::simd::{ByteTable, GROUP, LANES, Lane, Line, Pairs, Simd, with_floats};

/// A strip's nested scales are decoded with a window of absmax values that lies in registers. Most
/// strips need only the short window, and one that outgrows the long one keeps `f32` scales.
const SHORT_WINDOW: usize = LANES;
const LONG_WINDOW: usize = 128;
/// Looking the codes of this many lines up together costs little more than one line alone.
const LOOKED_UP_LINES: usize = 4;

/// Whether a window of this length holds the absmax values of any strip.
fn fits_window(lines_per_strip: usize, window: usize) -> bool {
    lines_per_strip * LANES <= (window - 1) * NESTED_BLOCK
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    F32,
    /// A block's scale is one of its weights, so that of a 16-bit model fits that type.
    F16,
    BF16,
    /// The codes of nested scales. Then come their map, a [`NestedStrip`] for each strip, and the
    /// absmax of each 256 scales, with a window of padding.
    Nested,
}

/// Where a strip's nested scales were among those of the stored tensor, which are row-major.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct NestedStrip {
    /// The absmax of the strip's first scale.
    first_absmax: u32,
    /// How many earlier scales share that absmax.
    phase: u32,
    offset: f32,
}

#[derive(Clone, Copy)]
pub struct ScaleLines<'a> {
    lines_per_strip: usize,
    /// The first line, and the size of each, for prefetching.
    bytes: &'a [u8],
    line_bytes: usize,
    values: Values<'a>,
}

#[derive(Clone, Copy)]
enum Values<'a> {
    Plain(Floats<'a>),
    Nested(Nested<'a>),
}

#[derive(Clone, Copy)]
struct Nested<'a> {
    /// With the bytes that follow them, since the last few lines are looked up with some of those.
    codes: &'a [u8],
    map: &'a ByteTable,
    strips: &'a [NestedStrip],
    absmax: &'a [f32],
    /// Where each row's scales start among those of its strip.
    row_starts: Pairs,
}

impl Format {
    const ALL: [Self; 4] = [Self::F32, Self::F16, Self::BF16, Self::Nested];

    /// The smallest that holds the scales of `parts`. Without `keeps_nested`, nested scales are
    /// decoded, for kernels that cannot look 256 values up quickly.
    pub fn choose(geometry: Geometry, parts: &[Part<'_>], keeps_nested: bool) -> Self {
        let map_of = |part: &Part<'_>| match part.tensor.scales {
            HostScales::Nested { map, .. } => Some(map.map(f32::to_bits)),
            HostScales::Plain(_) => None,
        };
        if let Some(map) = map_of(&parts[0]) {
            let has_one_map = parts.iter().all(|part| map_of(part) == Some(map));
            let has_small_blocks = parts[0].tensor.block_size.get() <= GROUP;
            let has_short_rows = fits_window(geometry.scales_per_row(), LONG_WINDOW);
            return if keeps_nested && has_one_map && has_small_blocks && has_short_rows {
                Self::Nested
            } else {
                Self::F32
            };
        }
        if parts.iter().all(|part| fits::<bf16>(&part.tensor)) {
            Self::BF16
        } else if parts.iter().all(|part| fits::<f16>(&part.tensor)) {
            Self::F16
        } else {
            Self::F32
        }
    }

    fn line_bytes(self) -> usize {
        match self {
            Self::F32 => size_of::<Line>(),
            Self::F16 | Self::BF16 => size_of::<[f16; LANES]>(),
            Self::Nested => LANES,
        }
    }

    /// How many bytes [`write`](Self::write) needs.
    pub fn bytes(self, geometry: Geometry, parts: &[Part<'_>]) -> usize {
        let lines = geometry.strips * geometry.scales_per_row() * self.line_bytes();
        if self != Self::Nested {
            return lines;
        }
        let absmax: usize = parts.iter().map(|part| absmax_count(part, geometry)).sum();
        let strips = geometry.strips * size_of::<NestedStrip>();
        padded(lines) + size_of::<ByteTable>() + strips + (absmax + LONG_WINDOW) * size_of::<f32>()
    }

    /// Fills `bytes`, which are zero, with the scales of `parts`.
    pub fn write(self, geometry: Geometry, parts: &[Part<'_>], bytes: &mut [u8]) {
        match self {
            Self::F32 => write_plain::<f32>(geometry, parts, bytes),
            Self::F16 => write_plain::<f16>(geometry, parts, bytes),
            Self::BF16 => write_plain::<bf16>(geometry, parts, bytes),
            Self::Nested => write_nested(geometry, parts, bytes),
        }
    }
}

/// The bytes of nested codes, with the padding that aligns the map after them.
fn padded(code_bytes: usize) -> usize {
    code_bytes.next_multiple_of(align_of::<ByteTable>())
}

/// Whether the tensor has plain scales that `T` holds exactly.
fn fits<T: Float>(tensor: &Host4bit<'_>) -> bool {
    let HostScales::Plain(scales) = tensor.scales else { return false };
    scales.iter().all(|&scale| T::from_f32(scale).to_f32().to_bits() == scale.to_bits())
}

/// The absmax values of a part, with room for the rows that pad its last strip.
fn absmax_count(part: &Part<'_>, geometry: Geometry) -> usize {
    (part.rows.next_multiple_of(LANES) * geometry.scales_per_row()).div_ceil(NESTED_BLOCK)
}

/// Fills `lines` with `value(tensor, block)` for the block under each lane.
fn write_lines<T>(
    geometry: Geometry,
    parts: &[Part<'_>],
    lines: &mut [[T; LANES]],
    value: impl Fn(&Host4bit<'_>, usize) -> T,
) {
    let per_row = geometry.scales_per_row();
    let columns_per_line = GROUP / geometry.scales_per_group;
    let mut strips = lines.chunks_mut(per_row);
    for Part { tensor, rows } in parts {
        for (top, lines) in (0..*rows).step_by(LANES).zip(&mut strips) {
            for (lane, row) in (top..*rows).take(LANES).enumerate() {
                for (index, line) in lines.iter_mut().enumerate() {
                    let first_value = (row * per_row + index) * columns_per_line;
                    line[lane] = value(tensor, first_value >> tensor.block_size.shift());
                }
            }
        }
    }
}

fn write_plain<T: Float>(geometry: Geometry, parts: &[Part<'_>], bytes: &mut [u8]) {
    let lines = bytemuck::cast_slice_mut::<u8, T>(bytes).as_chunks_mut().0;
    write_lines(geometry, parts, lines, |tensor, block| T::from_f32(tensor.scales.get(block)));
}

fn write_nested(geometry: Geometry, parts: &[Part<'_>], bytes: &mut [u8]) {
    let per_strip = geometry.scales_per_row() * LANES;
    let (lines, rest) = bytes.split_at_mut(padded(geometry.strips * per_strip));
    let (own_map, rest) = rest.split_at_mut(size_of::<ByteTable>());
    let (strips, all_absmax) = rest.split_at_mut(geometry.strips * size_of::<NestedStrip>());
    write_lines(geometry, parts, lines.as_chunks_mut().0, |tensor, block| match tensor.scales {
        HostScales::Nested { codes, .. } => codes[block],
        HostScales::Plain(_) => unreachable!("the format was chosen for nested scales"),
    });

    let mut strips = bytemuck::cast_slice_mut::<u8, NestedStrip>(strips).iter_mut();
    let all_absmax: &mut [f32] = bytemuck::cast_slice_mut(all_absmax);
    let mut earlier_absmax = 0;
    for part in parts {
        let HostScales::Nested { absmax, map, offset, .. } = part.tensor.scales else { continue };
        own_map.copy_from_slice(bytemuck::bytes_of(&ByteTable::new(map)));
        all_absmax[earlier_absmax..][..absmax.len()].copy_from_slice(absmax);
        for (index, strip) in (0..part.rows.div_ceil(LANES)).zip(&mut strips) {
            let first_scale = index * per_strip;
            let first_absmax = (earlier_absmax + first_scale / NESTED_BLOCK) as u32;
            *strip =
                NestedStrip { first_absmax, phase: (first_scale % NESTED_BLOCK) as u32, offset };
        }
        earlier_absmax += absmax_count(part, geometry);
    }
}

impl<'a> ScaleLines<'a> {
    pub(super) fn parse(format: u32, geometry: Geometry, bytes: &'a [u8]) -> Option<Self> {
        let format = Format::ALL.into_iter().find(|&known| known as u32 == format)?;
        let lines_per_strip = geometry.scales_per_row();
        let line_bytes = format.line_bytes();
        let all_bytes = bytes;
        let bytes = all_bytes.get(..geometry.strips * lines_per_strip * line_bytes)?;
        let values = match format {
            Format::F32 => Values::Plain(Floats::F32(bytemuck::cast_slice(bytes))),
            Format::F16 => Values::Plain(Floats::F16(bytemuck::cast_slice(bytes))),
            Format::BF16 => Values::Plain(Floats::BF16(bytemuck::cast_slice(bytes))),
            Format::Nested => {
                let rest = all_bytes.get(padded(bytes.len())..)?;
                let (map, rest) = rest.split_at_checked(size_of::<ByteTable>())?;
                let (strips, absmax) =
                    rest.split_at_checked(geometry.strips * size_of::<NestedStrip>())?;
                Values::Nested(Nested {
                    codes: all_bytes,
                    map: bytemuck::try_from_bytes(map).ok()?,
                    strips: bytemuck::cast_slice(strips),
                    absmax: bytemuck::try_cast_slice(absmax).ok()?,
                    row_starts: std::array::from_fn(|row| (row * lines_per_strip) as i32),
                })
            }
        };
        Some(Self { lines_per_strip, bytes, line_bytes, values })
    }

    /// The lines of some `strips`, which it may decode into `spare`.
    #[inline(always)]
    pub fn decode<'b, S: Simd>(
        &'b self,
        s: S,
        strips: Range<usize>,
        spare: &'b mut Vec<f32>,
    ) -> &'b [f32] {
        let strip_len = self.lines_per_strip * LANES;
        let wanted = strips.start * strip_len..strips.end * strip_len;
        if let Values::Plain(Floats::F32(scales)) = self.values {
            return &scales[wanted];
        }
        // A line that straddles two cache lines would be slow to store.
        spare.resize(spare.len().max(wanted.len() + LANES), 0.0);
        let skipped = spare.as_ptr().align_offset(size_of::<Line>()).min(LANES);
        let decoded = &mut spare[skipped..][..wanted.len()];
        let lines = decoded.as_chunks_mut::<LANES>().0;
        s.enter(
            #[inline(always)]
            || {
                for (strip, lines) in strips.zip(lines.chunks_mut(self.lines_per_strip)) {
                    self.reader(s, strip).read(s, lines);
                }
            },
        );
        decoded
    }

    /// Reads the lines of one strip from left to right.
    #[inline(always)]
    pub fn reader<S: Simd>(&self, s: S, strip: usize) -> ScaleReader<'_> {
        let mut reader = ScaleReader {
            scales: self,
            line: strip * self.lines_per_strip,
            absmax: &[0.0; LONG_WINDOW],
            position: 0,
            offset: 0.0,
        };
        if let Values::Nested(nested) = &self.values {
            let NestedStrip { first_absmax, phase, offset } = nested.strips[strip];
            let absmax = &nested.absmax[first_absmax as usize..];
            reader.absmax = absmax.first_chunk().expect("the padding is a window long");
            reader.position = phase as i32;
            reader.offset = offset;
            // Later strips would otherwise wait for memory before their first product.
            s.prefetch(nested.strips.as_ptr().wrapping_add(strip + 8).cast());
            s.prefetch(absmax.as_ptr().wrapping_add(2 * LANES).cast());
        }
        reader
    }

    /// Where a line, which counts through all strips and may be out of range, is stored.
    #[inline(always)]
    pub fn address(&self, line: usize) -> *const u8 {
        self.bytes.as_ptr().wrapping_add(line * self.line_bytes)
    }
}

/// Gives the same values as [`HostScales::get`].
pub struct ScaleReader<'a> {
    scales: &'a ScaleLines<'a>,
    /// The next line, counted through all strips.
    line: usize,
    /// For nested scales: the strip's window, and the first row's next scale among those under it.
    absmax: &'a [f32; LONG_WINDOW],
    position: i32,
    offset: f32,
}

impl ScaleReader<'_> {
    /// Fills `lines` with the next ones.
    #[inline(always)]
    pub fn read<S: Simd>(&mut self, s: S, lines: &mut [Line]) {
        match &self.scales.values {
            Values::Plain(scales) => with_floats!(Floats, *scales, |scales| {
                for (line, stored) in lines.iter_mut().zip(&scales.as_chunks().0[self.line..]) {
                    s.store(line, Lane::load(s, stored));
                }
            }),
            Values::Nested(nested) if fits_window(self.scales.lines_per_strip, SHORT_WINDOW) => {
                self.read_nested(s, nested, &self.absmax.as_chunks::<SHORT_WINDOW>().0[0], lines);
            }
            Values::Nested(nested) => self.read_nested(s, nested, self.absmax, lines),
        }
        self.line += lines.len();
        self.position += lines.len() as i32;
    }

    #[inline(always)]
    fn read_nested<S: Simd, const WINDOW: usize>(
        &self,
        s: S,
        nested: &Nested<'_>,
        window: &[f32; WINDOW],
        lines: &mut [Line],
    ) {
        let offset = s.splat(self.offset);
        let mut positions = s.add_int(s.load_int(&nested.row_starts), s.splat_int(self.position));
        let codes = nested.codes[self.line * LANES..].as_chunks().0;
        for (lines, codes) in lines.chunks_mut(LOOKED_UP_LINES).zip(codes) {
            let values = s.lookup_bytes(nested.map, codes);
            // A loop of a fixed length is unrolled, which keeps the values in registers.
            for (index, &values) in values.iter().enumerate() {
                let Some(line) = lines.get_mut(index) else { break };
                let groups = s.shift_right(positions, NESTED_BLOCK.ilog2() as i32);
                let scales = s.add(s.mul(values, s.lookup(window, groups)), offset);
                s.store(line, s.min(s.splat(f32::MAX), scales));
                positions = s.add_int(positions, s.splat_int(1));
            }
        }
    }
}
