// Brings blocks of an operand into the layouts that the micro-kernels read best.
#pragma once
#include "kernels/matmul/micro.h"

// Sums are taken over this many steps at a time and then added up. Every path of a product on packed or
// row-major weights keeps to it, which is what gives a row the same bits alone and in a batch.
enum { DEPTH_BLOCK = 256 };

// Element (i, j) is at i * row + j * column. Packed, column j is in the panel at j / PANEL * column.
typedef struct {
    const void *data;
    fc_dtype dtype;
    bool packed;
    int64_t row, column;
} matrix;

// The part of `x` that starts at (i, j). If it is packed, j must be a multiple of PANEL, and i of 2.
FC_INLINE matrix corner(matrix x, int64_t i, int64_t j) {
    x.data = element_at(x.dtype, x.data, i * x.row + (x.packed ? j / PANEL : j) * x.column);
    return x;
}

FC_INLINE matrix packed_matrix(const void *panels, fc_dtype dtype, int64_t depth) {
    return (matrix){panels, dtype, true, PANEL, PANEL * depth};
}

#define pack_matrix FC_NAME(pack_matrix)
#define pack_piece FC_NAME(pack_piece)
#define stage_panels FC_NAME(stage_panels)
#define widen_panel FC_NAME(widen_panel)
#define stage_rows FC_NAME(stage_rows)
#define gather_block FC_NAME(gather_block)

// Packs all of b on the pool's threads, and finds whether it is free of specials, as pairs.h means it.
fc_status pack_matrix(void *panels, matrix b, int64_t depth, int64_t columns, bool *no_specials);

// Up to DEPTH_BLOCK steps of one panel, on this thread.
void pack_piece(void *to, matrix b, int64_t depth, int64_t columns);

// Copies a block in its storage type, whatever its strides, into dense rows that lie `stride` apart.
void gather_block(char *to, int64_t stride, matrix x, int64_t rows, int64_t columns);

// A spare step keeps staged panels out of each other's cache sets.
FC_INLINE int64_t panel_stride(int64_t depth) { return (depth + 1) * PANEL; }

// Widens `depth` by `columns` of a b that is not packed into panels of [depth][PANEL], for depth up to DEPTH_BLOCK.
void stage_panels(real *panels, matrix b, int64_t depth, int64_t columns);

// The same for one packed panel. It is faster if b is known to be free of specials.
void widen_panel(real *panel, matrix b, int64_t depth, bool no_specials);

// Widens `rows` by `columns` of x into dense rows that lie `stride` apart.
void stage_rows(real *to, int64_t stride, matrix x, int64_t rows, int64_t columns);
