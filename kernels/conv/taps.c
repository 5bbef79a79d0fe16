// The micro-kernel of convolution: the outer product, with each row of b at an offset of its own.
#include "kernels/conv/conv.h"

enum { MOST_VECTORS = 8, UNROLLED = 4 };

FC_INLINE void add_tap(int height, int vectors, const real *const *rows, int64_t step, const real *b,
                       vreal sums[][MOST_VECTORS]) {
    if (height < 3) {
        UNROLL
        for (int v = 0; v < vectors; v++) {
            UNROLL
            for (int row = 0; row < height; row++)
                sums[row][v] = mul_add(splat(rows[row][step]), load(b + v * LANES), sums[row][v]);
        }
        return;
    }
    vreal across[MOST_VECTORS];
    UNROLL
    for (int v = 0; v < vectors; v++) across[v] = load(b + v * LANES);
    UNROLL
    for (int row = 0; row < height; row++) {
        vreal down = splat(rows[row][step]);
        UNROLL
        for (int v = 0; v < vectors; v++) sums[row][v] = add_product(sums[row][v], down, across[v]);
    }
}

FC_INLINE void multiply_tile(int height, int vectors, const tap_product *p, int64_t first, int64_t column) {
    const real *rows[TILE_ROWS], *b = p->b + column;
    const int64_t *offsets = p->offsets, depth = p->depth, c_row = p->c_row;
    vreal sums[TILE_ROWS][MOST_VECTORS];
    UNROLL
    for (int row = 0; row < height; row++) {
        rows[row] = p->a + (first + row) * p->a_row;
        UNROLL
        for (int v = 0; v < vectors; v++) sums[row][v] = splat(0);
    }
    int64_t step = 0;
    for (; height >= 4 && vectors == PANEL_VECTORS && step + UNROLLED <= depth; step += UNROLLED) {
        UNROLL
        for (int more = 0; more < UNROLLED; more++)
            add_tap(height, vectors, rows, step + more, b + offsets[step + more], sums);
    }
    for (; step < depth; step++) add_tap(height, vectors, rows, step, b + offsets[step], sums);

    real *c = p->c + first * c_row + column;
    const real *bias = p->bias;
    const bool adds = p->adds;
    UNROLL
    for (int row = 0; row < height; row++, c += c_row) {
        UNROLL
        for (int v = 0; v < vectors; v++) {
            if (adds)
                sums[row][v] += load(c + v * LANES);
            else if (bias)
                sums[row][v] += bias[first + row];
            store(c + v * LANES, sums[row][v]);
        }
    }
}

// A panel of b stays in the L1 cache while the strips pass over it.
FC_INLINE void multiply_strips(int height, const tap_product *p, int64_t begin, int64_t end) {
    const int wide = height < 3 ? MOST_VECTORS / height : PANEL_VECTORS;
    int64_t column = 0;
    for (; column + wide * LANES <= p->columns; column += wide * LANES)
        for (int64_t row = begin; row < end; row += height) multiply_tile(height, wide, p, row, column);
    for (; wide > 2 && column + 2 * LANES <= p->columns; column += 2 * LANES)
        for (int64_t row = begin; row < end; row += height) multiply_tile(height, 2, p, row, column);
    for (int64_t row = begin; column < p->columns && row < end; row += height) multiply_tile(height, 1, p, row, column);
}

#define DEFINE_STRIPS(height)                                                                                          \
    FC_NOINLINE void strips_of_##height(const tap_product *p, int64_t begin, int64_t end) {                            \
        multiply_strips(height, p, begin, end);                                                                        \
    }
DEFINE_STRIPS(1)
DEFINE_STRIPS(2)
DEFINE_STRIPS(4)
DEFINE_STRIPS(6)

void multiply_taps(const tap_product *p) {
    const int64_t even = p->rows / 2 * 2, sixes = even - (even == 2 ? 2 : even % 6 == 2 ? 8 : even % 6);
    if (sixes) strips_of_6(p, 0, sixes);
    if (sixes < even) (even == 2 ? strips_of_2 : strips_of_4)(p, sixes, even);
    if (even < p->rows) strips_of_1(p, even, p->rows);
}
