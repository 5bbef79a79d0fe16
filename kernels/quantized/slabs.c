#include "kernels/quantized/slabs.h"

enum { BLOCK_COLUMNS = 2048, STREAMED_BLOCK_COLUMNS = 512, FEWEST_SLAB_ROWS = PACKED_SLAB_ROWS * 2 / 5 };

// With no memory, it only measures.
static slab lay_out_slab(const coded_product *job, char *memory) {
    const int64_t rows = job->block_rows + job->extra_rows, k = job->k;
    slab s = {0};
    s.panel = place(memory, &s.bytes, INT8_PIECE * PANEL);
    s.sums = place(memory, &s.bytes, rows * SUMS_ROW * REAL_BYTES);
    s.words = place(memory, &s.bytes, rows * job->word_row * REAL_BYTES);
    s.floats = place(memory, &s.bytes, job->floats * REAL_BYTES);
    s.shifts = place(memory, &s.bytes, rows * 4), s.totals = place(memory, &s.bytes, rows * 4);
    s.scales = place(memory, &s.bytes, (k / RUN + 1) * rows * (int64_t)sizeof(row_scaling));
    s.spill_starts = place(memory, &s.bytes, ((k / INT8_PIECE + 1) * rows + 1) * 8);
    s.spills = place(memory, &s.bytes, job->kind == SMALL_U8_WORDS ? rows * job->word_row * (int64_t)sizeof(spill) : 0);
    s.earlier_runs = place(memory, &s.bytes, k > RUN ? rows * SUMS_ROW * REAL_BYTES : 0);
    return s;
}

static void compute_blocks(const void *context, int64_t begin, int64_t end, void *scratch) {
    const coded_product *job = context;
    slab s = lay_out_slab(job, scratch);
    for (int64_t item = begin; item < end; item++) {
        const int64_t down = item / job->column_blocks, across = item % job->column_blocks;
        const int64_t row = part_start(job->m, job->row_blocks, TILE_ROWS, down);
        const int64_t last = part_start(job->n, job->column_blocks, job->width, across + 1);
        s.rows = part_start(job->m, job->row_blocks, TILE_ROWS, down + 1) - row + job->extra_rows;
        if (item == begin || across == 0) job->stage(job, &s, row);
        for (int64_t column = part_start(job->n, job->column_blocks, job->width, across);
             column < last && !fc_interrupted(); column += FINISHED_COLUMNS)
            job->compute(job, &s, row, column, min_i64(FINISHED_COLUMNS, last - column));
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
    const double cycles =
        100 + (double)(cut.rows + 2) * (double)cut.columns * (double)(code_bytes * job.k + 16) / (4 * LANES);
    return fc_parallel(compute_blocks, &job, job.row_blocks * job.column_blocks, cycles,
                       lay_out_slab(&job, NULL).bytes);
}
