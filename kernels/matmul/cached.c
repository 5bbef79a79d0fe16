// The outer-product micro-kernel for short products whose operands are in the cache already, as attention's are.
// There the general one's prefetches and set-up would be a tenth of all instructions.
#include "kernels/matmul/micro.h"

enum { UNROLLED = 4 };

FC_INLINE void add_step(const real *const *rows, int64_t at, const real *b, vreal sums[][PANEL_VECTORS]) {
    vreal across[PANEL_VECTORS];
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) across[v] = load(b + v * LANES);
    UNROLL
    for (int row = 0; row < TILE_ROWS; row++) {
        vreal down = splat(rows[row][at]);
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) sums[row][v] = add_product(sums[row][v], down, across[v]);
    }
}

FC_INLINE void multiply_strips(bool transposed, const product *p, int64_t strips, int64_t panel) {
    const int64_t a_row = transposed ? 1 : p->a_row, a_step = transposed ? p->a_step : 1, c_row = p->c_row;
    const real *a = p->a, *first = (const real *)p->b + panel * p->b_panel, *end = first + p->depth * PANEL;
    const real *unrolled_end = end - p->depth % UNROLLED * PANEL;
    for (real *c = p->c + panel * PANEL; strips > 0; strips--, a += TILE_ROWS * a_row) {
        vreal sums[TILE_ROWS][PANEL_VECTORS] = {0};
        const real *rows[TILE_ROWS], *b = first;
        UNROLL
        for (int row = 0; row < TILE_ROWS; row++) rows[row] = a + row * a_row;
        int64_t at = 0;
        for (; b < unrolled_end; b += UNROLLED * PANEL, at += UNROLLED * a_step) {
            UNROLL
            for (int step = 0; step < UNROLLED; step++) add_step(rows, at + step * a_step, b + step * PANEL, sums);
        }
        for (; b < end; b += PANEL, at += a_step) add_step(rows, at, b, sums);
        if (p->mode == SUM_ADD) {
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) {
                vreal decay = p->decay ? load(p->decay + panel * PANEL + v * LANES) : splat(1);
                UNROLL
                for (int row = 0; row < TILE_ROWS; row++)
                    sums[row][v] = mul_add(load(c + row * c_row + v * LANES), decay, sums[row][v]);
            }
        }
        UNROLL
        for (int row = 0; row < TILE_ROWS; row++, c += c_row) {
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) store(c + v * LANES, sums[row][v]);
        }
    }
}

void multiply_cached(const product *p) {
    // A last strip of under four rows cannot keep the FMA units busy, so it takes the one before it along.
    int64_t strips = p->rows / TILE_ROWS, left = p->rows % TILE_ROWS;
    if (strips && left && left < 4) strips--;
    if (p->columns % PANEL) strips = 0;
    for (int64_t panel = 0; strips && panel < p->columns / PANEL; panel++) {
        if (p->a_step == 1)
            multiply_strips(false, p, strips, panel);
        else
            multiply_strips(true, p, strips, panel);
    }
    if (strips * TILE_ROWS == p->rows) return;
    product rest = *p;
    rest.a += strips * TILE_ROWS * p->a_row;
    rest.c += strips * TILE_ROWS * p->c_row;
    rest.rows -= strips * TILE_ROWS;
    multiply(&rest);
}
