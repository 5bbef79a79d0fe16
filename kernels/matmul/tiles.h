// The micro-kernel of large products and convolutions. Strips of a pass over one piece of b, which stays in the cache,
// and between them they prefetch the next.
#pragma once
#include "kernels/matmul/panels.h"
#include "kernels/matmul/steps.h"

enum {
    UNROLLED_STEPS = 4,
    STREAMED_ROWS = 3 * TILE_ROWS,
    STREAMED_VECTORS = 8, // the sums that hide an FMA's latency
};

// Each of the first `strips` strips starts `strip` bytes after the one before, and moves on by `step` bytes for each
// UNROLLED_STEPS. There it prefetches one step of a panel, or all UNROLLED_STEPS if the product is streamed. With
// 64-byte vectors there is time for a loop, which prefetches exactly `bytes`.
typedef struct {
    const char *from;
    int64_t step, strip, strips, bytes;
} fetching;

// What turns a row's sums of bytes into floats. A small scale goes first and a large one last, so that nothing
// overflows on the way.
typedef struct {
    uint32_t excess; // what the codes' offset adds to a sum
    float early, late;
} row_scaling;

// Some bytes that were left out of a word of a, as byte_sums.h tells.
typedef struct {
    uint32_t step; // the bytes before that word's step in a panel
    real codes;
} spill;

typedef struct {
    const spill *begin, *end;
} spill_list;

#if !FC_WIDE
FC_INLINE vreal sum_as_floats(vreal sums, const row_scaling *row) {
    return __builtin_convertvector((vi32)((vu32)sums - row->excess), vreal);
}

FC_INLINE vreal scale_sum(vreal sum, const row_scaling *row, vreal scales) {
    return sum * row->early * scales * row->late;
}
#endif

// c[i][j] = (c[i][j] if it `adds`) + (the sum over p of a[i * a_row + p] * b[p][j], in the order of p) + bias[j].
typedef struct {
    step_kind kind;
    const real *a;
    const void *b;
    real *c;
    const real *bias;
    int64_t rows, columns, depth, a_row, c_row; // `depth` counts words if the kind has them
    bool adds;
    fetching fetch;
    const int64_t *starts, *offsets; // if given, a's element is at starts[i] + offsets[p]; blocks take no offsets
    int64_t b_panel;                 // in bytes
    const spill_list *spills;        // one for each row, with SMALL_U8_WORDS
    // These finish the sums while they are in registers. They need whole panels.
    const row_scaling *row_scales; // with these, sums of bytes become floats before the bias
    const real *scales;
    const real *residual; // laid out as c is, and added after the bias
    bool rectifies;
} panel_product;

// A few rows stream several panels side by side.
enum { WIDE_ROWS = VECTOR_BYTES == 64 ? 3 : 2 };
#define WIDE_VECTORS(rows) (VECTOR_BYTES == 64 ? STREAMED_VECTORS : STREAMED_VECTORS / (rows))

FC_INLINE int64_t streamed_columns(int64_t rows) {
    return rows <= WIDE_ROWS ? max_i64(WIDE_VECTORS(rows) * LANES, PANEL) : PANEL;
}

#define multiply_panel FC_NAME(multiply_panel)
#define stream_panels FC_NAME(stream_panels)

// Up to PANEL columns, of REAL_STEPS or words.
void multiply_panel(const panel_product *p);

// The same bits for up to STREAMED_ROWS rows, whose b comes from memory. It takes the kinds of packed weights,
// no `offsets`, and either up to PANEL columns or streamed_columns(rows).
void stream_panels(const panel_product *p);

// Spreads the prefetching of `bytes` evenly over a product's strips.
FC_INLINE fetching fetch_evenly(const void *from, int64_t bytes, int64_t rows, int64_t depth) {
    const uint32_t strips = (uint32_t)(rows + TILE_ROWS - 1) / TILE_ROWS, rounds = (uint32_t)depth / UNROLLED_STEPS;
    const uint32_t strip = ((uint32_t)bytes + strips - 1) / strips;
    const uint32_t step = rounds ? (strip + rounds - 1) / rounds : 0;
    return (fetching){from, step, strip, strips, step};
}

// One strip prefetches a little way ahead of itself, and several share what lies a whole piece on.
FC_INLINE fetching fetch_streamed(const panel_product *p) {
    const int64_t bytes = p->depth * step_bytes(p->kind);
    const int64_t ahead = p->rows > TILE_ROWS ? DEPTH_BLOCK * step_bytes(p->kind)
                                              : PANEL * REAL_BYTES * (p->rows > 2 ? 32 : UNROLLED_STEPS);
    return fetch_evenly((const void *)((uintptr_t)p->b + (uintptr_t)ahead), bytes, p->rows, p->depth);
}
