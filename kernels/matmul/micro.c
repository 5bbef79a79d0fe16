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
    const char *fetch;
    int64_t fetch_step, fetch_panel; // bytes
} strip;

FC_INLINE void multiply_step(tile_shape shape, const real *const *rows, int64_t step, const char *b, int64_t b_panel,
                             int64_t lanes, vreal sums[][MOST_VECTORS]) {
    vreal across[MOST_VECTORS];
    UNROLL
    for (int v = 0; v < shape.vectors; v++)
        across[v] = load_some(shape.dtype, b + v / PANEL_VECTORS * b_panel, v % PANEL_VECTORS * LANES, lanes);
    UNROLL
    for (int row = 0; row < shape.rows; row++) {
        vreal down = splat(rows[row][step]);
        UNROLL
        for (int v = 0; v < shape.vectors; v++) sums[row][v] = add_product(sums[row][v], down, across[v]);
    }
}

FC_INLINE void multiply_tile(tile_shape shape, const product *p, strip s, int64_t column, int64_t last_lanes) {
    const int64_t size = dtype_size(shape.dtype), a_row = p->a_row, a_step = p->a_step;
    const int64_t b_step = p->b_step * size, b_panel = p->b_panel * size, c_row = p->c_row;
    const char *b = (const char *)p->b + column / PANEL * b_panel + column % PANEL * size;
    const char *fetch = s.fetch + column / PANEL * s.fetch_panel + column % PANEL * size;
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

    const real *rows[TILE_ROWS];
    UNROLL
    for (int row = 0; row < shape.rows; row++) rows[row] = a + row * a_row;
    int64_t left = p->depth;
    // Staged panels have constant strides, which leaves the loop almost nothing but loads and FMAs.
    if (shape.dtype == REAL_DTYPE && shape.rows >= 4 && shape.vectors == PANEL_VECTORS && a_step == 1 &&
        p->b_step == PANEL && !p->fetch) {
        // Each tile fetches two lines of each row of the next strip, which is all of them by the time it starts.
        const int64_t offset = column / PANEL * 2 * CACHE_LINE;
        for (int row = 0; offset < left * REAL_BYTES && row < TILE_ROWS; row++)
            fetch_lines(a, (shape.rows + row) * a_row * REAL_BYTES + offset, 2 * CACHE_LINE);
        for (const char *end = b + left / 8 * 8 * PANEL * size; b < end; b += 8 * PANEL * size) {
            UNROLL
            for (int step = 0; step < 8; step++) {
                fetch_lines(b, (STEPS_AHEAD + step) * PANEL * size, PANEL * size);
                multiply_step(shape, rows, step, b + step * PANEL * size, 0, LANES, sums);
            }
            UNROLL
            for (int row = 0; row < shape.rows; row++) {
                rows[row] += 8;
                __asm__("" : "+r"(rows[row])); // or gcc gives each offset a register of its own
            }
        }
        left %= 8;
    }
    for (int64_t step = 0; left > 0; left--, step += a_step, b += b_step, fetch += s.fetch_step) {
        UNROLL
        for (int v = 0; v < shape.vectors; v += PANEL_VECTORS)
            fetch_lines(fetch, v / PANEL_VECTORS * s.fetch_panel, min_i64(shape.vectors, PANEL_VECTORS) * LANES * size);
        multiply_step(shape, rows, step, b, b_panel, last_lanes, sums);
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
    // A last whole vector that overlaps those before it is faster than part of one, and stores the same bits again.
    const bool overlaps = p->mode == SUM_STORE && p->b_panel == PANEL && p->columns > LANES && p->columns % LANES;
    for (; PANEL_VECTORS > 2 && column + 2 * LANES <= p->columns; column += 2 * LANES)
        multiply_tile((tile_shape){dtype, rows, 2}, p, s, column, LANES);
    for (; column + (overlaps ? 1 : LANES) <= p->columns; column += LANES)
        multiply_tile((tile_shape){dtype, rows, 1}, p, s, min_i64(column, p->columns - LANES), LANES);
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
    const int64_t size = dtype_size(p->b_dtype), step_bytes = p->b_step * size;
    strip s = {p->a, p->c, (const char *)p->b + STEPS_AHEAD * step_bytes, step_bytes, p->b_panel * size};
    // The strips share the fetching, so that memory stays busy throughout.
    if (p->fetch)
        s = (strip){p->a, p->c, p->fetch, ceil_div(PANEL * size, ceil_div(p->rows, TILE_ROWS)), p->fetch_panel};
    for (int64_t left = p->rows, rows; left > 0; left -= rows) {
        // The last strips are evened out, since one of under four rows cannot keep the FMA units busy.
        rows = left > 3 * TILE_ROWS ? TILE_ROWS : even_part(left, TILE_ROWS, 1);
        strips[p->b_dtype][rows - 1](p, &s);
        s.a += rows * p->a_row;
        s.c += rows * p->c_row;
        s.fetch += p->fetch ? p->depth * s.fetch_step : 0;
    }
}
