// Transposes blocks of 1-, 2-, 4- or 8-byte elements in registers.
#pragma once
#include "native/dtypes.h"
#include "native/simd.h"

// Reads 16 bytes from each of VECTOR_BYTES / size rows, and gives one vector for each of those 16 / size
// columns. Assembling the vectors from 16-byte loads leaves only shuffles that stay within a block, which are
// the cheap ones.
FC_INLINE void load_columns(int size, const char *from, int64_t row_stride, vu8 columns[16]) {
    const int count = 16 / size;
    UNROLL
    for (int row = 0; row < count; row++) columns[row] = load_blocks(from + row * row_stride, count * row_stride);
    UNROLL
    for (int round = 0; round < __builtin_ctz(count); round++) {
        vu8 zipped[16];
        UNROLL
        for (int pair = 0; pair < count / 2; pair++) {
            zipped[2 * pair] = zip_low(size, columns[pair], columns[pair + count / 2]);
            zipped[2 * pair + 1] = zip_high(size, columns[pair], columns[pair + count / 2]);
        }
        UNROLL
        for (int column = 0; column < count; column++) columns[column] = zipped[column];
    }
}

// to[column][row] = from[row][column], with strides in bytes. Edges are covered by overlapping blocks.
FC_INLINE void transpose_items(int64_t size, char *to, int64_t to_stride, const char *from, int64_t from_stride,
                               int64_t rows, int64_t columns) {
    bool constant_size = __builtin_constant_p(size);
    if (!constant_size || rows < VECTOR_BYTES / size || columns < 16 / size) {
        for (int64_t column = 0; column < columns; column++)
            for (int64_t row = 0; row < rows; row++)
                copy_item(to + column * to_stride + row * size, from + row * from_stride + column * size, size);
        return;
    }
    const int64_t tall = VECTOR_BYTES / size, wide = 16 / size;
    for (int64_t next_row = 0; next_row < rows; next_row += tall) {
        int64_t row = min_i64(next_row, rows - tall);
        for (int64_t next_column = 0; next_column < columns; next_column += wide) {
            int64_t column = min_i64(next_column, columns - wide);
            vu8 vectors[16];
            load_columns((int)size, from + row * from_stride + column * size, from_stride, vectors);
            UNROLL
            for (int at = 0; at < wide; at++) store_vector(to + (column + at) * to_stride + row * size, vectors[at]);
        }
    }
}
