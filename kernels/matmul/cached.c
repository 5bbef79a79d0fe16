// The outer-product micro-kernel for short products whose operands are in the cache already, as attention's are.
// There the general one's prefetches and set-up would be a tenth of all instructions.
#include "kernels/matmul/int16.h"
#include "kernels/matmul/pairs.h"

enum { UNROLLED = 4 };

FC_INLINE void add_step(step_kind kind, int height, const real *const *rows, int64_t at, const real *b,
                        vreal sums[][PANEL_VECTORS]) {
    vreal across[PANEL_VECTORS];
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) across[v] = load(b + v * LANES);
    UNROLL
    for (int row = 0; row < height; row++) add_row_products(kind, PANEL_VECTORS, sums[row], rows[row] + at, across);
}

FC_INLINE void multiply_strips(step_kind kind, int height, bool transposed, const product *p, int64_t strips,
                               int64_t panel) {
    const int64_t a_row = transposed ? 1 : p->a_row, a_step = transposed ? p->a_step : 1, c_row = p->c_row;
    const int64_t b_step = transposed ? p->b_step : PANEL;
    const real *a = p->a, *first = (const real *)p->b + panel * p->b_panel, *end = first + p->depth * b_step;
    const real *unrolled_end = end - p->depth % UNROLLED * b_step;
    for (real *c = p->c + panel * PANEL; strips > 0; strips--, a += height * a_row) {
        if (p->queue) fetch_queued(p->queue);
        vreal sums[TILE_ROWS][PANEL_VECTORS] = {0};
        const real *rows[TILE_ROWS], *b = first;
        UNROLL
        for (int row = 0; row < height; row++) rows[row] = a + row * a_row;
        int64_t at = 0;
        for (; b < unrolled_end; b += UNROLLED * b_step, at += UNROLLED * a_step) {
            UNROLL
            for (int step = 0; step < UNROLLED; step++)
                add_step(kind, height, rows, at + step * a_step, b + step * b_step, sums);
        }
        for (; b < end; b += b_step, at += a_step) add_step(kind, height, rows, at, b, sums);
        UNROLL
        for (int row = 0; row < height; row++) {
            if (!is_block(kind)) break;
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++)
                sums[row][v] = block_sum(sums[row][v]) * (load(b + v * LANES) * (transposed ? 1 : rows[row][at]));
        }
        if (p->mode == SUM_ADD) {
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) {
                vreal decay = p->decay ? load(p->decay + panel * PANEL + v * LANES) : splat(1);
                UNROLL
                for (int row = 0; row < height; row++)
                    sums[row][v] = mul_add(load(c + row * c_row + v * LANES), decay, sums[row][v]);
            }
        }
        UNROLL
        for (int row = 0; row < height; row++, c += c_row) {
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) store(c + v * LANES, sums[row][v]);
        }
    }
}

// Takes that many strips off the top of the product.
FC_INLINE void take_strips(step_kind kind, int height, product *p, int64_t strips) {
    for (int64_t panel = 0; strips && panel < p->columns / PANEL; panel++) {
        if (p->a_step == 1 && p->b_step == PANEL && !(is_block(kind) && p->a_row == 1))
            multiply_strips(kind, height, false, p, strips, panel);
        else
            multiply_strips(kind, height, true, p, strips, panel);
    }
    p->a += strips * height * p->a_row;
    p->c += strips * height * p->c_row;
    p->rows -= strips * height;
}

// A last strip of under four rows cannot keep the FMA units busy, so it takes the one before it along.
FC_INLINE int64_t tall_strips(int64_t rows) {
    const int64_t left = rows % TILE_ROWS;
    return max_i64(rows / TILE_ROWS - (left && left < 4), 0);
}

FC_INLINE void multiply_words(step_kind kind, product p) {
    take_strips(kind, TILE_ROWS, &p, tall_strips(p.rows));
    take_strips(kind, 4, &p, p.rows / 4);
    take_strips(kind, 1, &p, p.rows);
}

FC_NOINLINE void multiply_any_words(const product *p) {
    if (HAS_BF16_DOT && p->words == FC_TO_BF16)
        multiply_words(BF16_WORDS, *p);
    else if (INT16_PAYS && int16_kind() == VNNI_BLOCK)
        multiply_words(VNNI_BLOCK, *p);
    else if (INT16_PAYS)
        multiply_words(I16_BLOCK, *p);
}

void multiply_cached(const product *given) {
    product p = *given;
    if (!FC_WIDE && p.words) {
        multiply_any_words(given);
        return;
    }
    if (p.columns % PANEL == 0) {
        take_strips(REAL_STEPS, TILE_ROWS, &p, tall_strips(p.rows));
        if (p.rows % 4 == 0) take_strips(REAL_STEPS, 4, &p, p.rows / 4);
    }
    if (p.rows) multiply(&p);
}
