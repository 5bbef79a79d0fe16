#include "kernels/quantized/slabs.h"

#include "kernels/convert.h"
#include "native/math/activations.h"

enum { BLOCK_COLUMNS = 2048, STREAMED_BLOCK_COLUMNS = 512, FEWEST_SLAB_ROWS = PACKED_SLAB_ROWS * 2 / 5 };
enum { MOST_SHARED_BYTES = 8 << 20, LEAST_SHARED_CYCLES = 12000 };

// These two give the bytes that they take. With no memory, they only measure.
static int64_t place_coded_rows(const coded_product *job, slab *s, char *memory) {
    const int64_t rows = s->most_rows = job->block_rows + job->extra_rows, k = job->k;
    const int64_t spilling = job->kind == SMALL_U8_WORDS ? rows : 0;
    int64_t bytes = 0;
    s->words = place(memory, &bytes, rows * job->word_row * REAL_BYTES);
    s->shifts = place(memory, &bytes, rows * 4), s->totals = place(memory, &bytes, rows * 4);
    s->scales = place(memory, &bytes, (k / RUN + 1) * rows * (int64_t)sizeof(row_scaling));
    s->spill_lists = place(memory, &bytes, (k / INT8_PIECE + 1) * spilling * (int64_t)sizeof(spill_list));
    s->spills = place(memory, &bytes, spilling * job->word_row * (int64_t)sizeof(spill));
    return bytes;
}

static int64_t place_workspace(const coded_product *job, slab *s, char *memory) {
    const int64_t sums_bytes = (job->block_rows + job->extra_rows) * SUMS_ROW * REAL_BYTES;
    int64_t bytes = 0;
    s->panel = place(memory, &bytes, INT8_PIECE * PANEL);
    s->sums = place(memory, &bytes, sums_bytes);
    s->floats = place(memory, &bytes, job->floats * REAL_BYTES);
    s->earlier_runs = place(memory, &bytes, job->k > RUN ? sums_bytes : 0);
    s->ungated = place(memory, &bytes, job->gated ? sums_bytes : 0);
    return bytes;
}

static int64_t first_row(const coded_product *job, int64_t index) {
    return min_i64(part_start(job->m, job->row_blocks, TILE_ROWS, index), job->m);
}

static slab slab_at(const coded_product *job, int64_t index, char *scratch) {
    slab s = {first_row(job, index + 1) - first_row(job, index) + job->extra_rows, job->extra_rows};
    char *own = scratch + place_workspace(job, &s, scratch);
    place_coded_rows(job, &s, job->shared_slabs ? job->shared_slabs + index * place_coded_rows(job, &s, NULL) : own);
    return s;
}

// An item is one row of a slab.
static void stage_shared_rows(const void *context, int64_t begin, int64_t end, void *scratch) {
    const coded_product *job = context;
    const int64_t most = job->block_rows + job->extra_rows;
    for (int64_t index = begin / most; index * most < end; index++) {
        slab s = slab_at(job, index, scratch);
        const int64_t skipped = max_i64(begin - index * most, 0), last = min_i64(end - index * most, s.rows);
        if (skipped >= last) continue;
        s.extra_rows = max_i64(last - (s.rows - s.extra_rows), 0), s.rows = last - skipped;
        s.words += skipped * job->word_row, s.shifts += skipped, s.totals += skipped, s.scales += skipped;
        if (job->kind == SMALL_U8_WORDS) s.spills += skipped * job->word_row, s.spill_lists += skipped;
        job->stage(job, &s, first_row(job, index) + skipped);
    }
}

static void apply_gates(const block *work, real *out, int64_t out_row) {
    for (int64_t row = 0; row < work->rows; row++, out += out_row) {
        const real *both = (real *)work->out + row * work->out_row;
        claim_lines(out, 4 * out_row * REAL_BYTES, FINISHED_COLUMNS / 2 * REAL_BYTES);
        for (int64_t at = 0; at < work->columns; at += 2 * LANES)
            store(out + at / 2, with_plain_nan(silu(load(both + at)) * load(both + at + LANES)));
    }
}

static void compute_columns(const coded_product *job, const slab *s, int64_t row, int64_t column, int64_t columns) {
    const int64_t start = row * job->n + column;
    void *out = operand(job->frame, job->frame->count - 1);
    block work = {.a.dtype = job->dtype, .rows = s->rows - s->extra_rows, .columns = columns, .k = job->k};
    work.activation = job->activation, work.residual = job->residual ? job->residual + start : NULL;
    work.out = job->gated ? s->ungated : element_at(job->dtype, out, start);
    work.out_row = job->gated ? SUMS_ROW : job->n;
    job->compute(job, s, work, column);
    if (job->gated) apply_gates(&work, (real *)out + start / 2, job->n / 2);
}

static void compute_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const coded_product *job = context;
    for (int64_t item = begin; item < end; item++) {
        const int64_t down = item / job->column_blocks, across = item % job->column_blocks, row = first_row(job, down);
        const int64_t last = part_start(job->n, job->column_blocks, job->width, across + 1);
        const slab s = slab_at(job, down, scratch);
        if (!job->shared_slabs && (item == begin || across == 0)) job->stage(job, &s, row);
        for (int64_t column = part_start(job->n, job->column_blocks, job->width, across);
             column < last && !fc_interrupted(); column += FINISHED_COLUMNS)
            compute_columns(job, &s, row, column, min_i64(FINISHED_COLUMNS, last - column));
    }
}

fc_status multiply_slabs(coded_product job) {
    const int64_t code_bytes = is_block(job.kind) ? 2 : 1;
    job.width = job.packed ? streamed_columns(job.m + job.extra_rows) : PANEL;
    const int64_t most_rows = clamp_i64(SLAB_ITEMS / 2 / job.word_row, FEWEST_SLAB_ROWS, PACKED_SLAB_ROWS);
    const block_cut cut = cut_product(job.m, job.n, most_rows / TILE_ROWS * TILE_ROWS,
                                      job.m <= STREAMED_ROWS ? STREAMED_BLOCK_COLUMNS : BLOCK_COLUMNS, job.width,
                                      fc_get_num_threads(), job.packed ? row_weight_against(code_bytes) : 1);
    job.block_rows = cut.rows;
    job.row_blocks = ceil_div(job.m, cut.rows), job.column_blocks = ceil_div(job.n, cut.columns);
    const int64_t own_bytes = place_workspace(&job, &(slab){0}, NULL),
                  slab_bytes = place_coded_rows(&job, &(slab){0}, NULL);
    // Threads that would each code the same slab share that work, if it takes longer than their meeting afterwards.
    const double row_cycles = 50 + (job.floats ? 8.0 : 3.0) * (double)job.k / LANES;
    if (!cut.by_rows && fc_get_num_threads() > 1 && job.column_blocks > 1 &&
        (double)job.m * row_cycles > LEAST_SHARED_CYCLES && job.row_blocks * slab_bytes <= MOST_SHARED_BYTES) {
        if (!(job.shared_slabs = fc_scratch(SCRATCH_SHARED, job.row_blocks * slab_bytes))) return FC_NO_MEMORY;
        const fc_status status =
            fc_parallel(stage_shared_rows, &job, job.row_blocks * (cut.rows + job.extra_rows), row_cycles, own_bytes);
        if (status) return status;
    }
    const double cycles =
        100 + (double)(cut.rows + 2) * (double)cut.columns * (double)(code_bytes * job.k + 16) / (4 * LANES);
    return fc_parallel(compute_blocks, &job, job.row_blocks * job.column_blocks, cycles,
                       own_bytes + (job.shared_slabs ? 0 : slab_bytes));
}
