// Products of 8-bit codes that have zero points, as quantised ONNX models hold them. The sums are exact.
//
// A row's codes are moved by a `centre`, so that they fit signed bytes. With x' = x - centre and d = centre - x_zero,
//     the sum of (x - x_zero)(w - w_zero)  =  the sum of x' w  +  d * the sum of w  -  w_zero * the sum of (x' + d).
// The sums of w come from one more row, of ones.
#include "kernels/quantized/byte_sums.h"

enum { X, CODES, X_ZERO, X_SCALE, W_ZERO, OFFSETS, SCALES, BIAS, RESIDUAL, OUT };

// What makes the codes' type a signed byte.
FC_INLINE int32_t usual_centre(const fc_integer_product_params *p) { return p->code_dtype == FC_U8 ? 128 : 0; }

// The zero point, less that centre.
FC_INLINE int32_t signed_zero(const fc_frame *frame) {
    const real zero = *(const real *)operand(frame, X_ZERO) - (real)usual_centre(frame->params);
    return zero >= -128 && zero <= 127 ? (int32_t)zero : 0;
}

static void quantize_row(int8_t *codes, const real *x, int64_t k, real scale, real zero) {
    const vreal low = splat(-128 - zero), high = splat(127 - zero);
    for (int64_t at = 0; at < k; at += VECTOR_BYTES) {
        vreal values[4];
        fetch_lines(x, (at + k) * REAL_BYTES, VECTOR_BYTES * REAL_BYTES);
        UNROLL
        for (int v = 0; v < 4; v++) {
            const int64_t first = at + v * LANES, lanes = k - first;
            const vreal value = lanes >= LANES ? load(x + first)
                                : lanes > 0    ? load_some(FC_F32, x, first, lanes)
                                               : splat(0);
            values[v] = round_even(lesser_of(greater_of(value / scale, low), high)) + zero;
        }
        store_nearest_bytes(codes + at, values);
    }
}

static void copy_row(int8_t *restrict codes, const uint8_t *restrict x, int64_t k, uint8_t centre) {
    int64_t at = 0;
    for (; at + VECTOR_BYTES <= k; at += VECTOR_BYTES) store_vector(codes + at, load_vector(x + at) - centre);
    if (at < k) store_vector(codes + at, load_bytes(x + at, k - at) - centre);
}

// Most codes lie near the zero point. Moving that towards 0, as far as the row's range allows, keeps spills rare.
static int32_t recentre(int8_t *codes, int64_t k, int32_t zero) {
    int8_t lowest = 127, highest = -128;
    for (int64_t at = 0; at < k; at++) {
        lowest = codes[at] < lowest ? codes[at] : lowest;
        highest = codes[at] > highest ? codes[at] : highest;
    }
    const int32_t centre = (int32_t)clamp_i64(zero, highest - 127, lowest + 128);
    for (int64_t at = 0; at < k; at += VECTOR_BYTES)
        store_vector(codes + at, load_vector(codes + at) - (uint8_t)centre);
    return centre;
}

// Each row gets its d, and its sum of (x' + d).
static void stage_codes_of_x(const coded_product *job, const slab *s, int64_t first) {
    const fc_frame *frame = job->frame;
    const real *scale = operand(frame, X_SCALE);
    const int32_t zero = signed_zero(frame);
    const int64_t k = job->k;
    for (int64_t row = 0; row < s->rows; row++) {
        real *words = s->words + row * job->word_row;
        int8_t *codes = (int8_t *)words;
        const bool is_ones = row >= s->rows - s->extra_rows;
        if (is_ones)
            memset(codes, 1, (size_t)k);
        else if (scale)
            quantize_row(codes, (real *)operand(frame, X) + (first + row) * k, k, *scale, (real)zero);
        else
            copy_row(codes, (uint8_t *)operand(frame, X) + (first + row) * k, k, (uint8_t)usual_centre(frame->params));
        s->shifts[row] = (job->kind == SMALL_U8_WORDS && !is_ones ? recentre(codes, k, zero) : 0) - zero;
        if (k % VECTOR_BYTES) memset(codes + k, 0, (size_t)(-k & (VECTOR_BYTES - 1)));
        s->totals[row] = operand(frame, W_ZERO) ? sum_codes(words, ceil_div(k, 4)) + s->shifts[row] * (int)k : 0;
        s->scales[row] = (row_scaling){0};
    }
    scan_slab(job, s);
}

// Some columns of an optional vector of words, or else `absent`.
static void take_columns(vu32 *to, const fc_frame *frame, int slot, int64_t column, int64_t columns, real absent) {
    for (int at = 0; at < FINISHED_COLUMNS / LANES; at++) to[at] = (vu32)splat(absent);
    if (operand(frame, slot)) memcpy(to, (real *)operand(frame, slot) + column, (size_t)columns * 4);
}

static void compute_columns(const coded_product *job, const slab *s, block work, int64_t column) {
    enum { VECTORS = FINISHED_COLUMNS / LANES };
    const int64_t columns = work.columns;
    const fc_frame *frame = job->frame;
    for (int64_t at = 0, width; at < columns; at += width) {
        width = columns - at >= job->width ? job->width : min_i64(PANEL, columns - at);
        sum_run(job, s, column + at, width, 0, job->k, &(panel_product){.c = s->sums + at, .c_row = SUMS_ROW});
    }
    vu32 zeros[VECTORS], offsets[VECTORS], scales[VECTORS], bias[VECTORS], weights[VECTORS];
    take_columns(zeros, frame, W_ZERO, column, columns, 0);
    take_columns(offsets, frame, OFFSETS, column, columns, 0);
    take_columns(scales, frame, SCALES, column, columns, 0);
    take_columns(bias, frame, BIAS, column, columns, -0.0f);
    const int64_t rows = work.rows, vectors = ceil_div(columns, LANES);
    for (int64_t v = 0; v < vectors; v++)
        weights[v] = (vu32)load(s->sums + rows * SUMS_ROW + v * LANES) - s->scales[rows].excess;

    const bool is_scaled = operand(frame, SCALES), has_zeros = operand(frame, W_ZERO);
    real *out = work.out;
    for (int64_t row = 0; row < rows; row++) {
        const uint32_t excess = s->scales[row].excess, shift = (uint32_t)s->shifts[row],
                       total = (uint32_t)s->totals[row];
        claim_lines(out, (row + 4) * job->n * REAL_BYTES, FINISHED_COLUMNS * REAL_BYTES);
        for (int64_t v = 0; v < vectors; v++) {
            vu32 sum = (vu32)load(s->sums + row * SUMS_ROW + v * LANES) - excess + shift * weights[v] + offsets[v];
            if (has_zeros) sum -= total * zeros[v];
            if (is_scaled) sum = (vu32)(__builtin_convertvector((vi32)sum, vreal) * (vreal)scales[v] + (vreal)bias[v]);
            if (FC_UNLIKELY(columns - v * LANES < LANES))
                store_bytes(out + row * job->n + v * LANES, (vu8)sum, (columns - v * LANES) * 4);
            else
                store_vector(out + row * job->n + v * LANES, (vu8)sum);
        }
    }
    work.sums = out, work.sums_row = job->n;
    if (work.residual || work.activation) finish_rows(&work, 0, rows);
}

fc_status FC_NAME(integer_product)(const fc_frame *frame) {
    const fc_integer_product_params *p = frame->params;
    return multiply_bytes((coded_product){frame, operand(frame, CODES), p->packed, p->m, p->n, p->k,
                                          .stage = stage_codes_of_x, .compute = compute_columns, .dtype = FC_F32,
                                          .activation = p->activation, .residual = operand(frame, RESIDUAL),
                                          .extra_rows = 1});
}
