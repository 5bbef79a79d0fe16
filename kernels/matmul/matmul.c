// The driver of dense products. The output is cut into blocks, and each block is summed over all of k by one
// thread, in the working type. Bias, activation and narrowing follow while its rows are still in the cache.
#include "kernels/convert.h"
#include "kernels/matmul/panels.h"
#include "native/math/activations.h"
#include "native/walk.h"

enum { A, B, BIAS, OUT };

// Measured on Zen 3. A staged block of b takes half of a 512 KiB L2, or of 1 MiB with AVX-512.
enum {
    STAGED_COLUMNS = (VECTOR_BYTES == 64 ? 2048 : 1024) / REAL_BYTES,
    BLOCK_ROWS = 768,
    STAGED_ROWS = 48,
    FEW_ROWS = 24,
    FEW_ROWS_FOR_DOTS = 12,
    FEW_ROWS_COLUMNS = 512,
    SLAB_ITEMS = 32768,                    // of a, kept in L2 while b streams past
    ROW_PADDING = CACHE_LINE / REAL_BYTES, // keeps staged rows out of each other's cache sets
};

typedef struct {
    matrix a, b;
    int64_t rows, columns, k;
    real *sums;
    int64_t sums_row;
    // The last pass.
    const real *bias;
    fc_activation activation;
    void *out;
    int64_t out_row;
    char *scratch;
} block;

typedef struct {
    const fc_frame *frame;
    void (*compute)(const block *);
    walk batch;
    int64_t m, block_rows, block_columns, row_blocks, column_blocks;
} plan;

FC_INLINE vreal activate(fc_activation activation, vreal x) {
    switch (activation) {
    case FC_RELU: return relu(x);
    case FC_SILU: return silu(x);
    case FC_GELU_TANH: return gelu_tanh(x);
    case FC_GELU_ERF: return gelu_erf(x);
    default: return x;
    }
}

static void finish_rows(const block *work, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row++) {
        real *sums = work->sums + row * work->sums_row;
        for (int64_t at = 0; (work->bias || work->activation) && at < work->columns; at += LANES) {
            int64_t count = min_i64(LANES, work->columns - at);
            vreal x = load_some(REAL_DTYPE, sums, at, count);
            if (work->bias) x += load_some(REAL_DTYPE, work->bias, at, count);
            store_some(REAL_DTYPE, sums, at, count, activate(work->activation, x));
        }
        if (work->a.dtype != REAL_DTYPE)
            narrow(work->a.dtype, element_at(work->a.dtype, work->out, row * work->out_row), sums, work->columns);
    }
}

// Points the product at its rows of a: in place if they are dense and of the working type, or else staged.
static void use_rows(product *p, matrix a, int64_t depth, real *staged) {
    bool in_place = a.dtype == REAL_DTYPE && a.column == 1;
    p->a = in_place ? a.data : staged;
    p->a_row = in_place ? a.row : round_up(depth, ROW_PADDING) + ROW_PADDING;
    p->a_step = 1;
    if (!in_place) stage_rows(staged, p->a_row, a, p->rows, depth);
}

// Many rows: a block of b is staged in L2, and a's rows pass over it.
static void compute_staged(const block *work) {
    char *cursor = work->scratch;
    real *panels = carve(&cursor, DEPTH_BLOCK * STAGED_COLUMNS * REAL_BYTES), *staged = (real *)cursor;
    product p = {
        .b = panels, .b_dtype = REAL_DTYPE, .columns = work->columns, .b_step = PANEL, .c_row = work->sums_row};
    for (int64_t step = 0; step < work->k; step += DEPTH_BLOCK) {
        p.depth = min_i64(DEPTH_BLOCK, work->k - step);
        p.b_panel = p.depth * PANEL;
        p.mode = step ? SUM_ADD : SUM_STORE;
        stage_panels(panels, corner(work->b, step, 0), p.depth, work->columns);
        for (int64_t row = 0; row < work->rows; row += p.rows) {
            int64_t left = work->rows - row, group = work->a.column == 1 ? 2 * TILE_ROWS : STAGED_ROWS - TILE_ROWS;
            p.rows = left <= group + TILE_ROWS ? left : group;
            p.c = work->sums + row * work->sums_row;
            use_rows(&p, corner(work->a, row, step), p.depth, staged);
            multiply(&p);
            if (step + p.depth == work->k) finish_rows(work, row, row + p.rows);
        }
    }
}

// Few rows are bound by memory: b is read once, in place and in order, against a slab of a.
static void compute_by_slabs(const block *work, void (*sweep)(const block *, product, int64_t)) {
    const int64_t slab = min_i64(SLAB_ITEMS / work->rows / DEPTH_BLOCK, 32) * DEPTH_BLOCK;
    product p = {.b_dtype = work->b.dtype, .rows = work->rows, .c_row = work->sums_row};
    for (int64_t step = 0; step < work->k; step += slab) {
        p.depth = min_i64(slab, work->k - step);
        use_rows(&p, corner(work->a, 0, step), p.depth, (real *)work->scratch);
        sweep(work, p, step);
    }
    finish_rows(work, 0, work->rows);
}

static void sweep_panels(const block *work, product slab, int64_t first_step) {
    const int64_t width = work->rows <= 2 ? max_i64(8 * LANES / work->rows, PANEL) : PANEL;
    product p = slab;
    p.b_step = PANEL;
    p.b_panel = work->b.column;
    p.next_bytes = work->rows > TILE_ROWS ? DEPTH_BLOCK * PANEL * dtype_size(p.b_dtype) : 1024;
    for (int64_t column = 0; column < work->columns; column += width) {
        p.columns = min_i64(width, work->columns - column);
        p.c = work->sums + column;
        for (int64_t step = 0; step < slab.depth; step += DEPTH_BLOCK) {
            p.a = slab.a + step;
            p.b = corner(work->b, first_step + step, column).data;
            p.depth = min_i64(DEPTH_BLOCK, slab.depth - step);
            p.mode = first_step + step ? SUM_ADD : SUM_STORE;
            multiply(&p);
        }
    }
}

static void sweep_dots(const block *work, product p, int64_t first_step) {
    p.b = corner(work->b, first_step, 0).data;
    p.b_step = work->b.column;
    p.c = work->sums;
    p.columns = work->columns;
    p.mode = first_step ? SUM_ADD : SUM_STORE;
    multiply_dots(&p);
}

static void compute_packed(const block *work) { compute_by_slabs(work, sweep_panels); }
static void compute_dots(const block *work) { compute_by_slabs(work, sweep_dots); }

static void compute_empty(const block *work) {
    for (int64_t row = 0; row < work->rows; row++)
        memset(work->sums + row * work->sums_row, 0, (size_t)work->columns * REAL_BYTES);
    finish_rows(work, 0, work->rows);
}

static int64_t sums_bytes(const plan *job) {
    const fc_matmul_params *p = job->frame->params;
    return p->dtype == REAL_DTYPE ? 0 : job->block_rows * (job->block_columns + ROW_PADDING) * REAL_BYTES;
}

static void compute_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const fc_frame *frame = job->frame;
    const fc_matmul_params *p = frame->params;
    char *cursor = scratch;
    real *bias = carve(&cursor, job->block_columns * REAL_BYTES), *sums = carve(&cursor, sums_bytes(job));
    for (int64_t item = begin; item < end; item++) {
        int64_t column = item % job->column_blocks * job->block_columns;
        int64_t row = item / job->column_blocks % job->row_blocks * job->block_rows;
        int64_t batch = item / job->column_blocks / job->row_blocks;
        walk_cursor at;
        walk_seek(&job->batch, &at, batch);
        matrix a = {element_at(p->dtype, operand(frame, A), at.offset[A]), p->dtype, false, p->a.row, p->a.column};
        matrix b = {element_at(p->b_dtype, operand(frame, B), at.offset[B]), p->b_dtype, p->b_packed,
                    p->b_packed ? PANEL : p->b.row, p->b_packed ? PANEL * p->k : p->b.column};
        block work = {corner(a, row, 0),
                      corner(b, 0, column),
                      min_i64(job->block_rows, job->m - row),
                      min_i64(job->block_columns, p->n - column),
                      p->k,
                      .activation = p->activation,
                      .out_row = p->n,
                      .scratch = cursor};
        work.out = element_at(p->dtype, operand(frame, OUT), (batch * job->m + row) * p->n + column);
        work.sums = p->dtype == REAL_DTYPE ? work.out : sums;
        work.sums_row = p->dtype == REAL_DTYPE ? p->n : job->block_columns + ROW_PADDING;
        if (operand(frame, BIAS))
            work.bias =
                widened(p->bias_dtype, element_at(p->bias_dtype, operand(frame, BIAS), column), work.columns, bias);
        job->compute(&work);
    }
}

// The size of parts of at most `limit` that divide `total` evenly among `ways` threads.
static int64_t shared_part(int64_t total, int64_t limit, int64_t unit, int64_t ways) {
    return round_up(ceil_div(total, round_up(ceil_div(total, limit), ways)), unit);
}

fc_status FC_NAME(matmul)(const fc_frame *frame) {
    const fc_matmul_params *p = frame->params;
    plan job;
    job.frame = frame;
    job.batch.rank = 0;
    for (int axis = 0; axis < p->rank; axis++)
        walk_append(&job.batch, (walk_axis){p->batch[axis], {p->a.batch[axis], p->b.batch[axis]}});
    job.m = p->m;

    int64_t batches = walk_size(&job.batch), ways = ceil_div(fc_get_num_threads(), batches);
    job.compute = p->k == 0                                                     ? compute_empty
                  : p->b_packed && job.m <= FEW_ROWS                            ? compute_packed
                  : !p->b_packed && p->b.row == 1 && job.m <= FEW_ROWS_FOR_DOTS ? compute_dots
                                                                                : compute_staged;
    if (job.compute == compute_staged || job.compute == compute_empty) {
        bool by_rows = job.m > 2 * p->n;
        job.block_rows = shared_part(job.m, BLOCK_ROWS, TILE_ROWS, by_rows ? ways : 1);
        job.block_columns = shared_part(p->n, STAGED_COLUMNS, PANEL, by_rows ? 1 : ways);
    } else {
        job.block_rows = job.m;
        job.block_columns = shared_part(p->n, FEW_ROWS_COLUMNS, job.m <= 2 ? 8 * LANES : PANEL, 4 * ways);
    }
    job.row_blocks = ceil_div(job.m, job.block_rows);
    job.column_blocks = ceil_div(p->n, job.block_columns);

    int64_t staging_items = DEPTH_BLOCK * STAGED_COLUMNS + STAGED_ROWS * (DEPTH_BLOCK + ROW_PADDING);
    int64_t scratch_bytes = (job.block_columns + staging_items) * REAL_BYTES + sums_bytes(&job) + 3 * CACHE_LINE;
    double cycles = 100 + (double)(job.block_rows + 4) * (double)job.block_columns * (double)(p->k + 4) / (2 * LANES);
    return fc_parallel(compute_blocks, &job, batches * job.row_blocks * job.column_blocks, cycles, scratch_bytes);
}
