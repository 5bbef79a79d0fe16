// One register tile of a panel_product. tiles.c and streamed.c make a function of it for each shape that they need.
#pragma once
#include "kernels/matmul/tiles.h"

enum { MOST_VECTORS = STREAMED_VECTORS, LONE = -1 };

typedef struct {
    step_kind kind;
    int height, vectors;
    bool gathers, streams, by_matrices;
} tile_shape;

FC_INLINE void multiply_step(tile_shape shape, const real *const *rows, int64_t at, const char *b, int64_t b_panel,
                             int step, vreal sums[][MOST_VECTORS]) {
    // Side by side, there are too many vectors to hold them all first.
    const int by_vector = shape.vectors > PANEL_VECTORS ? shape.height : 0, by_row = shape.height - by_vector;
    vreal across[MOST_VECTORS];
    UNROLL
    for (int v = 0; v < shape.vectors; v++) {
        const char *panel = b + v / PANEL_VECTORS * b_panel;
        across[v] = step == LONE ? load_lone_step(shape.kind, panel, v % PANEL_VECTORS)
                                 : load_step(shape.kind, panel, step, v % PANEL_VECTORS);
        UNROLL
        for (int row = 0; row < by_vector; row++)
            sums[row][v] =
                add_step_product(shape.kind, sums[row][v], splat_step(shape.kind, rows[row] + at), across[v]);
    }
    UNROLL
    for (int row = 0; row < by_row; row++)
        add_row_products(shape.kind, shape.vectors, sums[row], rows[row] + at, across);
}

// Two steps of words, for an even height. Each pair of rows of sums holds 2 x 2 blocks, until they are untangled.
FC_INLINE void multiply_two_steps(tile_shape shape, const real *const *rows, int64_t at, const char *b, int step,
                                  vreal sums[][MOST_VECTORS]) {
#if HAS_BYTE_MATRICES && !FC_WIDE
    vi32 pairs[TILE_ROWS / 2];
    UNROLL
    for (int row = 0; row < shape.height; row += 2) pairs[row / 2] = load_two_rows(rows[row] + at, rows[row + 1] + at);
    UNROLL
    for (int v = 0; v < shape.vectors; v++) {
        const vu8 early = (vu8)load_step(shape.kind, b, step, v), late = (vu8)load_step(shape.kind, b, step + 1, v);
        const vu8 columns[2] = {zip_low(4, early, late), zip_high(4, early, late)};
        UNROLL
        for (int row = 0; row < shape.height; row++)
            sums[row][v] =
                multiply_byte_matrices(shape.kind == I8_WORDS, sums[row][v], pairs[row / 2], (vi32)columns[row % 2]);
        __asm__ volatile("" ::: "memory"); // or gcc does all the loads first, and spills them
    }
#endif
}

FC_INLINE void untangle(vreal *upper, vreal *lower) {
    const vu8 left = (vu8)*upper, right = (vu8)*lower;
    *upper = (vreal)zip_low(8, left, right), *lower = (vreal)zip_high(8, left, right);
}

// With 64-byte vectors, panels side by side are read faster on the hardware's prefetching alone.
FC_INLINE void fetch_round(tile_shape shape, const char *fetch, int64_t bytes, int64_t b_panel) {
    if (VECTOR_BYTES == 64) {
        for (int64_t line = 0; shape.vectors <= PANEL_VECTORS && line < bytes; line += CACHE_LINE)
            fetch_to_l2(fetch, line);
        return;
    }
    UNROLL
    for (int v = 0; v < shape.vectors; v += PANEL_VECTORS) {
        UNROLL
        for (int line = 0; line < bytes; line += CACHE_LINE) fetch_to_l2(fetch, v / PANEL_VECTORS * b_panel + line);
    }
}

#define EACH_SUM(statement)                                                                                            \
    UNROLL                                                                                                             \
    for (int row = 0; row < shape.height; row++) {                                                                     \
        if (row >= live) continue;                                                                                     \
        UNROLL                                                                                                         \
        for (int v = 0, at = 0; v < shape.vectors; v++, at += LANES) statement;                                        \
    }

FC_INLINE void add_spills(tile_shape shape, const panel_product *p, spill_list list, vreal *sums) {
    for (const spill *at = list.begin; at < list.end; at++) {
        UNROLL
        for (int v = 0; v < shape.vectors; v++) {
            const char *step = (const char *)p->b + v / PANEL_VECTORS * p->b_panel + at->step;
            sums[v] = add_step_product(shape.kind, sums[v], splat_step(shape.kind, &at->codes),
                                       load_step(shape.kind, step, 0, v % PANEL_VECTORS));
        }
    }
}

// `b` has come to the scales.
FC_INLINE void scale_block(tile_shape shape, const panel_product *p, const real *const *rows, const char *b,
                           int64_t live, const real *c, int64_t c_row, vreal sums[][MOST_VECTORS]) {
    const int64_t depth = p->depth, b_panel = p->b_panel;
#define SCALE (splat(rows[row][depth]) * load_step(REAL_STEPS, b + v / PANEL_VECTORS * b_panel, 0, v % PANEL_VECTORS))
    if (p->adds) {
        EACH_SUM(sums[row][v] = mul_add(block_sum(sums[row][v]), SCALE, load(c + row * c_row + at)));
    } else {
        EACH_SUM(sums[row][v] = block_sum(sums[row][v]) * SCALE);
    }
#undef SCALE
}

FC_INLINE void finish_tile(tile_shape shape, const panel_product *p, int64_t first, int64_t live, real *c,
                           int64_t c_row, vreal sums[][MOST_VECTORS]) {
    if (p->adds && !is_block(shape.kind))
        EACH_SUM(sums[row][v] = add_sums(shape.kind, load(c + row * c_row + at), sums[row][v]));
    const bool is_scaled = shape.kind >= I8_WORDS && p->row_scales;
    if (shape.kind < I16_WORDS || is_scaled) {
#if !FC_WIDE
        const row_scaling *rows = is_scaled ? p->row_scales + first : NULL;
        if (is_scaled)
            EACH_SUM(sums[row][v] =
                         scale_sum(sum_as_floats(sums[row][v], rows + row), rows + row, load(p->scales + at)));
#endif
        if (p->bias) EACH_SUM(sums[row][v] += load(p->bias + at));
        if (p->residual) EACH_SUM(sums[row][v] += load(p->residual + (first + row) * c_row + at));
        if (p->rectifies) EACH_SUM(sums[row][v] = greater_of(splat(0), sums[row][v]));
    }
    EACH_SUM(store(c + row * c_row + at, sums[row][v]));
}

// Rows [first, first + live), to whole vectors of c. A taller tile repeats the last row.
FC_INLINE void multiply_tile(tile_shape shape, const panel_product *p, int64_t first, int64_t live, real *c,
                             int64_t c_row, const char *fetch, int64_t fetch_step) {
    const int64_t bytes = step_bytes(shape.kind), b_panel = p->b_panel, *offsets = p->offsets;
    const int64_t fetched = VECTOR_BYTES == 64 ? (fetch_step ? p->fetch.bytes : 0)
                            : shape.streams    ? UNROLLED_STEPS * bytes
                                               : bytes;
    const real *rows[TILE_ROWS];
    vreal sums[TILE_ROWS][MOST_VECTORS];
    UNROLL
    for (int row = 0; row < shape.height; row++) {
        const int64_t index = first + min_i64(row, live - 1);
        rows[row] = p->a + (shape.gathers || (is_block(shape.kind) && p->starts) ? p->starts[index] : index * p->a_row);
        __asm__("" : "+r"(rows[row])); // or gcc gives each offset a register of its own
        UNROLL
        for (int v = 0; v < shape.vectors; v++) sums[row][v] = splat(0);
        if (shape.streams) continue;
        claim_lines(c, row * c_row * REAL_BYTES, shape.vectors * VECTOR_BYTES);
        claim_lines(c, row * c_row * REAL_BYTES + shape.vectors * VECTOR_BYTES - 1, 1);
        if (p->residual) fetch_lines(p->residual, index * c_row * REAL_BYTES, shape.vectors * VECTOR_BYTES);
    }

    const char *b = p->b;
    int64_t at = 0;
    for (const int64_t end = p->depth & -UNROLLED_STEPS; at < end;) {
        fetch_round(shape, fetch, fetched, b_panel);
        UNROLL
        for (int step = 0; step < UNROLLED_STEPS; step++) {
            if (!shape.by_matrices)
                multiply_step(shape, rows, shape.gathers ? offsets[at + step] : at + step, b, b_panel, step, sums);
            else if (step % 2 == 0)
                multiply_two_steps(shape, rows, at + step, b, step, sums);
        }
        at += UNROLLED_STEPS, b += UNROLLED_STEPS * bytes;
        fetch = (const char *)((uintptr_t)fetch + (uintptr_t)fetch_step);
        __asm__("" : "+r"(at));
    }
    UNROLL
    for (int block = 0; block < shape.by_matrices * shape.height / 2 * shape.vectors; block++) {
        const int row = block / shape.vectors * 2, v = block % shape.vectors;
        untangle(&sums[row][v], &sums[row + 1][v]);
    }
    if ((shape.kind == BF16_STEPS || shape.kind == F8_STEPS) && p->depth - at >= 2) {
        multiply_step(shape, rows, at, b, b_panel, 0, sums);
        multiply_step(shape, rows, at + 1, b, b_panel, 1, sums);
        at += 2, b += 2 * bytes;
    }
    for (; at < p->depth; at++, b += bytes)
        multiply_step(shape, rows, shape.gathers ? offsets[at] : at, b, b_panel, LONE, sums);

    UNROLL
    for (int row = 0; row < shape.height; row++)
        if (shape.kind == SMALL_U8_WORDS && row < live) add_spills(shape, p, p->spills[first + row], sums[row]);
    if (is_block(shape.kind)) scale_block(shape, p, rows, b, live, c, c_row, sums);
    finish_tile(shape, p, first, live, c, c_row, sums);
}

typedef void tile_function(const panel_product *p, int64_t first, int64_t live, real *c, int64_t c_row,
                           const char *fetch, int64_t fetch_step);

// A function for each shape keeps the register allocator's job small. A `snug` one is never taller than its rows.
#define DEFINE_TILE(name, snug, ...)                                                                                   \
    FC_NOINLINE void name(const panel_product *p, int64_t first, int64_t live, real *c, int64_t c_row,                 \
                          const char *fetch, int64_t fetch_step) {                                                     \
        const tile_shape shape = {__VA_ARGS__};                                                                        \
        multiply_tile(shape, p, first, snug ? shape.height : live, c, c_row, fetch, fetch_step);                       \
    }

#define DEFINE_MATRIX_TILES(name, kind, streams)                                                                       \
    DEFINE_TILE(name##_4, false, kind, 4, PANEL_VECTORS, false, streams, true)                                         \
    DEFINE_TILE(name##_6, false, kind, 6, PANEL_VECTORS, false, streams, true)                                         \
    static tile_function *const name[] = {name##_4, name##_4, name##_4, name##_4, name##_6, name##_6};

#define pass_strips FC_NAME(pass_strips)

// `by_height` has a function for each height from 1, all `width` columns wide.
void pass_strips(const panel_product *p, tile_function *const by_height[TILE_ROWS], int64_t width);
