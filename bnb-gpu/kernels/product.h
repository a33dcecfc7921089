// What the matmul kernels share: where a tile lies, and what becomes of a finished sum.

struct Corner {
    u64 row;
    u64 column;
};

// Tiles that read the same weights are neighbours, so that they meet in the cache.
DEVICE Corner corner_of(const MatmulArguments& a, u64 tile, u32 rows, u32 columns) {
    u64 down = (a.rows + rows - 1) / rows, across = tile / down;
    return Corner{(tile - across * down) * rows, across * columns};
}

DEVICE float add_bias(const MatmulArguments& a, u64 column, float value) {
    return a.bias.address == 0 ? value : value + load_float(a.bias, column);
}

DEVICE void finish(const MatmulArguments& a, u64 row, u64 column, float sum) {
    if (a.input_scales != 0) sum *= load<float>(a.input_scales, row);
    store_float(a.output, row * a.columns + column, add_bias(a, column, sum));
}

// LLM.int8(): the exact sum, or that scaled and joined by the outlier columns in their order.
DEVICE void finish(const MatmulArguments& a, u64 row, u64 column, int sum) {
    if (a.input_scales == 0) return store(a.output.address, row * a.columns + column, sum);
    float scale = load<float>(a.weight.scales, column);
    float value = (float)sum * (1.0f / 16129.0f) * (load<float>(a.input_scales, row) * scale);
    value = add_bias(a, column, value);
    NO_UNROLL for (u64 slot = 0; slot < a.outlier_slots; slot++) {
        u32 i = load<u32>(a.outlier_columns, slot);
        if (i >= a.depth) break;
        float weight = decode_int8(load<u8>(a.weight.values.address, column * a.depth + i), scale);
        value += load_float(a.float_input, row * a.depth + i) * weight;
    }
    store_float(a.output, row * a.columns + column, value);
}

// The sums come as the input.
KERNEL void dequantize_product(MatmulArguments a) {
    FOR_EACH_TILE(tile, a.tiles) {
        u64 at = tile * THREADS + thread_index(), row = at / a.columns;
        if (row < a.rows) finish(a, row, at - row * a.columns, load<int>(a.input.address, at));
    }
}
