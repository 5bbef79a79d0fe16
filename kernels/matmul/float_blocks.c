// The last pass of floating-point products, and the loop nests for small or skinny ones. block.h says which shapes each
// is for.
#include "kernels/activate.h"
#include "kernels/matmul/block.h"

enum {
    DOT_DEPTH = 2048,
    NARROW_DEPTH = 1024,
    NARROW_ROWS = 24,
    NARROW_AHEAD = 4096, // bytes
    LIGHT_ROW = 2048,    // multiplications
    LIGHT_ROWS = 48,
};

FC_INLINE void add_to_row(real *sums, int64_t count, real term) {
    int64_t at = 0;
    UNROLL_BY_4
    for (; at + LANES <= count; at += LANES) store(sums + at, load(sums + at) + term);
    for (; at < count; at++) sums[at] += term;
}

// It prefetches the row that lies `ahead` bytes on.
FC_INLINE void add_row(real *sums, const real *terms, int64_t count, int64_t ahead) {
    int64_t at = 0;
    UNROLL_BY_4
    for (; at + LANES <= count; at += LANES) {
        fetch_lines(terms + at, ahead, 1);
        store(sums + at, load(sums + at) + load(terms + at));
    }
    for (; at < count; at++) sums[at] += terms[at];
}

void finish_rows(const block *work, int64_t begin, int64_t end) {
    const real *bias = work->bias, scale = work->scale;
    const int64_t columns = work->columns;
    const fc_dtype dtype = work->a.dtype;
    const bool changes = scale || bias || work->row_bias || work->residual || work->activation;
    if (!work->out || (work->out == work->sums && !changes)) return;
    for (int64_t row = begin; row < end; row++) {
        real *sums = work->sums + row * work->sums_row;
        void *out = element_at(dtype, work->out, row * work->out_row);
        for (int64_t at = 0; (scale || bias) && at < columns; at += LANES) {
            int64_t count = min_i64(LANES, columns - at);
            vreal x = load_some(REAL_DTYPE, sums, at, count);
            if (scale) x *= scale;
            if (bias) x += load_some(REAL_DTYPE, bias, at, count);
            store_some(REAL_DTYPE, sums, at, count, x);
        }
        if (work->row_bias) add_to_row(sums, columns, work->row_bias[row]);
        if (work->residual)
            add_row(sums, work->residual + row * work->out_row, columns, 4 * work->out_row * REAL_BYTES);
        activate_into(work->activation, dtype, out, sums, columns);
    }
}

// Points the product at its rows of a: in place if they are dense and of the working type, or else staged.
static void use_rows(product *p, matrix a, real *staged) {
    bool in_place = a.dtype == REAL_DTYPE && a.column == 1;
    p->a = in_place ? a.data : staged;
    p->a_row = in_place ? a.row : round_up(p->depth, ROW_PADDING) + ROW_PADDING;
    p->a_step = 1;
    if (!in_place) stage_rows(staged, p->a_row, a, p->rows, p->depth);
}

// The rows to take in one go from the `left` that remain. Light rows go in taller groups, over which the calls' cost
// spreads, and so does a transposed a.
static int64_t row_group(const block *work, int64_t depth, int64_t left) {
    const int64_t group = work->a.column != 1 || depth * work->columns <= LIGHT_ROW ? LIGHT_ROWS : 2 * TILE_ROWS;
    return left <= group + TILE_ROWS ? left : group;
}

void compute_in_place(const block *work) {
    product p = {.b_dtype = work->b.dtype, .b_step = work->b.row, .b_panel = PANEL};
    p.columns = work->columns, p.c_row = work->sums_row;
    for (int64_t step = 0; step < work->k; step += DEPTH_BLOCK) {
        p.b = corner(work->b, step, 0).data;
        p.depth = min_i64(DEPTH_BLOCK, work->k - step);
        p.mode = step ? SUM_ADD : SUM_STORE;
        for (int64_t row = 0; row < work->rows; row += p.rows) {
            p.rows = row_group(work, p.depth, work->rows - row);
            p.c = work->sums + row * work->sums_row;
            use_rows(&p, corner(work->a, row, step), work->staging);
            multiply(&p);
            if (step + p.depth == work->k) finish_rows(work, row, row + p.rows);
        }
    }
}

void compute_empty(const block *work) {
    for (int64_t row = 0; row < work->rows; row++)
        memset(work->sums + row * work->sums_row, 0, (size_t)work->columns * REAL_BYTES);
    finish_rows(work, 0, work->rows);
}

// Few rows are bound by memory: b is read once, in place and in order, against one slab of a at a time.
static void compute_by_slabs(const block *work, int64_t slab, void (*sweep)(const block *, product, int64_t)) {
    product p = {.b_dtype = work->b.dtype,
                 .rows = work->rows,
                 .columns = work->columns,
                 .c = work->sums,
                 .c_row = work->sums_row};
    for (int64_t step = 0; step < work->k; step += slab) {
        p.depth = min_i64(slab, work->k - step);
        p.mode = step ? SUM_ADD : SUM_STORE;
        use_rows(&p, corner(work->a, 0, step), work->staging);
        sweep(work, p, step);
    }
    finish_rows(work, 0, work->rows);
}

// Takes a few rows of b at a time, along their length. The slab's sums wait in scratch from one band to the next.
static void sweep_bands(const block *work, product slab, int64_t first_step) {
    const int64_t size = dtype_size(slab.b_dtype), band = work->rows <= TILE_ROWS ? 8 : 32;
    product p = slab;
    // Several strips would read a band in place several times, and its rows may share their cache sets.
    const bool stages = work->rows > TILE_ROWS;
    p.c = work->staging + FEW_ROWS * (DEPTH_BLOCK + ROW_PADDING);
    p.c_row = round_up(work->columns, ROW_PADDING) + ROW_PADDING;
    real *panels = p.c + work->rows * p.c_row;
    for (int64_t step = 0; step < slab.depth; step += band) {
        matrix b = corner(work->b, first_step + step, 0);
        p.a = slab.a + step;
        p.depth = min_i64(band, slab.depth - step);
        p.mode = step ? SUM_RESUME : SUM_STORE;
        p.b = stages ? panels : b.data;
        p.b_dtype = stages ? REAL_DTYPE : b.dtype;
        p.b_step = stages ? PANEL : b.row;
        p.b_panel = stages ? panel_stride(p.depth) : PANEL;
        if (stages) {
            stage_panels(panels, b, p.depth, p.columns);
            // Panel j fetches row j of the next band.
            p.fetch = corner(b, band, 0).data;
            p.fetch_panel = b.row * size;
        }
        multiply(&p);
    }
    for (int64_t row = 0; row < work->rows; row++) {
        real *restrict sums = work->sums + row * work->sums_row, *restrict added = p.c + row * p.c_row;
        if (first_step)
            for (int64_t at = 0; at < work->columns; at++) sums[at] += added[at];
        else
            memcpy(sums, added, (size_t)work->columns * REAL_BYTES);
    }
}

void compute_row_major(const block *work) { compute_by_slabs(work, DEPTH_BLOCK, sweep_bands); }

static void sweep_dots(const block *work, product p, int64_t first_step) {
    p.b = corner(work->b, first_step, 0).data;
    p.b_step = work->b.column;
    multiply_dots(&p);
}

void compute_dots(const block *work) { compute_by_slabs(work, DOT_DEPTH, sweep_dots); }

// A few dense dot products, in multiply_dots' order. Its tile would repeat each of them, and cost more to set up.
FC_INLINE void compute_lone_dots(fc_dtype dtype, const block *work) {
    const int64_t k = work->k;
    for (int64_t row = 0; row < work->rows; row++) {
        const void *a = element_at(dtype, work->a.data, row * work->a.row), *b = work->b.data;
        vreal sums = splat(0);
        int64_t at = 0;
        for (; at + LANES <= k; at += LANES)
            sums = mul_add(load_some(dtype, b, at, LANES), load_some(dtype, a, at, LANES), sums);
        if (at < k) sums = mul_add(load_some(dtype, b, at, k % LANES), load_some(dtype, a, at, k % LANES), sums);
        work->sums[row * work->sums_row] = sum_lanes(sums);
    }
    finish_rows(work, 0, work->rows);
}

// The operands change places: b's few columns are staged as rows, and a's rows stream past them.
void compute_narrow(const block *work) {
    if (work->columns == 1 && work->rows <= 4 && work->k <= NARROW_DEPTH && work->a.column == 1 && work->b.row == 1 &&
        work->a.dtype == work->b.dtype) {
        WITH_DTYPE(work->a.dtype, compute_lone_dots, work);
        return;
    }
    real transposed[LANES * NARROW_ROWS], *staged = work->staging + LANES * (NARROW_DEPTH + ROW_PADDING);
    product p = {.rows = work->columns, .c = transposed, .c_row = NARROW_ROWS, .mode = SUM_STORE};
    for (int64_t step = 0; step < work->k; step += NARROW_DEPTH) {
        p.depth = min_i64(NARROW_DEPTH, work->k - step);
        use_rows(&p, (matrix){corner(work->b, step, 0).data, work->b.dtype, false, work->b.column, work->b.row},
                 work->staging);
        // One dense column is its own transpose.
        const bool in_place = work->sums_row == 1;
        for (int64_t row = 0; row < work->rows; row += p.columns) {
            matrix a = corner(work->a, row, step);
            p.columns = in_place && a.column == 1 ? work->rows : min_i64(NARROW_ROWS, work->rows - row);
            // Several short rows at once are not streams that the hardware's prefetcher follows.
            const bool fetches = a.column == 1 && a.row == p.depth && 4 * a.row * dtype_size(a.dtype) <= NARROW_AHEAD;
            p.fetch = fetches && work->rows >= NARROW_ROWS ? (const char *)a.data + NARROW_AHEAD : NULL;
            if (in_place) p.c = work->sums + row, p.mode = step ? SUM_ADD : SUM_STORE;
            if (a.column != 1) {
                stage_rows(staged, p.depth, a, p.columns, p.depth);
                a = (matrix){staged, REAL_DTYPE, false, p.depth, 1};
            }
            p.b = a.data;
            p.b_dtype = a.dtype;
            p.b_step = a.row;
            multiply_dots(&p);
            for (int64_t at = 0; !in_place && at < p.columns; at++) {
                real *sums = work->sums + (row + at) * work->sums_row;
                for (int64_t column = 0; column < work->columns; column++)
                    sums[column] = (step ? sums[column] : -0.0f) + transposed[column * NARROW_ROWS + at];
            }
        }
    }
    finish_rows(work, 0, work->rows);
}
