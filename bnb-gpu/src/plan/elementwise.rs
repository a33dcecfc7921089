//! Quantizing and dequantizing.

use bnb_core::ops::{
    Dequantize, DequantizeBlockwise, Quantize4bit, QuantizeBlockwise, QuantizeInt8,
};
use bnb_core::{Result, View};

use super::{Planner, address, floats, tiles};
use crate::Kernel;
use crate::arguments::{
    BLOCKWISE, DequantizeArguments, QuantizeArguments, RUN, Source, THREADS, TILE_COLUMNS,
};

/// Arguments for `blocks` blocks of `input`, with a thread for each run of a block if there are enough.
pub fn in_blocks(
    input: View<'_>,
    blocks: usize,
    block_size: usize,
    codes: u64,
    scales: u64,
) -> QuantizeArguments {
    let (blocks, block_size) = (blocks as u64, block_size as u64);
    let team = (tiles(block_size, RUN).min(THREADS.into()) as u32).next_power_of_two();
    QuantizeArguments {
        tiles: tiles(blocks, THREADS / team),
        input: floats(input),
        len: input.len() as u64,
        blocks,
        block_size,
        team,
        outlier_limit: u32::MAX,
        codes,
        scales,
        ..QuantizeArguments::default()
    }
}

fn by_rows(op: &QuantizeInt8<'_>) -> QuantizeArguments {
    let (codes, scales) = (address(op.codes.as_view()), address(op.scales.as_view()));
    let outlier_limit = op.threshold.map_or(u32::MAX, |threshold| threshold.get().to_bits());
    QuantizeArguments { outlier_limit, ..in_blocks(op.input, op.rows, op.columns, codes, scales) }
}

fn by_columns(rows: QuantizeArguments) -> QuantizeArguments {
    QuantizeArguments { tiles: tiles(rows.block_size, TILE_COLUMNS), ..rows }
}

impl Planner<'_, '_> {
    pub fn quantize_4bit(&mut self, op: &Quantize4bit<'_>) -> Result<()> {
        let (codes, scales) = (address(op.packed.as_view()), address(op.absmax.as_view()));
        let blocks = in_blocks(op.input, op.absmax.len(), op.block_size.get(), codes, scales);
        self.launch(
            Kernel::Quantize4bit,
            QuantizeArguments { table: self.codebook(op.quant_type), ..blocks },
        )
    }

    pub fn quantize_blockwise(&mut self, op: &QuantizeBlockwise<'_>) -> Result<()> {
        let (codes, scales) = (address(op.codes.as_view()), address(op.absmax.as_view()));
        let blocks = in_blocks(op.input, op.absmax.len(), op.block_size, codes, scales);
        self.launch(
            Kernel::QuantizeBlockwise,
            QuantizeArguments { table: address(op.map), ..blocks },
        )
    }

    pub fn quantize_int8_rows(&mut self, op: &QuantizeInt8<'_>) -> Result<()> {
        let mut rows = by_rows(op);
        if let Some(list) = op.outlier_columns.as_ref().filter(|list| !list.is_empty()) {
            rows.marks = self.reserve(rows.block_size);
            self.launch(Kernel::MarkOutliers, by_columns(rows))?;
            self.launch(
                Kernel::ListOutliers,
                QuantizeArguments { tiles: 1, codes: address(list.as_view()), ..rows },
            )?;
        }
        self.launch(Kernel::QuantizeInt8Rows, rows)
    }

    pub fn quantize_int8_columns(&mut self, op: &QuantizeInt8<'_>) -> Result<()> {
        self.launch(Kernel::QuantizeInt8Columns, by_columns(by_rows(op)))
    }

    pub fn dequantize(&mut self, op: &Dequantize<'_>) -> Result<()> {
        self.decode(self.source(op.source)?, op.start, op.output.as_view())
    }

    pub fn dequantize_blockwise(&mut self, op: &DequantizeBlockwise<'_>) -> Result<()> {
        let source = Source {
            values: floats(op.codes),
            format: BLOCKWISE,
            scales: address(op.absmax),
            width: op.block_size as u64,
            map: address(op.map),
            ..Source::default()
        };
        self.decode(source, 0, op.output.as_view())
    }

    fn decode(&mut self, source: Source, start: usize, output: View<'_>) -> Result<()> {
        let (start, len, output) = (start as u64, output.len() as u64, floats(output));
        let tiles = tiles(len, THREADS * RUN);
        self.launch(Kernel::Dequantize, DequantizeArguments { tiles, source, start, len, output })
    }
}
