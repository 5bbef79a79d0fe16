// The outer-product micro-kernel: broadcast an element of a, multiply by vectors of b.
#include "kernels/matmul/micro.h"

enum { MOST_VECTORS = 8, STEPS_AHEAD = 8 };

typedef struct {
    fc_dtype dtype;
    int rows, vectors;
} tile_shape;

// A strip is up to TILE_ROWS rows of the product.
typedef struct {
    const real *a;
    real *c;
    int64_t fetch_offset, fetch_step; // bytes from a tile's b to its first prefetch, and between prefetches
} strip;

FC_INLINE void multiply_tile(tile_shape shape, const product *p, strip s, int64_t column, int64_t last_lanes) {
    const int64_t size = dtype_size(shape.dtype), a_row = p->a_row, a_step = p->a_step;
    const int64_t b_step = p->b_step * size, b_panel = p->b_panel * size, c_row = p->c_row;
    const int line_vectors = (int)min_i64(CACHE_LINE / (LANES * size), PANEL_VECTORS);
    const char *b = (const char *)p->b + column / PANEL * b_panel + column % PANEL * size, *fetch = b + s.fetch_offset;
    const real *a = s.a;
    real *c = s.c + column;

    vreal sums[TILE_ROWS][MOST_VECTORS];
    UNROLL
    for (int row = 0; row < shape.rows; row++) {
        UNROLL
        for (int v = 0; v < shape.vectors; v++) sums[row][v] = splat(0);
        __builtin_prefetch(c + row * c_row);
        __builtin_prefetch(c + row * c_row + shape.vectors * LANES - 1);
    }
    if (p->mode == SUM_RESUME) {
        UNROLL
        for (int row = 0; row < shape.rows; row++) {
            UNROLL
            for (int v = 0; v < shape.vectors; v++)
                sums[row][v] = load_some(REAL_DTYPE, c, row * c_row + v * LANES, last_lanes);
        }
    }

    for (int64_t left = p->depth; left > 0; left--, a += a_step, b += b_step, fetch += s.fetch_step) {
        vreal across[MOST_VECTORS];
        UNROLL
        for (int v = 0; v < shape.vectors; v++) {
            int64_t offset = v / PANEL_VECTORS * b_panel + v % PANEL_VECTORS * LANES * size;
            across[v] = load_some(shape.dtype, b + offset, 0, last_lanes);
            if (v % line_vectors == 0) __builtin_prefetch(fetch + offset);
        }
        UNROLL
        for (int row = 0; row < shape.rows; row++) {
            vreal down = splat(a[row * a_row]);
            UNROLL
            for (int v = 0; v < shape.vectors; v++) sums[row][v] = mul_add(down, across[v], sums[row][v]);
        }
    }

    if (p->mode == SUM_ADD) {
        UNROLL
        for (int v = 0; v < shape.vectors; v++) {
            vreal decay = p->decay ? load_some(REAL_DTYPE, p->decay, column + v * LANES, last_lanes) : splat(1);
            UNROLL
            for (int row = 0; row < shape.rows; row++)
                sums[row][v] =
                    mul_add(load_some(REAL_DTYPE, c, row * c_row + v * LANES, last_lanes), decay, sums[row][v]);
        }
    }
    UNROLL
    for (int row = 0; row < shape.rows; row++) {
        UNROLL
        for (int v = 0; v < shape.vectors; v++)
            store_some(REAL_DTYPE, c, row * c_row + v * LANES, last_lanes, sums[row][v]);
    }
}

FC_INLINE void multiply_strip(fc_dtype dtype, int rows, const product *p, strip s) {
    // With one or two rows, several panels at once give the sums that hide the FMA's latency.
    const int wide = rows <= 2 ? MOST_VECTORS / rows : PANEL_VECTORS;
    int64_t column = 0;
    for (; wide > PANEL_VECTORS && column + wide * LANES <= p->columns; column += wide * LANES)
        multiply_tile((tile_shape){dtype, rows, wide}, p, s, column, LANES);
    for (; column + PANEL <= p->columns; column += PANEL)
        multiply_tile((tile_shape){dtype, rows, PANEL_VECTORS}, p, s, column, LANES);
    for (; PANEL_VECTORS > 2 && column + 2 * LANES <= p->columns; column += 2 * LANES)
        multiply_tile((tile_shape){dtype, rows, 2}, p, s, column, LANES);
    for (; column + LANES <= p->columns; column += LANES)
        multiply_tile((tile_shape){dtype, rows, 1}, p, s, column, LANES);
    if (column < p->columns) multiply_tile((tile_shape){dtype, rows, 1}, p, s, column, (p->columns - column) % LANES);
}

// A function for each shape keeps the register allocator's job small.
#define DEFINE_STRIP(dtype, rows)                                                                                      \
    FC_NOINLINE void strip_##dtype##_##rows(const product *p, const strip *s) { multiply_strip(dtype, rows, p, *s); }
#define LIST_STRIP(dtype, rows) [dtype][rows - 1] = strip_##dtype##_##rows,
#define EACH_HEIGHT(X, dtype) X(dtype, 1) X(dtype, 2) X(dtype, 3) X(dtype, 4) X(dtype, 5) X(dtype, 6)
#if FC_WIDE
#define EACH_STRIP(X) EACH_HEIGHT(X, FC_F64)
#else
#define EACH_STRIP(X) EACH_HEIGHT(X, FC_F32) EACH_HEIGHT(X, FC_BF16) EACH_HEIGHT(X, FC_F16) EACH_HEIGHT(X, FC_F8E4M3)
#endif

EACH_STRIP(DEFINE_STRIP)
static void (*const strips[][TILE_ROWS])(const product *, const strip *) = {EACH_STRIP(LIST_STRIP)};

void multiply(const product *p) {
    const int64_t count = ceil_div(p->rows, TILE_ROWS), step_bytes = p->b_step * dtype_size(p->b_dtype);
    strip s = {p->a, p->c, STEPS_AHEAD * step_bytes, step_bytes};
    if (p->next_bytes) {
        // The strips share the fetching of the next block, so that memory stays busy throughout.
        s.fetch_offset = p->next_bytes;
        s.fetch_step = ceil_div(step_bytes, count);
    }
    for (int64_t left = p->rows, rows; left > 0; left -= rows) {
        // The last strips are evened out, since one of under four rows cannot keep the FMA units busy.
        rows = left > 3 * TILE_ROWS ? TILE_ROWS : even_part(left, TILE_ROWS, 1);
        strips[p->b_dtype][rows - 1](p, &s);
        s.a += rows * p->a_row;
        s.c += rows * p->c_row;
        s.fetch_offset += p->next_bytes ? p->depth * s.fetch_step : 0;
    }
}
