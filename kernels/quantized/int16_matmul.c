// Products with int16 weights. Each block's sum is an exact integer, so the result has the same bits in any batch,
// packed or not.
#include "kernels/convert.h"
#include "kernels/matmul/int16.h"
#include "kernels/quantized/slabs.h"

enum { X, CODES, BIAS, RESIDUAL, OUT };

static void code_slab(const coded_product *job, const slab *s, int64_t first) {
    const fc_int16_matmul_params *p = job->frame->params;
    const matrix x = {operand(job->frame, X), p->dtype, false, p->k, 1};
    code_inputs(s->words, job->word_row, corner(x, first, 0), s->rows, p->k, p->block_size);
}

static void compute_columns(const coded_product *job, const slab *s, block work, int64_t column) {
    const fc_int16_matmul_params *p = job->frame->params;
    const int64_t row_bytes = int16_words(p->k, p->block_size) * REAL_BYTES;
    _Alignas(CACHE_LINE) real bias[FINISHED_COLUMNS];
    const int64_t columns = work.columns;
    if (operand(job->frame, BIAS))
        work.bias = widened(p->bias_dtype, element_at(p->bias_dtype, operand(job->frame, BIAS), column), columns, bias);
    const bool in_tiles = p->dtype == FC_F32 && columns % PANEL == 0 && p->k > 0;
    work.sums = in_tiles ? work.out : s->sums, work.sums_row = in_tiles ? work.out_row : SUMS_ROW;
    if (p->k == 0) memset(s->sums, 0, (size_t)s->rows * SUMS_ROW * REAL_BYTES);
    for (int64_t at = 0, width; at < columns; at += width) {
        if (p->k > 1 << 14 && fc_interrupted()) return;
        width = columns - at >= job->width ? job->width : min_i64(PANEL, columns - at);
        panel_product whole = {.a = s->words, .b = job->codes + (column + at) * row_bytes, .c = work.sums + at};
        whole.rows = s->rows, whole.columns = round_up(width, PANEL);
        whole.a_row = job->word_row, whole.b_panel = PANEL * row_bytes, whole.c_row = work.sums_row;
        if (in_tiles) {
            whole.bias = work.bias ? work.bias + at : NULL, whole.residual = work.residual ? work.residual + at : NULL;
            whole.rectifies = p->activation == FC_RELU;
        }
        multiply_blocks_of_int16(&whole, &(int16_product){p->k, p->block_size, p->packed && s->rows <= STREAMED_ROWS,
                                                          width, p->packed ? NULL : s->panel});
    }
    if (in_tiles) work.bias = NULL, leave_to_tiles(&work);
    finish_rows(&work, 0, s->rows);
}

fc_status FC_NAME(int16_matmul)(const fc_frame *frame) {
    const fc_int16_matmul_params *p = frame->params;
    return multiply_slabs((coded_product){frame, operand(frame, CODES), p->packed, p->m, p->n, p->k, .stage = code_slab,
                                          .compute = compute_columns, .dtype = p->dtype, .activation = p->activation,
                                          .gated = p->gated, .residual = operand(frame, RESIDUAL), .kind = int16_kind(),
                                          .word_row = padded_stride(int16_words(p->k, p->block_size))});
}
