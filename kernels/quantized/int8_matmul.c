// Products with int8 weights. Each row of x is quantised with one scale, and the sums are exact integers, so the result
// has the same bits in any batch, packed or not.
#include "kernels/convert.h"
#include "kernels/quantized/byte_sums.h"
#include "kernels/rows/hadamard.h"

enum { X, CODES, SCALES, BALANCE, BIAS, RESIDUAL, OUT };
// It pads the codes with zeros to a whole vector. A NaN scale makes the whole output row NaN.
FC_INLINE real quantize_row(fc_dtype dtype, int8_t *codes, const void *x, int64_t k, const void *next) {
    vreal largest[4] = {{0}}, poison[4] = {{0}}, last[4] = {{0}};
    const int64_t whole = k & -VECTOR_BYTES;
    for (int64_t at = whole; at < k; at += LANES)
        last[(at - whole) / LANES] = load_some(dtype, x, at, min_i64(LANES, k - at));
    UNROLL
    for (int v = 0; v < 4; v++) largest[v] = absolute(last[v]), poison[v] = last[v] * 0;
    for (int64_t at = 0; at < whole; at += VECTOR_BYTES) {
        UNROLL
        for (int v = 0; v < 4; v++) {
            const vreal value = load_some(dtype, x, at + v * LANES, LANES);
            largest[v] = greater_of(absolute(value), largest[v]);
            poison[v] = mul_add(value, splat(0), poison[v]);
        }
    }
    real scale = max_lanes(greater_of(greater_of(largest[0], largest[1]), greater_of(largest[2], largest[3]))) / 127;
    scale += sum_lanes((poison[0] + poison[1]) + (poison[2] + poison[3]));
    const real inverse = 1 / scale;
    if (!isfinite(inverse)) {
        memset(codes, 0, (size_t)round_up(k, VECTOR_BYTES));
        return isinf(inverse) ? 0 : NAN;
    }
    for (int64_t at = 0; at < whole; at += VECTOR_BYTES) {
        vreal values[4];
        fetch_lines(next, at * dtype_size(dtype), VECTOR_BYTES * dtype_size(dtype));
        UNROLL
        for (int v = 0; v < 4; v++) values[v] = load_some(dtype, x, at + v * LANES, LANES) * inverse;
        store_nearest_bytes(codes + at, values);
    }
    for (int v = 0; v < 4; v++) last[v] *= inverse;
    if (whole < k) store_nearest_bytes(codes + whole, last);
    return scale;
}

static real quantize_input(const fc_frame *frame, const slab *s, int64_t row, int8_t *codes) {
    const fc_int8_matmul_params *p = frame->params;
    const void *x = element_at(p->dtype, operand(frame, X), row * p->k), *next = element_at(p->dtype, x, p->k);
    if (!operand(frame, BALANCE)) return WITH_DTYPE(p->dtype, quantize_row, codes, x, p->k, next);
    rotate_runs(p->block_size, widened(p->dtype, x, p->k, s->floats), operand(frame, BALANCE), s->floats, p->k);
    return quantize_row(FC_F32, codes, s->floats, p->k, next);
}

static void quantize_slab(const coded_product *job, const slab *s, int64_t first) {
    for (int64_t row = 0; row < s->rows; row++) {
        const real scale = quantize_input(job->frame, s, first + row, (int8_t *)(s->words + row * job->word_row));
        for (int64_t run = 0; run <= job->k / RUN; run++)
            s->scales[run * s->most_rows + row] = (row_scaling){0, scale < 1 ? scale : 1, scale < 1 ? 1 : scale};
    }
    scan_slab(job, s);
}

// Turns a run's integers into floats, in the block's sums. The last run gets the scales and the bias.
FC_NOINLINE void settle_run(const slab *s, const block *work, int64_t run, const real *scales, const real *bias) {
    const bool is_only = work->k <= RUN, is_last = (run + 1) * RUN >= work->k;
    const int64_t columns = work->columns;
    for (int64_t row = 0; row < work->rows; row++) {
        const real *dots = s->sums + row * SUMS_ROW;
        const row_scaling scaling = s->scales[run * s->most_rows + row];
        real *to = work->sums + row * work->sums_row;
        fetch_lines(to, 4 * work->sums_row * REAL_BYTES, FINISHED_COLUMNS * REAL_BYTES + 1);
        UNROLL_BY_4
        for (int64_t at = 0; at < columns; at += LANES) {
            vreal sum = sum_as_floats(load(dots + at), &scaling);
            if (FC_UNLIKELY(!is_only)) {
                real *earlier = s->earlier_runs + row * SUMS_ROW + at;
                store(earlier, sum += run ? load(earlier) : splat(0));
                if (!is_last) continue;
            }
            store(to + at, scale_sum(sum, &scaling, load(scales + at)) + load(bias + at));
        }
    }
}

static void compute_columns(const coded_product *job, const slab *s, block work, int64_t column) {
    const fc_int8_matmul_params *p = job->frame->params;
    _Alignas(CACHE_LINE) real scales[FINISHED_COLUMNS] = {0}, bias[FINISHED_COLUMNS];
    const int64_t columns = work.columns;
    const bool direct = p->dtype == FC_F32 && columns % LANES == 0;
    work.sums = direct ? work.out : s->sums, work.sums_row = direct ? work.out_row : SUMS_ROW;
    memcpy(scales, (real *)operand(job->frame, SCALES) + column, (size_t)columns * REAL_BYTES);
    for (int at = 0; at < FINISHED_COLUMNS; at += LANES) store(bias + at, splat(-0.0f));
    if (operand(job->frame, BIAS))
        widen(p->bias_dtype, bias, element_at(p->bias_dtype, operand(job->frame, BIAS), column), columns);
    if (p->k == 0) memset(s->sums, 0, (size_t)s->rows * SUMS_ROW * REAL_BYTES);
    const bool in_tiles = direct && columns % PANEL == 0 && p->k > 0 && p->k <= RUN;
    for (int64_t first = 0; first == 0 || first < p->k; first += RUN) {
        for (int64_t at = 0, width; at < columns; at += width) {
            if (p->k > RUN / 8 && fc_interrupted()) return;
            width = columns - at >= job->width ? job->width : min_i64(PANEL, columns - at);
            panel_product ending = {.c = s->sums + at, .c_row = SUMS_ROW};
            if (in_tiles) {
                ending = (panel_product){.c = work.sums + at, .c_row = work.out_row, .bias = bias + at};
                ending.row_scales = s->scales, ending.scales = scales + at, ending.rectifies = p->activation == FC_RELU;
                ending.residual = work.residual ? work.residual + at : NULL;
            }
            sum_run(job, s, column + at, width, first, min_i64(first + RUN, p->k), &ending);
        }
        if (!in_tiles) settle_run(s, &work, first / RUN, scales, bias);
    }
    if (in_tiles) leave_to_tiles(&work);
    finish_rows(&work, 0, s->rows);
}

fc_status FC_NAME(int8_matmul)(const fc_frame *frame) {
    const fc_int8_matmul_params *p = frame->params;
    return multiply_bytes(
        (coded_product){frame, operand(frame, CODES), p->packed, p->m, p->n, p->k, .stage = quantize_slab,
                        .compute = compute_columns, .dtype = p->dtype, .activation = p->activation, .gated = p->gated,
                        .residual = operand(frame, RESIDUAL), .floats = operand(frame, BALANCE) ? p->k : 0});
}
