//! The kernels' parameters and constants, declared once for Rust and for C++.
//!
//! An address of 0 means that the thing is absent.

use bytemuck::{Pod, Zeroable};

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:literal;)*) => {
        $($(#[$doc])* pub const $name: u32 = $value;)*
        pub(crate) const CONSTANTS: &str =
            concat!("enum : u32 {\n", $("    ", stringify!($name), " = ", $value, ",\n",)* "};\n");
    };
}

constants! {
    /// Threads in every block of every kernel.
    THREADS = 256;
    /// Threads that sum or scale together, whatever the wave size.
    TEAM = 32;
    /// Consecutive values that a thread takes at a time.
    RUN = 8;
    /// The side of a tiled product's tile.
    TILE = 64;
    /// The same on matrix units.
    MATRIX_TILE = 32;
    /// Columns in a tile of the kernels that work down columns.
    TILE_COLUMNS = 32;
    /// Rows of input that a streaming team takes.
    TEAM_ROWS = 8;
    NARROW_TEAM_COLUMNS = 2;
    WIDE_TEAM_COLUMNS = 4;

    F32 = 0;
    F16 = 1;
    BF16 = 2;

    FLOAT = 0;
    FOUR_BIT = 1;
    INT8 = 2;
    BLOCKWISE = 3;

    ADAM = 0;
    ADEMAMIX = 1;
    LION = 2;
    SGD = 3;
    NESTEROV = 4;
    NORMALIZED = 5;
}

/// `Pod` refuses padding, so both languages lay the fields out alike.
macro_rules! structs {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ident,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }
        )*
        pub const STRUCTS: &str = concat!($(
            "struct ", stringify!($name), " {\n",
            $("    ", stringify!($type), " ", stringify!($field), ";\n",)*
            "};\n",
        )*);
    };
}

structs! {
    struct Floats {
        address: u64,
        dtype: u32,
        unused: u32,
    }

    /// Values in any stored format.
    struct Source {
        /// Floats, or codes.
        values: Floats,
        format: u32,
        block_shift: u32,
        /// Floats, or nested codes if a 4-bit tensor has a map.
        scales: u64,
        /// How many 8-bit values share a scale; 0 in other formats.
        width: u64,
        table: u64,
        map: u64,
        nested_absmax: u64,
        nested_offset: u64,
    }

    struct DequantizeArguments {
        tiles: u64,
        source: Source,
        start: u64,
        len: u64,
        output: Floats,
    }

    struct QuantizeArguments {
        tiles: u64,
        input: Floats,
        len: u64,
        /// A matrix's blocks are its rows.
        blocks: u64,
        block_size: u64,
        /// Threads for each block: a power of two.
        team: u32,
        outlier_limit: u32,
        /// A 4-bit codebook, or an 8-bit map.
        table: u64,
        /// A byte for each column, which is 1 if it has an outlier.
        marks: u64,
        codes: u64,
        scales: u64,
    }

    /// The output is `[rows, columns]`, and each of its sums has `depth` terms.
    struct MatmulArguments {
        tiles: u64,
        rows: u64,
        columns: u64,
        depth: u64,
        input: Floats,
        input_scales: u64,
        weight: Source,
        bias: Floats,
        outlier_columns: u64,
        outlier_slots: u64,
        float_input: Floats,
        output: Floats,
    }

    /// A state tensor, which becomes `keep` times itself plus `add` times its new term.
    struct Moment {
        values: u64,
        absmax: u64,
        map: u64,
        keep: f32,
        add: f32,
        is_second: u32,
        unused: u32,
    }

    struct OptimizerArguments {
        tiles: u64,
        len: u64,
        blocks: u64,
        parameter: Floats,
        gradient: Floats,
        moment0: Moment,
        moment1: Moment,
        moment2: Moment,
        /// The leaves of the norms' trees for `optimizer_squares`; their roots for the step.
        squares: u64,
        update_norm: u64,
        moments: u32,
        blockwise: u32,
        rule: u32,
        rounds_at_random: u32,
        rounding_key: u32,
        gradient_scale: f32,
        coupled_decay: f32,
        shrink: f32,
        learning_rate: f32,
        max_update_norm: f32,
        /// The first moment's weight in the direction.
        gain: f32,
        /// That of AdEMAMix's slow moment, or of Lion's gradient.
        other_gain: f32,
        eps: f32,
        unused: u32,
    }

    struct SumArguments {
        tiles: u64,
        terms: u64,
        len: u64,
        sums: u64,
        nodes: u64,
    }
}
