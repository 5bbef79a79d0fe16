// The driver of dense products: chooses a method, cuts the output into blocks, and shares them among the threads.
// A sum's order depends on b's layout, n and k alone, so a row has the same bits in any batch.
#include "kernels/convert.h"
#include "kernels/matmul/block.h"
#include "kernels/matmul/pairs.h"
#include "kernels/matmul/small.h"

enum {
    BLOCK_COLUMNS = 1024,
    LIGHT_BLOCK_ROWS = 1026, // for the methods that stage no slab
    FEW_ROWS_FOR_DOTS = 12,
    IN_PLACE_BYTES = 16384,
    MOST_PACKED_BYTES = 12 << 20, // which scratch memory keeps from call to call
    MOST_STAGING_SLABS = VECTOR_BYTES == 64 ? 4 : 2,
    // A deeper sum is cut into pieces, which threads share and which are then added in order.
    DEEP = 32768,
    DEEP_PIECES = 32,
    DEEP_BLOCK_ROWS = 120,
    DEEP_BLOCK_COLUMNS = 256,
};

typedef struct {
    products all;
    block_method *method;
    bool no_specials, in_bf16, by_rows;
    int64_t block_rows, block_columns, row_blocks, column_blocks, column_unit;
    int64_t sums_row, sums_items;
    // For a deep product: the block in hand, and its pieces' sums.
    block deep;
    int64_t piece_depth;
} plan;

// `bias` has room for a block's widened bias.
static block block_at(const plan *job, int64_t item, real *bias) {
    const fc_matmul_params *p = job->all.frame->params;
    // A thread's items are neighbours, and share their rows or their columns.
    const int64_t batch = item / (job->row_blocks * job->column_blocks),
                  within = item - batch * job->row_blocks * job->column_blocks;
    const int64_t down = job->by_rows ? within / job->column_blocks : within % job->row_blocks;
    const int64_t across = job->by_rows ? within % job->column_blocks : within / job->row_blocks;
    const int64_t row = part_start(job->all.m, job->row_blocks, TILE_ROWS, down);
    const int64_t column = part_start(p->n, job->column_blocks, job->column_unit, across);
    walk_cursor at;
    walk_seek(&job->all.batch, &at, batch);
    block work = {corner(job->all.a, row, 0),
                  corner(job->all.b, 0, column),
                  part_start(job->all.m, job->row_blocks, TILE_ROWS, down + 1) - row,
                  part_start(p->n, job->column_blocks, job->column_unit, across + 1) - column,
                  p->k,
                  .scale = (real)p->b_scale,
                  .activation = p->activation,
                  .out_row = p->n,
                  .no_specials = job->no_specials,
                  .in_bf16 = job->in_bf16};
    work.a.data = element_at(p->dtype, work.a.data, at.offset[A]);
    work.b.data = element_at(p->b_dtype, work.b.data, at.offset[B]);
    work.out = element_at(p->dtype, operand(job->all.frame, OUT), (batch * job->all.m + row) * p->n + column);
    if (operand(job->all.frame, RESIDUAL))
        work.residual = (real *)operand(job->all.frame, RESIDUAL) + row * p->n + column;
    if (operand(job->all.frame, BIAS))
        work.bias = widened(p->bias_dtype, element_at(p->bias_dtype, operand(job->all.frame, BIAS), column),
                            work.columns, bias);
    return work;
}

static void compute_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    const bool direct = job->all.a.dtype == REAL_DTYPE;
    real *bias = (real *)scratch + STAGING_ITEMS, *sums = bias + job->sums_row;
    // A product that is one block differs from the one before only in its addresses, which take no divisions.
    const bool whole = job->row_blocks == 1 && job->column_blocks == 1;
    const matrix a = job->all.a, b = job->all.b;
    walk_cursor at;
    walk_seek(&job->all.batch, &at, whole ? begin : 0);
    block work = block_at(job, begin, bias);
    for (int64_t item = begin; item < end; item++) {
        if (item > begin && whole) {
            walk_step(&job->all.batch, &at);
            work.a.data = element_at(a.dtype, a.data, at.offset[A]);
            work.b.data = element_at(b.dtype, b.data, at.offset[B]);
            work.out = element_at(a.dtype, work.out, work.rows * work.out_row);
        } else if (item > begin) {
            work = block_at(job, item, bias);
        }
        work.staging = scratch;
        work.sums = direct ? work.out : sums;
        work.sums_row = direct ? work.out_row : job->sums_row;
        job->method(&work);
    }
}

static void compute_pieces(const void *context, int64_t begin, int64_t end, void *scratch) {
    const plan *job = context;
    for (int64_t piece = begin; piece < end; piece++) {
        block work = job->deep;
        int64_t step = piece * job->piece_depth;
        work.a = corner(work.a, 0, step);
        work.b = corner(work.b, step, 0);
        work.k = min_i64(job->piece_depth, work.k - step);
        work.sums += piece * job->sums_items;
        work.staging = scratch;
        work.out = NULL, work.bias = NULL;
        job->method(&work);
    }
}

static fc_status compute_deep(plan *job, int64_t k, int64_t blocks, double block_cycles) {
    job->piece_depth = round_up(ceil_div(k, DEEP_PIECES), 8 * DEPTH_BLOCK);
    const int64_t pieces = ceil_div(k, job->piece_depth);
    real *bias = fc_scratch(SCRATCH_SHARED, (job->sums_row + pieces * job->sums_items) * REAL_BYTES);
    fc_status status = bias ? FC_OK : FC_NO_MEMORY;
    for (int64_t item = 0; !status && item < blocks; item++) {
        block *work = &job->deep;
        *work = block_at(job, item, bias);
        work->sums = bias + job->sums_row;
        work->sums_row = job->sums_row;
        if ((status =
                 fc_parallel(compute_pieces, job, pieces, block_cycles / (double)pieces, STAGING_ITEMS * REAL_BYTES)))
            break;
        for (int64_t piece = 1; piece < pieces; piece++)
            for (real *sums = work->sums; sums < work->sums + work->rows * work->sums_row; sums += work->sums_row)
                for (int64_t at = 0; at < work->columns; at++) sums[at] += sums[piece * job->sums_items + at];
        finish_rows(work, 0, work->rows);
    }
    return status;
}

// Batches that share b and whose rows are evenly spaced, as GQA's are, become more rows.
static void fold_batches(plan *job) {
    while (job->all.batch.rank > 0) {
        walk_axis last = job->all.batch.axes[job->all.batch.rank - 1];
        if (last.stride[B] != 0 || (job->all.m > 1 && last.stride[A] != job->all.m * job->all.a.row)) return;
        if (job->all.m == 1) job->all.a.row = last.stride[A];
        job->all.m *= walk_pop(&job->all.batch).size;
    }
}

static block_method *choose_method(const plan *job, int64_t n, int64_t k) {
    const matrix b = job->all.b;
    const bool few = job->all.m <= FEW_ROWS;
#if !FC_WIDE
    if (is_integer(b.dtype)) return compute_integers;
#endif
    if (k == 0) return compute_empty;
    if (b.packed) return compute_by_panels;
    if (n < LANES && k >= 8 * LANES) {
        return compute_narrow;
    } else if (b.column == 1) {
        if (n * k * dtype_size(b.dtype) <= IN_PLACE_BYTES && (few || b.dtype == REAL_DTYPE)) return compute_in_place;
        if (few) return n <= 4 * PANEL ? compute_in_place : compute_row_major;
    } else if (b.row == 1 && job->all.m <= FEW_ROWS_FOR_DOTS && k >= 2 * LANES) {
        return compute_dots;
    }
    return compute_by_panels;
}

// A b that each of many slabs would stage again is packed once.
static fc_status pack_if_reused(plan *job, int64_t n, int64_t k) {
    matrix *b = &job->all.b;
    const int64_t bytes = round_up(n, PANEL) * k * dtype_size(b->dtype);
    if (job->method != compute_by_panels || b->packed || k > DEEP || bytes > MOST_PACKED_BYTES) return FC_OK;
    if (job->all.batch.rank > 0 || job->all.m <= MOST_STAGING_SLABS * SLAB_ROWS) return FC_OK;
    void *panels = fc_scratch(SCRATCH_SHARED, bytes);
    const fc_status status = panels ? pack_matrix(panels, *b, k, n, &job->no_specials) : FC_NO_MEMORY;
    *b = packed_matrix(panels, b->dtype, k);
    return status;
}

static void cut_blocks(plan *job, int64_t n, bool deep, int64_t ways) {
    const int64_t m = job->block_rows = job->all.m;
    job->column_unit = PANEL, job->by_rows = false;
    if (job->method == compute_row_major) {
        job->block_columns = shared_part(n, m <= TILE_ROWS ? 16384 / REAL_BYTES : 32 * PANEL, PANEL, ways);
    } else if (job->method == compute_dots || (job->all.b.packed && m <= STREAMED_ROWS)) {
        job->column_unit = streamed_columns(m);
        job->block_columns = shared_part(n, 512, job->column_unit, ways > 1 ? 4 * ways : 1);
    } else {
        const bool light = job->method == compute_in_place || job->method == compute_narrow;
        const int64_t slab_rows = job->all.b.packed              ? PACKED_SLAB_ROWS
                                  : is_integer(job->all.b.dtype) ? INTEGER_SLAB_ROWS
                                                                 : SLAB_ROWS;
        const int64_t most_rows = deep ? DEEP_BLOCK_ROWS : light ? LIGHT_BLOCK_ROWS : slab_rows;
        const block_cut cut = cut_product(m, n, most_rows, deep ? DEEP_BLOCK_COLUMNS : BLOCK_COLUMNS, PANEL, ways,
                                          job->all.b.packed ? row_weight_against(dtype_size(job->all.b.dtype)) : 1);
        job->block_rows = cut.rows, job->block_columns = cut.columns, job->by_rows = cut.by_rows && job->all.b.packed;
    }
    job->row_blocks = ceil_div(job->all.m, job->block_rows);
    job->column_blocks = ceil_div(n, job->block_columns);
    job->sums_row = padded_stride(job->block_columns);
    job->sums_items = job->block_rows * job->sums_row;
}

fc_status FC_NAME(matmul)(const fc_frame *frame) {
    const fc_matmul_params *p = frame->params;
    plan job;
    job.all.frame = frame;
    job.all.m = p->m;
    job.no_specials = p->b_no_specials;
    job.in_bf16 = p->rounding && p->dtype == FC_F32 && p->a.column == 1 && p->b_packed && p->b_dtype == FC_BF16 &&
                  rounding_pays();
    job.all.a = (matrix){operand(frame, A), p->dtype, false, p->a.row, p->a.column};
    job.all.b = p->b_packed ? packed_matrix(operand(frame, B), p->b_dtype, p->k)
                            : (matrix){operand(frame, B), p->b_dtype, false, p->b.row, p->b.column};
    job.all.batch.rank = 0;
    for (int axis = 0; axis < p->rank; axis++)
        walk_append(&job.all.batch, (walk_axis){p->batch[axis], {p->a.batch[axis], p->b.batch[axis]}});
    fold_batches(&job);
    job.method = choose_method(&job, p->n, p->k);
    fc_status status;
    const bool may_take_lanes = job.method != compute_narrow && !is_integer(p->dtype) && !operand(frame, RESIDUAL);
    if (may_take_lanes && multiply_in_lanes(&job.all, &status)) return status;
    if ((status = pack_if_reused(&job, p->n, p->k))) return status;

    const bool deep = p->k > DEEP && !is_integer(p->dtype);
    const int64_t batches = walk_size(&job.all.batch);
    const double cycles_per_result = (double)(p->k + 4) / (2 * LANES);
    const bool small = (double)job.all.m * (double)p->n * cycles_per_result < 2000;
    cut_blocks(&job, p->n, p->k > DEEP, deep || small ? 1 : ceil_div(fc_get_num_threads(), batches));
    const int64_t blocks = batches * job.row_blocks * job.column_blocks;
    const double cycles = 100 + (double)(job.block_rows + 4) * (double)job.block_columns * cycles_per_result;
    if (deep) return compute_deep(&job, p->k, blocks, cycles);

    int64_t sums_items = p->dtype == REAL_DTYPE ? 0 : (job.sums_items + job.sums_row) * (p->k > INTEGER_DEPTH ? 3 : 1);
    return fc_parallel(compute_blocks, &job, blocks, cycles, (STAGING_ITEMS + job.sums_row + sums_items) * REAL_BYTES);
}
