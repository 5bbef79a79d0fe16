// RMS norm.
#include "kernels/rows/row.h"

enum { X, RESIDUAL, WEIGHT, BIAS, OUT };

FC_INLINE vreal square(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    vreal x = input(r, dtype, at, count);
    return x * x;
}

FC_INLINE vreal normalised(const row *r, fc_dtype dtype, int64_t at, int64_t count) {
    vreal y = input(r, dtype, at, count) * r->scale;
    return r->weight ? y * load_some(r->weight_dtype, r->weight, at, count) : y;
}

FC_INLINE void norm_rows_as(fc_dtype dtype, const fc_frame *frame, int64_t begin, int64_t end) {
    const fc_norm_params *p = frame->params;
    row r = {.weight = operand(frame, WEIGHT), .weight_dtype = p->weight_dtype, .width = p->width};
    for (int64_t index = begin; index < end; index++) {
        r.x = row_of(frame, X, dtype, index * r.width);
        r.out = row_of(frame, OUT, dtype, index * r.width);
        r.scale = splat((real)(1 / sqrt(row_sum(square, &r, dtype) / (double)r.width + (real)p->eps)));
        row_store(normalised, &r, dtype);
    }
}

static void norm_rows(const void *job, int64_t begin, int64_t end, void *scratch) {
    const fc_norm_params *p = ((const fc_frame *)job)->params;
    WITH_DTYPE(p->dtype, norm_rows_as, job, begin, end);
}

fc_status FC_NAME(norm)(const fc_frame *frame) {
    const fc_norm_params *p = frame->params;
    return fc_parallel(norm_rows, frame, p->rows, 50 + traffic_cycles(2 * p->width * REAL_BYTES), 0);
}
